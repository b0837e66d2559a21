"""fp8.py's and fp8_matmul.py's interfaces in torch. They round as the kernels do, but add the products in full fp32."""

import torch
from torch import Tensor

from .activations import apply_activation_reference
from .epilogues import PLAIN, Accumulate, Activate, ActivateGradient, Epilogue
from .fp8 import Amax, Fp8Layouts, Fp8Tensor


def round_into(target: Fp8Tensor, x: Tensor, amax: Tensor | None = None) -> Fp8Tensor:
    """`x` is fp32, and `amax` are those of its rows."""
    peak = x.abs().amax(1) if amax is None else amax.view(torch.float32)
    mantissa, exponent = torch.frexp(peak.double() / torch.finfo(target.values.dtype).max)
    exponent = (exponent - (mantissa == 0.5).int()).where(peak > 0, -126).clamp(min=-126)
    target.scales.copy_(torch.exp2(exponent.double()).where(peak.isfinite(), torch.nan))
    target.values.copy_(x / target.scales[:, None])
    return target


def fp8_quantize_reference(
    source: Tensor | Fp8Tensor, rows: bool, columns: bool, amax: Amax | None = None
) -> Fp8Layouts:
    x, (of_rows, of_columns) = (
        source.widened() if isinstance(source, Fp8Tensor) else source.float(),
        amax or (None, None),
    )
    height, width = x.shape
    return (
        round_into(Fp8Tensor.empty(height, width, x.device), x, of_rows) if rows else None,
        round_into(Fp8Tensor.empty(width, height, x.device), x.T, of_columns) if columns else None,
    )


def matmul_reference(
    a: Fp8Tensor,
    b: Fp8Tensor,
    out: Tensor,
    epilogue: Epilogue = PLAIN,
    amax: Amax | None = None,
    fast_sum: bool = False,
) -> Tensor:
    product = a.widened() @ b.widened().T
    if low_rank := getattr(epilogue, "low_rank", None):
        product.addmm_(low_rank.a.float(), low_rank.b.float())
    if (bias := getattr(epilogue, "bias", None)) is not None:
        product += bias
    match epilogue:
        case Activate(activation, pre):
            pre.copy_(product)
            apply_activation_reference(activation, product, out)
        case ActivateGradient(activation, pre):
            apply_activation_reference(activation, pre, out, product)
        case Accumulate(total) if total is not None:
            out.copy_(product + total)
        case _:
            out.copy_(product)
    for dim, found in zip((1, 0), amax or (), strict=False):
        if found is not None:
            found.copy_(out.float().abs().amax(dim).view(torch.int32))
    return out
