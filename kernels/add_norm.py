"""The fused add and norm: all that happens between two sublayers, in one pass over the rows.

    branch output = scale * branch norm(input + bias)
    joined        = (residual + dropout(branch output)) * stream scale
    out           = norm(joined)

Every step is optional. The reference is in add_norm_reference.py.

Shapes:
    T       rows
    H       the hidden size, and BLOCK that rounded up to a power of two
    blocks  a [T, H] matrix that arrives as contiguous blocks of its columns: each is [T, WIDTH],
            but the last has the columns that are left
    P       the backward kernel's programs

A kernel takes a norm as (eps, weight [H], offset), and its bias apart from that. One with no gain
is (eps,), since Triton 3.6 cannot pass on a tuple that holds None.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import cards
from .fp8 import Fp8Tensor, fp8_row_argument, store_fp8_row
from .launch import Kernel
from .randomness import Dropout, drop, dropout_argument, row_seeds


class Norm(NamedTuple):
    """A LayerNorm or an RMSNorm over the hidden size."""

    weight: Tensor | None  # [H]. Without one, an RMSNorm of the stream has no gain.
    bias: Tensor | None  # [H]
    eps: float
    centred: bool  # LayerNorm; otherwise RMSNorm
    offset: float = 0.0  # The gain is offset + weight.


class Branch(NamedTuple):
    """What is done to a sublayer's summed output before its dropout, and to the stream after."""

    norm: Norm | None = None  # an RMSNorm
    scale: float | None = None
    # The forward pass's input and bias, from which the backward pass makes that norm's input again.
    blocks: Sequence[Tensor] = ()
    bias: Tensor | None = None
    stream_scale: Tensor | None = None  # [1]


UNCHANGED = Branch()


class AddNormGradients(NamedTuple):
    """The gradients that `add_norm_bwd` returns. Those of parameters are left in partial sums."""

    residual: Tensor  # [T, H]
    sums: Tensor | None  # fp32 [1 or 2, P, H]: over P, the norm's weight and bias gradients
    branch_sums: Tensor | None  # fp32 [P, H]: over P, the branch norm's weight gradient


