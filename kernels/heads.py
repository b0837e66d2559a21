"""How heads and rows lie in the packed QKV buffer that attention works on.

Shapes:
    T       the batch's rows, one a token
    H, KV   this rank's query heads and KV heads
    D, DV   the size of a query or a key, and that of a value
    packed  [T, `HeadLayout.width`]: in each row the queries, then the keys, then the values
    kv      [T, `HeadLayout.kv_width`]: the same without the queries

In latent attention all keys end in the same columns, their tail. A row then has the queries, then
for each KV head the rest of its key and its value, and last the one tail. That is the order in
which the projections write them.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .cards import ceil_div


class HeadLayout(NamedTuple):
    """A run of a model's query heads, and the KV heads that they use."""

    queries: int  # H
    size: int  # D
    group: int  # query heads to a KV head, in the whole model
    scale: float  # of the scores
    first: int = 0  # the first query head's index in the whole model
    cap: float | None = None  # Scores s become cap * tanh(s / cap).
    value_size: int | None = None  # DV, if it is not D
    tail_size: int = 0  # of the keys' tail, which is part of D

    @property
    def output_size(self) -> int:
        """DV."""
        return self.value_size or self.size

    @property
    def output_width(self) -> int:
        """The columns of attention's output."""
        return self.queries * self.output_size

    @property
    def group_offset(self) -> int:
        """How far into its group the first query head is.

        Local query head h uses local KV head (h + group_offset) // group.
        """
        return self.first % self.group

    @property
    def kv_count(self) -> int:
        return (self.group_offset + self.queries - 1) // self.group + 1

    @property
    def kv_width(self) -> int:
        """The columns of the keys and the values, which end a packed row."""
        kv_size = self.size - self.tail_size + self.output_size
        return self.kv_count * kv_size + self.tail_size

    @property
    def width(self) -> int:
        """The columns of the packed buffer."""
        return self.queries * self.size + self.kv_width

    def kv_index(self, device: torch.device) -> Tensor:
        """Each query head's local KV head, as an [H] tensor."""
        return (torch.arange(self.queries, device=device) + self.group_offset) // self.group

    def view(self, rows: Tensor) -> Tensor:
        """A [rows, heads * D] matrix as [rows, heads, D]."""
        return rows.view(rows.shape[0], -1, self.size)

    def view_output(self, rows: Tensor) -> Tensor:
        """A [rows, H * DV] matrix as [rows, H, DV]."""
        return rows.view(rows.shape[0], self.queries, self.output_size)

    def split(self, packed: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The queries [rows, H, D], the keys [rows, KV, D less any tail], and the values."""
        return self.queries_of(packed), *self.split_kv(packed)

    def queries_of(self, packed: Tensor) -> Tensor:
        return _heads_at(packed, 0, self.queries, self.size, self.size)

    def split_kv(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The keys and the values, of `packed` or of `kv`."""
        first_key = rows.shape[1] - self.kv_width
        key_size = self.size - self.tail_size
        kv_count = self.kv_count
        if self.tail_size:
            key_stride = key_size + self.output_size
            value_stride = key_stride
            first_value = first_key + key_size
        else:
            key_stride = key_size
            value_stride = self.output_size
            first_value = first_key + kv_count * key_size
        keys = _heads_at(rows, first_key, kv_count, key_size, key_stride)
        values = _heads_at(rows, first_value, kv_count, self.output_size, value_stride)
        return keys, values

    def key_tail(self, rows: Tensor) -> Tensor:
        """The keys' tail, [rows, 1, its size], of `packed` or of `kv`."""
        return _heads_at(rows, rows.shape[1] - self.tail_size, 1, self.tail_size, self.tail_size)

    def split_kv_sums(self, sums: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The parts of `kv_gradient_sums`: the keys', each head's of the tail, and the values'."""
        sizes = [self.size - self.tail_size, self.tail_size, self.output_size]
        keys, tails, values = sums.split(sizes, 2)
        return keys, tails, values


def _heads_at(matrix: Tensor, column: int, count: int, size: int, stride: int) -> Tensor:
    """A [rows, count, size] view from that column on. One call costs the host less than slices."""
    shape = (matrix.shape[0], count, size)
    offset = int(matrix.storage_offset()) + column
    return matrix.as_strided(shape, (matrix.stride(0), stride, 1), offset)


class PromptRanges(NamedTuple):
    """The second range of keys in a batch with shared prompts: row i sees first[i]..end[i] - 1.

    That range ends before the span's `start[i]`. A row with no prompt has `start[i]` in both.

    The rows that see key j must be those of j..stop[j] - 1 with first[i] <= j. Unless it is
    `windowed`, that must be all of them. So the completions follow their prompt's sequence, and
    one that shares more of it comes before one that shares less.
    """

    first: Tensor  # int32 [T]
    end: Tensor  # int32 [T]
    windowed: bool


class Span(NamedTuple):
    """Rows begin..end of a batch, with the batch's attention mask.

    Row i sees rows start[i]..i, and is seen by rows i..stop[i] - 1. `prompts` extends that.
    """

    begin: int
    end: int
    reach: int  # No row from here on sees these rows, and none from here on is read.
    sequence: int  # rows in each of the batch's sequences
    start: Tensor  # int32 [T], never falling
    stop: Tensor  # int32 [T]
    plain: bool = False  # Known on the host to have no padding, packing or window.
    prompts: PromptRanges | None = None

    @property
    def rows(self) -> int:
        return self.end - self.begin

    @property
    def sequences(self) -> int:
        """How many whole sequences these rows are, or 0 if they cut one."""
        if self.begin % self.sequence or self.end % self.sequence:
            return 0
        return self.rows // self.sequence

    def as_first(self) -> "Span":
        """As many rows from the batch's start, with no others. Tiles are timed on those."""
        rows = self.rows
        stop = self.stop[:rows].clamp(max=rows)
        return Span(0, rows, rows, rows, self.start, stop, prompts=self.prompts)

    def cropped(self, first: int) -> "Span":
        """The span in a batch that has only the rows from `first` to the span's end."""
        total = self.end - first

        def crop(rows: Tensor) -> Tensor:
            return (rows[first : self.end] - first).clamp(0, total)

        prompts = self.prompts
        if prompts is not None:
            prompts = PromptRanges(crop(prompts.first), crop(prompts.end), prompts.windowed)
        start = crop(self.start)
        stop = crop(self.stop)
        return Span(self.begin - first, total, total, self.sequence, start, stop, prompts=prompts)


def stops(start: Tensor) -> Tensor:
    """`Span.stop`, from `Span.start`, in a batch with no shared prompts."""
    rows = torch.arange(len(start), dtype=torch.int32, device=start.device)
    return torch.searchsorted(start, rows, right=True, out_int32=True)


def row_statistics(like: Tensor, heads: HeadLayout) -> Tensor:
    """An empty fp32 [H, T] matrix for a batch like this one. T is padded, so that rows align."""
    padded = ceil_div(len(like), 16) * 16
    return like.new_empty(heads.queries, padded, dtype=torch.float32)


def kv_gradient_sums(kv: Tensor, heads: HeadLayout) -> Tensor:
    """fp32 zeros, [T, KV, D + DV], in which the gradient of `kv` is summed over spans."""
    width = heads.size + heads.output_size
    return kv.new_zeros(len(kv), heads.kv_count, width, dtype=torch.float32)


def round_kv_gradient(sums: Tensor, d_packed: Tensor, heads: HeadLayout) -> None:
    """Writes finished rows of `kv_gradient_sums` to the keys and values of `d_packed`."""
    keys, tails, values = heads.split_kv_sums(sums)
    d_keys, d_values = heads.split_kv(d_packed)
    d_keys.copy_(keys)
    d_values.copy_(values)
    if heads.tail_size:
        heads.key_tail(d_packed).copy_(tails.sum(1, keepdim=True))


def made_up_gradient(packed: Tensor, heads: HeadLayout) -> Tensor:
    """A contiguous [T, H * DV] matrix of the batch's values, to stand in for `d_out`."""
    _, _, values = heads.split(packed)
    return values.index_select(1, heads.kv_index(packed.device)).flatten(1)
