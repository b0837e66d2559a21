"""The `Rotate` epilogue: rotary.py's forward pass on a matmul's tile, while that is in registers.

A tile holds whole heads, and comes cut into strips of 32 columns. A step loads the cosines and
sines of 32 pairs, and in each head rotates and stores the two strips that have those pairs. With
more at a time, or with the stores left to the end, a tile of 256 columns spills.

The arithmetic is on strips of shape [BM, 1, STRIP]. The middle dimension makes Triton move the
angles into the product's layout, and not the whole product through shared memory into theirs. And
for a B200, Triton fails to compile the norm's sum without it.

Shapes:
    M, N   the rows and columns of packed Q, K and V
    BM     a tile's rows
    m, n   its first row and column
    SIZE   a head's columns
    PAIRS  how many pairs of them rotate
    STRIP  a strip's columns
"""

from typing import Any

import triton
import triton.language as tl

from .epilogues import Rotate
from .operands import store_tile

STRIP_WIDTH = 32
HEAD_SIZES = (64, 128, 256)


@triton.jit
def _with_bias(strips: tl.tuple, bias: tl.tensor, n: tl.tensor, N: tl.tensor) -> tl.tuple:
    STRIP: tl.constexpr = strips[0].shape[1]
    sums = ()
    for i in tl.static_range(len(strips)):
        column = n + i * STRIP
        # One mask for the whole strip allows wide loads, whose results take half the registers.
        values = tl.load(bias + column + tl.arange(0, STRIP), column < N, 0.0)
        sums += (strips[i] + values.to(tl.float32)[None, :],)  # type: ignore[assignment]
    return sums


