"""How heads and rows lie in the packed QKV buffer that attention works on.

Shapes:
    T       the batch's rows, one a token
    H, KV   this rank's query heads and KV heads
    D       the head size
    packed  [T, (H + 2 KV) * D]: in each row the queries, then the keys, then the values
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
    def width(self) -> int:
        """The columns of the packed buffer."""
        return (self.queries + 2 * self.kv_count) * self.size

    def kv_index(self, device: torch.device) -> Tensor:
        """Each query head's local KV head, as an [H] tensor."""
        return (torch.arange(self.queries, device=device) + self.group_offset) // self.group

    def view(self, rows: Tensor) -> Tensor:
        """A [rows, heads * D] matrix as [rows, heads, D]."""
        return rows.view(rows.shape[0], -1, self.size)

    def split(self, packed: Tensor) -> tuple[Tensor, ...]:
        """The queries [rows, H, D], and the keys and the values [rows, KV, D]."""
        return self.view(packed).split([self.queries, self.kv_count, self.kv_count], 1)


class Span(NamedTuple):
    """Rows begin..end of a batch, with the batch's attention mask.

    Row i sees rows start[i]..i, and is seen by rows i..stop[i] - 1.
    """

    begin: int
    end: int
    reach: int  # No row from here on sees these rows, and none from here on is read.
    sequence: int  # rows in each of the batch's sequences
    start: Tensor  # int32 [T], never falling
    stop: Tensor  # int32 [T]
    plain: bool = False  # Known on the host to have no padding, packing or window.

    @property
    def rows(self) -> int:
        return self.end - self.begin

    @property
    def sequences(self) -> int:
        """How many whole sequences these rows are, or 0 if they cut one."""
        if self.begin % self.sequence or self.end % self.sequence:
            return 0
        return self.rows // self.sequence


def stops(start: Tensor) -> Tensor:
    """`Span.stop`, from `Span.start`."""
    rows = torch.arange(len(start), dtype=torch.int32, device=start.device)
    return torch.searchsorted(start, rows, right=True, out_int32=True)


def row_statistics(like: Tensor, heads: HeadLayout) -> Tensor:
    """An empty fp32 [H, T] matrix for a batch like this one. T is padded, so that rows align."""
    padded = ceil_div(len(like), 16) * 16
    return like.new_empty(heads.queries, padded, dtype=torch.float32)
