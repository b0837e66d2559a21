"""The Gated DeltaNet sublayer of Qwen3.5 and Qwen3-Next."""

from operator import itemgetter
from typing import Any

from torch import Tensor

from ..kernels.delta_heads import Carry, DeltaHeads, DeltaWeights
from ..kernels.operands import aligned_rows
from ..planning.call import Inputs
from ..planning.op_context import Buffer, OpContext, PartialGradient
from ..planning.rows import first_seen, pad_rows
from ..planning.setup import Setup
from ..planning.sublayer import DerivedSource, Sources, check_sizes
from ..scheduler.plan import Op
from ..sharding.factory import ParameterFactory
from ..sharding.placement import Piece
from .mlp import check_activation
from .parallel_block import ParallelBlock
from .projection import Multiply, ops_by_columns

LARGEST_HEAD = 128
CONV_SIZES = range(2, 5)
DECAY_RATES = (0.01, 16.0)  # exp(A_log) starts uniform between these, as in transformers.
# The source with an int32 [rows] for each chunk: where each row's document starts, counted from
# the chunk's first row.
STARTS = "document starts"


class DeltaNetContext(OpContext):
    """DeltaNet's buffers. The widths are those of this rank's `DeltaHeads`."""

    projected = Buffer()  # [rows, width]
    d_projected = Buffer()
    gated = Buffer()  # [rows, output width]
    d_gated = Buffer()
    kernel_state = Buffer()  # whatever else the kernels hand to their backward pass
    carry = Buffer()  # the `Carry` that the next chunk reads
    d_carry = Buffer()  # the gradient of the one that this chunk read
    weight_sums = Buffer()  # `DeltaWeights`, whose rows sum to the gradients


