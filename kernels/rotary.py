"""Rotary embedding, after an optional RMSNorm, in place on the queries and keys of packed rows.

A norm over all heads needs a sum from other ranks. So each direction first has `measure`, whose result is summed over
them. A KV head that several ranks hold counts in the first of them, which is the only one whose `HeadLayout.phase` is 0.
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
    """Pairs of a head's first columns turn, as many as the table is wide; the others stay."""

    table: Tensor  # fp32 [rows, turned columns]: the cosines, then the sines
    interleaved: bool = False  # A pair is two neighbours; otherwise it has a column in each half.


class HeadNorm(NamedTuple):
    """Of each head, with one head's weights. With `widths` it is over all heads, and the weights are these heads'."""

    query_weight: Tensor
    key_weight: Tensor
    eps: float
    raw: Tensor  # [rows, (heads + kv_heads) * size]: the forward pass leaves the norm's input here
    offset: float = 0.0  # The gain is offset + weight.
    widths: tuple[int, int] | None = None  # of all queries, and of all keys
    squares: Tensor | None = None  # `measure`'s result, summed over the ranks: forward,
    dots: Tensor | None = None  # and backward


def cos_sin(position: Tensor, frequencies: Tensor) -> Tensor:
    angles = position[:, None].float() * frequencies
    return torch.cat([angles.cos(), angles.sin()], 1)


@triton.jit
def _columns(HALF: tl.constexpr, PAIRS: tl.constexpr, BLOCK: tl.constexpr) -> tl.tuple:
    """Of each pair's two members, if they are not neighbours. The columns that stay are paired up too."""
    pair = tl.arange(0, BLOCK)[None, :]
    if PAIRS == HALF or PAIRS == 0:
        return pair, pair + HALF
    else:
        return tl.where(pair < PAIRS, pair, pair + PAIRS), tl.where(
            pair < PAIRS, pair + PAIRS, pair + HALF
        )


@triton.jit
def _load(at: tl.tensor, real: tl.tensor, LAYOUT: tl.constexpr) -> tl.tuple:
    """The members of each pair, from a column of pointers to heads."""
    HALF: tl.constexpr = LAYOUT[0]
    BLOCK: tl.constexpr = LAYOUT[2]
    if LAYOUT[3]:
        columns = tl.arange(0, 2 * BLOCK)[None, :]
        head = tl.load(at + columns, real & (columns < 2 * HALF), 0.0).to(tl.float32)
        return tl.split(head.reshape(at.shape[0], BLOCK, 2))
    else:
        first, second = _columns(HALF, LAYOUT[1], BLOCK)
        inside = real & (tl.arange(0, BLOCK)[None, :] < HALF)
        return tl.load(at + first, inside, 0.0).to(tl.float32), tl.load(
            at + second, inside, 0.0
        ).to(tl.float32)


@triton.jit
def _store(
    at: tl.tensor, real: tl.tensor, x: tl.tensor, y: tl.tensor, LAYOUT: tl.constexpr
) -> None:
    HALF: tl.constexpr = LAYOUT[0]
    BLOCK: tl.constexpr = LAYOUT[2]
    if LAYOUT[3]:
        columns = tl.arange(0, 2 * BLOCK)[None, :]
        tl.store(at + columns, tl.interleave(x, y), real & (columns < 2 * HALF))
    else:
        first, second = _columns(HALF, LAYOUT[1], BLOCK)
        inside = real & (tl.arange(0, BLOCK)[None, :] < HALF)
        tl.store(at + first, x, inside)
        tl.store(at + second, y, inside)


