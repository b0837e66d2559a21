"""What a program's plans are built for: a call, and what follows from it."""

from collections.abc import Callable, Hashable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from itertools import compress, pairwise

import torch
from torch import Tensor

from ..kernels.suite import KernelSuite
from ..scheduler.collectives import Collectives
from ..sharding.ranks import Ranks
from .call import Call
from .overlap import FEW_CHUNKS, Overlap
from .rows import Chunk

# About how many graphs a pass is cut into. The lanes join at each cut, and the dp collectives
# before the first graph and after the last are not hidden.
GRAPH_SEGMENTS = 8


@dataclass(frozen=True, kw_only=True)
class Setup:
    """All that a sublayer may consult while it lists its ops."""

    call: Call
    ranks: Ranks
    overlap: Overlap
    chunks: tuple[Chunk, ...]
    layer_starts: frozenset[int]  # the number of each layer's first sublayer
    kernels: KernelSuite
    unbudgeted: KernelSuite  # for the head, whose matmuls far outlast the collectives beside them
    names: Mapping[Tensor, str]  # of the parameters
    stand_ins: Mapping[Tensor, Tensor]  # read instead of some of them
    # Goes around a launched pass. It is told which of the program's passes that is, and whether
    # it ends the call.
    watch_launch: Callable[[Hashable, bool], AbstractContextManager[None]]
    first_number: int = 0  # of its first sublayer in the whole model, which dropout masks follow

    @property
    def dp_groups(self) -> int | None:
        """How many NCCL groups a pass's dp collectives make, or None if each goes alone."""
        spare = 2  # segments, for buckets of other kinds
        return GRAPH_SEGMENTS - spare if self.call.grouped and not self.call.shard_weights else None

    @cached_property
    def tp(self) -> Collectives:
        return self.ranks.capped[self.overlap.ctas] if self.overlap.ctas else self.ranks.tp

    @property
    def dtype(self) -> torch.dtype:
        return self.call.dtype

    @property
    def rows(self) -> int:
        """The number of rows in all chunks, with their filler."""
        return self.chunks[-1].end

    @cached_property
    def sharded(self) -> bool:
        """Whether a boundary works on 1/tp of the rows."""
        return self.overlap.sharded and self.tp.size > 1

    @cached_property
    def bounded(self) -> bool:
        """Whether full rows exist for only a few chunks at a time; see bounded_plans.py."""
        return self.call.recompute == "sublayers" and len(self.chunks) > FEW_CHUNKS

    @cached_property
    def trainable(self) -> set[Tensor]:
        return set(compress(self.call.parameters, self.call.trainable))

    def linked(self, chunk: Chunk) -> tuple[Chunk, ...]:
        """Returns the chunks that sequences may link with this one. In a bounded plan, all."""
        count = len(self.chunks) if self.bounded else self.call.linked or len(self.chunks)
        first = chunk.number // count * count
        return self.chunks[first : first + count]

    def stored(self, parameter: Tensor | None) -> str | None:
        """Returns the name of the buffer that holds a parameter."""
        return None if parameter is None else f"weight {self.names[parameter]}"

    def column_slices(self, width: int) -> list[slice]:
        """Cuts columns into runs, equal but for the last, and aligned if the width allows."""
        count = self.overlap.columns
        if count > width:
            raise ValueError(f"columns={count} is more than the hidden size of {width}")
        unit = 8 if width >= 8 * count * count else 1
        size = width // (count * unit) * unit
        edges = [*range(0, count * size, size), width]
        return [slice(start, stop) for start, stop in pairwise(edges)]
