"""Runs an element-wise operator on the local parts of its tensors."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from .layout import Layout
from .operators import Arguments, Operator, call
from .shard import Shard
from .sharded_tensor import GatheredView, ShardedTensor, WholeTensor
from .stepping import STEPPING

Columns = dict[str, Sequence[Any]]  # each argument's tensors; one, unless the operator takes lists


def wrapped(local: Tensor, layout: Layout | None) -> Tensor:
    """A result that every rank would hold whole is a plain tensor."""
    if layout is None or (layout.is_whole and not layout.rearranged):
        return local
    return ShardedTensor(Shard(local.contiguous(), layout))


def run_element_wise(func: Any, operator: Operator, named: Arguments) -> Any:
    """One for lists takes each position by itself. Returns NotImplemented if it must gather."""
    over_lists = isinstance(named.get("self"), list | tuple)
    columns: Columns = {}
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

    for_replica = _is_differentiated(columns) and operator.reads_values and not operator.written
    found = _alike(columns) if operator.reads_values and not for_replica else None
    layouts, parts = found or _converted(columns, operator, for_replica)
    if NotImplemented in layouts:
        return NotImplemented
    local = {
        name: part if over_lists else part[0] for name, part in zip(columns, parts, strict=True)
    }
    result = call(func, named | local)
    if operator.written:
        return result
    if over_lists:
        return list(map(wrapped, result, layouts))
    return pytree.tree_map_only(Tensor, lambda each: wrapped(each, layouts[0]), result)


def _is_differentiated(columns: Columns) -> bool:
    """Whether this is part of a loss or of its gradient, which are each replica's own.

    The result then must not be sharded over dp, since it may differ between the replicas.
    """
    if torch._C._current_graph_task_id() >= 0 and STEPPING.get() is None:
        return True
    tensors = (tensor for column in columns.values() for tensor in column)
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def _alike(columns: Columns) -> tuple[list[Any], list[list[Tensor]]] | None:
    """The quick way, for an optimizer's lists: at each position, all have the first one's layout.

    Returns those layouts and each column's local tensors, as `_converted` does.
    """
    first = next(iter(columns.values()))
    if not all(type(each) is ShardedTensor for each in first):
        return None
    layouts = [each.shard.layout for each in first]
    parts = []
    for column in columns.values():
        part = []
        for tensor, layout in zip(column, layouts, strict=True):
            if type(tensor) is ShardedTensor and tensor.shard.layout is layout:
                part.append(tensor.shard.read())
            elif type(tensor) is Tensor and (
                tensor.ndim == 0 or (layout.is_whole and tensor.shape == layout.shape)
            ):
                part.append(tensor)
            else:
                return None
        parts.append(part)
    return layouts, parts


def _converted(
    columns: Columns,
    operator: Operator,
    for_replica: bool,
) -> tuple[list[Any], list[list[Tensor]]]:
    written = [name in operator.written for name in columns]
    layouts = [_common_layout(row, written) for row in zip(*columns.values(), strict=True)]
    if NotImplemented in layouts:
        return layouts, []
    if for_replica:
        layouts = [layout and layout.without_run for layout in layouts]
    read = operator.reads_values
    return layouts, [
        [_part(tensor, layout, read) for tensor, layout in zip(column, layouts, strict=True)]
        for column in columns.values()
    ]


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
