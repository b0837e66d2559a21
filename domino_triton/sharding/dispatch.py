"""Runs torch's operators on sharded tensors, to the result that the whole tensors would give.

    element-wise       Each rank computes its part. The result is sharded alike.
    to a scalar        Norms, sums, extremes and the check for infinities reduce over the ranks.
    a view             Nothing moves until the view is read or written.
    anything else      The tensors are gathered, and each rank keeps its part of any that changed.

A result that every rank would hold whole is a plain tensor.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import optimizer as torch_optimizer
from torch.utils import _foreach_utils
from torch.utils import _pytree as pytree

from . import reductions
from .direct_use import note_direct_use
from .layout import Layout
from .meetings import meet
from .operators import Kind, Operator, aten, describe
from .shard import Shard
from .sharded_tensor import GatheredView, ShardedTensor, ViewStep, WholeTensor, laid_out
from .stepping import STEPPING, refuse_mixing_in_a_step

Arguments = dict[str, Any]  # by name


def dispatch(func: Any, args: Sequence[Any], kwargs: Arguments) -> Any:
    operator = describe(func)
    kind = operator.kind
    if kind is Kind.ALIAS:
        return args[0] if operator.written else _alias(args[0])
    if kind is Kind.COMPOSITE:
        return func.decompose(*args, **kwargs)
    if kind is Kind.RESHAPES_IN_PLACE:
        raise RuntimeError(
            f"{func.overloadpacket.__name__} would change a sharded tensor's shape or memory in "
            "place; use the form that returns a new tensor, or copy_ the values"
        )
    named = dict(zip(operator.names, args, strict=False)) | kwargs
    if operator.reads_values and torch.is_grad_enabled():
        for tensor in _ours_in(named):
            if tensor.requires_grad and tensor.grad_fn is None and type(tensor) is ShardedTensor:
                note_direct_use(tensor)
    if kind is Kind.VIEW and isinstance(args[0], WholeTensor) and len(_ours_in(named)) == 1:
        return _view(func, args, kwargs)
    if kind is Kind.NEW:
        return _new(func, named)

    shortcut = SHORTCUTS.get(func)
    result = shortcut(named) if shortcut else NotImplemented
    if result is NotImplemented and kind is Kind.ELEMENT_WISE:
        result = _element_wise(func, operator, named)
    if result is NotImplemented:
        result = _gathered(func, operator, named)
    if not operator.written:
        return result

    for tensor in _ours_in({name: named.get(name) for name in operator.written}):
        tensor.shard.writes += 1
    if len(operator.returned) == 1:
        return named.get(operator.returned[0] or "", result)
    pairs = zip(operator.returned, result or (), strict=True)
    return tuple(named.get(name or "", each) for name, each in pairs) or None


def _ours_in(named: Arguments) -> list[WholeTensor]:
    found = []
    for value in named.values():
        if isinstance(value, WholeTensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += [each for each in value if isinstance(each, WholeTensor)]
    return found


def _call(func: Any, named: Arguments) -> Any:
    """Calls an operator, whose first argument is often named `self`, and so goes by position."""
    first, *rest = named.items()
    return func(first[1], **dict(rest))


def _wrapped(local: Tensor, layout: Layout | None) -> Tensor:
    if layout is None or (layout.is_whole and not layout.rearranged):
        return local
    return ShardedTensor(Shard(local.contiguous(), layout))


# Views and new tensors.


def _alias(tensor: WholeTensor) -> Tensor:
    with torch.inference_mode(tensor.is_inference()):
        if isinstance(tensor, GatheredView):
            return GatheredView(tensor.shard, tensor.steps, tensor)
        return ShardedTensor(tensor.shard)


def _view(func: Any, args: Sequence[Any], kwargs: Arguments) -> Any:
    base, *rest = args
    extent = math.prod(base.shard.layout.whole_shape) * base.shard.local.itemsize // base.itemsize
    memory = torch.empty(extent, dtype=base.dtype, device="meta")
    outline = memory.as_strided(base.shape, base.stride(), base.storage_offset())

    def geometry(tensor: Tensor) -> tuple[Any, ...]:
        return tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype

    def view(like: Tensor, index: int | None) -> Tensor:
        if geometry(like) == geometry(outline):
            return _alias(base)
        steps = (*getattr(base, "steps", ()), ViewStep(func, rest, kwargs, index))
        with torch.inference_mode(base.is_inference()):
            return GatheredView(base.shard, steps, like)

    result = func(outline, *rest, **kwargs)
    if isinstance(result, Tensor):
        return view(result, None)
    return [view(like, index) for index, like in enumerate(result)]


def _new(func: Any, named: Arguments) -> Tensor:
    """A new tensor of the same shape is sharded alike. Autograd makes gradients this way."""
    tensor = named["self"]
    named = named | {"self": tensor.shard.local, "dtype": named.get("dtype") or tensor.dtype}
    strides = tuple(named.get("stride", tensor.stride()))
    same = tuple(named["size"]) == tensor.shape and strides == tensor.stride()
    if not (same and isinstance(tensor, ShardedTensor)):
        return _call(func, named)
    named["size"] = tensor.local.shape
    if "stride" in named:
        named["stride"] = tensor.local.stride()
    return _wrapped(_call(func, named), tensor.shard.layout)


# Element-wise operators.


def _element_wise(func: Any, operator: Operator, named: Arguments) -> Any:
    """Runs one on the local tensors. One for lists takes each position in them by itself."""
    over_lists = isinstance(named.get("self"), list | tuple)
    columns = {}
    for name, value in named.items():
        if (
            over_lists
            and isinstance(value, list | tuple)
            and value
            and isinstance(value[0], Tensor)
        ):
            columns[name] = value
        elif isinstance(value, Tensor) and not over_lists:
            columns[name] = [value]
        elif isinstance(value, WholeTensor):
            return NotImplemented
    if len({len(column) for column in columns.values()}) > 1:
        return NotImplemented  # torch has the words for that.

    written = [name in operator.written for name in columns]
    rows = list(zip(*columns.values(), strict=True))
    layouts = [_common_layout(row, written) for row in rows]
    if NotImplemented in layouts:
        return NotImplemented
    parts = [
        [_part(tensor, layout, operator.reads_values) for tensor in row]
        for row, layout in zip(rows, layouts, strict=True)
    ]
    local = {
        name: list(column) if over_lists else column[0]
        for name, column in zip(columns, zip(*parts, strict=True), strict=True)
    }
    result = _call(func, named | local)
    if operator.written:
        return result
    if over_lists:
        return list(map(_wrapped, result, layouts))
    return pytree.tree_map_only(Tensor, lambda each: _wrapped(each, layouts[0]), result)


def _common_layout(tensors: Sequence[Tensor], written: Sequence[bool]) -> Any:
    """The layout to compute in: that of what is written, or else the one that needs no gather.

    It is None where no tensor is sharded, and NotImplemented where there is no such layout.
    """
    layout = None
    for tensor, is_written in zip(tensors, written, strict=True):
        if isinstance(tensor, GatheredView):
            return NotImplemented
        if isinstance(tensor, ShardedTensor):
            own = tensor.shard.layout
            if is_written:
                layout = own
                break
            if layout is None or len(own.groups) > len(layout.groups):
                layout = own
    if layout is None:
        return None

    shape = layout.whole_shape
    for tensor, is_written in zip(tensors, written, strict=True):
        if isinstance(tensor, ShardedTensor):
            own = tensor.shard.layout
            fits = own is layout or not is_written or own.key == layout.key
        else:
            fits = not isinstance(tensor, GatheredView)
            fits = fits and (layout.is_whole or not is_written or tensor.ndim == 0)
        if not fits or (tensor.shape != shape and not _expands_to(tensor.shape, shape)):
            return NotImplemented
    return layout


def _expands_to(shape: Sequence[int], whole: Sequence[int]) -> bool:
    pairs = zip(shape[::-1], whole[::-1], strict=False)
    return len(shape) <= len(whole) and all(size in (1, other) for size, other in pairs)


def _part(tensor: Tensor, layout: Layout | None, read: bool) -> Tensor:
    if isinstance(tensor, ShardedTensor):
        assert layout is not None
        if not read:
            return tensor.shard.local
        if tensor.shape == layout.whole_shape:
            return tensor.shard.laid_out_as(layout)
        tensor = tensor.whole()
    if layout is None or layout.is_whole or tensor.ndim == 0:
        return tensor
    return layout.cut(tensor.expand(layout.whole_shape))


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


# Everything else.


def _gathered(func: Any, operator: Operator, named: Arguments) -> Any:
    what = func.overloadpacket.__name__
    wholes: dict[Shard, Tensor] = {}

    def gather(tensor: WholeTensor) -> Tensor:
        shard = tensor.shard
        if shard not in wholes:
            refuse_mixing_in_a_step(shard.layout)
            wholes[shard] = shard.whole(what)
        return tensor.within(wholes[shard])

    result = _call(func, pytree.tree_map_only(WholeTensor, gather, named))
    changed = _ours_in({name: named.get(name) for name in operator.written})
    for shard in dict.fromkeys(tensor.shard for tensor in changed):
        whole = wholes[shard]
        if operator.random:
            whole = _first_ranks(whole, shard.layout, what)
        if whole is not shard.local:
            shard.local.copy_(laid_out(whole, shard.layout))
    if operator.random and not operator.reads_values:  # such as randn_like, for noise on weights
        return _first_ranks(result, next(iter(wholes)).layout, what)
    return result


def _first_ranks(values: Tensor, layout: Layout, what: str) -> Tensor:
    """Returns the first rank's random values, since the ranks may have different seeds."""
    ranks = layout.ranks
    shared = values.to(ranks.device).contiguous()
    for peers in ranks.tp, ranks.dp:
        meet(peers, f"{what} of {layout.names[0]}", ranks.timeout)
        peers.broadcast(shared)
    return shared.to(values.device)


WholeTensor.dispatch = dispatch
# torch takes its fast paths for lists only with the types that it is told of, as it is of DTensor.
for _module in _foreach_utils, torch_optimizer:
    _module._foreach_supported_types.append(ShardedTensor)
