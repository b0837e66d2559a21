"""matmul.py's interface as separate steps around torch.mm: the reference, and cuBLAS.

Shapes: a [M, K] @ b [K, N], as in matmul.py.
"""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from .activations import apply_activation, apply_activation_reference
from .epilogues import (
    PLAIN,
    Accumulate,
    Activate,
    ActivateGradient,
    Bias,
    Epilogue,
    LowRank,
    Rotate,
)
from .limits import MatmulLimit, below, copy_below
from .rotary import apply_rotary
from .rotary_reference import apply_rotary_reference


def _product(
    a: Tensor,
    b: Tensor,
    out: Tensor,
    bias: Tensor | None = None,
    low_rank: LowRank | None = None,
) -> Tensor:
    """out = a @ b + bias + the low-rank term."""
    start = None if bias is None else bias.to(a.dtype)
    if low_rank is not None:
        # The small one goes first, so that the sum is rounded once.
        start = _product(low_rank.a, low_rank.b, out, bias)
    if not a.is_cuda and a.itemsize == 2:
        # Most CPUs multiply 16-bit matrices many times slower. And on AMX, oneDNN reads past a
        # row's end, and a NaN that lies there reaches the result.
        wide = torch.mm(a.float(), b.float(), out=out.new_empty(out.shape, dtype=torch.float32))
        return out.copy_(wide if start is None else wide.add_(start))
    if start is None:
        return torch.mm(a, b, out=out)
    return out.addmm_(a, b) if start is out else torch.addmm(start, a, b, out=out)


def _accumulate(a: Tensor, b: Tensor, out: Tensor, total: Tensor | None) -> None:
    """out = total + a @ b, summed in fp32."""
    if total is None and out.dtype == a.dtype:
        _product(a, b, out)
        return
    if not a.is_cuda:  # Only CUDA multiplies 16-bit operands into fp32.
        a = a.float()
        b = b.float()
    options: dict = {} if a.dtype == torch.float32 else {"out_dtype": torch.float32}
    result = out if out.dtype == torch.float32 else torch.empty_like(out, dtype=torch.float32)
    if total is None:
        torch.mm(a, b, out=result, **options)
    else:
        torch.addmm(total, a, b, out=result, **options)
    if result is not out:
        out.copy_(result)


def _within_limit(
    a: Tensor,
    b: Tensor,
    out: Tensor,
    epilogue: Bias | Accumulate,
    limit: MatmulLimit,
) -> Tensor:
    """A GPU's host cannot read the limit, so there it multiplies all the rows and masks them."""
    epilogue = replace(epilogue, limit=None)
    if limit.summed and a.is_cpu:
        return matmul_reference(a[:, : int(limit.rows)], b[: int(limit.rows)], out, epilogue)
    if limit.summed:
        live = below(limit.rows, len(b))
        return matmul_reference(a.where(live, 0), b.where(live[:, None], 0), out, epilogue)
    if not a.is_cpu:
        return copy_below(limit.rows, out, matmul_reference(a, b, torch.empty_like(out), epilogue))
    rows = slice(int(limit.rows))
    if isinstance(epilogue, Accumulate) and epilogue.total is not None:
        epilogue = Accumulate(epilogue.total[rows])
    matmul_reference(a[rows], b, out[rows], epilogue)
    return out


def _unfused_matmul(
    a: Tensor,
    b: Tensor,
    out: Tensor,
    epilogue: Epilogue,
    activate: Callable[..., None],
    rotate: Callable[..., object],
) -> Tensor:
    if isinstance(epilogue, Bias | Accumulate) and epilogue.limit is not None:
        return _within_limit(a, b, out, epilogue, epilogue.limit)
    match epilogue:
        case Bias(bias, low_rank):
            _product(a, b, out, bias, low_rank)
        case Activate(activation, pre, bias, low_rank):
            _product(a, b, pre, bias, low_rank)
            activate(activation, pre, out)
        case ActivateGradient(activation, pre, low_rank):
            d_activation = _product(a, b, a.new_empty(len(a), b.shape[1]), low_rank=low_rank)
            activate(activation, pre, out, d_activation)
        case Rotate(angles, heads, norm, bias, low_rank):
            _product(a, b, out, bias, low_rank)
            rotate(out, angles, heads, norm)
        case Accumulate(total):
            _accumulate(a, b, out, total)
    return out


def matmul_cublas(a: Tensor, b: Tensor, out: Tensor, epilogue: Epilogue = PLAIN) -> Tensor:
    """The matmul on cuBLAS, with one Triton pass for an activation or a rotation."""
    return _unfused_matmul(a, b, out, epilogue, apply_activation, apply_rotary)


def matmul_reference(a: Tensor, b: Tensor, out: Tensor, epilogue: Epilogue = PLAIN) -> Tensor:
    return _unfused_matmul(a, b, out, epilogue, apply_activation_reference, apply_rotary_reference)
