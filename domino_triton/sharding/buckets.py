"""Flat fp32 buffers in which gradients cross the dp ranks."""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import nullcontext
from itertools import accumulate, groupby
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from ..kernels.cards import ceil_div
from ..scheduler.collectives import Collectives
from .sharded_tensor import ShardedTensor, local_shape

BUCKET_BYTES = 64 * 2**20
ALIGNMENT = 64  # elements; parameters and shards begin on multiples of it


def _round_up(size: int, unit: int) -> int:
    return ceil_div(size, unit) * unit


def is_unsent(gradient: Tensor | None) -> bool:
    return isinstance(gradient, ShardedTensor) and gradient.shard.unsent


def fill_buckets(
    parameters: Iterable[Tensor],
    kind: Callable[[Tensor], Hashable],
    capacity: int,
) -> list[list[Tensor]]:
    """Groups parameters of one kind, up to `capacity` bytes of fp32.

    The groups come in the order of their last parameters, which is the order in which they fill up.
    """
    groups: list[list[Tensor]] = []
    filling: dict[Hashable, tuple[list[Tensor], int]] = {}  # each kind's open group, and its bytes
    for parameter in parameters:
        size = 4 * local_shape(parameter).numel()
        group, used = filling.get(kind(parameter), ([], 0))
        if used + size > capacity:
            group = []
            used = 0
        group.append(parameter)
        filling[kind(parameter)] = group, used + size
        groups = [other for other in groups if other is not group]
        groups.append(group)
    return groups


class BucketEntry(NamedTuple):
    """Where a parameter lies in its bucket, as the arguments of `as_strided`."""

    shape: torch.Size
    strides: list[int]
    offset: int


class Bucket:
    """Averages one backward pass's gradients of some parameters over `peers`.

    The pass adds the gradients into the flat buffer that `open` returns, [size] in fp32, through
    `view`. `send` starts the collective, and `receive` finishes. With `fold`, what `no_sync()` has
    left in `.grad` is averaged along with them.
    """

    collective = "all_reduce"
    fresh = True  # `open` gives nothing to keep, so the first term of a gradient overwrites it.
    overlapped = True  # The compute lanes go on while it is reduced.

    def __init__(
        self,
        parameters: Sequence[Tensor],
        peers: Collectives,
        fold: bool = False,
    ) -> None:
        self.parameters = list(parameters)
        self.peers = peers
        self.fold = fold
        self.layouts: dict[Tensor, BucketEntry] = {}
        offset = 0
        for parameter in parameters:
            shape = local_shape(parameter)
            strides = [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
            self.layouts[parameter] = BucketEntry(shape, strides, offset)
            offset += _round_up(shape.numel(), ALIGNMENT)
        self.size = _round_up(offset, ALIGNMENT * peers.size)

    def view(self, flat: Tensor, parameter: Tensor) -> Tensor:
        """The parameter's part of `flat`, in its shape. `flat` must begin its storage."""
        return flat.as_strided(*self.layouts[parameter])

    def kind(self) -> tuple[object, ...]:
        """A key that is equal for buckets that can share an NCCL group."""
        return type(self), self.peers.group, self.parameters[0].dtype

    def open(self, sync: bool) -> Tensor:
        """Returns the buffer to fill. `sync` is False inside `no_sync()`."""
        return torch.zeros(self.size, dtype=torch.float32, device=self.parameters[0].device)

    def send(self, flat: Tensor, sync: bool) -> Tensor:
        """Starts the collective, and returns the tensor that gets its result."""
        for parameter in self.parameters:
            if self.fold and is_unsent(parameter.grad):
                kept = parameter.grad.shard  # type: ignore[union-attr]
                self.view(flat, parameter).add_(kept.local)
                kept.local.zero_()
                kept.unsent = False
        return self.peers.all_reduce(flat)

    def receive(self, flat: Tensor, reduced: Tensor, sync: bool) -> dict[Tensor, Tensor]:
        """Returns the gradients to hand to autograd, in memory of their own."""
        flat.div_(self.peers.size)
        return {
            parameter: self.view(flat, parameter).to(parameter.dtype, copy=True)
            for parameter in self.parameters
        }


B = TypeVar("B", bound=Bucket)


def close_buckets(buckets: Sequence[Bucket], *flats: Tensor, sync: bool) -> dict[Tensor, Tensor]:
    """Reduces buckets of one kind in one launch, and returns the gradients to hand to autograd."""
    one_launch = buckets[0].peers.together() if len(buckets) > 1 else nullcontext()
    with one_launch:
        results = [bucket.send(flat, sync) for bucket, flat in zip(buckets, flats, strict=True)]
    gradients: dict[Tensor, Tensor] = {}
    for bucket, flat, reduced in zip(buckets, flats, results, strict=True):
        gradients |= bucket.receive(flat, reduced, sync)
    return gradients


def group_buckets(buckets: Sequence[B], dp: Collectives, count: int | None) -> list[list[B]]:
    """Cuts the buckets into `count` runs of about equal size, and more where the kind changes.

    None leaves each alone. The runs follow from the buckets only, because all replicas must make
    the same NCCL groups whatever their plans.
    """
    if count is None:
        return [[bucket] for bucket in buckets]
    sizes = [bucket.size for bucket in buckets]
    ends = dict(zip(buckets, accumulate(sizes), strict=True))
    total = sum(sizes)

    def run_of(bucket: B) -> Hashable:
        if bucket.peers.group is not dp.group or not bucket.overlapped:
            return bucket
        return bucket.kind(), (ends[bucket] - 1) * count // total

    return [list(run) for _, run in groupby(buckets, run_of)]
