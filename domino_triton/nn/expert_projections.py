"""The forms of projection that a mixture of experts has: the router's, and the grouped ones.

Each has the three products of any projection, so a `WrappedProjection` fits around it. What an op
does with the functions that they return differs, since these kernels fuse more than an epilogue:

                  forward                              input_gradient
    Router        (real, top_k, normalised)            a `Multiply`
                  -> Routing
    GroupedUp     (function)                           (out, columns)
                  -> pre-activation, activation
    GroupedDown   (out, columns)                       (function, pre-activation)
                                                       -> d_pre_activation, d_choice_weights

A row's choices of an expert are its entries, and `grouped rows` are the entries sorted by expert.
`out` is [rows, entries a row, columns], and `function` names the gated activation.
"""

from collections.abc import Callable

from torch import Tensor

from ..kernels.routing import ExpertGroups, Routing
from ..planning.op_context import BoundFunction, OpContext, PartialGradient
from .projection import Projecting, Projection

Route = Callable[[Tensor, int, bool], Routing]
Scatter = Callable[[Tensor, slice], None]
GatherAndActivate = Callable[[str], tuple[Tensor, Tensor]]
GatherAndDifferentiate = Callable[[str, Tensor], tuple[Tensor, Tensor]]


class Router(Projection):
    """The router's matrix, [experts, hidden]. Its forward product goes on to the top k."""

    form = "router"

    def forward(self, ctx: OpContext, x: str) -> BoundFunction:
        def route(x: Tensor, weight: Tensor, real: Tensor, top_k: int, normalised: bool) -> Routing:
            return ctx.setup.kernels.router_fwd(x, weight, real, top_k, normalised)

        return BoundFunction(route, {"x": x, "weight": self.operand(ctx.setup, self.weight)})


class GroupedProjection(Projection):
    """A matrix for each expert, [experts, out, in]. A weight of [out, in] is a single expert's.

    `groups` is the name, within a chunk, of the buffer with the `ExpertGroups`.
    """

    form = "grouped"
    gathers_input: bool  # whether x has the batch's rows and y grouped ones, or the reverse

    def __init__(self, sublayer: Projecting, weight: str, groups: str) -> None:
        super().__init__(sublayer, weight)
        self.groups = groups

    def weight_gradients(self, ctx: OpContext, dy: str, x: str) -> list[PartialGradient]:
        def add(
            total: Tensor | None,
            out: Tensor,
            dy: Tensor,
            x: Tensor,
            groups: ExpertGroups,
        ) -> None:
            so_far = None if total is None else _stacked(total)
            kernel = ctx.setup.kernels.grouped_weight_gradient
            kernel(dy, x, groups, self.gathers_input, so_far, _stacked(out))

        return [ctx.gradient(self.weight, add, dy=dy, x=x, groups=ctx.named(self.groups))]

    def _bind(self, ctx: OpContext, run: Callable[..., object], rows: str) -> BoundFunction:
        weight = self.operand(ctx.setup, self.weight)
        reads = {"rows": rows, "weight": weight, "groups": ctx.named(self.groups)}
        return BoundFunction(run, reads)


class GroupedUp(GroupedProjection):
    """From [rows, hidden] to [grouped rows, 2 * width], gates first.

    Its forward product also gives the activation times the choice's weight, [grouped rows, width].
    """

    gathers_input = True

    def forward(self, ctx: OpContext, x: str) -> BoundFunction:
        def multiply(
            rows: Tensor,
            weight: Tensor,
            groups: ExpertGroups,
            function: str,
        ) -> tuple[Tensor, Tensor]:
            return ctx.setup.kernels.grouped_up_fwd(rows, _stacked(weight), groups, function)

        return self._bind(ctx, multiply, x)

    def input_gradient(self, ctx: OpContext, dy: str) -> BoundFunction:
        def multiply(
            rows: Tensor,
            weight: Tensor,
            groups: ExpertGroups,
            out: Tensor,
            columns: slice,
        ) -> None:
            matrices = _stacked(weight)[..., columns]
            ctx.setup.kernels.grouped_scatter_matmul(rows, matrices, groups, out)

        return self._bind(ctx, multiply, dy)


class GroupedDown(GroupedProjection):
    """From [grouped rows, width] to each entry's [hidden].

    Its input gradient goes on through the activation, and also gives that of the choices' weights.
    """

    gathers_input = False

    def forward(self, ctx: OpContext, x: str) -> BoundFunction:
        def multiply(
            rows: Tensor,
            weight: Tensor,
            groups: ExpertGroups,
            out: Tensor,
            columns: slice,
        ) -> None:
            matrices = _stacked(weight).mT[..., columns]
            ctx.setup.kernels.grouped_scatter_matmul(rows, matrices, groups, out)

        return self._bind(ctx, multiply, x)

    def input_gradient(self, ctx: OpContext, dy: str) -> BoundFunction:
        def multiply(
            rows: Tensor,
            weight: Tensor,
            groups: ExpertGroups,
            function: str,
            pre_activation: Tensor,
        ) -> tuple[Tensor, Tensor]:
            kernel = ctx.setup.kernels.grouped_activation_bwd
            return kernel(rows, _stacked(weight), groups, function, pre_activation)

        return self._bind(ctx, multiply, dy)


def _stacked(weight: Tensor) -> Tensor:
    """Views a single matrix as a stack of one."""
    return weight.view(-1, *weight.shape[-2:])
