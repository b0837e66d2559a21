"""The buffers between attention's parts, and the parts at its two ends.

Each part lists its forward ops and its backward ops, and knows no other part. Those in the middle
are in attention_transforms.py and attention_core.py.

    part                 forward                        backward
    QKVProjection        normed -> packed               d_packed -> d_normed
    RotaryQKVProjection  the same, and QKTransform's    d_packed -> d_normed
    GatedQKVProjection   normed -> packed, gate         d_packed -> d_projected -> d_normed
    QKTransform          packed, in place               d_packed, in place
    QueryScale           packed, in place               d_packed, in place
    AttentionCore        packed -> attended             d_attended -> d_packed
    OutputGate           attended, gate -> gated        d_attended, in place; gates of d_projected
    OutputProjection     attended or gated -> partial   d_partial -> d_attended

A sublayer makes them from its present settings whenever it lists its ops, so they hold no state.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from ..kernels.epilogues import Rotate
from ..planning.op_context import (
    BoundFunction,
    Buffer,
    OpContext,
    PartialGradient,
    SharedBuffer,
)
from ..scheduler.plan import Op
from .head_split import HeadSplit, QKVSplit
from .projection import Multiply, Projection, ops_by_columns


class _BatchBuffer(Buffer):
    """Declares one buffer for the chunks that sequences link, or in a bounded plan one for each."""

    def __get__(self, ctx: OpContext, owner: type) -> str:
        first = ctx.chunk if ctx.setup.bounded else ctx.setup.linked(ctx.chunk)[0]
        return f"{ctx.name} {self.what} [{first.number}]"


class AttentionContext(OpContext):
    """The buffers between attention's parts. The widths are those of the `HeadSplit`.

    A chunk sees the keys of the chunks before it, as far as sequences link them. So some buffers
    hold `all rows` of those. Each has a marker, with no value, which says that one chunk's rows of
    it are filled. In a bounded plan only `kv` and `kv_sums` do, and `packed` and `d_attended` have
    the chunk's rows.
    """

    packed = _BatchBuffer()  # [all rows, packed width]: Q, K and V
    packed_ready = Buffer()
    d_packed = Buffer()  # [rows, packed width]

    kv = SharedBuffer()  # [all rows, K's and V's width]: only in a bounded plan
    kv_ready = Buffer()  # up to and with this chunk's rows
    kv_sums = SharedBuffer()  # their gradient so far, in fp32

    value_rstd = Buffer()  # fp32 [rows, KV heads]: of the values' norm
    norm_input = Buffer()  # [rows, Q's and K's width]: before their norm
    squares = Buffer()  # fp32 [2, rows]: a norm over all heads sums these forward,
    dots = Buffer()  # and these backward
    gain_sums = Buffer()  # two fp32 matrices, whose rows sum to the norms' gradients

    attended = Buffer()  # [rows, output width]
    kernel_state = Buffer()  # whatever else the attention kernel hands to its backward pass
    lse = _BatchBuffer()  # fp32 [query heads, all rows]: the log-sum-exp of the scores
    d_attended = _BatchBuffer()  # [all rows, output width]
    d_attended_ready = Buffer()
    delta = _BatchBuffer()  # fp32 [query heads, all rows]: attended . d_attended
    delta_ready = Buffer()
    sink_terms = Buffer()  # fp32 [rows, query heads], whose rows sum to the sinks' gradient

    gate = Buffer()  # [rows, output width], after its sigmoid
    gated = Buffer()  # [rows, output width]
    d_projected = Buffer()  # [rows, projected width], if that is not the packed width

    @property
    def all_rows(self) -> slice:
        """The batch's rows that are in `packed` and `d_attended`."""
        chunks = [self.chunk] if self.setup.bounded else self.setup.linked(self.chunk)
        return slice(chunks[0].begin, chunks[-1].end)

    @cached_property
    def rows(self) -> slice:
        """Where the chunk's rows lie in those two."""
        first = self.all_rows.start
        return slice(self.chunk.begin - first, self.chunk.end - first)

    def packed_ops(self, split: HeadSplit) -> list[Op]:
        """Returns any op that allocates `packed`."""
        return self.allocate_ops(self.packed, split.packed_width, self.earlier is None)

    def allocate_ops(self, buffer: str, width: int, comes_first: bool) -> list[Op]:
        """Returns any op that allocates `packed` or `d_attended`."""
        setup = self.setup
        rows = self.all_rows.stop - self.all_rows.start

        def allocate() -> Tensor:
            return torch.empty(rows, width, dtype=setup.dtype, device=setup.ranks.device)

        if not (comes_first or setup.bounded):
            return []
        return [self.op("buffer", allocate, writes=[buffer])]


