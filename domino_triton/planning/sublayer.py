"""What a plan asks of a sublayer: it takes full normalised rows, uses its shard of the weights, leaves a partial sum.

For each chunk it reads `ctx.normed` and writes `ctx.partial`, a buffer a column piece. Backward, it reads
`ctx.d_partial` and writes `ctx.d_normed`. The boundaries on either side apply its norms, output bias and scale.
"""

import math
from collections.abc import Callable, Hashable, Mapping
from numbers import Real
from typing import Any, Generic, TypeVar

from torch import Tensor

from ..scheduler.plan import Op
from ..sharding.factory import ParameterFactory
from .boundary_spec import NORMS, offset_of
from .call import Inputs
from .hook_warnings import WarnsOfHooks
from .op_context import OpContext, PartialGradient
from .setup import Setup

S = TypeVar("S", bound=OpContext)
Sources = Mapping[str, Callable[[Inputs], Any]]


def check_sizes(**sizes: int | None) -> None:
    for name, value in sizes.items():
        if value is not None and not (isinstance(value, int) and value >= 1):
            raise ValueError(f"{name}={value!r} is not a whole number of at least 1")


def check_positive(**factors: float | None) -> None:
    for name, value in factors.items():
        if value is not None and not (isinstance(value, Real) and 0 < float(value) < math.inf):
            raise ValueError(f"{name}={value!r} is not a positive number")


def arguments(given: Mapping[str, Any]) -> dict[str, Any]:
    """From the `locals()` at the start of a constructor."""
    return {name: value for name, value in given.items() if name not in ("self", "__class__")}


def check_probability(name: str, p: float) -> float:
    if p is None or not 0 <= p < 1:
        raise ValueError(f"{name}={p} is not a probability below 1")
    return p


class Sublayer(WarnsOfHooks, Generic[S]):
    context_type: type[OpContext] = OpContext  # where its buffers are declared
    exact = False  # Its rows cross the boundary in the residual's type, under autocast too.
    complete = False  # What it leaves is the same on every rank, and needs no reduction.
    row_wise = False  # A chunk's ops need nothing of any other chunk's.
    capturable = (
        True  # Its ops do the same at every call, so a graph can stand in for them unasked.
    )
    options: dict[str, Any] | None = (
        None  # the arguments that make another like it, for the tuner to time
    )
    norm_weight: Tensor | None
    norm_bias: Tensor | None
    post_norm_weight: Tensor | None

    def __init__(
        self,
        hidden: int,
        norm: str | None = None,
        eps: float = 1e-5,
        residual_dropout: float = 0.0,
        post_norm: str | None = None,
        residual_scale: float = 1.0,
    ) -> None:
        super().__init__()
        check_sizes(hidden=hidden)
        check_positive(residual_scale=residual_scale)
        for name, kind, kinds in ("norm", norm, NORMS), ("post_norm", post_norm, NORMS[:2]):
            if kind not in (*kinds, None):
                raise ValueError(f"{name}={kind!r} is not {', '.join(map(repr, kinds))} or None")
        self.post_norm, self.residual_scale = post_norm, residual_scale
        self.hidden, self.norm, self.eps, self.bound = hidden, norm, eps, False
        self.residual_dropout = check_probability("residual_dropout", residual_dropout)
        for name in "norm_weight", "norm_bias", "post_norm_weight":
            self.register_parameter(name, None)

    def bind(self, factory: ParameterFactory) -> None:
        """Makes this rank's parameters."""
        if self.bound:
            raise ValueError(
                f"this {type(self).__name__} is already in a stack; make a new one for each place"
            )
        self.bound = True
        if self.norm:
            self.norm_weight = factory.replicated(
                "norm.weight", self.hidden, 1 - offset_of(self.norm)
            )
        if self.norm == "layer":
            self.norm_bias = factory.replicated("norm.bias", self.hidden)
        if self.post_norm:
            self.post_norm_weight = factory.replicated(
                "post_norm.weight", self.hidden, 1 - offset_of(self.post_norm)
            )

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise TypeError(f"{type(self).__name__} runs only inside a dt.nn.Stack")

    def choices(self) -> Hashable:
        """What may change between calls, and changes its ops."""
        return self.training, self.residual_dropout, self.eps, self.residual_scale

    def drops(self) -> bool:
        """Whether the call needs a dropout key."""
        return self.training and self.residual_dropout > 0

    def check(self) -> None:
        """Before each call, on every tp rank."""

    def own_parameters(self) -> list[Tensor]:
        """Those whose gradients its plans make. A module that a user hangs on it is the user's."""
        return list(self.parameters(recurse=False))

    def output_bias(self) -> Tensor | None:
        return None

    def output_scale(self) -> float:
        return self.residual_scale

    def all_fp8(self, setup: Setup) -> bool:
        """Whether it reads `fp8_of` its `normed` and `d_partial` in their place."""
        return False

    def footprint(self) -> tuple[int, int]:
        """Values a row: those that it keeps for the backward pass, and those that it works with meanwhile."""
        return 0, 0

    def matrices(self) -> list[Tensor]:
        """The large parameters, whose buckets open a sublayer ahead."""
        return []

    def shared_rows(self, parameter: Tensor) -> Callable[..., Tensor] | None:
        """If other ranks hold some rows of a cut parameter, `sum(gradient, tp)`, which totals them in place."""
        return None

    def columns(self, setup: Setup) -> list[slice]:
        return [slice(0, self.hidden)]

    def sources(self, setup: Setup) -> Sources:
        """The buffers that its ops need of the batch, and how each is made. Sublayers that name one alike share it."""
        return {}

    def outputs(self, ctx: S) -> list[tuple[str, str]]:
        """As the last sublayer: the buffers that a call returns, each with the one in which its gradient comes back."""
        return []

    def side_outputs(self, ctx: S) -> list[tuple[str, str]]:
        """Likewise, but wherever it stands. A gradient may be None, and is otherwise the same on every rank."""
        return []

    def opening_ops(self, setup: Setup) -> list[Op]:
        """Once a call, before its first chunk."""
        return []

    def inner_ops(self, ctx: S) -> list[Op]:
        """The part of the forward pass whose results the backward pass reads."""
        return []

    def outer_ops(self, ctx: S) -> list[Op]:
        """The rest of the forward pass."""
        return []

    def forward_phases(self, ctx: S) -> list[list[Op]]:
        """Every chunk takes a phase before any takes the next, so that a collective inside it waits for no boundary."""
        return [self.inner_ops(ctx) + self.outer_ops(ctx)]

    def backward_ops(self, ctx: S) -> list[Op]:
        return []

    def weight_gradients(self, ctx: S) -> list[PartialGradient]:
        """Those that need only `ctx.d_partial` come first."""
        return []