@triton.jit
def _load_row(
    blocks: tl.tuple,
    row: tl.tensor,
    columns: tl.tensor,
    H: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """One row of a matrix that arrives in blocks, as fp32 [BLOCK]."""
    x = tl.zeros(columns.shape, tl.float32)
    for i in tl.static_range(len(blocks)):
        width = H - i * WIDTH if i == len(blocks) - 1 else WIDTH
        mask = (columns >= i * WIDTH) & (columns < i * WIDTH + width)
        x += tl.load(blocks[i] + row * width + (columns - i * WIDTH), mask, 0.0).to(tl.float32)
    return x


@triton.jit
def _load_fp32(ptrs: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(ptrs, mask, 0.0).to(tl.float32)


@triton.jit
def _two_means(a: tl.tensor, b: tl.tensor, H: tl.constexpr) -> tl.tuple:
    """Two rows' means in one exchange between the warps. Those, not memory, set a row's time."""
    return tl.split(tl.sum(tl.join(a, b), 0) / H)


@triton.jit
def _rms_norm(x: tl.tensor, norm: tl.tuple, columns: tl.tensor, H: tl.constexpr) -> tl.tensor:
    rstd = tl.rsqrt(tl.sum(x * x) / H + norm[0])
    if len(norm) == 1:
        normed = x * rstd
    else:
        gain = _load_fp32(norm[1] + columns, columns < H) + norm[2]
        normed = x * (rstd * gain)
    return normed


@triton.jit
def _layer_norm_moments(
    x: tl.tensor,
    wdy: tl.tensor,
    mask: tl.tensor,
    ROUNDED: tl.constexpr,
    H: tl.constexpr,
) -> tl.tuple:
    """Centres x, and returns it with the means of wdy, of its square, and of its product with wdy.

    One exchange can give them all, by differences that lose bits. Far fewer, though, than an x has
    lost that was ROUNDED to 16 bits.
    """
    if ROUNDED:
        all_four = tl.join(tl.join(x, wdy), tl.join(x * x, x * wdy))
        first_moments, second_moments = tl.split(tl.sum(all_four, 0) / H)
        mean, mean_wdy = tl.split(first_moments)
        mean_square, mean_product = tl.split(second_moments)
        x = tl.where(mask, x - mean, 0.0)
        variance = tl.maximum(mean_square - mean * mean, 0.0)
        mean_product = mean_product - mean * mean_wdy
    else:
        mean, mean_wdy = _two_means(x, wdy, H)
        x = tl.where(mask, x - mean, 0.0)
        variance, mean_product = _two_means(x * x, x * wdy, H)
    return x, mean_wdy, variance, mean_product


@triton.jit
def _norm_bwd(
    x: tl.tensor,
    dy: tl.tensor,
    wdy: tl.tensor,  # dy times the gain
    mask: tl.tensor,
    eps: tl.tensor,
    CENTRED: tl.constexpr,
    ROUNDED: tl.constexpr,
    H: tl.constexpr,
) -> tl.tuple:
    """One row's gradients of a norm's input x and of its weight."""
    if CENTRED:
        x, mean_wdy, variance, mean_product = _layer_norm_moments(x, wdy, mask, ROUNDED, H)
        wdy -= mean_wdy
    else:
        variance, mean_product = _two_means(x * x, x * wdy, H)
    rstd = tl.rsqrt(variance + eps)
    dx = (wdy - x * (mean_product * rstd * rstd)) * rstd
    d_weight = dy * x * rstd
    return dx, d_weight


@Kernel
@triton.jit
def _add_norm_fwd_kernel(
    blocks: tl.tuple,  # [T, H]
    bias: tl.tensor,  # [H]
    branch_norm: tl.tuple,
    scale: tl.tensor,
    dropout: tl.tuple,
    residual: tl.tensor,  # [T, H]
    stream_scale: tl.tensor,  # [1]
    joined: tl.tensor,  # [T, H], written
    norm: tl.tuple,
    norm_bias: tl.tensor,  # [H]
    out: tl.tensor,  # [T, H], or None
    fp8_out: tl.tuple,  # [T, H], written instead
    CENTRED: tl.constexpr,
    H: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program takes one row. A step whose argument is None is left out."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    mask = columns < H
    offsets = row * H + columns

    x = _load_row(blocks, row, columns, H, WIDTH)
    if bias is not None:
        x += _load_fp32(bias + columns, mask)
    if branch_norm is not None:
        x = _rms_norm(x, branch_norm, columns, H)
    if scale is not None:
        x *= scale
    if dropout is not None:
        x = drop(x, dropout, row_seeds(dropout, row, 0), columns)
    if residual is not None:
        x += _load_fp32(residual + offsets, mask)
    if stream_scale is not None:
        x *= tl.load(stream_scale).to(tl.float32)
    if joined is not None:
        tl.store(joined + offsets, x, mask)
        # The backward pass sees the rounded value.
        x = x.to(joined.dtype.element_ty).to(tl.float32)

    if norm is not None:
        if CENTRED:
            x = tl.where(mask, x - tl.sum(x) / H, 0.0)
        x = _rms_norm(x, norm, columns, H)
    if norm_bias is not None:
        x += _load_fp32(norm_bias + columns, mask)
    if fp8_out is not None:
        store_fp8_row(fp8_out, row, columns, x, H)
    else:
        tl.store(out + offsets, x, mask)


@Kernel
@triton.jit(do_not_specialize=["T"])
def _add_norm_bwd_kernel(
    d_blocks: tl.tuple,  # [T, H]: the gradient of the forward pass's `out`
    dropout: tl.tuple,
    d_joined: tl.tensor,  # [T, H]
    joined: tl.tensor,  # [T, H]
    norm: tl.tuple,
    stream_scale: tl.tensor,  # [1]
    scale: tl.tensor,
    branch_norm: tl.tuple,
    branch_blocks: tl.tuple,  # [T, H]: the forward pass's input
    bias: tl.tensor,  # [H]
    d_residual: tl.tensor,  # [T, H], written
    out: tl.tensor,  # [T, H], written: the input's gradient
    fp8_out: tl.tuple,  # [T, H], written: the same
    sums: tl.tensor,  # fp32 [1 or 2, P, H], written. None unless the norm has a weight.
    branch_sums: tl.tensor,  # fp32 [P, H], written
    T: tl.tensor,
    CENTRED: tl.constexpr,
    HAS_NORM_BIAS: tl.constexpr,
    H: tl.constexpr,
    WIDTH: tl.constexpr,
    BRANCH_WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """A program takes every P-th row, and keeps its own sums for the norms' parameters."""
    columns = tl.arange(0, BLOCK)
    mask = columns < H
    d_weight = tl.zeros((BLOCK,), tl.float32)
    d_norm_bias = tl.zeros((BLOCK,), tl.float32)
    d_branch_weight = tl.zeros((BLOCK,), tl.float32)
    if norm is not None:
        eps = norm[0]
    if sums is not None:
        weight = tl.load(norm[1] + columns, mask, 0.0)
        offset = norm[2]
    if branch_norm is not None:
        branch_eps, branch_weight_ptr, branch_offset = branch_norm
        branch_weight = tl.load(branch_weight_ptr + columns, mask, 0.0)
    if stream_scale is not None:
        stream_factor = tl.load(stream_scale).to(tl.float32)
    ROUNDED: tl.constexpr = joined.dtype.element_ty != tl.float32

    for index in tl.range(tl.program_id(0), T, tl.num_programs(0), num_stages=STAGES):
        row = tl.cast(index, tl.int64)
        offsets = row * H + columns
        grad = _load_row(d_blocks, row, columns, H, WIDTH)
        if norm is not None:
            x = _load_fp32(joined + offsets, mask)
            wdy = grad
            if sums is not None:
                wdy *= weight.to(tl.float32) + offset
            d_norm_bias += grad
            grad, row_d_weight = _norm_bwd(x, grad, wdy, mask, eps, CENTRED, ROUNDED, H)
            d_weight += row_d_weight
        if d_joined is not None:
            grad += _load_fp32(d_joined + offsets, mask)
        if stream_scale is not None:
            grad *= stream_factor
        if d_residual is not None:
            tl.store(d_residual + offsets, grad, mask)

        if dropout is not None:
            grad = drop(grad, dropout, row_seeds(dropout, row, 0), columns)
        if scale is not None:
            grad *= scale
        if branch_norm is not None:
            x = _load_row(branch_blocks, row, columns, H, BRANCH_WIDTH)
            if bias is not None:
                x += _load_fp32(bias + columns, mask)
            wdy = grad * (branch_weight.to(tl.float32) + branch_offset)
            grad, row_d_weight = _norm_bwd(x, grad, wdy, mask, branch_eps, False, False, H)
            d_branch_weight += row_d_weight
        tl.store(out + offsets, grad, mask)
        if fp8_out is not None:
            store_fp8_row(fp8_out, row, columns, tl.where(mask, grad, 0.0), H)

    if branch_norm is not None:
        tl.store(branch_sums + tl.program_id(0) * H + columns, d_branch_weight, mask)
    if sums is not None:
        tl.store(sums + tl.program_id(0) * H + columns, d_weight, mask)
        if HAS_NORM_BIAS:
            bias_row = tl.num_programs(0) + tl.program_id(0)
            tl.store(sums + bias_row * H + columns, d_norm_bias, mask)


def _norm_argument(norm: Norm | None) -> tuple[float] | tuple[float, Tensor, float] | None:
    if norm is None:
        return None
    return (norm.eps,) if norm.weight is None else (norm.eps, norm.weight, norm.offset)


def add_norm_fwd(
    blocks: Sequence[Tensor],
    out: Tensor | Fp8Tensor,
    bias: Tensor | None = None,
    dropout: Dropout | None = None,
    residual: Tensor | None = None,
    joined: Tensor | None = None,
    norm: Norm | None = None,
    branch: Branch = UNCHANGED,
) -> None:
    """Writes `joined` and `out`, each [T, H], from the [T, H] input in `blocks`."""
    T, width = blocks[0].shape
    H = sum(each.shape[1] for each in blocks)
    padded = cards.next_power_of_2(H)
    fp8_out = out if isinstance(out, Fp8Tensor) else None
    _add_norm_fwd_kernel[(T,)](
        tuple(blocks),
        bias,
        _norm_argument(branch.norm),
        branch.scale,
        dropout_argument(dropout),
        residual,
        branch.stream_scale,
        joined,
        _norm_argument(norm),
        norm.bias if norm else None,
        out if fp8_out is None else None,
        fp8_row_argument(fp8_out),
        norm.centred if norm else False,
        H,
        width,
        padded,
        num_warps=cards.of(blocks[0].device).warps(min(padded // 32, 512)),
    )


def add_norm_bwd(
    d_blocks: Sequence[Tensor],
    out: Tensor,
    joined: Tensor,
    dropout: Dropout | None = None,
    d_joined: Tensor | None = None,
    norm: Norm | None = None,
    branch: Branch = UNCHANGED,
    fp8: Fp8Tensor | None = None,
) -> AddNormGradients:
    """Writes the input's gradient to `out` and `fp8`. All the matrices are [T, H]."""
    T, H = out.shape
    padded = cards.next_power_of_2(H)
    card = cards.of(out.device)
    programs = min(cards.ceil_div(T, 8), card.sms * max(8192 // padded, 1))
    has_norm_bias = norm is not None and norm.bias is not None

    branch_is_identity = dropout is None and branch.norm is None and branch.scale is None
    d_residual = None
    if not branch_is_identity or out.dtype != joined.dtype:
        d_residual = torch.empty_like(joined)
    sums = None
    if norm is not None and norm.weight is not None:
        sums = out.new_empty(2 if has_norm_bias else 1, programs, H, dtype=torch.float32)
    branch_sums = None
    if branch.norm is not None:
        branch_sums = out.new_empty(programs, H, dtype=torch.float32)

    # Prefetched rows wait in shared memory, of which a program keeps under 96 KiB.
    block_count = len(d_blocks) + len(branch.blocks)
    row_bytes = padded * (block_count * out.itemsize + 2 * joined.itemsize)
    rows_ahead = min(96 * 1024 // row_bytes, 2) if card.tma else 0

    width = d_blocks[0].shape[1]
    branch_width = branch.blocks[0].shape[1] if branch.blocks else width
    _add_norm_bwd_kernel[(programs,)](
        tuple(d_blocks),
        dropout_argument(dropout),
        d_joined,
        joined,
        _norm_argument(norm),
        branch.stream_scale,
        branch.scale,
        _norm_argument(branch.norm),
        tuple(branch.blocks) if branch.blocks else None,
        branch.bias,
        d_residual,
        out,
        fp8_row_argument(fp8),
        sums,
        branch_sums,
        T,
        norm.centred if norm else False,
        has_norm_bias,
        H,
        width,
        branch_width,
        padded,
        1 + rows_ahead,
        num_warps=card.warps(padded // 16),
    )
    return AddNormGradients(out if d_residual is None else d_residual, sums, branch_sums)
