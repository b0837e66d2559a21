"""The mixture-of-experts sublayer.

A rank holds a slice of every expert's width, as it does of an MLP's. So the ranks have equal work
however the router chooses, every buffer has a size that the host knows, and the result is a partial
sum like any other sublayer's. With `whole`, a rank holds some of the experts instead. The result is
still a partial sum, but its buffers must have room for all the choices at the whole width.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..kernels.gating import Gating
from ..kernels.routing import MAX_EXPERTS, ExpertGroups
from ..planning.op_context import BoundFunction, OpContext, PartialGradient
from ..planning.setup import Setup
from ..planning.sublayer import Sources, check_positive, check_sizes
from ..scheduler.plan import Op
from ..sharding.factory import ParameterFactory, bias_pieces
from ..sharding.placement import Piece
from .expert_projections import (
    GatherAndActivate,
    GatherAndDifferentiate,
    GroupedDown,
    GroupedUp,
    Narrow,
    Router,
    Scatter,
)
from .expert_routing import ExpertChoice, ExpertsContext, OutputBias, router_rule, routing_sources
from .mlp import check_activation
from .projection import Multiply, Projecting, Projection

UNIT = 16  # Uneven slices keep to multiples of it, which the large tiles need.
NARROW = 128  # A slice with fewer columns does not fill a matmul's tile.


class Bank(NamedTuple):
    """The projections and a chunk's buffers of the routed experts, or of the shared one.

    The shared expert is a single group of all rows, with one entry a row.
    """

    name: str
    gating: Gating
    up: Projection
    down: Projection
    groups: str  # an `ExpertGroups`
    pre_activation: str  # [grouped rows, 2 * width]
    activation: str  # [grouped rows, width]
    d_pre_activation: str
    d_weights: str  # fp32 [rows, entries a row]: this rank's part, for the choices' weights


class Experts(Projecting[ExpertsContext]):
    """x + dropout(the sum of the `top_k` best gated MLPs on norm(x), times their weights).

    No row is dropped. The router's options:

    score:          "softmax" or "sigmoid" of the logits. The chosen scores are the weights.
    norm_topk_prob: makes a row's weights add up to 1, before `routed_scale` multiplies them.
    groups:         with `top_groups`, limits a row to its best groups of consecutive experts.
    selection_bias: a buffer that is added to the scores for choosing, and not for weighting.
    router_bias:    a bias of the logits.
    expert_scale:   a learned factor of each expert's weights.

    The experts' options:

    bias:           of their three projections.
    swiglu_clamp:   (alpha, limit) of gpt-oss's activation; see kernels/gating.py.
    interleaved:    gate and up are one matrix, "experts.gate_up", whose rows alternate.
    whole:          gives each rank whole experts. Gate and up are one matrix then too.
    shared_width:   adds an MLP that takes every row, to which the last four do not apply.
    shared_gate:    weights that by a sigmoid of the row.
    boundary:       the keywords of `Sublayer`.
    """

    context_type = ExpertsContext
    row_wise = True

    selection_bias: Tensor | None  # fp32 [experts]

    def __init__(
        self,
        hidden: int,
        width: int,
        experts: int,
        top_k: int,
        *,
        activation: str = "silu",
        score: str = "softmax",
        norm_topk_prob: bool = True,
        routed_scale: float = 1.0,
        groups: int | None = None,
        top_groups: int | None = None,
        selection_bias: bool = False,
        router_bias: bool = False,
        expert_scale: bool = False,
        bias: bool = False,
        swiglu_clamp: tuple[float, float] | None = None,
        interleaved: bool = False,
        whole: bool = False,
        shared_width: int | None = None,
        shared_gate: bool = False,
        **boundary: Any,
    ) -> None:
        super().__init__(hidden, **boundary)
        self.keep_options(
            width=width,
            experts=experts,
            top_k=top_k,
            activation=activation,
            score=score,
            norm_topk_prob=norm_topk_prob,
            routed_scale=routed_scale,
            groups=groups,
            top_groups=top_groups,
            selection_bias=selection_bias,
            router_bias=router_bias,
            expert_scale=expert_scale,
            bias=bias,
            swiglu_clamp=swiglu_clamp,
            interleaved=interleaved,
            whole=whole,
            shared_width=shared_width,
            shared_gate=shared_gate,
        )
        check_sizes(width=width, experts=experts, top_k=top_k, shared_width=shared_width)
        if not top_k <= experts <= MAX_EXPERTS:
            raise ValueError(f"experts={experts} is not between top_k={top_k} and {MAX_EXPERTS}")
        if shared_gate and not shared_width:
            raise ValueError("shared_gate weights the shared expert, so it needs shared_width")
        check_activation(activation)
        self.rule = router_rule(
            experts,
            top_k,
            normalised=norm_topk_prob,
            score=score,
            groups=groups,
            top_groups=top_groups,
            scale=routed_scale,
        )
        self.experts = experts
        self.top_k = top_k
        self.gating = Gating(activation, bool(interleaved), _checked_clamp(swiglu_clamp))
        self.has_selection_bias = selection_bias
        self.router_biased = router_bias
        self.experts_scaled = expert_scale
        self.biased = bias
        self.whole = whole
        self.shared_gate = shared_gate
        self.widths = {"experts": width}  # of each bank
        if shared_width:
            self.widths["shared"] = shared_width
        self.register_buffer("selection_bias", None)

    def has_narrow_slices(self, tp: int) -> bool:
        """Whether whole experts would fill the tiles that its slices do not."""
        width = self.widths["experts"]
        return not self.whole and tp <= self.experts and width // tp < NARROW <= width

    def hold_whole_experts(self) -> None:
        """Sets the option `whole`, before the parameters are made."""
        assert not self.bound and self.options is not None
        self.whole = True
        self.options["whole"] = True

    def bind(self, factory: ParameterFactory) -> None:
        super().bind(factory)
        self._bind_router(factory)
        self._bind_experts(factory)
        if "shared" in self.widths:
            self._bind_shared(factory)

    def matrices(self) -> list[Tensor]:
        names = [f"{bank}_{side}" for bank in self.widths for side in ("in", "out")]
        return [matrix for name in names for matrix in self.projections[name].matrices()]

    def columns(self, setup: Setup) -> list[slice]:
        return setup.column_slices(self.hidden)

    def sources(self, setup: Setup) -> Sources:
        return routing_sources(setup)

    def side_outputs(self, ctx: ExpertsContext) -> list[tuple[str, str]]:
        pairs = [(ctx.usage, ctx.d_usage)]
        if ctx.setup.call.router_logits:
            pairs.append((ctx.logits, ctx.d_returned_logits))
        return pairs

    def inner_ops(self, ctx: ExpertsContext) -> list[Op]:
        banks = self._banks(ctx)
        ops = self._choice().forward_ops(ctx, self._router_input(ctx))
        if self.biased:
            ops += self._output_bias().forward_ops(ctx)
        if "shared" in self.widths:
            ops += self._shared_gate_ops(ctx, banks[1])
        for bank in banks:
            ops += _activation_ops(ctx, bank, self._experts_input(ctx))
        return ops

    def outer_ops(self, ctx: ExpertsContext) -> list[Op]:
        grouped = [bank.down.forward(ctx, bank.activation) for bank in self._banks(ctx)]
        dense = [self._output_bias().output(ctx)] if self.biased else []
        return self._combine_ops(ctx, "output", ctx.partial, grouped, dense)

    def backward_ops(self, ctx: ExpertsContext) -> list[Op]:
        """Returns the backward ops, none of which is a collective."""
        banks = self._banks(ctx)
        ops = [op for bank in banks for op in _activation_gradient_ops(ctx, bank)]
        if self.biased:
            ops += self._output_bias().backward_ops(ctx)
        ops += self._choice().backward_ops(ctx)
        dense = [self._choice().input_gradient(ctx)]
        if self.shared_gate:
            ops.append(self._shared_gate_gradient_op(ctx, banks[1]))
            dense.append(self.projections["shared_gate"].input_gradient(ctx, ctx.d_gate))

        grouped = [bank.up.input_gradient(ctx, bank.d_pre_activation) for bank in banks]
        return ops + self._input_gradient_ops(ctx, grouped, dense)

    def weight_gradients(self, ctx: ExpertsContext) -> list[PartialGradient]:
        x = self._experts_input(ctx)
        terms = self._output_bias().weight_gradients(ctx) if self.biased else []
        for bank in self._banks(ctx):
            terms += bank.down.weight_gradients(ctx, dy=ctx.d_partial, x=bank.activation)
            terms += bank.up.weight_gradients(ctx, dy=bank.d_pre_activation, x=x)
        terms += self._choice().weight_gradients(ctx, self._router_input(ctx))
        if self.shared_gate:
            terms += self.projections["shared_gate"].weight_gradients(ctx, dy=ctx.d_gate, x=x)
        return terms

    def _router_input(self, ctx: ExpertsContext) -> str:
        return ctx.normed

    def _experts_input(self, ctx: ExpertsContext) -> str:
        return ctx.normed

    def _input_gradient_ops(
        self,
        ctx: ExpertsContext,
        grouped: Sequence[BoundFunction],
        dense: Sequence[BoundFunction],
    ) -> list[Op]:
        """Returns the ops that write `d_normed`. The first `dense` product is the router's."""
        return self._combine_ops(ctx, "input gradient", ctx.d_normed, grouped, dense)

    def _bind_router(self, factory: ParameterFactory) -> None:
        count = self.experts
        rows = factory.whole("router.weight", count)
        self.router_weight = factory.matrix([rows], self.hidden, replicated=True)
        self.router_bias = factory.replicated("router.bias", count) if self.router_biased else None
        self.expert_scale = None
        if self.experts_scaled:
            self.expert_scale = factory.replicated("router.per_expert_scale", count, 1.0)
        if self.has_selection_bias:
            self.selection_bias = factory.buffer("router.e_score_correction_bias", count)
        self.projections = {"router": Router(self, "router_weight", "router_bias")}

    def _bind_experts(self, factory: ParameterFactory) -> None:
        count = self.experts
        hidden = self.hidden
        width = self.widths["experts"]
        if self.whole:
            own = factory.cut("experts.down.weight", count, "experts", unit=1)
            self.own_experts = range(own.offset, own.offset + own.size)
            in_pieces = [own._replace(name="experts.gate_up.weight")]
            in_shape = (own.size, 2 * width, hidden)
            out_shape = (own.size, hidden, width)
            in_dim = 0
            out_dim = 0
        else:
            own = factory.cut("experts.down.weight", width, "columns of an expert", UNIT)
            self.own_experts = range(count)
            in_pieces = _gate_and_up("experts", own, self.gating.interleaved)
            in_shape = (count, 2 * own.size, hidden)
            out_shape = (count, hidden, own.size)
            in_dim = 1
            out_dim = 2
        self.experts_in_weight = factory.stacked(in_shape, in_pieces, in_dim)
        self.experts_out_weight = factory.stacked(out_shape, [own], out_dim)

        self.experts_in_bias = None
        if self.biased:
            self.experts_in_bias = factory.stacked(in_shape[:2], bias_pieces(in_pieces), in_dim)
            every = factory.whole("experts.down.bias", count)
            self.experts_out_bias = factory.stacked((count, hidden), [every], 0, replicated=True)
            self.projections["experts_out_bias"] = Narrow(self, "experts_out_bias")
        self._add_projections("experts", "experts_in_bias")

    def _bind_shared(self, factory: ParameterFactory) -> None:
        own = factory.cut("shared.down.weight", self.widths["shared"], "columns of an expert", UNIT)
        self.shared_in_weight = factory.matrix(_gate_and_up("shared", own), self.hidden)
        self.shared_out_weight = factory.matrix([own], self.hidden, dim=1)
        self._add_projections("shared")
        if self.shared_gate:
            gate = factory.whole("shared_gate.weight", 1)
            self.shared_gate_weight = factory.matrix([gate], self.hidden, replicated=True)
            self.projections["shared_gate"] = Narrow(self, "shared_gate_weight")

    def _add_projections(self, bank: str, in_bias: str | None = None) -> None:
        groups = f"{bank} groups"
        self.projections[f"{bank}_in"] = GroupedUp(self, f"{bank}_in_weight", groups, in_bias)
        self.projections[f"{bank}_out"] = GroupedDown(self, f"{bank}_out_weight", groups)

    def _choice(self) -> ExpertChoice:
        return ExpertChoice(
            projection=self.projections["router"],
            rule=self.rule,
            own=self.own_experts,
            selection_bias=self.selection_bias,
            expert_scale=self.expert_scale,
        )

    def _output_bias(self) -> OutputBias:
        return OutputBias(self.projections["experts_out_bias"])

    def _banks(self, ctx: OpContext) -> list[Bank]:
        """Returns the routed experts' bank, and then the shared expert's if there is one."""
        return [
            Bank(
                name=name,
                gating=self.gating if name == "experts" else Gating(self.gating.function),
                up=self.projections[f"{name}_in"],
                down=self.projections[f"{name}_out"],
                groups=ctx.named(f"{name} groups"),
                pre_activation=ctx.named(f"{name} pre activation"),
                activation=ctx.named(f"{name} activation"),
                d_pre_activation=ctx.named(f"{name} d pre activation"),
                d_weights=ctx.named(f"{name} d weights"),
            )
            for name in self.widths
        ]

    def _shared_gate_ops(self, ctx: ExpertsContext, shared: Bank) -> list[Op]:
        """Returns the ops that make the shared expert's group, with a weight of 1 if not gated."""

        def group(gate: Multiply | None) -> ExpertGroups:
            if gate is None:
                return ExpertGroups.one(ctx.empty(1, torch.float32).fill_(1))
            return ExpertGroups.one(gate(ctx.empty(1)).float().sigmoid())

        gate = None
        ops: list[Op] = []
        if self.shared_gate:
            gate = self.projections["shared_gate"].forward(ctx, self._experts_input(ctx))
            ops += gate.prerequisites
        return [*ops, ctx.op("shared gate", group, gate=gate, writes=[shared.groups])]

    def _shared_gate_gradient_op(self, ctx: ExpertsContext, shared: Bank) -> Op:
        def differentiate(groups: ExpertGroups, d_weights: Tensor) -> Tensor:
            return (d_weights * groups.weights * (1 - groups.weights)).to(ctx.setup.dtype)

        return ctx.op(
            "shared gate gradient",
            differentiate,
            groups=shared.groups,
            d_weights=shared.d_weights,
            writes=[ctx.d_gate],
        )

    def _combine_ops(
        self,
        ctx: ExpertsContext,
        what: str,
        writes: Sequence[str],
        grouped: Sequence[BoundFunction],
        dense: Sequence[BoundFunction],
    ) -> list[Op]:
        """Returns the ops that sum these products into rows, an op for each run of `ctx.columns`.

        `grouped` has the product of each bank, and `dense` at most two. Each product of each entry
        is stored as a term of its own, [rows, terms, columns]. The terms are then summed in a fixed
        order, so there are no atomics.
        """
        routed, shared = (*grouped, None)[:2]
        first, second = (*dense, None, None)[:2]
        top_k = self.top_k
        entries = top_k + len(grouped) - 1
        count = entries + len(dense)

        def op_for(columns: slice, buffer: str) -> Op:
            width = columns.stop - columns.start

            def combine(
                routed: Scatter,
                shared: Scatter | None,
                first: Multiply | None,
                second: Multiply | None,
                own_choices: Tensor | None,
            ) -> Tensor:
                terms = ctx.empty(count * width).unflatten(1, (count, width))
                routed(terms[:, :top_k], columns)
                if shared is not None:
                    shared(terms[:, top_k:entries], columns)
                if first is not None:
                    first(terms[:, entries], columns=columns)
                if second is not None:
                    second(terms[:, entries + 1], columns=columns)
                return ctx.setup.kernels.sum_terms(terms, own_choices)

            return ctx.op(
                what,
                combine,
                routed=routed,
                shared=shared,
                first=first,
                second=second,
                own_choices=ctx.own_choices,
                writes=[buffer],
            )

        prerequisites = [op for product in (*grouped, *dense) for op in product.prerequisites]
        return [*prerequisites, *map(op_for, ctx.columns, writes)]


