"""What happens between two sublayers, in one pass: bias, a norm, a scale, dropout, residual, norm.

Its twin is in add_norm_reference.py.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import cards
from .fp8 import Fp8Tensor, magnitudes, row_argument, row_target, to_fp8
from .launch import Kernel
from .randomness import Dropout, drop, dropout_argument, row_seeds


class Norm(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    eps: float
    centred: bool  # LayerNorm; otherwise RMSNorm
    offset: float = 0.0  # The gain is offset + weight.


class Branch(NamedTuple):
    """What is done to a sublayer's summed output before its dropout."""

    norm: Norm | None = None  # an RMSNorm
    scale: float | None = None
    pieces: Sequence[
        Tensor
    ] = ()  # With these two, the backward pass makes that norm's input again.
    bias: Tensor | None = None


UNCHANGED = Branch()


class Gradients(NamedTuple):
    residual: Tensor
    sums: (
        Tensor | None
    )  # fp32 [1 or 2, any, hidden]: column sums give the norm's weight and bias gradients
    branch_sums: Tensor | None  # fp32 [any, hidden]: likewise, of the branch's norm


@triton.jit
def _row(
    pieces: tl.tuple, row: tl.tensor, columns: tl.tensor, H: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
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
def _vector(at: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.load(at, inside, 0.0).to(tl.float32)


@triton.jit
def _normalised(x: tl.tensor, norm: tl.tuple, columns: tl.tensor, H: tl.constexpr) -> tl.tensor:
    """`norm` is the weight, eps and offset."""
    return x * (
        tl.rsqrt(tl.sum(x * x) / H + norm[1]) * (_vector(norm[0] + columns, columns < H) + norm[2])
    )


@triton.jit
def _moments(
    x: tl.tensor, scaled: tl.tensor, inside: tl.tensor, ROUNDED: tl.constexpr, H: tl.constexpr
) -> tl.tuple:
    """For a LayerNorm: x less its mean; and the means of `scaled`, of that x squared, and of that x times `scaled`.

    One exchange can give them all, by differences that lose bits. Far fewer, though, than a `ROUNDED` x has lost.
    """
    if ROUNDED:
        firsts, seconds = tl.split(
            tl.sum(tl.join(tl.join(x, scaled), tl.join(x * x, x * scaled)), 0) / H
        )
        mean, shift = tl.split(firsts)
        square, along = tl.split(seconds)
        x, variance, along = (
            tl.where(inside, x - mean, 0.0),
            tl.maximum(square - mean * mean, 0.0),
            along - mean * shift,
        )
    else:
        mean, shift = _two_means(x, scaled, H)
        x = tl.where(inside, x - mean, 0.0)
        variance, along = _two_means(x * x, x * scaled, H)
    return x, shift, variance, along


@triton.jit
def _norm_gradients(
    x: tl.tensor,
    g: tl.tensor,
    scaled: tl.tensor,
    inside: tl.tensor,
    eps: tl.tensor,
    CENTRED: tl.constexpr,
    ROUNDED: tl.constexpr,
    H: tl.constexpr,
) -> tl.tuple:
    """Of the input and the weight, from the output's gradient g, and `scaled`, which is g times the gain."""
    if CENTRED:
        x, shift, variance, along = _moments(x, scaled, inside, ROUNDED, H)
        scaled -= shift
    else:
        variance, along = _two_means(x * x, x * scaled, H)
    shrink = tl.rsqrt(variance + eps)
    return (scaled - x * (along * shrink * shrink)) * shrink, g * x * shrink


@triton.jit
def _store_fp8(
    fp8: tl.tuple, row: tl.tensor, columns: tl.tensor, x: tl.tensor, H: tl.constexpr
) -> None:
    values, inverse = row_target(fp8, row, tl.max(magnitudes(x)))
    tl.store(values + columns, to_fp8(x * inverse, values.dtype.element_ty), columns < H)


@Kernel
@triton.jit
def _add_norm_fwd_kernel(
    pieces: tl.tuple,
    bias: tl.tensor,
    branch_norm: tl.tuple,
    scale: tl.tensor,
    dropout: tl.tuple,
    residual: tl.tensor,
    joined: tl.tensor,
    norm: tl.tuple,
    shift: tl.tensor,
    out: tl.tensor,
    fp8: tl.tuple,
    CENTRED: tl.constexpr,
    H: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside, at = columns < H, row * H + columns
    x = _row(pieces, row, columns, H, WIDTH)
    if bias is not None:
        x += _vector(bias + columns, inside)
    if branch_norm is not None:
        x = _normalised(x, branch_norm, columns, H)
    if scale is not None:
        x *= scale
    if dropout is not None:
        x = drop(x, dropout, row_seeds(dropout, row, 0), columns)
    if residual is not None:
        x += _vector(residual + at, inside)
    if joined is not None:
        tl.store(joined + at, x, inside)
        x = x.to(joined.dtype.element_ty).to(
            tl.float32
        )  # The backward pass sees the rounded value.
    if norm is not None:
        if CENTRED:
            x = tl.where(inside, x - tl.sum(x) / H, 0.0)
        x = _normalised(x, norm, columns, H)
    if shift is not None:
        x += _vector(shift + columns, inside)
    if fp8 is not None:
        _store_fp8(fp8, row, columns, x, H)
    else:
        tl.store(out + at, x, inside)


@Kernel
@triton.jit(do_not_specialize=["rows"])
def _add_norm_bwd_kernel(
    pieces: tl.tuple,
    dropout: tl.tuple,
    later: tl.tensor,
    joined: tl.tensor,
    norm: tl.tuple,
    scale: tl.tensor,
    branch_norm: tl.tuple,
    branch_pieces: tl.tuple,
    bias: tl.tensor,
    d_residual: tl.tensor,
    out: tl.tensor,
    fp8: tl.tuple,
    sums: tl.tensor,
    branch_sums: tl.tensor,
    rows: tl.tensor,
    CENTRED: tl.constexpr,
    SHIFTED: tl.constexpr,
    H: tl.constexpr,
    WIDTH: tl.constexpr,
    BRANCH_WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    inside = columns < H
    d_weight, d_shift = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    d_branch_weight = tl.zeros((BLOCK,), tl.float32)
    if norm is not None:
        weight = tl.load(norm[0] + columns, inside, 0.0)
    if branch_norm is not None:
        branch_weight = tl.load(branch_norm[0] + columns, inside, 0.0)
    for index in tl.range(tl.program_id(0), rows, tl.num_programs(0), num_stages=STAGES):
        row = tl.cast(index, tl.int64)
        at = row * H + columns
        g = _row(pieces, row, columns, H, WIDTH)
        if norm is not None:
            x, scaled = _vector(joined + at, inside), g * (weight.to(tl.float32) + norm[2])
            d_shift += g
            g, share = _norm_gradients(
                x, g, scaled, inside, norm[1], CENTRED, joined.dtype.element_ty != tl.float32, H
            )
            d_weight += share
        if later is not None:
            g += _vector(later + at, inside)
        if d_residual is not None:
            tl.store(d_residual + at, g, inside)
        if dropout is not None:
            g = drop(g, dropout, row_seeds(dropout, row, 0), columns)
        if scale is not None:
            g *= scale
        if branch_norm is not None:
            x = _row(branch_pieces, row, columns, H, BRANCH_WIDTH)
            if bias is not None:
                x += _vector(bias + columns, inside)
            scaled = g * (branch_weight.to(tl.float32) + branch_norm[2])
            g, share = _norm_gradients(x, g, scaled, inside, branch_norm[1], False, False, H)
            d_branch_weight += share
        tl.store(out + at, g, inside)
        if fp8 is not None:
            _store_fp8(fp8, row, columns, tl.where(inside, g, 0.0), H)
    if branch_norm is not None:
        tl.store(branch_sums + tl.program_id(0) * H + columns, d_branch_weight, inside)
    if norm is not None:
        tl.store(sums + tl.program_id(0) * H + columns, d_weight, inside)
        if SHIFTED:
            tl.store(sums + (tl.num_programs(0) + tl.program_id(0)) * H + columns, d_shift, inside)


def _argument(norm: Norm | None) -> tuple[Tensor, float, float] | None:
    return norm and (norm.weight, norm.eps, norm.offset)


def add_norm_fwd(
    pieces: Sequence[Tensor],
    out: Tensor | Fp8Tensor,
    bias: Tensor | None = None,
    dropout: Dropout | None = None,
    residual: Tensor | None = None,
    joined: Tensor | None = None,
    norm: Norm | None = None,
    branch: Branch = UNCHANGED,
) -> None:
    """joined = residual + dropout(branch(cat(pieces, 1) + bias)); out = norm(joined). All are contiguous."""
    plain, fp8 = (None, out) if isinstance(out, Fp8Tensor) else (out, None)
    rows, hidden = len(pieces[0]), sum(piece.shape[1] for piece in pieces)
    shift, centred = (norm.bias, norm.centred) if norm else (None, False)
    block = cards.next_power_of_2(hidden)
    _add_norm_fwd_kernel[(rows,)](
        *(tuple(pieces), bias, _argument(branch.norm), branch.scale),
        *(
            dropout_argument(dropout),
            residual,
            joined,
            _argument(norm),
            shift,
            plain,
            row_argument(fp8),
        ),
        *(centred, hidden, pieces[0].shape[1], block),
        num_warps=cards.of(pieces[0].device).warps(min(block // 32, 512)),
    )


def add_norm_bwd(
    pieces: Sequence[Tensor],
    out: Tensor,
    joined: Tensor,
    dropout: Dropout | None = None,
    later: Tensor | None = None,
    norm: Norm | None = None,
    branch: Branch = UNCHANGED,
    fp8: Fp8Tensor | None = None,
) -> Gradients:
    """From the gradients of `join`'s out (pieces) and joined (later), writes that of its pieces to `out` and `fp8`.

    The residual's gradient is `out` itself where no branch, dropout or cast stands between them.
    """
    rows, hidden = out.shape
    shift, centred = (norm.bias, norm.centred) if norm else (None, False)
    block, card = cards.next_power_of_2(hidden), cards.of(out.device)
    programs = min(cards.ceil_div(rows, 8), card.sms * max(8192 // block, 1))
    same = (
        dropout is None
        and branch.norm is None
        and branch.scale is None
        and out.dtype == joined.dtype
    )
    d_residual = None if same else torch.empty_like(joined)
    sums = (
        out.new_empty(1 + (shift is not None), programs, hidden, dtype=torch.float32)
        if norm
        else None
    )
    branch_sums = out.new_empty(programs, hidden, dtype=torch.float32) if branch.norm else None
    # Prefetched rows wait in shared memory, of which a program keeps under 96 KiB.
    row_bytes = block * ((len(pieces) + len(branch.pieces)) * out.itemsize + 2 * joined.itemsize)
    ahead = min(96 * 1024 // row_bytes, 2) if card.tma else 0
    _add_norm_bwd_kernel[(programs,)](
        *(tuple(pieces), dropout_argument(dropout), later, joined, _argument(norm)),
        *(branch.scale, _argument(branch.norm), tuple(branch.pieces) or None, branch.bias),
        *(d_residual, out, row_argument(fp8), sums, branch_sums, rows, centred, shift is not None),
        *(hidden, pieces[0].shape[1], (branch.pieces or pieces)[0].shape[1], block, 1 + ahead),
        num_warps=card.warps(block // 16),
    )
    return Gradients(out if d_residual is None else d_residual, sums, branch_sums)