@triton.jit
def _reciprocal_rms(strips: tl.tuple, eps: tl.tensor, SIZE: tl.constexpr) -> tl.tuple:
    """A [BM, 1, 1] factor for each of the tile's heads."""
    BM: tl.constexpr = strips[0].shape[0]
    STRIP: tl.constexpr = strips[0].shape[1]
    factors = ()
    for first in tl.static_range(0, len(strips), SIZE // STRIP):
        squares = 0.0
        for i in tl.static_range(first, first + SIZE // STRIP):
            strip = strips[i].reshape(BM, 1, STRIP)
            squares += tl.sum(strip * strip, 2, keep_dims=True)
        factors += (tl.rsqrt(squares / SIZE + eps),)  # type: ignore[assignment]
    return factors


@triton.jit
def _normalised(
    strip: tl.tensor,  # [BM, 1, STRIP]
    column: tl.tensor,  # where its head begins
    IN_HEAD: tl.constexpr,  # where it begins in that head
    rstd: tl.tensor,
    norm: tl.tuple,
) -> tl.tensor:
    _, query_weight, key_weight, offset, key_column = norm
    weight = query_weight if column < key_column else key_weight
    gain = tl.load(weight + IN_HEAD + tl.arange(0, strip.shape[2])).to(tl.float32) + offset
    return strip * rstd * gain[None, None, :]


@triton.jit
def _rotated(
    left: tl.tensor,  # [BM, 1, STRIP], as are the next three
    right: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    INTERLEAVED: tl.constexpr,
) -> tl.tuple:
    """Two strips, rotated. A pair has a column in each, or if interleaved both in one."""
    BM: tl.constexpr = left.shape[0]
    STRIP: tl.constexpr = left.shape[2]
    x = left
    y = right
    if INTERLEAVED:
        x, y = tl.split(tl.join(left, right).permute(0, 1, 3, 2).reshape(BM, 1, STRIP, 2))
    left = x * cos - y * sin
    right = y * cos + x * sin
    if INTERLEAVED:
        left, right = tl.split(tl.join(left, right).reshape(BM, 1, 2, STRIP).permute(0, 1, 3, 2))
    return left, right


@triton.jit
def _store_strips(
    strips: tl.tuple,
    FIRST: tl.constexpr,  # the columns of a head at which the two strips begin
    SECOND: tl.constexpr,
    angles: tl.tuple,  # their cosines and sines, or None if they do not rotate
    rstds: tl.tuple,  # or None
    out: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    rotation: tl.tuple,
    HEAD: tl.constexpr,
    TMA: tl.constexpr,
) -> None:
    """Finishes and stores two strips of each head. A value's go out as they came."""
    SIZE: tl.constexpr = HEAD[0]
    BM: tl.constexpr = strips[0].shape[0]
    STRIP: tl.constexpr = strips[0].shape[1]
    _, value_column, norm = rotation
    for head in tl.static_range(len(strips) * STRIP // SIZE):
        column = n + head * SIZE
        left = strips[(head * SIZE + FIRST) // STRIP]
        right = strips[(head * SIZE + SECOND) // STRIP]
        x = left.reshape(BM, 1, STRIP)
        y = right.reshape(BM, 1, STRIP)
        if norm is not None:
            x = _normalised(x, column, FIRST, rstds[head], norm)
            y = _normalised(y, column, SECOND, rstds[head], norm)
        if angles is not None:
            x, y = _rotated(x, y, angles[0], angles[1], HEAD[2])
        left = tl.where(column < value_column, x.reshape(BM, STRIP), left)
        right = tl.where(column < value_column, y.reshape(BM, STRIP), right)
        store_tile(out, m, column + FIRST, left, TMA)
        store_tile(out, m, column + SECOND, right, TMA)


@triton.jit
def store_rotated(
    strips: tl.tuple,  # the product, as fp32 [BM, STRIP] from left to right
    m: tl.tensor,
    n: tl.tensor,
    out: tl.tensor,
    raw: tl.tensor,  # for the norm's input, or None. It ends where the values begin.
    bias: tl.tensor,
    rotation: tl.tuple,  # from `rotation_arguments`
    M: tl.tensor,
    N: tl.tensor,
    HEAD: tl.constexpr,  # (SIZE, PAIRS, whether a pair is two neighbours)
    TMA: tl.constexpr,
) -> None:
    """Stores the tile that begins at (m, n), with its queries and keys normalised and rotated."""
    SIZE: tl.constexpr = HEAD[0]
    PAIRS: tl.constexpr = HEAD[1]
    INTERLEAVED: tl.constexpr = HEAD[2]
    BM: tl.constexpr = strips[0].shape[0]
    STRIP: tl.constexpr = strips[0].shape[1]
    table, value_column, norm = rotation

    if bias is not None:
        strips = _with_bias(strips, bias, n, N)
    rstds = None
    if norm is not None:
        for i in tl.static_range(len(strips)):
            store_tile(raw, m, n + i * STRIP, strips[i], TMA)
        rstds = _reciprocal_rms(strips, norm[0], SIZE)

    rows = (m + tl.arange(0, BM)).to(tl.int64)[:, None]
    needs_angles = (rows < M) & (n < value_column)
    for pair in tl.static_range(0, PAIRS, STRIP):
        cos_ptrs = table + rows * 2 * PAIRS + pair + tl.arange(0, STRIP)[None, :]
        cos = tl.load(cos_ptrs, needs_angles, 0.0)[:, None, :]
        sin = tl.load(cos_ptrs + PAIRS, needs_angles, 0.0)[:, None, :]
        _store_strips(
            strips,
            2 * pair if INTERLEAVED else pair,
            2 * pair + STRIP if INTERLEAVED else pair + PAIRS,
            (cos, sin),
            rstds,
            out,
            m,
            n,
            rotation,
            HEAD,
            TMA,
        )
    for still in tl.static_range(2 * PAIRS, SIZE, 2 * STRIP):
        _store_strips(strips, still, still + STRIP, None, rstds, out, m, n, rotation, HEAD, TMA)


def rotation_arguments(epilogue: Rotate) -> tuple[Any, ...]:
    """What `store_rotated` takes as `rotation`."""
    heads = epilogue.heads
    key_column = heads.queries * heads.size
    value_column = key_column + heads.kv_count * heads.size
    norm = epilogue.norm
    norm_arguments = None
    if norm is not None:
        norm_arguments = (norm.eps, norm.query_weight, norm.key_weight, norm.offset, key_column)
    return epilogue.angles.table, value_column, norm_arguments


def suits_strips(head_size: int, pairs: int) -> bool:
    """Whether such heads divide a tile's columns, and their rotating pairs fill whole strips."""
    return head_size in HEAD_SIZES and pairs % STRIP_WIDTH == 0
