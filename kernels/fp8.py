"""Matrices in fp8 with a scale a row, and the kernels that quantize to them.

A scale is the least power of two that brings its row's amax within range. So only an exponent
changes with it, and a value's rounding depends on its neighbours only if it is over 2^14 times
smaller than the largest of them. The reference is in fp8_reference.py.

Shapes:
    M, N    the source's rows and columns
    BM, BN  a tile's
    m, n    where a tile begins
"""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import cards
from .launch import Kernel
from .operands import load_tile, pointer_operand, store_tile

CACHE_LINE = 128  # bytes; rows begin on multiples of it, so that no tile straddles one


def fp8_type(device: torch.device) -> torch.dtype:
    """The card's e4m3. Gradients take it too, since their scales give them the range."""
    return cards.of(device).fp8[0]


@dataclass(frozen=True)
class Fp8Tensor:
    """The matrix values * scales[:, None].

    Both are views of one matrix of bytes, in which a scale follows its row, so one collective
    moves them. A row that held something not finite has a scale of NaN, and meaningless values.
    The experts' weights are a stack of them, whose scales are [experts or 1, rows].
    """

    values: Tensor  # fp8 [rows, columns]
    scales: Tensor  # fp32 [rows]

    @staticmethod
    def memory(rows: int, columns: int, device: torch.device) -> Tensor:
        """The uint8 matrix that holds one of this shape."""
        row_bytes = cards.ceil_div(columns + 4, CACHE_LINE) * CACHE_LINE
        return torch.empty(rows, row_bytes, dtype=torch.uint8, device=device)

    @classmethod
    def within(cls, memory: Tensor, columns: int) -> Self:
        """The views of some rows of a `memory`."""
        values = memory.view(fp8_type(memory.device))[:, :columns]
        scales = memory.view(torch.float32)[:, -1]
        return cls(values, scales)

    @classmethod
    def empty(cls, rows: int, columns: int, device: torch.device) -> Self:
        return cls.within(cls.memory(rows, columns, device), columns)

    def rows(self, chosen: slice | None) -> Self:
        return type(self)(self.values[chosen], self.scales[chosen]) if chosen else self

    def dequantize(self) -> Tensor:
        """The matrix in fp32."""
        return self.values.float() * self.scales[..., None]


# A matrix and its transpose, each scaled by its own rows. One that was not asked for is None.
Fp8Layouts = tuple[Fp8Tensor | None, Fp8Tensor | None]


def empty_layouts(M: int, N: int, rows: bool, columns: bool, device: torch.device) -> Fp8Layouts:
    rowwise = Fp8Tensor.empty(M, N, device) if rows else None
    return rowwise, Fp8Tensor.empty(N, M, device) if columns else None


class Amax(NamedTuple):
    """The largest magnitude in each row and column of a matrix, as the bits of fp32 values.

    As integers they order alike, with NaN on top.
    """

    rows: Tensor | None  # int32 [M]
    columns: Tensor | None  # int32 [N]

    @classmethod
    def zeros(cls, rows: int, columns: int, device: torch.device) -> Self:
        """An amax for a kernel to raise. A size of 0 leaves that side unmeasured."""
        both = torch.zeros(columns + rows, dtype=torch.int32, device=device)
        return cls(
            rows=both[columns:] if rows else None,
            columns=both[:columns] if columns else None,
        )


@triton.jit
def magnitude_bits(x: tl.tensor) -> tl.tensor:
    """The int32 bits of abs(x), for fp32 x."""
    return x.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def _scale_and_inverse(amax: tl.tensor, DTYPE: tl.constexpr) -> tl.tuple:
    """The fp32 scale for the bits of an amax, and 1 / scale."""
    # The largest value is 1.875 * 2^7 in AMD's type, and 1.75 * 2^8 in the others'. A mantissa
    # above that carries into the exponent.
    if tl.float8e4b8 == DTYPE:
        exponent = ((amax + 0x0FFFFF) >> 23) - 7
    else:
        exponent = ((amax + 0x1FFFFF) >> 23) - 8
    exponent = tl.maximum(exponent, 1)
    # An infinity gives a scale of NaN, since the cast saturates and would hide it.
    scale = tl.where(amax < 0x7F800000, exponent << 23, 0x7FC00000).to(tl.float32, bitcast=True)
    inverse = ((254 - exponent) << 23).to(tl.float32, bitcast=True)
    return scale, inverse


