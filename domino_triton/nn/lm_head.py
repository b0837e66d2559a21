"""The head, cut by vocabulary. It is a sublayer, so its collectives are hidden like the rest."""

from collections.abc import Iterator
from functools import cached_property

import torch
from torch import Tensor

from ..kernels import cards
from ..kernels.cross_entropy import merge_softmax_stats
from ..kernels.epilogues import PLAIN, Accumulate
from ..kernels.operands import aligned_rows
from ..planning.objective import Differentiate, HeadContext, LogProbability, Summarise
from ..planning.op_context import PartialGradient
from ..planning.setup import Setup
from ..planning.sublayer import Sources, check_positive
from ..scheduler.plan import Op
from ..sharding.factory import ParameterFactory
from ..sharding.placement import split_evenly
from .projection import Multiply, Projecting, Projection
from .token_rows import ChosenTokens, TokenRowsProjection
from .vocabulary import VocabularyView

BLOCK = 8192  # columns of logits at a time, or an eighth of a smaller vocabulary


def _add_nothing(total: Tensor | None, out: Tensor) -> None:
    if total is None:
        out.zero_()
    elif total is not out:
        out.copy_(total)


def _in_blocks(setup: Setup) -> LogProbability | None:
    """The objective, if each block of logits is dropped at once and made again in the backward pass."""
    objective = setup.call.objective
    return objective if isinstance(objective, LogProbability) and not objective.kept else None


