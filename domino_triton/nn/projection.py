"""A sharded weight and its three products. A sublayer asks for those, and calls no matmul itself.

Another kind of projection is a subclass that overrides some of them, put in the place of one in `projections`.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

from torch import Tensor

from ..kernels.epilogues import PLAIN, Accumulate, Epilogue
from ..planning.op_context import OpContext, PartialGradient
from ..planning.reads import Product
from ..planning.setup import Setup
from ..planning.sublayer import S, Sublayer
from ..scheduler.plan import MAIN, Op


class Multiply(Protocol):
    """A product as an op gets it. It writes those `columns` of the result, after the `epilogue`, to `out`."""

    def __call__(
        self, out: Tensor, epilogue: Epilogue = PLAIN, columns: slice | None = None
    ) -> Tensor: ...


class Projection:
    """y = x weight' + bias. The parameters are the sublayer's, held by name since a load may replace them.

    A row-parallel one has no bias, which the boundary adds after the sum. `budgeted` keeps to the plan's SMs.
    """

    def __init__(
        self, sublayer: Sublayer, weight: str, bias: str | None = None, budgeted: bool = True
    ) -> None:
        self.sublayer, self.weight_name, self.bias_name, self.budgeted = (
            sublayer,
            weight,
            bias,
            budgeted,
        )

    @property
    def weight(self) -> Tensor:
        return getattr(self.sublayer, self.weight_name)

    @property
    def bias(self) -> Tensor | None:
        return getattr(self.sublayer, self.bias_name) if self.bias_name else None

    def matrices(self) -> list[Tensor]:
        return [self.weight]

    def rows_of(self, parameter: Tensor) -> slice:
        """The rows of the weight that one of its parameters follows, if it is cut by rows."""
        return slice(0, len(self.weight))

    def drops(self) -> bool:
        return False

    def takes_fp8(self, setup: Setup) -> bool:
        """Whether its products need their rows in fp8 alone."""
        return False

    def matmul(self, setup: Setup) -> Callable[..., Tensor]:
        return (setup.kernels if self.budgeted else setup.unbudgeted).matmul

    def operand(self, setup: Setup, matrix: Tensor) -> str:
        """The buffer with one of `matrices` as matmuls take it: under autocast, a 16-bit copy."""
        return f"{'weight' if matrix.dtype == setup.dtype else 'cast'} {setup.names[matrix]}"

    def opening_ops(self, setup: Setup) -> list[Op]:
        """Once a call: makes the operands."""
        narrow = partial(Tensor.to, dtype=setup.dtype)
        return [
            Op(
                f"{setup.names[matrix]} cast",
                None,
                MAIN,
                narrow,
                [setup.stored(matrix)],
                [self.operand(setup, matrix)],
            )
            for matrix in self.matrices()
            if matrix.dtype != setup.dtype
        ]

    def forward(self, ctx: OpContext, x: str) -> Product:
        setup, matmul = ctx.setup, self.matmul(ctx.setup)

        def multiply(
            x: Tensor,
            weight: Tensor,
            bias: Tensor | None,
            out: Tensor,
            epilogue: Any = PLAIN,
            columns: slice | None = None,
        ) -> Tensor:
            epilogue = (
                epilogue
                if bias is None
                else replace(epilogue, bias=bias[columns] if columns else bias)
            )
            return matmul(x, (weight[columns] if columns else weight).T, out, epilogue)

        return Product(
            multiply,
            {"x": x, "weight": self.operand(setup, self.weight), "bias": setup.stored(self.bias)},
        )

    def input_gradient(self, ctx: OpContext, dy: str) -> Product:
        matmul = self.matmul(ctx.setup)

        def multiply(
            dy: Tensor,
            weight: Tensor,
            out: Tensor,
            epilogue: Epilogue = PLAIN,
            columns: slice | None = None,
        ) -> Tensor:
            return matmul(dy, weight[:, columns] if columns else weight, out, epilogue)

        return Product(multiply, {"dy": dy, "weight": self.operand(ctx.setup, self.weight)})

    def weight_gradients(self, ctx: OpContext, dy: str, x: str) -> list[PartialGradient]:
        matmul = self.matmul(ctx.setup)

        def add(total: Tensor | None, out: Tensor, dy: Tensor, x: Tensor) -> None:
            matmul(dy.T, x, out, Accumulate(total))

        return [
            ctx.share(self.weight, add, dy=dy, x=x),
            ctx.row_sum(self.bias, dy, lambda rows: rows),
        ]


def by_columns(ctx: OpContext, what: str, product: Product, targets: Sequence[str]) -> list[Op]:
    """The product in the site's column pieces, an op each, so that one is reduced while the next is computed."""

    def piece(columns: slice, target: str) -> Op:
        def compute(multiply: Multiply) -> Tensor:
            return multiply(
                ctx.empty(columns.stop - columns.start),
                PLAIN,
                columns if len(targets) > 1 else None,
            )

        return ctx.op(what, compute, multiply=product, writes=[target])

    return [*product.first, *map(piece, ctx.columns, targets)]


class Projecting(Sublayer[S]):
    """A sublayer whose matmuls are projections, which `bind` makes."""

    projections: dict[str, Projection]

    def choices(self) -> Hashable:
        return super().choices(), *self.projections.values()

    def drops(self) -> bool:
        return super().drops() or any(
            projection.drops() for projection in self.projections.values()
        )

    def matrices(self) -> list[Tensor]:
        return [
            matrix for projection in self.projections.values() for matrix in projection.matrices()
        ]

    def opening_ops(self, setup: Setup) -> list[Op]:
        return [
            op for projection in self.projections.values() for op in projection.opening_ops(setup)
        ]
