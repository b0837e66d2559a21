"""What a plan asks of a sublayer.

A sublayer takes full normalised rows, uses its shard of the weights, and leaves a partial sum. For
each chunk it reads `ctx.normed` and writes `ctx.partial`. Backward, it reads `ctx.d_partial` and
writes `ctx.d_normed`. The boundaries on either side apply its norms, its output bias and its scale.
"""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, ClassVar, Generic, Self

import torch
from torch import Tensor

from ..kernels.add_norm import Norm
from ..scheduler.plan import MAIN, Op
from ..sharding.factory import ParameterFactory
from ..sharding.record import placement_of
from ..sharding.sharded_tensor import set_placement
from .call import Inputs
from .hook_refusals import MayRefuseHooks
from .op_context import BackwardOp, Context, OpContext, PartialGradient
from .setup import Setup

POST_NORMS = ("rms", "rms+1")
NORMS = (*POST_NORMS, "layer")

# The buffers that a plan starts with, by name, and how each is made from a call's inputs.
Sources = Mapping[str, Callable[[Inputs], Any]]


@dataclass(frozen=True)
class DerivedSource:
    """A source that takes kernels to make. Those become the plan's first ops, and are replayed."""

    take: Callable[[Inputs], tuple[Any, ...]]  # gives `make` its arguments, and launches nothing
    make: Callable[..., Any]

    def __call__(self, inputs: Inputs) -> Any:
        return self.make(*self.take(inputs))

    def op(self, name: str, arguments: str) -> Op:
        return Op(name, None, MAIN, lambda values: self.make(*values), [arguments], [name])


@dataclass(frozen=True, eq=False)
class NormSpec:
    """A norm at a boundary. With a `kind` of None there is none, and with no weight no gain."""

    kind: str | None
    eps: float
    weight: Tensor | None
    bias: Tensor | None = None

    def for_kernel(self, weight: Tensor | None, bias: Tensor | None = None) -> Norm | None:
        """Returns the kernel's argument, given the parameters' values as an op has read them."""
        if self.kind is None:
            return None
        return Norm(weight, bias, self.eps, self.kind == "layer", gain_offset(self.kind))


@dataclass(frozen=True)
class RowFormat:
    """The form in which a boundary writes and gathers full rows. This one is a plain matrix.

    A subclass that is `encoded` packs them into other bytes, a row at a time so that an all-gather
    can join the ranks' parts. The boundary's kernel must know how to write its `view`.
    """

    dtype: torch.dtype  # of the rows in plain form
    encoded: ClassVar[bool] = False

    def buffer(self, rows: str) -> str:
        """Returns the name of the buffer that holds, in this format, the rows of that name."""
        return rows

    def allocate(self, rows: int, width: int, device: torch.device) -> Tensor:
        return torch.empty(rows, width, dtype=self.dtype, device=device)

    def view(self, memory: Tensor, width: int) -> Any:
        """Returns what a kernel takes for some rows of a buffer from `allocate`."""
        return memory