def _activation_ops(ctx: OpContext, bank: Bank, x: str) -> list[Op]:
    def activate(up: GatherAndActivate) -> tuple[Tensor, Tensor]:
        return up(bank.gating)

    up = bank.up.forward(ctx, x)
    writes = [bank.pre_activation, bank.activation]
    return [*up.prerequisites, ctx.op(f"{bank.name} up", activate, up=up, writes=writes)]


def _activation_gradient_ops(ctx: OpContext, bank: Bank) -> list[Op]:
    def differentiate(down: GatherAndDifferentiate, pre: Tensor) -> tuple[Tensor, Tensor]:
        return down(bank.gating, pre)

    down = bank.down.input_gradient(ctx, ctx.d_partial)
    op = ctx.op(
        f"{bank.name} activation gradient",
        differentiate,
        down=down,
        pre=bank.pre_activation,
        writes=[bank.d_pre_activation, bank.d_weights],
    )
    return [*down.prerequisites, op]


def _gate_and_up(bank: str, down: Piece, interleaved: bool = False) -> list[Piece]:
    """Returns the rows of the gate and up matrices that go with a run of down's columns."""
    if not interleaved:
        return [down._replace(name=f"{bank}.{name}.weight") for name in ("gate", "up")]
    name = f"{bank}.gate_up.weight"
    return [Piece(name, 2 * down.length, 2 * down.offset, 2 * down.size, down.holders)]


def _checked_clamp(clamp: Any) -> tuple[float, float] | None:
    if clamp is None:
        return None
    if not isinstance(clamp, tuple | list) or len(clamp) != 2 or None in clamp:
        raise ValueError(f"swiglu_clamp={clamp!r} is not a pair, (alpha, limit)")
    alpha, limit = clamp
    check_positive(swiglu_alpha=alpha, swiglu_limit=limit)
    return float(alpha), float(limit)
