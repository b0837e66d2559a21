"""A persistent matmul that keeps to an SM budget and fuses its epilogue. Its twin is in epilogues.py."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from . import cards
from .activations import approximate
from .endings import Ending, Tile, finish
from .epilogues import PLAIN, Bias, Epilogue
from .launch import Kernel
from .operands import fits_tma, load_tile, operand, pointers

SPLIT_WIDTH = (
    1024  # From here on, a second launch for a few odd columns costs less than doing without TMA.
)

# For 16-bit operands, by card.
_TILES = {
    "H100": (Tile(128, 256, 64, 8, 4, 4), Tile(128, 256, 64, 8, 3, 2), Tile(128, 128, 64, 8, 5, 2)),
    "B200": (Tile(128, 128, 64, 8, 4, 4), Tile(128, 256, 64, 8, 4, 4), Tile(128, 128, 64, 4, 4, 4)),
    "A100": (Tile(128, 128, 32, 8, 3, 4), Tile(128, 128, 32, 8, 5, 4), Tile(64, 256, 32, 8, 4, 4)),
    "L40S": (Tile(128, 128, 32, 8, 3, 4), Tile(64, 256, 32, 8, 4, 4), Tile(64, 128, 32, 4, 3, 4)),
    "MI300X": (
        Tile(128, 128, 64, 4, 2, 4),
        Tile(128, 256, 64, 8, 2, 4),
        Tile(256, 128, 32, 8, 2, 4),
    ),
}


@triton.jit
def load_weight(
    b: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    N: tl.tensor,
    BN: tl.constexpr,
    BK: tl.constexpr,
    PAIRED: tl.constexpr,
    TMA: tl.constexpr,
) -> tl.tensor:
    """[BN, BK]. If paired, BN / 2 gate rows above their BN / 2 value rows, so that one product holds both."""
    if not PAIRED:
        tile = load_tile(b, n, k, BN, BK, TMA)
    elif TMA:
        tile = b.load([0, n, k]).reshape(BN, BK)
    else:
        rows = n + tl.arange(0, BN) % (BN // 2)
        at, inside = pointers(b, rows + tl.arange(0, BN) // (BN // 2) * N, k + tl.arange(0, BK))
        tile = tl.load(at, inside, 0.0)
    return tile


@triton.jit
def corner_of(
    index: tl.tensor, tall: tl.tensor, wide: tl.tensor, BM: tl.constexpr, STEP: tl.constexpr
) -> tl.tuple:
    """Tiles go down bands of 8, so that neighbours share operands in L2."""
    band = index // (8 * wide) * 8
    height = tl.minimum(tall - band, 8)
    return (band + index % (8 * wide) % height) * BM, index % (8 * wide) // height * STEP


@triton.jit
def _either(first: tl.tensor, one: tl.tensor, other: tl.tensor, TMA: tl.constexpr) -> tl.tensor:
    if TMA:
        if first:  # (Triton's conditional expression takes no descriptors.)
            chosen = one
        else:
            chosen = other
    else:  # Part by part, since Triton makes a constant of a size that is 1.
        base, height = one[0] if first else other[0], tl.where(first, one[1], other[1])
        chosen = base, height, tl.where(first, one[2], other[2]), tl.where(first, one[3], other[3])
    return chosen


@Kernel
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
    """The low-rank product is the last steps of the same loop, and so shares its pipeline and its shared memory."""
    PAIRED: tl.constexpr = EPILOGUE == "activate" and side_up is not None
    STEP: tl.constexpr = BN // 2 if PAIRED else BN
    tall, wide, deep = tl.cdiv(M, BM), tl.cdiv(N, STEP), tl.cdiv(K, BK)
    steps = deep if low_a is None else deep + tl.cdiv(R, BK)
    tl.assume(steps > 0)  # Without it ptxas may wait after every wgmma.
    for index in tl.range(tl.program_id(0), tall * wide, tl.num_programs(0), flatten=TMA):
        m, corner = corner_of(index, tall, wide, BM, STEP)
        total = tl.zeros((BM, BN), tl.float32)
        for step in range(steps):
            p, q, k = a, b, step * BK
            if low_a is not None:
                p, q = _either(step < deep, a, low_a, TMA), _either(step < deep, b, low_b, TMA)
                k = tl.where(step < deep, k, k - deep * BK)
            x = (
                load_tile(p, k, m, BK, BM, TMA).T
                if A_TRANSPOSED
                else load_tile(p, m, k, BM, BK, TMA)
            )
            if B_TRANSPOSED:
                w = load_weight(q, corner, k, N, BN, BK, PAIRED, TMA).T
            else:
                w = load_tile(q, k, corner, BK, BN, TMA)
            total = tl.dot(x, w, total, input_precision="ieee")
        finish(
            total,
            m,
            corner,
            out,
            out_up,
            side,
            side_up,
            bias,
            None,
            None,
            M,
            N,
            EPILOGUE,
            FUNCTION,
            FAST,
            TMA,
            PARTS,
        )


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


def stored_as(matrix: Tensor, transposed: bool) -> Tensor:
    matrix = matrix.T if transposed else matrix
    return matrix if matrix.stride(1) == 1 else matrix.contiguous()


def weight_operand(weight: Tensor | None, columns: int, depth: int, paired: bool, tma: bool) -> Any:
    """For `load_weight`."""
    if paired and tma and weight is not None:
        return operand(weight.unflatten(0, (2, -1)), [2, columns // 2, depth], tma)
    return operand(weight, [columns, depth], tma)


def persistent_programs(
    M: int, N: int, tile: Tile, paired: bool, card: cards.Card, tma: bool, sms: int | None
) -> int:
    """The fewest that need no more waves: the SMs left over go to the other chunk's stream."""
    count = cards.ceil_div(M, tile.rows) * cards.ceil_div(N, tile.columns // (1 + paired))
    return cards.ceil_div(count, cards.ceil_div(count, sms or card.sms)) if tma or sms else count


class _Layout:
    """A call's operands as they are stored, and whether TMA can move them."""

    def __init__(self, a: Tensor, b: Tensor, out: Tensor, epilogue: Epilogue) -> None:
        self.ending = Ending.of(out, epilogue)
        self.a, self.a_transposed = _stored(a)
        self.b, self.b_transposed = (stored_as(b, True), True) if self.ending.paired else _stored(b)
        self.low_a = self.low_b = None
        if low_rank := getattr(epilogue, "low_rank", None):
            self.low_a = stored_as(low_rank.a, self.a_transposed)
            self.low_b = stored_as(low_rank.b, self.b_transposed)
        self.card = cards.of(a.device)
        self.tma = (
            a.itemsize == 2
            and fits_tma(self.a, self.b, self.low_a, self.low_b)
            and self.ending.suits_tma
        )
        self.tiles = tiles(self.card, a.itemsize, self.tma)


def _main_columns(out: Tensor, epilogue: Epilogue) -> int:
    """Where TMA could store all but the last few columns of a wide result, such as logits, how many those are."""
    width = out.shape[1]
    plain = isinstance(epilogue, Bias) and epilogue.bias is None and epilogue.low_rank is None
    return (
        width - width % 8
        if plain and width >= SPLIT_WIDTH and out.itemsize == 2 and fits_tma(out)
        else width
    )


def tiles_for(a: Tensor, b: Tensor, out: Tensor, epilogue: Epilogue) -> list[Tile]:
    width = _main_columns(out, epilogue)
    if width < out.shape[1]:
        b, out = b[:, :width], out[:, :width]
    return _Layout(a, b, out, epilogue).tiles


def matmul(
    a: Tensor,
    b: Tensor,
    out: Tensor,
    epilogue: Epilogue = PLAIN,
    tile: Tile | None = None,
    sms: int | None = None,
) -> Tensor:
    """out = epilogue(a [M, K] @ b [K, N]) on at most `sms` SMs. Either operand may be a transposed view."""
    width = _main_columns(out, epilogue)
    if width < out.shape[1]:
        matmul(a, b[:, :width], out[:, :width], PLAIN, tile, sms)
        matmul(a, b[:, width:], out[:, width:], PLAIN, None, sms)
        return out
    layout = _Layout(a, b, out, epilogue)
    card, tma, paired = layout.card, layout.tma, layout.ending.paired
    a_transposed, b_transposed = layout.a_transposed, layout.b_transposed
    (M, K), N = a.shape, b.shape[1] // (1 + paired)
    low_rank = getattr(epilogue, "low_rank", None)
    ending, tile = layout.ending.fitted(tile or layout.tiles[0], card, tma)
    rows, columns, depth, warps, stages, parts = tile

    def factors(a: Tensor | None, b: Tensor | None) -> tuple[Any, Any]:
        left = operand(a, [depth, rows] if a_transposed else [rows, depth], tma)
        if b_transposed:
            return left, weight_operand(b, columns, depth, paired, tma)
        return left, operand(b, [depth, columns], tma)

    _matmul[(persistent_programs(M, N, tile, paired, card, tma, sms),)](
        *factors(layout.a, layout.b),
        *factors(layout.low_a, layout.low_b),
        *ending.operands(tile, tma),
        *(M, N, K, len(low_rank.b) if low_rank else 0),
        *(
            ending.kind,
            ending.function,
            approximate(a),
            a_transposed,
            b_transposed,
            tma,
            rows,
            columns,
            depth,
            parts,
        ),
        num_warps=warps,
        num_stages=stages,
    )
    return out
