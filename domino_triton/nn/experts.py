"""The mixture-of-experts sublayer.

A rank holds a slice of every expert's width, as it does of an MLP's. So the ranks have equal work
however the router chooses, every buffer has a size that the host knows, and the result is a partial
sum like any other sublayer's.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..kernels.routing import MAX_EXPERTS, ExpertGroups, Routing, logit_gradient
from ..planning.op_context import BoundFunction, Buffer, OpContext, PartialGradient
from ..planning.rows import pad_rows
from ..planning.setup import Setup
from ..planning.sublayer import Sources, check_sizes
from ..scheduler.plan import Op
from ..sharding.factory import ParameterFactory
from .expert_projections import (
    GatherAndActivate,
    GatherAndDifferentiate,
    GroupedDown,
    GroupedUp,
    Route,
    Router,
    Scatter,
)
from .mlp import check_activation
from .projection import Multiply, Projecting, Projection

REAL = "real rows"  # bool [all rows]: False for filler
UNIT = 16  # Uneven slices keep to multiples of it, which the large tiles need.


class ExpertsContext(OpContext):
    routing = Buffer()  # a `Routing`
    usage = Buffer()  # fp32 [2, experts]: summed probabilities, and counts of choices
    d_usage = Buffer()
    logits = Buffer()  # [rows, experts]
    d_returned_logits = Buffer()  # from a loss on the logits that the call returned
    d_logits = Buffer()  # their whole gradient
    d_gate = Buffer()  # [rows, 1]: of the shared expert's gate, before its sigmoid


class Bank(NamedTuple):
    """The projections and a chunk's buffers of the routed experts, or of the shared one.

    The shared expert is a single group of all rows, with one entry a row.
    """

    name: str
    up: Projection
    down: Projection
    groups: str  # an `ExpertGroups`
    pre_activation: str  # [grouped rows, 2 * width]
    activation: str  # [grouped rows, width]
    d_pre_activation: str
    d_weights: str  # fp32 [rows, entries a row]: this rank's part, for the choices' weights


class Experts(Projecting[ExpertsContext]):
    """x + dropout(the sum of the `top_k` likeliest gated MLPs on norm(x), times their probability).

    No row is dropped. With `norm_topk_prob` the chosen probabilities add up to 1. `shared_width`
    adds an MLP that takes every row, and `shared_gate` weights that by a sigmoid of the row.
    `boundary` is any of `norm`, `eps`, `residual_dropout`, `post_norm` and `residual_scale`.
    """

    context_type = ExpertsContext
    row_wise = True

    def __init__(
        self,
        hidden: int,
        width: int,
        experts: int,
        top_k: int,
        *,
        activation: str = "silu",
        norm_topk_prob: bool = True,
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
            norm_topk_prob=norm_topk_prob,
            shared_width=shared_width,
            shared_gate=shared_gate,
        )
        check_sizes(width=width, experts=experts, top_k=top_k, shared_width=shared_width)
        if not top_k <= experts <= MAX_EXPERTS:
            raise ValueError(f"experts={experts} is not between top_k={top_k} and {MAX_EXPERTS}")
        if shared_gate and not shared_width:
            raise ValueError("shared_gate weights the shared expert, so it needs shared_width")
        check_activation(activation)
        self.experts = experts
        self.top_k = top_k
        self.normalised = bool(norm_topk_prob)
        self.function = activation
        self.shared_gate = shared_gate
        self.widths = {"experts": width}  # of each bank
        if shared_width:
            self.widths["shared"] = shared_width

    def bind(self, factory: ParameterFactory) -> None:
        super().bind(factory)
        router = factory.whole("router.weight", self.experts)
        self.router_weight = factory.matrix([router], self.hidden, replicated=True)
        self.projections = {"router": Router(self, "router_weight")}
        for bank, width in self.widths.items():
            self._bind_bank(factory, bank, width)
        if self.shared_gate:
            gate = factory.whole("shared_gate.weight", 1)
            self.shared_gate_weight = factory.matrix([gate], self.hidden, replicated=True)
            self.projections["shared_gate"] = Projection(self, "shared_gate_weight")

    def matrices(self) -> list[Tensor]:
        names = [f"{bank}_{side}" for bank in self.widths for side in ("in", "out")]
        return [matrix for name in names for matrix in self.projections[name].matrices()]

    def columns(self, setup: Setup) -> list[slice]:
        return setup.column_slices(self.hidden)

    def sources(self, setup: Setup) -> Sources:
        return {REAL: lambda inputs: pad_rows(inputs.rows.real, setup.rows)}

    def side_outputs(self, ctx: ExpertsContext) -> list[tuple[str, str]]:
        pairs = [(ctx.usage, ctx.d_usage)]
        if ctx.setup.call.router_logits:
            pairs.append((ctx.logits, ctx.d_returned_logits))
        return pairs

    def inner_ops(self, ctx: ExpertsContext) -> list[Op]:
        def activate(up: GatherAndActivate) -> tuple[Tensor, Tensor]:
            return up(self.function)

        banks = self._banks(ctx)
        ops = self._router_ops(ctx, banks[0])
        if "shared" in self.widths:
            ops += self._shared_gate_ops(ctx, banks[1])
        for bank in banks:
            up = bank.up.forward(ctx, ctx.normed)
            writes = [bank.pre_activation, bank.activation]
            ops += up.prerequisites
            ops.append(ctx.op(f"{bank.name} up", activate, up=up, writes=writes))
        return ops

    def outer_ops(self, ctx: ExpertsContext) -> list[Op]:
        grouped = [bank.down.forward(ctx, bank.activation) for bank in self._banks(ctx)]
        return self._combine_ops(ctx, "output", ctx.partial, *grouped)

    def backward_ops(self, ctx: ExpertsContext) -> list[Op]:
        """Returns the backward ops, none of which is a collective.

        A rank has its slices' part of each choice's gradient. What follows from that is linear in
        it, so the sum over tp can wait for the boundary.
        """

        def differentiate(
            down: GatherAndDifferentiate,
            pre_activation: Tensor,
        ) -> tuple[Tensor, Tensor]:
            return down(self.function, pre_activation)

        banks = self._banks(ctx)
        ops: list[Op] = []
        for bank in banks:
            down = bank.down.input_gradient(ctx, ctx.d_partial)
            gradient = ctx.op(
                f"{bank.name} activation gradient",
                differentiate,
                down=down,
                pre_activation=bank.pre_activation,
                writes=[bank.d_pre_activation, bank.d_weights],
            )
            ops += [*down.prerequisites, gradient]

        ops.append(self._router_gradient_op(ctx, banks[0]))
        dense = {"router": self.projections["router"].input_gradient(ctx, ctx.d_logits)}
        if self.shared_gate:
            ops.append(self._shared_gate_gradient_op(ctx, banks[1]))
            dense["gate"] = self.projections["shared_gate"].input_gradient(ctx, ctx.d_gate)

        grouped = [bank.up.input_gradient(ctx, bank.d_pre_activation) for bank in banks]
        return ops + self._combine_ops(ctx, "input gradient", ctx.d_normed, *grouped, **dense)

    def weight_gradients(self, ctx: ExpertsContext) -> list[PartialGradient]:
        terms = []
        for bank in self._banks(ctx):
            terms += bank.down.weight_gradients(ctx, dy=ctx.d_partial, x=bank.activation)
            terms += bank.up.weight_gradients(ctx, dy=bank.d_pre_activation, x=ctx.normed)
        terms += self.projections["router"].weight_gradients(ctx, dy=ctx.d_logits, x=ctx.normed)
        if self.shared_gate:
            gate = self.projections["shared_gate"]
            terms += gate.weight_gradients(ctx, dy=ctx.d_gate, x=ctx.normed)
        return terms

    def _bind_bank(self, factory: ParameterFactory, bank: str, width: int) -> None:
        make = partial(factory.matrices, self.experts) if bank == "experts" else factory.matrix
        down = factory.cut(f"{bank}.down.weight", width, "columns of an expert", UNIT)
        rows = [down._replace(name=f"{bank}.{name}.weight") for name in ("gate", "up")]
        self.register_parameter(f"{bank}_in_weight", make(rows, self.hidden))
        self.register_parameter(f"{bank}_out_weight", make([down], self.hidden, dim=1))
        self.projections[f"{bank}_in"] = GroupedUp(self, f"{bank}_in_weight", f"{bank} groups")
        self.projections[f"{bank}_out"] = GroupedDown(self, f"{bank}_out_weight", f"{bank} groups")

    def _banks(self, ctx: OpContext) -> list[Bank]:
        """Returns the routed experts' bank, and then the shared expert's if there is one."""
        return [
            Bank(
                name=name,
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

    def _router_ops(self, ctx: ExpertsContext, routed: Bank) -> list[Op]:
        def choose(route: Route, real: Tensor) -> tuple[Routing, ExpertGroups, Tensor, Tensor]:
            routing = route(real[ctx.chunk.rows], self.top_k, self.normalised)
            return routing, ExpertGroups.of(routing), routing.usage, routing.logits

        route = self.projections["router"].forward(ctx, ctx.normed)
        writes = [ctx.routing, routed.groups, ctx.usage, ctx.logits]
        op = ctx.op("router", choose, route=route, real=REAL, writes=writes)
        return [*route.prerequisites, op]

    def _router_gradient_op(self, ctx: ExpertsContext, routed: Bank) -> Op:
        setup = ctx.setup

        def differentiate(
            routing: Routing,
            d_weights: Tensor,
            d_usage: Tensor | None,
            d_returned: Tensor | None,
            real: Tensor,
        ) -> Tensor:
            # Every rank gets all of d_usage and d_returned, which must enter the sum over tp once.
            first_rank = setup.tp.rank == 0
            d_probabilities = None
            if first_rank and d_usage is not None:
                d_probabilities = d_usage[0] * real[ctx.chunk.rows, None]
            d_logits = logit_gradient(routing, self.normalised, d_weights, d_probabilities)
            if first_rank and d_returned is not None:
                d_logits += d_returned
            return d_logits.to(setup.dtype)

        return ctx.op(
            "router gradient",
            differentiate,
            routing=ctx.routing,
            d_weights=routed.d_weights,
            d_usage=ctx.d_usage,
            d_returned=ctx.d_returned_logits if setup.call.router_logits else None,
            real=REAL,
            writes=[ctx.d_logits],
        )

    def _shared_gate_ops(self, ctx: ExpertsContext, shared: Bank) -> list[Op]:
        """Returns the ops that make the shared expert's group, with a weight of 1 if not gated."""

        def group(gate: Multiply | None) -> ExpertGroups:
            if gate is None:
                return ExpertGroups.one(ctx.empty(1, torch.float32).fill_(1))
            return ExpertGroups.one(gate(ctx.empty(1)).float().sigmoid())

        gate = None
        ops: list[Op] = []
        if self.shared_gate:
            gate = self.projections["shared_gate"].forward(ctx, ctx.normed)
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
        ctx: OpContext,
        what: str,
        writes: Sequence[str],
        routed: BoundFunction,
        shared: BoundFunction | None = None,
        *,
        router: BoundFunction | None = None,
        gate: BoundFunction | None = None,
    ) -> list[Op]:
        """Returns the ops that sum these products into rows, an op for each run of `ctx.columns`.

        Each product of each entry is stored as a term of its own, [rows, terms, columns]. The terms
        are then summed in a fixed order, so there are no atomics.
        """
        given = [product for product in (routed, shared, router, gate) if product is not None]
        top_k = self.top_k
        entries = top_k if shared is None else top_k + 1
        count = top_k + len(given) - 1

        def op_for(columns: slice, buffer: str) -> Op:
            width = columns.stop - columns.start

            def combine(
                routed: Scatter,
                shared: Scatter | None,
                router: Multiply | None,
                gate: Multiply | None,
            ) -> Tensor:
                terms = ctx.empty(count * width).unflatten(1, (count, width))
                routed(terms[:, :top_k], columns)
                if shared is not None:
                    shared(terms[:, top_k:entries], columns)
                if router is not None:
                    router(terms[:, entries], columns=columns)
                if gate is not None:
                    gate(terms[:, entries + 1], columns=columns)
                return terms.sum(1)

            return ctx.op(
                what,
                combine,
                routed=routed,
                shared=shared,
                router=router,
                gate=gate,
                writes=[buffer],
            )

        prerequisites = [op for product in given for op in product.prerequisites]
        return [*prerequisites, *map(op_for, ctx.columns, writes)]
