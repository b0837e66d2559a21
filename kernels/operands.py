"""Tile loads and stores, through TMA where card and alignment allow, and plain pointers elsewhere.

A kernel takes a matrix as an operand, which the launcher makes in one of two forms:

    with TMA   a descriptor, whose block is the tile
    without    (pointer, rows, columns, row stride)

Either way, a load past the operand's edge gives zeros and a store past it is dropped.

Shapes:
    R, C  a tile's rows and columns
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from . import cards
from .launch import Descriptor


def fits_tma(*tensors: Tensor | None) -> bool:
    """Whether the card has TMA, and every row begins on the 16-byte boundary that TMA needs."""
    given = [t for t in tensors if t is not None]
    if not cards.of(given[0].device).tma:
        return False
    return all(t.data_ptr() % 16 == 0 and t.stride(-2) * t.itemsize % 16 == 0 for t in given)


def ends_on_tma_unit(*tensors: Tensor | None) -> bool:
    """Whether every row is whole units of 16 bytes.

    A TMA store writes whole units, and so overwrites whatever follows a row that ends inside one.
    """
    return all(t.shape[-1] * t.itemsize % 16 == 0 for t in tensors if t is not None)


def pointer_operand(tensor: Tensor | None) -> tuple[Tensor, int, int, int] | None:
    """The operand without TMA. The tensor's last stride must be 1."""
    if tensor is None:
        return None
    return tensor, tensor.shape[-2], tensor.shape[-1], tensor.stride(-2)


def operand(tensor: Tensor | None, block: list[int], tma: bool) -> Any:
    """The operand for a [rows, columns] or [heads, rows, size] tensor whose last stride is 1."""
    if tma and tensor is not None:
        return Descriptor(tensor, [*tensor.shape], [*tensor.stride()[:-1], 1], block)
    return pointer_operand(tensor)


def aligned_rows(like: Tensor, columns: int) -> Tensor:
    """An empty [len(like), columns] matrix whose rows suit TMA whatever its width."""
    padded = cards.ceil_div(columns, 64) * 64
    return like.new_empty(len(like), padded)[:, :columns]


@triton.jit
def pointers(source: tl.tuple, rows: tl.tensor, columns: tl.tensor) -> tl.tuple:
    """The [R, C] pointers to an operand's rows [R] and columns [C], and their mask."""
    base, height, width, stride = source
    mask = (rows < height)[:, None] & (columns < width)[None, :]
    return base + rows.to(tl.int64)[:, None] * stride + columns[None, :], mask


@triton.jit
def load_tile(
    source: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    R: tl.constexpr,
    C: tl.constexpr,
    TMA: tl.constexpr,
) -> tl.tensor:
    """The [R, C] tile that begins at (row, column)."""
    if TMA:
        tile = source.load([row, column])
    else:
        ptrs, mask = pointers(source, row + tl.arange(0, R), column + tl.arange(0, C))
        tile = tl.load(ptrs, mask, 0.0)
    return tile


@triton.jit
def store_tile(
    target: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    tile: tl.tensor,
    TMA: tl.constexpr,
) -> None:
    """Rounds an [R, C] tile to the target's type, and stores it from (row, column) on."""
    if TMA:
        target.store([row, column], tile.to(target.dtype))
    else:
        rows = row + tl.arange(0, tile.shape[0])
        columns = column + tl.arange(0, tile.shape[1])
        ptrs, mask = pointers(target, rows, columns)
        tl.store(ptrs, tile, mask)
