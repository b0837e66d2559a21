"""Megatron's two linear layers, on our matmul. Alone their collectives block; inside `Custom` they have none."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..kernels.epilogues import Bias
from ..kernels.suite import KernelSuite
from ..planning.overlap import BLOCKING
from ..planning.sublayer import check_sizes
from ..scheduler.collectives import Collectives
from ..sharding.factory import ParameterFactory, initialise
from ..sharding.module import ShardedModule
from ..sharding.ranks import Mesh, ranks_of
from ..sharding.record import owner_of
from ..tuning.suites import choose_suites


class Partials(NamedTuple):
    """Inside a `Custom`: the kernels to use, and what each row-parallel layer returned, with its version."""

    kernels: KernelSuite
    made: list[tuple[Tensor, int]]


_PARTIALS: ContextVar[Partials | None] = ContextVar("partials", default=None)


@contextmanager
def without_collectives(kernels: KernelSuite) -> Iterator[list[tuple[Tensor, int]]]:
    token = _PARTIALS.set(partials := Partials(kernels, []))
    try:
        yield partials.made
    finally:
        _PARTIALS.reset(token)


class _Multiply(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, kernels: KernelSuite
    ) -> Tensor:
        ctx.kernels = kernels
        ctx.save_for_backward(x, weight)
        out = x.new_empty(*x.shape[:-1], len(weight))
        with torch.autocast(x.device.type, enabled=False):
            kernels.matmul(
                x.reshape(-1, x.shape[-1]), weight.T, out.view(-1, len(weight)), Bias(bias)
            )
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), wanted, matmul = ctx.saved_tensors, ctx.needs_input_grad, ctx.kernels.matmul
        rows, dy = x.reshape(-1, x.shape[-1]), incoming.reshape(-1, len(weight)).contiguous()
        d_x = matmul(dy, weight, rows.new_empty(rows.shape)).view(x.shape) if wanted[0] else None
        d_weight = matmul(dy.T, rows, torch.empty_like(weight)) if wanted[1] else None
        return d_x, d_weight, dy.sum(0, dtype=torch.float32) if wanted[2] else None, None


class _Sum(torch.autograd.Function):
    """Sums over the ranks in one direction, and passes through in the other."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, peers: Collectives, backward: bool, scale: float) -> Tensor:
        ctx.options = peers, backward, scale
        return (
            x.view_as(x)
            if backward
            else peers.all_reduce(x.clone(memory_format=torch.contiguous_format))
        )

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        peers, backward, scale = ctx.options
        return (
            peers.all_reduce((gradient * scale).contiguous()) if backward else gradient,
            None,
            None,
            None,
        )


class _Linear(ShardedModule):
    row_parallel: bool

    def __init__(
        self,
        in_features: int,
        out_features: int,
        mesh: Mesh,
        bias: bool = True,
        *,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        super().__init__(ranks_of(mesh))
        check_sizes(in_features=in_features, out_features=out_features)
        self.in_features, self.out_features = in_features, out_features
        self.kernels = choose_suites(BLOCKING, self.ranks)[0]
        factory = ParameterFactory(
            self.ranks.tp.rank,
            self.ranks.tp.size,
            self.ranks.device,
            dtype,
            (3 * in_features) ** -0.5,
        )
        if self.row_parallel:
            self.weight = factory.matrix(
                [factory.cut("weight", in_features, "input features")], out_features, dim=1
            )
            self.bias = factory.replicated("bias", out_features) if bias else None
        else:
            self.weight = factory.matrix(
                own := [factory.cut("weight", out_features, "output features")], in_features
            )
            self.bias = factory.bias(own) if bias else None
        seed = self.ranks.common_seed()
        for parameter in self.parameters():
            initialise(parameter, seed)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}"

    def _averaged(self, parameter: Tensor | None) -> Any:
        """With its gradient averaged over dp, unless a sharded optimizer or a stack sees to that."""
        dp = self.ranks.dp
        if parameter is None or dp.size == 1 or _PARTIALS.get() or owner_of(parameter):
            return parameter
        return _Sum.apply(parameter, dp, True, 1 / dp.size)

    def _multiply(self, x: Tensor, bias: Tensor | None) -> Tensor:
        weight, device = self._averaged(self.weight), x.device.type
        if torch.is_autocast_enabled(device):
            x, weight = (
                x.to(torch.get_autocast_dtype(device)),
                weight.to(torch.get_autocast_dtype(device)),
            )
        if (x.shape[-1], x.dtype, x.device) != (weight.shape[1], weight.dtype, weight.device):
            raise ValueError(
                f"{type(self).__name__} got {x.shape[-1]} features of {x.dtype} on {x.device}; "
                f"this rank's weight takes {weight.shape[1]} of {weight.dtype} on {weight.device}"
            )
        return _Multiply.apply(x, weight, self._averaged(bias), (_PARTIALS.get() or self).kernels)


class ColumnParallelLinear(_Linear):
    """Takes the same input on every tp rank, and gives this rank's share of the output features."""

    row_parallel = False

    def forward(self, x: Tensor) -> Tensor:
        return self._multiply(
            x if _PARTIALS.get() else _Sum.apply(x, self.ranks.tp, True, 1.0), self.bias
        )


class RowParallelLinear(_Linear):
    """Takes this rank's share of the input features, and gives the same output on every tp rank."""

    row_parallel = True

    def forward(self, x: Tensor) -> Tensor:
        partial = self._multiply(x, None)
        if inside := _PARTIALS.get():
            inside.made.append((partial, 0 if partial.is_inference() else partial._version))
            return partial
        total = _Sum.apply(partial, self.ranks.tp, False, 1.0)
        return total if self.bias is None else total + self._averaged(self.bias).to(total.dtype)
