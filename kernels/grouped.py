"""The grouped matmuls of experts: each group of rows meets its own matrix.

The groups' sizes are read on the device, by persistent kernels that keep to an SM budget. Rows of
the hidden size are never copied into groups: a load gathers them, and a store scatters them. A
choice's routing weight goes on the activation. The references are in grouped_reference.py.

Shapes:
    T           the batch's rows
    E, TOP_K    the experts, and how many each row chooses
    G           the grouped rows, T * TOP_K: see `ExpertGroups`
    H, W        the hidden size, and this rank's part of an expert's width
    M, N, K     the sizes of one expert's product
    BM, BN, BK  a tile's sizes, and BE is E rounded up to a power of two
"""

import math
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from . import cards
from .activations import takes_fast_tanh, value_and_slope
from .fused_epilogue import Tile, column_parts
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
    """The mask indices < SIZE, with no test at all where blocks fill the size."""
    return tl.full(indices.shape, 1, tl.int1) if SIZE % BLOCK == 0 else indices < SIZE


@triton.jit
def _load_expert_weight(
    b: tl.tensor,
    matrix: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    SHAPE: tl.constexpr,  # of one matrix
    STRIDES: tl.constexpr,  # of a matrix, and of a row
    MATRICES: tl.constexpr,
    R: tl.constexpr,
    C: tl.constexpr,
    TMA: tl.constexpr,
) -> tl.tensor:
    """An [R, C] tile: the same R / MATRICES rows of that many matrices, one above the other."""
    if TMA:
        tile = b.load([matrix, row, column]).reshape(R, C)
    else:
        ROWS_EACH: tl.constexpr = R // MATRICES
        rows = row + tl.arange(0, R) % ROWS_EACH
        columns = column + tl.arange(0, C)
        row_offsets = tl.arange(0, R) // ROWS_EACH * STRIDES[0] + rows * STRIDES[1]
        row_mask = _within(rows, SHAPE[0], ROWS_EACH)[:, None]
        mask = row_mask & _within(columns, SHAPE[1], C)[None, :]
        base = b + matrix.to(tl.int64) * STRIDES[0]
        tile = tl.load(base + (row_offsets[:, None] + columns[None, :]), mask, 0.0)
    return tile


