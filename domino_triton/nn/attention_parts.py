"""The parts of attention. Each lists its forward ops and its backward ops, and knows no other part.

    part                 forward                        backward
    QKVProjection        normed -> packed               d_packed -> d_normed
    GatedQKVProjection   normed -> packed, gate         d_packed -> d_projected -> d_normed
    QKTransform          packed, in place               d_packed, in place
    QueryScale           packed, in place               d_packed, in place
    AttentionCore        packed -> attended             d_attended -> d_packed
    OutputGate           attended, gate -> gated        d_attended, in place; gates of d_projected
    OutputProjection     attended or gated -> partial   d_partial -> d_attended

A sublayer makes them from its present settings whenever it lists its ops, so they hold no state.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..kernels.heads import Span, row_statistics, stops
from ..kernels.rotary import CosSin, HeadNorm
from ..planning.call import Inputs
from ..planning.op_context import (
    DROPOUT_KEY,
    Buffer,
    OpContext,
    PartialGradient,
    SharedBuffer,
)
from ..planning.rows import pad_rows
from ..planning.setup import Setup
from ..planning.sublayer import Sources
from ..scheduler.plan import COMM, Op
from .head_split import HeadSplit
from .projection import Multiply, Projection, ops_by_columns
from .rope import Rope


class AttentionContext(OpContext):
    """The buffers between attention's parts. The widths are those of the `HeadSplit`.

    A chunk sees the keys of the chunks before it, so some buffers hold `all rows`. Each has a
    marker, with no value, which says that one chunk's rows of it are filled.
    """

    packed = SharedBuffer()  # [all rows, packed width]: Q, K and V
    packed_ready = Buffer()
    d_packed = Buffer()  # [rows, packed width]

    norm_input = Buffer()  # [rows, Q's and K's width]: before their norm
    squares = Buffer()  # fp32 [2, rows]: a norm over all heads sums these forward,
    dots = Buffer()  # and these backward
    gain_sums = Buffer()  # two fp32 matrices, whose rows sum to the norms' gradients

    attended = Buffer()  # [rows, output width]
    kernel_state = Buffer()  # whatever else the attention kernel hands to its backward pass
    lse = SharedBuffer()  # fp32 [query heads, all rows]: the log-sum-exp of the scores
    d_attended = SharedBuffer()  # [all rows, output width]
    d_attended_ready = Buffer()
    delta = SharedBuffer()  # fp32 [query heads, all rows]: attended . d_attended
    delta_ready = Buffer()

    gate = Buffer()  # [rows, output width], after its sigmoid
    gated = Buffer()  # [rows, output width]
    d_projected = Buffer()  # [rows, projected width]: `d_packed`, with the gates' gradient

    @property
    def is_first_chunk(self) -> bool:
        return self.chunk.number == 0

    @property
    def is_last_chunk(self) -> bool:
        return self.chunk.number == len(self.setup.chunks) - 1

    def allocate_op(self, buffer: str, width: int) -> Op:
        """Returns the op that allocates a shared buffer, [all rows, width]."""
        setup = self.setup

        def allocate() -> Tensor:
            return torch.empty(setup.rows, width, dtype=setup.dtype, device=setup.ranks.device)

        return self.op("buffer", allocate, writes=[buffer])


@dataclass(frozen=True)
class QKVProjection:
    """The column-parallel projection to the chunk's rows of `packed`."""

    projection: Projection
    split: HeadSplit

    def forward_ops(self, ctx: AttentionContext) -> list[Op]:
        def project(multiply: Multiply, packed: Tensor) -> None:
            multiply(packed[ctx.chunk.rows])

        product = self.projection.forward(ctx, ctx.normed)
        qkv = ctx.op("qkv", project, multiply=product, packed=ctx.packed, writes=[ctx.packed_ready])
        return [*self._allocate_ops(ctx), *product.prerequisites, qkv]

    def backward_ops(self, ctx: AttentionContext) -> list[Op]:
        product = self.projection.input_gradient(ctx, ctx.d_packed)
        return ops_by_columns(ctx, "input gradient", product, ctx.d_normed)

    def weight_gradients(self, ctx: AttentionContext) -> list[PartialGradient]:
        return self.projection.weight_gradients(ctx, dy=ctx.d_packed, x=ctx.normed)

    def _allocate_ops(self, ctx: AttentionContext) -> list[Op]:
        return [ctx.allocate_op(ctx.packed, self.split.packed_width)] if ctx.is_first_chunk else []


