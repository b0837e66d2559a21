"""The feed-forward sublayer."""

from torch import Tensor

from ..kernels.activations import FUNCTIONS, Activation
from ..kernels.epilogues import Activate, ActivateGradient
from ..scheduler.plan import Op
from .placement import Maker
from .site import Site
from .sublayer import Sandwich, check_sizes


class MLP(Sandwich):
    """x + dropout(down(activation(up(norm(x))))). With `gated`, activation(gate(...)) * up(...) goes down instead.

    `width` defaults to 4 * hidden. `activation` is "gelu_tanh", "gelu", "silu" or "relu"; "silu" gated is SwiGLU.
    """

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
    ) -> None:
        options = {name: value for name, value in locals().items() if name not in ("self", "__class__")}
        super().__init__(hidden, norm, eps, residual_dropout)
        check_sizes(width=width)
        if activation not in FUNCTIONS:
            raise ValueError(f"activation={activation!r} is not one of {', '.join(FUNCTIONS)}")
        self.options, self.width, self.biased = options, width or 4 * hidden, bias
        self.activation = Activation(activation, gated)

    def bind(self, maker: Maker) -> None:
        super().bind(maker)
        down = maker.cut("down.weight", self.width, "MLP columns")
        rows = [down._replace(name=name) for name in ["gate.weight"] * self.activation.gated + ["up.weight"]]
        self.in_weight = maker.matrix(rows, self.hidden)
        self.in_bias = maker.bias(rows) if self.biased else None
        self.out_weight = maker.matrix([down], self.hidden, dim=1)
        self.out_bias = maker.replicated("down.bias", self.hidden) if self.biased else None

    def inner_ops(self, site: Site) -> list[Op]:
        def expand(x: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
            wide, narrow = x.new_empty(len(x), len(weight)), x.new_empty(len(x), self.out_weight.shape[1])
            return wide, site.setup.kernels.matmul(x, weight.T, narrow, Activate(self.activation, wide, bias))

        reads = [site["normed"], site.setup.weight(self.in_weight), site.setup.stored(self.in_bias)]
        return [site.op("up", expand, reads, [site["wide"], site["narrow"]])]

    def backward_ops(self, site: Site) -> list[Op]:
        def expand(dy: Tensor, weight: Tensor, wide: Tensor) -> Tensor:
            epilogue = ActivateGradient(self.activation, wide)
            return site.setup.kernels.matmul(dy, weight, wide.new_empty(wide.shape), epilogue)

        reads = [site["d partial"], site.setup.weight(self.out_weight), site["wide"]]
        return [site.op("activation gradient", expand, reads, [site["d wide"]]), *self.input_gradient_ops(site)]
