"""The feed-forward sublayer."""

from torch import Tensor

from ..kernels.activations import FUNCTIONS, Activation
from ..kernels.epilogues import Activate, ActivateGradient
from ..planning.op_context import Buffer
from ..planning.sublayer import arguments, check_sizes
from ..scheduler.plan import Op
from ..sharding.factory import Maker
from .parallel_block import Sandwich, SandwichSite
from .projection import Multiply


def check_activation(activation: str) -> str:
    if activation not in FUNCTIONS:
        raise ValueError(f"activation={activation!r} is not one of {', '.join(FUNCTIONS)}")
    return activation


class MLPSite(SandwichSite):
    wide = Buffer()  # before the activation


class MLP(Sandwich[MLPSite]):
    """x + dropout(down(activation(up(norm(x))))). With `gated`, activation(gate(...)) * up(...) goes down instead.

    `width` defaults to 4 * hidden. `activation` is "gelu_tanh", "gelu", "silu", "relu" or "relu2".
    """

    site_type = MLPSite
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

    def bind(self, maker: Maker) -> None:
        super().bind(maker)
        down = maker.cut("down.weight", self.width, "MLP columns")
        rows = [
            down._replace(name=name)
            for name in ["gate.weight"] * self.activation.gated + ["up.weight"]
        ]
        self.in_weight = maker.matrix(rows, self.hidden)
        self.in_bias = maker.bias(rows) if self.biased else None
        self.out_weight = maker.matrix([down], self.hidden, dim=1)
        self.out_bias = maker.replicated("down.bias", self.hidden) if self.biased else None

    def inner_ops(self, site: MLPSite) -> list[Op]:
        wide_size, narrow_size = len(self.in_weight), self.out_weight.shape[1]

        def expand(up: Multiply) -> tuple[Tensor, Tensor]:
            wide = site.empty(wide_size)
            return wide, up(site.empty(narrow_size), Activate(self.activation, wide))

        up = self.projections["in"].forward(site, site.normed)
        return [*up.first, site.op("up", expand, up=up, writes=[site.wide, site.narrow])]

    def backward_ops(self, site: MLPSite) -> list[Op]:
        def expand(down: Multiply, wide: Tensor) -> Tensor:
            return down(wide.new_empty(wide.shape), ActivateGradient(self.activation, wide))

        down = self.projections["out"].input_gradient(site, site.d_partial)
        gradient = site.op(
            "activation gradient", expand, down=down, wide=site.wide, writes=[site.d_wide]
        )
        return [*down.first, gradient, *self.input_gradient_ops(site)]
