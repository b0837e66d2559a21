"""The feed-forward sublayer."""

from torch import Tensor

from ..kernels.activations import FUNCTIONS, Activation
from ..kernels.epilogues import Activate, ActivateGradient
from ..planning.op_context import Buffer
from ..planning.sublayer import arguments, check_sizes
from ..scheduler.plan import Op
from ..sharding.factory import ParameterFactory
from .parallel_block import BlockContext, ParallelBlock
from .projection import Multiply


def check_activation(activation: str) -> str:
    if activation not in FUNCTIONS:
        raise ValueError(f"activation={activation!r} is not one of {', '.join(FUNCTIONS)}")
    return activation


class MLPContext(BlockContext):
    wide = Buffer()  # before the activation


class MLP(ParallelBlock[MLPContext]):
    """x + dropout(down(activation(up(norm(x))))). With `gated`, activation(gate(...)) * up(...) goes down instead.

    `width` defaults to 4 * hidden. `activation` is "gelu_tanh", "gelu", "silu", "relu" or "relu2".
    """

    context_type = MLPContext
    row_wise = activates = True

    def __init__(
        self,
        hidden: int,
        width: int | None = None,
        *,
        activation: str = "gelu_tanh",
        gated: bool = False,
        bias: bool = False,
        norm: str | None = "rms",
        eps: float = 1e-5,
        residual_dropout: float = 0.0,
        post_norm: str | None = None,
        residual_scale: float = 1.0,
    ) -> None:
        options = arguments(locals())
        super().__init__(hidden, norm, eps, residual_dropout, post_norm, residual_scale)
        check_sizes(width=width)
        self.options, self.width, self.biased = options, width or 4 * hidden, bias
        self.activation = Activation(check_activation(activation), gated)

    def bind(self, factory: ParameterFactory) -> None:
        super().bind(factory)
        down = factory.cut("down.weight", self.width, "MLP columns")
        rows = [
            down._replace(name=name)
            for name in ["gate.weight"] * self.activation.gated + ["up.weight"]
        ]
        self.in_weight = factory.matrix(rows, self.hidden)
        self.in_bias = factory.bias(rows) if self.biased else None
        self.out_weight = factory.matrix([down], self.hidden, dim=1)
        self.out_bias = factory.replicated("down.bias", self.hidden) if self.biased else None

    def inner_ops(self, ctx: MLPContext) -> list[Op]:
        wide_size, narrow_size = len(self.in_weight), self.out_weight.shape[1]

        def expand(up: Multiply) -> tuple[Tensor, Tensor]:
            wide = ctx.empty(wide_size)
            return wide, up(ctx.empty(narrow_size), Activate(self.activation, wide))

        up = self.projections["in"].forward(ctx, ctx.normed)
        return [*up.first, ctx.op("up", expand, up=up, writes=[ctx.wide, ctx.narrow])]

    def backward_ops(self, ctx: MLPContext) -> list[Op]:
        def expand(down: Multiply, wide: Tensor) -> Tensor:
            return down(wide.new_empty(wide.shape), ActivateGradient(self.activation, wide))

        down = self.projections["out"].input_gradient(ctx, ctx.d_partial)
        gradient = ctx.op(
            "activation gradient", expand, down=down, wide=ctx.wide, writes=[ctx.d_wide]
        )
        return [*down.first, gradient, *self.input_gradient_ops(ctx)]
