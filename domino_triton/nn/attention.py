"""The causal self-attention sublayer."""

from collections.abc import Callable, Hashable, Mapping
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..kernels.heads import HeadLayout, Span, row_statistics, stops
from ..kernels.rotary import CosSin, HeadNorm
from ..planning.boundary_spec import offset_of
from ..planning.call import Inputs
from ..planning.op_context import KEY, Buffer, PartialGradient, Shared
from ..planning.reads import Product
from ..planning.rows import pad_rows
from ..planning.setup import Setup
from ..planning.sublayer import Sources, arguments, check_positive, check_probability, check_sizes
from ..scheduler.plan import COMM, Op
from ..sharding.factory import ParameterFactory
from ..sharding.placement import Piece
from ..sharding.record import placement_of
from .head_split import HeadSplit
from .parallel_block import BlockContext, ParallelBlock
from .projection import Multiply
from .rope import Rope


class Limits(NamedTuple):
    """See `Span`. `sequence` is None unless the rows are whole sequences of that length."""

    start: Tensor
    stop: Tensor
    sequence: int | None
    plain: bool


class AttentionContext(BlockContext):
    packed = Shared()  # Q, K and V of all rows, since a chunk sees the keys of those before it
    lse = Shared()
    d_narrow = Shared()
    delta = Shared()
    raw = Buffer()  # Q and K before their norm
    saved = Buffer()  # what the kernel hands to its backward pass
    squares = Buffer()  # These two are the sums of a norm over all heads.
    dots = Buffer()
    sums = Buffer()  # of the Q and K norms' gradients
    projected = (
        Buffer()
    )  # These three only say that the chunk's rows of a shared buffer are filled.
    d_projected = Buffer()
    attended = Buffer()