class LMHead(Projecting[HeadContext]):
    """Returns its normalised input, and what the call's objective makes of the logits. With none it has no matmul."""

    context_type = HeadContext
    token_rows: Tensor | None  # an adapter's, for the `chosen` tokens

    def __init__(
        self,
        hidden: int,
        size: int,
        norm: str,
        eps: float,
        scale: float = 1.0,
        cap: float | None = None,
    ) -> None:
        super().__init__(hidden, norm, eps)
        check_positive(scale=scale, cap=cap)
        self.size, self.scale, self.cap = size, scale, cap
        self.chosen: ChosenTokens | None = None
        self.register_parameter("token_rows", None)

    def log_probability(self, kept: bool, details: bool) -> LogProbability:
        return LogProbability(kept=kept, details=details, scale=self.scale, cap=self.cap)

    def shaped(self, logits: Tensor) -> Tensor:
        """The scale and the soft cap on gathered logits, which `log_probability` leaves to its kernels."""
        if self.cap:
            return (logits * (self.scale / self.cap)).tanh_() * self.cap
        return logits if self.scale == 1 else logits * self.scale

    def bind(self, factory: ParameterFactory) -> None:
        super().bind(factory)
        self.make_weight(factory)
        self.projections = {"logits": Projection(self, "weight", budgeted=False)}

    def make_weight(self, factory: ParameterFactory) -> None:
        self.runs = split_evenly(self.size, factory.size, "vocabulary entries")
        self.own = self.runs[factory.rank]
        self.block = min(BLOCK, cards.ceil_div(self.size, 8 * 64) * 64, len(self.own))
        self.weight = factory.matrix(
            [factory.cut("weight", self.size, "vocabulary entries")], self.hidden
        )

    @cached_property
    def vocabulary(self) -> VocabularyView:
        return VocabularyView(self)

    def sources(self, setup: Setup) -> Sources:
        return setup.call.objective.sources(setup) if setup.call.objective else {}

    def outputs(self, ctx: HeadContext) -> list[tuple[str, str]]:
        objective = ctx.setup.call.objective
        return [(ctx.normed, ctx.d_hidden), *(objective.outputs(ctx) if objective else [])]

    def opening_ops(self, setup: Setup) -> list[Op]:
        return super().opening_ops(setup) if setup.call.objective else []

    def _projection(self, setup: Setup) -> Projection:
        if self.chosen is None or self.token_rows is None or not setup.call.adapted:
            return self.projections["logits"]
        return TokenRowsProjection(self.projections["logits"], self.chosen, self.token_rows)

    def _blocks(self, ctx: HeadContext, multiply: Multiply) -> Iterator[tuple[slice, Tensor]]:
        """Each block's place in this rank's shard, and its logits, which take the place of the last block's."""
        room, own = aligned_rows(ctx.empty(0), self.block), len(self.own)
        for first in range(0, own, self.block):
            block = slice(first, min(first + self.block, own))
            yield block, multiply(room[:, : block.stop - first], PLAIN, block)

    def outer_ops(self, ctx: HeadContext) -> list[Op]:
        def project(multiply: Multiply) -> Tensor:
            return multiply(aligned_rows(ctx.empty(0), len(self.own)))

        def scan(multiply: Multiply, summarise: Summarise) -> Tensor:
            blocks = self._blocks(ctx, multiply)
            return merge_softmax_stats(
                torch.stack(
                    [summarise(logits, self.own.start + block.start) for block, logits in blocks]
                )
            )

        if not (objective := ctx.setup.call.objective):
            return []
        product = self._projection(ctx.setup).forward(ctx, ctx.normed)
        if blocked := _in_blocks(ctx.setup):
            summarise = blocked.summariser(ctx)
            softmax = ctx.op(
                "softmax", scan, multiply=product, summarise=summarise, writes=[ctx.summary]
            )
            return [*product.first, softmax, blocked.combine(ctx, self.runs)]
        logits = ctx.op("logits", project, multiply=product, writes=[ctx.logits])
        return [*product.first, logits, *objective.forward_ops(ctx, self.runs)]

    def _with_own_gradient(
        self, ctx: HeadContext, partial: Tensor, d_hidden: Tensor | None
    ) -> Tensor:
        """Every rank gets all of d_hidden, which must enter the sum once."""
        return (
            partial.add_(d_hidden) if ctx.setup.tp.rank == 0 and d_hidden is not None else partial
        )

    def backward_ops(self, ctx: HeadContext) -> list[Op]:
        def pass_on(d_hidden: Tensor) -> Tensor:
            return self._with_own_gradient(ctx, torch.zeros_like(d_hidden), d_hidden)

        def project(multiply: Multiply, d_hidden: Tensor | None) -> Tensor:
            return self._with_own_gradient(ctx, multiply(ctx.empty(self.hidden)), d_hidden)

        if not (objective := ctx.setup.call.objective):
            return [ctx.op("input gradient", pass_on, d_hidden=ctx.d_hidden, writes=ctx.d_normed)]
        if _in_blocks(ctx.setup):
            return []  # The weight's share writes the input's gradient too.
        product = self._projection(ctx.setup).input_gradient(ctx, ctx.logits)
        gradient = ctx.op(
            "input gradient",
            project,
            multiply=product,
            d_hidden=ctx.d_hidden,
            writes=ctx.d_normed,
        )
        return [*objective.backward_ops(ctx, self.runs), *product.first, gradient]

    def weight_gradients(self, ctx: HeadContext) -> list[PartialGradient]:
        if not ctx.setup.call.objective:
            # Zeros, so that dp gets the same buckets from a replica that used the logits.
            return [
                ctx.share(matrix, _add_nothing) for matrix in (*self.matrices(), self.token_rows)
            ]
        if blocked := _in_blocks(ctx.setup):
            return self._blocked_gradients(ctx, blocked)
        return self._projection(ctx.setup).weight_gradients(ctx, dy=ctx.logits, x=ctx.normed)

    def _blocked_gradients(
        self, ctx: HeadContext, objective: LogProbability
    ) -> list[PartialGradient]:
        """The weight's and the input's, from each block of logits while it lasts; then that of any `token_rows`."""
        plain = self.projections["logits"]
        if type(plain) is not Projection:
            raise TypeError(
                f"a head with a {type(plain).__name__} has no blocks; call it with keep_logits=True"
            )
        matmul = plain.matmul(ctx.setup)
        chosen = self.chosen if ctx.setup.call.adapted else None

        def add(
            total: Tensor | None,
            out: Tensor | None,
            multiply: Multiply,
            differentiate: Differentiate,
            x: Tensor,
            weight: Tensor,
            token_rows: Tensor,
            d_hidden: Tensor | None,
        ) -> tuple[Tensor, Tensor | None]:
            partial, so_far, sums = (
                ctx.empty(self.hidden),
                None,
                ctx.empty(self.hidden, torch.float32),
            )
            d_chosen = chosen.zero_columns(partial) if chosen else None
            for block, logits in self._blocks(ctx, multiply):
                dy = differentiate(logits, self.own.start + block.start)
                matrix = chosen.replaced(weight, token_rows, block) if chosen else weight[block]
                so_far = matmul(
                    dy, matrix, partial if block.stop == len(weight) else sums, Accumulate(so_far)
                )
                if chosen and d_chosen is not None:
                    chosen.copy_columns(dy, d_chosen, block)
                if out is not None:
                    dy = chosen.without_columns(dy, block) if chosen else dy
                    rows = out[block]
                    matmul(
                        dy.T,
                        x,
                        rows,
                        Accumulate(
                            rows if total is out else None if total is None else total[block]
                        ),
                    )
            return self._with_own_gradient(ctx, partial, d_hidden), d_chosen

        def add_token_rows(total: Tensor | None, out: Tensor, d_chosen: Tensor, x: Tensor) -> None:
            matmul(d_chosen.T, x, out, Accumulate(total))

        share = ctx.share(
            self.weight,
            add,
            multiply=self._projection(ctx.setup).forward(ctx, ctx.normed),
            differentiate=objective.differentiator(ctx),
            x=ctx.normed,
            weight=plain.operand(ctx.setup, self.weight),
            token_rows=ctx.setup.stored(self.token_rows) if chosen else None,
            d_hidden=ctx.d_hidden,
        )
        shares = [share._replace(writes=(ctx.d_normed[0], ctx.d_chosen))]
        if chosen:
            shares.append(
                ctx.share(self.token_rows, add_token_rows, d_chosen=ctx.d_chosen, x=ctx.normed)
            )
        return shares
