"""What a trainer, its accelerator and its wrapped model all need to know of the batch in hand."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Share:
    """A replica's part of one global batch from a stream.

    A stream's last batch may be `short`, and may leave a replica no rows. That one still has to take part in the
    collectives, so it gets another's row as filler, which counts for nothing.
    """

    counts: tuple[int, ...]  # of each replica's rows
    rank: int
    short: bool
    digest: int  # of the global batch
    last: bool = False  # of its pass

    @property
    def filler(self) -> bool:
        return self.counts[self.rank] == 0

    def weight(self, summed: bool) -> float:
        """What this replica's loss counts for in the mean over replicas.

        A `summed` loss is divided by all replicas' labels already. Any other is taken for a mean over its own rows.
        """
        if summed:
            return 0.0 if self.filler else 1.0
        return self.counts[self.rank] * len(self.counts) / sum(self.counts)


@dataclass(kw_only=True)
class Current:
    share: Share | None = None  # only with a stream
    micro_batches: int = 1  # in this step
    weight: float = 1.0  # of this replica's loss
