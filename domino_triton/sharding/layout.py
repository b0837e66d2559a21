"""Which elements of a whole tensor one rank has, and the moves between that part and the whole.

    whole     What a user sees. A fused parameter's is its named tensors, end to end.
    tp shard  The pieces of it that a `Placement` lists. Kernels work on this.
    run       Some consecutive elements of the flattened tp shard, where dp shards it further.

A rank's "local" tensor is the run if there is one, and otherwise the tp shard.
"""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple, Self

import torch
from torch import Tensor

from ..scheduler.collectives import Collectives
from .meetings import meet
from .placement import Box, Placement
from .ranks import Ranks


class Run(NamedTuple):
    """This rank's elements of a tp shard that lies in a flat buffer, which `peers` share evenly."""

    start: int
    stop: int
    peers: Collectives
    where: tuple[int, int]  # the tp shard's offset in that buffer, and the buffer's size


@dataclass(frozen=True, eq=False)
class Layout:
    """Where a local tensor lies. `shape` is the tp shard's.

    Whatever decides on a collective here has the same value on all the ranks that would take part.
    """

    placement: Placement
    shape: torch.Size
    ranks: Ranks
    run: Run | None = None

    @cached_property
    def _starts(self) -> dict[str, int]:
        """Where each named tensor begins in the whole, and under "" where the last one ends."""
        lengths = {piece.name: piece.length for piece in self.placement.pieces}
        starts = {}
        at = 0
        for name, length in lengths.items():
            starts[name] = at
            at += length
        return starts | {"": at}

    @cached_property
    def _spans(self) -> tuple[tuple[int, int], ...]:
        """Each piece's offset in the whole, and its size."""
        pieces = self.placement.pieces
        return tuple((self._starts[piece.name] + piece.offset, piece.size) for piece in pieces)

    @cached_property
    def whole_shape(self) -> torch.Size:
        if not self.over_tp:
            return self.shape
        sizes = list(self.shape)
        sizes[self.placement.dim] = self._starts[""]
        return torch.Size(sizes)

    @cached_property
    def over_tp(self) -> bool:
        return self.ranks.tp.size > 1 and not self.placement.replicated

    @cached_property
    def is_whole(self) -> bool:
        return not self.over_tp and self.run is None

    @cached_property
    def names(self) -> list[str]:
        return [name for name in self._starts if name]

    @cached_property
    def lengths(self) -> list[int]:
        """Of the named tensors, along the dimension that is cut."""
        return [stop - start for start, stop in pairwise(self._starts.values())]

    @cached_property
    def rearranged(self) -> bool:
        """Whether the whole is not one of transformers' tensors, but several, or a transpose."""
        return len(self.names) > 1 or self.placement.transposed

    @cached_property
    def tp_key(self) -> Hashable:
        """Equal for layouts whose tp shards have the same elements."""
        cut = (self.ranks.tp.group, self.placement.dim, self._spans) if self.over_tp else None
        return self.whole_shape, cut

    @cached_property
    def key(self) -> Hashable:
        """Equal for layouts whose local tensors have the same elements."""
        return self.tp_key, self.run and (self.run.peers.group, self.run.where)

    @cached_property
    def without_run(self) -> Self:
        return self if self.run is None else replace(self, run=None)

    @property
    def groups(self) -> list[Collectives]:
        """The groups whose ranks have the other parts."""
        over_dp = [self.run.peers] if self.run and self.run.peers.size > 1 else []
        return [*over_dp, self.ranks.tp] if self.over_tp else over_dp

    def boxes(self, local: Tensor, placement: Placement | None = None) -> Iterator[Box]:
        """Cuts a local tensor into views. `placement` may give the pieces other names."""
        placement = placement or self.placement
        if self.run is None:
            return placement.boxes(local)
        return placement.boxes_of_run(local, self.shape, self.run.start)

    def counted(self, local: Tensor) -> list[Tensor]:
        """Views of the elements that this rank answers for, since several may hold the same."""
        rank = self.ranks.tp.rank
        if not self.over_tp or all(piece.holders[0] == rank for piece in self.placement.pieces):
            return [local] if local.numel() else []
        return [box.values for box in self.boxes(local.contiguous()) if box.holders[0] == rank]

    def counted_over_tp(self, local: Tensor) -> list[Tensor]:
        """Like `counted`, for a sum over tp, in which the first rank counts a replicated tensor."""
        return self.counted(local) if self.over_tp or self.ranks.tp.rank == 0 else []

    # From the whole to a part. These need no other rank.

    def cut(self, whole: Tensor) -> Tensor:
        """Returns the local part of a whole tensor, which may be a view of it."""
        if self.over_tp:
            dim = self.placement.dim
            parts = [whole.narrow(dim, offset, size) for offset, size in self._spans]
            whole = torch.cat(parts, dim) if len(parts) > 1 else parts[0]
        return self.run_of(whole)

    def run_of(self, shard: Tensor) -> Tensor:
        """Returns the local part of a tp shard."""
        return shard if self.run is None else shard.reshape(-1)[self.run.start : self.run.stop]

    # From the parts to the whole. All the ranks of `groups` call these.

    def meet(self, what: str) -> None:
        for peers in self.groups:
            meet(peers, f"{what} of {self.names[0]}", self.ranks.timeout)

    def tp_shard(self, local: Tensor) -> Tensor:
        if self.run is None:
            return local
        if self.run.peers.size == 1:
            return local.view(self.shape)
        shard = local.new_zeros(self.shape)
        self.run_of(shard).copy_(local)
        return self._join(shard, self.run.peers)

    def gather(self, local: Tensor) -> Tensor:
        """Returns the whole tensor, which is `local` itself if that is all of it."""
        shard = self.tp_shard(local)
        if not self.over_tp:
            return shard
        whole = shard.new_zeros(self.whole_shape)
        dim = self.placement.dim
        parts = shard.split([size for _, size in self._spans], dim)
        for piece, span, part in zip(self.placement.pieces, self._spans, parts, strict=True):
            if piece.holders[0] == self.ranks.tp.rank:
                whole.narrow(dim, *span).copy_(part)
        return self._join(whole, self.ranks.tp)

    def _join(self, padded: Tensor, peers: Collectives) -> Tensor:
        """Sums tensors that are zero outside each rank's part. As bytes, that keeps every bit."""
        data = padded.to(self.ranks.device)
        peers.all_reduce(data.view(-1).view(torch.uint8))
        return data.to(padded.device)
