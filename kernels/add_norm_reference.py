"""add_norm.py's interface in torch."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .add_norm import UNCHANGED, Branch, Gradients, Norm
from .fp8 import Fp8Tensor
from .fp8_reference import round_into
from .randomness import Dropout, dropout_factors


def _dropped(x: Tensor, dropout: Dropout | None) -> Tensor:
    if dropout is None:
        return x
    rows, columns = (torch.arange(size, device=x.device) for size in x.shape)
    return x * dropout_factors(dropout, rows[:, None], columns)


def _summed(pieces: Sequence[Tensor], bias: Tensor | None = None) -> Tensor:
    x = torch.cat(list(pieces), 1).float()
    return x if bias is None else x + bias


def _through(norm: Norm | None, x: Tensor) -> Tensor:
    if norm is None:
        return x
    x = (F.layer_norm if norm.centred else F.rms_norm)(
        x, x.shape[1:], norm.weight.float() + norm.offset, eps=norm.eps
    )
    return x if norm.bias is None else x + norm.bias


def _back_through(norm: Norm, x: Tensor, g: Tensor) -> tuple[Tensor, Tensor]:
    """The gradient of x, and `Gradients.sums`."""
    x = x - x.mean(1, keepdim=True) if norm.centred else x
    shrink = torch.rsqrt(x.square().mean(1, keepdim=True) + norm.eps)
    unit = x * shrink
    sums = torch.stack([(g * unit).sum(0), g.sum(0)])[: 1 + (norm.bias is not None), None]
    g = g * (norm.weight.float() + norm.offset)
    g = (
        g
        - unit * (g * unit).mean(1, keepdim=True)
        - (g.mean(1, keepdim=True) if norm.centred else 0)
    )
    return g * shrink, sums


def add_norm_fwd_reference(
    pieces: Sequence[Tensor],
    out: Tensor | Fp8Tensor,
    bias: Tensor | None = None,
    dropout: Dropout | None = None,
    residual: Tensor | None = None,
    joined: Tensor | None = None,
    norm: Norm | None = None,
    branch: Branch = UNCHANGED,
) -> None:
    x = _through(branch.norm, _summed(pieces, bias))
    x = _dropped(x if branch.scale is None else x * branch.scale, dropout)
    if residual is not None:
        x = x + residual
    if joined is not None:
        x = joined.copy_(x).float()
    if isinstance(out, Fp8Tensor):
        round_into(out, _through(norm, x))
    else:
        out.copy_(_through(norm, x))


def add_norm_bwd_reference(
    pieces: Sequence[Tensor],
    out: Tensor,
    joined: Tensor,
    dropout: Dropout | None = None,
    later: Tensor | None = None,
    norm: Norm | None = None,
    branch: Branch = UNCHANGED,
    fp8: Fp8Tensor | None = None,
) -> Gradients:
    g, sums, branch_sums = _summed(pieces), None, None
    if norm is not None:
        g, sums = _back_through(norm, joined.float(), g)
    if later is not None:
        g = g + later
    d_branch = _dropped(g if branch.scale is None else g * branch.scale, dropout)
    if branch.norm is not None:
        d_branch, (branch_sums,) = _back_through(
            branch.norm, _summed(branch.pieces, branch.bias), d_branch
        )
    out.copy_(d_branch)
    if fp8 is not None:
        round_into(fp8, d_branch)
    return Gradients(g.to(joined.dtype), sums, branch_sums)
