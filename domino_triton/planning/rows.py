"""A batch's real tokens as the rows of one matrix: how many, what each attends to, and chunks."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from ..kernels.cards import ceil_div
from ..scheduler.capturing import inside_graphed_step
from ..scheduler.plan import MAIN, SECOND
from .batch import Batch
from .overlap import Overlap

LEAST_STEP = 16  # Triton compiles a kernel anew for a row count that this does not divide.
# fp32 holds every whole number up to this. Rotary angles and dropout's rows go through it.
MOST_ROWS = 2**24


class Chunk(NamedTuple):
    """Rows begin..end, and the compute lane that works on them."""

    number: int
    begin: int
    end: int
    lane: str

    @property
    def rows(self) -> slice:
        return slice(self.begin, self.end)

    @property
    def size(self) -> int:
        return self.end - self.begin


def token_bucket(count: int) -> int:
    """Rounds a token count up to one of eight buckets a doubling, which adds less than an eighth.

    Up to 128, the buckets go in steps of 16.
    """
    next_power_of_two = 1 << count.bit_length()
    step = max(next_power_of_two // 16, LEAST_STEP)
    return max(ceil_div(count, step), 1) * step


def sizes_near(size: int, others: Iterable[int], factor: int) -> list[int]:
    """Returns those of `others` that are within a factor of `size`."""
    return [other for other in others if size <= factor * other and other <= factor * size]


def cut_chunks(tokens: int, tp: int, overlap: Overlap) -> tuple[Chunk, ...]:
    """Cuts rows into equal chunks that tp divides. Filler makes up the last ones if need be."""
    size = ceil_div(tokens, tp * overlap.chunks) * tp
    if size * overlap.chunks > MOST_ROWS:
        raise ValueError(
            f"a call of {size * overlap.chunks:,} tokens, with its filler, is over the limit of "
            f"{MOST_ROWS:,}; use shorter sequences or smaller micro-batches"
        )
    lanes = (MAIN, SECOND if overlap.streams else MAIN)
    return tuple(Chunk(n, n * size, (n + 1) * size, lanes[n % 2]) for n in range(overlap.chunks))


def linked_chunks(chunks: Sequence[Chunk], sequence: int | None) -> int | None:
    """Returns the fewest chunks that make whole sequences of that length, or None if all do."""
    for count in range(1, len(chunks)):
        if sequence and len(chunks) % count == 0 and chunks[count].begin % sequence == 0:
            return count
    return None


def pad_rows(rows: Tensor | None, total: int, value: float = 0) -> Tensor:
    """Fills [rows, ...] up, or cuts it, to a contiguous [total, ...]."""
    assert rows is not None, "a sublayer needs an input that this call does not have"
    spare = total - len(rows)
    if not spare:
        return rows.contiguous()
    other_dims = (0, 0) * (rows.ndim - 1)
    return F.pad(rows, (*other_dims, 0, spare), value=value)


def first_seen(earlier: Tensor, window: int | None) -> Tensor:
    """Turns how many `earlier` tokens each row has into the first row that it sees, as int32."""
    if window is not None:
        earlier = earlier.clamp(max=window - 1)
    return (torch.arange(len(earlier), device=earlier.device) - earlier).int()


def _by_row(flags: Tensor, like: Tensor) -> Tensor:
    """Views a flag for each row so that it broadcasts over `like`, which is [rows, ...]."""
    ones = (1,) * (like.ndim - 1)
    return flags.view(-1, *ones)


@dataclass(frozen=True)
class Rows:
    """A batch's real tokens in their order, and then filler up to `size`.

    Row i sees rows start[i]..i. That one rule covers causal batches, packed documents and sliding
    windows. shared_rows.py extends it by a second range.
    """

    batch: Batch
    size: int
    # Each row's index in the flattened batch. Filler rows have those of padding. It is None if the
    # batch has no padding.
    order: Tensor | None

    @classmethod
    def of(cls, batch: Batch, count: int | None) -> "Rows":
        """Lays out a batch, given the `count` of its real tokens if that is known.

        A graphed step cannot know it, and so has a row for every token of the padded batch.
        """
        if inside_graphed_step():
            size = batch.padded_size
        else:
            size = token_bucket(batch.padded_size if count is None else count)
        if not batch.masked or count == batch.padded_size:
            return cls(batch, size, None)
        real_first = batch.real.flatten().byte().argsort(descending=True, stable=True)
        return cls(batch, size, real_first[:size])

    def prepared(self) -> Self:
        """Works out what most plans need of each row, so that it is among the cached values."""
        _ = self.real, self.position, self.earlier
        return self

    @property
    def sequence(self) -> int | None:
        """The length of the batch's sequences, if the rows are those and nothing else."""
        whole = self.order is None and self.size == self.batch.padded_size
        flattened = self.batch.packed and self.batch.shape[0] == 1
        return self.batch.shape[1] if whole and not flattened else None

    @property
    def plain(self) -> bool:
        """Whether the rows are whole sequences, each of which is one document."""
        return self.sequence is not None and not self.batch.packed

    @property
    def shared(self) -> bool:
        """Whether some rows stand for the tokens of several sequences."""
        return False

    @property
    def fork_slots(self) -> int:
        """How many more predictions than rows the head gives for each chunk."""
        return 0

    @cached_property
    def copies(self) -> Tensor:
        """How many of the batch's tokens each row stands for, as fp32 [size]."""
        return self.real.float()

    @cached_property
    def real(self) -> Tensor:
        """Whether each row is a token and not filler, [size]."""
        return self.take(self.batch.real)

    @cached_property
    def position(self) -> Tensor:
        """Each row's position in its document, [size]."""
        return self.take(self.batch.position)

    @cached_property
    def earlier(self) -> Tensor:
        """How many earlier tokens of its document each row has, [size]."""
        return self.take(self.batch.earlier_tokens())

    def take(self, values: Tensor, filler: float = 0) -> Tensor:
        """Turns [batch, sequence, ...] into [size, ...]."""
        rows = values.flatten(0, 1)
        if self.order is not None:
            rows = rows.index_select(0, self.order)
            rows.masked_fill_(_by_row(self._is_filler, rows), filler)
        return pad_rows(rows, self.size, filler)

    def put_back(self, chunks: Sequence[Tensor]) -> Tensor:
        """Turns chunks of rows into [batch, sequence, ...], with zeros for the padding."""
        batch = self.batch
        rows = torch.cat(list(chunks))
        if self.order is None:
            if len(rows) > batch.padded_size:  # Any slice costs the backward pass a copy.
                rows = rows[: batch.padded_size]
            return rows.unflatten(0, batch.shape)
        padded = rows.new_zeros(batch.padded_size, *rows.shape[1:])
        padded.index_copy_(0, self.order, rows[: len(self.order)])
        padded.masked_fill_(_by_row(~batch.real, padded), 0)
        return padded.unflatten(0, batch.shape)

    def put_back_predictions(self, chunks: Sequence[Tensor]) -> Tensor:
        """As `put_back`, for what the head has found out about each token's target."""
        return self.put_back(chunks)

    def batch_indices(self, total: int) -> Tensor:
        """Returns where each row lies in the flattened batch, [total]."""
        if self.order is None:
            return torch.arange(total, device=self.batch.real.device)
        return pad_rows(self.order, total)

    @cached_property
    def _is_filler(self) -> Tensor:
        return ~self.batch.real.flatten()[self.order]
