"""Tensors that stand for a whole one, and hold this rank's part: parameters, gradients and state.

`.shape` is the whole tensor's. dispatch.py says what each of torch's operators does with one. Our
own code does not go through those, but takes the local tensors by the functions at the end.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from .layout import Layout
from .placement import Box, Piece, Placement
from .ranks import Ranks
from .shard import Shard
from .stepping import optimizer_being_made, refuse_mixing_in_a_step

_TENSOR: Any = Tensor


class WholeTensor(Tensor):
    """A tensor with no memory of its own, whose values `whole` gathers.

    `dispatch` runs an operator on such tensors. dispatch.py sets it, since it is built on them.
    """

    dispatch: ClassVar[Callable[..., Any]]
    shard: Shard
    __torch_function__: Any = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls,
        func: Any,
        types: Any,
        args: Any = (),
        kwargs: Any = None,
    ) -> Any:
        return WholeTensor.dispatch(func, args, kwargs or {})

    def within(self, whole: Tensor) -> Tensor:
        """Returns this tensor's view of its shard's whole tensor."""
        return whole

    def whole(self, what: str = "a read") -> Tensor:
        """Returns the values as a plain tensor. All the ranks that have a part call it."""
        refuse_mixing_in_a_step(self.shard.layout)
        return self.within(self.shard.whole(what))

    def numpy(self, *, force: bool = False) -> Any:
        values = self.whole().detach().requires_grad_(self.requires_grad)
        array = values.numpy(force=force)
        array.flags.writeable = False  # It may be a copy, to which a write would be lost.
        return array

    def tolist(self) -> Any:
        return self.whole().tolist()

    def data_ptr(self) -> int:
        return self._memory().data_ptr()

    def untyped_storage(self) -> Any:
        return self._memory().untyped_storage()

    def _memory(self) -> Tensor:
        self.detach()  # So that dispatch.py sees this use too.
        if self.shard.quantized:
            raise RuntimeError(
                f"{self.shard.layout.names[0]} is quantized to nf4, so no memory holds its values; "
                "save dt.full_state_dict(model), or call model.save_pretrained"
            )
        if not self.shard.layout.is_whole:
            raise RuntimeError(
                f"{self.shard.layout.names[0]} is sharded, so no memory here holds it whole; "
                "save dt.full_state_dict(model), or take this rank's part as tensor.local"
            )
        return self.whole()

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickles the whole values as a plain tensor, which loads at any layout."""
        values = self.whole("a save").detach()
        if self.shard.quantized or not self.shard.layout.is_whole:
            values = values.cpu()  # A pickler keeps every tensor until it ends.
        if isinstance(self, nn.Parameter):
            return nn.Parameter(values, self.requires_grad).__reduce_ex__(protocol)
        return values.requires_grad_(self.requires_grad).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        copy: Tensor
        if isinstance(self, ShardedTensor):
            copy = ShardedTensor(self.shard.converted(self.dtype, self.device, copy=True))
        else:
            copy = self.detach().clone()
        if isinstance(self, nn.Parameter):
            return nn.Parameter(copy, self.requires_grad)
        return copy.requires_grad_(self.requires_grad)

    def __repr__(self) -> str:  # type: ignore[override]
        """Needs no other rank, so it shows the values only where they are all here."""
        shard = self.shard
        if shard.quantized:
            values = f"{list(self.shape)}, {self.dtype} from nf4, {self.device}"
        elif shard.layout.is_whole:
            values = repr(self.within(shard.local))
        else:
            values = f"{list(self.shape)}, {self.dtype}, {self.device}"
        return f"{type(self).__name__}({values}, of {', '.join(shard.layout.names)})"

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if self.ndim == 0 else object.__format__(self, spec)


class ShardedTensor(WholeTensor):
    """A whole tensor, of which this rank has `local`. Its `placement` says which part that is."""

    # Set on a gradient that our layers have made, and so is averaged over dp or marked `unsent`.
    from_our_layers = False

    def __new__(cls, shard: Shard) -> Self:
        local = shard.local
        shape = shard.layout.whole_shape
        tensor = _TENSOR._make_wrapper_subclass(cls, shape, dtype=local.dtype, device=local.device)
        tensor.shard = shard
        return tensor

    @property
    def local(self) -> Tensor:
        """This rank's part, to read: the tp shard, or a flat run of it where dp shards it too."""
        return self.shard.read() if self.shard.quantized else self.shard.local

    @property
    def placement(self) -> Placement:
        return self.shard.layout.placement

    @property
    def is_leaf(self) -> bool:  # type: ignore[override]
        optimizer = optimizer_being_made()
        if optimizer is not None:
            self.shard.layout.ranks.note_holder(optimizer)
        return _TENSOR.is_leaf.__get__(self)

    @property
    def data(self) -> Tensor:
        return _TENSOR.data.__get__(self)

    @data.setter
    def data(self, values: Tensor) -> None:
        """Takes other values, of any type and device. `Module.to` casts and moves this way."""
        old = self.shard
        if isinstance(values, ShardedTensor) and values.shard is old:
            return
        if values.shape != self.shape:
            raise ValueError(
                f"{old.layout.names[0]} is {list(self.shape)}, and cannot take {list(values.shape)}"
            )
        if old.quantized:
            self._take_quantized(values)
            return
        old.read()
        local = laid_out(values.detach(), old.layout)
        if not (isinstance(values, ShardedTensor) or old.layout.is_whole):
            local = local.clone(memory_format=torch.contiguous_format)
        self.shard = Shard(local.contiguous().detach(), old.layout, old.writes + 1)
        _TENSOR.data.__set__(self, ShardedTensor(self.shard))

    def _take_quantized(self, values: Any) -> None:
        """Takes its own codes in another type or on another device, and nothing else."""
        old = self.shard
        is_quantized = isinstance(values, ShardedTensor) and values.shard.quantized
        if not (is_quantized and values.shard.layout is old.layout):
            old.check_writable()
        self.shard = values.shard
        self.shard.writes = old.writes + 1
        _TENSOR.data.__set__(self, ShardedTensor(self.shard))


