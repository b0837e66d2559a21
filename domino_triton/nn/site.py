"""What a plan is built for, and the names of its buffers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..kernels.randomness import Dropout
from ..kernels.suite import Suite
from ..scheduler.collectives import Collectives
from ..scheduler.plan import Op
from .overlap import Overlap
from .rows import Chunk

KEY = "dropout key"


@dataclass(frozen=True)
class Setup:
    """Everything about a call that is fixed in its plans. The rest arrives in buffers."""

    overlap: Overlap
    chunks: tuple[Chunk, ...]
    sequence: int
    plain: bool
    labelled: bool
    training: frozenset[str]  # the sublayers in training mode
    dtype: torch.dtype  # of matmuls
    residual_dtype: torch.dtype
    tp: Collectives
    data_lane: str
    kernels: Suite
    unbudgeted: Suite  # for the head, whose matmuls far outlast the collectives beside them
    names: Mapping[Tensor, str]

    @property
    def rows(self) -> int:
        return self.chunks[-1].end

    @property
    def sharded(self) -> bool:
        return self.overlap.sharded and self.tp.size > 1

    def stored(self, parameter: Tensor | None) -> str | None:
        return None if parameter is None else f"weight {self.names[parameter]}"

    def weight(self, parameter: Tensor) -> str:
        """As matmuls take it: under autocast, a 16-bit copy."""
        return f"{'weight' if parameter.dtype == self.dtype else 'cast'} {self.names[parameter]}"

    def column_pieces(self, width: int) -> list[slice]:
        """Equal but for the last, and aligned where the width allows."""
        count = self.overlap.columns
        unit = 8 if width >= 8 * count * count else 1
        if count > width:
            raise ValueError(f"columns={count} is more than the hidden size of {width}")
        size = width // (count * unit) * unit
        return [slice(a, b) for a, b in pairwise([*range(0, count * size, size), width])]


class Contribution(NamedTuple):
    """One chunk's share of a gradient. `add(total, out, *reads)` sets out = total + share; None counts as zero."""

    parameter: Tensor | None
    add: Callable[..., Any]
    reads: Sequence[str]


@dataclass(frozen=True)
class Site:
    """One sublayer at one chunk. `site["x"]` names its buffer x."""

    setup: Setup
    name: str
    number: int  # of the sublayer
    chunk: Chunk

    def __getitem__(self, what: str) -> str:
        return f"{self.name} {what} [{self.chunk.number}]"

    def whole(self, what: str) -> str:
        """A buffer that all chunks share."""
        return f"{self.name} {what}"

    def at(self, chunk: Chunk) -> "Site":
        return Site(self.setup, self.name, self.number, chunk)

    def op(
        self,
        what: str,
        run: Callable[..., Any],
        reads: Sequence[str | None],
        writes: Sequence[str],
        after: Sequence[str] = (),
        lane: str | None = None,
    ) -> Op:
        return Op(f"{self.name} {what}", self.chunk.number, lane or self.chunk.lane, run, reads, writes, after)

    def key(self, p: float) -> str | None:
        """The buffer to read for `dropout`."""
        return KEY if p and self.name in self.setup.training else None

    def dropout(self, p: float, key: Tensor | None, stream: int, row: int = 0) -> Dropout | None:
        """`stream` is 0 at a boundary and 1 inside the sublayer."""
        return None if key is None else Dropout(p, key, 2 * self.number + stream, row)
