"""Gemma 4's feed-forward sublayer, in which an MLP stands beside experts.

    n = rms(x), with no gain
    x + post_norm(mlp_post_norm(mlp(n * gain)) + experts_post_norm(experts(n * experts' gain)))

The router reads n * its scale / sqrt(hidden). The boundary gathers n alone, each rank applies the
three gains, and their three gradients go back as one. The two outputs are `summands`.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..kernels.activations import Activation
from ..planning.op_context import BoundFunction, OpContext, PartialGradient
from ..planning.setup import Setup
from ..planning.sublayer import NormSpec, RowFormat, check_sizes
from ..scheduler.plan import MAIN, Op
from ..sharding.factory import ParameterFactory
from .expert_routing import ExpertsContext
from .experts import Experts
from .mlp import FeedForward, MLPContext, feed_forward_pieces
from .projection import Projection, ops_by_columns


class Gain(NamedTuple):
    """A parameter, times a constant, by which one reader's input differs from rms(x)."""

    weight: Tensor  # [hidden]
    factor: float = 1.0

    def operand(self, setup: Setup) -> str:
        """Names the buffer with that product, in the matmuls' type."""
        return f"gain {setup.names[self.weight]}"

    def opening_op(self, setup: Setup) -> Op:
        def prepare(weight: Tensor) -> Tensor:
            return (weight * self.factor).to(setup.dtype)

        name = self.operand(setup)
        return Op(name, None, MAIN, prepare, [setup.stored(self.weight)], [name])

    def forward_op(self, ctx: OpContext, reader: OpContext) -> Op:
        """Returns the op from the sublayer's `normed` to the reader's."""

        def multiply(normed: Tensor, gain: Tensor) -> Tensor:
            return normed * gain

        gain = self.operand(ctx.setup)
        return reader.op("gain", multiply, normed=ctx.normed, gain=gain, writes=[reader.normed])

    def gradient(self, ctx: OpContext, reader: OpContext) -> PartialGradient:
        """Returns this rank's part of the chunk's term, since `d_normed` is a partial sum."""

        def add(total: Tensor | None, out: Tensor, normed: Tensor, d: Sequence[Tensor]) -> None:
            products = torch.empty_like(normed)
            for columns, block in zip(ctx.columns, d, strict=True):
                torch.mul(block, normed[:, columns], out=products[:, columns])
            if self.factor != 1:
                products *= self.factor
            ctx.setup.kernels.sum_rows(products, total, out)

        return ctx.gradient(self.weight, add, normed=ctx.normed, d=reader.d_normed)


