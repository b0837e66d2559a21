"""How heads and rows lie in the packed [tokens, (heads + 2 * kv_heads) * size] buffer that attention works on."""

from typing import NamedTuple

import torch
from torch import Tensor


class HeadLayout(NamedTuple):
    """A run of a model's query heads, and the KV heads that they use."""

    queries: int
    size: int
    group: int  # query heads to a KV head, in the whole model
    scale: float
    first: int = 0  # the first one's index in the whole model
    cap: float | None = None  # Scores s become cap * tanh(s / cap).

    @property
    def phase(self) -> int:
        """Local query head h uses local KV head (h + phase) // group."""
        return self.first % self.group

    @property
    def kv_count(self) -> int:
        return (self.phase + self.queries - 1) // self.group + 1

    @property
    def width(self) -> int:
        return (self.queries + 2 * self.kv_count) * self.size

    def kv_index(self, device: torch.device) -> Tensor:
        return (torch.arange(self.queries, device=device) + self.phase) // self.group

    def view(self, rows: Tensor) -> Tensor:
        return rows.view(rows.shape[0], -1, self.size)

    def split(self, packed: Tensor) -> tuple[Tensor, ...]:
        """Queries, keys and values, each [rows, heads, size]."""
        return self.view(packed).split([self.queries, self.kv_count, self.kv_count], 1)


class Span(NamedTuple):
    """Rows begin..end of a batch. Row i sees rows start[i]..i, and is seen by rows i..stop[i] - 1."""

    begin: int
    end: int
    reach: int  # No row from here on sees these rows, and none from here on is read.
    sequence: int  # rows in each of the batch's sequences
    start: Tensor  # int32 [tokens], never falling
    stop: Tensor
    plain: bool = False  # Known on the host to have no padding, packing or window.

    @property
    def rows(self) -> int:
        return self.end - self.begin

    @property
    def sequences(self) -> int:
        """How many whole sequences these rows are; 0 if they cut one."""
        return (
            0
            if self.begin % self.sequence or self.end % self.sequence
            else self.rows // self.sequence
        )


def stops(start: Tensor) -> Tensor:
    rows = torch.arange(len(start), dtype=torch.int32, device=start.device)
    return torch.searchsorted(start, rows, right=True, out_int32=True)


def row_statistics(like: Tensor, heads: HeadLayout) -> Tensor:
    """Room for one fp32 number a head and row of the batch, with aligned rows."""
    return like.new_empty(heads.queries, -(-len(like) // 16) * 16, dtype=torch.float32)
