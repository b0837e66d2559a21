"""matmul.py's kernel for fp8 operands with a scale a row. Its twin is in fp8_reference.py.

The matrix units of an H100 or an L40S keep only 13 bits of a running sum, and cut off the rest. A long sum of products
that share a sign therefore comes out too small: by a fifth, for a weight's gradient over 16,384 tokens. So the sum is
moved into an fp32 one every `RUN` products. That needs a second accumulator, and so a narrower tile. The forward pass
does without, as it does in torchao and Transformer Engine.
"""

import triton
import triton.language as tl
from torch import Tensor

from . import cards
from .activations import approximate
from .endings import Ending, Tile, finish
from .epilogues import PLAIN, Accumulate, Epilogue
from .fp8 import Amax, Fp8Tensor
from .launch import Kernel
from .matmul import corner_of, load_weight, persistent_programs, stored_as, weight_operand
from .operands import fits_tma, load_tile, operand

LOW_DEPTH = 32  # of a low-rank term, at a time
RUN = 512  # products that the matrix units add up alone

_TILES = {
    "H100": (
        Tile(128, 256, 128, 8, 4, 4),
        Tile(128, 256, 128, 8, 3, 2),
        Tile(128, 128, 128, 8, 5, 2),
    ),
    "B200": (
        Tile(128, 128, 128, 8, 4, 4),
    ),  # A wider one spills, or outgrows shared or tensor memory.
    "L40S": (Tile(128, 128, 64, 8, 3, 4), Tile(64, 128, 64, 4, 3, 4)),
    "MI300X": (Tile(128, 128, 128, 8, 2, 4), Tile(128, 256, 64, 8, 2, 4)),
}
# With room for the second accumulator, on the cards that need one.
_TILES_IN_RUNS = {
    "H100": (Tile(128, 128, 128, 8, 5, 2), Tile(128, 128, 128, 8, 4, 2)),
    "L40S": (Tile(128, 64, 64, 8, 3, 4), Tile(64, 128, 64, 8, 3, 4)),
}