@dataclass(frozen=True)
class GatedQKVProjection(QKVProjection):
    """The same for a weight that also has the gates' rows. Its product is unpacked, and dropped."""

    def forward_ops(self, ctx: AttentionContext) -> list[Op]:
        split = self.split

        def project(multiply: Multiply, packed: Tensor) -> tuple[None, Tensor]:
            queries, gates, rest = split.gated_parts(multiply(ctx.empty(split.projected_width)))
            packed_queries, packed_rest = split.packed_parts(packed[ctx.chunk.rows])
            packed_queries.copy_(queries)
            packed_rest.copy_(rest)
            gate = ctx.empty(split.output_width)
            torch.sigmoid(gates, out=split.by_head(gate))
            return None, gate

        product = self.projection.forward(ctx, ctx.normed)
        writes = [ctx.packed_ready, ctx.gate]
        qkv = ctx.op("qkv", project, multiply=product, packed=ctx.packed, writes=writes)
        return [*self._allocate_ops(ctx), *product.prerequisites, qkv]

    def backward_ops(self, ctx: AttentionContext) -> list[Op]:
        def complete(d_projected: Tensor, d_packed: Tensor) -> Tensor:
            queries, _, rest = self.split.gated_parts(d_projected)
            packed_queries, packed_rest = self.split.packed_parts(d_packed)
            queries.copy_(packed_queries)
            rest.copy_(packed_rest)
            return d_projected

        op = ctx.op(
            "qkv gradient",
            complete,
            d_projected=ctx.d_projected,
            d_packed=ctx.d_packed,
            writes=[ctx.d_projected],
        )
        product = self.projection.input_gradient(ctx, ctx.d_projected)
        return [op, *ops_by_columns(ctx, "input gradient", product, ctx.d_normed)]

    def weight_gradients(self, ctx: AttentionContext) -> list[PartialGradient]:
        return self.projection.weight_gradients(ctx, dy=ctx.d_projected, x=ctx.normed)


@dataclass(frozen=True, kw_only=True, eq=False)
class QKNorm:
    """An RMSNorm of the queries and one of the keys, whose gains are offset + weight."""

    query_weight: Tensor  # [head size], or over all heads [this rank's heads * head size]
    key_weight: Tensor
    eps: float
    offset: float
    over_all_heads: bool


