"""A module whose parameters are sharded, and what that means for its state dict."""

from typing import Any

from torch import Tensor, nn

from .consistency import Activity, require_replicas
from .nf4_shard import nf4_shard_of
from .ranks import Ranks
from .record import owner_of, owners_of, weights_loaded
from .sharded_tensor import ShardedTensor, sharded_like
from .torch_hooks import watch_torch


class ShardedModule(nn.Module):
    """The base of stacks and models.

    Its `state_dict()` has sharded tensors, or plain ones where a rank holds them whole. It loads
    either kind.
    """

    def __init__(self, ranks: Ranks) -> None:
        super().__init__()
        watch_torch()
        self.ranks = ranks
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
                owner.gather()

    def prenamed_tensors(self) -> set[Tensor]:
        """The tensors whose placements have their full names, in place of their paths here."""
        return set()

    def make_room(self) -> None:
        """Frees device memory before whole tensors are gathered there. Every tp rank calls it."""


def _before_saving(module: ShardedModule, prefix: str, keep_vars: bool) -> None:
    for owner in owners_of(module.parameters()):
        owner.catch_up()
    module.finish_pending()


def _after_saving(module: ShardedModule, state: dict[str, Any], prefix: str, _: Any) -> None:
    """A writer such as safetensors' needs plain tensors.

    Those of a bucket stay as they are, since only they can tell it of reads and writes. So do
    quantized ones, which might not all fit once expanded.
    """
    for name, value in state.items():
        detached = type(value) is ShardedTensor and not isinstance(value, nn.Parameter)
        if not detached or value.shard.quantized:
            continue
        if value.shard.layout.is_whole and value.shard.catch_up is None:
            state[name] = value.shard.plain_alias()


def _before_loading(
    module: ShardedModule,
    state: dict[str, Any],
    prefix: str,
    metadata: dict[str, Any],
    *_: Any,
) -> None:
    if not metadata.get("assign_to_params_buffers"):
        return
    parameters = dict(module.named_parameters(remove_duplicate=False))
    if any(map(owner_of, parameters.values())):
        raise ValueError(
            "assign=True would replace parameters that are sharded over dp, by a ShardedOptimizer "
            "or shard_weights=True; load without it"
        )
    if any(map(nf4_shard_of, parameters.values())):
        raise ValueError("assign=True would replace weights that are in nf4; load without it")
    for name, parameter in parameters.items():
        given = state.get(prefix + name)
        fits = isinstance(given, Tensor) and given.shape == parameter.shape
        if fits and isinstance(parameter, ShardedTensor):
            state[prefix + name] = sharded_like(state[prefix + name], parameter)


def _after_loading(module: ShardedModule, incompatible: Any) -> None:
    weights_loaded(module.parameters())
