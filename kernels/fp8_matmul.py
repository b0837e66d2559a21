"""matmul.py's kernel for fp8 operands with a scale a row. Its reference is in fp8_reference.py.

The matrix units of an H100 or an L40S keep only 13 bits of a running sum, and cut off the rest. A
long sum of products that share a sign therefore comes out too small: by a fifth, for a weight's
gradient over 16,384 tokens. So the sum is promoted to an fp32 one every `PROMOTE_EVERY` products.
That needs a second accumulator, and so a tile with fewer columns. The forward pass does without,
as it does in torchao and Transformer Engine. A B200 and an RTX 5090 keep 25 bits, and need none.

Shapes:
    M, N, K     a [M, K] @ b [N, K].T. Under a gated activation b has 2N rows.
    R           the rank of a low-rank term
    BM, BN, BK  a tile's sizes, and BR its step along R
    m, n, k     where a tile begins
"""

import triton
import triton.language as tl
from torch import Tensor

from . import cards
from .activations import takes_fast_tanh
from .epilogues import PLAIN, Accumulate, Bias, Epilogue, Rotate, low_rank_of
from .fp8 import Amax, Fp8Tensor
from .fused_epilogue import FusedEpilogue, Tile, apply_epilogue, rotates_in_tile
from .launch import Kernel
from .matmul import load_weight, persistent_programs, row_major, tile_origin, weight_operand
from .operands import fits_tma, load_tile, operand
from .rotary import apply_rotary

LOW_RANK_STEP = 32  # BR
PROMOTE_EVERY = 512  # products that the matrix units add up alone

_TILES = {
    "H100": (
        Tile(128, 256, 128, 8, 4, 4),
        Tile(128, 256, 128, 8, 3, 2),
        Tile(128, 128, 128, 8, 5, 2),
    ),
    # With more columns it spills, or outgrows shared or tensor memory.
    "B200": (Tile(128, 128, 128, 8, 4, 4),),
    "L40S": (Tile(128, 128, 64, 8, 3, 4), Tile(64, 128, 64, 4, 3, 4)),
    "RTX 5090": (Tile(128, 128, 128, 8, 3, 4), Tile(128, 128, 64, 8, 4, 4)),
    "MI300X": (Tile(128, 128, 128, 8, 2, 4), Tile(128, 256, 64, 8, 2, 4)),
}
# With room for the second accumulator, on the cards that need one.
_PROMOTING_TILES = {
    "H100": (Tile(128, 128, 128, 8, 5, 2), Tile(128, 128, 128, 8, 4, 2)),
    "L40S": (Tile(128, 64, 64, 8, 3, 4), Tile(64, 128, 64, 8, 3, 4)),
}


@triton.jit
def _load_scales(
    scales: tl.tensor,
    stride: tl.tensor,
    rows: tl.tensor,
    mask: tl.tensor,
) -> tl.tensor:
    return tl.load(scales + rows.to(tl.int64) * stride, mask, 0.0)


@triton.jit
def _sum_products(
    a: tl.tensor,
    b: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    first_step: tl.tensor,
    steps: tl.tensor,
    N: tl.tensor,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    PAIRED: tl.constexpr,
    TMA: tl.constexpr,
) -> tl.tensor:
    """The [BM, BN] sum over some steps along K, as the matrix units add it up."""
    acc = tl.zeros((BM, BN), tl.float32)
    for step in range(steps):
        k = (first_step + step) * BK
        x = load_tile(a, m, k, BM, BK, TMA)
        w = load_weight(b, n, k, N, BN, BK, PAIRED, TMA)
        acc = tl.dot(x, w.T, acc)
    return acc


@Kernel
@triton.jit(do_not_specialize=["M", "N", "K", "scale_stride"])
def _fp8_matmul_kernel(
    a: tl.tensor,  # fp8 [M, K]
    b: tl.tensor,  # fp8 [N, K]
    a_scales: tl.tensor,  # fp32 [M]
    b_scales: tl.tensor,  # fp32 [N]
    scale_stride: tl.tensor,
    low_a: tl.tensor,  # [M, R] in the model's type, or None
    low_b: tl.tensor,  # [N, R]
    out: tl.tensor,  # [M, N], and so are the next three: see `FusedEpilogue`
    out_up: tl.tensor,
    aux: tl.tensor,
    aux_up: tl.tensor,
    bias: tl.tensor,
    rotation: tl.tuple,
    row_amax: tl.tensor,
    column_amax: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    RUN_STEPS: tl.constexpr,  # along K between two promotions, or None
    LOW_RANK_STEPS: tl.constexpr,
    BR: tl.constexpr,
    EPILOGUE: tl.constexpr,
    FUNCTION: tl.constexpr,
    HEAD: tl.constexpr,
    FAST_TANH: tl.constexpr,
    TMA: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    """Each program loops over tiles: the fp8 product, its scales, and then the low-rank term."""
    PAIRED: tl.constexpr = EPILOGUE == "activate" and aux_up is not None
    STEP_N: tl.constexpr = BN // 2 if PAIRED else BN
    FLATTEN: tl.constexpr = TMA and RUN_STEPS is None
    tiles_m = tl.cdiv(M, BM)
    tiles_n = tl.cdiv(N, STEP_N)
    steps = tl.cdiv(K, BK)
    tl.assume(steps > 0)
    for index in tl.range(tl.program_id(0), tiles_m * tiles_n, tl.num_programs(0), flatten=FLATTEN):
        m, n = tile_origin(index, tiles_m, tiles_n, BM, STEP_N)
        if RUN_STEPS is None:
            acc = _sum_products(a, b, m, n, 0, steps, N, BM, BN, BK, PAIRED, TMA)
        else:
            # An `if` in one loop would make ptxas wait after every wgmma. Past K, loads give zeros.
            acc = tl.zeros((BM, BN), tl.float32)
            for first in tl.range(0, steps, RUN_STEPS, flatten=TMA):
                acc += _sum_products(a, b, m, n, first, RUN_STEPS, N, BM, BN, BK, PAIRED, TMA)

        rows = m + tl.arange(0, BM)
        columns = n + tl.arange(0, BN) % STEP_N
        acc *= _load_scales(a_scales, scale_stride, rows, rows < M)[:, None]
        b_rows = columns + tl.arange(0, BN) // STEP_N * N
        acc *= _load_scales(b_scales, scale_stride, b_rows, columns < N)[None, :]

        for step in tl.static_range(LOW_RANK_STEPS):
            w = load_weight(low_b, n, step * BR, N, BN, BR, PAIRED, TMA)
            x = load_tile(low_a, m, step * BR, BM, BR, TMA)
            acc = tl.dot(x, w.T, acc, input_precision="ieee")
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
            row_amax,
            column_amax,
            M,
            N,
            EPILOGUE,
            FUNCTION,
            HEAD,
            FAST_TANH,
            TMA,
            PARTS,
        )


