"""The parts of a mixture of experts that follow from each row's choices, and not from its experts.

    part          forward                            backward
    ExpertChoice  its input -> routing, groups       d_weights -> d_logits
    OutputBias    routing -> choice_matrix           d_partial -> its term of d_weights

A rank has a part of each choice's gradient: that of its slices, or of its own experts. All that
follows is linear in it, so the sum over tp can wait for the boundary.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..kernels.routing import SCORES, ExpertGroups, RouterRule, Routing, logit_gradient
from ..planning.op_context import BoundFunction, Buffer, OpContext, PartialGradient
from ..planning.rows import pad_rows
from ..planning.setup import Setup
from ..planning.sublayer import Sources, check_positive, check_sizes
from ..scheduler.plan import Op
from .expert_projections import Route
from .projection import Multiply, Projection

REAL = "real rows"  # bool [all rows]: False for filler
COPIES = "row copies"  # fp32 [all rows], with shared prompts: the tokens that each row stands for


class ExpertsContext(OpContext):
    routing = Buffer()  # a `Routing`
    experts_groups = Buffer()  # the `ExpertGroups` of this rank's experts
    own_choices = Buffer()  # bool [rows, top_k]: those of its experts, or None if it has all
    usage = Buffer()  # fp32 [2, experts]: summed probabilities, and counts of choices
    d_usage = Buffer()
    logits = Buffer()  # [rows, experts]
    experts_d_weights = Buffer()  # fp32 [rows, top_k]: this rank's part, for the groups' weights
    d_returned_logits = Buffer()  # from a loss on the logits that the call returned
    d_logits = Buffer()  # their whole gradient
    scale_terms = Buffer()  # fp32 [rows, experts]: its rows sum to the experts' scales' gradient
    choice_matrix = Buffer()  # [rows, experts]: the groups' weights, and 0 elsewhere
    d_gate = Buffer()  # [rows, 1]: of the shared expert's gate, before its sigmoid


def routing_sources(setup: Setup) -> Sources:
    """Returns what a router's statistics need of the batch."""
    sources: Sources = {REAL: lambda inputs: pad_rows(inputs.rows.real, setup.rows)}
    if setup.call.shared:
        return {**sources, COPIES: lambda inputs: pad_rows(inputs.rows.copies, setup.rows)}
    return sources


def router_rule(
    experts: int,
    top_k: int,
    *,
    normalised: bool,
    score: str,
    groups: int | None,
    top_groups: int | None,
    scale: float,
) -> RouterRule:
    """Checks a sublayer's options, under their names there, and returns them as a rule."""
    check_sizes(groups=groups, top_groups=top_groups)
    if scale is None:
        raise ValueError("routed_scale=None is not a positive number")
    check_positive(routed_scale=scale)
    if score not in SCORES:
        raise ValueError(f"score={score!r} is not {' or '.join(map(repr, SCORES))}")
    if (groups is None) != (top_groups is None):
        raise ValueError(f"groups={groups} and top_groups={top_groups} go together; give both")
    rule = RouterRule(top_k, bool(normalised), score, groups or 1, top_groups or 1, float(scale))
    if experts % rule.groups:
        raise ValueError(f"groups={groups} does not divide experts={experts}")
    if rule.top_groups > rule.groups:
        raise ValueError(f"top_groups={top_groups} is more than groups={groups}")
    each = experts // rule.groups
    if rule.top_groups * each < top_k:
        raise ValueError(f"top_groups={top_groups} of {each} experts are too few for top_k={top_k}")
    if score == "sigmoid" and rule.top_groups < rule.groups and each < 2:
        raise ValueError(
            f"groups={groups} leaves one expert in each, and a group counts its best 2"
        )
    return rule


