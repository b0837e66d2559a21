"""A persistent matmul that keeps to an SM budget and fuses its epilogue.

Its reference is in matmul_reference.py.

Shapes:
    M, N, K     a [M, K] @ b [K, N]. Under a gated activation b has 2N columns.
    R           the rank of a low-rank term
    BM, BN, BK  a tile's sizes
    m, n, k     where a tile begins
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from . import cards
from .activations import takes_fast_tanh
from .epilogues import PLAIN, Bias, Epilogue, Rotate, limit_of, low_rank_of
from .fused_epilogue import FusedEpilogue, Tile, apply_epilogue, rotates_in_tile
from .launch import Kernel
from .limits import ROW_STEP
from .operands import fits_tma, load_tile, operand, pointers
from .rotary import apply_rotary

# From this width on, a second launch for a few odd columns costs less than doing without TMA.
SPLIT_WIDTH = 1024

# For 16-bit operands, by card.
_TILES = {
    "H100": (
        Tile(128, 256, 64, 8, 4, 4),
        Tile(128, 256, 64, 8, 3, 2),
        Tile(128, 128, 64, 8, 5, 2),
    ),
    "B200": (
        Tile(128, 128, 64, 8, 4, 4),
        Tile(128, 256, 64, 8, 4, 4),
        Tile(128, 128, 64, 4, 4, 4),
    ),
    "A100": (
        Tile(128, 128, 32, 8, 3, 4),
        Tile(128, 128, 32, 8, 5, 4),
        Tile(64, 256, 32, 8, 4, 4),
    ),
    # Its L2 cache is only 6 MiB, so more loads wait for memory, and one more stage hides them.
    "RTX 3090": (
        Tile(128, 128, 32, 8, 4, 4),
        Tile(64, 256, 32, 8, 4, 4),
        Tile(64, 128, 32, 4, 4, 4),
    ),
    # A budget leaves an SM one program, so the default has more stages. A depth of 64 spills.
    "RTX 5090": (
        Tile(128, 128, 32, 8, 5, 4),
        Tile(64, 256, 32, 8, 4, 4),
        Tile(64, 128, 32, 4, 4, 4),
    ),
    "L40S": (
        Tile(128, 128, 32, 8, 3, 4),
        Tile(64, 256, 32, 8, 4, 4),
        Tile(64, 128, 32, 4, 3, 4),
    ),
    "MI300X": (
        Tile(128, 128, 64, 4, 2, 4),
        Tile(128, 256, 64, 8, 2, 4),
        Tile(256, 128, 32, 8, 2, 4),
    ),
}


@triton.jit
def load_weight(
    b: tl.tensor,  # [N, K], or if paired [2N, K]
    n: tl.tensor,
    k: tl.tensor,
    N: tl.tensor,
    BN: tl.constexpr,
    BK: tl.constexpr,
    PAIRED: tl.constexpr,
    TMA: tl.constexpr,
) -> tl.tensor:
    """A [BN, BK] tile of a weight.

    If paired, it is BN / 2 gate rows above their BN / 2 up rows, so that one product holds both.
    """
    if not PAIRED:
        tile = load_tile(b, n, k, BN, BK, TMA)
    elif TMA:
        tile = b.load([0, n, k]).reshape(BN, BK)
    else:
        gate_rows = n + tl.arange(0, BN) % (BN // 2)
        rows = gate_rows + tl.arange(0, BN) // (BN // 2) * N
        ptrs, mask = pointers(b, rows, k + tl.arange(0, BK))
        tile = tl.load(ptrs, mask, 0.0)
    return tile


@triton.jit
def tile_origin(
    index: tl.tensor,
    tiles_m: tl.tensor,
    tiles_n: tl.tensor,
    BM: tl.constexpr,
    STEP_N: tl.constexpr,
) -> tl.tuple:
    """A tile's (m, n). Tiles go down bands of 8, so that neighbours share operands in L2."""
    band = index // (8 * tiles_n) * 8
    band_height = tl.minimum(tiles_m - band, 8)
    in_band = index % (8 * tiles_n)
    m = (band + in_band % band_height) * BM
    n = in_band // band_height * STEP_N
    return m, n


@triton.jit
def _select_operand(
    takes_first: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    TMA: tl.constexpr,
) -> tl.tensor:
    if TMA:
        # Triton's conditional expression takes no descriptors.
        if takes_first:
            chosen = first
        else:
            chosen = second
    else:
        # Part by part, since Triton makes a constant of a size that is 1.
        base = first[0] if takes_first else second[0]
        height = tl.where(takes_first, first[1], second[1])
        width = tl.where(takes_first, first[2], second[2])
        stride = tl.where(takes_first, first[3], second[3])
        chosen = (base, height, width, stride)
    return chosen


