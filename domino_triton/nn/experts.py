"""The mixture-of-experts sublayer.

A rank holds a slice of every expert's width, as it does of an MLP's. So the ranks have equal work however the router
chooses, every buffer has a size that the host knows, and the result is a partial sum like any other sublayer's.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..kernels.routing import MAX_EXPERTS, ExpertGroups, Routing, logit_gradient
from ..planning.op_context import Buffer, OpContext, PartialGradient
from ..planning.rows import pad_rows
from ..planning.setup import Setup
from ..planning.sublayer import Sources, arguments, check_sizes
from ..scheduler.plan import Op
from ..sharding.factory import ParameterFactory
from .mlp import check_activation
from .projection import Multiply, Projecting, Projection

REAL = "real rows"
UNIT = 16  # Uneven slices keep to multiples of it, which the large tiles need.


class ExpertsContext(OpContext):
    choice = Buffer()
    usage = Buffer()
    d_usage = Buffer()
    logits = Buffer()
    d_returned_logits = Buffer()
    d_logits = Buffer()
    d_gate = Buffer()  # of the shared expert's, before its sigmoid


class Bank(NamedTuple):
    """The names of a chunk's buffers and operands for the routed experts, or for the shared one: a single group."""

    name: str
    slots: slice  # its entries, among a row's
    up: str
    down: str
    groups: str
    wide: str
    narrow: str
    d_wide: str
    d_weights: str


def _stacked(weight: Tensor) -> Tensor:
    return weight.view(-1, *weight.shape[-2:])