class Sublayer(MayRefuseHooks, Generic[Context]):
    """A part of a model between two boundaries. It is never called: it lists its ops for a plan.

    It is made with its options, gets this rank's parameters in `bind`, and is then asked for ops
    once for each program. Its keywords say what the boundaries do around it:

        (x + dropout(residual_scale * post_norm(sublayer(norm(x))))) * layer_scalar

    norm:             "rms", "rms+1" (whose gain is 1 + weight), "layer" or None.
    eps:              of all its norms.
    residual_dropout: the probability of that dropout.
    post_norm:        "rms", "rms+1" or None.
    residual_scale:   a positive factor.
    layer_scale:      whether it has `layer_scalar`, an fp32 buffer of one value that starts as 1.
    """

    # Where its buffers are declared.
    context_type: type[OpContext] = OpContext
    # Whether its output and its input's gradient are whole on every rank, and need no sum over tp.
    replicated = False
    # Whether a chunk's ops need nothing of any other chunk's.
    row_wise = False
    # Whether a bounded plan may run one chunk's `inner_ops` again by themselves, the last chunk's
    # first. They then read what the forward pass has saved of earlier chunks, or `key_ops` made.
    recomputes_by_chunk = False
    # Whether its ops do the same at every call, so that a graph can stand in for them unasked.
    capturable = True
    # The keywords that make another like it, for the tuner to time. See `keep_options`.
    options: dict[str, Any] | None = None

    norm_weight: Tensor | None  # [hidden], as are the next two
    norm_bias: Tensor | None
    post_norm_weight: Tensor | None
    layer_scalar: Tensor  # [1], only with `layer_scale`

    def __init__(
        self,
        hidden: int,
        *,
        norm: str | None = "rms",
        eps: float = 1e-5,
        residual_dropout: float = 0.0,
        post_norm: str | None = None,
        residual_scale: float = 1.0,
        layer_scale: bool = False,
    ) -> None:
        super().__init__()
        check_sizes(hidden=hidden)
        check_positive(residual_scale=residual_scale)
        _check_norm("norm", norm, NORMS)
        _check_norm("post_norm", post_norm, POST_NORMS)
        check_probability("residual_dropout", residual_dropout)
        if not isinstance(layer_scale, bool):
            raise TypeError(
                f"layer_scale={layer_scale!r} is not True or False; "
                "the factor itself is the buffer layer_scalar"
            )
        self.hidden = hidden
        self.norm = norm
        self.eps = eps
        self.residual_dropout = residual_dropout
        self.post_norm = post_norm
        self.residual_scale = residual_scale
        self.layer_scale = layer_scale
        self.bound = False
        for name in "norm_weight", "norm_bias", "post_norm_weight":
            self.register_parameter(name, None)

    def keep_options(self, **own: Any) -> None:
        """Sets `options` from a subclass's own arguments, and those that every sublayer has."""
        self.options = {
            "hidden": self.hidden,
            **own,
            "norm": self.norm,
            "eps": self.eps,
            "residual_dropout": self.residual_dropout,
            "post_norm": self.post_norm,
            "residual_scale": self.residual_scale,
            "layer_scale": self.layer_scale,
        }

    def bind(self, factory: ParameterFactory) -> None:
        """Makes this rank's parameters."""
        if self.bound:
            raise ValueError(
                f"this {type(self).__name__} is already in a stack; make a new one for each place"
            )
        self.bound = True
        if self.norm:
            initial = 1 - gain_offset(self.norm)
            self.norm_weight = factory.replicated("norm.weight", self.hidden, initial)
        if self.norm == "layer":
            self.norm_bias = factory.replicated("norm.bias", self.hidden)
        if self.post_norm:
            initial = 1 - gain_offset(self.post_norm)
            self.post_norm_weight = factory.replicated("post_norm.weight", self.hidden, initial)
        if self.layer_scale:
            self.register_buffer("layer_scalar", factory.buffer("layer_scalar", 1, 1.0))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise TypeError(f"{type(self).__name__} runs only inside a dt.nn.Stack")

    # What the engine asks at every call.

    def choices(self) -> Hashable:
        """Returns what may change between calls, and changes its ops."""
        return self.training, self.residual_dropout, self.eps, self.residual_scale

    def check(self) -> None:
        """Raises if it cannot run. Every tp rank calls it."""

    # Its parameters.

    def own_parameters(self) -> list[Tensor]:
        """Returns those whose gradients its ops make. A module hung on it is the user's."""
        return list(self.parameters(recurse=False))

    def matrices(self) -> list[Tensor]:
        """Returns the large parameters, whose buckets open a sublayer ahead."""
        return []

    def result_parameters(self) -> list[Tensor]:
        """Returns those that have no gradient unless the result of a call's objective has one."""
        return []

    def shared_rows(self, parameter: Tensor) -> Callable[..., Tensor] | None:
        """Says whether other ranks also hold some rows of a parameter that is cut over tp.

        If so, it returns `sum(gradient, tp)`, which totals those rows in place.
        """
        return None

    # Its torch buffers. One from `factory.buffer` stays in fp32, and keeps its placement.

    def own_buffers(self) -> dict[str, Tensor]:
        """Returns them by attribute. An op may hold one, since a new one makes a new program."""
        return {name: buffer for name, buffer in self._buffers.items() if buffer is not None}

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """torch calls it for an assignment too, as in `load_state_dict(assign=True)`."""
        old = self._buffers.get(name)
        if old is not None and tensor is not old and placement_of(old) is not None:
            if tensor is None or tensor.shape != old.shape:
                given = None if tensor is None else list(tensor.shape)
                raise ValueError(f"{name} is {list(old.shape)}, and cannot take {given}")
            tensor = _in_place_of(old, tensor, old.device)
        super().register_buffer(name, tensor, persistent)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`Module.to` and its like call it. They may move such a buffer, but do not round it."""
        before = self.own_buffers()
        super()._apply(fn, recurse)
        for name, new in self.own_buffers().items():
            old = before[name]
            if new is old or placement_of(old) is None:
                continue
            if new.dtype == old.dtype:
                self._buffers[name] = _in_place_of(old, new, new.device)
            elif new.device == old.device:
                self._buffers[name] = old
            else:
                self._buffers[name] = _in_place_of(old, old, new.device)
        return self

    # What the boundaries ask.

    def input_norm(self) -> NormSpec:
        return NormSpec(self.norm, self.eps, self.norm_weight, self.norm_bias)

    def summands(self) -> Mapping[str, NormSpec]:
        """Returns the terms of an output that has several, each with an RMSNorm of its own.

        It then writes the `partial` of each `ctx.part(name)`, and reads that part's `d_partial`.
        Such an output has no bias, and its gradients come as plain rows.
        """
        return {}

    def output_bias(self) -> Tensor | None:
        """Returns the bias that is added after the sum over tp."""
        return None

    def output_scale(self) -> float:
        return self.residual_scale

    def input_format(self, setup: Setup) -> RowFormat:
        """Returns the format in which its ops read `normed`."""
        return RowFormat(setup.dtype)

    def gradient_format(self, setup: Setup) -> RowFormat:
        """Returns the format in which its ops read `d_partial`, by default that of its input."""
        return self.input_format(setup)

    def columns(self, setup: Setup) -> list[slice]:
        """Returns the runs of columns in which it writes `partial` and `d_normed`."""
        return [slice(0, self.hidden)]

    # What enters and leaves a plan.

    def drops(self) -> bool:
        """Whether the call needs a dropout key."""
        return self.training and self.residual_dropout > 0

    def sources(self, setup: Setup) -> Sources:
        """Returns the buffers that its ops need of the batch. Sublayers share those named alike."""
        return {}

    def outputs(self, ctx: Context) -> list[tuple[str, str]]:
        """Returns the buffers that a call returns, if this is the last sublayer.

        Each comes with the buffer in which its gradient comes back.
        """
        return []

    def side_outputs(self, ctx: Context) -> list[tuple[str, str]]:
        """Returns buffers like `outputs`, which a call returns wherever the sublayer stands.

        A gradient may be None, and is otherwise the same on every rank.
        """
        return []

    # Its ops.

    def opening_ops(self, setup: Setup) -> list[Op]:
        """Returns the ops that run once a call, before its first chunk."""
        return []

    def inner_ops(self, ctx: Context) -> list[Op]:
        """Returns the forward ops whose results the backward pass reads, and may recompute."""
        return []

    def key_ops(self, ctx: Context) -> list[Op]:
        """Returns the ops from `normed` to what later chunks read, if that is too large to save.

        A bounded plan runs them for every chunk ahead of the sublayer's backward pass. It keeps
        only what the last of them writes.
        """
        return []

    def outer_ops(self, ctx: Context) -> list[Op]:
        """Returns the rest of the forward ops."""
        return []

    def forward_phases(self, ctx: Context) -> Sequence[Sequence[Op]]:
        """Returns the forward ops in phases. Every chunk takes a phase before any takes the next.

        A collective inside the sublayer should end a phase. It then does not queue behind another
        chunk's boundary on the comm lane. A bounded plan joins the phases of a sublayer that is
        `row_wise` or `recomputes_by_chunk`.
        """
        return [self.inner_ops(ctx) + self.outer_ops(ctx)]

    def backward_ops(self, ctx: Context) -> Sequence[BackwardOp]:
        """Returns the ops from `d_partial` to `d_normed`, which are the critical path."""
        return []

    def backward_phases(self, ctx: Context) -> Sequence[Sequence[BackwardOp]]:
        """Returns the backward ops in phases, as `forward_phases` does the forward ones.

        What a chunk hands from one phase to the next then exists for all chunks at once.
        """
        return [self.backward_ops(ctx)]

    def weight_gradients(self, ctx: Context) -> list[PartialGradient]:
        """Returns the chunk's terms of the gradients. Any that need only `d_partial` come first."""
        return []


