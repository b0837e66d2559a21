"""The mixture-of-experts sublayer.

A rank holds a slice of every expert's width, as it does of an MLP's. So the ranks have equal work however the router
chooses, every buffer has a size that the host knows, and the result is a partial sum like any other sublayer's.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..kernels.routing import MAX_EXPERTS, Choice, Groups, logit_gradient
from ..planning.op_context import Buffer, Contribution, Site
from ..planning.rows import pad_rows
from ..planning.setup import Setup
from ..planning.sublayer import Sources, arguments, check_sizes
from ..scheduler.plan import Op
from ..sharding.factory import Maker
from .mlp import check_activation
from .projection import Multiply, Projecting, Projection

REAL = "real rows"
UNIT = 16  # Uneven slices keep to multiples of it, which the large tiles need.


class ExpertsSite(Site):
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


class Experts(Projecting[ExpertsSite]):
    """x + dropout(the sum of the `top_k` likeliest gated MLPs on norm(x), each times its probability).

    No row is dropped. With `norm_topk_prob` the chosen probabilities add up to 1. `shared_width` adds an MLP that takes
    every row, and `shared_gate` weights that by a sigmoid of the row.
    """

    site_type = ExpertsSite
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

    def bind(self, maker: Maker) -> None:
        super().bind(maker)
        made = {
            "router": maker.matrix(
                [maker.whole("router.weight", self.experts)], self.hidden, replicated=True
            )
        }
        for bank, width in self.widths.items():
            make = partial(maker.matrices, self.experts) if bank == "experts" else maker.matrix
            down = maker.cut(f"{bank}.down.weight", width, "columns of an expert", UNIT)
            rows = [down._replace(name=f"{bank}.{name}.weight") for name in ("gate", "up")]
            made |= {
                f"{bank}_in": make(rows, self.hidden),
                f"{bank}_out": make([down], self.hidden, dim=1),
            }
        if self.shared_gate:
            made["shared_gate"] = maker.matrix(
                [maker.whole("shared_gate.weight", 1)], self.hidden, replicated=True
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

    def side_outputs(self, site: ExpertsSite) -> list[tuple[str, str]]:
        return [(site.usage, site.d_usage)] + [
            (site.logits, site.d_returned_logits)
        ] * site.setup.call.router_logits

    def _operand(self, site: Site, name: str) -> str:
        return self.projections[name].operand(site.setup, self.projections[name].weight)

    def _banks(self, site: Site) -> list[Bank]:
        return [
            Bank(
                name=name,
                slots=slots,
                up=self._operand(site, f"{name}_in"),
                down=self._operand(site, f"{name}_out"),
                groups=site.named(f"{name} groups"),
                wide=site.named(f"{name} wide"),
                narrow=site.named(f"{name} narrow"),
                d_wide=site.named(f"{name} d_wide"),
                d_weights=site.named(f"{name} d_weights"),
            )
            for name, slots in zip(
                self.widths, (slice(self.top_k), slice(self.top_k, self._slots)), strict=False
            )
        ]

    def inner_ops(self, site: ExpertsSite) -> list[Op]:
        kernels, banks = site.setup.kernels, self._banks(site)

        def route(x: Tensor, router: Tensor, real: Tensor) -> tuple:
            choice = kernels.route(x, router, real[site.chunk.rows], self.top_k, self.normalised)
            return choice, Groups.of(choice), choice.usage, choice.logits

        def share(gate: Multiply | None) -> Groups:
            weights = (
                gate(site.empty(1)).float().sigmoid()
                if gate
                else site.empty(1, torch.float32).fill_(1)
            )
            return Groups.one(weights)

        def expand(x: Tensor, weight: Tensor, groups: Groups) -> tuple[Tensor, Tensor]:
            return kernels.expand(x, _stacked(weight), groups, self.function)

        writes = [site.choice, banks[0].groups, site.usage, site.logits]
        ops = [
            site.op(
                "router",
                route,
                x=site.normed,
                router=self._operand(site, "router"),
                real=REAL,
                writes=writes,
            )
        ]
        for shared in banks[1:]:
            gate = (
                self.projections["shared_gate"].forward(site, site.normed)
                if self.shared_gate
                else None
            )
            ops.append(site.op("shared gate", share, gate=gate, writes=[shared.groups]))
        return ops + [
            site.op(
                f"{b.name} up",
                expand,
                x=site.normed,
                weight=b.up,
                groups=b.groups,
                writes=[b.wide, b.narrow],
            )
            for b in banks
        ]

    def _to_rows(
        self, site: Site, what: str, targets: list[str], backward: bool, **gates: Any
    ) -> list[Op]:
        """Each entry's product goes to a slot of its own, and a row is the sum of its slots, in a fixed order."""
        banks, kernels = self._banks(site), site.setup.kernels

        def piece(columns: slice, target: str) -> Op:
            def compute(
                rows: Sequence[Tensor],
                weights: Sequence[Tensor],
                groups: Sequence[Groups],
                router: Multiply | None = None,
                gate: Multiply | None = None,
            ) -> Tensor:
                more, width = (
                    [each for each in (router, gate) if each],
                    columns.stop - columns.start,
                )
                slots = site.empty((self._slots + len(more)) * width).unflatten(1, (-1, width))
                for bank, own, weight, group in zip(
                    banks, rows, map(_stacked, weights), groups, strict=True
                ):
                    kernels.contract(
                        own,
                        (weight if backward else weight.mT)[..., columns],
                        group,
                        slots[:, bank.slots],
                    )
                for slot, multiply in enumerate(more, self._slots):
                    multiply(slots[:, slot], columns=columns)
                return slots.sum(1)

            return site.op(
                what,
                compute,
                rows=[bank.d_wide if backward else bank.narrow for bank in banks],
                weights=[bank.up if backward else bank.down for bank in banks],
                groups=[bank.groups for bank in banks],
                writes=[target],
                **gates,
            )

        return list(map(piece, site.columns, targets))

    def outer_ops(self, site: ExpertsSite) -> list[Op]:
        return self._to_rows(site, "output", site.partial, backward=False)

    def backward_ops(self, site: ExpertsSite) -> list[Op]:
        """A rank has its slices' part of each choice's gradient. What follows is linear, so the sums can wait."""
        setup, banks = site.setup, self._banks(site)

        def expand(
            dy: Tensor, weight: Tensor, groups: Groups, wide: Tensor
        ) -> tuple[Tensor, Tensor]:
            return setup.kernels.expand_backward(dy, _stacked(weight), groups, self.function, wide)

        def route(
            choice: Choice,
            d_weights: Tensor,
            d_usage: Tensor | None,
            d_returned: Tensor | None,
            real: Tensor,
        ) -> Tensor:
            if setup.tp.rank:  # Every rank gets all of these two, which must enter the sum once.
                d_usage = d_returned = None
            d_probabilities = None if d_usage is None else d_usage[0] * real[site.chunk.rows, None]
            found = logit_gradient(choice, self.normalised, d_weights, d_probabilities)
            return (found if d_returned is None else found.add_(d_returned)).to(setup.dtype)

        def share(groups: Groups, d_weights: Tensor) -> Tensor:
            return (d_weights * groups.weights * (1 - groups.weights)).to(setup.dtype)

        ops = [
            site.op(
                f"{bank.name} activation gradient",
                expand,
                dy=site.d_partial,
                weight=bank.down,
                groups=bank.groups,
                wide=bank.wide,
                writes=[bank.d_wide, bank.d_weights],
            )
            for bank in banks
        ]
        ops.append(
            site.op(
                "router gradient",
                route,
                choice=site.choice,
                d_weights=banks[0].d_weights,
                d_usage=site.d_usage,
                d_returned=site.d_returned_logits if setup.call.router_logits else None,
                real=REAL,
                writes=[site.d_logits],
            )
        )
        gates = {"router": self.projections["router"].input_gradient(site, site.d_logits)}
        if self.shared_gate:
            reads = {"groups": banks[1].groups, "d_weights": banks[1].d_weights}
            ops.append(site.op("shared gate gradient", share, writes=[site.d_gate], **reads))
            gates["gate"] = self.projections["shared_gate"].input_gradient(site, site.d_gate)
        return ops + self._to_rows(site, "input gradient", site.d_normed, backward=True, **gates)

    def weight_gradients(self, site: ExpertsSite) -> list[Contribution]:
        def adding(gather_x: bool) -> Callable[..., None]:
            def add(
                total: Tensor | None, out: Tensor, dy: Tensor, x: Tensor, groups: Groups
            ) -> None:
                so_far = None if total is None else _stacked(total)
                site.setup.kernels.expert_gradient(dy, x, groups, gather_x, so_far, _stacked(out))

            return add

        shares = []
        for bank in self._banks(site):
            up, down = (self.projections[f"{bank.name}_{side}"].weight for side in ("in", "out"))
            shares.append(
                site.share(
                    down, adding(False), dy=site.d_partial, x=bank.narrow, groups=bank.groups
                )
            )
            shares.append(
                site.share(up, adding(True), dy=bank.d_wide, x=site.normed, groups=bank.groups)
            )
        shares += self.projections["router"].weight_gradients(site, dy=site.d_logits, x=site.normed)
        if self.shared_gate:
            shares += self.projections["shared_gate"].weight_gradients(
                site, dy=site.d_gate, x=site.normed
            )
        return shares