@dataclass(frozen=True, kw_only=True, eq=False)
class ExpertChoice:
    """The router: it chooses each row's experts, and sorts the choices into groups."""

    projection: Projection
    rule: RouterRule
    own: range  # the experts that this rank holds, whole or in slices
    selection_bias: Tensor | None  # a buffer, fp32 [experts]
    expert_scale: Tensor | None  # a parameter, [experts]: a factor of each expert's weights

    def forward_ops(self, ctx: ExpertsContext, x: str) -> list[Op]:
        own = self.own

        def choose(
            route: Route,
            real: Tensor,
            copies: Tensor | None,
            expert_scale: Tensor | None,
        ) -> tuple:
            routing = route(real[ctx.chunk.rows], self.rule, self.selection_bias)
            if copies is not None:
                routing = routing._replace(usage=_usage_of_copies(routing, copies[ctx.chunk.rows]))
            weights = routing.weights
            if expert_scale is not None:
                weights = weights * expert_scale[routing.experts.long()]
            own_choices = None
            if len(own) < routing.logits.shape[1]:
                own_choices = (routing.experts >= own.start) & (routing.experts < own.stop)
            groups = ExpertGroups.of(routing.experts, weights, own)
            return routing, groups, own_choices, routing.usage, routing.logits

        route = self.projection.forward(ctx, x)
        op = ctx.op(
            "router",
            choose,
            route=route,
            real=REAL,
            copies=COPIES if ctx.setup.call.shared else None,
            expert_scale=ctx.setup.stored(self.expert_scale),
            writes=[ctx.routing, ctx.experts_groups, ctx.own_choices, ctx.usage, ctx.logits],
        )
        return [*route.prerequisites, op]

    def backward_ops(self, ctx: ExpertsContext) -> list[Op]:
        """Returns the op that writes `d_logits`."""
        setup = ctx.setup

        def differentiate(
            routing: Routing,
            d_weights: Tensor,
            expert_scale: Tensor | None,
            d_usage: Tensor | None,
            d_returned: Tensor | None,
            copies: Tensor,
        ) -> tuple[Tensor, Tensor | None]:
            scale_terms = None
            if expert_scale is not None:
                scale_terms = _by_expert(routing, d_weights * routing.weights)
                d_weights = d_weights * expert_scale[routing.experts.long()]

            # Every rank gets all of d_usage and d_returned, which must enter the sum over tp once.
            first_rank = setup.tp.rank == 0
            d_probabilities = None
            if first_rank and d_usage is not None:
                d_probabilities = d_usage[0] * copies[ctx.chunk.rows, None]
            d_logits = logit_gradient(routing, self.rule, d_weights, d_probabilities)
            if first_rank and d_returned is not None:
                d_logits += d_returned
            return d_logits.to(setup.dtype), scale_terms

        op = ctx.op(
            "router gradient",
            differentiate,
            routing=ctx.routing,
            d_weights=ctx.experts_d_weights,
            expert_scale=setup.stored(self.expert_scale),
            d_usage=ctx.d_usage,
            d_returned=ctx.d_returned_logits if setup.call.router_logits else None,
            copies=COPIES if setup.call.shared else REAL,
            writes=[ctx.d_logits, ctx.scale_terms],
        )
        return [op]

    def input_gradient(self, ctx: ExpertsContext) -> BoundFunction:
        return self.projection.input_gradient(ctx, ctx.d_logits)

    def weight_gradients(self, ctx: ExpertsContext, x: str) -> list[PartialGradient]:
        terms = self.projection.weight_gradients(ctx, dy=ctx.d_logits, x=x)
        return [*terms, ctx.row_sum(self.expert_scale, ctx.scale_terms)]


@dataclass(frozen=True)
class OutputBias:
    """The biases of the experts' down projections, [experts, hidden], which every rank holds.

    A row gains those of its experts, times their weights. That is a small dense product of
    `choice_matrix`. It must enter the sum over tp once, so the matrix is 0 on all ranks but one.
    """

    projection: Projection

    def forward_ops(self, ctx: ExpertsContext) -> list[Op]:
        def spread(routing: Routing, groups: ExpertGroups) -> Tensor:
            weights = groups.weights.to(ctx.setup.dtype)
            return _by_expert(routing, weights if _adds_bias(ctx) else torch.zeros_like(weights))

        op = ctx.op(
            "choice matrix",
            spread,
            routing=ctx.routing,
            groups=ctx.experts_groups,
            writes=[ctx.choice_matrix],
        )
        return [op]

    def output(self, ctx: ExpertsContext) -> BoundFunction:
        """Returns choice_matrix @ biases, which for a projection is the input's gradient."""
        return self.projection.input_gradient(ctx, ctx.choice_matrix)

    def backward_ops(self, ctx: ExpertsContext) -> list[Op]:
        def add(multiply: Multiply, routing: Routing, d_weights: Tensor) -> Tensor:
            d_matrix = multiply(ctx.empty(routing.logits.shape[1]))
            if _adds_bias(ctx):
                d_weights += d_matrix.gather(1, routing.experts.long())
            return d_weights

        product = self.projection.forward(ctx, ctx.d_partial)
        op = ctx.op(
            "bias term",
            add,
            multiply=product,
            routing=ctx.routing,
            d_weights=ctx.experts_d_weights,
            writes=[ctx.experts_d_weights],
        )
        return [*product.prerequisites, op]

    def weight_gradients(self, ctx: ExpertsContext) -> list[PartialGradient]:
        return self.projection.weight_gradients(ctx, dy=ctx.choice_matrix, x=ctx.d_partial)


def _adds_bias(ctx: OpContext) -> bool:
    return ctx.setup.tp.rank == 0


def _usage_of_copies(routing: Routing, copies: Tensor) -> Tensor:
    """Returns a `Routing`'s usage in which each row counts so many times."""
    counts = _by_expert(routing, copies[:, None].expand(routing.experts.shape))
    return torch.stack([routing.logits.softmax(1) * copies[:, None], counts]).sum(1)


def _by_expert(routing: Routing, by_choice: Tensor) -> Tensor:
    """Spreads [rows, top_k] over [rows, experts], with zeros for those that were not chosen."""
    return by_choice.new_zeros(routing.logits.shape).scatter_(1, routing.experts.long(), by_choice)
