"""Matrices in fp8 with a scale a row, and the casts that make them.

A scale is the least power of two that brings its row's peak within range. So only an exponent changes with it, and a
value's rounding depends on its neighbours only if it is over 2^14 times smaller than the largest of them.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import cards
from .launch import Kernel
from .operands import load_tile, operand, store_tile

LINE = 128  # bytes; rows begin on multiples of it, so that no tile straddles a cache line


def fp8_type(device: torch.device) -> torch.dtype:
    """With four exponent bits, for gradients too: their scales give them the range."""
    return cards.of(device).fp8[0]


@dataclass(frozen=True)
class Fp8Tensor:
    """values * scales[:, None]. A row that held something not finite has a scale of NaN, and no values to speak of.

    Both are views of one matrix of bytes, in which a scale follows its row; so one collective moves them.
    """

    values: Tensor
    scales: Tensor

    @staticmethod
    def memory(rows: int, columns: int, device: torch.device) -> Tensor:
        return torch.empty(
            rows, cards.ceil_div(columns + 4, LINE) * LINE, dtype=torch.uint8, device=device
        )

    @classmethod
    def within(cls, memory: Tensor, columns: int) -> Self:
        return cls(
            memory.view(fp8_type(memory.device))[:, :columns], memory.view(torch.float32)[:, -1]
        )

    @classmethod
    def empty(cls, rows: int, columns: int, device: torch.device) -> Self:
        return cls.within(cls.memory(rows, columns, device), columns)

    def rows(self, chosen: slice | None) -> Self:
        return type(self)(self.values[chosen], self.scales[chosen]) if chosen else self

    def widened(self) -> Tensor:
        return self.values.float() * self.scales[:, None]


class Amax(NamedTuple):
    """A matrix's largest magnitudes, as the bits of fp32 values. As integers they order alike, with NaN on top."""

    rows: Tensor | None
    columns: Tensor | None

    @classmethod
    def zeros(cls, rows: int, columns: int, device: torch.device) -> Self:
        """A size of 0 leaves that side unmeasured."""
        both = torch.zeros(columns + rows, dtype=torch.int32, device=device)
        return cls(both[columns:] if rows else None, both[:columns] if columns else None)


@triton.jit
def magnitudes(x: tl.tensor) -> tl.tensor:
    return x.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def _scale_and_inverse(peak: tl.tensor, KIND: tl.constexpr) -> tl.tuple:
    """The largest values are 1.75 * 2^8, and AMD's 1.875 * 2^7. A mantissa above that carries into the exponent."""
    exponent = (
        (((peak + 0x0FFFFF) >> 23) - 7)
        if tl.float8e4b8 == KIND
        else (((peak + 0x1FFFFF) >> 23) - 8)
    )
    exponent = tl.maximum(exponent, 1)
    scale = tl.where(
        peak < 0x7F800000, exponent << 23, 0x7FC00000
    )  # The cast saturates, and would hide an infinity.
    return scale.to(tl.float32, bitcast=True), ((254 - exponent) << 23).to(tl.float32, bitcast=True)


