"""The matmuls of experts: each group of rows meets its own matrix. Their twins are in grouped_reference.py.

The groups' sizes are read on the device, by persistent kernels that keep to an SM budget. Rows of the hidden size are
never copied into groups: a load gathers them, and a store scatters them. A choice's weight goes on the narrow rows.
"""

import math
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from . import cards
from .activations import approximate, value_and_slope
from .endings import Tile, column_parts
from .launch import Kernel
from .operands import fits_tma, operand
from .routing import ExpertGroups

# For aligned 16-bit operands, by card.
_TILES = {
    "H100": (
        Tile(128, 128, 64, 8, 3, 4),
        Tile(128, 128, 64, 8, 5, 4),
        Tile(64, 128, 64, 4, 4, 4),
        Tile(128, 256, 64, 8, 4, 4),
    ),
    "B200": (Tile(128, 128, 64, 8, 4, 4), Tile(128, 256, 64, 8, 3, 4)),
    "A100": (Tile(128, 128, 32, 8, 3, 4), Tile(128, 128, 64, 8, 3, 4)),
    "L40S": (Tile(128, 128, 32, 8, 3, 4), Tile(64, 128, 32, 4, 4, 4)),
    "MI300X": (Tile(128, 128, 32, 4, 2, 4), Tile(128, 128, 64, 4, 2, 4)),
}


