"""add_norm.py's interface in torch, with the same shapes."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .add_norm import UNCHANGED, AddNormGradients, Branch, Norm
from .fp8 import Fp8Tensor
from .fp8_reference import quantize_into
from .randomness import Dropout, dropout_factors


def _concatenate(blocks: Sequence[Tensor], bias: Tensor | None = None) -> Tensor:
    """The fp32 [T, H] matrix, plus the bias."""
    x = torch.cat(list(blocks), 1).float()
    return x if bias is None else x + bias


def _scale_and_drop(x: Tensor, scale: float | None, dropout: Dropout | None) -> Tensor:
    if scale is not None:
        x = x * scale
    if dropout is None:
        return x
    rows = torch.arange(len(x), device=x.device)
    columns = torch.arange(x.shape[1], device=x.device)
    return x * dropout_factors(dropout, rows[:, None], columns)


def _gain(norm: Norm) -> Tensor | None:
    return None if norm.weight is None else norm.weight.float() + norm.offset


def _norm_fwd(norm: Norm | None, x: Tensor) -> Tensor:
    if norm is None:
        return x
    function = F.layer_norm if norm.centred else F.rms_norm
    x = function(x, x.shape[1:], _gain(norm), eps=norm.eps)
    return x if norm.bias is None else x + norm.bias


def _norm_bwd(norm: Norm, x: Tensor, dy: Tensor) -> tuple[Tensor, Tensor]:
    """The gradient of x, and `AddNormGradients.sums` with P = 1."""
    if norm.centred:
        x = x - x.mean(1, keepdim=True)
    rstd = torch.rsqrt(x.square().mean(1, keepdim=True) + norm.eps)
    x_hat = x * rstd
    sums = [(dy * x_hat).sum(0)]
    if norm.bias is not None:
        sums.append(dy.sum(0))

    gain = _gain(norm)
    wdy = dy if gain is None else dy * gain
    dx = wdy - x_hat * (wdy * x_hat).mean(1, keepdim=True)
    if norm.centred:
        dx -= wdy.mean(1, keepdim=True)
    return dx.mul_(rstd), torch.stack(sums)[:, None]


def add_norm_fwd_reference(
    blocks: Sequence[Tensor],
    out: Tensor | Fp8Tensor,
    bias: Tensor | None = None,
    dropout: Dropout | None = None,
    residual: Tensor | None = None,
    joined: Tensor | None = None,
    norm: Norm | None = None,
    branch: Branch = UNCHANGED,
) -> None:
    x = _norm_fwd(branch.norm, _concatenate(blocks, bias))
    x = _scale_and_drop(x, branch.scale, dropout)
    if residual is not None:
        x = x + residual
    if branch.stream_scale is not None:
        x = x * branch.stream_scale
    if joined is not None:
        x = joined.copy_(x).float()
    x = _norm_fwd(norm, x)
    if isinstance(out, Fp8Tensor):
        quantize_into(out, x)
    else:
        out.copy_(x)


def add_norm_bwd_reference(
    d_blocks: Sequence[Tensor],
    out: Tensor,
    joined: Tensor,
    dropout: Dropout | None = None,
    d_joined: Tensor | None = None,
    norm: Norm | None = None,
    branch: Branch = UNCHANGED,
    fp8: Fp8Tensor | None = None,
) -> AddNormGradients:
    d_residual = _concatenate(d_blocks)
    sums = None
    if norm is not None:
        d_residual, sums = _norm_bwd(norm, joined.float(), d_residual)
        if norm.weight is None:
            sums = None
    if d_joined is not None:
        d_residual = d_residual + d_joined
    if branch.stream_scale is not None:
        d_residual = d_residual * branch.stream_scale

    d_branch = _scale_and_drop(d_residual, branch.scale, dropout)
    branch_sums = None
    if branch.norm is not None:
        branch_input = _concatenate(branch.blocks, branch.bias)
        d_branch, (branch_sums,) = _norm_bwd(branch.norm, branch_input, d_branch)
    out.copy_(d_branch)
    if fp8 is not None:
        quantize_into(fp8, d_branch)
    return AddNormGradients(d_residual.to(joined.dtype), sums, branch_sums)