@triton.jit
def to_fp8(x: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """Rounds fp32 to the nearest. For an L40S, Triton goes by way of fp16, which would turn a near tie into a tie.

    So there the bits that fp16 drops are first folded into the last one that it keeps.
    """
    if tl.target_info.is_cuda() and not tl.target_info.cuda_capability_geq(9, 0):
        bits = x.to(tl.int32, bitcast=True)
        x = ((bits | ((bits & 0x1FFF) + 0x1FFF)) & -0x2000).to(tl.float32, bitcast=True)
    return x.to(KIND)


@triton.jit
def update_amax(amax: tl.tensor, first: tl.tensor, found: tl.tensor, size: tl.tensor) -> None:
    """A maximum does not depend on the order, so these atomics leave the same bits on every run."""
    at = first + tl.arange(0, found.shape[0])
    tl.atomic_max(amax + at, found, at < size, sem="relaxed")


@triton.jit
def row_target(target: tl.tuple, row: tl.tensor, peak: tl.tensor) -> tl.tuple:
    """For a kernel that holds a whole row: stores its scale, and gives where its values go and what to multiply by."""
    values, scales, stride = target
    scale, inverse = _scale_and_inverse(peak, values.dtype.element_ty)
    tl.store(scales + row * (stride // 4), scale)
    return values + row * stride, inverse


@triton.jit
def _load(
    source: tl.tuple,
    scales: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    BM: tl.constexpr,
    BN: tl.constexpr,
) -> tl.tensor:
    x = load_tile(source, m, n, BM, BN, False).to(tl.float32)
    if scales is not None:
        rows = m + tl.arange(0, BM)
        x *= tl.load(scales + rows.to(tl.int64) * (source[3] // 4), rows < source[1], 0.0)[:, None]
    return x


@Kernel
@triton.jit
def _amax_kernel(
    source: tl.tuple,
    scales: tl.tensor,
    row_peaks: tl.tensor,
    column_peaks: tl.tensor,
    BM: tl.constexpr,
    BN: tl.constexpr,
) -> None:
    m, n = tl.program_id(1) * BM, tl.program_id(0) * BN
    bits = magnitudes(_load(source, scales, m, n, BM, BN))
    if row_peaks is not None:
        update_amax(row_peaks, m, tl.max(bits, 1), source[1])
    if column_peaks is not None:
        update_amax(column_peaks, n, tl.max(bits, 0), source[2])


@triton.jit
def _inverses(
    amax: tl.tensor,
    target: tl.tuple,
    scales: tl.tensor,
    first: tl.tensor,
    stores: tl.tensor,
    B: tl.constexpr,
) -> tl.tensor:
    at = first + tl.arange(0, B)
    scale, inverse = _scale_and_inverse(
        tl.load(amax + at, at < target[1], 0), target[0].dtype.element_ty
    )
    tl.store(scales + at.to(tl.int64) * (target[3] // 4), scale, (at < target[1]) & stores)
    return inverse


@Kernel
@triton.jit
def _fp8_quantize_kernel(
    source: tl.tuple,
    scales: tl.tensor,
    row_peaks: tl.tensor,
    rows: tl.tuple,
    row_scales: tl.tensor,
    column_peaks: tl.tensor,
    columns: tl.tuple,
    column_scales: tl.tensor,
    BM: tl.constexpr,
    BN: tl.constexpr,
) -> None:
    m, n = tl.program_id(1) * BM, tl.program_id(0) * BN
    x = _load(source, scales, m, n, BM, BN)
    if rows is not None:
        y = x * _inverses(row_peaks, rows, row_scales, m, n == 0, BM)[:, None]
        store_tile(rows, m, n, to_fp8(y, rows[0].dtype.element_ty), False)
    if columns is not None:
        y = x * _inverses(column_peaks, columns, column_scales, n, m == 0, BN)[None, :]
        store_tile(columns, n, m, to_fp8(y, columns[0].dtype.element_ty).T, False)


def row_argument(target: Fp8Tensor | None) -> tuple[Tensor, Tensor, int] | None:
    """For `row_target`."""
    return None if target is None else (target.values, target.scales, target.values.stride(0))


def _parts(matrix: Tensor | Fp8Tensor | None) -> tuple:
    if isinstance(matrix, Fp8Tensor):
        return operand(matrix.values, [], False), matrix.scales
    return operand(matrix, [], False), None


Fp8Layouts = tuple[Fp8Tensor | None, Fp8Tensor | None]


def fp8_quantize(
    source: Tensor | Fp8Tensor, rows: bool, columns: bool, amax: Amax | None = None
) -> Fp8Layouts:
    """As asked for, the matrix and its transpose, each scaled by its own rows, in one pass.

    Without `amax` from the kernel that made the source, a pass before that finds them.
    """
    plain = source.values if isinstance(source, Fp8Tensor) else source
    (M, N), device, warps = plain.shape, plain.device, cards.of(plain.device).warps(256)
    if amax is None:
        amax = Amax.zeros(M * rows, N * columns, device)
        _amax_kernel[cards.ceil_div(N, 128), cards.ceil_div(M, 128)](
            *_parts(source), *amax, 128, 128, num_warps=warps
        )
    same, turned = (
        Fp8Tensor.empty(M, N, device) if rows else None,
        Fp8Tensor.empty(N, M, device) if columns else None,
    )
    _fp8_quantize_kernel[cards.ceil_div(N, 64), cards.ceil_div(M, 128)](
        *_parts(source),
        amax.rows,
        *_parts(same),
        amax.columns,
        *_parts(turned),
        128,
        64,
        num_warps=warps,
    )
    return same, turned
