"""What a matmul can do to its product before storing it, and the same done as separate steps around torch.mm."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .activations import Activation, apply_activation, apply_activation_reference


class LowRank(NamedTuple):
    """A second product, a [M, R] @ b [R, N], that counts as part of the first. It is laid out as the first is."""

    a: Tensor
    b: Tensor


@dataclass(frozen=True)
class Bias:
    """out = product + bias."""

    bias: Tensor | None = None
    low_rank: LowRank | None = None


@dataclass(frozen=True)
class Activate:
    """pre = product + bias; out = activation(pre)."""

    activation: Activation
    pre: Tensor
    bias: Tensor | None = None
    low_rank: LowRank | None = None


@dataclass(frozen=True)
class ActivateGradient:
    """The product is the gradient of activation(pre); out is the gradient of pre."""

    activation: Activation
    pre: Tensor
    low_rank: LowRank | None = None


@dataclass(frozen=True)
class Accumulate:
    """out = total + product, summed in fp32. `total` is fp32 and may be `out` itself; None counts as zero."""

    total: Tensor | None


Epilogue = Bias | Activate | ActivateGradient | Accumulate
PLAIN = Bias()


def _product(
    a: Tensor, b: Tensor, out: Tensor, bias: Tensor | None, low_rank: LowRank | None
) -> Tensor:
    if not a.is_cuda and a.itemsize == 2 and a.stride(1) == 1:
        a = (
            a.contiguous()
        )  # On AMX, oneDNN reads past a row's end, and a NaN that lies there reaches the result.
    if low_rank is not None:  # The small one goes first, so that the sum is rounded once.
        return _product(*low_rank, out, bias, None).addmm_(a, b)
    return torch.mm(a, b, out=out) if bias is None else torch.addmm(bias.to(a.dtype), a, b, out=out)


def _accumulate(a: Tensor, b: Tensor, out: Tensor, total: Tensor | None) -> None:
    if total is None and out.dtype == a.dtype:
        _product(a, b, out, None, None)
        return
    if not a.is_cuda:  # Only CUDA multiplies 16-bit operands into fp32.
        a, b = a.float(), b.float()
    wider: dict = {} if a.dtype == torch.float32 else {"out_dtype": torch.float32}
    result = out if out.dtype == torch.float32 else torch.empty_like(out, dtype=torch.float32)
    if total is None:
        torch.mm(a, b, out=result, **wider)
    else:
        torch.addmm(total, a, b, out=result, **wider)
    if result is not out:
        out.copy_(result)


def _unfused(
    a: Tensor, b: Tensor, out: Tensor, epilogue: Epilogue, pointwise: Callable[..., None]
) -> Tensor:
    match epilogue:
        case Bias(bias, low_rank):
            _product(a, b, out, bias, low_rank)
        case Activate(activation, pre, bias, low_rank):
            pointwise(activation, _product(a, b, pre, bias, low_rank), out)
        case ActivateGradient(activation, pre, low_rank):
            pointwise(
                activation,
                pre,
                out,
                _product(a, b, a.new_empty(len(a), b.shape[1]), None, low_rank),
            )
        case Accumulate(total):
            _accumulate(a, b, out, total)
    return out


def matmul_cublas(a: Tensor, b: Tensor, out: Tensor, epilogue: Epilogue = PLAIN) -> Tensor:
    """cuBLAS, and one Triton pass for an activation."""
    return _unfused(a, b, out, epilogue, apply_activation)


def matmul_reference(a: Tensor, b: Tensor, out: Tensor, epilogue: Epilogue = PLAIN) -> Tensor:
    return _unfused(a, b, out, epilogue, apply_activation_reference)
