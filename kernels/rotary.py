"""Rotary embedding, after an optional RMSNorm, in place on the queries and keys of packed rows.

A norm over all heads needs a sum from other ranks. So each direction first has `qk_norm_sums`,
whose result is summed over them. A KV head that several ranks hold counts in the first of them,
which is the only one whose `HeadLayout.group_offset` is 0. The references are in
rotary_reference.py. For most models the forward pass runs inside the QKV matmul instead: see
rotary_epilogue.py.

A key's program also takes any `ValueStep` for its head. If the keys have a tail (see heads.py),
that is the only key, and a head here is only the last `tail_size` columns.

Shapes:
    T         rows
    H, KV, D  the query heads, the KV heads and the head size. QK is H + KV.
    packed    [T, (H + 2 KV) * D]
    HALF      D / 2, and BLOCK that rounded up to a power of two
    PAIRS     how many of a head's HALF pairs of columns rotate

The kernel holds ROWS rows of a head as two [ROWS, BLOCK] tiles, x and y: the pairs' two members.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import cards
from .heads import HeadLayout
from .launch import Kernel

ROWS = 16


class CosSin(NamedTuple):
    """The rows' angles. A head's first 2 * PAIRS columns rotate, and the others stay."""

    table: Tensor  # fp32 [T, 2 * PAIRS]: the cosines, then the sines
    interleaved: bool = False  # A pair is two neighbours; otherwise it has a column in each half.


class HeadNorm(NamedTuple):
    """An RMSNorm of the queries and of the keys: over each head, or with `widths` over all."""

    query_weight: Tensor  # [D], or over all heads this rank's [H * D]
    key_weight: Tensor  # [D], or [KV * D]
    eps: float
    raw: Tensor  # [T, QK * D]: the forward pass leaves the norm's input here
    offset: float = 0.0  # The gain is offset + weight.
    widths: tuple[int, int] | None = None  # of all ranks' queries, and of their keys
    squares: Tensor | None = None  # fp32 [2, T]: the forward `qk_norm_sums`, summed over the ranks
    dots: Tensor | None = None  # fp32 [2, T]: the backward ones


class ValueStep(NamedTuple):
    """What is done to the values: a copy from the keys, then an RMSNorm of each with no gain."""

    from_keys: bool  # as they are before their norm. Backward, the keys gain the values' gradient.
    eps: float | None = None  # None for no norm
    rstd: Tensor | None = None  # fp32 [T, KV]: the forward pass leaves the reciprocal RMS here
    packed: Tensor | None = (
        None  # for the norm's gradient: the forward result, with the same stride
    )


_NO_NORM = (None,) * len(HeadNorm._fields)
_NO_VALUES = (None,) * len(ValueStep._fields)


def cos_sin(position: Tensor, frequencies: Tensor) -> Tensor:
    """`CosSin.table` for positions [T] and frequencies [PAIRS]."""
    angles = position[:, None].float() * frequencies
    return torch.cat([angles.cos(), angles.sin()], 1)


@triton.jit
def _pair_columns(HALF: tl.constexpr, PAIRS: tl.constexpr, BLOCK: tl.constexpr) -> tl.tuple:
    """The [1, BLOCK] columns of x and of y, if those are not neighbours.

    The columns that do not rotate are paired up too.
    """
    pair = tl.arange(0, BLOCK)[None, :]
    if PAIRS == HALF or PAIRS == 0:
        return pair, pair + HALF
    else:
        first = tl.where(pair < PAIRS, pair, pair + PAIRS)
        second = tl.where(pair < PAIRS, pair + PAIRS, pair + HALF)
        return first, second


@triton.jit
def _load_pairs(head_ptrs: tl.tensor, row_mask: tl.tensor, LAYOUT: tl.constexpr) -> tl.tuple:
    """x and y in fp32, from a column of pointers to heads."""
    HALF: tl.constexpr = LAYOUT[0]
    PAIRS: tl.constexpr = LAYOUT[1]
    BLOCK: tl.constexpr = LAYOUT[2]
    INTERLEAVED: tl.constexpr = LAYOUT[3]
    if INTERLEAVED:
        columns = tl.arange(0, 2 * BLOCK)[None, :]
        head = tl.load(head_ptrs + columns, row_mask & (columns < 2 * HALF), 0.0).to(tl.float32)
        return tl.split(head.reshape(head_ptrs.shape[0], BLOCK, 2))
    else:
        first, second = _pair_columns(HALF, PAIRS, BLOCK)
        mask = row_mask & (tl.arange(0, BLOCK)[None, :] < HALF)
        x = tl.load(head_ptrs + first, mask, 0.0).to(tl.float32)
        y = tl.load(head_ptrs + second, mask, 0.0).to(tl.float32)
        return x, y


@triton.jit
def _store_pairs(
    head_ptrs: tl.tensor,
    row_mask: tl.tensor,
    x: tl.tensor,
    y: tl.tensor,
    LAYOUT: tl.constexpr,
) -> None:
    HALF: tl.constexpr = LAYOUT[0]
    PAIRS: tl.constexpr = LAYOUT[1]
    BLOCK: tl.constexpr = LAYOUT[2]
    INTERLEAVED: tl.constexpr = LAYOUT[3]
    if INTERLEAVED:
        columns = tl.arange(0, 2 * BLOCK)[None, :]
        tl.store(head_ptrs + columns, tl.interleave(x, y), row_mask & (columns < 2 * HALF))
    else:
        first, second = _pair_columns(HALF, PAIRS, BLOCK)
        mask = row_mask & (tl.arange(0, BLOCK)[None, :] < HALF)
        tl.store(head_ptrs + first, x, mask)
        tl.store(head_ptrs + second, y, mask)


@triton.jit
def _rotate(x: tl.tensor, y: tl.tensor, cos: tl.tensor, sin: tl.tensor) -> tl.tuple:
    return x * cos - y * sin, y * cos + x * sin


@triton.jit
def _rotate_back(x: tl.tensor, y: tl.tensor, cos: tl.tensor, sin: tl.tensor) -> tl.tuple:
    return x * cos + y * sin, y * cos - x * sin


@triton.jit
def _plain_norm_bwd(
    x: tl.tensor,
    y: tl.tensor,
    normed: tl.tuple,
    rstd: tl.tensor,
    HALF: tl.constexpr,
) -> tl.tuple:
    """The gradient of the input of an RMSNorm with no gain, from that of its result `normed`."""
    u, v = normed
    mean_dot = tl.sum(x * u + y * v, 1, keep_dims=True) / (2 * HALF)
    return (x - u * mean_dot) * rstd, (y - v * mean_dot) * rstd


@Kernel
@triton.jit(do_not_specialize=["T", "H", "uncounted_head"])
def _apply_rotary_kernel(
    packed: tl.tensor,  # [T, (H + 2 KV) * D], or in the backward pass its gradient
    table: tl.tensor,  # fp32 [T, 2 * PAIRS], or None
    query_weight: tl.tensor,  # This and the next seven are a `HeadNorm`, or all None.
    key_weight: tl.tensor,
    eps: tl.tensor,
    raw: tl.tensor,
    offset: tl.tensor,
    widths: tl.tuple,
    squares: tl.tensor,
    dots: tl.tensor,
    FROM_KEYS: tl.constexpr,  # This and the next three are a `ValueStep`, or all None.
    value_eps: tl.tensor,
    value_rstd: tl.tensor,
    forward_packed: tl.tensor,
    weight_sums: tl.tensor,  # fp32, written, or None: see `split_weight_sums`
    head_sums: tl.tensor,  # fp32 [QK, T] or None. If it is given, nothing else is written.
    T: tl.tensor,
    H: tl.tensor,
    uncounted_head: tl.tensor,  # the key head that counts in another rank, or -1
    stride: tl.tensor,
    HALF: tl.constexpr,
    PAIRS: tl.constexpr,
    BLOCK: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    ROWS: tl.constexpr,
    BACKWARD: tl.constexpr,
    QK: tl.constexpr,
    KV: tl.constexpr,
    QUERY_SIZE: tl.constexpr,
    TAIL_COLUMN: tl.constexpr,  # where the keys' tail begins, or 0 if they have none
) -> None:
    """A program takes ROWS rows of one head: the norm and then the rotation, or back again."""
    LAYOUT: tl.constexpr = (HALF, PAIRS, BLOCK, INTERLEAVED)
    row_block = tl.program_id(0) // QK
    head = tl.program_id(0) % QK
    rows = (row_block * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    one_row = tl.zeros((1, 1), tl.int32)  # makes a pointer a column of one
    row_mask = rows < T
    is_key = head >= H
    column = head * 2 * HALF
    if TAIL_COLUMN:
        column = tl.where(is_key, TAIL_COLUMN, (head + 1) * QUERY_SIZE - 2 * HALF)
    head_ptrs = packed + rows * stride + column
    x, y = _load_pairs(head_ptrs, row_mask, LAYOUT)

    if FROM_KEYS is not None:
        # (a, b) is the key's value, or its gradient. A query's program has none, and holds zeros.
        value_mask = row_mask & is_key
        value_offsets = rows * stride + column + KV * 2 * HALF
        if FROM_KEYS and not BACKWARD:
            a = x
            b = y
        else:
            a, b = _load_pairs(packed + value_offsets, value_mask, LAYOUT)
        if value_rstd is not None:
            rstd_ptrs = value_rstd + rows * KV + (head - H)
            if BACKWARD:
                normed = _load_pairs(forward_packed + value_offsets, value_mask, LAYOUT)
                a, b = _plain_norm_bwd(a, b, normed, tl.load(rstd_ptrs, value_mask, 0.0), HALF)
            else:
                factor = tl.rsqrt(tl.sum(a * a + b * b, 1, keep_dims=True) / (2 * HALF) + value_eps)
                tl.store(rstd_ptrs, factor, value_mask)
                a *= factor
                b *= factor

    if table is not None:
        pairs = tl.arange(0, BLOCK)[None, :]
        cos_ptrs = table + rows * 2 * PAIRS + pairs
        rotates = row_mask & (pairs < PAIRS)
        cos = tl.load(cos_ptrs, rotates, 1.0)
        sin = tl.load(cos_ptrs + PAIRS, rotates, 0.0)
        if BACKWARD:
            x, y = _rotate_back(x, y, cos, sin)

    if raw is not None:
        # The norm's gain, its input (u, v), and that input's reciprocal RMS.
        weight_ptr = (key_weight if is_key else query_weight) + one_row
        raw_ptrs = raw + (rows * QK + head) * 2 * HALF
        if widths is not None:
            weight_ptr += tl.where(is_key, head - H, head) * 2 * HALF
            width = tl.where(is_key, widths[1], widths[0])
            sum_offsets = is_key.to(tl.int32) * T + rows
        gain_x, gain_y = _load_pairs(weight_ptr, one_row == 0, LAYOUT)
        gain_x += offset
        gain_y += offset
        if BACKWARD:
            u, v = _load_pairs(raw_ptrs, row_mask, LAYOUT)
        else:
            u = x
            v = y
        sum_of_squares = tl.sum(u * u + v * v, 1, keep_dims=True)
        if squares is None:
            mean_square = sum_of_squares / (2 * HALF)
        else:
            mean_square = tl.load(squares + sum_offsets, row_mask, 1.0) / width
        rstd = tl.rsqrt(mean_square + eps)

        if BACKWARD:
            u *= rstd
            v *= rstd
            if weight_sums is not None:
                if widths is None:
                    sums_row = head * tl.cdiv(T, ROWS) + row_block
                else:
                    sums_row = row_block * QK + head
                sums_ptr = weight_sums + sums_row.to(tl.int64) * 2 * HALF + one_row
                d_gain_x = tl.sum(x * u, 0, keep_dims=True)
                d_gain_y = tl.sum(y * v, 0, keep_dims=True)
                _store_pairs(sums_ptr, one_row == 0, d_gain_x, d_gain_y, LAYOUT)
            x *= gain_x
            y *= gain_y
            head_sum = tl.sum(x * u + y * v, 1, keep_dims=True)
            if dots is None:
                mean_dot = head_sum / (2 * HALF)
            else:
                dot_ptrs = dots + sum_offsets
                mean_dot = tl.load(dot_ptrs, row_mask & (head != uncounted_head), 0.0) / width
            x = (x - u * mean_dot) * rstd
            y = (y - v * mean_dot) * rstd
        else:
            if head_sums is None:
                _store_pairs(raw_ptrs, row_mask, u, v, LAYOUT)
            head_sum = tl.where(head == uncounted_head, 0.0, sum_of_squares)
            x = u * rstd * gain_x
            y = v * rstd * gain_y

    if head_sums is not None:
        tl.store(head_sums + head * T + rows, head_sum, row_mask)
    else:
        if table is not None and not BACKWARD:
            x, y = _rotate(x, y, cos, sin)
        if FROM_KEYS and BACKWARD:
            x += a
            y += b
        # In place: a thread that shares an element with another must have read it first.
        tl.debug_barrier()
        _store_pairs(head_ptrs, row_mask, x, y, LAYOUT)
        if FROM_KEYS is not None and not (FROM_KEYS and BACKWARD):
            _store_pairs(packed + value_offsets, value_mask, a, b, LAYOUT)


def _launch(
    packed: Tensor,
    angles: CosSin | None,
    heads: HeadLayout,
    norm: HeadNorm | None,
    backward: bool,
    values: ValueStep | None = None,
    weight_sums: Tensor | None = None,
    head_sums: Tensor | None = None,
) -> None:
    T = len(packed)
    QK = heads.queries + (1 if heads.tail_size else heads.kv_count)
    half = (heads.tail_size or heads.size) // 2
    pairs = angles.table.shape[1] // 2 if angles else 0
    norm_arguments = _NO_NORM if norm is None else norm
    uncounted_head = heads.queries if heads.group_offset else -1
    _apply_rotary_kernel[(cards.ceil_div(T, ROWS) * QK,)](
        packed,
        angles.table if angles else None,
        *norm_arguments,
        *(_NO_VALUES if values is None else values),
        weight_sums,
        head_sums,
        T,
        heads.queries,
        uncounted_head,
        packed.stride(0),
        half,
        pairs,
        cards.next_power_of_2(half),
        angles.interleaved if angles else False,
        ROWS,
        backward,
        QK,
        heads.kv_count if values else 0,
        heads.size,
        heads.width - heads.tail_size if heads.tail_size else 0,
        num_warps=4 if half <= 128 else 8,
    )


def sum_over_heads(head_sums: Tensor, heads: HeadLayout) -> Tensor:
    """[QK, T] summed to [2, T]: over the query heads, and over the key heads."""
    of_queries, of_keys = head_sums.split([heads.queries, heads.kv_count])
    return torch.stack([of_queries.sum(0), of_keys.sum(0)])


def split_weight_sums(sums: Tensor, heads: HeadLayout, norm: HeadNorm) -> tuple[Tensor, ...]:
    """Two matrices whose column sums are the gradients of the query weight and the key weight.

    `sums` is [any, QK, D] for a norm over all heads, and otherwise [QK, any, D].
    """
    head_dim = 1 if norm.widths else 0
    parts = sums.split([heads.queries, heads.kv_count], head_dim)
    return tuple(part.flatten(head_dim, head_dim + 1) for part in parts)


def qk_norm_sums(
    packed: Tensor,
    angles: CosSin | None,
    heads: HeadLayout,
    norm: HeadNorm,
    backward: bool = False,
) -> Tensor:
    """This rank's fp32 [2, T] part of the norm's sums, from packed [T, (H + 2 KV) * D]."""
    QK = heads.queries + heads.kv_count
    head_sums = packed.new_empty(QK, len(packed), dtype=torch.float32)
    _launch(packed, angles, heads, norm, backward, head_sums=head_sums)
    return sum_over_heads(head_sums, heads)


def apply_rotary(
    packed: Tensor,
    angles: CosSin | None,
    heads: HeadLayout,
    norm: HeadNorm | None = None,
    backward: bool = False,
    values: ValueStep | None = None,
) -> tuple[Tensor, ...] | None:
    """Normalises and rotates the queries and keys of packed [T, (H + 2 KV) * D], in place."""
    if norm is None or not backward:
        _launch(packed, angles, heads, norm, backward, values)
        return None
    QK = heads.queries + heads.kv_count
    row_blocks = cards.ceil_div(len(packed), ROWS)
    shape = (row_blocks, QK, heads.size) if norm.widths else (QK, row_blocks, heads.size)
    sums = packed.new_empty(shape, dtype=torch.float32)
    _launch(packed, angles, heads, norm, backward, values, weight_sums=sums)
    return split_weight_sums(sums, heads, norm)