@dataclass(frozen=True)
class QKVProjection:
    """The column-parallel projection to the chunk's rows of `packed`.

    If it has no values, it leaves their columns for `QKTransform` to fill.
    """

    projection: Projection
    split: QKVSplit

    def forward_ops(self, ctx: AttentionContext) -> list[Op]:
        def project(multiply: Multiply, packed: Tensor) -> None:
            multiply(packed[ctx.rows, : self.split.projected_width])

        product = self.projection.forward(ctx, ctx.normed)
        qkv = ctx.op("qkv", project, multiply=product, packed=ctx.packed, writes=[ctx.packed_ready])
        return [*ctx.packed_ops(self.split), *product.prerequisites, qkv]

    def backward_ops(self, ctx: AttentionContext) -> list[Op]:
        product = self.projection.input_gradient(ctx, self._dy(ctx))
        ops = ops_by_columns(ctx, "input gradient", product, ctx.d_normed)
        return ops if self._dy(ctx) == ctx.d_packed else [self._unpack_op(ctx), *ops]

    def weight_gradients(self, ctx: AttentionContext) -> list[PartialGradient]:
        return self.projection.weight_gradients(ctx, dy=self._dy(ctx), x=ctx.normed)

    def _dy(self, ctx: AttentionContext) -> str:
        whole = self.split.projected_width == self.split.packed_width
        return ctx.d_packed if whole else ctx.d_projected

    def _unpack_op(self, ctx: AttentionContext) -> Op:
        """Returns the op that gives `d_projected`, and is the last to name `d_packed`."""

        def view(d_packed: Tensor) -> Tensor:
            return d_packed[:, : self.split.projected_width]

        return ctx.op("qkv gradient", view, d_packed=ctx.d_packed, writes=[ctx.d_projected])


@dataclass(frozen=True)
class RotaryQKVProjection(QKVProjection):
    """The projection with the forward pass of a `QKTransform` as its epilogue."""

    epilogue: Callable[[AttentionContext], BoundFunction]

    def forward_ops(self, ctx: AttentionContext) -> list[Op]:
        def project(
            multiply: Multiply,
            make_epilogue: Callable[[], Rotate],
            packed: Tensor,
        ) -> tuple[None, Tensor | None]:
            epilogue = make_epilogue()
            multiply(packed[ctx.rows], epilogue)
            return None, None if epilogue.norm is None else epilogue.norm.raw

        product = self.projection.forward(ctx, ctx.normed)
        qkv = ctx.op(
            "qkv and rotary",
            project,
            multiply=product,
            make_epilogue=self.epilogue(ctx),
            packed=ctx.packed,
            writes=[ctx.packed_ready, ctx.norm_input],
        )
        return [*ctx.packed_ops(self.split), *product.prerequisites, qkv]


@dataclass(frozen=True)
class GatedQKVProjection(QKVProjection):
    """The projection of a weight that also has the gates' rows. Its product is unpacked."""

    def forward_ops(self, ctx: AttentionContext) -> list[Op]:
        split = self.split

        def project(multiply: Multiply, packed: Tensor) -> tuple[None, Tensor]:
            queries, gates, rest = split.gated_parts(multiply(ctx.empty(split.projected_width)))
            packed_queries, packed_rest = split.packed_parts(packed[ctx.rows])
            packed_queries.copy_(queries)
            packed_rest.copy_(rest)
            gate = ctx.empty(split.output_width)
            torch.sigmoid(gates, out=split.by_head(gate))
            return None, gate

        product = self.projection.forward(ctx, ctx.normed)
        writes = [ctx.packed_ready, ctx.gate]
        qkv = ctx.op("qkv", project, multiply=product, packed=ctx.packed, writes=writes)
        return [*ctx.packed_ops(self.split), *product.prerequisites, qkv]

    def _dy(self, ctx: AttentionContext) -> str:
        return ctx.d_projected

    def _unpack_op(self, ctx: AttentionContext) -> Op:
        def complete(d_projected: Tensor, d_packed: Tensor) -> Tensor:
            queries, _, rest = self.split.gated_parts(d_projected)
            packed_queries, packed_rest = self.split.packed_parts(d_packed)
            queries.copy_(packed_queries)
            rest.copy_(packed_rest)
            return d_projected

        return ctx.op(
            "qkv gradient",
            complete,
            d_projected=ctx.d_projected,
            d_packed=ctx.d_packed,
            writes=[ctx.d_projected],
        )


@dataclass(frozen=True)
class OutputGate:
    """gated = attended * gate."""

    split: QKVSplit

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
            d_own = d_attended[ctx.rows].mul_(gate)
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
            multiply(d_attended[ctx.rows])

        product = self.projection.input_gradient(ctx, ctx.d_partial)
        gradient = ctx.op(
            "output gradient",
            project,
            multiply=product,
            d_attended=ctx.d_attended,
            writes=[ctx.d_attended_ready],
        )
        ops = ctx.allocate_ops(ctx.d_attended, self.split.output_width, ctx.later is None)
        return [*ops, *product.prerequisites, gradient]

    def weight_gradients(self, ctx: AttentionContext) -> list[PartialGradient]:
        return self.projection.weight_gradients(ctx, dy=ctx.d_partial, x=self._input(ctx))

    def _input(self, ctx: AttentionContext) -> str:
        return ctx.gated if self.behind_gate else ctx.attended
