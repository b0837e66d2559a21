"""A model and its optimizer as boxes of whole tensors, under names that no tp or dp changes.

"weight/NAME" holds the fp32 master where there is one. "state/KEY/NAME" is optimizer state shaped like the weight,
and "scalar/KEY/NAME" and "number/KEY/NAME" are its 0-d tensors and Python numbers.

State that follows no element, such as an 8-bit optimizer's scales, is "local/KEY/NAME". All of that optimizer's state
then has the rank's part of the parameter after its NAME, and so loads only where the parts are the same.

In a pipeline, each NAME ends in its stage's number.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from ..scheduler.collectives import Collectives
from ..sharding.full_tensors import placements, pp_of, tp_of
from ..sharding.placement import Box, Placement
from .manifest import Manifest
from .optimizer import ShardedOptimizer

WEIGHT, PART = "weight/", " as part "


def single_box(name: str, value: Tensor) -> Box:
    return Box(name, tuple(value.shape), (0,) * value.ndim, value, ())


@dataclass
class Slot:
    """What this rank has of one parameter or buffer: all of it, or with `start` a run of it."""

    placement: Placement
    shape: torch.Size
    values: Tensor
    start: int | None
    optimizer: Optimizer | None  # the one that steps `values`
    group: dict[str, Any]
    tp: Collectives
    frozen: bool  # a parameter that neither learns nor has an optimizer

    @property
    def name(self) -> str:
        return self.placement.pieces[0].name

    def boxes(self, prefix: str, values: Tensor) -> Iterator[Box]:
        values = values.detach()
        if self.start is None:
            own = self.placement.boxes(values)
        else:
            own = self.placement.boxes_of_run(values, self.shape, self.start)
        return (box._replace(name=prefix + box.name) for box in own)

    @property
    def local_name(self) -> str:
        return f"{self.name}{PART}{self.start or 0}+{self.values.numel()} of tp rank {self.tp.rank} of {self.tp.size}"

    @property
    def _state(self) -> dict[str, Any]:
        return self.optimizer.state.get(self.values, {}) if self.optimizer else {}

    def has_local_state(self) -> bool:
        tensors = (
            value for value in self._state.values() if isinstance(value, Tensor) and value.ndim
        )
        return any(
            value.shape != self.values.shape or not value.is_floating_point() for value in tensors
        )

    def state_boxes(self, local: bool) -> Iterator[Box]:
        name = self.local_name if local else self.name
        for key, value in self._state.items():
            if isinstance(value, int | float):
                dtype = torch.float64 if isinstance(value, float) else None
                yield single_box(f"number/{key}/{name}", torch.tensor(value, dtype=dtype))
            elif (
                isinstance(value, Tensor)
                and value.shape == self.values.shape
                and key != "step"
                and not local
            ):
                yield from self.boxes(f"state/{key}/", value)
            elif isinstance(value, Tensor):
                yield single_box(f"{'local' if value.ndim else 'scalar'}/{key}/{name}", value)
            elif value is not None:
                raise ValueError(
                    f"the optimizer's {key!r} is a {type(value).__name__}; only tensors and numbers are saved"
                )

    def make_room(
        self, keys: Mapping[str, list[tuple[str, str]]], manifest: Manifest
    ) -> Iterator[Box]:
        """Boxes to load its state into, given each name's kinds and keys. Tensors stay, since a graph may hold them."""
        assert self.optimizer is not None
        saved = keys.get(own := self.local_name if self.local_name in keys else self.name, [])
        state = self.optimizer.state[self.values]
        for key in state.keys() - {key for _, key in saved}:  # Saved before its first step.
            state[key].zero_() if isinstance(state[key], Tensor) else state.pop(key)
        for kind, key in saved:
            name = f"{kind}/{key}/{own}"
            if kind == "state":
                if not isinstance(state.get(key), Tensor):
                    state[key] = torch.zeros_like(self.values)
                yield from self.boxes(f"state/{key}/", state[key])
            elif kind == "local":
                shape, dtype, old = (
                    manifest.tensors[name]["shape"],
                    manifest.dtype(name),
                    state.get(key),
                )
                if not isinstance(old, Tensor) or (list(old.shape), old.dtype) != (shape, dtype):
                    state[key] = self.values.new_zeros(shape, dtype=dtype)
                yield single_box(name, state[key])
            elif kind == "number":
                state[key] = manifest.whole(name).item()
            else:
                on_device = self.group.get("fused") or self.group.get("capturable")
                state.setdefault(
                    key,
                    torch.zeros(
                        (),
                        dtype=manifest.dtype(name),
                        device=self.values.device if on_device else "cpu",
                    ),
                )
                yield single_box(name, state[key])
        if not state:
            del self.optimizer.state[self.values]


def _renamed(placement: Placement, suffix: str) -> Placement:
    return replace(
        placement,
        pieces=tuple(piece._replace(name=piece.name + suffix) for piece in placement.pieces),
    )


def stage_suffix(model: nn.Module) -> str:
    """Each pipeline stage names its tensors from the start."""
    return f" in stage {pp.rank}" if (pp := pp_of(model)).size > 1 else ""


def _named_for_its_group(
    placement: Placement, group: dict[str, Any], others: int, tp: int
) -> Placement:
    """Other reduce groups hold other values under the same name, so such a tensor loads only into the same groups."""
    peers = group.get("reduce_group")
    if peers is None or peers.size() * others == dist.get_world_size():
        return placement
    return _renamed(
        placement, f" on dp ranks {[rank // tp for rank in dist.get_process_group_ranks(peers)]}"
    )


def slots_of(model: nn.Module, optimizer: Optimizer | None) -> list[Slot]:
    groups = {
        p: group for group in (optimizer.param_groups if optimizer else ()) for p in group["params"]
    }
    slots, tp, stage = [], tp_of(model), stage_suffix(model)
    if isinstance(optimizer, ShardedOptimizer):
        optimizer.reconcile()
    for tensor, placement in placements(model, buffers=True).items():
        placement = _renamed(placement, stage)
        slot = Slot(
            placement=placement,
            shape=tensor.shape,
            values=tensor,
            start=None,
            optimizer=None,
            group={},
            tp=tp,
            frozen=isinstance(tensor, nn.Parameter)
            and not tensor.requires_grad
            and tensor not in groups,
        )
        if (group := groups.get(tensor)) is None:
            slots.append(slot)
        elif not isinstance(optimizer, ShardedOptimizer):
            slots.append(replace(slot, optimizer=optimizer, group=group))
        elif own := optimizer.slices.get(tensor):
            placement = _named_for_its_group(placement, group, tp.size * pp_of(model).size, tp.size)
            slot = replace(slot, placement=placement, values=own.master, start=own.start)
            slots.append(replace(slot, optimizer=optimizer.inner, group=group))
    return slots
