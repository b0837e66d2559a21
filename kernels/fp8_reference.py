"""fp8.py's and fp8_matmul.py's interfaces in torch. They round as the kernels do, but add the products in full fp32."""

import torch
from torch import Tensor

from .activations import activate_twin
from .epilogues import PLAIN, Accumulate, Activate, ActivateGradient, Epilogue
from .fp8 import Layouts, Peaks, Scaled


def round_into(target: Scaled, x: Tensor, peaks: Tensor | None = None) -> Scaled:
    """`x` is fp32, and `peaks` are those of its rows."""
    peak = x.abs().amax(1) if peaks is None else peaks.view(torch.float32)
    mantissa, exponent = torch.frexp(peak.double() / torch.finfo(target.values.dtype).max)
    exponent = (exponent - (mantissa == 0.5).int()).where(peak > 0, -126).clamp(min=-126)
    target.scales.copy_(torch.exp2(exponent.double()).where(peak.isfinite(), torch.nan))
    target.values.copy_(x / target.scales[:, None])
    return target


def cast_twin(
    source: Tensor | Scaled, rows: bool, columns: bool, peaks: Peaks | None = None
) -> Layouts:
    x, (of_rows, of_columns) = (
        source.widened() if isinstance(source, Scaled) else source.float(),
        peaks or (None, None),
    )
    height, width = x.shape
    return (
        round_into(Scaled.empty(height, width, x.device), x, of_rows) if rows else None,
        round_into(Scaled.empty(width, height, x.device), x.T, of_columns) if columns else None,
    )


def matmul_twin(
    a: Scaled,
    b: Scaled,
    out: Tensor,
    epilogue: Epilogue = PLAIN,
    peaks: Peaks | None = None,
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
            activate_twin(activation, product, out)
        case ActivateGradient(activation, pre):
            activate_twin(activation, pre, out, product)
        case Accumulate(total) if total is not None:
            out.copy_(product + total)
        case _:
            out.copy_(product)
    for dim, found in zip((1, 0), peaks or (), strict=False):
        if found is not None:
            found.copy_(out.float().abs().amax(dim).view(torch.int32))
    return out
