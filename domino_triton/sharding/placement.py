"""Where a rank's parameter lies in the whole model.

Loading, export, checkpoints and gradient sums all read this.
"""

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
    """A parameter's `.placement`: the pieces that it is made of, end to end along `dim`."""

    pieces: tuple[Piece, ...]
    dim: int = 0
    replicated: bool = False  # every tp rank holds all of it
    transposed: bool = False  # the whole tensor is stored [in, out], or [experts, in, out]
    mean: float = 0.0  # of its initial values
    std: float = 0.0
    # If given, the initial values are logarithms of uniform ones between these bounds.
    log_of_uniform: tuple[float, float] | None = None
    stacked: bool = False  # the first dimension counts experts

    @property
    def cut(self) -> bool:
        """Whether this rank holds less than the whole tensors.

        Pieces of one fused tensor count together.
        """
        lengths = {piece.name: piece.length for piece in self.pieces}
        return sum(piece.size for piece in self.pieces) < sum(lengths.values())

    def boxes(self, local: Tensor) -> Iterator[Box]:
        """Cuts a tensor that is shaped like the parameter into views."""
        if local.ndim == 0:
            return self.boxes_of_run(local, local.shape, 0)
        return self._cut(local, local.shape, [0] * local.ndim)

    def boxes_of_run(self, run: Tensor, shape: Sequence[int], start: int) -> Iterator[Box]:
        """Cuts a run of the flattened parameter into views.

        The parameter has `shape`, and the run begins at its element `start`.
        """
        if not shape:
            yield Box(self.pieces[0].name, (), (), run.view(()), self.pieces[0].holders)
            return
        at = 0
        for corner, sizes in _blocks(shape, start, start + len(run)):
            end = at + math.prod(sizes)
            yield from self._cut(run[at:end].view(sizes), shape, corner)
            at = end

    def _cut(self, block: Tensor, local_shape: Sequence[int], corner: list[int]) -> Iterator[Box]:
        """Cuts the rectangle of the parameter that begins at `corner` where the pieces meet."""
        dim = self.dim
        at = 0
        for piece in self.pieces:
            low = max(at, corner[dim])
            high = min(at + piece.size, corner[dim] + block.shape[dim])
            if low < high:
                shape = list(local_shape)
                shape[dim] = piece.length
                offsets = list(corner)
                offsets[dim] = piece.offset + low - at
                values = block.narrow(dim, low - corner[dim], high - low)
                if self.transposed:
                    shape[-2:] = reversed(shape[-2:])
                    offsets[-2:] = reversed(offsets[-2:])
                    values = values.mT
                yield Box(piece.name, tuple(shape), tuple(offsets), values, piece.holders)
            at += piece.size


def _blocks(shape: Sequence[int], start: int, stop: int) -> Iterator[tuple[list[int], list[int]]]:
    """The rectangles that make up elements start..stop of a row-major tensor, in order.

    Each is its corner and its sizes.
    """
    row_size = math.prod(shape[1:])
    while start < stop:
        row, column = divmod(start, row_size)
        whole_rows = (stop - start) // row_size
        if column == 0 and whole_rows:
            yield [row] + [0] * (len(shape) - 1), [whole_rows, *shape[1:]]
            start += whole_rows * row_size
        else:
            for corner, sizes in _blocks(shape[1:], column, min(stop - row * row_size, row_size)):
                yield [row, *corner], [1, *sizes]
            start = (row + 1) * row_size


def split_evenly(total: int, parts: int, what: str, unit: int = 8) -> list[range]:
    """Splits range(total) as evenly as it goes.

    Uneven parts are cut at multiples of `unit`, which keeps their rows aligned.
    """
    if parts > total:
        raise ValueError(f"tp={parts} is more than this model's {total} {what}; use tp <= {total}")
    if total % parts == 0 or total < 4 * unit * parts:
        unit = 1
    each, extra = divmod(total // unit, parts)
    edges = [(part * each + min(part, extra)) * unit for part in range(parts)]
    return [range(a, b) for a, b in pairwise([*edges, total])]
