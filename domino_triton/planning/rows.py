"""A batch's real places as rows: how many they are rounded to, what each may attend to, how they fall into chunks."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..scheduler.capturing import capturing, inside_graphed_step
from ..scheduler.plan import MAIN, SECOND
from .batch import Batch
from .overlap import Overlap

LEAST_STEP = 16  # Triton compiles a kernel anew for a size that this does not divide.


class Chunk(NamedTuple):
    number: int
    begin: int
    end: int
    lane: str

    @property
    def rows(self) -> slice:
        return slice(self.begin, self.end)


def token_bucket(count: int) -> int:
    """Up to one of eight sizes a doubling, which adds less than an eighth. Up to 128 they go in steps of 16."""
    step = max(1 << count.bit_length() >> 4, LEAST_STEP)
    return max(-(-count // step), 1) * step


def sizes_near(size: int, others: Iterable[int], factor: int) -> list[int]:
    return [other for other in others if size <= factor * other and other <= factor * size]


def cut_chunks(tokens: int, tp: int, overlap: Overlap) -> tuple[Chunk, ...]:
    """Equal chunks that tp divides. The last ones end in filler where the tokens do not go evenly."""
    size = -(-tokens // (tp * overlap.chunks)) * tp
    lanes = (MAIN, SECOND if overlap.streams else MAIN)
    return tuple(Chunk(n, n * size, (n + 1) * size, lanes[n % 2]) for n in range(overlap.chunks))


def pad_rows(rows: Tensor | None, total: int, value: float = 0) -> Tensor:
    assert rows is not None, "a sublayer needs an input that this call does not have"
    spare = total - len(rows)
    return (
        F.pad(rows, (0, 0) * (rows.ndim - 1) + (0, spare), value=value)
        if spare
        else rows.contiguous()
    )


def _by_row(flags: Tensor, like: Tensor) -> Tensor:
    return flags.view(-1, *[1] * (like.ndim - 1))


@dataclass(frozen=True)
class Rows:
    """The real places in their order, and then filler up to `size`.

    Row i sees rows start[i]..i, which covers causal batches, packed documents and sliding windows.
    """

    batch: Batch
    size: int
    order: (
        Tensor | None
    )  # The place of each row, with filler at padded ones. None if the batch has no padding.

    @classmethod
    def of(cls, batch: Batch, count: Tensor | None) -> "Rows":
        """`count` is the tp group's most real places. A graph cannot ask for it, and so has a row for every place."""
        graphed = inside_graphed_step()
        known = (
            int(count)
            if count is not None and batch.masked and not (graphed or capturing())
            else None
        )
        size = batch.places if graphed else token_bucket(batch.places if known is None else known)
        if not batch.masked or known == batch.places:
            return cls(batch, size, None)
        return cls(
            batch, size, batch.real.flatten().byte().argsort(descending=True, stable=True)[:size]
        )

    @property
    def sequence(self) -> int | None:
        """The length of the batch's sequences, if the rows are those and nothing else."""
        whole = self.order is None and self.size == self.batch.places
        return (
            self.batch.shape[1]
            if whole and not (self.batch.packed and self.batch.shape[0] == 1)
            else None
        )

    @property
    def plain(self) -> bool:
        """Whether each of them is one document, too."""
        return self.sequence is not None and not self.batch.packed

    @cached_property
    def _filler(self) -> Tensor:
        return ~self.batch.real.flatten()[self.order]

    def take(self, values: Tensor, filler: float = 0) -> Tensor:
        """[batch, sequence, ...] to [size, ...]."""
        rows = values.flatten(0, 1)
        if self.order is not None:
            rows = rows.index_select(0, self.order).masked_fill_(
                _by_row(self._filler, rows), filler
            )
        return pad_rows(rows, self.size, filler)

    def put_back(self, chunks: Sequence[Tensor]) -> Tensor:
        """The reverse, from chunks of rows. Padded places get zeros."""
        rows, batch = torch.cat(list(chunks)), self.batch
        if self.order is None:
            return rows[: batch.places].unflatten(0, batch.shape)
        places = rows.new_zeros(batch.places, *rows.shape[1:]).index_copy_(
            0, self.order, rows[: len(self.order)]
        )
        return places.masked_fill_(_by_row(~batch.real, places), 0).unflatten(0, batch.shape)

    @cached_property
    def real(self) -> Tensor:
        return self.take(self.batch.real)

    @cached_property
    def position(self) -> Tensor:
        return self.take(self.batch.position)

    def places(self, total: int) -> Tensor:
        """Where each row lies in the flattened batch."""
        device = self.batch.real.device
        return (
            torch.arange(total, device=device)
            if self.order is None
            else pad_rows(self.order, total)
        )

    def start(self, total: int, window: int | None) -> Tensor:
        seen = pad_rows(self.take(self.batch.seen()), total)
        index = torch.arange(total, dtype=torch.int32, device=seen.device)
        return index - (seen if window is None else seen.clamp(max=window - 1))