@Kernel
@triton.jit(do_not_specialize=["count", "heads", "foreign"])
def _apply_rotary_kernel(
    packed: tl.tensor,
    table: tl.tensor,
    query_weight: tl.tensor,
    key_weight: tl.tensor,
    eps: tl.tensor,
    raw: tl.tensor,
    offset: tl.tensor,
    widths: tl.tuple,
    squares: tl.tensor,
    dots: tl.tensor,
    sums: tl.tensor,
    measured: tl.tensor,
    count: tl.tensor,
    heads: tl.tensor,
    foreign: tl.tensor,
    stride: tl.tensor,
    HALF: tl.constexpr,
    PAIRS: tl.constexpr,
    BLOCK: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    ROWS: tl.constexpr,
    BACKWARD: tl.constexpr,
    TURNED: tl.constexpr,
) -> None:
    """With `measured` it stores only that. `foreign` is the head that counts in another rank, or -1."""
    LAYOUT: tl.constexpr = (HALF, PAIRS, BLOCK, INTERLEAVED)
    block, head = tl.program_id(0) // TURNED, tl.program_id(0) % TURNED
    rows, one = (
        (block * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None],
        tl.zeros((1, 1), tl.int32),
    )
    real, at, is_key = rows < count, packed + rows * stride + head * 2 * HALF, head >= heads
    x, y = _load(at, real, LAYOUT)
    if table is not None:
        pairs = tl.arange(0, BLOCK)[None, :]
        angle, turning = table + rows * 2 * PAIRS + pairs, real & (pairs < PAIRS)
        cos, sin = tl.load(angle, turning, 1.0), tl.load(angle + PAIRS, turning, 0.0)
        if BACKWARD:
            x, y = x * cos + y * sin, y * cos - x * sin
    if raw is not None:
        weight, kept = (
            (key_weight if is_key else query_weight) + one,
            raw + (rows * TURNED + head) * 2 * HALF,
        )
        if widths is not None:
            weight += tl.where(is_key, head - heads, head) * 2 * HALF
            width, total = (
                tl.where(is_key, widths[1], widths[0]),
                is_key.to(tl.int32) * count + rows,
            )
        wx, wy = _load(weight, one == 0, LAYOUT)
        wx, wy = wx + offset, wy + offset
        if BACKWARD:
            u, v = _load(kept, real, LAYOUT)
        else:
            u, v = x, y
        square = tl.sum(u * u + v * v, 1, keep_dims=True)
        shrink = tl.rsqrt(
            (
                square / (2 * HALF)
                if squares is None
                else tl.load(squares + total, real, 1.0) / width
            )
            + eps
        )
        if BACKWARD:
            u, v = u * shrink, v * shrink
            if sums is not None:
                place = (
                    head * tl.cdiv(count, ROWS) + block if widths is None else block * TURNED + head
                )
                own = sums + place.to(tl.int64) * 2 * HALF + one
                _store(
                    own,
                    one == 0,
                    tl.sum(x * u, 0, keep_dims=True),
                    tl.sum(y * v, 0, keep_dims=True),
                    LAYOUT,
                )
            x, y = x * wx, y * wy
            share = tl.sum(x * u + y * v, 1, keep_dims=True)
            along = (
                share / (2 * HALF)
                if dots is None
                else tl.load(dots + total, real & (head != foreign), 0.0) / width
            )
            x, y = (x - u * along) * shrink, (y - v * along) * shrink
        else:
            if measured is None:
                _store(kept, real, u, v, LAYOUT)
            share = tl.where(head == foreign, 0.0, square)
            x, y = u * shrink * wx, v * shrink * wy
    if measured is not None:
        tl.store(measured + head * count + rows, share, real)
    else:
        if table is not None and not BACKWARD:
            x, y = x * cos - y * sin, y * cos + x * sin
        tl.debug_barrier()  # In place: a thread that shares an element with another must have read it first.
        _store(at, real, x, y, LAYOUT)


def _launch(
    packed: Tensor,
    angles: CosSin | None,
    heads: HeadLayout,
    norm: HeadNorm | None,
    backward: bool,
    sums: Tensor | None = None,
    measured: Tensor | None = None,
) -> None:
    turned, half, (table, interleaved) = (
        heads.queries + heads.kv_count,
        heads.size // 2,
        angles or (None, False),
    )
    _apply_rotary_kernel[(cards.ceil_div(len(packed), ROWS) * turned,)](
        *(packed, table, *(norm or [None] * len(HeadNorm._fields)), sums, measured),
        *(len(packed), heads.queries, heads.queries if heads.phase else -1, packed.stride(0)),
        *(
            half,
            0 if table is None else table.shape[1] // 2,
            cards.next_power_of_2(half),
            interleaved,
        ),
        *(ROWS, backward, turned),
    )


def _by_kind(by_head: Tensor, heads: HeadLayout) -> Tensor:
    return torch.stack([part.sum(0) for part in by_head.split([heads.queries, heads.kv_count])])


def _weight_sums(sums: Tensor, heads: HeadLayout, norm: HeadNorm) -> tuple[Tensor, ...]:
    """From [any, heads, size] for a norm over all heads, and otherwise from [heads, any, size]."""
    dim = 1 if norm.widths else 0
    return tuple(
        part.flatten(dim, dim + 1) for part in sums.split([heads.queries, heads.kv_count], dim)
    )


