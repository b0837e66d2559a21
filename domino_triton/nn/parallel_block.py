"""What attention and the MLP share."""

from typing import TypeVar

from torch import Tensor

from ..planning.op_context import Buffer, OpContext, PartialGradient
from ..planning.setup import Setup
from ..scheduler.plan import Op
from ..sharding.factory import ParameterFactory
from .projection import Projecting, Projection, by_columns


class BlockContext(OpContext):
    narrow = Buffer()
    d_wide = Buffer()


W = TypeVar("W", bound=BlockContext)


class ParallelBlock(Projecting[W]):
    """A column-parallel projection, "in", to wide rows; something that makes them narrow; a row-parallel one, "out"."""

    activates = False  # The epilogues of "in", and of the gradient of "out", write all of `narrow` and `d_wide`.
    in_weight: Tensor
    in_bias: Tensor | None
    out_weight: Tensor
    out_bias: Tensor | None

    def bind(self, factory: ParameterFactory) -> None:
        super().bind(factory)
        self.projections = {
            "in": Projection(self, "in_weight", "in_bias"),
            "out": Projection(self, "out_weight"),
        }

    def output_bias(self) -> Tensor | None:
        return self.out_bias

    def all_fp8(self, setup: Setup) -> bool:
        return all(projection.takes_fp8(setup) for projection in self.projections.values())

    def footprint(self) -> tuple[int, int]:
        return (inside := len(self.in_weight) + self.out_weight.shape[1]), inside

    def columns(self, setup: Setup) -> list[slice]:
        return setup.column_pieces(self.hidden)

    def outer_ops(self, ctx: W) -> list[Op]:
        return by_columns(
            ctx, "output", self.projections["out"].forward(ctx, ctx.narrow), ctx.partial
        )

    def input_gradient_ops(self, ctx: W) -> list[Op]:
        return by_columns(
            ctx,
            "input gradient",
            self.projections["in"].input_gradient(ctx, ctx.d_wide),
            ctx.d_normed,
        )

    def weight_gradients(self, ctx: W) -> list[PartialGradient]:
        return [
            *self.projections["out"].weight_gradients(ctx, dy=ctx.d_partial, x=ctx.narrow),
            *self.projections["in"].weight_gradients(ctx, dy=ctx.d_wide, x=ctx.normed),
        ]
