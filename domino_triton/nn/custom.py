"""A user's own module as a sublayer."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.func import functional_call

from ..planning.accumulator import add_into
from ..planning.op_context import Buffer, OpContext, PartialGradient
from ..planning.sublayer import Sublayer
from ..scheduler.plan import Op
from ..sharding.factory import ParameterFactory
from ..sharding.record import placement_of
from .custom_checks import check_contract
from .linear import RowParallelLinear, without_collectives


class ModuleGraph(NamedTuple):
    """The two ends of autograd's graph for one chunk."""

    out: Tensor  # [rows, hidden]
    leaves: list[Tensor]  # the input, and then the module's parameters


class CustomContext(OpContext):
    graph = Buffer()  # a `ModuleGraph`
    gradients = Buffer()  # a list, with one for each of the module's parameters or None if frozen


class Custom(Sublayer[CustomContext]):
    """x + dropout(module(norm(x))), chunked and overlapped like our own sublayers.

    Autograd supplies its backward pass. The module takes [rows, hidden]. It must treat each row
    alone, draw no random numbers, act on column-parallel features one by one, and return what its
    one `RowParallelLinear` returns. Its first use checks all that.

    `boundary` is any of `norm`, `eps`, `residual_dropout`, `post_norm` and `residual_scale`.
    """

    context_type = CustomContext
    row_wise = True
    capturable = False

    def __init__(self, module: nn.Module, **boundary: Any) -> None:
        ends = [each for each in module.modules() if isinstance(each, RowParallelLinear)]
        if len(ends) != 1:
            raise ValueError(
                f"{type(module).__name__} has {len(ends)} RowParallelLinear layers; "
                "Custom needs exactly one"
            )
        super().__init__(ends[0].out_features, **boundary)
        self.module = module
        self._ends = ends  # in a list, so that the layer does not become a child a second time
        self._checked_modes: set[bool] = set()  # values of `module.training`

    def bind(self, factory: ParameterFactory) -> None:
        super().bind(factory)
        ranks = self._row_parallel.ranks
        if (ranks.tp.rank, ranks.tp.size) != (factory.rank, factory.size):
            raise ValueError(
                f"the module's layers are cut for tp={ranks.tp.size}, "
                f"and the stack for tp={factory.size}"
            )
        self.module.to(factory.device, factory.dtype)
        for tensor in *self.module.parameters(), *self.module.buffers():
            # One without a placement is replicated, so it must start out the same everywhere.
            if placement_of(tensor) is None:
                ranks.dp.broadcast(ranks.tp.broadcast(tensor.data))

    def choices(self) -> Hashable:
        return super().choices(), self.module.training

    def check(self) -> None:
        if self.module.training not in self._checked_modes:
            check_contract(self.module, self.hidden, self._row_parallel.ranks)
            self._checked_modes.add(self.module.training)

    def own_parameters(self) -> list[Tensor]:
        return list(self.parameters())

    def output_bias(self) -> Tensor | None:
        return self._row_parallel.bias

    def inner_ops(self, ctx: CustomContext) -> list[Op]:
        setup = ctx.setup
        parameters = self._module_parameters()

        def call(x: Tensor, weights: Sequence[Tensor]) -> ModuleGraph:
            x = x.detach().requires_grad_()
            pairs = zip(weights, parameters.values(), strict=True)
            weights = [weight.detach().requires_grad_(p.requires_grad) for weight, p in pairs]
            by_name = dict(zip(parameters, weights, strict=True))
            mixed = x.dtype != weights[0].dtype
            with (
                torch.set_grad_enabled(not torch.is_inference_mode_enabled()),
                torch.autocast(x.device.type, setup.dtype, enabled=mixed, cache_enabled=False),
                without_collectives(setup.kernels),
            ):
                # A copy, so that the module may work in place.
                out = functional_call(self.module, by_name, x.clone())
            return ModuleGraph(out, [x, *weights])

        weights = [setup.stored(parameter) for parameter in parameters.values()]
        return [ctx.op("module", call, x=ctx.normed, weights=weights, writes=[ctx.graph])]

    def outer_ops(self, ctx: CustomContext) -> list[Op]:
        def detach(graph: ModuleGraph) -> Tensor:
            return graph.out.detach()

        return [ctx.op("output", detach, graph=ctx.graph, writes=ctx.partial, after=[ctx.normed])]

    def backward_ops(self, ctx: CustomContext) -> list[Op]:
        def differentiate(dy: Tensor, graph: ModuleGraph) -> tuple[Tensor, list[Tensor | None]]:
            x, *weights = graph.leaves
            trainable = [weight for weight in weights if weight.requires_grad]
            dx, *rest = torch.autograd.grad(graph.out, [x, *trainable], dy, materialize_grads=True)
            by_weight = dict(zip(trainable, rest, strict=True))
            return dx.contiguous(), [by_weight.get(weight) for weight in weights]

        op = ctx.op(
            "module gradient",
            differentiate,
            dy=ctx.d_partial,
            graph=ctx.graph,
            writes=[*ctx.d_normed, ctx.gradients],
            after=[ctx.normed],
        )
        return [op]

    def weight_gradients(self, ctx: CustomContext) -> list[PartialGradient]:
        def term(number: int, parameter: Tensor) -> PartialGradient:
            def add(total: Tensor | None, out: Tensor, gradients: list[Tensor]) -> None:
                add_into(total, out, gradients[number])

            return ctx.gradient(parameter, add, gradients=ctx.gradients)

        parameters = self._module_parameters().values()
        return [term(number, parameter) for number, parameter in enumerate(parameters)]

    @property
    def _row_parallel(self) -> RowParallelLinear:
        return self._ends[0]

    def _module_parameters(self) -> dict[str, Tensor]:
        """Returns the module's parameters by name, but for the bias that the boundary adds."""
        bias = self.output_bias()
        return {name: each for name, each in self.module.named_parameters() if each is not bias}
