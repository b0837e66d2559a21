"""The objective of an ordinary call with labels: their log-probabilities, and the loss of those.

The plan makes the loss itself. That saves a dozen launches, and shows the backward pass when
nothing but the loss has a gradient.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..planning.batch import NO_LABEL
from ..planning.call import Inputs
from ..planning.op_context import BoundFunction
from ..planning.setup import Setup
from ..planning.sublayer import Sources
from ..scheduler.plan import Op
from .objective import TARGETS, HeadContext, LogProbability

LOSS_TERMS = "label count and error"
Terms = tuple[Tensor | None, Tensor | None]


@dataclass(frozen=True, kw_only=True)
class MeanLoss(LogProbability):
    """Its first output is the loss, and only the last chunk's counts. It is NaN after an error.

    summed: leaves the division by the count of labels to the caller.
    ahead:  says that no other output is expected to get a gradient; see gradients_ahead.py.
    """

    summed: bool = False
    ahead: bool = False

    def sources(self, setup: Setup) -> Sources:
        def terms(inputs: Inputs) -> Terms:
            return None if self.summed else inputs.label_count, inputs.error

        return {**super().sources(setup), LOSS_TERMS: terms}

    def outputs(self, ctx: HeadContext) -> list[tuple[str, str]]:
        return [(_last(ctx).loss, ctx.d_loss), *super().outputs(ctx)]

    def closing_ops(self, ctx: HeadContext) -> list[Op]:
        def loss(results: tuple[Tensor, ...], targets: Tensor, terms: Terms) -> Tensor:
            count, error = terms
            total = -torch.cat(results).where(targets != NO_LABEL, 0).sum()
            if count is not None:
                total /= count.clamp(min=1)
            return total if error is None else total.masked_fill_(error != 0, torch.nan)

        if ctx.chunk != ctx.setup.chunks[-1]:
            return []
        op = ctx.op(
            "loss",
            loss,
            results=[ctx.at(chunk).result for chunk in ctx.setup.chunks],
            targets=TARGETS,
            terms=LOSS_TERMS,
            writes=[ctx.loss],
        )
        return [op]

    def label_weight(self, ctx: HeadContext) -> BoundFunction:
        def weight(d_loss: Tensor | None, terms: Terms) -> Tensor | None:
            count, error = terms
            if d_loss is not None and count is not None:
                d_loss = d_loss / count.clamp(min=1)
            return d_loss if d_loss is None or error is None else d_loss.where(error == 0, 0)

        return BoundFunction(weight, {"d_loss": _last(ctx).d_loss, "terms": LOSS_TERMS})


def _last(ctx: HeadContext) -> HeadContext:
    return ctx.at(ctx.setup.chunks[-1])
