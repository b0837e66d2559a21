"""How attention's heads fall to the tp ranks. A rank holds the KV heads that its query heads use."""

from collections.abc import Callable
from itertools import groupby

from torch import Tensor

from ..kernels.heads import HeadLayout
from ..scheduler.collectives import Collectives
from ..sharding.placement import Piece, split_evenly


class HeadSplit:
    def __init__(self, every: HeadLayout, rank: int, ranks: int) -> None:
        runs = split_evenly(every.queries, ranks, "heads", unit=1)
        own, size = runs[rank], every.size
        self.heads = every._replace(queries=len(own), first=own.start)
        holders = [
            tuple(
                rank
                for rank, run in enumerate(runs)
                if run[0] // every.group <= kv <= run[-1] // every.group
            )
            for kv in range(every.kv_count)
        ]
        self.shared = [kv for kv, each in enumerate(holders) if len(each) > 1]
        self.pieces = [
            Piece("q.weight", every.queries * size, own.start * size, len(own) * size, (rank,))
        ]
        for name in "k.weight", "v.weight":
            for each, group in groupby(range(every.kv_count), holders.__getitem__):
                if rank in each:
                    run = list(group)
                    self.pieces.append(
                        Piece(name, every.kv_count * size, run[0] * size, len(run) * size, each)
                    )

    def sum_of_shared(self, skipped: int) -> Callable[..., Tensor]:
        """For a gradient whose rows, after the first `skipped`, are this rank's K heads, its V heads, or both."""
        heads, first = self.heads, self.heads.first // self.heads.group
        slots = [
            (slot, kv - first)
            for slot, kv in enumerate(self.shared)
            if 0 <= kv - first < heads.kv_count
        ]

        def total(gradient: Tensor, tp: Collectives) -> Tensor:
            own = gradient[skipped:].view(-1, heads.kv_count, heads.size * gradient[0].numel())
            exchanged = gradient.new_zeros(len(own), len(self.shared), own.shape[2])
            for slot, kv in slots:
                exchanged[:, slot] = own[:, kv]
            tp.all_reduce(exchanged)
            for slot, kv in slots:
                own[:, kv] = exchanged[:, slot]
            return gradient

        return total
