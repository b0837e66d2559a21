"""The feed-forward sublayer."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ..kernels.activations import FUNCTIONS, Activation
from ..kernels.epilogues import Activate, ActivateGradient
from ..planning.op_context import Buffer, OpContext, PartialGradient
from ..planning.sublayer import check_sizes
from ..scheduler.plan import Op
from ..sharding.factory import ParameterFactory
from ..sharding.placement import Piece
from .parallel_block import ParallelBlock
from .projection import EpilogueOutput, Multiply, Projection, ops_by_columns


class MLPContext(OpContext):
    """The MLP's buffers. `own width` is this rank's part of the width."""

    pre_activation = Buffer()  # [rows, own width], or twice that if gated: gates first
    activation = Buffer()  # [rows, own width]
    d_pre_activation = Buffer()


class MLP(ParallelBlock[MLPContext]):
    """x + dropout(down(activation(up(norm(x))))).

    With `gated`, activation(gate(...)) * up(...) goes down instead. `width` defaults to 4 * hidden.
    `activation` is "gelu_tanh", "gelu", "silu", "relu" or "relu2". `boundary` is any of `norm`,
    `eps`, `residual_dropout`, `post_norm`, `residual_scale` and `layer_scale`.
    """

    context_type = MLPContext
    row_wise = True

    def __init__(
        self,
        hidden: int,
        width: int | None = None,
        *,
        activation: str = "gelu_tanh",
        gated: bool = False,
        bias: bool = False,
        **boundary: Any,
    ) -> None:
        super().__init__(hidden, **boundary)
        self.keep_options(width=width, activation=activation, gated=gated, bias=bias)
        check_sizes(width=width)
        check_activation(activation)
        self.width = width or 4 * hidden
        self.biased = bias
        self.activation = Activation(activation, gated)

    def bind(self, factory: ParameterFactory) -> None:
        super().bind(factory)
        rows, down = feed_forward_pieces(factory, self.width, self.activation.gated)
        self.in_weight = factory.matrix(rows, self.hidden)
        self.in_bias = factory.bias(rows) if self.biased else None
        self.out_weight = factory.matrix([down], self.hidden, dim=1)
        self.out_bias = factory.replicated("down.bias", self.hidden) if self.biased else None

    def epilogue_outputs(self, ctx: MLPContext) -> list[EpilogueOutput]:
        return self._ops.epilogue_outputs(ctx)

    def inner_ops(self, ctx: MLPContext) -> list[Op]:
        return self._ops.inner_ops(ctx)

    def outer_ops(self, ctx: MLPContext) -> list[Op]:
        return self._ops.outer_ops(ctx)

    def backward_ops(self, ctx: MLPContext) -> list[Op]:
        return self._ops.backward_ops(ctx)

    def weight_gradients(self, ctx: MLPContext) -> list[PartialGradient]:
        return self._ops.weight_gradients(ctx)

    @property
    def _ops(self) -> "FeedForward":
        return FeedForward(self.projections["in"], self.projections["out"], self.activation)


@dataclass(frozen=True)
class FeedForward:
    """Lists an MLP's ops, for any sublayer that has its two projections."""

    up: Projection
    down: Projection
    activation: Activation

    def epilogue_outputs(self, ctx: MLPContext) -> list[EpilogueOutput]:
        return [
            EpilogueOutput(ctx.normed, ctx.activation, self.down.shape[1], reader=self.down),
            EpilogueOutput(ctx.d_partial, ctx.d_pre_activation, self.up.shape[0], reader=self.up),
        ]

    def inner_ops(self, ctx: MLPContext) -> list[Op]:
        pre_activation_width = self.up.shape[0]
        activation_width = self.down.shape[1]

        def activate(up: Multiply) -> tuple[Tensor, Tensor]:
            pre_activation = ctx.empty(pre_activation_width)
            epilogue = Activate(self.activation, pre_activation)
            return pre_activation, up(ctx.empty(activation_width), epilogue)

        up = self.up.forward(ctx, ctx.normed)
        op = ctx.op("up", activate, up=up, writes=[ctx.pre_activation, ctx.activation])
        return [*up.prerequisites, op]

    def outer_ops(self, ctx: MLPContext) -> list[Op]:
        down = self.down.forward(ctx, ctx.activation)
        return ops_by_columns(ctx, "output", down, ctx.partial)

    def backward_ops(self, ctx: MLPContext) -> list[Op]:
        def differentiate(down: Multiply, pre_activation: Tensor) -> Tensor:
            out = pre_activation.new_empty(pre_activation.shape)
            return down(out, ActivateGradient(self.activation, pre_activation))

        down = self.down.input_gradient(ctx, ctx.d_partial)
        up = self.up.input_gradient(ctx, ctx.d_pre_activation)
        gradient = ctx.op(
            "activation gradient",
            differentiate,
            down=down,
            pre_activation=ctx.pre_activation,
            writes=[ctx.d_pre_activation],
        )
        return [
            *down.prerequisites,
            gradient,
            *ops_by_columns(ctx, "input gradient", up, ctx.d_normed),
        ]

    def weight_gradients(self, ctx: MLPContext) -> list[PartialGradient]:
        return [
            *self.down.weight_gradients(ctx, dy=ctx.d_partial, x=ctx.activation),
            *self.up.weight_gradients(ctx, dy=ctx.d_pre_activation, x=ctx.normed),
        ]


def feed_forward_pieces(
    factory: ParameterFactory,
    width: int,
    gated: bool,
) -> tuple[list[Piece], Piece]:
    """Returns this rank's rows of an MLP's first matrix, and its columns of the second."""
    down = factory.cut("down.weight", width, "MLP columns")
    names = ["gate.weight", "up.weight"] if gated else ["up.weight"]
    return [down._replace(name=name) for name in names], down


def check_activation(activation: str) -> None:
    if activation not in FUNCTIONS:
        raise ValueError(f"activation={activation!r} is not one of {', '.join(FUNCTIONS)}")
