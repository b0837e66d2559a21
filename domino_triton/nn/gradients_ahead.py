"""The head's gradients of the mean loss, made in the forward pass while the logits exist.

A block of rows has its logits for the whole vocabulary, so their softmax is known at once. Both
backward products follow, for a loss whose gradient is 1, and the block is dropped. The backward
pass only scales them. If another output turns out to have a gradient, it starts afresh.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..kernels import cards
from ..kernels.limits import ROW_STEP
from ..planning.batch import NO_LABEL
from ..planning.op_context import GradientSum
from ..scheduler.plan import COMM, Op
from ..sharding.sharded_tensor import local_shape
from .blockwise import BlockwiseProjection, MultiplyBlocks
from .labelled_rows import LabelledRows
from .objective import HeadContext, LogProbability, OnLogits, TokenWeights

# Each block adds to the weight's whole gradient. With fewer rows, that would outlast its matmul.
MOST_ROWS = 4096
Parts = tuple[tuple[Tensor, Tensor], ...]  # each block's softmax statistics, and its rows of dx


def most_rows(hidden: int) -> int:
    """The rows of a block, whose 16-bit logits are then no larger than the weight's gradient."""
    return min(cards.ceil_div(2 * hidden, ROW_STEP) * ROW_STEP, MOST_ROWS)


def row_blocks(rows: int, hidden: int) -> list[slice]:
    """Cuts a chunk's rows into blocks of about equal size."""
    count = cards.ceil_div(rows, most_rows(hidden))
    size = cards.ceil_div(rows, count * ROW_STEP) * ROW_STEP
    return [slice(start, min(start + size, rows)) for start in range(0, rows, size)]


def block_context(ctx: HeadContext, rows: slice) -> HeadContext:
    """Returns the context of a block. All of a chunk's blocks have the same buffers in turn."""
    return ctx.part("block").at(ctx.chunk._replace(begin=0, end=rows.stop - rows.start))


def take_op(ctx: HeadContext, rows: slice) -> Op:
    """Returns the op that gives a block its `picked` rows and their labels."""

    def take(picked: Tensor, labelled: LabelledRows) -> tuple[Tensor, LabelledRows]:
        return picked[rows], labelled.block(rows)

    block = block_context(ctx, rows)
    writes = [block.picked, block.labelled]
    return ctx.op("rows", take, picked=ctx.picked, labelled=ctx.labelled, writes=writes)


def gradient_ops(
    ctx: HeadContext,
    rows: slice,
    projection: BlockwiseProjection,
    objective: LogProbability,
    own: range,
) -> list[Op]:
    """Returns the ops from a block's `softmax_stats` and `logits` to its gradients.

    `own` is this rank's part of the vocabulary.
    """
    setup = ctx.setup
    block = block_context(ctx, rows)
    gradients = projection.block_gradients(block, block.picked)
    trainable = [each if each in setup.trainable else None for each in gradients.parameters]

    def combine(stats: Tensor, labelled: LabelledRows) -> tuple[Tensor, Tensor, TokenWeights]:
        merged = objective.merged(setup.tp.stack(stats))
        return merged, merged[0], TokenWeights((labelled.targets != NO_LABEL).float())

    def differentiate(
        logits: Tensor,
        merged: Tensor,
        labelled: LabelledRows,
        gradient_of: OnLogits,
        multiply_blocks: MultiplyBlocks,
        totals: Sequence[Tensor | None] | None,
        parts: Parts | None,
    ) -> tuple[None, Sequence[Tensor | None], Parts]:
        outs = totals or [None if each is None else _fp32_like(each) for each in trainable]
        sums = [None if out is None else GradientSum(out if totals else None, out) for out in outs]
        blocks = [(slice(0, len(own)), gradient_of(logits, own.start))]
        (dx,) = multiply_blocks(blocks, sums, labelled.limit)
        # The statistics lie in the comm lane's memory, which the next block takes back.
        return None, outs, (*(parts or ()), (merged.clone(), dx))

    gather = block.op(
        "all_gather" if setup.tp.size > 1 else "combine",
        combine,
        stats=block.softmax_stats,
        labelled=block.labelled,
        writes=[block.merged_stats, block.lse, block.token_weights],
        lane=COMM if setup.tp.size > 1 else None,
    )
    multiply = block.op(
        "gradients",
        differentiate,
        logits=block.logits,
        merged=block.merged_stats,
        labelled=block.labelled,
        gradient_of=objective.block_gradient(block),
        multiply_blocks=gradients.product,
        totals=ctx.sums_ahead if ctx.chunk.number or rows.start else None,
        parts=ctx.parts_ahead if rows.start else None,
        writes=[block.logits, ctx.sums_ahead, ctx.parts_ahead],
        after=[ctx.picked, ctx.labelled],
    )
    return [gather, multiply]


def join_op(ctx: HeadContext, objective: LogProbability, vocabulary: int) -> Op:
    """Returns the op from the chunk's blocks to its outputs and `d_picked`."""

    def join(parts: Parts, labelled: LabelledRows) -> Sequence[Tensor | None]:
        stats, dx = zip(*parts, strict=True)
        return torch.cat(dx), *objective.results(torch.cat(stats, 1), labelled, vocabulary)

    writes = [ctx.d_picked, *objective.result_buffers(ctx)]
    return ctx.op("results", join, parts=ctx.parts_ahead, labelled=ctx.labelled, writes=writes)


def add_scaled(gradient: GradientSum, ahead: Tensor | None, weight: Tensor) -> None:
    """Adds a chunk's term: the sum over all chunks times `weight`, or with None, nothing."""
    total, out = gradient
    if ahead is None:
        if total is not None and total is not out:
            out.copy_(total)
    elif total is None:
        torch.mul(ahead, weight, out=out)
    else:
        torch.addcmul(total, ahead, weight, out=out)


def _fp32_like(parameter: Tensor) -> Tensor:
    return torch.empty(local_shape(parameter), dtype=torch.float32, device=parameter.device)
