"""What a plan asks of a sublayer: it takes full normalised rows, uses its shard of the weights, leaves a partial sum.

For each chunk it reads `site.normed` and writes `site.partial`, a buffer a column piece. Backward, it reads
`site.d_partial` and writes `site.d_normed`. The boundaries on either side apply its norm and its output bias.
"""

from collections.abc import Callable, Hashable, Mapping
from typing import Any, Generic, TypeVar

from torch import Tensor

from ..scheduler.plan import Op
from ..sharding.maker import Maker
from .boundary_spec import BranchStep
from .call import Inputs
from .setup import Setup
from .site import Contribution, Site
from .uncalled import Uncalled

S = TypeVar("S", bound=Site)
Sources = Mapping[str, Callable[[Inputs], Any]]


def check_sizes(**sizes: int | None) -> None:
    for name, value in sizes.items():
        if value is not None and not (isinstance(value, int) and value >= 1):
            raise ValueError(f"{name}={value!r} is not a whole number of at least 1")


def check_probability(name: str, p: float) -> float:
    if not 0 <= p < 1:
        raise ValueError(f"{name}={p} is not a probability below 1")
    return p


class Sublayer(Uncalled, Generic[S]):
    site_type: type[Site] = Site  # where its buffers are declared
    exact = False  # Its rows cross the boundary in the residual's type, under autocast too.
    complete = False  # What it leaves is the same on every rank, and needs no reduction.
    row_wise = False  # A chunk's ops need nothing of any other chunk's.
    branch: tuple[BranchStep, ...] = ()  # done to its summed output; set before `bind`
    norm_weight: Tensor | None
    norm_bias: Tensor | None

    def __init__(self, hidden: int, norm: str | None = None, eps: float = 1e-5, residual_dropout: float = 0.0) -> None:
        super().__init__()
        check_sizes(hidden=hidden)
        if norm not in ("layer", "rms", None):
            raise ValueError(f"norm={norm!r} is not 'layer', 'rms' or None")
        self.hidden, self.norm, self.eps, self.bound = hidden, norm, eps, False
        self.residual_dropout = check_probability("residual_dropout", residual_dropout)
        self.register_parameter("norm_weight", None)
        self.register_parameter("norm_bias", None)

    def bind(self, maker: Maker) -> None:
        """Makes this rank's parameters."""
        if self.bound:
            raise ValueError(f"this {type(self).__name__} is already in a stack; make a new one for each place")
        self.bound = True
        if self.norm:
            self.norm_weight = maker.replicated("norm.weight", self.hidden, 1.0)
        if self.norm == "layer":
            self.norm_bias = maker.replicated("norm.bias", self.hidden)
        for step in self.branch:
            step.bind(self, maker)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise TypeError(f"{type(self).__name__} runs only inside a dt.nn.Stack")

    def choices(self) -> Hashable:
        """What may change between calls, and changes its ops."""
        return self.training, self.residual_dropout, self.eps, self.branch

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

    def outputs(self, site: S) -> list[tuple[str, str]]:
        """As the last sublayer: the buffers that a call returns, each with the one in which its gradient comes back."""
        return []

    def opening_ops(self, setup: Setup) -> list[Op]:
        """Once a call, before its first chunk."""
        return []

    def inner_ops(self, site: S) -> list[Op]:
        """The part of the forward pass whose results the backward pass reads."""
        return []

    def outer_ops(self, site: S) -> list[Op]:
        """The rest of the forward pass."""
        return []

    def backward_ops(self, site: S) -> list[Op]:
        return []

    def weight_gradients(self, site: S) -> list[Contribution]:
        """Those that need only `site.d_partial` come first."""
        return []
