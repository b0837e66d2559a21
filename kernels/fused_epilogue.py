"""How the matmul kernels carry out an epilogue on a finished tile of the product.

An epilogue has up to four [M, N] matrices. A gated activation's [M, 2N] ones are cut in two, and
`_up` is the second half. `aux` is the matrix that is not the result.

    kind      out                  aux
    store     product + bias
    activate  activation(aux)      product + bias, written
    gradient  the gradient of aux  the pre-activation, read
    rotate    Q, K rotated, and V  Q and K before any norm, written
    add       aux + product        the fp32 sum so far, read
    reduce    out + product, added in place by TMA

A tile of a gated `activate` is paired: its left half is gates, and its right half their up
projections.

Shapes:
    M, N    the matrices' rows and columns
    BM, BN  a tile's rows and columns
    m, n    its first row and column
"""

from typing import Any, NamedTuple, Self

import triton
import triton.language as tl
from torch import Tensor

from . import cards
from .activations import value_and_slope
from .epilogues import Accumulate, Activate, ActivateGradient, Bias, Epilogue, Rotate
from .fp8 import magnitude_bits, update_amax
from .operands import ends_on_tma_unit, fits_tma, load_tile, operand, store_tile
from .rotary_epilogue import STRIP_WIDTH, rotation_arguments, store_rotated, suits_strips


class Tile(NamedTuple):
    """A matmul kernel's block sizes and compiler options."""

    rows: int  # BM
    columns: int  # BN
    depth: int  # BK
    warps: int
    stages: int
    parts: int  # The epilogue takes the tile in so many column parts, which keeps it in registers.


