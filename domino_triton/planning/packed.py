"""Many small tensors end to end in one, so that a single copy moves them all."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import is_dataclass
from itertools import accumulate
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from ..kernels.cards import ceil_div

ALIGNMENT = 16  # bytes, which Triton's builds take for granted
T = TypeVar("T")


class Packed(Generic[T]):
    """A copy of the tensors in a dataclass, and in those that it holds, cached properties too.

    `memory` is int64, on their device. It is `pinned` for a copy that the host does not wait for.
    """

    def __init__(self, value: T, pinned: bool = False) -> None:
        tensors: list[Tensor] = []
        _map_tensors(tensors.append, value)
        sizes = [ceil_div(tensor.nbytes, ALIGNMENT) * ALIGNMENT for tensor in tensors]
        *offsets, total = accumulate(sizes, initial=0)
        self.value = value
        self._entries = list(zip(offsets, tensors, strict=True))
        device = tensors[0].device
        self.memory = torch.empty(total // 8, dtype=torch.int64, device=device, pin_memory=pinned)
        copy_tensors(self._views(self.memory), tensors)

    def within(self, memory: Tensor) -> T:
        """Returns the dataclass with views of `memory`, which is this one's or a copy of it."""
        views = iter(self._views(memory))
        return _map_tensors(lambda _: next(views), self.value)

    def _views(self, memory: Tensor) -> list[Tensor]:
        as_bytes = memory.view(torch.uint8)
        return [
            as_bytes[offset : offset + like.nbytes].view(like.dtype).view(like.shape)
            for offset, like in self._entries
        ]


def _map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    if isinstance(value, Tensor):
        return function(value)
    if not is_dataclass(value):
        return value
    twin = copy.copy(value)
    vars(twin).update({name: _map_tensors(function, each) for name, each in vars(value).items()})
    return twin


def copy_tensors(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Copies in few launches. Given tensors of several types, torch would take one for each."""
    mixed = len({target.dtype for target in targets}) > 1
    by_type: dict[torch.dtype, tuple[list[Tensor], list[Tensor]]] = {}
    for target, source in zip(targets, sources, strict=True):
        plain = source.dtype == target.dtype and source.is_contiguous() and target.is_contiguous()
        if mixed and plain and source.itemsize > 1 and source.numel():
            target = target.view(-1).view(torch.int16)
            source = source.view(-1).view(torch.int16)
        of_type = by_type.setdefault(target.dtype, ([], []))
        of_type[0].append(target)
        of_type[1].append(source)
    for of_type in by_type.values():
        torch._foreach_copy_(*of_type)