@triton.jit
def to_fp8(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Rounds fp32 to the nearest.

    For an L40S, Triton goes by way of fp16, which would turn a near tie into a tie. So there the
    bits that fp16 drops are first folded into the last one that it keeps.
    """
    if tl.target_info.is_cuda() and not tl.target_info.cuda_capability_geq(9, 0):
        bits = x.to(tl.int32, bitcast=True)
        x = ((bits | ((bits & 0x1FFF) + 0x1FFF)) & -0x2000).to(tl.float32, bitcast=True)
    return x.to(DTYPE)


@triton.jit
def update_amax(amax: tl.tensor, first: tl.tensor, found: tl.tensor, size: tl.tensor) -> None:
    """Raises amax [size], from `first` on, to a vector of `magnitude_bits`.

    A maximum does not depend on the order, so these atomics leave the same bits on every run.
    """
    indices = first + tl.arange(0, found.shape[0])
    tl.atomic_max(amax + indices, found, indices < size, sem="relaxed")


@triton.jit
def store_fp8_row(
    target: tl.tuple,  # see `fp8_row_argument`
    row: tl.tensor,
    columns: tl.tensor,
    x: tl.tensor,  # fp32, and zero past WIDTH
    WIDTH: tl.constexpr,
) -> None:
    """Quantizes a whole row, and stores it with its scale."""
    amax = tl.max(magnitude_bits(x))
    values, scales, stride = target
    scale, inverse = _scale_and_inverse(amax, values.dtype.element_ty)
    tl.store(scales + row * (stride // 4), scale)
    ptrs = values + row * stride + columns
    tl.store(ptrs, to_fp8(x * inverse, values.dtype.element_ty), columns < WIDTH)


def fp8_row_argument(target: Fp8Tensor | None) -> tuple[Tensor, Tensor, int] | None:
    """The kernel argument that `store_fp8_row` takes."""
    if target is None:
        return None
    return target.values, target.scales, target.values.stride(0)


@triton.jit
def _tile_origin(N: tl.tensor, BM: tl.constexpr, BN: tl.constexpr) -> tl.tuple:
    """This program's first row and column. A grid's second dimension would end at 65,535."""
    tiles_n = tl.cdiv(N, BN)
    return tl.program_id(0) // tiles_n * BM, tl.program_id(0) % tiles_n * BN


@triton.jit
def _load_source(
    source: tl.tuple,
    scales: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    BM: tl.constexpr,
    BN: tl.constexpr,
) -> tl.tensor:
    """An fp32 [BM, BN] tile, dequantized if the source has scales."""
    x = load_tile(source, m, n, BM, BN, False).to(tl.float32)
    if scales is not None:
        rows = m + tl.arange(0, BM)
        scale_ptrs = scales + rows.to(tl.int64) * (source[3] // 4)
        x *= tl.load(scale_ptrs, rows < source[1], 0.0)[:, None]
    return x


@Kernel
@triton.jit
def _amax_kernel(
    source: tl.tuple,  # [M, N]
    scales: tl.tensor,  # fp32 [M] if the source is fp8, or None
    row_amax: tl.tensor,  # int32 [M], or None
    column_amax: tl.tensor,  # int32 [N], or None
    BM: tl.constexpr,
    BN: tl.constexpr,
) -> None:
    """A program raises the amax by one tile."""
    m, n = _tile_origin(source[2], BM, BN)
    bits = magnitude_bits(_load_source(source, scales, m, n, BM, BN))
    if row_amax is not None:
        update_amax(row_amax, m, tl.max(bits, 1), source[1])
    if column_amax is not None:
        update_amax(column_amax, n, tl.max(bits, 0), source[2])


@triton.jit
def _inverse_scales(
    amax: tl.tensor,
    target: tl.tuple,
    scales: tl.tensor,
    first: tl.tensor,
    stores_scales: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """1 / scale for BLOCK rows of the target. The first tile of those rows stores the scales."""
    rows = first + tl.arange(0, BLOCK)
    found = tl.load(amax + rows, rows < target[1], 0)
    scale, inverse = _scale_and_inverse(found, target[0].dtype.element_ty)
    scale_ptrs = scales + rows.to(tl.int64) * (target[3] // 4)
    tl.store(scale_ptrs, scale, (rows < target[1]) & stores_scales)
    return inverse


@triton.jit
def store_rowwise(
    target: tl.tuple,  # fp8 [M, N]
    scales: tl.tensor,  # fp32 [M]
    amax: tl.tensor,  # int32 [M]
    m: tl.tensor,
    n: tl.tensor,
    x: tl.tensor,  # fp32 [BM, BN]
) -> None:
    """Quantizes a tile by its rows' amax, and stores it."""
    y = x * _inverse_scales(amax, target, scales, m, n == 0, x.shape[0])[:, None]
    store_tile(target, m, n, to_fp8(y, target[0].dtype.element_ty), False)


@triton.jit
def store_transposed(
    target: tl.tuple,  # fp8 [N, M]
    scales: tl.tensor,  # fp32 [N]
    amax: tl.tensor,  # int32 [N]
    m: tl.tensor,
    n: tl.tensor,
    x: tl.tensor,  # fp32 [BM, BN]
) -> None:
    """Quantizes a tile by its columns' amax, and stores its transpose."""
    y = x * _inverse_scales(amax, target, scales, n, m == 0, x.shape[1])[None, :]
    store_tile(target, n, m, to_fp8(y, target[0].dtype.element_ty).T, False)


@Kernel
@triton.jit
def _fp8_quantize_kernel(
    source: tl.tuple,  # [M, N]
    scales: tl.tensor,  # fp32 [M] if the source is fp8, or None
    row_amax: tl.tensor,  # int32 [M]
    rowwise: tl.tuple,  # fp8 [M, N], or None
    row_scales: tl.tensor,  # fp32 [M]
    column_amax: tl.tensor,  # int32 [N]
    transposed: tl.tuple,  # fp8 [N, M], or None
    column_scales: tl.tensor,  # fp32 [N]
    BM: tl.constexpr,
    BN: tl.constexpr,
) -> None:
    """A program reads one tile, and writes it in each layout."""
    m, n = _tile_origin(source[2], BM, BN)
    x = _load_source(source, scales, m, n, BM, BN)
    if rowwise is not None:
        store_rowwise(rowwise, row_scales, row_amax, m, n, x)
    if transposed is not None:
        store_transposed(transposed, column_scales, column_amax, m, n, x)


def operand_and_scales(matrix: Tensor | Fp8Tensor | None) -> tuple[Any, Tensor | None]:
    if isinstance(matrix, Fp8Tensor):
        return pointer_operand(matrix.values), matrix.scales
    return pointer_operand(matrix), None


def values_of(matrix: Tensor | Fp8Tensor) -> Tensor:
    return matrix.values if isinstance(matrix, Fp8Tensor) else matrix


def measure_amax(source: Tensor | Fp8Tensor, rows: bool, columns: bool) -> Amax:
    """The amax of those sides of source [M, N]."""
    M, N = values_of(source).shape
    device = values_of(source).device
    amax = Amax.zeros(M if rows else 0, N if columns else 0, device)
    block = 128
    _amax_kernel[(cards.ceil_div(N, block) * cards.ceil_div(M, block),)](
        *operand_and_scales(source),
        amax.rows,
        amax.columns,
        block,
        block,
        num_warps=cards.of(device).warps(256),
    )
    return amax


def fp8_quantize(
    source: Tensor | Fp8Tensor,
    rows: bool,
    columns: bool,
    amax: Amax | None = None,
    out: Fp8Layouts | None = None,
) -> Fp8Layouts:
    """source [M, N] in fp8: with `rows` as it is, and with `columns` as its transpose [N, M]."""
    M, N = values_of(source).shape
    device = values_of(source).device
    if amax is None:
        amax = measure_amax(source, rows, columns)
    rowwise, transposed = out or empty_layouts(M, N, rows, columns, device)
    block_m = 128
    block_n = 64
    _fp8_quantize_kernel[(cards.ceil_div(N, block_n) * cards.ceil_div(M, block_m),)](
        *operand_and_scales(source),
        amax.rows,
        *operand_and_scales(rowwise),
        amax.columns,
        *operand_and_scales(transposed),
        block_m,
        block_n,
        num_warps=cards.of(device).warps(256),
    )
    return rowwise, transposed