@dataclass(frozen=True, kw_only=True)
class QKTransform:
    """The norms of queries and keys and then their rotary embedding, either of which may be None.

    One kernel does both in place. A norm over all heads first needs a sum over tp of two numbers a
    row, in each direction. The ops of those sums are listed apart, so that they can end a phase.
    """

    split: HeadSplit
    norm: QKNorm | None
    rope: Rope | None
    interleaved: bool

    @property
    def sums_over_heads(self) -> bool:
        return self.norm is not None and self.norm.over_all_heads

    def sources(self, setup: Setup) -> Sources:
        rope = self.rope
        if rope is None:
            return {}
        return {self._table: lambda inputs: rope.table(pad_rows(inputs.rows.position, setup.rows))}

    def forward_sum_ops(self, ctx: AttentionContext) -> list[Op]:
        """Returns the ops that write `squares`. Recomputation keeps that, and leaves them out."""

        def sum_squares(packed: Tensor, table: Tensor | None, gains: Sequence[Tensor]) -> Tensor:
            rows = packed[ctx.chunk.rows]
            angles = self._angles(ctx, table)
            norm = self._head_norm(gains, rows)
            return ctx.setup.kernels.qk_norm_sums(rows, angles, self.split.heads, norm, False)

        if not self.sums_over_heads:
            return []
        own = ctx.op(
            "norm sums",
            sum_squares,
            packed=ctx.packed,
            **self._constants(ctx),
            writes=[ctx.squares],
            after=[ctx.packed_ready],
        )
        return [own, *_all_reduce_ops(ctx, ctx.squares)]

    def forward_ops(self, ctx: AttentionContext) -> list[Op]:
        def transform(
            packed: Tensor,
            squares: Tensor | None,
            table: Tensor | None,
            gains: Sequence[Tensor],
        ) -> tuple[None, Tensor | None]:
            rows = packed[ctx.chunk.rows]
            angles = self._angles(ctx, table)
            norm_input = ctx.empty(self.split.key_columns.stop) if self.norm else None
            norm = None if norm_input is None else self._head_norm(gains, norm_input, squares)
            ctx.setup.kernels.apply_rotary(rows, angles, self.split.heads, norm, False)
            return None, norm_input

        if self.norm is None and self.rope is None:
            return []
        op = ctx.op(
            "rotary",
            transform,
            packed=ctx.packed,
            squares=ctx.squares if self.sums_over_heads else None,
            **self._constants(ctx),
            writes=[ctx.packed_ready, ctx.norm_input],
            after=[ctx.packed_ready],
        )
        return [op]

    def backward_sum_ops(self, ctx: AttentionContext) -> list[Op]:
        """Returns the ops that write `dots`."""

        def sum_dots(
            d_packed: Tensor,
            norm_input: Tensor,
            squares: Tensor,
            table: Tensor | None,
            gains: Sequence[Tensor],
        ) -> Tensor:
            angles = self._angles(ctx, table)
            norm = self._head_norm(gains, norm_input, squares)
            return ctx.setup.kernels.qk_norm_sums(d_packed, angles, self.split.heads, norm, True)

        if not self.sums_over_heads:
            return []
        own = ctx.op(
            "norm gradient sums",
            sum_dots,
            d_packed=ctx.d_packed,
            norm_input=ctx.norm_input,
            squares=ctx.squares,
            **self._constants(ctx),
            writes=[ctx.dots],
        )
        return [own, *_all_reduce_ops(ctx, ctx.dots)]

    def backward_ops(self, ctx: AttentionContext) -> list[Op]:
        def transform(
            d_packed: Tensor,
            norm_input: Tensor | None,
            squares: Tensor | None,
            dots: Tensor | None,
            table: Tensor | None,
            gains: Sequence[Tensor],
        ) -> tuple[Tensor, Any]:
            angles = self._angles(ctx, table)
            norm = None if norm_input is None else self._head_norm(gains, norm_input, squares, dots)
            sums = ctx.setup.kernels.apply_rotary(d_packed, angles, self.split.heads, norm, True)
            return d_packed, sums

        if self.norm is None and self.rope is None:
            return []
        op = ctx.op(
            "rotary gradient",
            transform,
            d_packed=ctx.d_packed,
            norm_input=ctx.norm_input if self.norm else None,
            squares=ctx.squares if self.sums_over_heads else None,
            dots=ctx.dots if self.sums_over_heads else None,
            **self._constants(ctx),
            writes=[ctx.d_packed, ctx.gain_sums],
        )
        return [op]

    def weight_gradients(self, ctx: AttentionContext) -> list[PartialGradient]:
        if self.norm is None:
            return []
        return [
            ctx.row_sum(self.norm.query_weight, ctx.gain_sums, itemgetter(0)),
            ctx.row_sum(self.norm.key_weight, ctx.gain_sums, itemgetter(1)),
        ]

    @property
    def _table(self) -> str:
        """The source with the cosines and sines, fp32 [all rows, rotated columns]."""
        return f"cos and sin of {self.rope}"

    def _constants(self, ctx: AttentionContext) -> dict[str, Any]:
        """Returns the reads that all its ops have: the `table`, and the norms' weights."""
        weights = [self.norm.query_weight, self.norm.key_weight] if self.norm else []
        return {
            "table": self._table if self.rope else None,
            "gains": [ctx.setup.stored(weight) for weight in weights],
        }

    def _angles(self, ctx: AttentionContext, table: Tensor | None) -> CosSin | None:
        return None if table is None else CosSin(table[ctx.chunk.rows], self.interleaved)

    def _head_norm(
        self,
        gains: Sequence[Tensor],
        norm_input: Tensor,
        squares: Tensor | None = None,
        dots: Tensor | None = None,
    ) -> HeadNorm:
        """Returns the kernels' argument for the norms."""
        norm = self.norm
        assert norm is not None
        widths = None
        if norm.over_all_heads:
            every = self.split.all_heads
            widths = every.queries * every.size, every.kv_count * every.size
        query_weight, key_weight = gains
        return HeadNorm(
            query_weight,
            key_weight,
            norm.eps,
            norm_input,
            norm.offset,
            widths,
            squares,
            dots,
        )


def _all_reduce_ops(ctx: OpContext, sums: str) -> list[Op]:
    tp = ctx.setup.tp
    if tp.size == 1:
        return []
    return [ctx.op("norm all_reduce", tp.all_reduce, partial=sums, writes=[sums], lane=COMM)]