@Kernel
@triton.jit(do_not_specialize=["G"])
def _grouped_matmul_kernel(
    a: tl.tensor,
    b: tl.tensor,  # [E * MATRICES, K, N], or [E * MATRICES, N, K] if B_TRANSPOSED
    out: tl.tensor,
    pre: tl.tensor,  # [G, 2N]
    d_weights: tl.tensor,  # fp32 [TILES_N, T, TOP_K]: each column of tiles has a part of the sum
    order: tl.tensor,  # [G]
    edges: tl.tensor,  # [E + 1]
    weights: tl.tensor,  # fp32 [T, TOP_K]
    G: tl.tensor,
    EPILOGUE: tl.constexpr,
    FUNCTION: tl.constexpr,
    FAST_TANH: tl.constexpr,
    E: tl.constexpr,
    TOP_K: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    MATRIX_STRIDE: tl.constexpr,
    ROW_STRIDE: tl.constexpr,
    OUTPUTS: tl.constexpr,
    B_TRANSPOSED: tl.constexpr,
    TMA: tl.constexpr,
    BE: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    """Each program loops over the tiles of all experts' products.

    EPILOGUE  a                 out              also
    activate  [T, K], gathered  [G, N]           writes `pre`
    gradient  [T, K], gathered  [G, 2N]          reads `pre`, and writes `d_weights`
    scatter   [G, K]            [T, OUTPUTS, N]
    """
    # The gates and the up projections are a matrix each, and one product.
    MATRICES: tl.constexpr = 2 if EPILOGUE == "activate" else 1
    STEP_N: tl.constexpr = BN // MATRICES
    WIDTH: tl.constexpr = BN // PARTS
    TILES_N: tl.constexpr = (N + STEP_N - 1) // STEP_N
    STRIDES: tl.constexpr = (MATRIX_STRIDE, ROW_STRIDE)
    experts = tl.arange(0, BE)
    group_ends = tl.load(edges + 1 + experts, experts < E, 0)
    group_sizes = group_ends - tl.load(edges + experts, experts < E, 0)
    tile_ends = tl.cumsum(tl.cdiv(group_sizes, BM)) * TILES_N

    for index in range(tl.program_id(0), tl.max(tile_ends), tl.num_programs(0)):
        # 1. Find the tile. Tiles go down bands of 8, so that neighbours share operands in L2.
        expert = tl.sum((tile_ends <= index).to(tl.int32))
        in_expert = index - tl.max(tl.where(tile_ends <= index, tile_ends, 0))
        begin = tl.load(edges + expert)
        end = tl.load(edges + expert + 1)
        band = in_expert // (8 * TILES_N) * 8
        band_height = tl.minimum(tl.cdiv(end - begin, BM) - band, 8)
        in_band = in_expert % (8 * TILES_N)
        tile_column = in_band // band_height
        rows = begin + (band + in_band % band_height) * BM + tl.arange(0, BM)
        n = tile_column * STEP_N

        # 2. Multiply.
        choices = tl.load(order + tl.minimum(rows, end - 1))
        a_rows = tl.minimum(rows, end - 1) if EPILOGUE == "scatter" else choices // TOP_K
        a_ptrs = a + a_rows.to(tl.int64)[:, None] * K
        acc = tl.zeros((BM, BN), tl.float32)
        for k in range(0, K, BK):
            ks = k + tl.arange(0, BK)[None, :]
            x = tl.load(a_ptrs + ks, _within(ks, K, BK), 0.0)
            if B_TRANSPOSED:
                matrix = MATRICES * expert
                w = _load_expert_weight(b, matrix, n, k, (N, K), STRIDES, MATRICES, BN, BK, TMA).T
            else:
                w = _load_expert_weight(b, expert, k, n, (K, N), STRIDES, 1, BK, BN, TMA)
            acc = tl.dot(x, w, acc, input_precision="ieee")

        # 3. The epilogue, a part at a time.
        parts = column_parts(acc, PARTS)
        d_weight = tl.zeros((BM,), tl.float32)
        out_rows = rows.to(tl.int64)[:, None]
        weight = tl.load(weights + choices)[:, None]
        for i in tl.static_range(STEP_N // WIDTH):
            columns = n + i * WIDTH + tl.arange(0, WIDTH)[None, :]
            part = parts[i]
            mask = (rows < end)[:, None] & _within(columns, N, STEP_N)
            gate_offsets = out_rows * 2 * N + columns
            if EPILOGUE == "activate":
                up = parts[i + PARTS // 2]
                tl.store(pre + gate_offsets, part, mask)
                tl.store(pre + gate_offsets + N, up, mask)
                out_ptrs = out + out_rows * N + columns
                value, _ = value_and_slope(part, FUNCTION, FAST_TANH)
                tl.store(out_ptrs, value * up * weight, mask)
            elif EPILOGUE == "gradient":
                gate = tl.load(pre + gate_offsets, mask, 0.0).to(tl.float32)
                value, slope = value_and_slope(gate, FUNCTION, FAST_TANH)
                up = tl.load(pre + gate_offsets + N, mask, 0.0).to(tl.float32)
                d_weight += tl.sum(part * value * up, 1)
                tl.store(out + gate_offsets, part * weight * up * slope, mask)
                tl.store(out + gate_offsets + N, part * weight * value, mask)
            else:
                scattered = (choices // TOP_K * OUTPUTS + choices % TOP_K).to(tl.int64)[:, None]
                tl.store(out + scattered * N + columns, part, mask)
        if EPILOGUE == "gradient":
            tl.store(d_weights + tile_column.to(tl.int64) * G + choices, d_weight, rows < end)


@triton.jit
def _gather_rows(
    matrix: tl.tensor,  # [any, WIDTH]
    rows: tl.tensor,
    row_mask: tl.tensor,
    first_column: tl.tensor,
    BLOCK: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """A [len(rows), BLOCK] tile."""
    columns = first_column + tl.arange(0, BLOCK)
    mask = row_mask[:, None] & _within(columns, WIDTH, BLOCK)[None, :]
    return tl.load(matrix + rows.to(tl.int64)[:, None] * WIDTH + columns[None, :], mask, 0.0)


@Kernel
@triton.jit
def _grouped_weight_gradient_kernel(
    dy: tl.tensor,  # [G, M] if GATHER_X, and otherwise [T, M]
    x: tl.tensor,  # [T, N] if GATHER_X, and otherwise [G, N]
    total: tl.tensor,  # fp32 [E, M, N], or None
    out: tl.tensor,  # [E, M, N]
    order: tl.tensor,  # [G]
    edges: tl.tensor,  # [E + 1]
    E: tl.constexpr,
    TOP_K: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    GATHER_X: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    """Each program loops over tiles of the experts' gradients, and sums each over its group."""
    TILES_M: tl.constexpr = (M + BM - 1) // BM
    TILES_N: tl.constexpr = (N + BN - 1) // BN
    WIDTH: tl.constexpr = BN // PARTS
    for index in range(tl.program_id(0), E * TILES_M * TILES_N, tl.num_programs(0)):
        expert = index // (TILES_M * TILES_N)
        in_expert = index % (TILES_M * TILES_N)
        m = in_expert // TILES_N * BM
        n = in_expert % TILES_N * BN
        end = tl.load(edges + expert + 1)
        acc = tl.zeros((BM, BN), tl.float32)
        for first in range(tl.load(edges + expert), end, BK):
            rows = first + tl.arange(0, BK)
            tokens = tl.load(order + rows, rows < end, 0) // TOP_K
            dy_tile = _gather_rows(dy, rows if GATHER_X else tokens, rows < end, m, BM, M)
            x_tile = _gather_rows(x, tokens if GATHER_X else rows, rows < end, n, BN, N)
            acc = tl.dot(dy_tile.T, x_tile, acc, input_precision="ieee")

        parts = column_parts(acc, PARTS)
        out_rows = m + tl.arange(0, BM)
        expert_offset = tl.cast(expert, tl.int64) * (M * N)
        for i in tl.static_range(PARTS):
            columns = n + i * WIDTH + tl.arange(0, WIDTH)[None, :]
            part = parts[i]
            offsets = out_rows[:, None] * N + columns
            mask = _within(out_rows, M, BM)[:, None] & _within(columns, N, BN)
            if total is not None:
                part += tl.load(total + expert_offset + offsets, mask, 0.0)
            tl.store(out + expert_offset + offsets, part, mask)


def tiles(a: Tensor, b: Tensor) -> list[Tile]:
    """The tiles worth timing for a kernel's first two operands, the default first."""
    if a.itemsize == 4:
        return [Tile(32, 64, 16, 4, 2, 2)]
    unit = math.gcd(*a.shape[1:], *b.shape[1:])
    if unit % 16:  # Rows may then be unaligned, and each value a load of its own.
        return [Tile(64, 64, 32, 8, 2, 2)]
    listed = _TILES[cards.of(a.device).like]
    return [tile for tile in listed if tile.columns < 256 or unit % 256 == 0]


def _grid(tile_count: int, like: Tensor, tile: Tile, sms: int | None) -> tuple[int]:
    """One program for each SM of a budget.

    Without a budget an SM gets two if its shared memory holds them, so that one's loop hides the
    other's epilogue.
    """
    if sms:
        return (min(tile_count, sms),)
    shared_bytes = (tile.rows + tile.columns) * tile.depth * like.itemsize * tile.stages
    programs_each = 2 if 2 * shared_bytes <= 200 * 1024 else 1
    return (min(tile_count, cards.of(like.device).sms * programs_each),)


def _grouped_matmul(
    epilogue: str,
    a: Tensor,
    b: Tensor,
    groups: ExpertGroups,
    out: Tensor,
    tile: Tile,
    sms: int | None,
    *,
    function: str = "",
    pre: Tensor | None = None,
    d_weights: Tensor | None = None,
) -> None:
    """Launches `_grouped_matmul_kernel`. `b` is [matrices, K, N], and may be a transposed view."""
    matrices_each = 2 if epilogue == "activate" else 1
    matrices, K, N = b.shape
    E = matrices // matrices_each
    G = len(groups.order)
    step_n = tile.columns // matrices_each

    transposed = b.stride(1) == 1
    stored = b.mT if transposed else b
    tma = a.itemsize == 2 and fits_tma(stored) and stored.stride(0) % 8 == 0
    block = [matrices_each, step_n, tile.depth] if transposed else [1, tile.depth, tile.columns]
    b_argument: Any = operand(stored, block, tma) if tma else stored

    most_tiles = (G // tile.rows + E) * cards.ceil_div(N, step_n)
    _grouped_matmul_kernel[_grid(most_tiles, a, tile, sms)](
        a,
        b_argument,
        out,
        pre,
        d_weights,
        groups.order,
        groups.edges,
        groups.weights,
        G,
        epilogue,
        function,
        takes_fast_tanh(a),
        E,
        groups.k,
        N,
        K,
        stored.stride(0),
        stored.stride(1),
        out.stride(0) // N,
        transposed,
        tma,
        cards.next_power_of_2(E),
        tile.rows,
        tile.columns,
        tile.depth,
        tile.parts,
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
    """The pre-activation [G, 2W] and the activation [G, W], of x [T, H] and weight [E, 2W, H]."""
    tile = tile or tiles(x, weight)[0]
    G = len(groups.order)
    W = weight.shape[1] // 2
    pre = x.new_empty(G, 2 * W)
    activation = x.new_empty(G, W)
    halves = weight.view(-1, W, x.shape[1]).mT
    _grouped_matmul(
        "activate",
        x,
        halves,
        groups,
        activation,
        tile,
        sms,
        function=function,
        pre=pre,
    )
    return pre, activation


def grouped_activation_bwd(
    dy: Tensor,
    weight: Tensor,
    groups: ExpertGroups,
    function: str,
    pre: Tensor,
    tile: Tile | None = None,
    sms: int | None = None,
) -> tuple[Tensor, Tensor]:
    """The gradients of pre [G, 2W] and the routing weights, from dy [T, H] and weight [E, H, W]."""
    tile = tile or tiles(dy, weight)[0]
    d_pre = pre.new_empty(pre.shape)
    tiles_n = cards.ceil_div(weight.shape[2], tile.columns)
    d_weights = groups.weights.new_empty(tiles_n, *groups.weights.shape)
    _grouped_matmul(
        "gradient",
        dy,
        weight,
        groups,
        d_pre,
        tile,
        sms,
        function=function,
        pre=pre,
        d_weights=d_weights,
    )
    return d_pre, d_weights.sum(0)


def grouped_scatter_matmul(
    rows: Tensor,
    weight: Tensor,
    groups: ExpertGroups,
    out: Tensor,
    tile: Tile | None = None,
    sms: int | None = None,
) -> None:
    """Scatters rows [G, K] times weight [E, K, N] into out [T, TOP_K, N]."""
    tile = tile or tiles(rows, weight)[0]
    _grouped_matmul("scatter", rows, weight, groups, out, tile, sms)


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
    """out [E, M, N] = total + dy.T @ x, over each expert's rows of dy [., M] and x [., N]."""
    tile = tile or tiles(dy, x)[0]
    E, M, N = out.shape
    tile_count = E * cards.ceil_div(M, tile.rows) * cards.ceil_div(N, tile.columns)
    _grouped_weight_gradient_kernel[_grid(tile_count, x, tile, sms)](
        dy,
        x,
        total,
        out,
        groups.order,
        groups.edges,
        E,
        groups.k,
        M,
        N,
        gather_x,
        tile.rows,
        tile.columns,
        tile.depth,
        tile.parts,
        num_warps=tile.warps,
        num_stages=2 * tile.stages - 1,  # Triton gives half of them to the indices.
    )