@dataclass(frozen=True)
class ViewStep:
    """One view operator, and which of its results is meant if it has several."""

    func: Any
    args: Sequence[Any]
    kwargs: dict[str, Any]
    index: int | None

    def __call__(self, tensor: Tensor) -> Tensor:
        result = self.func(tensor, *self.args, **self.kwargs)
        return result if self.index is None else result[self.index]


class GatheredView(WholeTensor):
    """A view of a sharded tensor, such as some rows. It is gathered when it is read or written."""

    steps: tuple[ViewStep, ...]

    def __new__(cls, shard: Shard, steps: tuple[ViewStep, ...], like: Tensor) -> Self:
        tensor = _TENSOR._make_wrapper_subclass(
            cls,
            like.shape,
            like.stride(),
            like.storage_offset(),
            dtype=like.dtype,
            device=shard.local.device,
        )
        tensor.shard = shard
        tensor.steps = steps
        return tensor

    def within(self, whole: Tensor) -> Tensor:
        for step in self.steps:
            whole = step(whole)
        return whole


def sharded_parameter(local: Tensor, layout: Layout) -> nn.Parameter:
    return nn.Parameter(ShardedTensor(Shard(local, layout)))


def copy_of_parameter(original: Any, placement: Placement) -> nn.Parameter:
    """A parameter with the same tp shard under other names, which dp does not shard."""
    layout = replace(original.shard.layout.without_run, placement=placement)
    return sharded_parameter(tp_shard(original).clone(), layout)


def set_placement(parameter: Any, placement: Placement) -> None:
    """Gives the pieces other names. A plain tensor may stand in for a parameter that is whole."""
    if isinstance(parameter, ShardedTensor):
        parameter.shard.layout = replace(parameter.shard.layout, placement=placement)
    else:
        parameter.placement = placement


def whole_placement(name: str, tensor: Tensor, tp_size: int) -> Placement:
    """The placement of a plain tensor, which every tp rank holds."""
    length = len(tensor) if tensor.ndim else 1
    return Placement((Piece(name, length, 0, length, tuple(range(tp_size))),), replicated=True)


def layout_of(tensor: Tensor, ranks: Ranks) -> Layout:
    if isinstance(tensor, ShardedTensor):
        return tensor.shard.layout
    placement = whole_placement("a parameter of your own", tensor, ranks.tp.size)
    return Layout(placement, tensor.shape, ranks)


def laid_out(tensor: Tensor, layout: Layout) -> Tensor:
    """Returns the local part, in `layout`, of any tensor that has its whole shape."""
    if isinstance(tensor, ShardedTensor):
        return tensor.shard.laid_out_as(layout)
    return layout.cut(tensor.whole() if isinstance(tensor, WholeTensor) else tensor)


def sharded_like(values: Tensor, like: ShardedTensor) -> ShardedTensor:
    """Returns a copy of this rank's part of a whole tensor, laid out like another."""
    layout = like.shard.layout
    local = laid_out(values.detach(), layout).clone(memory_format=torch.contiguous_format)
    return ShardedTensor(Shard(local, layout))


def sharded_if_whole(state: Any, parameter: ShardedTensor) -> Any:
    """Shards optimizer state that a load has left whole. Any other value stays as it is."""
    whole = type(state) is Tensor and state.shape == parameter.shape
    if whole and not parameter.shard.layout.is_whole:
        return sharded_like(state, parameter)
    return state


def local_shape(tensor: Tensor) -> torch.Size:
    """The shape of this rank's tp shard, which is what kernels see."""
    return tensor.shard.layout.shape if isinstance(tensor, ShardedTensor) else tensor.shape


def local_of(tensor: Tensor) -> Tensor:
    """This rank's memory of any tensor, as it stands."""
    return tensor.shard.local if isinstance(tensor, ShardedTensor) else tensor


def tp_shard(tensor: Tensor) -> Tensor:
    """This rank's tp shard, up to date. All replicas call it, unless it is known to be here."""
    if isinstance(tensor, ShardedTensor):
        return tensor.shard.layout.tp_shard(tensor.shard.read())
    return tensor.detach()


def store_tp_shard(parameter: Any, values: Tensor) -> None:
    parameter.shard.check_writable()
    torch.autograd.graph.increment_version(parameter)
    parameter.shard.read().copy_(parameter.shard.layout.run_of(values))


def own_boxes(tensor: Tensor, placement: Placement) -> Iterator[Box]:
    """Views of this rank's memory, to fill. The tensor counts as changed."""
    torch.autograd.graph.increment_version(tensor)
    if isinstance(tensor, ShardedTensor):
        tensor.shard.check_writable()
        return tensor.shard.layout.boxes(tensor.shard.read(), placement)
    return placement.boxes(tensor.detach())


def whole_shapes(tensor: Tensor, placement: Placement) -> dict[str, tuple[int, ...]]:
    """The shape of each named tensor that the placement has a piece of."""
    outline = torch.empty(local_shape(tensor), device="meta")
    return {box.name: box.shape for box in placement.boxes(outline)}


def stamp(tensor: Tensor) -> tuple[int, int]:
    """A value that changes when the tensor is written to, cast or moved."""
    if isinstance(tensor, ShardedTensor):
        return tensor._version, tensor.shard.writes
    return tensor._version, tensor.data_ptr()
