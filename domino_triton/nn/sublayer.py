"""A sublayer takes full normalised rows, uses its shard of the weights, and leaves a partial sum.

For each chunk it reads the buffer "normed" and writes "partial 0", "partial 1", ..., one a column piece. Backward, it
reads "d partial" and writes "d normed 0", and so on. The boundaries on either side apply its norm and its output bias.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn

from ..kernels.epilogues import Accumulate
from ..scheduler.plan import Op
from .placement import Maker
from .rows import Rows
from .site import Contribution, Setup, Site


def check_sizes(**sizes: int | None) -> None:
    for name, value in sizes.items():
        if value is not None and not (isinstance(value, int) and value >= 1):
            raise ValueError(f"{name}={value!r} is not a whole number of at least 1")


def check_probability(name: str, p: float) -> float:
    if not 0 <= p < 1:
        raise ValueError(f"{name}={p} is not a probability below 1")
    return p


class Sublayer(nn.Module):
    exact = False  # Its rows cross the boundary in the residual's type, under autocast too.
    complete = False  # What it leaves is the same on every rank, and needs no reduction.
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

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise TypeError(f"{type(self).__name__} runs only inside a dt.nn.Stack")

    def output_bias(self) -> Tensor | None:
        return None

    def matrices(self) -> list[Tensor]:
        """The parameters that autocast narrows."""
        return []

    def shared_rows(self, parameter: Tensor) -> Callable[..., Tensor] | None:
        """If other ranks hold some rows of a cut parameter, `sum(gradient, tp)`, which totals them in place."""
        return None

    def pieces(self, setup: Setup) -> list[slice]:
        return [slice(0, self.hidden)]

    def drops(self) -> bool:
        return self.training and self.residual_dropout > 0

    def prepare(self, rows: Rows, setup: Setup, buffers: dict[str, Any]) -> None:
        """Adds what its ops need of the batch, unless another sublayer has."""

    def inner_ops(self, site: Site) -> list[Op]:
        """The part of the forward pass whose results the backward pass reads."""
        return []

    def outer_ops(self, site: Site) -> list[Op]:
        """The rest of the forward pass."""
        return []

    def backward_ops(self, site: Site) -> list[Op]:
        return []

    def weight_gradients(self, site: Site) -> list[Contribution]:
        """Those that need only "d partial" come first."""
        return []


def outer_product(site: Site, parameter: Tensor, d_out: str, source: str, unbudgeted: bool = False) -> Contribution:
    matmul = (site.setup.unbudgeted if unbudgeted else site.setup.kernels).matmul

    def add(total: Tensor | None, out: Tensor, dy: Tensor, x: Tensor) -> None:
        matmul(dy.T, x, out, Accumulate(total))

    return Contribution(parameter, add, [d_out, source])


def row_sum(site: Site, parameter: Tensor | None, source: str, pick: Callable[[Any], Tensor]) -> Contribution:
    return Contribution(parameter, lambda total, out, x: site.setup.kernels.sum_rows(pick(x), total, out), [source])


class Sandwich(Sublayer):
    """A column-parallel matmul to "wide", something that makes it "narrow", and a row-parallel matmul."""

    in_weight: Tensor
    in_bias: Tensor | None
    out_weight: Tensor
    out_bias: Tensor | None
    options: dict[str, Any]  # the arguments that make another like it

    def output_bias(self) -> Tensor | None:
        return self.out_bias

    def matrices(self) -> list[Tensor]:
        return [self.in_weight, self.out_weight]

    def pieces(self, setup: Setup) -> list[slice]:
        return setup.column_pieces(self.hidden)

    def outer_ops(self, site: Site) -> list[Op]:
        return self._by_columns(site, "output", "narrow", self.out_weight, Tensor.t, "partial")

    def input_gradient_ops(self, site: Site) -> list[Op]:
        return self._by_columns(site, "input gradient", "d wide", self.in_weight, lambda weight: weight, "d normed")

    def _by_columns(
        self, site: Site, what: str, source: str, weight: Tensor, turn: Callable[[Tensor], Tensor], target: str
    ) -> list[Op]:
        def multiply(columns: slice, x: Tensor, weight: Tensor) -> Tensor:
            piece = turn(weight)[:, columns]
            return site.setup.kernels.matmul(x, piece, x.new_empty(len(x), piece.shape[1]))

        reads = [site[source], site.setup.weight(weight)]
        pieces = enumerate(self.pieces(site.setup))
        return [site.op(what, partial(multiply, columns), reads, [site[f"{target} {n}"]]) for n, columns in pieces]

    def weight_gradients(self, site: Site) -> list[Contribution]:
        return [
            outer_product(site, self.out_weight, site["d partial"], site["narrow"]),
            outer_product(site, self.in_weight, site["d wide"], site["normed"]),
            row_sum(site, self.in_bias, site["d wide"], lambda rows: rows),
        ]
