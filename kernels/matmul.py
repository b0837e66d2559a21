"""A persistent matmul that keeps to an SM budget and fuses its epilogue. Its twin is in epilogues.py."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from . import cards
from .activations import approximate, value_and_slope
from .epilogues import PLAIN, Accumulate, Activate, ActivateGradient, Bias, Epilogue
from .operands import fits_tma, load_tile, operand, pointers, store_tile


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    parts: int  # The epilogue takes the tile in 2 or 4 column parts, which keeps it in registers.


# For 16-bit operands, by card.
_TILES = {
    "H100": (Tile(128, 256, 64, 8, 4, 4), Tile(128, 256, 64, 8, 3, 2), Tile(128, 128, 64, 8, 5, 2)),
    "B200": (Tile(128, 128, 64, 8, 4, 4), Tile(128, 256, 64, 8, 4, 4), Tile(128, 128, 64, 4, 4, 4)),
    "A100": (Tile(128, 128, 32, 8, 3, 4), Tile(128, 128, 32, 8, 5, 4), Tile(64, 256, 32, 8, 4, 4)),
    "L40S": (Tile(128, 128, 32, 8, 3, 4), Tile(64, 256, 32, 8, 4, 4), Tile(64, 128, 32, 4, 3, 4)),
    "MI300X": (Tile(128, 128, 64, 4, 2, 4), Tile(128, 256, 64, 8, 2, 4), Tile(256, 128, 32, 8, 2, 4)),
}


@triton.jit
def _halves(tile: tl.tensor) -> tl.tuple:
    return tl.split(tl.permute(tl.reshape(tile, (tile.shape[0], 2, tile.shape[1] // 2)), (0, 2, 1)))


@triton.jit
def column_parts(tile: tl.tensor, PARTS: tl.constexpr) -> tl.tuple:
    left, right = _halves(tile)
    if PARTS == 2:
        return left, right
    else:
        first, second = _halves(left)
        third, fourth = _halves(right)
        return first, second, third, fourth


@triton.jit
def _biased(part: tl.tensor, bias: tl.tensor, offset: tl.tensor, n: tl.tensor, N: tl.tensor) -> tl.tensor:
    if bias is not None:
        columns = n + tl.arange(0, part.shape[1])
        part += tl.load(bias + offset + columns, columns < N, 0.0).to(tl.float32)[None, :]
    return part


@triton.jit
def _load_gated(
    b: tl.tensor, n: tl.tensor, k: tl.tensor, N: tl.tensor, BN: tl.constexpr, BK: tl.constexpr, TMA: tl.constexpr
) -> tl.tensor:
    """BN / 2 gate rows of the weight above their BN / 2 value rows, so that one product holds both."""
    if TMA:
        tile = b.load([0, n, k]).reshape(BN, BK)
    else:
        rows = n + tl.arange(0, BN) % (BN // 2)
        at, inside = pointers(b, rows + tl.arange(0, BN) // (BN // 2) * N, k + tl.arange(0, BK))
        tile = tl.load(at, inside, 0.0)
    return tile


@triton.jit
def _either(first: tl.tensor, one: tl.tensor, other: tl.tensor, TMA: tl.constexpr) -> tl.tensor:
    if TMA:
        if first:  # noqa: SIM108 (Triton's conditional expression takes no descriptors.)
            chosen = one
        else:
            chosen = other
    else:  # Part by part, since Triton makes a constant of a size that is 1.
        base, height = one[0] if first else other[0], tl.where(first, one[1], other[1])
        chosen = base, height, tl.where(first, one[2], other[2]), tl.where(first, one[3], other[3])
    return chosen


@triton.jit(do_not_specialize=["M", "N", "K", "R"])
def _matmul(
    a: tl.tensor,
    b: tl.tensor,
    low_a: tl.tensor,
    low_b: tl.tensor,
    out: tl.tensor,
    out_up: tl.tensor,
    side: tl.tensor,
    side_up: tl.tensor,
    bias: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    R: tl.tensor,
    EPILOGUE: tl.constexpr,
    FUNCTION: tl.constexpr,
    FAST: tl.constexpr,
    A_TRANSPOSED: tl.constexpr,
    B_TRANSPOSED: tl.constexpr,
    TMA: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    """`side` is the epilogue's other matrix (pre, or total). The `_up` operands are the value halves when gated.

    The low-rank product is the last steps of the same loop, and so shares its pipeline and its shared memory.
    """
    PAIRED: tl.constexpr = EPILOGUE == "activate" and side_up is not None
    STEP: tl.constexpr = BN // 2 if PAIRED else BN
    WIDTH: tl.constexpr = BN // PARTS
    tall, wide, deep = tl.cdiv(M, BM), tl.cdiv(N, STEP), tl.cdiv(K, BK)
    steps = deep if low_a is None else deep + tl.cdiv(R, BK)
    tl.assume(steps > 0)  # Without it ptxas may wait after every wgmma.
    for index in tl.range(tl.program_id(0), tall * wide, tl.num_programs(0), flatten=TMA):
        band = index // (8 * wide) * 8  # Tiles go down bands of 8, so that neighbours share operands in L2.
        height = tl.minimum(tall - band, 8)
        m, corner = (band + index % (8 * wide) % height) * BM, index % (8 * wide) // height * STEP
        total = tl.zeros((BM, BN), tl.float32)
        for step in range(steps):
            p, q, k = a, b, step * BK
            if low_a is not None:
                p, q = _either(step < deep, a, low_a, TMA), _either(step < deep, b, low_b, TMA)
                k = tl.where(step < deep, k, k - deep * BK)
            x = load_tile(p, k, m, BK, BM, TMA).T if A_TRANSPOSED else load_tile(p, m, k, BM, BK, TMA)
            if PAIRED:
                w = _load_gated(q, corner, k, N, BN, BK, TMA).T
            else:
                w = load_tile(q, corner, k, BN, BK, TMA).T if B_TRANSPOSED else load_tile(q, k, corner, BK, BN, TMA)
            total = tl.dot(x, w, total, input_precision="ieee")

        parts = column_parts(total, PARTS)
        for i in tl.static_range(STEP // WIDTH):
            n = corner + i * WIDTH
            part = _biased(parts[i], bias, 0, n, N)
            if EPILOGUE == "activate":
                store_tile(side, m, n, part, TMA)
                part, _ = value_and_slope(part, FUNCTION, FAST)
                if PAIRED:
                    up = _biased(parts[i + PARTS // 2], bias, N, n, N)
                    store_tile(side_up, m, n, up, TMA)
                    part *= up
            elif EPILOGUE == "gradient":
                value, slope = value_and_slope(load_tile(side, m, n, BM, WIDTH, TMA).to(tl.float32), FUNCTION, FAST)
                if side_up is not None:
                    slope *= load_tile(side_up, m, n, BM, WIDTH, TMA).to(tl.float32)
                    store_tile(out_up, m, n, part * value, TMA)
                part *= slope
            elif EPILOGUE == "add":
                part += load_tile(side, m, n, BM, WIDTH, TMA)
            if EPILOGUE == "reduce":  # One addition an element, so the bits do not depend on timing.
                out.atomic_add([m, n], part)
            else:
                store_tile(out, m, n, part, TMA)


def tiles(card: cards.Card, itemsize: int, tma: bool) -> list[Tile]:
    """The shapes worth timing, the default first."""
    if itemsize == 4:
        return [Tile(64, 64, 16, 8, 2, 2)]
    if card.tma and not tma:
        return [Tile(128, 128, 32, 8, 3, 4), Tile(64, 128, 32, 4, 3, 4)]
    return list(_TILES[card.like])


def _stored(matrix: Tensor) -> tuple[Tensor, bool]:
    """The row-major tensor behind a matrix, and whether the matrix is its transpose."""
    if matrix.stride(0) == 1 and (matrix.stride(1) != 1 or len(matrix) > 1):
        return matrix.T, True
    return (matrix if matrix.stride(1) == 1 else matrix.contiguous()), False


def _stored_as(matrix: Tensor, transposed: bool) -> Tensor:
    matrix = matrix.T if transposed else matrix
    return matrix if matrix.stride(1) == 1 else matrix.contiguous()


def matmul(
    a: Tensor, b: Tensor, out: Tensor, epilogue: Epilogue = PLAIN, tile: Tile | None = None, sms: int | None = None
) -> Tensor:
    """out = epilogue(a [M, K] @ b [K, N]) on at most `sms` SMs. Either operand may be a transposed view."""
    (M, K), N, result = a.shape, b.shape[1], out
    (a, a_transposed), (b, b_transposed) = _stored(a), _stored(b)
    kind, function, gated = "store", "", False
    bias = side = side_up = out_up = None
    match epilogue:
        case Bias():
            bias = epilogue.bias
        case Activate():
            kind, (function, gated), side, bias = "activate", epilogue.activation, epilogue.pre, epilogue.bias
        case ActivateGradient():
            kind, (function, gated), side = "gradient", epilogue.activation, epilogue.pre
        case Accumulate() if epilogue.total is not None:
            kind, side = "add", epilogue.total
    paired = gated and kind == "activate"
    if gated and side is not None:
        side, side_up = side.chunk(2, 1)
        if paired:
            N, b, b_transposed = N // 2, (b if b_transposed else b.T.contiguous()), True
        else:
            out, out_up = out.chunk(2, 1)

    low_a = low_b = None
    if low_rank := getattr(epilogue, "low_rank", None):
        low_a, low_b = _stored_as(low_rank.a, a_transposed), _stored_as(low_rank.b, b_transposed)

    card, tma = cards.of(a.device), a.itemsize == 2 and fits_tma(a, b, low_a, low_b, out, out_up, side, side_up)
    rows, columns, depth, warps, stages, parts = tile or tiles(card, a.itemsize, tma)[0]
    if tma and side is out and (columns <= 128 or card.like == "H100"):  # A B200 would stage all of a wide tile.
        kind, side = "reduce", None
    if tma and kind == "add" and columns > 128:  # The fp32 operand needs a stage's worth of shared memory.
        stages, parts = 3, 4

    def factors(a: Tensor | None, b: Tensor | None) -> tuple[Any, Any]:
        left = operand(a, [depth, rows] if a_transposed else [rows, depth], tma)
        if paired and tma and b is not None:
            return left, operand(b.unflatten(0, (2, N)), [2, columns // 2, depth], tma)
        return left, operand(b, [columns, depth] if b_transposed else [depth, columns], tma)

    count = cards.blocks(M, rows) * cards.blocks(N, columns // 2 if paired else columns)
    # The fewest programs that need no more waves: the SMs left over go to the other chunk's stream.
    programs = cards.blocks(count, cards.blocks(count, sms or card.sms)) if tma or sms else count
    _matmul[(programs,)](
        *factors(a, b),
        *factors(low_a, low_b),
        *(operand(t, [rows, columns // parts], tma) for t in (out, out_up, side, side_up)),
        *(bias, M, N, K, len(low_rank.b) if low_rank else 0),
        *(kind, function, approximate(a), a_transposed, b_transposed, tma, rows, columns, depth, parts),
        num_warps=warps,
        num_stages=stages,
    )
    return result
