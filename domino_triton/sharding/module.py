"""A module whose parameters are one tp rank's shards, and what that means for its state dict."""

from typing import Any

import torch
from torch import Tensor, nn

from ..scheduler.collectives import emulating
from .consistency import Activity, require_replicas
from .placement import Placement
from .ranks import Ranks
from .record import owner_of, owners_of, placement_of, set_placement, weights_loaded
from .torch_hooks import watch_torch

STAMP = "tp rank and size"  # in a state dict's metadata, which torch.save keeps
SAMPLE = 2**16


class ShardedModule(nn.Module):
    def __init__(self, ranks: Ranks) -> None:
        super().__init__()
        watch_torch()
        self.ranks = ranks
        self.placed: dict[str, Placement] = {}  # as they were when a load began
        self.register_state_dict_pre_hook(_before_saving)
        self.register_state_dict_post_hook(_after_saving)
        self.register_load_state_dict_pre_hook(_before_loading)
        self.register_load_state_dict_post_hook(_after_loading)

    def finish_pending(self) -> None:
        """Finishes what steps leave for later. If weights are to be gathered, every replica must call it."""
        if stale := [owner for owner in owners_of(self.parameters()) if owner.stale]:
            require_replicas(self.ranks.dp, self.ranks.device, Activity.READING)
            for owner in stale:
                owner.reconcile()
                owner.gather()

    def prenamed_tensors(self) -> set[Tensor]:
        """The tensors whose placements have their full names, in place of their paths here."""
        return set()

    def make_room(self) -> None:
        """Before whole tensors are put together on the device. Every tp rank calls it."""


def _before_saving(module: ShardedModule, prefix: str, keep_vars: bool) -> None:
    module.finish_pending()


def _after_saving(
    module: ShardedModule, state: dict[str, Any], prefix: str, metadata: dict[str, Any]
) -> None:
    metadata[STAMP] = module.ranks.tp.rank, module.ranks.tp.size


def _signature(shards: list[Tensor]) -> float:
    """Shards that are constant, as fresh biases are, may be alike on all ranks, and give 0."""
    samples = (shard.detach().flatten()[:SAMPLE].double() for shard in shards)
    return sum((sample - sample[:1]).abs().cumsum(0).sum().item() for sample in samples)


def _before_loading(
    module: ShardedModule, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *_: Any
) -> None:
    """Refuses, on every tp rank and before anything changes, shards that are another rank's."""
    parameters, tp = dict(module.named_parameters(remove_duplicate=False)), module.ranks.tp
    if metadata.get("assign_to_params_buffers") and any(map(owner_of, parameters.values())):
        raise ValueError(
            "assign=True would replace the parameters that a ShardedOptimizer steps; load without it"
        )
    module.placed = {
        name: placement for name, p in parameters.items() if (placement := placement_of(p))
    }
    if tp.size == 1 or emulating():
        return
    given = (state.get(prefix + name) for name, placement in module.placed.items() if placement.cut)
    shards = [shard for shard in given if isinstance(shard, Tensor) and not shard.is_meta]
    foreign = bool(shards) and tuple(metadata.get(STAMP, (tp.rank, tp.size))) != (tp.rank, tp.size)
    own = torch.tensor(
        [foreign, 0 if STAMP in metadata else _signature(shards)], dtype=torch.float64
    )
    foreigners, signatures = tp.stack(own.to(module.ranks.device)).T.tolist()
    if any(foreigners) or any(each and signatures.count(each) > 1 for each in signatures):
        raise ValueError(
            f"a state_dict() holds one tp rank's shards, and not each of these {tp.size} ranks was given its own; "
            "move whole weights with dt.full_state_dict and dt.load_full_state_dict, or with dt.save_checkpoint"
        )


def _after_loading(module: ShardedModule, incompatible: Any) -> None:
    for name, placement in module.placed.items():
        set_placement(module.get_parameter(name), placement)  # assign=True makes new parameters.
    weights_loaded(module.parameters())