class DeltaNet(ParallelBlock[DeltaNetContext]):
    """x + dropout(out(rms(delta_rule(conv(q, k, v), b, a)) * silu(z))), of projections of norm(x).

    Each value head keeps a matrix M, which is zero at a document's start. With q and k of unit
    length, a token decays it, corrects what it holds for k, and reads it:

        M *= exp(-exp(A_log) * softplus(a + dt_bias))
        M += sigmoid(b) * (v - M k) k'
        result = M q / sqrt(key_size)

    value_heads: a multiple of `key_heads`, which is the default. tp splits the key heads.
    conv_size:   the taps of the causal convolution, which `activation` follows.
    grouped:     orders the projection's rows by key head, as "qkvz" and "ba", like Qwen3-Next.
    boundary:    any of `norm`, `eps`, `residual_dropout`, `post_norm` and `residual_scale`.
    """

    context_type = DeltaNetContext
    recomputes_by_chunk = True  # from the carries, which are then saved

    def __init__(
        self,
        hidden: int,
        key_heads: int,
        value_heads: int | None = None,
        *,
        key_size: int = 128,
        value_size: int = 128,
        conv_size: int = 4,
        activation: str = "silu",
        grouped: bool = False,
        **boundary: Any,
    ) -> None:
        super().__init__(hidden, **boundary)
        sizes: dict[str, Any] = {
            "key_heads": key_heads,
            "value_heads": value_heads,
            "key_size": key_size,
            "value_size": value_size,
            "conv_size": conv_size,
        }
        self.keep_options(**sizes, activation=activation, grouped=grouped)
        check_sizes(**sizes)
        check_activation(activation)
        value_heads = value_heads or key_heads
        if value_heads % key_heads:
            raise ValueError(f"key_heads={key_heads} does not divide value_heads={value_heads}")
        for name in "key_size", "value_size":
            if sizes[name] > LARGEST_HEAD:
                raise ValueError(
                    f"{name}={sizes[name]} is not supported; use at most {LARGEST_HEAD}"
                )
        if conv_size not in CONV_SIZES:
            raise ValueError(f"conv_size={conv_size} is not supported; use 2, 3 or 4")
        self.all_heads = DeltaHeads(
            key_heads=key_heads,
            group=value_heads // key_heads,
            key_size=key_size,
            value_size=value_size,
            conv_size=conv_size,
            activation=activation,
            grouped=grouped,
        )

    def bind(self, factory: ParameterFactory) -> None:
        super().bind(factory)
        own = factory.cut("", self.all_heads.key_heads, "DeltaNet key heads", unit=1)
        heads = self.all_heads._replace(key_heads=own.size)
        self.heads = heads

        def piece(name: str, width: int, after: int = 0, total: int = 0) -> Piece:
            """This rank's part of a tensor that has `width` for each key head.

            It may be one run of a tensor that has `total` for each, of which `after` come first.
            """
            return own._replace(
                name=name,
                length=own.length * (total or width),
                offset=own.length * after + own.offset * width,
                size=own.size * width,
            )

        widths = dict(zip("qkvzba", heads.widths, strict=True))
        names = ["qkvz", "ba"] if heads.grouped else list(widths)
        rows = [piece(f"{name}.weight", sum(widths[part] for part in name)) for name in names]
        channels = [
            piece("conv.weight", width, sum(heads.widths[:n]), sum(heads.widths[:3]))
            for n, width in enumerate(heads.widths[:3])
        ]
        self.in_weight = factory.matrix(rows, self.hidden)
        self.in_bias = None
        self.conv_weight = factory.filters(channels, heads.conv_size)
        self.A_log = factory.log_of_uniform([piece("A_log", heads.group)], DECAY_RATES)
        self.dt_bias = factory.vector([piece("dt_bias", heads.group)], 1.0)
        self.out_norm_weight = factory.replicated("out_norm.weight", heads.value_size, 1.0)
        self.out_weight = factory.matrix([piece("out.weight", widths["v"])], self.hidden, dim=1)
        self.out_bias = None

    def sources(self, setup: Setup) -> Sources:
        def layout(inputs: Inputs) -> tuple[Tensor]:
            return (pad_rows(inputs.rows.earlier, setup.rows),)

        def find_starts(earlier: Tensor) -> tuple[Tensor, ...]:
            start = first_seen(earlier, None)
            return tuple(start[chunk.rows] - chunk.begin for chunk in setup.chunks)

        def make_zeros() -> Carry:
            return Carry.zeros(self.heads, setup.dtype, setup.ranks.device)

        return {
            STARTS: DerivedSource(layout, find_starts),
            self._no_carry: DerivedSource(lambda inputs: (), make_zeros),
        }

    def inner_ops(self, ctx: DeltaNetContext) -> list[Op]:
        def project(multiply: Multiply) -> Tensor:
            return multiply(aligned_rows(ctx.empty(0), self.heads.width))

        def mix(
            projected: Tensor,
            weights: tuple[Tensor, ...],
            carry: Carry,
            starts: tuple[Tensor, ...],
        ) -> tuple[Tensor, Carry, Any]:
            start = starts[ctx.chunk.number]
            kernel = ctx.setup.kernels.deltanet_fwd
            return kernel(projected, DeltaWeights(*weights), carry, start, self.heads, self.eps)

        product = self.projections["in"].forward(ctx, ctx.normed)
        writes = [ctx.gated, ctx.carry, ctx.kernel_state]
        return [
            *product.prerequisites,
            ctx.op("qkvz", project, multiply=product, writes=[ctx.projected]),
            ctx.op("delta rule", mix, **self._kernel_inputs(ctx), writes=writes),
        ]

    def outer_ops(self, ctx: DeltaNetContext) -> list[Op]:
        product = self.projections["out"].forward(ctx, ctx.gated)
        return ops_by_columns(ctx, "output", product, ctx.partial)

    def backward_ops(self, ctx: DeltaNetContext) -> list[Op]:
        def project(multiply: Multiply) -> Tensor:
            return multiply(ctx.empty(self.heads.output_width))

        def differentiate(
            projected: Tensor,
            weights: tuple[Tensor, ...],
            carry: Carry,
            starts: tuple[Tensor, ...],
            saved: Any,
            d_gated: Tensor,
            d_carry: Carry,
        ) -> tuple[Tensor, Carry, DeltaWeights]:
            return ctx.setup.kernels.deltanet_bwd(
                projected,
                DeltaWeights(*weights),
                carry,
                starts[ctx.chunk.number],
                self.heads,
                self.eps,
                saved,
                d_gated,
                d_carry,
            )

        gradient = ctx.op(
            "delta rule gradient",
            differentiate,
            **self._kernel_inputs(ctx),
            saved=ctx.kernel_state,
            d_gated=ctx.d_gated,
            d_carry=self._no_carry if ctx.later is None else ctx.later.d_carry,
            writes=[ctx.d_projected, ctx.d_carry, ctx.weight_sums],
        )
        of_output = self.projections["out"].input_gradient(ctx, ctx.d_partial)
        of_input = self.projections["in"].input_gradient(ctx, ctx.d_projected)
        return [
            *of_output.prerequisites,
            ctx.op("output gradient", project, multiply=of_output, writes=[ctx.d_gated]),
            gradient,
            *ops_by_columns(ctx, "input gradient", of_input, ctx.d_normed),
        ]

    def weight_gradients(self, ctx: DeltaNetContext) -> list[PartialGradient]:
        return [
            *self.projections["out"].weight_gradients(ctx, dy=ctx.d_partial, x=ctx.gated),
            *self.projections["in"].weight_gradients(ctx, dy=ctx.d_projected, x=ctx.normed),
            *[
                ctx.row_sum(weight, ctx.weight_sums, itemgetter(n))
                for n, weight in enumerate(self.small_weights)
            ],
        ]

    @property
    def small_weights(self) -> DeltaWeights:
        return DeltaWeights(self.conv_weight, self.A_log, self.dt_bias, self.out_norm_weight)

    @property
    def _no_carry(self) -> str:
        """The source with a `Carry` of zeros."""
        return f"no carry for {self.heads}"

    def _kernel_inputs(self, ctx: DeltaNetContext) -> dict[str, Any]:
        """Returns the reads that the kernels of both passes have."""
        return {
            "projected": ctx.projected,
            "weights": [ctx.setup.stored(weight) for weight in self.small_weights],
            "carry": self._no_carry if ctx.earlier is None else ctx.earlier.carry,
            "starts": STARTS,
        }
