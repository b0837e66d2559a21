"""What happens between two sublayers, in one pass over the rows: bias, dropout, residual and norm."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from . import cards
from .randomness import Dropout, drop, dropout_argument, dropout_factors, row_seeds


class Norm(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    eps: float
    centred: bool  # LayerNorm; otherwise RMSNorm


class Gradients(NamedTuple):
    residual: Tensor
    sums: Tensor | None  # fp32 [1 or 2, any, hidden]: column sums give the norm's weight and bias gradients


@triton.jit
def _row(pieces: tl.tuple, row: tl.tensor, columns: tl.tensor, H: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """One row of a matrix that arrives as column pieces: each WIDTH wide, the last as wide as is left."""
    x = tl.zeros(columns.shape, tl.float32)
    for i in tl.static_range(len(pieces)):
        width = H - i * WIDTH if i == len(pieces) - 1 else WIDTH
        inside = (columns >= i * WIDTH) & (columns < i * WIDTH + width)
        x += tl.load(pieces[i] + row * width + (columns - i * WIDTH), inside, 0.0).to(tl.float32)
    return x


@triton.jit
def _two_means(a: tl.tensor, b: tl.tensor, H: tl.constexpr) -> tl.tuple:
    """In one exchange between the warps: those exchanges, not memory, set a row's time."""
    return tl.split(tl.sum(tl.join(a, b), 0) / H)


