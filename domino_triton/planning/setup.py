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
from ..sharding.record import ParameterRecord, owner_of, record_of
from .call import Call
from .overlap import Overlap
from .rows import Chunk

GRAPH_SEGMENTS = (
    8  # About. The lanes join at each cut, and the first and the last gap are not hidden.
)


@dataclass(frozen=True, kw_only=True)
class Setup:
    call: Call
    ranks: Ranks
    overlap: Overlap
    chunks: tuple[Chunk, ...]
    layer_starts: frozenset[int]  # the number of each layer's first sublayer
    kernels: KernelSuite
    unbudgeted: KernelSuite  # for the head, whose matmuls far outlast the collectives beside them
    names: Mapping[Tensor, str]  # of the parameters
    stand_ins: Mapping[Tensor, Tensor]  # read in the place of some of them
    # Goes around a launched pass. It is told which of the program's passes that is, and whether it ends the call.
    watch_launch: Callable[[Hashable, bool], AbstractContextManager[None]]

    @property
    def dp_groups(self) -> int | None:
        """How many NCCL groups a pass's dp collectives make. Two pieces are spare, for buckets of other kinds."""
        return GRAPH_SEGMENTS - 2 if self.call.grouped else None

    @cached_property
    def tp(self) -> Collectives:
        return self.ranks.capped[self.overlap.ctas] if self.overlap.ctas else self.ranks.tp

    @property
    def dtype(self) -> torch.dtype:
        return self.call.dtype

    @property
    def rows(self) -> int:
        return self.chunks[-1].end

    @cached_property
    def sharded(self) -> bool:
        return self.overlap.sharded and self.tp.size > 1

    @cached_property
    def learning(self) -> set[Tensor]:
        return set(compress(self.call.parameters, self.call.trainable))

    @cached_property
    def stepped_record(self) -> ParameterRecord | None:
        """Of a parameter that learns under a sharded optimizer. It is `held` from a step's first backward pass on."""
        return next(
            (record_of(p) for p in self.call.parameters if p in self.learning and owner_of(p)), None
        )

    def stored(self, parameter: Tensor | None) -> str | None:
        """The buffer that holds it."""
        return None if parameter is None else f"weight {self.names[parameter]}"

    def column_pieces(self, width: int) -> list[slice]:
        """Equal but for the last, and aligned where the width allows."""
        count = self.overlap.columns
        unit = 8 if width >= 8 * count * count else 1
        if count > width:
            raise ValueError(f"columns={count} is more than the hidden size of {width}")
        size = width // (count * unit) * unit
        return [slice(a, b) for a, b in pairwise([*range(0, count * size, size), width])]