@dataclass(frozen=True, kw_only=True)
class QueryScale:
    """Multiplies the queries by 1 + beta * log(1 + position // length), as Llama 4 does."""

    split: HeadSplit
    beta: float
    length: int

    def sources(self, setup: Setup) -> Sources:
        def make_scales(inputs: Inputs) -> Tensor:
            position = pad_rows(inputs.rows.position, setup.rows)
            return 1 + self.beta * (position // self.length).float().log1p()

        return {self._scales: make_scales}

    def forward_ops(self, ctx: AttentionContext) -> list[Op]:
        def scale(packed: Tensor, scales: Tensor) -> None:
            rows = ctx.chunk.rows
            packed[rows, : self.split.query_width].mul_(scales[rows, None])

        op = ctx.op(
            "query scale",
            scale,
            packed=ctx.packed,
            scales=self._scales,
            writes=[ctx.packed_ready],
            after=[ctx.packed_ready],
        )
        return [op]

    def backward_ops(self, ctx: AttentionContext) -> list[Op]:
        def scale(d_packed: Tensor, scales: Tensor) -> Tensor:
            d_packed[:, : self.split.query_width].mul_(scales[ctx.chunk.rows, None])
            return d_packed

        op = ctx.op(
            "query scale gradient",
            scale,
            d_packed=ctx.d_packed,
            scales=self._scales,
            writes=[ctx.d_packed],
        )
        return [op]

    @property
    def _scales(self) -> str:
        """The source with each row's factor, fp32 [all rows]."""
        return f"query scales, beta {self.beta}, length {self.length}"


class AttentionMask(NamedTuple):
    """Row i sees rows start[i]..i, and is seen by rows i..stop[i] - 1."""

    start: Tensor  # int32 [all rows]
    stop: Tensor  # int32 [all rows]
    sequence: int | None  # None unless the rows are whole sequences of that length
    plain: bool  # whether the host knows that there is no padding, packing or window


@dataclass(frozen=True, kw_only=True)
class AttentionCore:
    """softmax(Q K') V under the causal mask. `dropout` is 0 outside training."""

    split: HeadSplit
    window: int | None
    dropout: float

    def __post_init__(self) -> None:
        size = self.split.heads.size
        if self.split.value_size != size:
            raise ValueError(
                f"value_size={self.split.value_size} differs from the head size of {size}, "
                "and the attention kernels take one size for queries, keys and values"
            )

    def sources(self, setup: Setup) -> Sources:
        def make_mask(inputs: Inputs) -> AttentionMask:
            rows = inputs.rows
            windowed = self.window is not None and self.window < rows.batch.shape[1]
            start = rows.start(setup.rows, self.window)
            return AttentionMask(start, stops(start), rows.sequence, rows.plain and not windowed)

        return {self._mask: make_mask}

    def forward_ops(self, ctx: AttentionContext) -> list[Op]:
        def attend(
            packed: Tensor,
            lse: Tensor,
            mask: AttentionMask,
            key: Tensor | None,
        ) -> tuple[Tensor, Any]:
            dropout = ctx.dropout(self.dropout, key, 1)
            kernel = ctx.setup.kernels.attention_fwd
            return kernel(packed, lse, self.split.heads, _span(ctx, mask), dropout)

        op = ctx.op(
            "attention",
            attend,
            packed=ctx.packed,
            lse=ctx.lse,
            mask=self._mask,
            key=DROPOUT_KEY if self.dropout else None,
            writes=[ctx.attended, ctx.kernel_state],
            after=self._keys_ready(ctx),
        )
        if ctx.is_first_chunk:
            return [self._statistics_op(ctx, ctx.lse, like=ctx.packed), op]
        return [op]

    def backward_ops(self, ctx: AttentionContext) -> list[Op]:
        def differentiate(
            packed: Tensor,
            lse: Tensor,
            forward: tuple[Tensor, Any],
            d_attended: Tensor,
            delta: Tensor,
            mask: AttentionMask,
            key: Tensor | None,
        ) -> tuple[Tensor, None]:
            d_packed = ctx.setup.kernels.attention_bwd(
                packed,
                lse,
                forward,
                d_attended,
                delta,
                self.split.heads,
                _span(ctx, mask),
                ctx.dropout(self.dropout, key, 1),
            )
            return d_packed, None

        # The chunk's keys collect their gradient from the queries of all later chunks.
        later = ctx.setup.chunks[ctx.chunk.number + 1 :]
        queries_ready = [ctx.at(chunk).delta_ready for chunk in later]
        op = ctx.op(
            "attention gradient",
            differentiate,
            packed=ctx.packed,
            lse=ctx.lse,
            forward=(ctx.attended, ctx.kernel_state),
            d_attended=ctx.d_attended,
            delta=ctx.delta,
            mask=self._mask,
            key=DROPOUT_KEY if self.dropout else None,
            writes=[ctx.d_packed, ctx.delta_ready],
            after=[ctx.d_attended_ready, *self._keys_ready(ctx), *queries_ready],
        )
        if ctx.is_last_chunk:
            return [self._statistics_op(ctx, ctx.delta, like=ctx.d_attended), op]
        return [op]

    @property
    def _mask(self) -> str:
        return f"attention mask, window {self.window}"

    def _keys_ready(self, ctx: AttentionContext) -> list[str]:
        """Returns the markers of the chunks whose keys this one may see, with its own."""
        return [ctx.at(chunk).packed_ready for chunk in ctx.setup.chunks[: ctx.chunk.number + 1]]

    def _statistics_op(self, ctx: AttentionContext, buffer: str, like: str) -> Op:
        """Returns the op that allocates a number for each query head and each row of `like`."""

        def allocate(like: Tensor) -> Tensor:
            return row_statistics(like, self.split.heads)

        return ctx.op("statistics buffer", allocate, like=like, writes=[buffer])


def _span(ctx: OpContext, mask: AttentionMask) -> Span:
    chunk = ctx.chunk
    total = ctx.setup.rows
    sequence = mask.sequence or total
    return Span(chunk.begin, chunk.end, total, sequence, mask.start, mask.stop, mask.plain)


@dataclass(frozen=True)
class OutputGate:
    """gated = attended * gate."""

    split: HeadSplit

    def forward_ops(self, ctx: AttentionContext) -> list[Op]:
        def apply(attended: Tensor, gate: Tensor) -> Tensor:
            return attended * gate

        return [ctx.op("gate", apply, attended=ctx.attended, gate=ctx.gate, writes=[ctx.gated])]

    def backward_ops(self, ctx: AttentionContext) -> list[Op]:
        """Returns the op that finds the gradient of `gated` in `d_attended`, and takes it on.

        It makes `d_projected`, and fills only the gates' columns.
        """
        split = self.split

        def differentiate(d_attended: Tensor, attended: Tensor, gate: Tensor) -> tuple:
            d_projected = ctx.empty(split.projected_width)
            _, d_gate, _ = split.gated_parts(d_projected)
            d_own = d_attended[ctx.chunk.rows].mul_(gate)
            torch.mul(split.by_head(d_own), split.by_head(attended), out=d_gate)
            d_gate.addcmul_(d_gate, split.by_head(gate), value=-1)  # times 1 - gate
            return d_projected, None

        op = ctx.op(
            "gate gradient",
            differentiate,
            d_attended=ctx.d_attended,
            attended=ctx.attended,
            gate=ctx.gate,
            writes=[ctx.d_projected, ctx.d_attended_ready],
            after=[ctx.d_attended_ready],
        )
        return [op]


@dataclass(frozen=True, kw_only=True)
class OutputProjection:
    """The row-parallel projection to `partial`: of `gated` behind a gate, or else of `attended`."""

    projection: Projection
    split: HeadSplit
    behind_gate: bool

    def forward_ops(self, ctx: AttentionContext) -> list[Op]:
        product = self.projection.forward(ctx, self._input(ctx))
        return ops_by_columns(ctx, "output", product, ctx.partial)

    def backward_ops(self, ctx: AttentionContext) -> list[Op]:
        def project(multiply: Multiply, d_attended: Tensor) -> None:
            multiply(d_attended[ctx.chunk.rows])

        product = self.projection.input_gradient(ctx, ctx.d_partial)
        gradient = ctx.op(
            "output gradient",
            project,
            multiply=product,
            d_attended=ctx.d_attended,
            writes=[ctx.d_attended_ready],
        )
        ops = []
        if ctx.is_last_chunk:
            ops.append(ctx.allocate_op(ctx.d_attended, self.split.output_width))
        return [*ops, *product.prerequisites, gradient]

    def weight_gradients(self, ctx: AttentionContext) -> list[PartialGradient]:
        return self.projection.weight_gradients(ctx, dy=ctx.d_partial, x=self._input(ctx))

    def _input(self, ctx: AttentionContext) -> str:
        return ctx.gated if self.behind_gate else ctx.attended
