"""A projection whose output's gradient never exists whole, but only a block of columns at a time.

The language model's head is one: its logits would be the largest buffer of a step.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..kernels.epilogues import Accumulate
from ..kernels.limits import MatmulLimit
from ..planning.op_context import BoundFunction, GradientSum, OpContext, PartialGradient
from .projection import Projection

# Each block's columns of y, in order, with its dy, [rows, columns]. The next block overwrites that.
Blocks = Iterable[tuple[slice, Tensor]]
# Takes the blocks, the parameters' sums and any limit on the rows, as in kernels/limits.py. It
# returns dx, and then a value for each of `writes`.
MultiplyBlocks = Callable[[Blocks, Sequence[GradientSum | None], Tensor | None], tuple[Tensor, ...]]


class BlockGradients(NamedTuple):
    """A projection's backward pass over blocks, which is one op."""

    product: BoundFunction  # gives a `MultiplyBlocks`
    parameters: Sequence[Tensor]  # those whose gradients it adds to, block by block
    writes: Sequence[str] = ()  # any buffers in which it collects something over the blocks
    later: Sequence[PartialGradient] = ()  # the other parameters' terms, which may read those


class BlockwiseProjection(Projection):
    """A dense projection without a bias, which also has a fourth product: `block_gradients`.

    A kind that overrides the other three must override this one to match. It is given no limit.
    """

    def block_gradients(self, ctx: OpContext, x: str) -> BlockGradients:
        """Returns both backward products in one, which takes each block of dy while it lasts."""

        def multiply(
            x: Tensor,
            weight: Tensor,
            blocks: Blocks,
            sums: Sequence[GradientSum | None],
            limit: Tensor | None,
        ) -> tuple[Tensor]:
            (d_weight,) = sums
            dx = InputGradientSum(self, ctx, limit)
            for block, dy in blocks:
                dx.add(block, dy, weight[block])
                if d_weight is not None:
                    self.add_block(ctx, d_weight, block, dy, x, limit)
            return (dx.out,)

        reads = {"x": x, "weight": self.operand(ctx.setup, self.weight)}
        return BlockGradients(BoundFunction(multiply, reads), [self.weight])

    def add_block(
        self,
        ctx: OpContext,
        gradient: GradientSum,
        block: slice,
        dy: Tensor,
        x: Tensor,
        limit: Tensor | None = None,
    ) -> None:
        """Adds dy' x to that block of rows of a parameter's gradient."""
        total, out = gradient
        rows = out[block]
        if total is not None:
            total = rows if total is out else total[block]
        summed = None if limit is None else MatmulLimit(limit, summed=True)
        self.matmul(ctx.setup)(dy.T, x, rows, Accumulate(total, summed))


class InputGradientSum:
    """Sums dx over the blocks in fp32. The last block's matmul leaves it in `out`, [rows, in]."""

    def __init__(self, projection: Projection, ctx: OpContext, limit: Tensor | None = None) -> None:
        self.matmul = projection.matmul(ctx.setup)
        self.height, width = projection.shape
        self.limit = None if limit is None else MatmulLimit(limit)
        self.out = ctx.empty(width)
        self.total: Tensor | None = None

    def add(self, block: slice, dy: Tensor, weight: Tensor) -> None:
        """Adds dy weight, where `weight` is the block's rows."""
        out = self.out if block.stop == self.height else self.total
        if out is None:
            out = torch.empty_like(self.out, dtype=torch.float32)
        self.total = self.matmul(dy, weight, out, Accumulate(self.total, self.limit))
