"""A user's own module as a sublayer."""

from collections.abc import Hashable, Sequence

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


class CustomContext(OpContext):
    graph = Buffer()  # the module's output, and the leaves of its autograd graph
    gradients = Buffer()


class Custom(Sublayer[CustomContext]):
    """x + dropout(module(norm(x))), chunked and overlapped like our own sublayers; autograd supplies its backward.

    The module takes [rows, hidden] and must treat each row alone, draw no random numbers, act on column-parallel
    features one by one, and return what its one `RowParallelLinear` returns. Its first use checks all that.
    """

    context_type = CustomContext
    row_wise = True
    capturable = False

    def __init__(
        self,
        module: nn.Module,
        *,
        norm: str | None = "rms",
        eps: float = 1e-5,
        residual_dropout: float = 0.0,
        post_norm: str | None = None,
        residual_scale: float = 1.0,
    ) -> None:
        ends = [each for each in module.modules() if isinstance(each, RowParallelLinear)]
        if len(ends) != 1:
            raise ValueError(
                f"{type(module).__name__} has {len(ends)} RowParallelLinear layers; Custom needs exactly one"
            )
        super().__init__(
            ends[0].out_features, norm, eps, residual_dropout, post_norm, residual_scale
        )
        self.module, self.ends = module, ends
        self.checked: set[bool] = set()

    def bind(self, factory: ParameterFactory) -> None:
        super().bind(factory)
        ranks = self.ends[0].ranks
        if (ranks.tp.rank, ranks.tp.size) != (factory.rank, factory.size):
            raise ValueError(
                f"the module's layers are cut for tp={ranks.tp.size}, and the stack for tp={factory.size}"
            )
        self.module.to(factory.device, factory.dtype)
        for tensor in *self.module.parameters(), *self.module.buffers():
            if (
                placement_of(tensor) is None
            ):  # Replicated, so it must start out the same everywhere.
                ranks.dp.broadcast(ranks.tp.broadcast(tensor.data))

    def own_parameters(self) -> list[Tensor]:
        return list(self.parameters())

    def output_bias(self) -> Tensor | None:
        return self.ends[0].bias

    def _inside(self) -> dict[str, Tensor]:
        return {
            name: p for name, p in self.module.named_parameters() if p is not self.output_bias()
        }

    def choices(self) -> Hashable:
        return super().choices(), self.module.training

    def check(self) -> None:
        if self.module.training not in self.checked:
            check_contract(self.module, self.hidden, self.ends[0].ranks)
            self.checked.add(self.module.training)

    def inner_ops(self, ctx: CustomContext) -> list[Op]:
        setup, inside = ctx.setup, self._inside()

        def call(x: Tensor, weights: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
            leaves = [
                x.detach().requires_grad_(),
                *(w.detach().requires_grad_(w.requires_grad) for w in weights),
            ]
            autocast = torch.autocast(
                x.device.type, setup.dtype, x.dtype != weights[0].dtype, cache_enabled=False
            )
            with (
                torch.set_grad_enabled(not torch.is_inference_mode_enabled()),
                autocast,
                without_collectives(setup.kernels),
            ):
                # A copy, so that the module may work in place.
                return functional_call(
                    self.module, dict(zip(inside, leaves[1:], strict=True)), leaves[0].clone()
                ), leaves

        weights = [setup.stored(parameter) for parameter in inside.values()]
        return [ctx.op("module", call, x=ctx.normed, weights=weights, writes=[ctx.graph])]

    def outer_ops(self, ctx: CustomContext) -> list[Op]:
        def release(graph: tuple[Tensor, list[Tensor]]) -> Tensor:
            return graph[0].detach()

        return [ctx.op("output", release, graph=ctx.graph, writes=ctx.partial, after=[ctx.normed])]

    def backward_ops(self, ctx: CustomContext) -> list[Op]:
        def differentiate(
            dy: Tensor, graph: tuple[Tensor, list[Tensor]]
        ) -> tuple[Tensor, list[Tensor | None]]:
            out, leaves = graph
            wanted = [leaf for leaf in leaves if leaf.requires_grad]
            found = iter(torch.autograd.grad(out, wanted, dy, materialize_grads=True))
            d_x, *rest = (next(found) if leaf.requires_grad else None for leaf in leaves)
            assert d_x is not None
            return d_x.contiguous(), rest

        writes, after = [*ctx.d_normed, ctx.gradients], [ctx.normed]
        return [
            ctx.op(
                "module gradient",
                differentiate,
                dy=ctx.d_partial,
                graph=ctx.graph,
                writes=writes,
                after=after,
            )
        ]

    def weight_gradients(self, ctx: CustomContext) -> list[PartialGradient]:
        def share(number: int, parameter: Tensor) -> PartialGradient:
            def add(total: Tensor | None, out: Tensor, gradients: list[Tensor]) -> None:
                add_into(total, out, gradients[number])

            return ctx.share(parameter, add, gradients=ctx.gradients)

        return [
            share(number, parameter) for number, parameter in enumerate(self._inside().values())
        ]
