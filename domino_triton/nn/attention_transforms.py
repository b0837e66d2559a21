"""The parts of attention that change `packed` in place: norms, rotation and the queries' scale."""

from collections.abc import Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..kernels.epilogues import Rotate
from ..kernels.rotary import CosSin, HeadNorm, ValueStep
from ..planning.call import Inputs
from ..planning.op_context import BoundFunction, OpContext, PartialGradient
from ..planning.rows import pad_rows
from ..planning.setup import Setup
from ..planning.sublayer import DerivedSource, Sources
from ..scheduler.plan import COMM, Op
from .attention_parts import AttentionContext
from .head_split import HeadSplit
from .rope import Rope


class Positions(NamedTuple):
    """What a bounded plan makes each chunk's cosines and sines from, whenever it needs them."""

    position: Tensor  # [all rows]
    frequencies: Tensor


Angles = Tensor | Positions  # In any other plan they are a table, fp32 [all rows, rotated columns].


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

    The same kernel makes the values a copy of the keys as they were, if `k_eq_v`, and gives them an
    RMSNorm with no gain, if there is a `value_eps`.

    If it is `in_projection`, it has no forward op, and the QKV matmul takes its `epilogue`.
    """

    split: HeadSplit
    norm: QKNorm | None
    rope: Rope | None
    interleaved: bool
    k_eq_v: bool = False
    value_eps: float | None = None
    in_projection: bool = False

    @property
    def sums_over_heads(self) -> bool:
        return self.norm is not None and self.norm.over_all_heads

    def sources(self, setup: Setup) -> Sources:
        rope = self.rope
        if rope is None:
            return {}

        def positions_of(inputs: Inputs) -> tuple[Tensor, Tensor | None]:
            return pad_rows(inputs.rows.position, setup.rows), inputs.last_position

        def make_angles(position: Tensor, last: Tensor | None) -> Angles:
            frequencies = rope.frequencies_for(position if last is None else last)
            positions = Positions(position, frequencies)
            return positions if setup.bounded else rope.table(*positions)

        return {self._table: DerivedSource(positions_of, make_angles)}

    def forward_sum_ops(self, ctx: AttentionContext) -> list[Op]:
        """Returns the ops that write `squares`. Recomputation keeps that, and leaves them out."""

        def sum_squares(packed: Tensor, table: Angles | None, gains: Sequence[Tensor]) -> Tensor:
            rows = packed[ctx.rows]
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

    def epilogue(self, ctx: AttentionContext) -> BoundFunction:
        """Returns the function that makes its forward pass into a matmul's epilogue."""

        def make(table: Angles, gains: Sequence[Tensor]) -> Rotate:
            angles = self._angles(ctx, table)
            assert angles is not None
            return Rotate(angles, self.split.heads, self._forward_norm(ctx, gains))

        return BoundFunction(make, self._constants(ctx))

    def forward_ops(self, ctx: AttentionContext) -> list[Op]:
        def transform(
            packed: Tensor,
            squares: Tensor | None,
            table: Angles | None,
            gains: Sequence[Tensor],
        ) -> tuple[None, Tensor | None, Tensor | None]:
            heads = self.split.heads
            rows = packed[ctx.rows]
            angles = self._angles(ctx, table)
            norm = self._forward_norm(ctx, gains, squares)
            rstd = ctx.empty(heads.kv_count, torch.float32) if self._norms_values else None
            values = self._value_step(rstd)
            ctx.setup.kernels.apply_rotary(rows, angles, heads, norm, False, values)
            return None, None if norm is None else norm.raw, rstd

        if self._does_nothing or self.in_projection:
            return []
        op = ctx.op(
            "rotary",
            transform,
            packed=ctx.packed,
            squares=ctx.squares if self.sums_over_heads else None,
            **self._constants(ctx),
            writes=[ctx.packed_ready, ctx.norm_input, ctx.value_rstd],
            after=[ctx.packed_ready],
        )
        return [op]

    def backward_sum_ops(self, ctx: AttentionContext) -> list[Op]:
        """Returns the ops that write `dots`."""

        def sum_dots(
            d_packed: Tensor,
            norm_input: Tensor,
            squares: Tensor,
            table: Angles | None,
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
            packed: Tensor | None,
            rstd: Tensor | None,
            table: Angles | None,
            gains: Sequence[Tensor],
        ) -> tuple[Tensor, Any]:
            angles = self._angles(ctx, table)
            norm = None if norm_input is None else self._head_norm(gains, norm_input, squares, dots)
            values = self._value_step(rstd, None if packed is None else packed[ctx.rows])
            heads = self.split.heads
            sums = ctx.setup.kernels.apply_rotary(d_packed, angles, heads, norm, True, values)
            return d_packed, sums

        if self._does_nothing:
            return []
        op = ctx.op(
            "rotary gradient",
            transform,
            d_packed=ctx.d_packed,
            norm_input=ctx.norm_input if self.norm else None,
            squares=ctx.squares if self.sums_over_heads else None,
            dots=ctx.dots if self.sums_over_heads else None,
            packed=ctx.packed if self._norms_values else None,
            rstd=ctx.value_rstd if self._norms_values else None,
            **self._constants(ctx),
            writes=[ctx.d_packed, ctx.gain_sums],
            after=[ctx.packed_ready] if self._norms_values else [],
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
    def _norms_values(self) -> bool:
        return self.value_eps is not None

    @property
    def _does_nothing(self) -> bool:
        return self.norm is None and self.rope is None and self._value_step(None) is None

    def _value_step(self, rstd: Tensor | None, packed: Tensor | None = None) -> ValueStep | None:
        if not self.k_eq_v and not self._norms_values:
            return None
        return ValueStep(self.k_eq_v, self.value_eps, rstd, packed)

    @property
    def _table(self) -> str:
        """The source with the `Angles`."""
        return f"cos and sin of {self.rope}"

    def _constants(self, ctx: AttentionContext) -> dict[str, Any]:
        """Returns the reads that all its ops have: the `table`, and the norms' weights."""
        weights = [self.norm.query_weight, self.norm.key_weight] if self.norm else []
        return {
            "table": self._table if self.rope else None,
            "gains": [ctx.setup.stored(weight) for weight in weights],
        }

    def _angles(self, ctx: AttentionContext, table: Angles | None) -> CosSin | None:
        if table is None or self.rope is None:
            return None
        if isinstance(table, Positions):
            own = self.rope.table(table.position[ctx.chunk.rows], table.frequencies)
        else:
            own = table[ctx.chunk.rows]
        return CosSin(own, self.interleaved)

    def _forward_norm(
        self,
        ctx: AttentionContext,
        gains: Sequence[Tensor],
        squares: Tensor | None = None,
    ) -> HeadNorm | None:
        """Returns any norm, with a new `norm_input` for the kernel to fill."""
        if self.norm is None:
            return None
        heads = self.split.heads
        norm_input = ctx.empty((heads.queries + heads.kv_count) * heads.size)
        return self._head_norm(gains, norm_input, squares)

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
        def positions_of(inputs: Inputs) -> tuple[Tensor]:
            return (pad_rows(inputs.rows.position, setup.rows),)

        def make_scales(position: Tensor) -> Tensor:
            return 1 + self.beta * (position // self.length).float().log1p()

        return {self._scales: DerivedSource(positions_of, make_scales)}

    def forward_ops(self, ctx: AttentionContext) -> list[Op]:
        def scale(packed: Tensor, scales: Tensor) -> None:
            packed[ctx.rows, : self.split.query_width].mul_(scales[ctx.chunk.rows, None])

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
