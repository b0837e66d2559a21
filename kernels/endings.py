"""The end of a matmul's tile: how the kernels carry out an epilogue."""

from typing import Any, NamedTuple, Self

import triton
import triton.language as tl
from torch import Tensor

from . import cards
from .activations import value_and_slope
from .epilogues import Accumulate, Activate, ActivateGradient, Bias, Epilogue
from .fp8 import magnitudes, update_amax
from .operands import ends_on_tma_unit, fits_tma, load_tile, operand, store_tile


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    parts: int  # The epilogue takes the tile in 2 or 4 column parts, which keeps it in registers.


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
def _biased(
    part: tl.tensor, bias: tl.tensor, offset: tl.tensor, n: tl.tensor, N: tl.tensor
) -> tl.tensor:
    if bias is not None:
        columns = n + tl.arange(0, part.shape[1])
        part += tl.load(bias + offset + columns, columns < N, 0.0).to(tl.float32)[None, :]
    return part


@triton.jit
def _as_stored(amax: tl.tensor, out: tl.tensor, TMA: tl.constexpr) -> tl.tensor:
    """Rounding keeps the order, so only the largest values need it."""
    kind: tl.constexpr = out.dtype if TMA else out[0].dtype.element_ty
    return magnitudes(amax.to(tl.float32, bitcast=True).to(kind).to(tl.float32))


@triton.jit
def _store_result(
    out: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    part: tl.tensor,
    highest: tl.tensor,
    column_peaks: tl.tensor,
    offset: tl.tensor,
    N: tl.tensor,
    TMA: tl.constexpr,
) -> tl.tensor:
    """Returns `highest`, its rows' peaks so far, raised by this part's. Past the matrix's edges the part is zero."""
    store_tile(out, m, n, part, TMA)
    if column_peaks is not None:
        update_amax(column_peaks + offset, n, _as_stored(tl.max(magnitudes(part), 0), out, TMA), N)
    return tl.maximum(
        highest, tl.max(magnitudes(part), 1)
    )  # The compiler drops it if it is not used.


@triton.jit
def finish(
    total: tl.tensor,
    m: tl.tensor,
    corner: tl.tensor,
    out: tl.tensor,
    out_up: tl.tensor,
    side: tl.tensor,
    side_up: tl.tensor,
    bias: tl.tensor,
    row_peaks: tl.tensor,
    column_peaks: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    EPILOGUE: tl.constexpr,
    FUNCTION: tl.constexpr,
    FAST: tl.constexpr,
    TMA: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    """A tile's epilogue, with the matrices of an `Ending`. It raises the peaks, if any, to those of `out`."""
    PAIRED: tl.constexpr = EPILOGUE == "activate" and side_up is not None
    BM: tl.constexpr = total.shape[0]
    WIDTH: tl.constexpr = total.shape[1] // PARTS
    parts, highest = column_parts(total, PARTS), tl.zeros((BM,), tl.int32)
    for i in tl.static_range(PARTS // 2 if PAIRED else PARTS):
        n = corner + i * WIDTH
        part = _biased(parts[i], bias, 0, n, N)
        if EPILOGUE == "activate":
            store_tile(side, m, n, part, TMA)
            part, _ = value_and_slope(part, FUNCTION, FAST)
            if PAIRED:
                up = _biased(parts[i + PARTS // 2], bias, N, n, N)
                store_tile(side_up, m, n, up, TMA)
                part *= up
            if bias is not None and column_peaks is not None:
                part = tl.where((m + tl.arange(0, BM) < M)[:, None], part, 0.0)
        elif EPILOGUE == "gradient":
            value, slope = value_and_slope(
                load_tile(side, m, n, BM, WIDTH, TMA).to(tl.float32), FUNCTION, FAST
            )
            if side_up is not None:
                slope *= load_tile(side_up, m, n, BM, WIDTH, TMA).to(tl.float32)
                highest = _store_result(
                    out_up, m, n, part * value, highest, column_peaks, N, N, TMA
                )
            part *= slope
        elif EPILOGUE == "add":
            part += load_tile(side, m, n, BM, WIDTH, TMA)
        if EPILOGUE == "reduce":  # One addition an element, so the bits do not depend on timing.
            out.atomic_add([m, n], part)
        else:
            highest = _store_result(out, m, n, part, highest, column_peaks, 0, N, TMA)
    if row_peaks is not None:
        update_amax(row_peaks, m, _as_stored(highest, out, TMA), M)


class Ending(NamedTuple):
    """An epilogue as `finish` takes it. `side` is its other matrix (pre, or total); `_up` are value halves if gated."""

    kind: str
    out: Tensor
    out_up: Tensor | None = None
    side: Tensor | None = None
    side_up: Tensor | None = None
    bias: Tensor | None = None
    function: str = ""

    @classmethod
    def of(cls, out: Tensor, epilogue: Epilogue) -> Self:
        match epilogue:
            case Bias(bias):
                return cls("store", out, bias=bias)
            case Activate((function, gated), pre, bias):
                return cls("activate", out, None, *_gates_and_values(pre, gated), bias, function)
            case ActivateGradient((function, gated), pre):
                return cls(
                    "gradient",
                    *_gates_and_values(out, gated),
                    *_gates_and_values(pre, gated),
                    None,
                    function,
                )
        assert isinstance(epilogue, Accumulate)
        return cls("store" if epilogue.total is None else "add", out, side=epilogue.total)

    @property
    def paired(self) -> bool:
        """Whether a tile holds gates beside their values."""
        return self.kind == "activate" and self.side_up is not None

    @property
    def matrices(self) -> tuple[Tensor | None, ...]:
        return self.out, self.out_up, self.side, self.side_up

    @property
    def suits_tma(self) -> bool:
        return fits_tma(*self.matrices) and ends_on_tma_unit(*self.matrices)

    def fitted(self, tile: Tile, card: cards.Card, tma: bool) -> tuple[Self, Tile]:
        if tma and self.side is self.out and (tile.columns <= 128 or card.like == "H100"):
            return self._replace(
                kind="reduce", side=None
            ), tile  # A B200 would stage all of a wide tile.
        if (
            tma and self.kind == "add" and tile.columns > 128
        ):  # The fp32 operand takes a stage's shared memory.
            return self, tile._replace(stages=3, parts=4)
        return self, tile

    def operands(self, tile: Tile, tma: bool) -> list[Any]:
        return [
            *(
                operand(each, [tile.rows, tile.columns // tile.parts], tma)
                for each in self.matrices
            ),
            self.bias,
        ]


def _gates_and_values(matrix: Tensor, gated: bool) -> tuple[Tensor, Tensor | None]:
    half = matrix.shape[1] // 2
    return (matrix[:, :half], matrix[:, half:]) if gated else (matrix, None)