@Kernel
@triton.jit(do_not_specialize=["M", "N", "K", "R"])
def _matmul_kernel(
    a: tl.tensor,  # [M, K], or [K, M] if A_TRANSPOSED
    b: tl.tensor,  # [K, N], or [N, K] if B_TRANSPOSED
    low_a: tl.tensor,  # like `a`, with R for K; or None
    low_b: tl.tensor,  # like `b`, with R for K; or None
    out: tl.tensor,  # [M, N], and so are the next three: see `FusedEpilogue`
    out_up: tl.tensor,
    aux: tl.tensor,
    aux_up: tl.tensor,
    bias: tl.tensor,
    rotation: tl.tuple,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    R: tl.tensor,
    row_limit: tl.tensor,  # on M, or None
    depth_limit: tl.tensor,  # on K, or None
    EPILOGUE: tl.constexpr,
    FUNCTION: tl.constexpr,
    HEAD: tl.constexpr,
    FAST_TANH: tl.constexpr,
    A_TRANSPOSED: tl.constexpr,
    B_TRANSPOSED: tl.constexpr,
    TMA: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    """Each program loops over tiles of the product.

    The low-rank product is the last steps of the loop over K, and so shares its pipeline and its
    shared memory.
    """
    PAIRED: tl.constexpr = EPILOGUE == "activate" and aux_up is not None
    STEP_N: tl.constexpr = BN // 2 if PAIRED else BN
    tiles_m = tl.cdiv(M if row_limit is None else tl.load(row_limit), BM)
    tiles_n = tl.cdiv(N, STEP_N)
    main_steps = tl.cdiv(K if depth_limit is None else tl.load(depth_limit), BK)
    if depth_limit is not None:  # With nothing to add, there are no tiles.
        tiles_m = tl.where(main_steps > 0, tiles_m, 0)
        main_steps = tl.maximum(main_steps, 1)
    steps = main_steps if low_a is None else main_steps + tl.cdiv(R, BK)
    tl.assume(steps > 0)  # Without it ptxas may wait after every wgmma.
    for index in tl.range(tl.program_id(0), tiles_m * tiles_n, tl.num_programs(0), flatten=TMA):
        m, n = tile_origin(index, tiles_m, tiles_n, BM, STEP_N)
        acc = tl.zeros((BM, BN), tl.float32)
        for step in range(steps):
            left = a
            right = b
            k = step * BK
            if low_a is not None:
                left = _select_operand(step < main_steps, a, low_a, TMA)
                right = _select_operand(step < main_steps, b, low_b, TMA)
                k = tl.where(step < main_steps, k, k - main_steps * BK)
            if A_TRANSPOSED:
                x = load_tile(left, k, m, BK, BM, TMA).T
            else:
                x = load_tile(left, m, k, BM, BK, TMA)
            if B_TRANSPOSED:
                w = load_weight(right, n, k, N, BN, BK, PAIRED, TMA).T
            else:
                w = load_tile(right, k, n, BK, BN, TMA)
            acc = tl.dot(x, w, acc, input_precision="ieee")
        apply_epilogue(
            acc,
            m,
            n,
            out,
            out_up,
            aux,
            aux_up,
            bias,
            rotation,
            None,  # row_amax
            None,  # column_amax
            M,
            N,
            EPILOGUE,
            FUNCTION,
            HEAD,
            FAST_TANH,
            TMA,
            PARTS,
        )


def tiles(card: cards.Card, itemsize: int, tma: bool) -> list[Tile]:
    """The tiles worth timing, the default first."""
    if itemsize == 4:
        return [Tile(64, 64, 16, 8, 2, 2)]
    if card.tma and not tma:
        return [Tile(128, 128, 32, 8, 3, 4), Tile(64, 128, 32, 4, 3, 4)]
    return list(_TILES[card.like])


def _is_transposed(matrix: Tensor) -> bool:
    """Whether the matrix is the transpose of a row-major one."""
    return matrix.stride(0) == 1 and (matrix.stride(1) != 1 or len(matrix) > 1)


def row_major(matrix: Tensor, transposed: bool) -> Tensor:
    """The matrix or its transpose, copied if its last stride is not 1."""
    if transposed:
        matrix = matrix.T
    return matrix if matrix.stride(1) == 1 else matrix.contiguous()


def weight_operand(weight: Tensor | None, columns: int, depth: int, paired: bool, tma: bool) -> Any:
    """The operand that `load_weight` takes."""
    if paired and tma and weight is not None:
        return operand(weight.unflatten(0, (2, -1)), [2, columns // 2, depth], tma)
    return operand(weight, [columns, depth], tma)


def persistent_programs(
    M: int,
    N: int,
    tile: Tile,
    paired: bool,
    card: cards.Card,
    tma: bool,
    sms: int | None,
) -> int:
    """The fewest programs that need no more waves. The SMs left over go to the other chunk."""
    step_n = tile.columns // 2 if paired else tile.columns
    tile_count = cards.ceil_div(M, tile.rows) * cards.ceil_div(N, step_n)
    if not tma and not sms:
        return tile_count
    waves = cards.ceil_div(tile_count, sms or card.sms)
    return cards.ceil_div(tile_count, waves)


class _MatmulLayout:
    """A call's operands as they are stored, and whether TMA can move them."""

    def __init__(self, a: Tensor, b: Tensor, out: Tensor, epilogue: Epilogue) -> None:
        self.fused = FusedEpilogue.of(out, epilogue)
        self.a_transposed = _is_transposed(a)
        self.b_transposed = self.fused.paired or _is_transposed(b)
        self.a = row_major(a, self.a_transposed)
        self.b = row_major(b, self.b_transposed)

        self.low_a = None
        self.low_b = None
        self.rank = 0
        low_rank = low_rank_of(epilogue)
        if low_rank is not None:
            self.low_a = row_major(low_rank.a, self.a_transposed)
            self.low_b = row_major(low_rank.b, self.b_transposed)
            self.rank = len(low_rank.b)

        self.card = cards.of(a.device)
        self.tma = (
            a.itemsize == 2
            and fits_tma(self.a, self.b, self.low_a, self.low_b)
            and self.fused.suits_tma
        )
        self.tiles = tiles(self.card, a.itemsize, self.tma)
        if limit_of(epilogue):
            self.tiles = [tile for tile in self.tiles if tile.rows <= ROW_STEP]

    def left_operand(self, matrix: Tensor | None, tile: Tile) -> Any:
        block = [tile.depth, tile.rows] if self.a_transposed else [tile.rows, tile.depth]
        return operand(matrix, block, self.tma)

    def right_operand(self, matrix: Tensor | None, tile: Tile) -> Any:
        if self.b_transposed:
            return weight_operand(matrix, tile.columns, tile.depth, self.fused.paired, self.tma)
        return operand(matrix, [tile.depth, tile.columns], self.tma)


def _main_columns(out: Tensor, epilogue: Epilogue) -> int:
    """How many of out's columns the first launch takes.

    That is all of them, unless TMA could store all but the last few of very many, as of logits.
    """
    width = out.shape[1]
    plain = isinstance(epilogue, Bias) and epilogue.bias is None and epilogue.low_rank is None
    if plain and width >= SPLIT_WIDTH and out.itemsize == 2 and fits_tma(out):
        return width - width % 8
    return width


def tiles_for(a: Tensor, b: Tensor, out: Tensor, epilogue: Epilogue) -> list[Tile]:
    """The tiles worth timing for this call, the default first."""
    width = _main_columns(out, epilogue)
    if width < out.shape[1]:
        b = b[:, :width]
        out = out[:, :width]
    return _MatmulLayout(a, b, out, epilogue).tiles


def matmul(
    a: Tensor,
    b: Tensor,
    out: Tensor,
    epilogue: Epilogue = PLAIN,
    tile: Tile | None = None,
    sms: int | None = None,
    fuse_rotary: bool = True,
) -> Tensor:
    """out = epilogue(a [M, K] @ b [K, N]), on at most `sms` SMs.

    `Rotate` takes a second launch if the tile does not allow it, or without `fuse_rotary`.
    """
    width = _main_columns(out, epilogue)
    if width < out.shape[1]:
        matmul(a, b[:, :width], out[:, :width], epilogue, tile, sms)
        matmul(a, b[:, width:], out[:, width:], epilogue, sms=sms)
        return out

    layout = _MatmulLayout(a, b, out, epilogue)
    tile = tile or layout.tiles[0]
    if isinstance(epilogue, Rotate) and not (
        fuse_rotary and rotates_in_tile(out, epilogue, tile, fp8=False)
    ):
        matmul(a, b, out, Bias(epilogue.bias, epilogue.low_rank), tile, sms)
        apply_rotary(out, epilogue.angles, epilogue.heads, epilogue.norm)
        return out

    fused, tile = layout.fused.fitted(tile, layout.card, layout.tma)
    limit = limit_of(epilogue)
    M, K = a.shape
    N = b.shape[1] // 2 if fused.paired else b.shape[1]
    programs = persistent_programs(M, N, tile, fused.paired, layout.card, layout.tma, sms)
    _matmul_kernel[(programs,)](
        layout.left_operand(layout.a, tile),
        layout.right_operand(layout.b, tile),
        layout.left_operand(layout.low_a, tile),
        layout.right_operand(layout.low_b, tile),
        *fused.arguments(tile, layout.tma),
        M,
        N,
        K,
        layout.rank,
        limit.rows if limit and not limit.summed else None,
        limit.rows if limit and limit.summed else None,
        fused.kind,
        fused.function,
        fused.head,
        takes_fast_tanh(a),
        layout.a_transposed,
        layout.b_transposed,
        layout.tma,
        tile.rows,
        tile.columns,
        tile.depth,
        tile.parts,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return out
