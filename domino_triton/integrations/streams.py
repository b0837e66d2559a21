"""A data set that can only be iterated, divided among the dp replicas so that each row comes once a pass.

Every replica reads the whole stream, a global batch at a time, and collates its own rows of that. So the batches are
those of one process, whatever the stream's shards, and all replicas get equally many.
"""

import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from accelerate.data_loader import DataLoaderShard
from torch import Tensor
from torch.utils.data import DataLoader

from .current import Current, Share

LOADER_OPTIONS = (
    "num_workers",
    "pin_memory",
    "drop_last",
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
    "generator",
    "prefetch_factor",
    "persistent_workers",
    "in_order",
)


def _digest(row: Any) -> int:
    values = row.values() if isinstance(row, Mapping) else [row]
    contents = [value for value in values if isinstance(value, str | list | Tensor | np.ndarray)]
    return zlib.crc32(repr(contents).encode())


@dataclass(frozen=True)
class _CollateOwnRows:
    collate: Callable[[Any], Any]
    rank: int
    replicas: int
    size: int | None  # of a replica's batch; None where the stream's items are batches already

    def __call__(self, rows: list[Any]) -> tuple[Any, Share]:
        least, more = divmod(len(rows), self.replicas)
        counts = (least + 1,) * more + (least,) * (self.replicas - more)
        start = sum(counts[: self.rank])
        own = rows[start : start + counts[self.rank]] or rows[:1]
        short = len(rows) < (self.size or 1) * self.replicas
        share = Share(
            counts=counts, rank=self.rank, short=short, digest=_digest(rows[0]) + len(rows)
        )
        return self.collate(own if self.size else own[0]), share


class StreamLoader(DataLoaderShard):
    """Yields this replica's batches, and notes in `current` what share of the global batch each is."""

    def __init__(
        self,
        loader: DataLoader,
        current: Current,
        rank: int,
        replicas: int,
        split_batches: bool,
        **options: Any,
    ) -> None:
        size = loader.batch_size
        if split_batches:
            if size is None or size % replicas:
                raise ValueError(
                    f"split_batches=True needs a batch size that dp={replicas} divides, not {size}"
                )
            size //= replicas
        super().__init__(
            loader.dataset,
            batch_size=(size or 1) * replicas,
            collate_fn=_CollateOwnRows(loader.collate_fn, rank, replicas, size),
            _drop_last=loader.drop_last,
            **{name: getattr(loader, name) for name in LOADER_OPTIONS},
            **options,
        )
        self.current = current
        self._is_accelerate_prepared = True

    def __iter__(self) -> Iterator[Any]:
        for batch, share in super().__iter__():
            self.current.share = replace(share, last=self.end_of_dataloader)
            yield batch
        self.current.share = None
