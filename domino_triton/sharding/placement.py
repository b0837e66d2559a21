"""Where a rank's parameter lies in the whole model. Loading, export, checkpoints and gradient sums all read this."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from torch import Tensor


class Piece(NamedTuple):
    """A run of one whole tensor along the dimension that is cut."""

    name: str
    length: int  # of the whole tensor
    offset: int
    size: int
    holders: tuple[int, ...]  # the tp ranks that hold it; the first one answers for it


def slices_at(offsets: Sequence[int], sizes: Sequence[int]) -> tuple[slice, ...]:
    return tuple(slice(at, at + size) for at, size in zip(offsets, sizes, strict=True))


class Box(NamedTuple):
    """A piece's values, turned the way the whole tensor is stored."""

    name: str
    shape: tuple[int, ...]  # of the whole tensor
    offsets: tuple[int, ...]
    values: Tensor
    holders: tuple[int, ...]

    @property
    def slices(self) -> tuple[slice, ...]:
        return slices_at(self.offsets, self.values.shape)


@dataclass(frozen=True)
class Placement:
    """Each of our parameters has one, as `.placement`: it is its pieces, end to end along `dim`."""

    pieces: tuple[Piece, ...]
    dim: int = 0
    replicated: bool = False  # every tp rank holds all of it
    transposed: bool = False  # the whole tensor is stored [in, out]
    mean: float = 0.0  # of its initial values
    std: float = 0.0

    @property
    def cut(self) -> bool:
        """Whether this rank holds less than the whole tensors. Pieces of one fused tensor count together."""
        return sum(piece.size for piece in self.pieces) < sum(
            {p.name: p.length for p in self.pieces}.values()
        )

    def boxes(self, local: Tensor) -> Iterator[Box]:
        """Views of a tensor shaped like the parameter."""
        return (
            self.boxes_of_run(local, local.shape, 0)
            if local.ndim == 0
            else self._cut(local, local.shape, [0] * local.ndim)
        )

    def boxes_of_run(self, run: Tensor, shape: Sequence[int], start: int) -> Iterator[Box]:
        """Views of a run of the flattened parameter, which has `shape`, that begins at element `start`."""
        if not shape:
            yield Box(self.pieces[0].name, (), (), run.view(()), self.pieces[0].holders)
            return
        at = 0
        for corner, sizes in _blocks(shape, start, start + len(run)):
            yield from self._cut(run[at : (at := at + math.prod(sizes))].view(sizes), shape, corner)

    def _cut(self, block: Tensor, local_shape: Sequence[int], corner: list[int]) -> Iterator[Box]:
        dim, at = self.dim, 0
        for piece in self.pieces:
            low, high = max(at, corner[dim]), min(at + piece.size, corner[dim] + block.shape[dim])
            if low < high:
                shape = list(local_shape)
                offsets = list(corner)
                values = block.narrow(dim, low - corner[dim], high - low)
                shape[dim], offsets[dim] = piece.length, piece.offset + low - at
                if self.transposed:
                    shape, offsets, values = shape[::-1], offsets[::-1], values.T
                yield Box(piece.name, tuple(shape), tuple(offsets), values, piece.holders)
            at += piece.size


def _blocks(shape: Sequence[int], start: int, stop: int) -> Iterator[tuple[list[int], list[int]]]:
    """The corners and sizes of the rectangles that make up elements start..stop of a row-major tensor, in order."""
    inner = math.prod(shape[1:])
    while start < stop:
        row, column = divmod(start, inner)
        if column == 0 and (rows := (stop - start) // inner):
            yield [row] + [0] * (len(shape) - 1), [rows, *shape[1:]]
            start += rows * inner
        else:
            for corner, sizes in _blocks(shape[1:], column, min(stop - row * inner, inner)):
                yield [row, *corner], [1, *sizes]
            start = (row + 1) * inner


def split_evenly(total: int, parts: int, what: str, unit: int = 8) -> list[range]:
    """As even as it goes. Uneven parts are cut at multiples of `unit`, which keeps their rows aligned."""
    if parts > total:
        raise ValueError(f"tp={parts} is more than this model's {total} {what}; use tp <= {total}")
    if total % parts == 0 or total < 4 * unit * parts:
        unit = 1
    each, extra = divmod(total // unit, parts)
    edges = [(part * each + min(part, extra)) * unit for part in range(parts)]
    return [range(a, b) for a, b in pairwise([*edges, total])]