@triton.jit
def _scales(at: tl.tensor, stride: tl.tensor, rows: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.load(at + rows.to(tl.int64) * stride, inside, 0.0)


@triton.jit
def _sum(
    a: tl.tensor,
    b: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    first: tl.tensor,
    steps: tl.tensor,
    N: tl.tensor,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    PAIRED: tl.constexpr,
    TMA: tl.constexpr,
) -> tl.tensor:
    """[BM, BN]: the products of so many steps from the `first` on, as the matrix units add them up."""
    total = tl.zeros((BM, BN), tl.float32)
    for step in range(steps):
        k = (first + step) * BK
        total = tl.dot(
            load_tile(a, m, k, BM, BK, TMA), load_weight(b, n, k, N, BN, BK, PAIRED, TMA).T, total
        )
    return total


@Kernel
@triton.jit(do_not_specialize=["M", "N", "K", "stride"])
def _fp8_matmul(
    a: tl.tensor,
    b: tl.tensor,
    a_scales: tl.tensor,
    b_scales: tl.tensor,
    stride: tl.tensor,
    low_a: tl.tensor,
    low_b: tl.tensor,
    out: tl.tensor,
    out_up: tl.tensor,
    side: tl.tensor,
    side_up: tl.tensor,
    bias: tl.tensor,
    row_peaks: tl.tensor,
    column_peaks: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    RUN_STEPS: tl.constexpr,
    LOW_STEPS: tl.constexpr,
    LOW: tl.constexpr,
    EPILOGUE: tl.constexpr,
    FUNCTION: tl.constexpr,
    FAST: tl.constexpr,
    TMA: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    """With RUN_STEPS, the sum moves into fp32 after that many steps. The low-rank term follows the scales."""
    PAIRED: tl.constexpr = EPILOGUE == "activate" and side_up is not None
    STEP: tl.constexpr = BN // 2 if PAIRED else BN
    tall, wide, steps = tl.cdiv(M, BM), tl.cdiv(N, STEP), tl.cdiv(K, BK)
    tl.assume(steps > 0)
    for index in tl.range(
        tl.program_id(0), tall * wide, tl.num_programs(0), flatten=TMA and RUN_STEPS is None
    ):
        m, corner = corner_of(index, tall, wide, BM, STEP)
        if RUN_STEPS is None:
            total = _sum(a, b, m, corner, 0, steps, N, BM, BN, BK, PAIRED, TMA)
        else:  # An `if` in one loop would make ptxas wait after every wgmma. Past K, the loads give zeros.
            total = tl.zeros((BM, BN), tl.float32)
            for first in tl.range(0, steps, RUN_STEPS, flatten=TMA):
                total += _sum(a, b, m, corner, first, RUN_STEPS, N, BM, BN, BK, PAIRED, TMA)
        rows, columns = m + tl.arange(0, BM), corner + tl.arange(0, BN) % STEP
        total *= _scales(a_scales, stride, rows, rows < M)[:, None]
        total *= _scales(b_scales, stride, columns + tl.arange(0, BN) // STEP * N, columns < N)[
            None, :
        ]
        for low in tl.static_range(LOW_STEPS):
            w = load_weight(low_b, corner, low * LOW, N, BN, LOW, PAIRED, TMA)
            total = tl.dot(
                load_tile(low_a, m, low * LOW, BM, LOW, TMA), w.T, total, input_precision="ieee"
            )
        finish(
            total, m, corner, out, out_up, side, side_up, bias, row_peaks, column_peaks, M, N,
            EPILOGUE, FUNCTION, FAST, TMA, PARTS,
        )  # fmt: skip


def tiles(card: cards.Card, wide_results: bool, tma: bool, in_runs: bool = False) -> list[Tile]:
    """The shapes worth timing, the default first. `wide_results` are a model's rows in fp32."""
    if wide_results:
        return [Tile(64, 64, 128, 8, 2, 2)]
    if card.tma and not tma:
        return [Tile(64, 128, 128, 8, 3, 4)]
    return list((_TILES_IN_RUNS if in_runs else _TILES)[card.like])


def tiles_for(depth: int, out: Tensor, epilogue: Epilogue, fast_sum: bool) -> list[Tile]:
    return _Layout(depth, out, epilogue, fast_sum).tiles


class _Layout:
    """All that follows from a call's results, and from the length of its sums."""

    def __init__(self, depth: int, out: Tensor, epilogue: Epilogue, fast_sum: bool) -> None:
        self.ending, low_rank = Ending.of(out, epilogue), getattr(epilogue, "low_rank", None)
        self.low = (
            [stored_as(low_rank.a, False), stored_as(low_rank.b, True)]
            if low_rank
            else [None, None]
        )
        wide, self.card = (
            out.itemsize == 4 and not isinstance(epilogue, Accumulate),
            cards.of(out.device),
        )
        self.tma = not wide and fits_tma(out, *self.low) and self.ending.suits_tma
        # A weight's gradient sums over tokens, and keeps one build however many those are.
        long_sum = depth > RUN or isinstance(epilogue, Accumulate)
        self.in_runs = long_sum and not fast_sum and self.card.like in _TILES_IN_RUNS
        self.tiles = tiles(self.card, wide, self.tma, self.in_runs)


def matmul(
    a: Fp8Tensor,
    b: Fp8Tensor,
    out: Tensor,
    epilogue: Epilogue = PLAIN,
    amax: Amax | None = None,
    tile: Tile | None = None,
    sms: int | None = None,
    fast_sum: bool = False,
) -> Tensor:
    """out = epilogue(a [M, K] @ b [N, K].T) on at most `sms` SMs. An activation or its gradient also fills `amax`.

    `fast_sum` leaves the whole sum to the matrix units.
    """
    layout = _Layout(a.values.shape[1], out, epilogue, fast_sum)
    tma, (low_a, low_b) = layout.tma, layout.low
    ending, tile = layout.ending.fitted(tile or layout.tiles[0], layout.card, tma)
    (M, K), N = a.values.shape, len(b.values) // (1 + ending.paired)
    if (
        tma and low_a is not None and tile.columns > 128
    ):  # Its tiles need a stage's worth of shared memory.
        tile = tile._replace(stages=3)
    if ending.kind == "gradient":  # In two parts, with the peaks, it spills.
        tile = tile._replace(parts=4)
    _fp8_matmul[(persistent_programs(M, N, tile, ending.paired, layout.card, tma, sms),)](
        operand(a.values, [tile.rows, tile.depth], tma),
        weight_operand(b.values, tile.columns, tile.depth, ending.paired, tma),
        *(a.scales, b.scales, a.scales.stride(0)),
        operand(low_a, [tile.rows, LOW_DEPTH], tma),
        weight_operand(low_b, tile.columns, LOW_DEPTH, ending.paired, tma),
        *ending.operands(tile, tma),
        *(amax or (None, None)),
        *(M, N, K, RUN // tile.depth if layout.in_runs else None),
        *(0 if low_a is None else cards.ceil_div(low_a.shape[1], LOW_DEPTH), LOW_DEPTH),
        *(
            ending.kind,
            ending.function,
            approximate(out),
            tma,
            tile.rows,
            tile.columns,
            tile.depth,
            tile.parts,
        ),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return out
