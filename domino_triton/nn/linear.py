"""Megatron's two linear layers, on our matmul.

Alone, their collectives block. Inside a `Custom` they have none, since its boundaries do the sums.
"""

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
from ..sharding.record import peers_of
from ..sharding.shard import Shard
from ..sharding.sharded_tensor import ShardedTensor
from ..tuning.suites import choose_suites


class ReturnedPartial(NamedTuple):
    """The partial sum that a row-parallel layer returned, and its version at the time."""

    tensor: Tensor
    version: int

    def is_unchanged(self, out: Tensor) -> bool:
        """Whether `out` is that very tensor, with nothing done to it in place."""
        return out is self.tensor and out._version == self.version


class _InsideCustom(NamedTuple):
    kernels: KernelSuite
    partials: list[ReturnedPartial]


_INSIDE_CUSTOM: ContextVar[_InsideCustom | None] = ContextVar("inside custom", default=None)


@contextmanager
def without_collectives(kernels: KernelSuite) -> Iterator[list[ReturnedPartial]]:
    """Has the layers use these kernels and no collectives. Yields their partial sums."""
    inside = _InsideCustom(kernels, [])
    token = _INSIDE_CUSTOM.set(inside)
    try:
        yield inside.partials
    finally:
        _INSIDE_CUSTOM.reset(token)


class _Matmul(torch.autograd.Function):
    """x weight' + bias, from [..., in] to [..., out]."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        kernels: KernelSuite,
    ) -> Tensor:
        ctx.kernels = kernels
        ctx.save_for_backward(x, weight)
        out = x.new_empty(*x.shape[:-1], len(weight))
        rows = x.reshape(-1, x.shape[-1])
        with torch.autocast(x.device.type, enabled=False):
            kernels.matmul(rows, weight.T, out.view(-1, len(weight)), Bias(bias))
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        wants_x, wants_weight, wants_bias, _ = ctx.needs_input_grad
        matmul = ctx.kernels.matmul
        rows = x.reshape(-1, x.shape[-1])
        dy = incoming.reshape(-1, len(weight)).contiguous()
        dx = matmul(dy, weight, rows.new_empty(rows.shape)).view(x.shape) if wants_x else None
        d_weight = matmul(dy.T, rows, torch.empty_like(weight)) if wants_weight else None
        d_bias = dy.sum(0, dtype=torch.float32) if wants_bias else None
        return dx, d_weight, d_bias, None


class _SumForward(torch.autograd.Function):
    """Sums over the ranks, and passes the gradient through."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, peers: Collectives) -> Tensor:
        return peers.all_reduce(x.clone(memory_format=torch.contiguous_format))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


class _SumBackward(torch.autograd.Function):
    """Passes its input through, and sums the gradient over the ranks."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, peers: Collectives) -> Tensor:
        ctx.peers = peers
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.peers.all_reduce(gradient.clone(memory_format=torch.contiguous_format)), None


class _Local(torch.autograd.Function):
    """Gives this rank's shard of a parameter, and averages the gradient over dp."""

    @staticmethod
    def forward(ctx: Any, parameter: ShardedTensor) -> Tensor:
        ctx.layout = parameter.shard.layout
        ctx.peers = peers_of(parameter, ctx.layout.ranks.dp)
        ctx.save_for_backward(parameter)  # So that autograd refuses a pass after it has changed.
        return parameter.shard.read().detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        (_,) = ctx.saved_tensors
        average = ctx.peers.all_reduce((gradient / ctx.peers.size).contiguous())
        result = ShardedTensor(Shard(average, ctx.layout))
        result.from_our_layers = True
        return result


def _local(parameter: Tensor | None) -> Any:
    """Inside a `Custom`, the layer already has its shards in the place of its parameters."""
    return _Local.apply(parameter) if isinstance(parameter, ShardedTensor) else parameter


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
        ranks = ranks_of(mesh)
        super().__init__(ranks)
        check_sizes(in_features=in_features, out_features=out_features)
        self.in_features = in_features
        self.out_features = out_features
        self.kernels, _ = choose_suites(BLOCKING, ranks)

        std = (3 * in_features) ** -0.5
        factory = ParameterFactory(ranks, dtype, std)
        if self.row_parallel:
            own = [factory.cut("weight", in_features, "input features")]
            self.weight = factory.matrix(own, out_features, dim=1)
            self.bias = factory.replicated("bias", out_features) if bias else None
        else:
            own = [factory.cut("weight", out_features, "output features")]
            self.weight = factory.matrix(own, in_features)
            self.bias = factory.bias(own) if bias else None
        seed = ranks.common_seed()
        for parameter in self.parameters():
            initialise(parameter, seed)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}"

    def _multiply(self, x: Tensor, bias: Tensor | None) -> Tensor:
        weight = _local(self.weight)
        if torch.is_autocast_enabled(x.device.type):
            dtype = torch.get_autocast_dtype(x.device.type)
            x = x.to(dtype)
            weight = weight.to(dtype)
        if (x.shape[-1], x.dtype, x.device) != (weight.shape[1], weight.dtype, weight.device):
            raise ValueError(
                f"{type(self).__name__} got {x.shape[-1]} features of {x.dtype} on {x.device}; "
                f"this rank's weight takes {weight.shape[1]} of {weight.dtype} on {weight.device}"
            )
        inside = _INSIDE_CUSTOM.get()
        kernels = self.kernels if inside is None else inside.kernels
        return _Matmul.apply(x, weight, _local(bias), kernels)


class ColumnParallelLinear(_Linear):
    """Takes the same input on every tp rank, and gives this rank's part of the output features."""

    row_parallel = False

    def forward(self, x: Tensor) -> Tensor:
        if _INSIDE_CUSTOM.get() is None:
            x = _SumBackward.apply(x, self.ranks.tp)
        return self._multiply(x, self.bias)


class RowParallelLinear(_Linear):
    """Takes this rank's part of the input features, and gives the same output on every tp rank."""

    row_parallel = True

    def forward(self, x: Tensor) -> Tensor:
        partial = self._multiply(x, None)
        inside = _INSIDE_CUSTOM.get()
        if inside is not None:
            version = 0 if partial.is_inference() else partial._version
            inside.partials.append(ReturnedPartial(partial, version))
            return partial
        total = _SumForward.apply(partial, self.ranks.tp)
        if self.bias is None:
            return total
        return total + _local(self.bias).to(total.dtype)
