"""Runs torch's operators on sharded tensors, to the result that the whole tensors would give.

By the kind of operator:
    element-wise       Each rank computes its part. The result is sharded alike.
    to a scalar        Norms, sums, extremes and the check for infinities reduce over the ranks.
    a view             Nothing moves until the view is read or written.
    anything else      The tensors are gathered, and each rank keeps its part of any that changed.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import optimizer as torch_optimizer
from torch.utils import _foreach_utils
from torch.utils import _pytree as pytree

from .direct_use import in_a_function, note_direct_use
from .element_wise import run_element_wise, wrapped
from .layout import Layout
from .meetings import meet
from .operators import Arguments, Kind, Operator, call, describe
from .shard import Shard
from .sharded_tensor import GatheredView, ShardedTensor, ViewStep, WholeTensor, laid_out
from .shortcuts import SHORTCUTS
from .stepping import refuse_mixing_in_a_step

aten = torch.ops.aten


def dispatch(func: Any, args: Sequence[Any], kwargs: Arguments) -> Any:
    operator = describe(func)
    kind = operator.kind
    if in_a_function() or (operator.reads_values and torch.is_grad_enabled()):
        for tensor in _ours_in(dict(enumerate(args)) | kwargs):
            note_direct_use(tensor)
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
    if kind is Kind.VIEW and isinstance(args[0], WholeTensor) and len(_ours_in(named)) == 1:
        return _view(func, args, kwargs)
    if kind is Kind.NEW:
        return _new(func, named)

    if func in (aten._to_copy.default, aten.copy_.default):
        result = _with_codes(func, named)
        if result is not None:
            return result
    changed = _ours_in({name: named.get(name) for name in operator.written})
    for tensor in changed:
        tensor.shard.check_writable()

    shortcut = SHORTCUTS.get(func)
    result = shortcut(named) if shortcut else NotImplemented
    if result is NotImplemented and kind is Kind.ELEMENT_WISE:
        result = run_element_wise(func, operator, named)
    if result is NotImplemented:
        result = _gathered(func, operator, named)
    if not operator.written:
        return result

    for tensor in changed:
        tensor.shard.note_write()
    if len(operator.returned) == 1:
        return named.get(operator.returned[0] or "", result)
    pairs = zip(operator.returned, result or (), strict=True)
    return tuple(named.get(name or "", each) for name, each in pairs) or None


def _ours_in(named: Mapping[Any, Any]) -> list[WholeTensor]:
    found = []
    for value in named.values():
        if isinstance(value, WholeTensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += [each for each in value if isinstance(each, WholeTensor)]
    return found


def _with_codes(func: Any, named: Arguments) -> Tensor | None:
    """Casts, moves or copies a quantized weight with no expansion. Returns None for all else."""
    tensor = named["self"]
    if type(tensor) is not ShardedTensor or not tensor.shard.quantized:
        return None
    if func is aten.copy_.default:
        source = named["src"]
        taken = type(source) is ShardedTensor and tensor.shard.take_codes(source.shard)
        return tensor if taken else None
    dtype = named.get("dtype") or tensor.dtype
    device = named.get("device") or tensor.device
    if dtype not in (torch.float32, torch.bfloat16, torch.float16):
        return None
    is_plain_copy = dtype == tensor.dtype and device == tensor.device
    return ShardedTensor(tensor.shard.converted(dtype, device, copy=is_plain_copy))


# Views and new tensors.


def _alias(tensor: WholeTensor) -> Tensor:
    if tensor.is_inference() != torch.is_inference_mode_enabled():
        with torch.inference_mode(tensor.is_inference()):  # A view is of its base's kind.
            return _alias(tensor)
    if type(tensor) is GatheredView:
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
        return call(func, named)
    named["size"] = tensor.local.shape
    if "stride" in named:
        named["stride"] = tensor.local.stride()
    return wrapped(call(func, named), tensor.shard.layout)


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

    result = call(func, pytree.tree_map_only(WholeTensor, gather, named))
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