@triton.jit
def _join(
    pieces: tl.tuple,
    bias: tl.tensor,
    dropout: tl.tuple,
    residual: tl.tensor,
    joined: tl.tensor,
    weight: tl.tensor,
    shift: tl.tensor,
    eps: tl.tensor,
    out: tl.tensor,
    CENTRED: tl.constexpr,
    H: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside, at = columns < H, row * H + columns
    x = _row(pieces, row, columns, H, WIDTH)
    if bias is not None:
        x += tl.load(bias + columns, inside, 0.0).to(tl.float32)
    if dropout is not None:
        x = drop(x, dropout, row_seeds(dropout, row, 0), columns)
    if residual is not None:
        x += tl.load(residual + at, inside, 0.0).to(tl.float32)
    if joined is not None:
        tl.store(joined + at, x, inside)
        x = x.to(joined.dtype.element_ty).to(tl.float32)  # The backward pass sees the rounded value.
    if weight is not None:
        if CENTRED:
            x = tl.where(inside, x - tl.sum(x) / H, 0.0)
        x *= tl.rsqrt(tl.sum(x * x) / H + eps) * tl.load(weight + columns, inside, 0.0).to(tl.float32)
    if shift is not None:
        x += tl.load(shift + columns, inside, 0.0).to(tl.float32)
    tl.store(out + at, x, inside)


@triton.jit(do_not_specialize=["rows"])
def _join_backward(
    pieces: tl.tuple,
    dropout: tl.tuple,
    later: tl.tensor,
    joined: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    d_residual: tl.tensor,
    out: tl.tensor,
    sums: tl.tensor,
    rows: tl.tensor,
    CENTRED: tl.constexpr,
    SHIFTED: tl.constexpr,
    H: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    inside = columns < H
    d_weight, d_shift = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    if weight is not None:
        gain = tl.load(weight + columns, inside, 0.0)
    for index in tl.range(tl.program_id(0), rows, tl.num_programs(0), num_stages=STAGES):
        row = tl.cast(index, tl.int64)
        at = row * H + columns
        g = _row(pieces, row, columns, H, WIDTH)
        if weight is not None:
            x, scaled, shift = tl.load(joined + at, inside, 0.0).to(tl.float32), g * gain.to(tl.float32), 0.0
            if CENTRED:
                mean, shift = _two_means(x, scaled, H)
                x = tl.where(inside, x - mean, 0.0)
            variance, along = _two_means(x * x, x * scaled, H)
            shrink = tl.rsqrt(variance + eps)
            d_weight += g * x * shrink
            d_shift += g
            g = (scaled - shift - x * (along * shrink * shrink)) * shrink
        if later is not None:
            g += tl.load(later + at, inside, 0.0).to(tl.float32)
        if d_residual is not None:
            tl.store(d_residual + at, g, inside)
        if dropout is not None:
            g = drop(g, dropout, row_seeds(dropout, row, 0), columns)
        tl.store(out + at, g, inside)
    if weight is not None:
        tl.store(sums + tl.program_id(0) * H + columns, d_weight, inside)
        if SHIFTED:
            tl.store(sums + (tl.num_programs(0) + tl.program_id(0)) * H + columns, d_shift, inside)


def _warps(block: int) -> int:
    return min(max(block // 512, 1), 32)


def join(
    pieces: Sequence[Tensor],
    out: Tensor,
    bias: Tensor | None = None,
    dropout: Dropout | None = None,
    residual: Tensor | None = None,
    joined: Tensor | None = None,
    norm: Norm | None = None,
) -> None:
    """joined = residual + dropout(cat(pieces, 1) + bias); out = norm(joined). All are contiguous."""
    rows, hidden = out.shape
    weight, shift, eps, centred = norm or (None, None, 0.0, False)
    block = cards.power_of_two(hidden)
    _join[(rows,)](
        *(tuple(pieces), bias, dropout_argument(dropout), residual, joined, weight, shift, eps, out),
        *(centred, hidden, pieces[0].shape[1], block),
        num_warps=max(_warps(block) // 2, 1),
    )


def join_backward(
    pieces: Sequence[Tensor],
    out: Tensor,
    joined: Tensor,
    dropout: Dropout | None = None,
    later: Tensor | None = None,
    norm: Norm | None = None,
) -> Gradients:
    """From the gradients of `join`'s out (pieces) and joined (later), writes that of its pieces to `out`.

    The residual's gradient is `out` itself where no dropout or cast stands between them.
    """
    rows, hidden = out.shape
    weight, shift, eps, centred = norm or (None, None, 0.0, False)
    block, card = cards.power_of_two(hidden), cards.of(out.device)
    programs = min(cards.blocks(rows, 8), card.sms * max(8192 // block, 1))
    d_residual = None if dropout is None and out.dtype == joined.dtype else torch.empty_like(joined)
    sums = out.new_empty(1 + (shift is not None), programs, hidden, dtype=torch.float32) if norm else None
    # Prefetched rows wait in shared memory, of which a program keeps under 96 KiB.
    ahead = min(96 * 1024 // (block * (len(pieces) * out.itemsize + 2 * joined.itemsize)), 2) if card.tma else 0
    _join_backward[(programs,)](
        *(tuple(pieces), dropout_argument(dropout), later, joined, weight, eps, d_residual, out, sums, rows),
        *(centred, shift is not None, hidden, pieces[0].shape[1], block, 1 + ahead),
        num_warps=_warps(block),
    )
    return Gradients(out if d_residual is None else d_residual, sums)


def _dropped(x: Tensor, dropout: Dropout | None) -> Tensor:
    if dropout is None:
        return x
    rows, columns = (torch.arange(size, device=x.device) for size in x.shape)
    return x * dropout_factors(dropout, rows[:, None], columns)


def join_twin(
    pieces: Sequence[Tensor],
    out: Tensor,
    bias: Tensor | None = None,
    dropout: Dropout | None = None,
    residual: Tensor | None = None,
    joined: Tensor | None = None,
    norm: Norm | None = None,
) -> None:
    x = torch.cat(list(pieces), 1).float()
    x = _dropped(x if bias is None else x + bias, dropout)
    if residual is not None:
        x = x + residual
    if joined is not None:
        x = joined.copy_(x).float()
    if norm is not None:
        x = (F.layer_norm if norm.centred else F.rms_norm)(x, x.shape[1:], norm.weight.float(), eps=norm.eps)
        x = x if norm.bias is None else x + norm.bias
    out.copy_(x)


def join_backward_twin(
    pieces: Sequence[Tensor],
    out: Tensor,
    joined: Tensor,
    dropout: Dropout | None = None,
    later: Tensor | None = None,
    norm: Norm | None = None,
) -> Gradients:
    g, sums = torch.cat(list(pieces), 1).float(), None
    if norm is not None:
        x = joined.float()
        x = x - x.mean(1, keepdim=True) if norm.centred else x
        shrink = torch.rsqrt(x.square().mean(1, keepdim=True) + norm.eps)
        unit = x * shrink
        sums = torch.stack([(g * unit).sum(0), g.sum(0)])[: 1 + (norm.bias is not None), None]
        g = g * norm.weight
        g = (g - unit * (g * unit).mean(1, keepdim=True) - (g.mean(1, keepdim=True) if norm.centred else 0)) * shrink
    if later is not None:
        g = g + later
    out.copy_(_dropped(g, dropout))
    return Gradients(g.to(joined.dtype), sums)