class Attention(ParallelBlock[AttentionContext]):
    """x + dropout(out(attention(qkv(norm(x))))).

    `rope` is the rotary base, transformers' `rope_parameters`, or None for no rotary embedding. `qk_norm` is True for
    an RMSNorm of each head, or "all" for one over all heads. `window` limits a token to that many keys, with its own.
    `dropout` acts on the attention weights. `out_bias` defaults to `bias`, which is that of Q, K and V.
    """

    context_type = AttentionContext

    def __init__(
        self,
        hidden: int,
        heads: int,
        kv_heads: int | None = None,
        *,
        head_size: int | None = None,
        rope: float | Mapping[str, Any] | None = None,
        interleaved: bool = False,
        window: int | None = None,
        qk_norm: bool | str = False,
        scale: float | None = None,
        softcap: float | None = None,
        bias: bool = False,
        out_bias: bool | None = None,
        norm: str | None = "rms",
        eps: float = 1e-5,
        dropout: float = 0.0,
        residual_dropout: float = 0.0,
        post_norm: str | None = None,
        residual_scale: float = 1.0,
    ) -> None:
        options = arguments(locals())
        super().__init__(hidden, norm, eps, residual_dropout, post_norm, residual_scale)
        check_sizes(heads=heads, kv_heads=kv_heads, head_size=head_size, window=window)
        size, kv_heads = head_size or hidden // heads, kv_heads or heads
        if head_size is None and hidden % heads:
            raise ValueError(
                f"{heads} heads do not divide the hidden size of {hidden}; give head_size"
            )
        if heads % kv_heads:
            raise ValueError(f"{kv_heads} KV heads do not divide {heads} heads")
        if size > 256 or (size % 2 and (rope or qk_norm)):
            raise ValueError(
                f"a head size of {size} is not supported; use at most 256, and an even one with rope"
            )
        if qk_norm not in (None, False, True, "all"):
            raise ValueError(f"qk_norm={qk_norm!r} is not False, True or 'all'")
        check_positive(scale=scale, softcap=softcap)
        self.options, self.window, self.dropout = (
            options,
            window,
            check_probability("dropout", dropout),
        )
        self.all_heads = HeadLayout(
            heads, size, heads // kv_heads, scale or size**-0.5, cap=softcap
        )
        if interleaved and rope is None:
            raise ValueError("interleaved says which columns turn together, so it needs rope")
        self.rope, self.interleaved = None if rope is None else Rope(rope, size), interleaved
        self.biased, self.out_biased, self.qk_norm = (
            bias,
            bias if out_bias is None else out_bias,
            qk_norm,
        )

    def bind(self, factory: ParameterFactory) -> None:
        super().bind(factory)
        self.split = HeadSplit(self.all_heads, factory.rank, factory.size)
        self.heads, rows = self.split.heads, self.split.pieces
        self.in_weight = factory.matrix(rows, self.hidden)
        self.in_bias = factory.bias(rows) if self.biased else None
        self.out_weight = factory.matrix([rows[0]._replace(name="out.weight")], self.hidden, dim=1)
        self.out_bias = factory.replicated("out.bias", self.hidden) if self.out_biased else None
        self.query_norm = self._norm_weight(factory, "q", rows)
        self.key_norm = self._norm_weight(factory, "k", rows)
        if self.rope:
            self.rope.move(factory.device)

    def _norm_weight(
        self, factory: ParameterFactory, kind: str, rows: list[Piece]
    ) -> Tensor | None:
        name, value = f"{kind}_norm.weight", 1 - offset_of(self.norm)
        if self.qk_norm == "all":
            return factory.vector(
                [piece._replace(name=name) for piece in rows if piece.name == f"{kind}.weight"],
                value,
            )
        return factory.replicated(name, self.heads.size, value) if self.qk_norm else None

    def choices(self) -> Hashable:
        return super().choices(), self.dropout, self.window

    def shared_rows(self, parameter: Tensor) -> Callable[..., Tensor] | None:
        if not self.split.shared or (placement := placement_of(parameter)) is None:
            return None
        if placement.replicated or placement.dim or parameter is self.query_norm:
            return None
        if parameter is self.key_norm:
            return self.split.sum_of_shared(0)
        rows, queries = (
            self.projections["in"].rows_of(parameter),
            self.heads.queries * self.heads.size,
        )
        return (
            self.split.sum_of_shared(max(queries - rows.start, 0)) if rows.stop > queries else None
        )

    @property
    def _limits(self) -> str:
        return f"start and stop, window {self.window}"

    @property
    def _turns(self) -> str:
        return f"turns of {self.rope}"

    @property
    def _key(self) -> str | None:
        return KEY if self.training and self.dropout else None

    def drops(self) -> bool:
        return super().drops() or self._key is not None

    def sources(self, setup: Setup) -> Sources:
        def limits(inputs: Inputs) -> Limits:
            rows = inputs.rows
            plain = rows.plain and (self.window is None or self.window >= rows.batch.shape[1])
            return Limits(
                start := rows.start(setup.rows, self.window), stops(start), rows.sequence, plain
            )

        found: dict[str, Callable[[Inputs], Any]] = {self._limits: limits}
        if rope := self.rope:
            found[self._turns] = lambda inputs: rope.table(
                pad_rows(inputs.rows.position, setup.rows)
            )
        return found

    def _span(
        self, ctx: AttentionContext
    ) -> tuple[Callable[[Limits], Span], list[AttentionContext], list[AttentionContext]]:
        """The chunk's span given the limits; the chunks whose keys it may see, and whose queries may see its keys."""
        setup, chunk = ctx.setup, ctx.chunk

        def span(limits: Limits) -> Span:
            sequence = limits.sequence or setup.rows
            return Span(
                chunk.begin,
                chunk.end,
                setup.rows,
                sequence,
                limits.start,
                limits.stop,
                limits.plain,
            )

        contexts = [ctx.at(each) for each in setup.chunks]
        return span, contexts[: chunk.number + 1], contexts[chunk.number :]

    def _allocate(self, ctx: AttentionContext, rows: str, statistics: str, width: int) -> Op:
        def allocate() -> tuple[Tensor, Tensor]:
            buffer = torch.empty(
                ctx.setup.rows, width, dtype=ctx.setup.dtype, device=ctx.setup.ranks.device
            )
            return buffer, row_statistics(buffer, self.heads)

        return ctx.op("buffers", allocate, writes=[rows, statistics])

    def _rotary(
        self, ctx: AttentionContext, kernel: Callable[..., Any], backward: bool, summed: bool = True
    ) -> Product:
        """`kernel` on packed rows and `raw`. Until it is `summed`, this direction has no sum over all heads."""
        stored, every, spans = ctx.setup.stored, self.all_heads, self.qk_norm == "all"
        widths = (every.queries * every.size, every.kv_count * every.size) if spans else None

        def run(
            table: Any,
            query_norm: Any,
            key_norm: Any,
            squares: Any,
            dots: Any,
            rows: Tensor,
            raw: Any,
        ) -> Any:
            angles = None if table is None else CosSin(table[ctx.chunk.rows], self.interleaved)
            norm = HeadNorm(
                query_norm, key_norm, self.eps, raw, offset_of(self.norm), widths, squares, dots
            )
            if angles or self.qk_norm:
                return kernel(rows, angles, self.heads, norm if self.qk_norm else None, backward)

        reads = {
            "table": self._turns if self.rope else None,
            "query_norm": stored(self.query_norm),
            "key_norm": stored(self.key_norm),
            "squares": ctx.squares if spans and (backward or summed) else None,
            "dots": ctx.dots if spans and backward and summed else None,
        }
        return Product(run, reads)

    def _sum_over_heads(self, ctx: AttentionContext, sums: str) -> list[Op]:
        tp = ctx.setup.tp
        return [
            ctx.op("norm all_reduce", tp.all_reduce, partial=sums, writes=[sums], lane=COMM)
        ] * (tp.size > 1)

    def _raw(self, ctx: AttentionContext) -> Tensor | None:
        return (
            ctx.empty((self.heads.queries + self.heads.kv_count) * self.heads.size)
            if self.qk_norm
            else None
        )

    def _project(
        self, ctx: AttentionContext, run: Callable[..., Any], then: Product, writes: list[str]
    ) -> list[Op]:
        qkv, first = (
            self.projections["in"].forward(ctx, ctx.normed),
            ctx.chunk is ctx.setup.chunks[0],
        )
        return [
            *([self._allocate(ctx, ctx.packed, ctx.lse, self.heads.width)] if first else []),
            *qkv.first,
            ctx.op("qkv", run, qkv=qkv, packed=ctx.packed, then=then, writes=writes),
        ]

    def _attend(self, ctx: AttentionContext) -> Op:
        span, earlier, _ = self._span(ctx)

        def attend(packed: Tensor, lse: Tensor, limits: Limits, key: Tensor | None) -> tuple:
            return ctx.setup.kernels.attention_fwd(
                packed, lse, self.heads, span(limits), ctx.dropout(self.dropout, key, 1)
            )

        return ctx.op(
            "attention",
            attend,
            packed=ctx.packed,
            lse=ctx.lse,
            limits=self._limits,
            key=self._key,
            writes=[ctx.narrow, ctx.saved],
            after=[each.projected for each in earlier],
        )

    def inner_ops(self, ctx: AttentionContext) -> list[Op]:
        def project(qkv: Multiply, packed: Tensor, then: Callable[..., None]) -> tuple:
            then(qkv(packed[ctx.chunk.rows]), raw := self._raw(ctx))
            return None, raw

        rotate = self._rotary(ctx, ctx.setup.kernels.apply_rotary, backward=False)
        return [
            *self._project(ctx, project, rotate, [ctx.projected, ctx.raw]),
            self._attend(ctx),
        ]

    def forward_phases(self, ctx: AttentionContext) -> list[list[Op]]:
        """A norm over all heads waits for two numbers a row. They are kept, so `inner_ops` is redone without that."""

        def project(qkv: Multiply, packed: Tensor, then: Callable[..., Tensor]) -> Tensor:
            return then(own := qkv(packed[ctx.chunk.rows]), own)

        def turn(packed: Tensor, rotate: Callable[..., None]) -> tuple:
            rotate(packed[ctx.chunk.rows], raw := self._raw(ctx))
            return None, raw

        if self.qk_norm != "all":
            return super().forward_phases(ctx)
        measure = self._rotary(ctx, ctx.setup.kernels.qk_norm_sums, backward=False, summed=False)
        rotate = self._rotary(ctx, ctx.setup.kernels.apply_rotary, backward=False)
        rotary = ctx.op(
            "rotary", turn, packed=ctx.packed, rotate=rotate, writes=[ctx.projected, ctx.raw]
        )
        return [
            [
                *self._project(ctx, project, measure, [ctx.squares]),
                *self._sum_over_heads(ctx, ctx.squares),
            ],
            [rotary, self._attend(ctx), *self.outer_ops(ctx)],
        ]

    def backward_ops(self, ctx: AttentionContext) -> list[Op]:
        setup, heads, rows, kernels = ctx.setup, self.heads, ctx.chunk.rows, ctx.setup.kernels
        (span, earlier, later), spans = self._span(ctx), self.qk_norm == "all"

        def project(out: Multiply, d_narrow: Tensor) -> None:
            out(d_narrow[rows])

        def attend(
            packed: Tensor,
            lse: Tensor,
            forward: tuple[Tensor, Any],
            d_narrow: Tensor,
            delta: Tensor,
            limits: Limits,
            key: Tensor | None,
            raw: Tensor | None,
            then: Callable[..., Any],
        ) -> tuple:
            dropout = ctx.dropout(self.dropout, key, 1)
            d_wide = kernels.attention_bwd(
                packed, lse, forward, d_narrow, delta, heads, span(limits), dropout
            )
            return d_wide, then(d_wide, raw), None

        def turn(d_wide: Tensor, raw: Tensor, rotate: Callable[..., Any]) -> tuple:
            return d_wide, rotate(d_wide, raw)

        out, last = (
            self.projections["out"].input_gradient(ctx, ctx.d_partial),
            ctx.chunk is setup.chunks[-1],
        )
        rotate = self._rotary(ctx, kernels.apply_rotary, backward=True)
        ops = [
            *(
                [self._allocate(ctx, ctx.d_narrow, ctx.delta, heads.queries * heads.size)]
                if last
                else []
            ),
            *out.first,
            ctx.op(
                "output gradient",
                project,
                out=out,
                d_narrow=ctx.d_narrow,
                writes=[ctx.d_projected],
            ),
            ctx.op(
                "attention gradient",
                attend,
                packed=ctx.packed,
                lse=ctx.lse,
                forward=(ctx.narrow, ctx.saved),
                d_narrow=ctx.d_narrow,
                delta=ctx.delta,
                limits=self._limits,
                key=self._key,
                raw=ctx.raw,
                then=self._rotary(ctx, kernels.qk_norm_sums, backward=True, summed=False)
                if spans
                else rotate,
                writes=[ctx.d_wide, ctx.dots if spans else ctx.sums, ctx.attended],
                after=[
                    ctx.d_projected,
                    *(s.projected for s in earlier),
                    *(s.attended for s in later[1:]),
                ],
            ),
        ]
        if spans:
            writes = [ctx.d_wide, ctx.sums]
            ops += self._sum_over_heads(ctx, ctx.dots)
            ops.append(
                ctx.op(
                    "rotary gradient",
                    turn,
                    d_wide=ctx.d_wide,
                    raw=ctx.raw,
                    rotate=rotate,
                    writes=writes,
                )
            )
        return ops + self.input_gradient_ops(ctx)

    def weight_gradients(self, ctx: AttentionContext) -> list[PartialGradient]:
        norms = enumerate((self.query_norm, self.key_norm))
        return super().weight_gradients(ctx) + [
            ctx.row_sum(p, ctx.sums, itemgetter(n)) for n, p in norms
        ]
