"""DeltaNet's causal convolution of queries, keys and values, with its activation and L2 norms.

A tap reads nothing from before its row's document. The first rows' taps reach into the rows that
the chunk before has left, which count as rows 1 - W to -1.

The shapes are those of delta_heads.py and delta_blocks.py, and:
    qkv   [2 HK + HV, N, B, D]: the queries' heads, with length K ** -0.5; the keys', with length 1;
          and the values'
    taps  fp32 [W, C]
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import cards
from .activations import value_and_slope
from .delta_blocks import Blocks, head_column, tile
from .delta_heads import L2_EPS, Carry
from .launch import Kernel
from .operands import pointer_operand

ROWS = 16  # that a program holds at a time
SUMMED_ROWS = 128  # in one term of the weight's gradient
_L2_EPS = tl.constexpr(L2_EPS)


@triton.jit
def _locate_head(
    columns: tl.tuple,
    HK: tl.tensor,
    G: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    D: tl.constexpr,
) -> tl.tuple:
    """A program's head of `qkv`, with its [1, D] columns of `projected`, channels and mask."""
    head = tl.program_id(0) % (HK * (2 + G))
    is_value = head >= 2 * HK
    value_head = head - 2 * HK
    of_query = head_column(columns[0], head, 1, K)
    of_key = head_column(columns[1], head - HK, 1, K)
    of_value = head_column(columns[2], value_head, G, V)
    column = tl.where(is_value, of_value, tl.where(head < HK, of_query, of_key))
    channel = tl.where(is_value, 2 * HK * K + value_head * V, head * K)
    index = tl.arange(0, D)[None, :]
    return head, column + index, channel + index, index < tl.where(is_value, V, K)


@triton.jit
def _load_rows(
    source: tl.tuple,
    rows: tl.tensor,
    wanted: tl.tensor,
    columns: tl.tensor,
    mask: tl.tensor,
    other: tl.tensor,
) -> tl.tensor:
    """An operand's rows [R] where they are `wanted`, at [1, D] columns; elsewhere `other`."""
    ptrs = source[0] + rows.to(tl.int64)[:, None] * source[3] + columns
    return tl.load(ptrs, wanted[:, None] & mask, other)


@triton.jit
def _store_rows(
    target: tl.tuple,
    rows: tl.tensor,
    columns: tl.tensor,
    mask: tl.tensor,
    values: tl.tensor,
) -> None:
    """Stores those of rows [R] that the operand has."""
    ptrs = target[0] + rows.to(tl.int64)[:, None] * target[3] + columns
    tl.store(ptrs, values, ((rows >= 0) & (rows < target[1]))[:, None] & mask)


@triton.jit
def _load_taps(
    taps: tl.tensor,
    channels: tl.tensor,
    mask: tl.tensor,
    C: tl.tensor,
    W: tl.constexpr,
) -> tl.tuple:
    """The head's [1, D] weights, for the row itself and then for each earlier one."""
    weights: tl.tuple = ()
    for back in tl.static_range(W):
        weights += (tl.load(taps + (W - 1 - back) * C + channels, mask, 0.0),)
    return weights


@triton.jit
def _convolve(
    projected: tl.tuple,
    earlier: tl.tuple,
    start: tl.tensor,
    weights: tl.tuple,
    rows: tl.tensor,
    columns: tl.tensor,
    mask: tl.tensor,
    W: tl.constexpr,
) -> tl.tuple:
    """The fp32 convolution at rows [R], and the tile that each of `weights` multiplied."""
    exists = rows < projected[1]
    first = tl.load(start + rows, exists, 0)
    total = tl.zeros((rows.shape[0], columns.shape[1]), tl.float32)
    inputs: tl.tuple = ()
    for back in tl.static_range(W):
        taken = rows - back
        seen = exists & (taken >= first)
        x = _load_rows(projected, taken, seen & (taken >= 0), columns, mask, 0.0)
        # Triton would not vectorise one load through a choice of two pointers.
        if back > 0:
            x = _load_rows(earlier, taken + W - 1, seen & (taken < 0), columns, mask, x)
        total += x.to(tl.float32) * weights[back]
        inputs += (x,)
    return total, inputs


@triton.jit
def _length_factors(y: tl.tensor, head: tl.tensor, HK: tl.tensor, K: tl.constexpr) -> tl.tuple:
    """The [R, 1] reciprocals of the rows' lengths, and what the head's rows are multiplied by."""
    reciprocal = tl.rsqrt(tl.sum(y * y, 1, keep_dims=True) + _L2_EPS)
    return reciprocal, tl.where(head < 2 * HK, reciprocal * tl.where(head < HK, K**-0.5, 1.0), 1.0)


