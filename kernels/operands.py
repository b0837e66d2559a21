"""Tile loads and stores, through TMA descriptors where card and alignment allow and plain pointers elsewhere.

Either way, a load past the operand's edge gives zeros and a store past it is dropped.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from . import cards
from .launch import Descriptor


def fits_tma(*tensors: Tensor | None) -> bool:
    """TMA needs every row to begin on a 16-byte boundary."""
    given = [t for t in tensors if t is not None]
    return cards.of(given[0].device).tma and not any(
        (t.data_ptr() | t.stride(-2) * t.itemsize) % 16 for t in given
    )


def ends_on_tma_unit(*tensors: Tensor | None) -> bool:
    """A TMA store writes whole units of 16 bytes, and so overwrites whatever follows a row that ends inside one."""
    return not any(t.shape[-1] * t.itemsize % 16 for t in tensors if t is not None)


def operand(tensor: Tensor | None, block: list[int], tma: bool) -> Any:
    """The kernel argument for a [rows, columns] or [heads, rows, head size] tensor whose last stride is 1."""
    if tensor is None:
        return None
    if tma:
        return Descriptor(tensor, [*tensor.shape], [*tensor.stride()[:-1], 1], block)
    return tensor, *tensor.shape[-2:], tensor.stride(-2)


def aligned_rows(like: Tensor, columns: int) -> Tensor:
    """An empty [len(like), columns] matrix whose rows suit TMA whatever its width."""
    return like.new_empty(len(like), cards.ceil_div(columns, 64) * 64)[:, :columns]


@triton.jit
def pointers(source: tl.tuple, rows: tl.tensor, columns: tl.tensor) -> tl.tuple:
    base, height, width, stride = source
    inside = (rows < height)[:, None] & (columns < width)[None, :]
    return base + rows.to(tl.int64)[:, None] * stride + columns[None, :], inside


@triton.jit
def load_tile(
    source: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    R: tl.constexpr,
    C: tl.constexpr,
    TMA: tl.constexpr,
) -> tl.tensor:
    if TMA:
        tile = source.load([row, column])
    else:
        at, inside = pointers(source, row + tl.arange(0, R), column + tl.arange(0, C))
        tile = tl.load(at, inside, 0.0)
    return tile


@triton.jit
def store_tile(
    target: tl.tensor, row: tl.tensor, column: tl.tensor, tile: tl.tensor, TMA: tl.constexpr
) -> None:
    if TMA:
        target.store([row, column], tile.to(target.dtype))
    else:
        at, inside = pointers(
            target, row + tl.arange(0, tile.shape[0]), column + tl.arange(0, tile.shape[1])
        )
        tl.store(at, tile, inside)


@triton.jit
def load_head(
    source: tl.tensor,
    row: tl.tensor,
    head: tl.tensor,
    R: tl.constexpr,
    D: tl.constexpr,
    TMA: tl.constexpr,
) -> tl.tensor:
    """D is the head size rounded up to a power of two.

    Heads lead because Triton drops only a leading 1 for free: any other reshape drags the tile through registers.
    """
    if TMA:
        tile = source.load([head, row, 0]).reshape(R, D)
    else:
        at, inside = pointers(source, row + tl.arange(0, R), tl.arange(0, D))
        tile = tl.load(at + head * source[2], inside, 0.0)
    return tile


@triton.jit
def store_head(
    target: tl.tensor, row: tl.tensor, head: tl.tensor, tile: tl.tensor, TMA: tl.constexpr
) -> None:
    if TMA:
        target.store([head, row, 0], tile.to(target.dtype).reshape(1, tile.shape[0], tile.shape[1]))
    else:
        at, inside = pointers(
            target, row + tl.arange(0, tile.shape[0]), tl.arange(0, tile.shape[1])
        )
        tl.store(at + head * target[2], tile, inside)