def qk_norm_sums(
    packed: Tensor, angles: CosSin | None, heads: HeadLayout, norm: HeadNorm, backward: bool = False
) -> Tensor:
    """fp32 [2, rows]: this rank's part of the norm's sums for queries and for keys. It changes nothing."""
    measured = packed.new_empty(heads.queries + heads.kv_count, len(packed), dtype=torch.float32)
    _launch(packed, angles, heads, norm, backward, measured=measured)
    return _by_kind(measured, heads)


def apply_rotary(
    packed: Tensor,
    angles: CosSin | None,
    heads: HeadLayout,
    norm: HeadNorm | None = None,
    backward: bool = False,
) -> tuple[Tensor, ...] | None:
    """Backward with a norm, returns two fp32 matrices whose column sums are its weights' gradients."""
    if norm is None or not backward:
        _launch(packed, angles, heads, norm, backward)
        return None
    shape = heads.queries + heads.kv_count, cards.ceil_div(len(packed), ROWS)
    sums = packed.new_empty(
        *(shape[::-1] if norm.widths else shape), heads.size, dtype=torch.float32
    )
    _launch(packed, angles, heads, norm, backward, sums)
    return _weight_sums(sums, heads, norm)


def _turned(rows: Tensor, angles: CosSin | None, backward: bool) -> Tensor:
    """[rows, heads, size] in fp32."""
    if angles is None:
        return rows.float()
    (cos, sin), width = angles.table[:, None].chunk(2, -1), angles.table.shape[1]
    turning, sin = rows[..., :width].float(), -sin if backward else sin
    x, y = (turning[..., ::2], turning[..., 1::2]) if angles.interleaved else turning.chunk(2, -1)
    pairs = torch.stack([x * cos - y * sin, y * cos + x * sin], -1 if angles.interleaved else -2)
    return torch.cat([pairs.flatten(-2), rows[..., width:]], -1)


def _queries_and_keys(packed: Tensor, heads: HeadLayout) -> Tensor:
    return heads.view(packed)[:, : heads.queries + heads.kv_count]


def _gains(heads: HeadLayout, norm: HeadNorm) -> Tensor:
    weights = (norm.query_weight, heads.queries), (norm.key_weight, heads.kv_count)
    return (
        torch.cat(
            [weight.view(-1, heads.size).expand(count, -1) for weight, count in weights]
        ).float()
        + norm.offset
    )


def _means(values: Tensor, totals: Tensor | None, heads: HeadLayout, norm: HeadNorm) -> Tensor:
    """[rows, heads, 1]: of each head's values, or of all heads' where their totals are given."""
    if totals is None or norm.widths is None:
        return values.mean(-1, keepdim=True)
    parts = zip(totals, norm.widths, (heads.queries, heads.kv_count), strict=True)
    return torch.cat(
        [(total / width)[:, None, None].expand(-1, count, 1) for total, width, count in parts], 1
    )


def _unit(heads: HeadLayout, norm: HeadNorm) -> tuple[Tensor, Tensor]:
    """The norm's result before its gain, and the factor that gave it."""
    raw = heads.view(norm.raw).float()
    shrink = torch.rsqrt(_means(raw.square(), norm.squares, heads, norm) + norm.eps)
    return raw * shrink, shrink


def qk_norm_sums_reference(
    packed: Tensor, angles: CosSin | None, heads: HeadLayout, norm: HeadNorm, backward: bool = False
) -> Tensor:
    own = _queries_and_keys(packed, heads)
    if backward:
        return _by_kind(
            (_turned(own, angles, True) * _gains(heads, norm) * _unit(heads, norm)[0]).sum(-1).T,
            heads,
        )
    squares = own.float().square().sum(-1).T
    squares[heads.queries] *= not heads.phase
    return _by_kind(squares, heads)


def apply_rotary_reference(
    packed: Tensor,
    angles: CosSin | None,
    heads: HeadLayout,
    norm: HeadNorm | None = None,
    backward: bool = False,
) -> tuple[Tensor, ...] | None:
    own = _queries_and_keys(packed, heads)
    if norm is None:
        own.copy_(_turned(own, angles, backward))
        return None
    if not backward:
        heads.view(norm.raw).copy_(own)
        own.copy_(_turned(_unit(heads, norm)[0] * _gains(heads, norm), angles, False))
        return None
    (unit, shrink), gradient = _unit(heads, norm), _turned(own, angles, True)
    scaled, sums = gradient * _gains(heads, norm), (gradient * unit).sum(0)
    along = _means(scaled * unit, norm.dots, heads, norm)
    along[:, heads.queries] *= not (norm.widths and heads.phase)
    own.copy_((scaled - unit * along) * shrink)
    return _weight_sums(sums.unsqueeze(0 if norm.widths else 1), heads, norm)