class Experts(Projecting[ExpertsContext]):
    """x + dropout(the sum of the `top_k` likeliest gated MLPs on norm(x), each times its probability).

    No row is dropped. With `norm_topk_prob` the chosen probabilities add up to 1. `shared_width` adds an MLP that takes
    every row, and `shared_gate` weights that by a sigmoid of the row.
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
        norm: str | None = "rms",
        eps: float = 1e-5,
        residual_dropout: float = 0.0,
        post_norm: str | None = None,
        residual_scale: float = 1.0,
    ) -> None:
        options = arguments(locals())
        super().__init__(hidden, norm, eps, residual_dropout, post_norm, residual_scale)
        check_sizes(width=width, experts=experts, top_k=top_k, shared_width=shared_width)
        if not top_k <= experts <= MAX_EXPERTS:
            raise ValueError(f"experts={experts} is not between top_k={top_k} and {MAX_EXPERTS}")
        if shared_gate and not shared_width:
            raise ValueError("shared_gate weights the shared expert, so it needs shared_width")
        self.options, self.experts, self.top_k, self.normalised = (
            options,
            experts,
            top_k,
            bool(norm_topk_prob),
        )
        self.function, self.shared_gate = check_activation(activation), shared_gate
        self.widths = {"experts": width} | ({"shared": shared_width} if shared_width else {})

    def bind(self, factory: ParameterFactory) -> None:
        super().bind(factory)
        made = {
            "router": factory.matrix(
                [factory.whole("router.weight", self.experts)], self.hidden, replicated=True
            )
        }
        for bank, width in self.widths.items():
            make = partial(factory.matrices, self.experts) if bank == "experts" else factory.matrix
            down = factory.cut(f"{bank}.down.weight", width, "columns of an expert", UNIT)
            rows = [down._replace(name=f"{bank}.{name}.weight") for name in ("gate", "up")]
            made |= {
                f"{bank}_in": make(rows, self.hidden),
                f"{bank}_out": make([down], self.hidden, dim=1),
            }
        if self.shared_gate:
            made["shared_gate"] = factory.matrix(
                [factory.whole("shared_gate.weight", 1)], self.hidden, replicated=True
            )
        for name, weight in made.items():
            self.register_parameter(f"{name}_weight", weight)
        self.projections = {name: Projection(self, f"{name}_weight") for name in made}

    def matrices(self) -> list[Tensor]:
        return [
            self.projections[f"{bank}_{side}"].weight
            for bank in self.widths
            for side in ("in", "out")
        ]

    @property
    def _slots(self) -> int:
        return self.top_k + len(self.widths) - 1

    def footprint(self) -> tuple[int, int]:
        widths = (self.projections[f"{bank}_out"].weight.shape[-1] for bank in self.widths)
        inside = 3 * sum(
            width * count for width, count in zip(widths, (self.top_k, 1), strict=False)
        )
        return inside + 2 * self.experts, inside + (self._slots + 1) * self.hidden

    def columns(self, setup: Setup) -> list[slice]:
        return setup.column_pieces(self.hidden)

    def sources(self, setup: Setup) -> Sources:
        return {REAL: lambda inputs: pad_rows(inputs.rows.real, setup.rows)}

    def side_outputs(self, ctx: ExpertsContext) -> list[tuple[str, str]]:
        return [(ctx.usage, ctx.d_usage)] + [
            (ctx.logits, ctx.d_returned_logits)
        ] * ctx.setup.call.router_logits

    def _operand(self, ctx: OpContext, name: str) -> str:
        return self.projections[name].operand(ctx.setup, self.projections[name].weight)

    def _banks(self, ctx: OpContext) -> list[Bank]:
        return [
            Bank(
                name=name,
                slots=slots,
                up=self._operand(ctx, f"{name}_in"),
                down=self._operand(ctx, f"{name}_out"),
                groups=ctx.named(f"{name} groups"),
                wide=ctx.named(f"{name} wide"),
                narrow=ctx.named(f"{name} narrow"),
                d_wide=ctx.named(f"{name} d_wide"),
                d_weights=ctx.named(f"{name} d_weights"),
            )
            for name, slots in zip(
                self.widths, (slice(self.top_k), slice(self.top_k, self._slots)), strict=False
            )
        ]

    def inner_ops(self, ctx: ExpertsContext) -> list[Op]:
        kernels, banks = ctx.setup.kernels, self._banks(ctx)

        def route(x: Tensor, router: Tensor, real: Tensor) -> tuple:
            choice = kernels.router_fwd(
                x, router, real[ctx.chunk.rows], self.top_k, self.normalised
            )
            return choice, ExpertGroups.of(choice), choice.usage, choice.logits

        def share(gate: Multiply | None) -> ExpertGroups:
            weights = (
                gate(ctx.empty(1)).float().sigmoid()
                if gate
                else ctx.empty(1, torch.float32).fill_(1)
            )
            return ExpertGroups.one(weights)

        def expand(x: Tensor, weight: Tensor, groups: ExpertGroups) -> tuple[Tensor, Tensor]:
            return kernels.grouped_up_fwd(x, _stacked(weight), groups, self.function)

        writes = [ctx.choice, banks[0].groups, ctx.usage, ctx.logits]
        ops = [
            ctx.op(
                "router",
                route,
                x=ctx.normed,
                router=self._operand(ctx, "router"),
                real=REAL,
                writes=writes,
            )
        ]
        for shared in banks[1:]:
            gate = (
                self.projections["shared_gate"].forward(ctx, ctx.normed)
                if self.shared_gate
                else None
            )
            ops.append(ctx.op("shared gate", share, gate=gate, writes=[shared.groups]))
        return ops + [
            ctx.op(
                f"{b.name} up",
                expand,
                x=ctx.normed,
                weight=b.up,
                groups=b.groups,
                writes=[b.wide, b.narrow],
            )
            for b in banks
        ]

    def _to_rows(
        self, ctx: OpContext, what: str, targets: list[str], backward: bool, **gates: Any
    ) -> list[Op]:
        """Each entry's product goes to a slot of its own, and a row is the sum of its slots, in a fixed order."""
        banks, kernels = self._banks(ctx), ctx.setup.kernels

        def piece(columns: slice, target: str) -> Op:
            def compute(
                rows: Sequence[Tensor],
                weights: Sequence[Tensor],
                groups: Sequence[ExpertGroups],
                router: Multiply | None = None,
                gate: Multiply | None = None,
            ) -> Tensor:
                more, width = (
                    [each for each in (router, gate) if each],
                    columns.stop - columns.start,
                )
                slots = ctx.empty((self._slots + len(more)) * width).unflatten(1, (-1, width))
                for bank, own, weight, group in zip(
                    banks, rows, map(_stacked, weights), groups, strict=True
                ):
                    kernels.grouped_scatter_matmul(
                        own,
                        (weight if backward else weight.mT)[..., columns],
                        group,
                        slots[:, bank.slots],
                    )
                for slot, multiply in enumerate(more, self._slots):
                    multiply(slots[:, slot], columns=columns)
                return slots.sum(1)

            return ctx.op(
                what,
                compute,
                rows=[bank.d_wide if backward else bank.narrow for bank in banks],
                weights=[bank.up if backward else bank.down for bank in banks],
                groups=[bank.groups for bank in banks],
                writes=[target],
                **gates,
            )

        return list(map(piece, ctx.columns, targets))

    def outer_ops(self, ctx: ExpertsContext) -> list[Op]:
        return self._to_rows(ctx, "output", ctx.partial, backward=False)

    def backward_ops(self, ctx: ExpertsContext) -> list[Op]:
        """A rank has its slices' part of each choice's gradient. What follows is linear, so the sums can wait."""
        setup, banks = ctx.setup, self._banks(ctx)

        def expand(
            dy: Tensor, weight: Tensor, groups: ExpertGroups, wide: Tensor
        ) -> tuple[Tensor, Tensor]:
            return setup.kernels.grouped_activation_bwd(
                dy, _stacked(weight), groups, self.function, wide
            )

        def route(
            choice: Routing,
            d_weights: Tensor,
            d_usage: Tensor | None,
            d_returned: Tensor | None,
            real: Tensor,
        ) -> Tensor:
            if setup.tp.rank:  # Every rank gets all of these two, which must enter the sum once.
                d_usage = d_returned = None
            d_probabilities = None if d_usage is None else d_usage[0] * real[ctx.chunk.rows, None]
            found = logit_gradient(choice, self.normalised, d_weights, d_probabilities)
            return (found if d_returned is None else found.add_(d_returned)).to(setup.dtype)

        def share(groups: ExpertGroups, d_weights: Tensor) -> Tensor:
            return (d_weights * groups.weights * (1 - groups.weights)).to(setup.dtype)

        ops = [
            ctx.op(
                f"{bank.name} activation gradient",
                expand,
                dy=ctx.d_partial,
                weight=bank.down,
                groups=bank.groups,
                wide=bank.wide,
                writes=[bank.d_wide, bank.d_weights],
            )
            for bank in banks
        ]
        ops.append(
            ctx.op(
                "router gradient",
                route,
                choice=ctx.choice,
                d_weights=banks[0].d_weights,
                d_usage=ctx.d_usage,
                d_returned=ctx.d_returned_logits if setup.call.router_logits else None,
                real=REAL,
                writes=[ctx.d_logits],
            )
        )
        gates = {"router": self.projections["router"].input_gradient(ctx, ctx.d_logits)}
        if self.shared_gate:
            reads = {"groups": banks[1].groups, "d_weights": banks[1].d_weights}
            ops.append(ctx.op("shared gate gradient", share, writes=[ctx.d_gate], **reads))
            gates["gate"] = self.projections["shared_gate"].input_gradient(ctx, ctx.d_gate)
        return ops + self._to_rows(ctx, "input gradient", ctx.d_normed, backward=True, **gates)

    def weight_gradients(self, ctx: ExpertsContext) -> list[PartialGradient]:
        def adding(gather_x: bool) -> Callable[..., None]:
            def add(
                total: Tensor | None, out: Tensor, dy: Tensor, x: Tensor, groups: ExpertGroups
            ) -> None:
                so_far = None if total is None else _stacked(total)
                ctx.setup.kernels.grouped_weight_gradient(
                    dy, x, groups, gather_x, so_far, _stacked(out)
                )

            return add

        shares = []
        for bank in self._banks(ctx):
            up, down = (self.projections[f"{bank.name}_{side}"].weight for side in ("in", "out"))
            shares.append(
                ctx.share(down, adding(False), dy=ctx.d_partial, x=bank.narrow, groups=bank.groups)
            )
            shares.append(
                ctx.share(up, adding(True), dy=bank.d_wide, x=ctx.normed, groups=bank.groups)
            )
        shares += self.projections["router"].weight_gradients(ctx, dy=ctx.d_logits, x=ctx.normed)
        if self.shared_gate:
            shares += self.projections["shared_gate"].weight_gradients(
                ctx, dy=ctx.d_gate, x=ctx.normed
            )
        return shares
