"""A user's own module as a sublayer."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from ..scheduler.plan import Op
from .contract import check_contract
from .ledger import add_into
from .linear import RowParallelLinear, without_collectives
from .placement import Maker, placement_of
from .rows import Rows
from .site import Contribution, Setup, Site
from .sublayer import Sublayer


class Custom(Sublayer):
    """x + dropout(module(norm(x))), chunked and overlapped like our own sublayers; autograd supplies its backward.

    The module takes [rows, hidden] and must treat each row alone, draw no random numbers, act on column-parallel
    features one by one, and return what its one `RowParallelLinear` returns. Its first use checks all that.
    """

    def __init__(
        self, module: nn.Module, *, norm: str | None = "rms", eps: float = 1e-5, residual_dropout: float = 0.0
    ) -> None:
        ends = [each for each in module.modules() if isinstance(each, RowParallelLinear)]
        if len(ends) != 1:
            raise ValueError(
                f"{type(module).__name__} has {len(ends)} RowParallelLinear layers; Custom needs exactly one"
            )
        super().__init__(ends[0].out_features, norm, eps, residual_dropout)
        self.module, self.ends = module, ends
        self.checked: set[bool] = set()

    def bind(self, maker: Maker) -> None:
        super().bind(maker)
        ranks = self.ends[0].ranks
        if (ranks.tp.rank, ranks.tp.size) != (maker.rank, maker.size):
            raise ValueError(f"the module's layers are cut for tp={ranks.tp.size}, and the stack for tp={maker.size}")
        self.module.to(maker.device, maker.dtype)
        for tensor in *self.module.parameters(), *self.module.buffers():
            if placement_of(tensor) is None:  # Replicated, so it must start out the same everywhere.
                ranks.dp.broadcast(ranks.tp.broadcast(tensor.data))

    def output_bias(self) -> Tensor | None:
        return self.ends[0].bias

    def _inside(self) -> dict[str, Tensor]:
        return {name: p for name, p in self.module.named_parameters() if p is not self.output_bias()}

    def prepare(self, rows: Rows, setup: Setup, buffers: dict[str, Any]) -> None:
        if self.module.training not in self.checked:
            check_contract(self.module, self.hidden, self.ends[0].ranks)
            self.checked.add(self.module.training)

    def inner_ops(self, site: Site) -> list[Op]:
        setup, inside = site.setup, self._inside()

        def call(x: Tensor, *weights: Tensor) -> tuple[Tensor, list[Tensor]]:
            leaves = [x.detach().requires_grad_(), *(w.detach().requires_grad_(w.requires_grad) for w in weights)]
            autocast = torch.autocast(x.device.type, setup.dtype, x.dtype != weights[0].dtype, cache_enabled=False)
            with (
                torch.set_grad_enabled(not torch.is_inference_mode_enabled()),
                autocast,
                without_collectives(setup.kernels),
            ):
                # A copy, so that the module may work in place.
                return functional_call(
                    self.module, dict(zip(inside, leaves[1:], strict=True)), leaves[0].clone()
                ), leaves

        return [site.op("module", call, [site["normed"], *map(setup.stored, inside.values())], [site["graph"]])]

    def outer_ops(self, site: Site) -> list[Op]:
        def release(graph: tuple[Tensor, list[Tensor]]) -> Tensor:
            return graph[0].detach()

        return [site.op("output", release, [site["graph"]], [site["partial 0"]], [site["normed"]])]

    def backward_ops(self, site: Site) -> list[Op]:
        def differentiate(dy: Tensor, graph: tuple[Tensor, list[Tensor]]) -> tuple[Tensor, list[Tensor | None]]:
            out, leaves = graph
            wanted = [leaf for leaf in leaves if leaf.requires_grad]
            found = iter(torch.autograd.grad(out, wanted, dy, materialize_grads=True))
            d_x, *rest = (next(found) if leaf.requires_grad else None for leaf in leaves)
            assert d_x is not None
            return d_x.contiguous(), rest

        reads, writes = [site["d partial"], site["graph"]], [site["d normed 0"], site["gradients"]]
        return [site.op("module gradient", differentiate, reads, writes, [site["normed"]])]

    def weight_gradients(self, site: Site) -> list[Contribution]:
        def add(number: int, total: Tensor | None, out: Tensor, gradients: list[Tensor]) -> None:
            add_into(total, out, gradients[number])

        return [Contribution(p, partial(add, n), [site["gradients"]]) for n, p in enumerate(self._inside().values())]
