"""The language model's head, cut by vocabulary. It is a sublayer, so its collectives are hidden."""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from ..kernels import cards
from ..kernels.cross_entropy import LogitScale
from ..kernels.operands import aligned_rows
from ..planning.op_context import (
    BackwardOp,
    PartialGradient,
)
from ..planning.setup import Setup
from ..planning.sublayer import Sources, check_positive
from ..scheduler.plan import Op
from ..sharding.factory import ParameterFactory
from ..sharding.placement import split_evenly
from .blockwise import BlockwiseProjection
from .hidden_states import hidden_buffer, hidden_ops, plus_hidden_gradient
from .label_passes import LabelPasses
from .matrix_view import MatrixView
from .mean_loss import MeanLoss
from .objective import HeadContext, LogProbability, Objective, OfWholeLogits
from .picked_logits import PICKS, PickedLogits
from .projection import Multiply, Projecting, Projection
from .token_rows import ChosenTokens, TokenRowsProjection

BLOCK = 8192  # columns of logits at a time, or an eighth of a smaller vocabulary


class LMHead(Projecting[HeadContext]):
    """The last sublayer. Returns its normalised input, and what the objective makes of the logits.

    What it does with this rank's logits depends on the call's objective:

        None               It has no matmul.
        `LogProbability`   See label_passes.py.
        `PickedLogits`     It makes them whole, for the picked rows alone.
        any other          It makes them whole.

    State:
        runs, own            The tp ranks' parts of the vocabulary, and this rank's.
        block                The columns in a block.
        chosen, token_rows   An adapter's trainable tokens, or None.
        only_mean_loss       No token's own result has had a gradient so far.
    """

    context_type = HeadContext
    weight: Tensor  # [len(own), hidden]
    token_rows: Tensor | None  # [chosen tokens, hidden]

    def __init__(
        self,
        hidden: int,
        size: int,
        norm: str,
        eps: float,
        scale: float = 1.0,
        cap: float | None = None,
    ) -> None:
        super().__init__(hidden, norm=norm, eps=eps)
        check_positive(scale=scale, cap=cap)
        self.size = size
        self.scale = scale
        self.cap = cap
        self.chosen: ChosenTokens | None = None
        self.only_mean_loss = True
        self.register_parameter("token_rows", None)

    def bind(self, factory: ParameterFactory) -> None:
        super().bind(factory)
        self.make_weight(factory)
        self.projections = {"logits": BlockwiseProjection(self, "weight", budgeted=False)}

    def make_weight(self, factory: ParameterFactory) -> None:
        """Makes the matrix for the present `size`."""
        self.runs = split_evenly(self.size, factory.size, "vocabulary entries")
        self.own = self.runs[factory.rank]
        eighth = cards.ceil_div(self.size, 8 * 64) * 64
        self.block = min(BLOCK, eighth, len(self.own))
        rows = factory.cut("weight", self.size, "vocabulary entries")
        self.weight = factory.matrix([rows], self.hidden)

    @cached_property
    def vocabulary(self) -> MatrixView:
        return MatrixView(self)

    def mean_loss(self, kept: bool, details: bool = False, summed: bool = False) -> MeanLoss:
        """Returns that objective, with this head's scale and soft cap."""
        return MeanLoss(
            kept=kept,
            details=details,
            scale=self.scale,
            cap=self.cap,
            summed=summed,
            ahead=self.only_mean_loss and not kept and torch.is_grad_enabled(),
        )

    def note_token_gradient(self, _: Tensor) -> None:
        self.only_mean_loss = False

    def logit_scale(self, temperature: float) -> LogitScale:
        """Returns the scale and the soft cap as the kernels take them."""
        return LogitScale.of(self.scale, self.cap, temperature)

    def shaped(self, logits: Tensor) -> Tensor:
        """Applies the scale and the soft cap to gathered logits."""
        if self.cap:
            return (logits * (self.scale / self.cap)).tanh_() * self.cap
        return logits if self.scale == 1 else logits * self.scale

    def result_parameters(self) -> list[Tensor]:
        rows = [] if self.token_rows is None else [self.token_rows]
        return [*self.projections["logits"].parameters(), *rows]

    def sources(self, setup: Setup) -> Sources:
        objective = _objective(setup)
        return {} if objective is None else objective.sources(setup)

    def outputs(self, ctx: HeadContext) -> list[tuple[str, str]]:
        hidden = hidden_buffer(ctx) if _has_labels(ctx.setup) else ctx.normed
        pairs = [(hidden, ctx.d_hidden)]
        objective = _objective(ctx.setup)
        return pairs if objective is None else pairs + objective.outputs(_projected(ctx))

    def opening_ops(self, setup: Setup) -> list[Op]:
        return [] if _objective(setup) is None else super().opening_ops(setup)

    def outer_ops(self, ctx: HeadContext) -> list[Op]:
        def project(multiply: Multiply) -> Tensor:
            return multiply(aligned_rows(projected.empty(0), len(self.own)))

        objective = _objective(ctx.setup)
        if isinstance(objective, LogProbability):
            return self._with_labels(ctx, objective).forward_ops() + hidden_ops(ctx)
        if not isinstance(objective, OfWholeLogits):
            return []
        picking = [objective.pick_op(ctx)] if isinstance(objective, PickedLogits) else []
        projected = _projected(ctx)
        product = self._projection(ctx.setup).forward(projected, projected.normed)
        logits = projected.op("logits", project, multiply=product, writes=[projected.logits])
        results = objective.forward_ops(projected, self.runs)
        return [*picking, *product.prerequisites, logits, *results]

    def backward_ops(self, ctx: HeadContext) -> Sequence[BackwardOp]:
        def pass_on(d_hidden: Tensor) -> Tensor:
            return plus_hidden_gradient(ctx, ctx.empty(self.hidden).zero_(), d_hidden)

        def project(multiply: Multiply, d_hidden: Tensor | None, picks: Tensor | None) -> Tensor:
            d_normed = multiply(projected.empty(self.hidden))
            if picks is not None:
                d_normed = PickedLogits.spread(ctx, d_normed, picks)
            return plus_hidden_gradient(ctx, d_normed, d_hidden)

        objective = _objective(ctx.setup)
        if isinstance(objective, LogProbability):
            return self._with_labels(ctx, objective).backward_ops()
        if not isinstance(objective, OfWholeLogits):
            return [ctx.op("input gradient", pass_on, d_hidden=ctx.d_hidden, writes=ctx.d_normed)]

        projected = _projected(ctx)
        product = self._projection(ctx.setup).input_gradient(projected, projected.logits)
        gradient = ctx.op(
            "input gradient",
            project,
            multiply=product,
            d_hidden=ctx.d_hidden,
            picks=PICKS if isinstance(objective, PickedLogits) else None,
            writes=ctx.d_normed,
        )
        return [*objective.backward_ops(projected, self.runs), *product.prerequisites, gradient]

    def weight_gradients(self, ctx: HeadContext) -> list[PartialGradient]:
        projection = self._projection(ctx.setup)
        objective = _objective(ctx.setup)
        if objective is None:
            # Zeros, so that dp gets the same buckets as from a replica that used the logits.
            return [ctx.gradient(each, _add_nothing) for each in projection.parameters()]
        if isinstance(objective, LogProbability):
            return self._with_labels(ctx, objective).weight_gradients()
        ctx = _projected(ctx)
        return projection.weight_gradients(ctx, dy=ctx.logits, x=ctx.normed)

    def _with_labels(self, ctx: HeadContext, objective: LogProbability) -> LabelPasses:
        return LabelPasses(
            ctx=ctx,
            objective=objective,
            projection=self._projection(ctx.setup),
            runs=self.runs,
            block=self.block,
        )

    def _projection(self, setup: Setup) -> Projection:
        projection = self.projections["logits"]
        if self.chosen is None or self.token_rows is None or not setup.call.adapted:
            return projection
        return TokenRowsProjection(projection, self.chosen, self.token_rows)


def _objective(setup: Setup) -> Objective | None:
    objective = setup.call.objective
    assert objective is None or isinstance(objective, Objective)
    return objective


def _projected(ctx: HeadContext) -> HeadContext:
    """Returns the context of the rows whose logits the objective wants."""
    objective = ctx.setup.call.objective
    return objective.narrowed(ctx) if isinstance(objective, PickedLogits) else ctx


def _has_labels(setup: Setup) -> bool:
    return isinstance(setup.call.objective, LogProbability)


def _add_nothing(total: Tensor | None, out: Tensor) -> None:
    if total is None:
        out.zero_()
    elif total is not out:
        out.copy_(total)
