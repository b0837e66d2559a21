"""The part of attention that runs its kernels, in either kind of plan, and the mask they take."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..kernels.heads import PromptRanges, Span, kv_gradient_sums, row_statistics, stops
from ..planning.call import Inputs
from ..planning.op_context import DROPOUT_KEY, OpContext, PartialGradient
from ..planning.rows import first_seen, pad_rows
from ..planning.setup import Setup
from ..planning.shared_rows import SharedRows
from ..planning.sublayer import DerivedSource, Sources
from ..scheduler.plan import Op
from .attention_parts import AttentionContext
from .head_split import HeadSplit


class AttentionMask(NamedTuple):
    """Row i sees rows start[i]..i, and is seen by rows i..stop[i] - 1. `prompts` extends that.

    Rows count from the first of the chunks that sequences link.
    """

    start: Tensor  # int32 [all rows]
    stop: Tensor  # int32 [all rows]
    sequence: int | None  # None unless the rows are whole sequences of that length
    plain: bool  # whether the host knows that there is no padding, packing or window
    prompts: PromptRanges | None = None


@dataclass(frozen=True, kw_only=True, eq=False)
class AttentionCore:
    """softmax(Q K') V under the causal mask. `dropout` is 0 outside training."""

    split: HeadSplit
    window: int | None
    dropout: float
    sinks: Tensor | None = None  # [query heads]: one more score in each row, with no value

    def sources(self, setup: Setup) -> Sources:
        window = self.window

        def is_windowed(inputs: Inputs) -> bool:
            return window is not None and window < inputs.rows.batch.shape[1]

        def shared_mask(inputs: Inputs) -> AttentionMask:
            rows = inputs.rows
            assert isinstance(rows, SharedRows)
            reach = window if is_windowed(inputs) else None
            start, stop, prompts = rows.attention_ranges(setup.rows, reach)
            return AttentionMask(start, stop, None, False, prompts)

        def layout(inputs: Inputs) -> tuple[Tensor, int | None, bool]:
            rows = inputs.rows
            plain = rows.plain and not is_windowed(inputs)
            return pad_rows(rows.earlier, setup.rows), rows.sequence, plain

        def mask(earlier: Tensor, sequence: int | None, plain: bool) -> AttentionMask:
            start = first_seen(earlier, window)
            stop = stops(start)
            linked_rows = setup.linked(setup.chunks[0])[-1].end
            if linked_rows < setup.rows:
                start %= linked_rows
                stop = (stop - 1) % linked_rows + 1
            return AttentionMask(start, stop, sequence, plain)

        return {self._mask: shared_mask if setup.call.shared else DerivedSource(layout, mask)}

    def forward_ops(self, ctx: AttentionContext) -> list[Op]:
        if ctx.setup.bounded:
            return self._bounded_forward_ops(ctx)

        def attend(
            packed: Tensor,
            lse: Tensor,
            mask: AttentionMask,
            key: Tensor | None,
            sinks: Tensor | None,
        ) -> tuple[Tensor, Any]:
            dropout = ctx.dropout(self.dropout, key, 1, ctx.all_rows.start)
            kernel = ctx.setup.kernels.attention_fwd
            return kernel(packed, lse, self.split.heads, _span(ctx, mask), dropout, sinks)

        op = ctx.op(
            "attention",
            attend,
            packed=ctx.packed,
            lse=ctx.lse,
            mask=self._mask,
            key=DROPOUT_KEY if self.dropout else None,
            sinks=ctx.setup.stored(self.sinks),
            writes=[ctx.attended, ctx.kernel_state],
            after=self._keys_ready(ctx),
        )
        if ctx.earlier is None:
            return [self._statistics_op(ctx, ctx.lse, like=ctx.packed), op]
        return [op]

    def backward_ops(self, ctx: AttentionContext) -> list[Op]:
        if ctx.setup.bounded:
            return self._bounded_backward_ops(ctx)

        def differentiate(
            packed: Tensor,
            lse: Tensor,
            forward: tuple[Tensor, Any],
            d_attended: Tensor,
            delta: Tensor,
            mask: AttentionMask,
            key: Tensor | None,
            sinks: Tensor | None,
        ) -> tuple[Tensor, None, Tensor | None]:
            terms = None if sinks is None else ctx.empty(self.split.heads.queries, torch.float32)
            d_packed = ctx.setup.kernels.attention_bwd(
                packed,
                lse,
                forward,
                d_attended,
                delta,
                self.split.heads,
                _span(ctx, mask),
                ctx.dropout(self.dropout, key, 1, ctx.all_rows.start),
                sinks,
                terms,
            )
            return d_packed, None, terms

        # The chunk's keys collect their gradient from the queries of all later chunks. Each of
        # those has come before this one, or before the next, on its lane.
        queries_ready = [] if ctx.later is None else [ctx.later.delta_ready]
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
            sinks=ctx.setup.stored(self.sinks),
            writes=[ctx.d_packed, ctx.delta_ready, ctx.sink_terms],
            after=[ctx.d_attended_ready, *self._keys_ready(ctx), *queries_ready],
        )
        if ctx.later is None:
            return [self._statistics_op(ctx, ctx.delta, like=ctx.d_attended), op]
        return [op]

    def weight_gradients(self, ctx: AttentionContext) -> list[PartialGradient]:
        return [ctx.row_sum(self.sinks, ctx.sink_terms)]

    @property
    def _mask(self) -> str:
        return f"attention mask, window {self.window}"

    def _keys_ready(self, ctx: AttentionContext) -> list[str]:
        """Returns the markers of this chunk's keys and the previous one's.

        All earlier keys were made before one of those, on its lane.
        """
        return [each.packed_ready for each in (ctx.earlier, ctx) if each is not None]

    def _statistics_op(self, ctx: AttentionContext, buffer: str, like: str) -> Op:
        """Returns the op that allocates a number for each query head and each row of `like`."""

        def allocate(like: Tensor) -> Tensor:
            return row_statistics(like, self.split.heads)

        return ctx.op("statistics buffer", allocate, like=like, writes=[buffer])

    # In a bounded plan only the keys and values exist for all rows.

    def store_op(self, ctx: AttentionContext) -> Op:
        """Returns the op that copies the chunk's keys and values to `kv`. The first allocates."""
        width = self.split.heads.kv_width

        def store(packed: Tensor, kv: Tensor) -> None:
            kv[ctx.chunk.rows].copy_(packed[:, -width:])

        def begin(packed: Tensor) -> tuple[None, Tensor]:
            kv = packed.new_empty(ctx.setup.rows, width)
            store(packed, kv)
            return None, kv

        after = [ctx.packed_ready]
        if ctx.earlier is None:
            writes = [ctx.kv_ready, ctx.kv]
            return ctx.op("keys", begin, packed=ctx.packed, writes=writes, after=after)
        after.append(ctx.earlier.kv_ready)
        writes = [ctx.kv_ready]
        return ctx.op("keys", store, packed=ctx.packed, kv=ctx.kv, writes=writes, after=after)

    def _bounded_forward_ops(self, ctx: AttentionContext) -> list[Op]:
        def attend(
            packed: Tensor,
            kv: Tensor,
            mask: AttentionMask,
            key: Tensor | None,
            sinks: Tensor | None,
        ) -> tuple[Tensor, Any]:
            dropout = ctx.dropout(self.dropout, key, 1)
            kernel = ctx.setup.kernels.chunk_attention_fwd
            return kernel(packed, kv, self.split.heads, _span(ctx, mask), dropout, sinks)

        op = ctx.op(
            "attention",
            attend,
            **self._kernel_inputs(ctx),
            writes=[ctx.attended, ctx.kernel_state],
            after=[ctx.packed_ready, ctx.kv_ready],
        )
        return [op]

    def _bounded_backward_ops(self, ctx: AttentionContext) -> list[Op]:
        heads = self.split.heads

        def differentiate(
            packed: Tensor,
            kv: Tensor,
            mask: AttentionMask,
            key: Tensor | None,
            sinks: Tensor | None,
            forward: tuple[Tensor, Any],
            d_attended: Tensor,
            kv_sums: Tensor | None,
        ) -> tuple[Tensor, Tensor, Tensor | None]:
            if kv_sums is None:
                kv_sums = kv_gradient_sums(kv, heads)
            terms = None if sinks is None else ctx.empty(heads.queries, torch.float32)
            d_packed = ctx.setup.kernels.chunk_attention_bwd(
                packed,
                kv,
                forward,
                d_attended,
                kv_sums,
                heads,
                _span(ctx, mask),
                ctx.dropout(self.dropout, key, 1),
                sinks,
                terms,
            )
            return d_packed, kv_sums, terms

        op = ctx.op(
            "attention gradient",
            differentiate,
            **self._kernel_inputs(ctx),
            forward=(ctx.attended, ctx.kernel_state),
            d_attended=ctx.d_attended,
            kv_sums=None if ctx.later is None else ctx.kv_sums,
            writes=[ctx.d_packed, ctx.kv_sums, ctx.sink_terms],
            after=[ctx.d_attended_ready],
        )
        return [op]

    def _kernel_inputs(self, ctx: AttentionContext) -> dict[str, Any]:
        """Returns the reads that the kernels of both passes have."""
        return {
            "packed": ctx.packed,
            "kv": ctx.kv,
            "mask": self._mask,
            "key": DROPOUT_KEY if self.dropout else None,
            "sinks": ctx.setup.stored(self.sinks),
        }


def _span(ctx: OpContext, mask: AttentionMask) -> Span:
    """Returns the chunk's span, in a batch of the chunks that sequences link with it."""
    linked = ctx.setup.linked(ctx.chunk)
    first = linked[0].begin
    total = linked[-1].end - first
    return Span(
        begin=ctx.chunk.begin - first,
        end=ctx.chunk.end - first,
        reach=total,
        sequence=mask.sequence or total,
        start=mask.start[first : first + total],
        stop=mask.stop[first : first + total],
        plain=mask.plain,
        prompts=mask.prompts,
    )