def tiles(card: cards.Card, fp32_model: bool, tma: bool, promotes: bool = False) -> list[Tile]:
    """The tiles worth timing, the default first."""
    if fp32_model:
        return [Tile(64, 64, 128, 8, 2, 2)]
    if card.tma and not tma:
        return [Tile(64, 128, 128, 8, 3, 4)]
    by_card = _PROMOTING_TILES if promotes else _TILES
    return list(by_card[card.like])


class _Fp8MatmulLayout:
    """All that follows from a call's results, and from the length K of its sums."""

    def __init__(self, K: int, out: Tensor, epilogue: Epilogue, fast_sum: bool) -> None:
        self.fused = FusedEpilogue.of(out, epilogue)
        self.low_a = None
        self.low_b = None
        self.rank = 0
        low_rank = low_rank_of(epilogue)
        if low_rank is not None:
            self.low_a = row_major(low_rank.a, transposed=False)
            self.low_b = row_major(low_rank.b, transposed=True)
            self.rank = low_rank.a.shape[1]

        self.card = cards.of(out.device)
        weight_gradient = isinstance(epilogue, Accumulate)
        fp32_model = out.itemsize == 4 and not weight_gradient
        self.tma = not fp32_model and fits_tma(out, self.low_a, self.low_b) and self.fused.suits_tma
        # A weight's gradient sums over tokens, and keeps one build however many those are.
        long_sum = K > PROMOTE_EVERY or weight_gradient
        self.promotes = long_sum and not fast_sum and self.card.like in _PROMOTING_TILES
        self.tiles = tiles(self.card, fp32_model, self.tma, self.promotes)


def tiles_for(K: int, out: Tensor, epilogue: Epilogue, fast_sum: bool) -> list[Tile]:
    """The tiles worth timing for this call, the default first."""
    return _Fp8MatmulLayout(K, out, epilogue, fast_sum).tiles


def fp8_matmul(
    a: Fp8Tensor,
    b: Fp8Tensor,
    out: Tensor,
    epilogue: Epilogue = PLAIN,
    amax: Amax | None = None,
    fast_sum: bool = False,
    tile: Tile | None = None,
    sms: int | None = None,
    fuse_rotary: bool = True,
) -> Tensor:
    """out = epilogue(a [M, K] @ b [N, K].T), on at most `sms` SMs.

    `Rotate` takes a second launch if the tile does not allow it, or without `fuse_rotary`.
    """
    M, K = a.values.shape
    layout = _Fp8MatmulLayout(K, out, epilogue, fast_sum)
    tile = tile or layout.tiles[0]
    if isinstance(epilogue, Rotate) and not (
        fuse_rotary and rotates_in_tile(out, epilogue, tile, fp8=True)
    ):
        fp8_matmul(a, b, out, Bias(epilogue.bias, epilogue.low_rank), None, fast_sum, tile, sms)
        apply_rotary(out, epilogue.angles, epilogue.heads, epilogue.norm)
        return out

    tma = layout.tma
    fused, tile = layout.fused.fitted(tile, layout.card, tma)
    if tma and layout.low_a is not None and tile.columns > 128:
        tile = tile._replace(stages=3)  # The low-rank tiles need a stage's worth of shared memory.
    if fused.kind == "gradient":
        tile = tile._replace(parts=4)  # In two parts, with the amax, it spills.

    N = len(b.values) // 2 if fused.paired else len(b.values)
    row_amax, column_amax = amax or Amax(None, None)
    run_steps = PROMOTE_EVERY // tile.depth if layout.promotes else None
    programs = persistent_programs(M, N, tile, fused.paired, layout.card, tma, sms)
    _fp8_matmul_kernel[(programs,)](
        operand(a.values, [tile.rows, tile.depth], tma),
        weight_operand(b.values, tile.columns, tile.depth, fused.paired, tma),
        a.scales,
        b.scales,
        a.scales.stride(0),
        operand(layout.low_a, [tile.rows, LOW_RANK_STEP], tma),
        weight_operand(layout.low_b, tile.columns, LOW_RANK_STEP, fused.paired, tma),
        *fused.arguments(tile, tma),
        row_amax,
        column_amax,
        M,
        N,
        K,
        run_steps,
        cards.ceil_div(layout.rank, LOW_RANK_STEP),
        LOW_RANK_STEP,
        fused.kind,
        fused.function,
        fused.head,
        takes_fast_tanh(out),
        tma,
        tile.rows,
        tile.columns,
        tile.depth,
        tile.parts,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return out
