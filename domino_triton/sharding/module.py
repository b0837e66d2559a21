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
    """The base of stacks and models. Its `state_dict()` holds this tp rank's shards.

    Hooks stamp a state dict with the rank, and refuse to load another rank's.
    """

    def __init__(self, ranks: Ranks) -> None:
        super().__init__()
        watch_torch()
        self.ranks = ranks
        self.placements_before_load: dict[str, Placement] = {}
        self.register_state_dict_pre_hook(_before_saving)
        self.register_state_dict_post_hook(_after_saving)
        self.register_load_state_dict_pre_hook(_before_loading)
        self.register_load_state_dict_post_hook(_after_loading)

    def finish_pending(self) -> None:
        """Finishes what steps leave for later. If that is a gather, all replicas must call it."""
        stale = [owner for owner in owners_of(self.parameters()) if owner.stale]
        if stale:
            require_replicas(self.ranks.dp, self.ranks.device, Activity.READING)
            for owner in stale:
                owner.reconcile()
                owner.gather()

    def prenamed_tensors(self) -> set[Tensor]:
        """The tensors whose placements have their full names, in place of their paths here."""
        return set()

    def make_room(self) -> None:
        """Frees device memory before whole tensors are gathered there. Every tp rank calls it."""


def _before_saving(module: ShardedModule, prefix: str, keep_vars: bool) -> None:
    module.finish_pending()


def _after_saving(
    module: ShardedModule,
    state: dict[str, Any],
    prefix: str,
    metadata: dict[str, Any],
) -> None:
    metadata[STAMP] = module.ranks.tp.rank, module.ranks.tp.size


def _before_loading(
    module: ShardedModule,
    state: dict[str, Any],
    prefix: str,
    metadata: dict[str, Any],
    *_: Any,
) -> None:
    parameters = dict(module.named_parameters(remove_duplicate=False))
    if metadata.get("assign_to_params_buffers") and any(map(owner_of, parameters.values())):
        raise ValueError(
            "assign=True would replace the parameters that a ShardedOptimizer steps; "
            "load without it"
        )
    module.placements_before_load = {}
    shards = []
    for name, parameter in parameters.items():
        placement = placement_of(parameter)
        if placement is None:
            continue
        module.placements_before_load[name] = placement
        given = state.get(prefix + name)
        if placement.cut and isinstance(given, Tensor) and not given.is_meta:
            shards.append(given)
    if module.ranks.tp.size > 1 and not emulating():
        _refuse_foreign_shards(module.ranks, shards, metadata.get(STAMP))


def _refuse_foreign_shards(ranks: Ranks, shards: list[Tensor], stamp: Any) -> None:
    """Raises on every tp rank, before anything changes, if any was given another rank's shards.

    Where the stamp is lost, that shows as two ranks having the same values.
    """
    tp = ranks.tp
    if stamp is None:
        foreign = False
        signature = _signature(shards)
    else:
        foreign = bool(shards) and tuple(stamp) != (tp.rank, tp.size)
        signature = 0.0
    own = torch.tensor([foreign, signature], dtype=torch.float64)
    foreigners, signatures = tp.stack(own.to(ranks.device)).T.tolist()
    duplicated = any(each and signatures.count(each) > 1 for each in signatures)
    if any(foreigners) or duplicated:
        raise ValueError(
            f"a state_dict() holds one tp rank's shards, and not each of these {tp.size} ranks was "
            "given its own; move whole weights with dt.full_state_dict and "
            "dt.load_full_state_dict, or with dt.save_checkpoint"
        )


def _signature(shards: list[Tensor]) -> float:
    """A number that tells shards apart.

    Constant shards, such as fresh biases, may be alike on all ranks, and give 0.
    """
    samples = (shard.detach().flatten()[:SAMPLE].double() for shard in shards)
    return sum((sample - sample[:1]).abs().cumsum(0).sum().item() for sample in samples)


def _after_loading(module: ShardedModule, incompatible: Any) -> None:
    for name, placement in module.placements_before_load.items():
        set_placement(module.get_parameter(name), placement)  # assign=True makes new parameters.
    weights_loaded(module.parameters())