def _in_place_of(buffer: Tensor, values: Tensor, device: torch.device) -> Tensor:
    """Returns a copy of the values with the buffer's type and placement."""
    copy = values.detach().to(device, buffer.dtype, copy=True)
    placement = placement_of(buffer)
    assert placement is not None
    set_placement(copy, placement)
    return copy


def gain_offset(norm: str | None) -> float:
    """Returns what that kind of norm adds to its weight."""
    return 1.0 if norm == "rms+1" else 0.0


def check_sizes(**sizes: int | None) -> None:
    for name, value in sizes.items():
        if value is not None and not (isinstance(value, int) and value >= 1):
            raise ValueError(f"{name}={value!r} is not a whole number of at least 1")


def check_positive(**factors: float | None) -> None:
    for name, value in factors.items():
        if value is not None and not (isinstance(value, Real) and 0 < float(value) < math.inf):
            raise ValueError(f"{name}={value!r} is not a positive number")


def check_probability(name: str, p: float) -> None:
    if p is None or not 0 <= p < 1:
        raise ValueError(f"{name}={p} is not a probability below 1")


def _check_norm(name: str, kind: str | None, kinds: Sequence[str]) -> None:
    if kind is not None and kind not in kinds:
        raise ValueError(f"{name}={kind!r} is not {', '.join(map(repr, kinds))} or None")