@triton.jit
def _within(indices: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """No test at all where blocks fill the size."""
    return tl.full(indices.shape, 1, tl.int1) if SIZE % BLOCK == 0 else indices < SIZE


@triton.jit
def _load_weight(
    b: tl.tensor,
    matrix: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    SHAPE: tl.constexpr,
    STRIDES: tl.constexpr,
    COUNT: tl.constexpr,
    R: tl.constexpr,
    C: tl.constexpr,
    TMA: tl.constexpr,
) -> tl.tensor:
    """[R, C]: the same R / COUNT rows of COUNT matrices, one above the other."""
    if TMA:
        tile = b.load([matrix, row, column]).reshape(R, C)
    else:
        rows, columns = row + tl.arange(0, R) % (R // COUNT), column + tl.arange(0, C)
        offsets = tl.arange(0, R) // (R // COUNT) * STRIDES[0] + rows * STRIDES[1]
        inside = (
            _within(rows, SHAPE[0], R // COUNT)[:, None] & _within(columns, SHAPE[1], C)[None, :]
        )
        tile = tl.load(
            b + matrix.to(tl.int64) * STRIDES[0] + (offsets[:, None] + columns[None, :]),
            inside,
            0.0,
        )
    return tile


@Kernel
@triton.jit(do_not_specialize=["entries"])
def _grouped_matmul(
    a: tl.tensor,
    b: tl.tensor,
    out: tl.tensor,
    wide: tl.tensor,
    d_weights: tl.tensor,
    order: tl.tensor,
    edges: tl.tensor,
    weights: tl.tensor,
    entries: tl.tensor,
    EPILOGUE: tl.constexpr,
    FUNCTION: tl.constexpr,
    FAST: tl.constexpr,
    E: tl.constexpr,
    TOP: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    MATRIX_STRIDE: tl.constexpr,
    ROW_STRIDE: tl.constexpr,
    SLOTS: tl.constexpr,
    B_TRANSPOSED: tl.constexpr,
    TMA: tl.constexpr,
    BE: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    COUNT: tl.constexpr = (
        2 if EPILOGUE == "activate" else 1
    )  # The gates and the values are one product.
    STEP: tl.constexpr = BN // COUNT
    WIDTH: tl.constexpr = BN // PARTS
    ACROSS: tl.constexpr = (N + STEP - 1) // STEP
    STRIDES: tl.constexpr = (MATRIX_STRIDE, ROW_STRIDE)
    every = tl.arange(0, BE)
    heights = tl.cdiv(
        tl.load(edges + 1 + every, every < E, 0) - tl.load(edges + every, every < E, 0), BM
    )
    ends = tl.cumsum(heights) * ACROSS  # of each expert's tiles
    for index in range(tl.program_id(0), tl.max(ends), tl.num_programs(0)):
        expert, place = (
            tl.sum((ends <= index).to(tl.int32)),
            index - tl.max(tl.where(ends <= index, ends, 0)),
        )
        begin, end = tl.load(edges + expert), tl.load(edges + expert + 1)
        band = (
            place // (8 * ACROSS) * 8
        )  # Tiles go down bands of 8, so that neighbours share operands in L2.
        height = tl.minimum(tl.cdiv(end - begin, BM) - band, 8)
        column = place % (8 * ACROSS) // height
        rows, corner = (
            begin + (band + place % (8 * ACROSS) % height) * BM + tl.arange(0, BM),
            column * STEP,
        )
        entry = tl.load(order + tl.minimum(rows, end - 1))
        sources = tl.minimum(rows, end - 1) if EPILOGUE == "scatter" else entry // TOP
        at, total = a + sources.to(tl.int64)[:, None] * K, tl.zeros((BM, BN), tl.float32)
        for k in range(0, K, BK):
            depths = k + tl.arange(0, BK)[None, :]
            x = tl.load(at + depths, _within(depths, K, BK), 0.0)
            if B_TRANSPOSED:
                w = _load_weight(
                    b, COUNT * expert, corner, k, (N, K), STRIDES, COUNT, BN, BK, TMA
                ).T
            else:
                w = _load_weight(b, expert, k, corner, (K, N), STRIDES, 1, BK, BN, TMA)
            total = tl.dot(x, w, total, input_precision="ieee")

        parts, along = column_parts(total, PARTS), tl.zeros((BM,), tl.float32)
        own, weight = rows.to(tl.int64)[:, None], tl.load(weights + entry)[:, None]
        for i in tl.static_range(STEP // WIDTH):
            columns, part = corner + i * WIDTH + tl.arange(0, WIDTH)[None, :], parts[i]
            inside, gates = (rows < end)[:, None] & _within(columns, N, STEP), own * 2 * N + columns
            if EPILOGUE == "activate":
                up = parts[i + PARTS // 2]
                tl.store(wide + gates, part, inside)
                tl.store(wide + gates + N, up, inside)
                tl.store(
                    out + own * N + columns,
                    value_and_slope(part, FUNCTION, FAST)[0] * up * weight,
                    inside,
                )
            elif EPILOGUE == "gradient":
                value, slope = value_and_slope(
                    tl.load(wide + gates, inside, 0.0).to(tl.float32), FUNCTION, FAST
                )
                up = tl.load(wide + gates + N, inside, 0.0).to(tl.float32)
                along += tl.sum(part * value * up, 1)
                tl.store(out + gates, part * weight * up * slope, inside)
                tl.store(out + gates + N, part * weight * value, inside)
            else:
                slot = (entry // TOP * SLOTS + entry % TOP).to(tl.int64)[:, None]
                tl.store(out + slot * N + columns, part, inside)
        if EPILOGUE == "gradient":
            tl.store(d_weights + column.to(tl.int64) * entries + entry, along, rows < end)


@triton.jit
def _load_rows(
    matrix: tl.tensor,
    rows: tl.tensor,
    real: tl.tensor,
    first: tl.tensor,
    BLOCK: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    columns = first + tl.arange(0, BLOCK)
    inside = real[:, None] & _within(columns, WIDTH, BLOCK)[None, :]
    return tl.load(matrix + rows.to(tl.int64)[:, None] * WIDTH + columns[None, :], inside, 0.0)


@Kernel
@triton.jit
def _grouped_gradient(
    dy: tl.tensor,
    x: tl.tensor,
    so_far: tl.tensor,
    out: tl.tensor,
    order: tl.tensor,
    edges: tl.tensor,
    E: tl.constexpr,
    TOP: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    GATHER_X: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    DOWN: tl.constexpr = (M + BM - 1) // BM
    ACROSS: tl.constexpr = (N + BN - 1) // BN
    WIDTH: tl.constexpr = BN // PARTS
    for index in range(tl.program_id(0), E * DOWN * ACROSS, tl.num_programs(0)):
        expert, place = index // (DOWN * ACROSS), index % (DOWN * ACROSS)
        top, corner = place // ACROSS * BM, place % ACROSS * BN
        end, total = tl.load(edges + expert + 1), tl.zeros((BM, BN), tl.float32)
        for first in range(tl.load(edges + expert), end, BK):
            rows = first + tl.arange(0, BK)
            tokens = tl.load(order + rows, rows < end, 0) // TOP
            left = _load_rows(dy, rows if GATHER_X else tokens, rows < end, top, BM, M)
            right = _load_rows(x, tokens if GATHER_X else rows, rows < end, corner, BN, N)
            total = tl.dot(left.T, right, total, input_precision="ieee")
        parts, m, base = (
            column_parts(total, PARTS),
            top + tl.arange(0, BM),
            tl.cast(expert, tl.int64) * (M * N),
        )
        for i in tl.static_range(PARTS):
            columns, part = corner + i * WIDTH + tl.arange(0, WIDTH)[None, :], parts[i]
            at, inside = (
                m[:, None] * N + columns,
                _within(m, M, BM)[:, None] & _within(columns, N, BN),
            )
            if so_far is not None:
                part += tl.load(so_far + base + at, inside, 0.0)
            tl.store(out + base + at, part, inside)


def tiles(a: Tensor, b: Tensor) -> list[Tile]:
    """The shapes worth timing for a kernel's two operands, the default first."""
    unit = math.gcd(*a.shape[1:], *b.shape[1:])
    if a.itemsize == 4:
        return [Tile(32, 64, 16, 4, 2, 2)]
    if unit % 16:  # Rows may then be unaligned, and each value a load of its own.
        return [Tile(64, 64, 32, 8, 2, 2)]
    return [
        tile for tile in _TILES[cards.of(a.device).like] if tile.columns < 256 or unit % 256 == 0
    ]


def _programs(count: int, like: Tensor, tile: Tile, sms: int | None) -> tuple[int]:
    """Without a budget, each SM gets as many as its shared memory holds, so that one's epilogue has cover."""
    room = 200 * 1024 // ((tile.rows + tile.columns) * tile.depth * like.itemsize * tile.stages)
    return (min(count, sms or cards.of(like.device).sms * min(max(room, 1), 2)),)


def _multiply(
    kind: str,
    a: Tensor,
    b: Tensor,
    groups: ExpertGroups,
    buffers: tuple[Tensor, Tensor | None, Tensor | None],
    function: str,
    tile: Tile,
    sms: int | None,
) -> None:
    """`b` is [matrices, K, N], or a transposed view; for "activate", the gates and the values are a matrix each."""
    count, (_, K, N), transposed = 2 if kind == "activate" else 1, b.shape, b.stride(1) == 1
    experts, stored, out = len(b) // count, b.mT if transposed else b, buffers[0]
    tma = a.itemsize == 2 and fits_tma(stored) and stored.stride(0) % 8 == 0
    block = (
        [count, tile.columns // count, tile.depth] if transposed else [1, tile.depth, tile.columns]
    )
    matrices: Any = operand(stored, block, tma) if tma else stored
    most = (len(groups.order) // tile.rows + experts) * cards.ceil_div(N, tile.columns // count)
    _grouped_matmul[_programs(most, a, tile, sms)](
        *(a, matrices, *buffers, *groups, len(groups.order), kind, function, approximate(a)),
        *(experts, groups.k, N, K, *stored.stride()[:2], out.stride(0) // N, transposed, tma),
        *(cards.next_power_of_2(experts), tile.rows, tile.columns, tile.depth, tile.parts),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )


def grouped_up_fwd(
    x: Tensor,
    weight: Tensor,
    groups: ExpertGroups,
    function: str,
    tile: Tile | None = None,
    sms: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Grouped rows: wide = x weight', and narrow = function(gates) * values * the choice's weight.

    `weight` is [experts, 2 * width, hidden], gates first.
    """
    entries, width = len(groups.order), weight.shape[1] // 2
    wide, narrow, halves = (
        x.new_empty(entries, 2 * width),
        x.new_empty(entries, width),
        weight.view(-1, width, x.shape[1]),
    )
    _multiply(
        "activate",
        x,
        halves.mT,
        groups,
        (narrow, wide, None),
        function,
        tile or tiles(x, weight)[0],
        sms,
    )
    return wide, narrow


def grouped_activation_bwd(
    dy: Tensor,
    weight: Tensor,
    groups: ExpertGroups,
    function: str,
    wide: Tensor,
    tile: Tile | None = None,
    sms: int | None = None,
) -> tuple[Tensor, Tensor]:
    """The gradients of `wide` and of the choices' weights, where dy weight is that of narrow.

    `weight` is [experts, hidden, width].
    """
    tile, d_wide = tile or tiles(dy, weight)[0], wide.new_empty(wide.shape)
    shares = groups.weights.new_empty(
        cards.ceil_div(weight.shape[2], tile.columns), *groups.weights.shape
    )
    _multiply("gradient", dy, weight, groups, (d_wide, wide, shares), function, tile, sms)
    return d_wide, shares.sum(0)


def grouped_scatter_matmul(
    rows: Tensor,
    weight: Tensor,
    groups: ExpertGroups,
    out: Tensor,
    tile: Tile | None = None,
    sms: int | None = None,
) -> None:
    """Grouped rows times `weight` [experts, K, N], into their entries of `out` [rows, k, N].

    `out` may be some of the slots of a larger [rows, slots, N].
    """
    _multiply(
        "scatter", rows, weight, groups, (out, None, None), "", tile or tiles(rows, weight)[0], sms
    )


def grouped_weight_gradient(
    dy: Tensor,
    x: Tensor,
    groups: ExpertGroups,
    gather_x: bool,
    total: Tensor | None,
    out: Tensor,
    tile: Tile | None = None,
    sms: int | None = None,
) -> None:
    """out = total + dy' x for each expert. `x` has the batch's rows and `dy` grouped ones, or the other way round."""
    (experts, M, N), tile = out.shape, tile or tiles(dy, x)[0]
    count = experts * cards.ceil_div(M, tile.rows) * cards.ceil_div(N, tile.columns)
    _grouped_gradient[_programs(count, x, tile, sms)](
        *(dy, x, total, out, groups.order, groups.edges, experts, groups.k, M, N, gather_x),
        *(tile.rows, tile.columns, tile.depth, tile.parts),
        num_warps=tile.warps,
        num_stages=2 * tile.stages - 1,  # Triton gives half of them to the indices.
    )
