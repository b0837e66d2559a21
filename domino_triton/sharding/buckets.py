"""Flat fp32 buffers in which gradients cross the dp ranks."""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import nullcontext
from itertools import accumulate, groupby
from typing import TypeVar

import torch
from torch import Tensor

from ..scheduler.collectives import Collectives

BUCKET_BYTES = 64 * 2**20
ALIGNMENT = 64  # elements; parameters and shards begin on multiples of it


def _round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def _strides(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]


def fill_buckets(
    parameters: Iterable[Tensor], kind: Callable[[Tensor], Hashable], capacity: int
) -> list[list[Tensor]]:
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

    def __init__(
        self, parameters: Sequence[Tensor], peers: Collectives, fold: bool = False
    ) -> None:
        self.parameters, self.peers, self.fold = list(parameters), peers, fold
        *offsets, end = accumulate((_round_up(p.numel(), ALIGNMENT) for p in parameters), initial=0)
        self.layouts = {
            p: (p.shape, _strides(p.shape), offset)
            for p, offset in zip(parameters, offsets, strict=True)
        }
        self.size = _round_up(end, ALIGNMENT * peers.size)

    def view(self, flat: Tensor, parameter: Tensor) -> Tensor:
        """`flat` begins its storage."""
        return flat.as_strided(*self.layouts[parameter])

    def open(self, sync: bool) -> Tensor:
        return torch.zeros(self.size, dtype=torch.float32, device=self.parameters[0].device)

    def kind(self) -> tuple[object, ...]:
        """Buckets of one kind can share an NCCL group."""
        return type(self), self.peers.group, self.parameters[0].dtype

    def send(self, flat: Tensor, sync: bool) -> Tensor:
        """Starts the collective, and returns the tensor that gets its result."""
        for parameter in self.parameters:
            if self.fold and parameter.grad is not None:
                self.view(flat, parameter).add_(parameter.grad)
                parameter.grad.zero_()
        return self.peers.all_reduce(flat)

    def receive(self, flat: Tensor, reduced: Tensor, sync: bool) -> dict[Tensor, Tensor]:
        """The gradients to hand to autograd, in memory of their own."""
        flat.div_(self.peers.size)
        return {
            parameter: self.view(flat, parameter).to(parameter.dtype, copy=True)
            for parameter in self.parameters
        }


B = TypeVar("B", bound=Bucket)


def close_buckets(buckets: Sequence[Bucket], *flats: Tensor, sync: bool) -> dict[Tensor, Tensor]:
    """Reduces buckets of one kind in one launch, and returns the gradients to hand to autograd."""
    with buckets[0].peers.together() if len(buckets) > 1 else nullcontext():
        results = [bucket.send(flat, sync) for bucket, flat in zip(buckets, flats, strict=True)]
    gradients: dict[Tensor, Tensor] = {}
    for bucket, flat, reduced in zip(buckets, flats, results, strict=True):
        gradients |= bucket.receive(flat, reduced, sync)
    return gradients


def group_buckets(buckets: Sequence[B], dp: Collectives, count: int | None) -> list[list[B]]:
    """Runs of neighbours of about equal size: `count` of them, and more where the kind changes. None leaves each alone.

    The runs follow from the buckets alone, because all replicas must make the same NCCL groups whatever their plans.
    """
    if count is None:
        return [[bucket] for bucket in buckets]
    ends = dict(zip(buckets, accumulate(bucket.size for bucket in buckets), strict=True))
    total = sum(bucket.size for bucket in buckets)

    def run_of(bucket: B) -> Hashable:
        if bucket.peers.group is not dp.group or not bucket.overlapped:
            return bucket
        return bucket.kind(), (ends[bucket] - 1) * count // total

    return [list(run) for _, run in groupby(buckets, run_of)]
