"""Data loaders that divide each global batch among the dp replicas.

The batches are those of one process, each sample comes once a pass, and all replicas get equally
many batches. accelerate's own loader fills a short last batch with samples from the first.
"""

import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from accelerate.data_loader import DataLoaderShard
from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader

from .batches import BatchPart, CurrentBatch

LOADER_OPTIONS = (
    "num_workers",
    "pin_memory",
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
    "generator",
    "prefetch_factor",
    "persistent_workers",
    "in_order",
)


@dataclass(frozen=True, kw_only=True)
class Division:
    """How a global batch is divided among the replicas."""

    rank: int
    replicas: int
    global_size: int  # of a full batch

    @classmethod
    def of(cls, loader: DataLoader, rank: int, replicas: int, split_batches: bool) -> "Division":
        """With `split_batches` the loader's batch size is the global one, else a replica's."""
        size = loader.batch_size
        if not split_batches:
            return cls(rank=rank, replicas=replicas, global_size=(size or 1) * replicas)
        if size is None or size % replicas:
            raise ValueError(
                f"split_batches=True needs a batch size that dp={replicas} divides, not {size}",
            )
        return cls(rank=rank, replicas=replicas, global_size=size)

    def part(self, count: int) -> BatchPart:
        """Returns this replica's part of a global batch of `count` samples."""
        least, more = divmod(count, self.replicas)
        counts = tuple(least + 1 if rank < more else least for rank in range(self.replicas))
        return BatchPart(counts=counts, rank=self.rank, short=count < self.global_size)

    def own(self, samples: list[Any]) -> list[Any]:
        """Returns this replica's samples of a global batch, or the first one as filler."""
        part = self.part(len(samples))
        return samples[part.start : part.start + part.counts[self.rank]] or samples[:1]


def _options_of(loader: DataLoader) -> dict[str, Any]:
    return {name: getattr(loader, name) for name in LOADER_OPTIONS}


def _digest(sample: Any) -> int:
    values = sample.values() if isinstance(sample, Mapping) else [sample]
    contents = [value for value in values if isinstance(value, str | list | Tensor | np.ndarray)]
    return zlib.crc32(repr(contents).encode())


@dataclass(frozen=True)
class _CollateOwnSamples:
    collate: Callable[[Any], Any]
    division: Division
    batched: bool  # The stream's items are batches already.

    def __call__(self, samples: list[Any]) -> tuple[Any, BatchPart]:
        own = self.division.own(samples)
        part = replace(self.division.part(len(samples)), digest=_digest(samples[0]) + len(samples))
        return self.collate(own[0] if self.batched else own), part


class StreamLoader(DataLoaderShard):
    """Yields this replica's batches of a stream, and notes each one's `BatchPart` in `current`.

    Every replica reads the whole stream, whatever its shards, and collates only its own samples.
    """

    def __init__(
        self,
        loader: DataLoader,
        division: Division,
        current: CurrentBatch,
        **options: Any,
    ) -> None:
        super().__init__(
            loader.dataset,
            batch_size=division.global_size,
            collate_fn=_CollateOwnSamples(loader.collate_fn, division, loader.batch_size is None),
            drop_last=loader.drop_last,
            _drop_last=loader.drop_last,
            **_options_of(loader),
            **options,
        )
        self.current = current
        self._is_accelerate_prepared = True

    def __iter__(self) -> Iterator[Any]:
        for batch, part in super().__iter__():
            self.current.part = replace(part, last=self.end_of_dataloader)
            yield batch
        self.current.part = None


class _OwnIndices(BatchSampler):
    def __init__(self, sampler: Any, division: Division, drop_last: bool) -> None:
        super().__init__(sampler, division.global_size, drop_last)
        self.division = division

    def __iter__(self) -> Iterator[list[int]]:
        return map(self.division.own, super().__iter__())


class IndexedLoader(DataLoaderShard):
    """Yields this replica's batches of a data set with indices, and reads no other samples.

    It notes each one's `BatchPart` in `current`. `prepared` is accelerate's version of `loader`,
    whose sampler shuffles alike on all ranks.
    """

    def __init__(
        self,
        loader: DataLoader,
        prepared: Any,
        division: Division,
        current: CurrentBatch,
        **options: Any,
    ) -> None:
        if loader.num_workers > 1 and not loader.in_order:
            raise ValueError(
                "dataloader_in_order=False is not supported with a score head, GRPO or RLOO: "
                "all ranks must get the batches in one order",
            )
        # accelerate wraps the batch sampler where there is more than one replica.
        batch_sampler = getattr(prepared.batch_sampler, "batch_sampler", prepared.batch_sampler)
        super().__init__(
            loader.dataset,
            batch_sampler=_OwnIndices(batch_sampler.sampler, division, loader.drop_last),
            collate_fn=loader.collate_fn,
            rng_types=prepared.rng_types,
            synchronized_generator=prepared.synchronized_generator,
            _drop_last=loader.drop_last,
            **_options_of(loader),
            **options,
        )
        self.division = division
        self.current = current
        self._is_accelerate_prepared = True

    def __iter__(self) -> Iterator[Any]:
        left = len(self.batch_sampler.sampler)
        for batch in super().__iter__():
            self.remainder = -1  # accelerate would drop repeated samples, and there are none.
            count = min(left, self.division.global_size)
            left -= count
            self.current.part = replace(self.division.part(count), last=self.end_of_dataloader)
            yield batch
        self.current.part = None
