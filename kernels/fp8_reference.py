"""fp8.py's and fp8_matmul.py's interfaces in torch, with the same shapes.

They round as the kernels do, but add the products in full fp32.
"""

import torch
from torch import Tensor

from .activations import apply_activation_reference
from .epilogues import (
    PLAIN,
    Accumulate,
    Activate,
    ActivateGradient,
    Epilogue,
    Rotate,
    bias_of,
    low_rank_of,
)
from .fp8 import Amax, Fp8Layouts, Fp8Tensor, empty_layouts
from .rotary_reference import apply_rotary_reference


def quantize_into(target: Fp8Tensor, x: Tensor, amax_bits: Tensor | None = None) -> Fp8Tensor:
    """Quantizes fp32 x [M, N]. `amax_bits` [M] is one side of an `Amax`."""
    amax = x.abs().amax(1) if amax_bits is None else amax_bits.view(torch.float32)
    mantissa, exponent = torch.frexp(amax.double() / torch.finfo(target.values.dtype).max)
    exponent = exponent - (mantissa == 0.5).int()  # An exact power of two is its own scale.
    exponent = exponent.where(amax > 0, -126).clamp(min=-126)
    target.scales.copy_(torch.exp2(exponent.double()).where(amax.isfinite(), torch.nan))
    target.values.copy_(x / target.scales[:, None])
    return target


def fp8_quantize_reference(
    source: Tensor | Fp8Tensor,
    rows: bool,
    columns: bool,
    amax: Amax | None = None,
    out: Fp8Layouts | None = None,
) -> Fp8Layouts:
    x = source.dequantize() if isinstance(source, Fp8Tensor) else source.float()
    row_amax, column_amax = amax or Amax(None, None)
    M, N = x.shape
    rowwise, transposed = out or empty_layouts(M, N, rows, columns, x.device)
    if rowwise is not None:
        quantize_into(rowwise, x, row_amax)
    if transposed is not None:
        quantize_into(transposed, x.T, column_amax)
    return rowwise, transposed


def fp8_matmul_reference(
    a: Fp8Tensor,
    b: Fp8Tensor,
    out: Tensor,
    epilogue: Epilogue = PLAIN,
    amax: Amax | None = None,
    fast_sum: bool = False,
) -> Tensor:
    product = a.dequantize() @ b.dequantize().T
    low_rank = low_rank_of(epilogue)
    if low_rank is not None:
        product.addmm_(low_rank.a.float(), low_rank.b.float())
    bias = bias_of(epilogue)
    if bias is not None:
        product += bias

    match epilogue:
        case Activate(activation, pre):
            pre.copy_(product)
            apply_activation_reference(activation, product, out)
        case ActivateGradient(activation, pre):
            apply_activation_reference(activation, pre, out, product)
        case Rotate(angles, heads, norm):
            apply_rotary_reference(out.copy_(product), angles, heads, norm)
        case Accumulate(total) if total is not None:
            out.copy_(product + total)
        case _:
            out.copy_(product)

    if amax is not None:
        for side, dim in (amax.rows, 1), (amax.columns, 0):
            if side is not None:
                side.copy_(out.float().abs().amax(dim).view(torch.int32))
    return out