@triton.jit
def _column_halves(tile: tl.tensor) -> tl.tuple:
    halves = tl.reshape(tile, (tile.shape[0], 2, tile.shape[1] // 2))
    return tl.split(tl.permute(halves, (0, 2, 1)))


@triton.jit
def _column_quarters(tile: tl.tensor) -> tl.tuple:
    left, right = _column_halves(tile)
    return _column_halves(left) + _column_halves(right)


@triton.jit
def column_parts(tile: tl.tensor, PARTS: tl.constexpr) -> tl.tuple:
    """A [BM, BN] tile as 2, 4 or 8 tiles [BM, BN / PARTS], from left to right."""
    if PARTS == 2:
        return _column_halves(tile)
    elif PARTS == 4:
        return _column_quarters(tile)
    else:
        left, right = _column_halves(tile)
        return _column_quarters(left) + _column_quarters(right)


@triton.jit
def _add_bias(
    part: tl.tensor,
    bias: tl.tensor,
    offset: tl.tensor,  # 0, or N for an up projection
    n: tl.tensor,
    N: tl.tensor,
) -> tl.tensor:
    if bias is not None:
        columns = n + tl.arange(0, part.shape[1])
        part += tl.load(bias + offset + columns, columns < N, 0.0).to(tl.float32)[None, :]
    return part


@triton.jit
def _rounded_amax(amax: tl.tensor, out: tl.tensor, TMA: tl.constexpr) -> tl.tensor:
    """The amax as `out` stores it. Rounding keeps the order, so no other value needs it."""
    DTYPE: tl.constexpr = out.dtype if TMA else out[0].dtype.element_ty
    return magnitude_bits(amax.to(tl.float32, bitcast=True).to(DTYPE).to(tl.float32))


@triton.jit
def _store_result(
    out: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    part: tl.tensor,
    tile_amax: tl.tensor,  # int32 [BM]: of the tile's rows so far
    column_amax: tl.tensor,
    offset: tl.tensor,  # 0, or N for an up projection
    N: tl.tensor,
    TMA: tl.constexpr,
) -> tl.tensor:
    """Stores a part, and returns `tile_amax` raised by it. The compiler drops that if unused.

    Past the matrix's edges the part is zero.
    """
    store_tile(out, m, n, part, TMA)
    if column_amax is not None:
        target = column_amax + offset
        update_amax(target, n, _rounded_amax(tl.max(magnitude_bits(part), 0), out, TMA), N)
    return tl.maximum(tile_amax, tl.max(magnitude_bits(part), 1))


@triton.jit
def apply_epilogue(
    acc: tl.tensor,  # fp32 [BM, BN]
    m: tl.tensor,
    tile_n: tl.tensor,
    out: tl.tensor,
    out_up: tl.tensor,
    aux: tl.tensor,
    aux_up: tl.tensor,
    bias: tl.tensor,  # [N], [2N] or None
    rotation: tl.tuple,  # This and HEAD are None, or as `store_rotated` takes them.
    row_amax: tl.tensor,  # int32 [M] or None: raised to out's
    column_amax: tl.tensor,  # int32 [N], [2N] or None: likewise
    M: tl.tensor,
    N: tl.tensor,
    EPILOGUE: tl.constexpr,
    FUNCTION: tl.constexpr,
    HEAD: tl.constexpr,
    FAST_TANH: tl.constexpr,
    TMA: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    """Finishes and stores the tile that begins at (m, tile_n)."""
    PAIRED: tl.constexpr = EPILOGUE == "activate" and aux_up is not None
    BM: tl.constexpr = acc.shape[0]
    WIDTH: tl.constexpr = acc.shape[1] // PARTS
    parts = column_parts(acc, PARTS)
    if EPILOGUE == "rotate":  # Its parts depend on each other.
        store_rotated(parts, m, tile_n, out, aux, bias, rotation, M, N, HEAD, TMA)
        return

    tile_amax = tl.zeros((BM,), tl.int32)
    for i in tl.static_range(PARTS // 2 if PAIRED else PARTS):
        n = tile_n + i * WIDTH
        part = _add_bias(parts[i], bias, 0, n, N)
        if EPILOGUE == "activate":
            store_tile(aux, m, n, part, TMA)
            part, _ = value_and_slope(part, FUNCTION, FAST_TANH)
            if PAIRED:
                up = _add_bias(parts[i + PARTS // 2], bias, N, n, N)
                store_tile(aux_up, m, n, up, TMA)
                part *= up
            if bias is not None and column_amax is not None:
                # Rows past the edge hold the bias, which must not count in a column's amax.
                part = tl.where((m + tl.arange(0, BM) < M)[:, None], part, 0.0)
        elif EPILOGUE == "gradient":
            pre = load_tile(aux, m, n, BM, WIDTH, TMA).to(tl.float32)
            value, slope = value_and_slope(pre, FUNCTION, FAST_TANH)
            if aux_up is not None:
                slope *= load_tile(aux_up, m, n, BM, WIDTH, TMA).to(tl.float32)
                d_up = part * value
                tile_amax = _store_result(out_up, m, n, d_up, tile_amax, column_amax, N, N, TMA)
            part *= slope
        elif EPILOGUE == "add":
            part += load_tile(aux, m, n, BM, WIDTH, TMA)

        if EPILOGUE == "reduce":  # One addition an element, so the bits do not depend on timing.
            out.atomic_add([m, n], part)
        else:
            tile_amax = _store_result(out, m, n, part, tile_amax, column_amax, 0, N, TMA)
    if row_amax is not None:
        update_amax(row_amax, m, _rounded_amax(tile_amax, out, TMA), M)


class FusedEpilogue(NamedTuple):
    """An epilogue as `apply_epilogue` takes it."""

    kind: str
    out: Tensor
    out_up: Tensor | None = None
    aux: Tensor | None = None
    aux_up: Tensor | None = None
    bias: Tensor | None = None
    function: str = ""
    rotation: tuple[Any, ...] | None = None
    head: tuple[int, int, bool] | None = None

    @classmethod
    def of(cls, out: Tensor, epilogue: Epilogue) -> Self:
        match epilogue:
            case Bias(bias):
                return cls("store", out, bias=bias)
            case Activate((function, gated), pre, bias):
                gate, up = _gate_and_up(pre, gated)
                return cls("activate", out, aux=gate, aux_up=up, bias=bias, function=function)
            case ActivateGradient((function, gated), pre):
                d_gate, d_up = _gate_and_up(out, gated)
                gate, up = _gate_and_up(pre, gated)
                return cls("gradient", d_gate, d_up, aux=gate, aux_up=up, function=function)
            case Rotate(angles, heads, norm, bias):
                return cls(
                    "rotate",
                    out,
                    aux=None if norm is None else norm.raw,
                    bias=bias,
                    rotation=rotation_arguments(epilogue),
                    head=(heads.size, epilogue.pairs, angles.interleaved),
                )
        assert isinstance(epilogue, Accumulate)
        return cls("store" if epilogue.total is None else "add", out, aux=epilogue.total)

    @property
    def paired(self) -> bool:
        """Whether a tile holds gates beside their up projections."""
        return self.kind == "activate" and self.aux_up is not None

    @property
    def matrices(self) -> tuple[Tensor | None, ...]:
        return self.out, self.out_up, self.aux, self.aux_up

    @property
    def suits_tma(self) -> bool:
        return fits_tma(*self.matrices) and ends_on_tma_unit(*self.matrices)

    def fitted(self, tile: Tile, card: cards.Card, tma: bool) -> tuple[Self, Tile]:
        """This epilogue and the tile, adjusted to each other and to the card."""
        if self.kind == "rotate":
            return self, tile._replace(parts=tile.columns // STRIP_WIDTH)
        # To reduce in place, a B200 would stage all of a tile that has more columns.
        if tma and self.aux is self.out and (tile.columns <= 128 or card.like == "H100"):
            return self._replace(kind="reduce", aux=None), tile
        if tma and self.kind == "add" and tile.columns > 128:
            # The fp32 operand takes a stage's shared memory.
            return self, tile._replace(stages=3, parts=4)
        return self, tile

    def arguments(self, tile: Tile, tma: bool) -> list[Any]:
        """The kernel's `out`, `out_up`, `aux`, `aux_up`, `bias` and `rotation`."""
        block = [tile.rows, tile.columns // tile.parts]
        operands = [operand(matrix, block, tma) for matrix in self.matrices]
        return [*operands, self.bias, self.rotation]


def rotates_in_tile(out: Tensor, epilogue: Rotate, tile: Tile, fp8: bool) -> bool:
    """Whether the matmul's kernel can rotate on this tile. If not, `apply_rotary` follows it."""
    heads = epilogue.heads
    norm = epilogue.norm
    if heads.tail_size or (norm is not None and norm.widths is not None):
        return False
    if not suits_strips(heads.size, epilogue.pairs) or heads.size > tile.columns:
        return False
    return not _rotation_spills(out, epilogue, tile, fp8)


def _rotation_spills(out: Tensor, epilogue: Rotate, tile: Tile, fp8: bool) -> bool:
    """Whether it is a kind of build that spills registers, as tests/kernels/build.py reads them."""
    if out.itemsize == 4:
        return True
    norm = epilogue.norm
    vectors = [epilogue.bias, None if norm is None else norm.query_weight]
    autocast = any(vector is not None and vector.itemsize == 4 for vector in vectors)
    biased = epilogue.bias is not None
    adapted = epilogue.low_rank is not None
    wide = tile.columns > 128
    match cards.of(out.device).like:
        case "H100" if fp8:
            return wide and (biased or (norm is None and epilogue.heads.size == 256))
        case "H100":
            return wide and biased and adapted and autocast
        case "B200":
            return tile.warps < 8 or (wide and (autocast or norm is not None))
        case "L40S":
            return fp8 and adapted
        case "RTX 5090":
            return (fp8 and adapted) or (wide and autocast)
        case "MI300X":
            return wide and norm is not None and (biased or autocast)
    return False


def _gate_and_up(matrix: Tensor, gated: bool) -> tuple[Tensor, Tensor | None]:
    if not gated:
        return matrix, None
    N = matrix.shape[1] // 2
    return matrix[:, :N], matrix[:, N:]
