"""Operators that are not element-wise, yet need no gather. Most reduce a tensor to a scalar."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from . import reductions
from .operators import Arguments, aten
from .shard import Shard
from .sharded_tensor import ShardedTensor, WholeTensor
from .stepping import STEPPING, refuse_mixing_in_a_step


def _add(named: Arguments, in_place: bool) -> Any:
    """Autograd's sum of gradients that `no_sync()` keeps from being averaged, which stays so."""
    pair = [named["self"], named["other"]]
    if torch._C._current_graph_task_id() < 0 or STEPPING.get() is not None:
        return NotImplemented
    if not all(type(each) is ShardedTensor and each.shard.catch_up is None for each in pair):
        return NotImplemented
    first, second = (each.shard for each in pair)
    if not (first.unsent or second.unsent) or first.layout.key != second.layout.key:
        return NotImplemented
    alpha = named.get("alpha", 1)
    if not in_place:
        total = first.local.add(second.local, alpha=alpha)
        return ShardedTensor(Shard(total, first.layout, unsent=True))
    first.local.add_(second.local, alpha=alpha)
    first.unsent = True
    return None


def _zero(named: Arguments) -> Any:
    """Zeros need no averaging first."""
    tensor = named["self"]
    if type(tensor) is ShardedTensor:
        tensor.shard.unsent = False
    return NotImplemented


def _put_where(named: Arguments) -> Any:
    """`tensor[mask] = value`, which is element-wise."""
    tensor = named["self"]
    mask, *others = named["indices"]
    value = named["values"]
    is_mask = mask is not None and mask.dtype == torch.bool and mask.shape == tensor.shape
    if others or not is_mask or value.ndim or named.get("accumulate"):
        return NotImplemented
    return aten.masked_fill_.Tensor(tensor, mask, value)


# Reductions to scalars.


def _shards_of(tensors: Sequence[Tensor]) -> list[Shard] | None:
    """Their shards, if reducing those is both possible and of use."""
    shards = [each.shard for each in tensors if type(each) is ShardedTensor]
    if len(shards) < len(tensors) or any(shard.local.is_complex() for shard in shards):
        return None
    for shard in shards:
        refuse_mixing_in_a_step(shard.layout)
    return None if all(shard.layout.is_whole for shard in shards) else shards


def _to_scalar(reduce: Callable[[list[Shard]], Tensor], real: bool = True) -> Callable[..., Any]:
    """A shortcut for an operator that is given no dimensions. It takes floats, or else bools."""

    def shortcut(named: Arguments) -> Any:
        tensor = named["self"]
        shards = _shards_of([tensor])
        if not shards or named.get("dim") or named.get("keepdim"):
            return NotImplemented
        if not (tensor.is_floating_point() if real else tensor.dtype == torch.bool):
            return NotImplemented
        return reduce(shards)[0].to(named.get("dtype") or tensor.dtype, copy=True)

    return shortcut


def _norm(named: Arguments) -> Any:
    order = named.get("ord", 2)
    if not order > 0:
        return NotImplemented
    return _to_scalar(lambda shards: reductions.norms(shards, order))(named)


def _norms(named: Arguments) -> Any:
    tensors = named["self"]
    order = named.get("ord", 2)
    dtype = named.get("dtype")
    ours = [each for each in tensors if type(each) is ShardedTensor]
    shards = _shards_of(ours)
    if not shards or not order > 0:
        return NotImplemented
    vector = reductions.norms(shards, order)
    types = {dtype or tensor.dtype for tensor in ours}
    by_type = {each: vector.to(each) for each in types}
    norms = {id(each): by_type[dtype or each.dtype][n] for n, each in enumerate(ours)}
    return [
        norms[id(each)] if id(each) in norms else torch.linalg.vector_norm(each, order, dtype=dtype)
        for each in tensors
    ]


def _unscale(named: Arguments) -> Any:
    """GradScaler's operator, whose finding of an infinity all ranks must share."""
    shards = _shards_of([each for each in named["self"] if isinstance(each, WholeTensor)])
    if not shards:
        return NotImplemented
    local = [each.shard.read() if type(each) is ShardedTensor else each for each in named["self"]]
    found = named["found_inf"]
    torch._amp_foreach_non_finite_check_and_unscale_(local, found, named["inv_scale"])
    reductions.agree_on_largest(shards, found, "the check for infinities")
    return None


def _mean(shards: list[Shard]) -> Tensor:
    return reductions.sums(shards) / math.prod(shards[0].layout.whole_shape)


def _any(shards: list[Shard]) -> Tensor:
    return reductions.largest(shards, Tensor.bool) > 0


def _all(shards: list[Shard]) -> Tensor:
    return reductions.largest(shards, Tensor.logical_not) <= 0


# Each may return NotImplemented, which leaves the operator to its kind.
SHORTCUTS: dict[Any, Callable[[Arguments], Any]] = {
    aten.add.Tensor: lambda named: _add(named, in_place=False),
    aten.add_.Tensor: lambda named: _add(named, in_place=True),
    aten.zero_.default: _zero,
    aten.index_put_.default: _put_where,
    aten.is_same_size.default: lambda named: named["self"].shape == named["other"].shape,
    aten.is_pinned.default: lambda named: named["self"].shard.local.is_pinned(),
    aten.sum.default: _to_scalar(reductions.sums),
    aten.mean.default: _to_scalar(_mean),
    aten.max.default: _to_scalar(lambda shards: reductions.largest(shards, torch.positive)),
    aten.min.default: _to_scalar(lambda shards: -reductions.largest(shards, torch.neg)),
    aten.any.default: _to_scalar(_any, real=False),
    aten.all.default: _to_scalar(_all, real=False),
    aten.linalg_vector_norm.default: _norm,
    aten._foreach_norm.Scalar: _norms,
    aten._amp_foreach_non_finite_check_and_unscale_.default: _unscale,
}
