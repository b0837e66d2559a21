"""Flat fp32 buffers in which gradients cross the dp ranks."""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import accumulate

import torch
from torch import Tensor

from ..scheduler.collectives import Collectives

BUCKET_BYTES = 64 * 2**20
ALIGNMENT = 64  # elements; parameters and shards begin on multiples of it


def _round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def _strides(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]


def fill_buckets(parameters: Iterable[Tensor], kind: Callable[[Tensor], Hashable], capacity: int) -> list[list[Tensor]]:
    """Groups parameters of one kind, up to `capacity` bytes of fp32, in the order in which the groups fill up."""
    groups: list[list[Tensor]] = []
    filling: dict[Hashable, tuple[list[Tensor], int]] = {}
    for parameter in parameters:
        group, size = filling.get(kind(parameter), ([], 0))
        if not group or size + 4 * parameter.numel() > capacity:
            group, size = [], 0
        groups = [*(other for other in groups if other is not group), group]
        group.append(parameter)
        filling[kind(parameter)] = group, size + 4 * parameter.numel()
    return groups


class Bucket:
    """Averages a pass's gradients. With `fold`, what `no_sync()` has left in `.grad` is averaged along with them."""

    collective = "all_reduce"
    fresh = True  # `open` gives zeros, so the first share of a gradient can overwrite them.
    overlapped = True  # The compute lanes go on while it is reduced.

    def __init__(self, parameters: Sequence[Tensor], peers: Collectives, fold: bool = False) -> None:
        self.parameters, self.peers, self.fold = list(parameters), peers, fold
        *offsets, end = accumulate((_round_up(p.numel(), ALIGNMENT) for p in parameters), initial=0)
        self.layouts = {p: (p.shape, _strides(p.shape), offset) for p, offset in zip(parameters, offsets, strict=True)}
        self.size = _round_up(end, ALIGNMENT * peers.size)

    def view(self, flat: Tensor, parameter: Tensor) -> Tensor:
        """`flat` begins its storage."""
        return flat.as_strided(*self.layouts[parameter])

    def open(self, sync: bool) -> Tensor:
        return torch.zeros(self.size, dtype=torch.float32, device=self.parameters[0].device)

    def close(self, flat: Tensor, sync: bool) -> dict[Tensor, Tensor]:
        """The gradients to hand to autograd, in memory of their own."""
        for parameter in self.parameters:
            if self.fold and parameter.grad is not None:
                self.view(flat, parameter).add_(parameter.grad)
                parameter.grad.zero_()
        self.peers.all_reduce(flat).div_(self.peers.size)
        return {parameter: self.view(flat, parameter).to(parameter.dtype, copy=True) for parameter in self.parameters}