@Kernel
@triton.jit(do_not_specialize=["HK"])
def _short_conv_fwd_kernel(
    projected: tl.tuple,
    earlier: tl.tuple,  # [W - 1, width]
    start: tl.tensor,  # [S]
    taps: tl.tensor,
    qkv: tl.tensor,  # written
    head_rows: tl.tensor,  # N B
    columns: tl.tuple,  # `DeltaHeads.columns` of q, k and v
    HK: tl.tensor,
    G: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    W: tl.constexpr,
    D: tl.constexpr,
    FUNCTION: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """A program takes ROWS rows of one head."""
    head, own_columns, channels, mask = _locate_head(columns, HK, G, K, V, D)
    row = tl.program_id(0) // (HK * (2 + G)) * ROWS
    rows = row + tl.arange(0, ROWS)
    C = HK * (2 * K + G * V)
    weights = _load_taps(taps, channels, mask, C, W)
    pre, _ = _convolve(projected, earlier, start, weights, rows, own_columns, mask, W)
    y, _ = value_and_slope(pre, FUNCTION, False)
    _, factor = _length_factors(y, head, HK, K)
    tl.store(qkv + (head.to(tl.int64) * head_rows + row) * D + tile(ROWS, D, D), y * factor)


@Kernel
@triton.jit(do_not_specialize=["HK"])
def _short_conv_activation_bwd_kernel(
    projected: tl.tuple,
    earlier: tl.tuple,
    start: tl.tensor,
    taps: tl.tensor,
    d_qkv: tl.tensor,  # [3 HV, N, B, D]: a key head's gradient is the sum over its value heads
    d_pre: tl.tensor,  # like `qkv`, written: the gradient of the convolution's result
    weight_sums: tl.tensor,  # fp32 [any, C, W], written
    head_rows: tl.tensor,
    columns: tl.tuple,
    HK: tl.tensor,
    G: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    W: tl.constexpr,
    D: tl.constexpr,
    FUNCTION: tl.constexpr,
    ROWS: tl.constexpr,
    SUMMED_ROWS: tl.constexpr,
) -> None:
    """A program takes SUMMED_ROWS rows of one head, and convolves them again."""
    head, own_columns, channels, mask = _locate_head(columns, HK, G, K, V, D)
    term = tl.program_id(0) // (HK * (2 + G))
    is_value = head >= 2 * HK
    first_source = tl.where(is_value, head + 2 * HK * (G - 1), head * G).to(tl.int64)
    C = HK * (2 * K + G * V)
    weights = _load_taps(taps, channels, mask, C, W)

    sums = (tl.zeros((ROWS, D), tl.float32),) * W
    for row in range(term * SUMMED_ROWS, tl.minimum((term + 1) * SUMMED_ROWS, head_rows), ROWS):
        rows = row + tl.arange(0, ROWS)
        pre, inputs = _convolve(projected, earlier, start, weights, rows, own_columns, mask, W)
        dy = tl.zeros((ROWS, D), tl.float32)
        for source in tl.static_range(G):
            ptrs = d_qkv + ((first_source + source) * head_rows + row) * D + tile(ROWS, D, D)
            dy += tl.load(ptrs, ~is_value | (source == 0), 0.0).to(tl.float32)

        y, slope = value_and_slope(pre, FUNCTION, False)
        reciprocal, factor = _length_factors(y, head, HK, K)
        along = tl.sum(dy * y, 1, keep_dims=True) * reciprocal * reciprocal
        gradient = (dy - y * tl.where(is_value, 0.0, along)) * factor * slope
        tl.store(d_pre + (head.to(tl.int64) * head_rows + row) * D + tile(ROWS, D, D), gradient)
        new_sums: tl.tuple = ()
        for back in tl.static_range(W):
            new_sums += (sums[back] + gradient * inputs[back].to(tl.float32),)
        sums = new_sums

    for back in tl.static_range(W):
        ptrs = weight_sums + (term.to(tl.int64) * C + channels) * W + W - 1 - back
        tl.store(ptrs, tl.sum(sums[back], 0, keep_dims=True), mask)


@Kernel
@triton.jit(do_not_specialize=["HK"])
def _short_conv_input_bwd_kernel(
    d_pre: tl.tensor,
    d_last: tl.tuple,  # [W - 1, width]: what later chunks add to the last rows' gradient
    start: tl.tensor,
    taps: tl.tensor,
    d_projected: tl.tuple,  # q's, k's and v's columns are written,
    d_earlier: tl.tuple,  # and likewise those of the rows before
    head_rows: tl.tensor,
    columns: tl.tuple,
    HK: tl.tensor,
    G: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    W: tl.constexpr,
    D: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """A program takes ROWS rows of one head. The first program's begin at row 1 - W."""
    S = d_projected[1]
    head, own_columns, channels, mask = _locate_head(columns, HK, G, K, V, D)
    rows = tl.program_id(0) // (HK * (2 + G)) * ROWS + tl.arange(0, ROWS) + 1 - W
    C = HK * (2 * K + G * V)
    weights = _load_taps(taps, channels, mask, C, W)

    in_last = rows - (S + 1 - W)
    is_last = (in_last >= 0) & (rows < S)
    total = _load_rows(d_last, in_last, is_last, own_columns, mask, 0.0).to(tl.float32)
    for back in tl.static_range(W):
        readers = rows + back
        exists = (readers >= 0) & (readers < S)
        reads = exists & (tl.load(start + readers, exists, 0) <= rows)
        ptrs = d_pre + (head.to(tl.int64) * head_rows + readers)[:, None] * D + tl.arange(0, D)
        total += tl.load(ptrs, reads[:, None], 0.0).to(tl.float32) * weights[back]
    _store_rows(d_projected, rows, own_columns, mask, total)
    _store_rows(d_earlier, rows + W - 1, own_columns, mask, total)


def taps_of(weight: Tensor) -> Tensor:
    """`taps`, from a weight [C, 1, W]."""
    return weight[:, 0].T.to(torch.float32, memory_format=torch.contiguous_format, copy=True)


def _layout(blocks: Blocks) -> tuple[object, ...]:
    """The arguments from `head_rows` to D."""
    heads = blocks.heads
    sizes = (heads.group, heads.key_size, heads.value_size, heads.conv_size, blocks.D)
    return blocks.N * blocks.tiles.block, heads.columns[:3], heads.key_heads, *sizes


def _grid(blocks: Blocks, rows: int, step: int) -> tuple[int]:
    return (cards.ceil_div(rows, step) * blocks.heads.key_heads * (2 + blocks.heads.group),)


def short_conv_fwd(
    blocks: Blocks,
    projected: Tensor,
    carry: Carry,
    start: Tensor,
    taps: Tensor,
) -> Tensor:
    """Returns `qkv`."""
    heads = blocks.heads
    qkv = blocks.empty(2 * heads.key_heads + heads.value_heads)
    _short_conv_fwd_kernel[_grid(blocks, blocks.N * blocks.tiles.block, ROWS)](
        pointer_operand(projected),
        pointer_operand(carry.rows),
        start,
        taps,
        qkv,
        *_layout(blocks),
        heads.activation,
        ROWS,
    )
    return qkv


def short_conv_bwd(
    blocks: Blocks,
    projected: Tensor,
    carry: Carry,
    start: Tensor,
    taps: Tensor,
    d_qkv: Tensor,
    d_last: Tensor,
    d_projected: Tensor,
    d_earlier: Tensor,
) -> Tensor:
    """Writes the convolved columns of the last two arguments. Returns the weight's terms."""
    heads = blocks.heads
    d_pre = blocks.empty(2 * heads.key_heads + heads.value_heads)
    weight_sums = taps.new_empty(cards.ceil_div(blocks.rows, SUMMED_ROWS), taps.numel())
    _short_conv_activation_bwd_kernel[_grid(blocks, blocks.rows, SUMMED_ROWS)](
        pointer_operand(projected),
        pointer_operand(carry.rows),
        start,
        taps,
        d_qkv,
        d_pre,
        weight_sums,
        *_layout(blocks),
        heads.activation,
        ROWS // projected.itemsize,  # Its sums take registers.
        SUMMED_ROWS,
    )
    _short_conv_input_bwd_kernel[_grid(blocks, blocks.rows + heads.conv_size - 1, ROWS)](
        d_pre,
        pointer_operand(d_last),
        start,
        taps,
        pointer_operand(d_projected),
        pointer_operand(d_earlier),
        *_layout(blocks),
        ROWS,
    )
    return weight_sums
