"""A model and its optimizer as boxes of whole tensors, under names that no tp or dp changes.

"weight/NAME" holds the fp32 master where there is one. "state/KEY/NAME" is optimizer state shaped like the weight,
and "scalar/KEY/NAME" and "number/KEY/NAME" are its 0-d tensors and Python numbers.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from ..nn.placement import Box, Placement
from ..nn.whole import placements
from .manifest import Manifest
from .optimizer import ShardedOptimizer

WEIGHT = "weight/"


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

    def state_boxes(self) -> Iterator[Box]:
        for key, value in (self.optimizer.state.get(self.values, {}) if self.optimizer else {}).items():
            if isinstance(value, int | float):
                dtype = torch.float64 if isinstance(value, float) else None
                yield single_box(f"number/{key}/{self.name}", torch.tensor(value, dtype=dtype))
            elif isinstance(value, Tensor) and value.shape == self.values.shape and key != "step":
                yield from self.boxes(f"state/{key}/", value)
            elif isinstance(value, Tensor) and value.ndim == 0:
                yield single_box(f"scalar/{key}/{self.name}", value)
            elif value is not None:
                raise ValueError(f"the optimizer's {key!r} is not element-wise, so it could not load at another layout")

    def make_room(self, saved: list[tuple[str, str]], manifest: Manifest) -> Iterator[Box]:
        """Boxes to load state of these kinds and keys into. Existing tensors stay, since a graph may hold them."""
        assert self.optimizer is not None
        state = self.optimizer.state[self.values]
        for key in state.keys() - {key for _, key in saved}:  # Saved before its first step.
            state[key].zero_() if isinstance(state[key], Tensor) else state.pop(key)
        for kind, key in saved:
            name = f"{kind}/{key}/{self.name}"
            if kind == "state":
                if not isinstance(state.get(key), Tensor):
                    state[key] = torch.zeros_like(self.values)
                yield from self.boxes(f"state/{key}/", state[key])
            elif kind == "number":
                state[key] = manifest.whole(name).item()
            else:
                on_device = self.group.get("fused") or self.group.get("capturable")
                state.setdefault(
                    key, torch.zeros((), dtype=manifest.dtype(name), device=self.values.device if on_device else "cpu")
                )
                yield single_box(name, state[key])
        if not state:
            del self.optimizer.state[self.values]


def _named_for_its_group(placement: Placement, group: dict[str, Any], optimizer: ShardedOptimizer) -> Placement:
    """Other reduce groups hold other values under the same name, so such a tensor loads only into the same groups."""
    peers = group.get("reduce_group")
    if peers is None or peers.size() * optimizer.tp.size == dist.get_world_size():
        return placement
    suffix = f" on dp ranks {[rank // optimizer.tp.size for rank in dist.get_process_group_ranks(peers)]}"
    return replace(placement, pieces=tuple(piece._replace(name=piece.name + suffix) for piece in placement.pieces))


def slots_of(model: nn.Module, optimizer: Optimizer | None) -> list[Slot]:
    groups = {p: group for group in (optimizer.param_groups if optimizer else ()) for p in group["params"]}
    slots = []
    for tensor, placement in placements(model, buffers=True).items():
        if (group := groups.get(tensor)) is None:
            slots.append(Slot(placement, tensor.shape, tensor, None, None, {}))
        elif not isinstance(optimizer, ShardedOptimizer):
            slots.append(Slot(placement, tensor.shape, tensor, None, optimizer, group))
        elif own := optimizer.slices.get(tensor):
            placement = _named_for_its_group(placement, group, optimizer)
            slots.append(Slot(placement, tensor.shape, own.master, own.start, optimizer.inner, group))
    return slots
