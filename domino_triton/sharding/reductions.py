"""Reduces sharded tensors to scalars that are the same on every rank. Each element counts once."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..scheduler.collectives import Collectives
from .meetings import meet
from .shard import Shard

# Gives a scalar for each of some tensors, in the type that it is told.
Partials = Callable[[list[Tensor], torch.dtype], Sequence[Tensor]]


def sums(shards: Sequence[Shard]) -> Tensor:
    """Returns each tensor's sum, as a vector of a wide type. So do the functions below."""
    return _reduce(shards, "a sum", lambda parts, dtype: [t.sum(dtype=dtype) for t in parts])


def largest(shards: Sequence[Shard], of: Callable[[Tensor], Tensor]) -> Tensor:
    """The largest value of an element-wise function of each tensor."""

    def partials(parts: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
        return [of(part).max().to(dtype) for part in parts]

    return _reduce(shards, "a maximum", partials, is_sum=False)


def norms(shards: Sequence[Shard], order: float) -> Tensor:
    """Each tensor's norm, of a positive order."""
    if order == math.inf:
        return largest(shards, torch.abs)
    return _reduce(
        shards, "the norm", lambda parts, dtype: powers(parts, dtype, order).unbind()
    ) ** (1 / order)


def powers(tensors: list[Tensor], dtype: torch.dtype, order: float) -> Tensor:
    """Each plain tensor's norm to the power of its order, as a vector."""
    if tensors[0].is_cpu:
        # There an fp32 norm of millions of values drifts by parts in a thousand.
        sizes = tensors if order == 2 else map(torch.abs, tensors)
        return torch.stack([each.to(dtype).pow(order).sum() for each in sizes])
    return torch.stack(torch._foreach_norm(tensors, order, dtype)).pow_(order)


def agree_on_largest(shards: Sequence[Shard], value: Tensor, what: str) -> None:
    """Makes `value` the largest that any rank with a part of these tensors has."""
    for peers in _groups(shards):
        meet(peers, what, shards[0].layout.ranks.timeout)
        peers.all_reduce(value, dist.ReduceOp.MAX)


def _groups(shards: Sequence[Shard]) -> dict[Collectives, list[bool]]:
    """Each group that some tensor is sharded over, with whether each one is."""
    by_tensor = [{peers.group: peers for peers in shard.layout.groups} for shard in shards]
    every: dict[Any, Collectives] = {}
    for groups in by_tensor:
        every |= groups
    return {peers: [group in own for own in by_tensor] for group, peers in every.items()}


def _reduce(shards: Sequence[Shard], what: str, partials: Partials, is_sum: bool = True) -> Tensor:
    """Takes one collective for each group, however many tensors there are."""
    first = shards[0]
    ranks = first.layout.ranks
    narrow = all(shard.local.is_floating_point() and shard.local.itemsize < 8 for shard in shards)
    dtype = torch.float32 if narrow else torch.float64
    combine = torch.add if is_sum else torch.maximum
    nothing = first.local.new_full((), 0 if is_sum else -math.inf, dtype=dtype)

    counted = [shard.layout.counted(shard.read()) for shard in shards]
    parts = [part for own in counted for part in own]
    results = iter(partials(parts, dtype) if parts else ())
    totals = []
    for own in counted:
        total = next(results) if own else nothing
        for _ in own[1:]:
            total = combine(total, next(results))
        totals.append(total)

    # Where a group's ranks all have the same tensor, the first one's value counts.
    by_group = _groups(shards)
    for peers, sharded in by_group.items():
        if peers.rank:
            totals = [own if flag else nothing for own, flag in zip(totals, sharded, strict=True)]
    vector = torch.stack(totals).to(ranks.device)
    for peers in by_group:
        meet(peers, f"{what} of {first.layout.names[0]}", ranks.timeout)
        everyone = peers.stack(vector)  # A reduction by the back end may lose a NaN.
        vector = everyone.sum(0) if is_sum else everyone.amax(0)
    return vector.to(first.local.device)
