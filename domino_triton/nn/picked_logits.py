"""The logits of some rows alone, which is transformers' `logits_to_keep`.

The head's matmuls then have only as many rows as were picked. Every chunk takes all the picks, with
zeros for those that lie in another, so the chunks' results add up to the logits.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..planning.rows import pad_rows
from ..planning.setup import Setup
from ..planning.sublayer import Sources
from ..scheduler.plan import Op
from .embedding import look_up
from .objective import HeadContext, Logits

PICKS = "picked rows"  # [count], with -1 for none


@dataclass(frozen=True)
class PickedLogits(Logits):
    """`Logits`, with `count` rows for each chunk. The inputs have the picks `for_objective`."""

    count: int

    def sources(self, setup: Setup) -> Sources:
        return {PICKS: lambda inputs: pad_rows(inputs.for_objective, self.count, -1)}

    def narrowed(self, ctx: HeadContext) -> HeadContext:
        """Returns the context in which the head projects the picked rows."""
        chunk = ctx.chunk._replace(begin=0, end=self.count)
        return ctx.part("picked").at(chunk)

    def pick_op(self, ctx: HeadContext) -> Op:
        def pick(normed: Tensor, picks: Tensor) -> Tensor:
            return look_up(normed, picks - ctx.chunk.begin)

        writes = [self.narrowed(ctx).normed]
        return ctx.op("pick", pick, normed=ctx.normed, picks=PICKS, writes=writes)

    @staticmethod
    def spread(ctx: HeadContext, d_picked: Tensor, picks: Tensor) -> Tensor:
        """Returns the gradient of the chunk's rows, from that of the picked ones."""
        total = ctx.empty(d_picked.shape[1], torch.float32).zero_()
        ctx.setup.kernels.scatter_rows(d_picked, picks - ctx.chunk.begin, total)
        return total.to(d_picked.dtype)
