"""The head's two passes in a call with labels, whose logits need never exist whole.

The labelled rows come first, and the kernels skip the others. The logits then go one of three ways:

    kept    They are made once, and kept for the backward pass: if that was asked for, or if they
            take no more memory than the next way would.
    ahead   They are made once, a block of rows at a time; see gradients_ahead.py.
    twice   Both passes make them, a block of columns at a time. That takes the least memory, so it
            serves under recomputation. It also serves any loss but the mean.

The softmax is taken by the same blocks of columns in all three, so they round it alike.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from ..kernels.epilogues import Bias
from ..kernels.operands import aligned_rows
from ..planning.op_context import BackwardOp, GradientSum, OpWithGradients, PartialGradient
from ..scheduler.plan import Op
from . import gradients_ahead
from .blockwise import BlockwiseProjection, MultiplyBlocks
from .hidden_states import plus_hidden_gradient
from .labelled_rows import LabelledRows
from .mean_loss import MeanLoss
from .nf4 import Nf4Head
from .objective import HeadContext, LogProbability, OnLogits, TokenWeights
from .projection import Multiply, Projection
from .token_rows import TokenRowsProjection

# The kinds whose products keep to a limit. One that is built on them may read all the rows.
SKIPS_ROWS = (BlockwiseProjection, Nf4Head, TokenRowsProjection)


@dataclass(frozen=True, kw_only=True)
class LabelPasses:
    """Lists one chunk's ops."""

    ctx: HeadContext
    objective: LogProbability
    projection: Projection
    runs: Sequence[range]  # the tp ranks' parts of the vocabulary
    block: int  # the columns in a block

    @property
    def own(self) -> range:
        return self.runs[self.ctx.setup.tp.rank]

    @property
    def hidden(self) -> int:
        return self.projection.shape[1]

    @cached_property
    def picks(self) -> bool:
        """Whether it skips the rows without a label. cuBLAS cannot."""
        return type(self.projection) in SKIPS_ROWS and self.ctx.setup.overlap.kernels != "vendor"

    @cached_property
    def strategy(self) -> str:
        setup = self.ctx.setup
        call = setup.call
        if self.objective.kept:
            return "kept"
        may_take_memory = call.differentiable and call.recompute is None
        if not (may_take_memory and self.picks and self.objective.needs_only_logits):
            return "twice"
        as_rows = 2 * self.hidden if self.projection.weight in setup.trainable else 0
        if setup.rows <= gradients_ahead.most_rows(self.hidden) + as_rows:
            return "kept"
        return "ahead" if isinstance(self.objective, MeanLoss) and self.objective.ahead else "twice"

    @property
    def _input(self) -> str:
        return self.ctx.picked if self.picks else self.ctx.normed

    def forward_ops(self) -> list[Op]:
        ctx = self.ctx
        objective = self.objective
        ops = [objective.label_op(ctx, self.picks), *self._pick_ops()]
        if self.strategy == "ahead":
            assert isinstance(self.projection, BlockwiseProjection)
            for rows in gradients_ahead.row_blocks(ctx.chunk.size, self.hidden):
                block = gradients_ahead.block_context(ctx, rows)
                ops.append(gradients_ahead.take_op(ctx, rows))
                ops += [self._logits_op(block, block.picked), self._softmax_op(block, whole=True)]
                ops += gradients_ahead.gradient_ops(ctx, rows, self.projection, objective, self.own)
            ops.append(gradients_ahead.join_op(ctx, objective, self.runs[-1].stop))
        else:
            ops += self.projection.forward(ctx, self._input).prerequisites
            if self.strategy == "kept":
                ops.append(self._logits_op(ctx, self._input))
            ops.append(self._softmax_op(ctx, whole=self.strategy == "kept"))
            ops.append(objective.combine_op(ctx, self.runs))
        return ops + objective.closing_ops(ctx)

    def backward_ops(self) -> list[BackwardOp]:
        ctx = self.ctx
        ops: list[BackwardOp] = [self.objective.weights_op(ctx)]
        if self.strategy == "twice":
            ops += self._pick_ops()
        if self._in_one_op:
            return [*ops, self._gradients_op()]

        def gradient(gradient_of: OnLogits, logits: Tensor) -> Tensor:
            return gradient_of(logits, self.own.start)

        def project(multiply: Multiply, d_hidden: Tensor | None) -> Tensor:
            return plus_hidden_gradient(ctx, multiply(ctx.empty(self.hidden)), d_hidden)

        if self.strategy == "twice":
            ops.append(self._logits_op(ctx, ctx.normed))
        product = self.projection.input_gradient(ctx, ctx.logits)
        d_logits = ctx.op(
            "logit gradient",
            gradient,
            gradient_of=self.objective.block_gradient(ctx),
            logits=ctx.logits,
            writes=[ctx.logits],
        )
        d_normed = ctx.op(
            "input gradient",
            project,
            multiply=product,
            d_hidden=ctx.d_hidden,
            writes=ctx.d_normed,
        )
        return [*ops, d_logits, *product.prerequisites, d_normed]

    def weight_gradients(self) -> list[PartialGradient]:
        ctx = self.ctx
        if not self._in_one_op:
            return self.projection.weight_gradients(ctx, dy=ctx.logits, x=ctx.normed)
        assert isinstance(self.projection, BlockwiseProjection)
        return list(self.projection.block_gradients(ctx, self._input).later)

    @property
    def _in_one_op(self) -> bool:
        """Whether the backward pass is the projection's `block_gradients`."""
        blockwise = isinstance(self.projection, BlockwiseProjection)
        return self.picks or (blockwise and self.strategy == "twice")

    def _pick_ops(self) -> list[Op]:
        ctx = self.ctx

        def pick(normed: Tensor, labelled: LabelledRows) -> Tensor:
            return labelled.picked(normed)

        op = ctx.op("pick", pick, normed=ctx.normed, labelled=ctx.labelled, writes=[ctx.picked])
        return [op, *self.objective.pick_ops(ctx)] if self.picks else self.objective.pick_ops(ctx)

    def _logits_op(self, ctx: HeadContext, x: str) -> Op:
        def project(multiply: Multiply, labelled: LabelledRows) -> Tensor:
            out = aligned_rows(ctx.empty(0), len(self.own))
            return multiply(out, Bias(limit=labelled.matmul_limit))

        product = self.projection.forward(ctx, x)
        return ctx.op(
            "logits", project, multiply=product, labelled=ctx.labelled, writes=[ctx.logits]
        )

    def _columns(self) -> list[slice]:
        width = len(self.own)
        return [
            slice(start, min(start + self.block, width)) for start in range(0, width, self.block)
        ]

    def _each_block(
        self,
        multiply: Multiply,
        labelled: LabelledRows,
        function: OnLogits,
    ) -> Iterator[tuple[slice, Tensor]]:
        """Yields each block's columns on this rank, and what `function` makes of its logits.

        A block's logits overwrite those of the one before.
        """
        memory = aligned_rows(self.ctx.empty(0), self.block)
        epilogue = Bias(limit=labelled.matmul_limit)
        for block in self._columns():
            logits = multiply(memory[:, : block.stop - block.start], epilogue, block)
            yield block, function(logits, self.own.start + block.start)

    def _softmax_op(self, ctx: HeadContext, whole: bool) -> Op:
        """Returns the op that writes `softmax_stats`. With `whole` it finds the logits made."""
        objective = self.objective

        def of_whole(stats_of: OnLogits, logits: Tensor) -> Tensor:
            first = self.own.start
            by_block = [stats_of(logits[:, each], first + each.start) for each in self._columns()]
            return objective.merged(torch.stack(by_block))

        def in_blocks(stats_of: OnLogits, multiply: Multiply, labelled: LabelledRows) -> Tensor:
            by_block = [stats for _, stats in self._each_block(multiply, labelled, stats_of)]
            return objective.merged(torch.stack(by_block))

        stats_of = objective.block_stats(ctx)
        writes = [ctx.softmax_stats]
        if whole:
            return ctx.op("softmax", of_whole, stats_of=stats_of, logits=ctx.logits, writes=writes)
        return ctx.op(
            "softmax",
            in_blocks,
            stats_of=stats_of,
            multiply=self.projection.forward(ctx, self._input),
            labelled=ctx.labelled,
            writes=writes,
        )

    def _gradients_op(self) -> OpWithGradients:
        """Returns the op that takes both backward products from each block while it lasts."""
        ctx = self.ctx
        assert isinstance(self.projection, BlockwiseProjection)

        def differentiate(
            sums: Sequence[GradientSum | None],
            multiply: Multiply,
            gradient_of: OnLogits,
            multiply_blocks: MultiplyBlocks,
            labelled: LabelledRows,
            weights: TokenWeights,
            logits: Tensor | None,
            d_picked: Tensor | None,
            sums_ahead: Sequence[Tensor | None] | None,
            d_hidden: Tensor | None,
        ) -> Tensor | tuple[Tensor, ...]:
            collected: list[Tensor] = []
            if d_picked is not None and weights.of_every_label is not None:
                # With no dimension, a GPU would first round the weight to 16 bits.
                d_picked.mul_(weights.of_every_label.reshape(1))
                for number, gradient in enumerate(sums):
                    ahead = None if sums_ahead is None else sums_ahead[number]
                    if gradient is not None:
                        gradients_ahead.add_scaled(gradient, ahead, weights.of_every_label)
            elif logits is not None:
                whole = slice(0, len(self.own)), gradient_of(logits, self.own.start)
                d_picked, *collected = multiply_blocks([whole], sums, labelled.limit)
            else:
                blocks = self._each_block(multiply, labelled, gradient_of)
                d_picked, *collected = multiply_blocks(blocks, sums, labelled.limit)
            d_normed = plus_hidden_gradient(ctx, labelled.spread(d_picked), d_hidden)
            return (d_normed, *collected) if collected else d_normed

        gradients = self.projection.block_gradients(ctx, self._input)
        ahead = self.strategy == "ahead"
        comes_first = ctx.chunk == ctx.setup.chunks[-1]
        return ctx.op_with_gradients(
            "gradients",
            differentiate,
            multiply=self.projection.forward(ctx, self._input),
            gradient_of=self.objective.block_gradient(ctx),
            multiply_blocks=gradients.product,
            labelled=ctx.labelled,
            weights=ctx.token_weights,
            logits=ctx.logits if self.strategy == "kept" else None,
            d_picked=ctx.d_picked if ahead else None,
            sums_ahead=ctx.sums_ahead if ahead and comes_first else None,
            d_hidden=ctx.d_hidden,
            parameters=gradients.parameters,
            writes=[*ctx.d_normed, *gradients.writes],
        )