class MLPAndExperts(Experts):
    """x + dropout(post_norm(a norm of a gated MLP's output + a norm of the experts' output)).

    The MLP, the experts and the router each read rms(x) with a gain of their own. `mlp_width` is
    the MLP's width. The other arguments are those of `Experts`, and `activation` is the MLP's too.
    """

    def __init__(
        self,
        hidden: int,
        width: int,
        experts: int,
        top_k: int,
        *,
        mlp_width: int,
        activation: str = "gelu_tanh",
        **options: Any,
    ) -> None:
        super().__init__(hidden, width, experts, top_k, activation=activation, **options)
        check_sizes(mlp_width=mlp_width)
        if self.norm != "rms":
            raise ValueError(
                f"norm={self.norm!r} is not 'rms', the one norm that an MLP and experts can share"
            )
        assert self.options is not None
        self.options["mlp_width"] = mlp_width
        self.mlp_width = mlp_width
        self.mlp_activation = Activation(activation, gated=True)

    def bind(self, factory: ParameterFactory) -> None:
        super().bind(factory)
        hidden = self.hidden
        rows, down = feed_forward_pieces(factory, self.mlp_width, gated=True)
        self.in_weight = factory.matrix(rows, hidden)
        self.out_weight = factory.matrix([down], hidden, dim=1)
        self.projections["in"] = Projection(self, "in_weight")
        self.projections["out"] = Projection(self, "out_weight")
        self.mlp_post_norm_weight = factory.replicated("mlp_post_norm.weight", hidden, 1.0)
        self.experts_norm_weight = factory.replicated("experts_norm.weight", hidden, 1.0)
        self.experts_post_norm_weight = factory.replicated("experts_post_norm.weight", hidden, 1.0)
        self.router_scale = factory.replicated("router.scale", hidden, 1.0)

    def matrices(self) -> list[Tensor]:
        dense = [matrix for side in ("in", "out") for matrix in self.projections[side].matrices()]
        return super().matrices() + dense

    def input_norm(self) -> NormSpec:
        return NormSpec("rms", self.eps, None)

    def summands(self) -> Mapping[str, NormSpec]:
        return {
            "mlp": NormSpec("rms", self.eps, self.mlp_post_norm_weight),
            "experts": NormSpec("rms", self.eps, self.experts_post_norm_weight),
        }

    def input_format(self, setup: Setup) -> RowFormat:
        """Returns the plain format, for its summands' gradients too. Gains come before a cast."""
        return RowFormat(setup.dtype)

    def side_outputs(self, ctx: ExpertsContext) -> list[tuple[str, str]]:
        return super().side_outputs(ctx.part("experts"))

    def opening_ops(self, setup: Setup) -> list[Op]:
        gains = [gain.opening_op(setup) for gain in self._gains.values()]
        return super().opening_ops(setup) + gains

    def inner_ops(self, ctx: ExpertsContext) -> list[Op]:
        return [
            *self._gain_ops(ctx),
            *self._mlp.inner_ops(_mlp_part(ctx)),
            *super().inner_ops(ctx.part("experts")),
        ]

    def outer_ops(self, ctx: ExpertsContext) -> list[Op]:
        """Returns the MLP's first, so that its sum over tp travels under the experts' product."""
        return self._mlp.outer_ops(_mlp_part(ctx)) + super().outer_ops(ctx.part("experts"))

    def backward_ops(self, ctx: ExpertsContext) -> list[Op]:
        """Returns the critical path, and behind it the ops that make the three inputs again.

        The weights' gradients read those inputs, so only rms(x) is kept from the forward pass.
        """
        experts = ctx.part("experts")
        ops = self._mlp.backward_ops(_mlp_part(ctx))
        for op in super().backward_ops(experts):
            ops.append(op)
            # A run of columns leaves as soon as the last of its three terms is there.
            for run, buffer in enumerate(experts.d_normed):
                if buffer in op.writes:
                    ops.append(self._input_gradient_op(ctx, run))
        if ctx.setup.call.recompute == "sublayers":  # `inner_ops` has made them again.
            return ops
        return ops + self._gain_ops(ctx)

    def weight_gradients(self, ctx: ExpertsContext) -> list[PartialGradient]:
        return [
            *self._mlp.weight_gradients(_mlp_part(ctx)),
            *super().weight_gradients(ctx.part("experts")),
            *(gain.gradient(ctx, ctx.part(name)) for name, gain in self._gains.items()),
        ]

    @property
    def _mlp(self) -> FeedForward:
        return FeedForward(self.projections["in"], self.projections["out"], self.mlp_activation)

    @property
    def _gains(self) -> dict[str, Gain]:
        """Each reader's, by the name of its part. The router is a part of the experts."""
        assert self.norm_weight is not None
        return {
            "mlp": Gain(self.norm_weight),
            "experts": Gain(self.experts_norm_weight),
            "experts router": Gain(self.router_scale, self.hidden**-0.5),
        }

    def _gain_ops(self, ctx: OpContext) -> list[Op]:
        return [gain.forward_op(ctx, ctx.part(name)) for name, gain in self._gains.items()]

    def _input_gradient_op(self, ctx: OpContext, run: int) -> Op:
        """Returns the op that sums the readers' gradients, times their gains, for some columns."""
        columns = ctx.columns[run]

        def add(terms: Sequence[Tensor], gains: Sequence[Tensor]) -> Tensor:
            total = terms[0] * gains[0][columns]
            for term, gain in zip(terms[1:], gains[1:], strict=True):
                total.addcmul_(term, gain[columns])
            return total

        return ctx.op(
            "input gradient",
            add,
            terms=[ctx.part(name).d_normed[run] for name in self._gains],
            gains=[gain.operand(ctx.setup) for gain in self._gains.values()],
            writes=[ctx.d_normed[run]],
        )

    # What `Experts` asks, with the context of the experts' part.

    def _router_input(self, ctx: ExpertsContext) -> str:
        return ctx.part("router").normed

    def _input_gradient_ops(
        self,
        ctx: ExpertsContext,
        grouped: Sequence[BoundFunction],
        dense: Sequence[BoundFunction],
    ) -> list[Op]:
        """Keeps the router's product out of the sum, since its input has another gain."""
        router = ctx.part("router")
        ops = ops_by_columns(router, "input gradient", dense[0], router.d_normed)
        return ops + super()._input_gradient_ops(ctx, grouped, dense[1:])


def _mlp_part(ctx: OpContext) -> MLPContext:
    return ctx.part("mlp").as_type(MLPContext)
