"""A [batch, sequence] input as rows: their positions, what each may attend to, and how they fall into chunks."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..scheduler.plan import MAIN, SECOND
from ..sharding.faults import Kind
from .overlap import Overlap

HOLES = "attention_mask has padding between real tokens in sequence {}; pad on the left or the right only"


class Chunk(NamedTuple):
    number: int
    begin: int
    end: int
    lane: str

    @property
    def rows(self) -> slice:
        return slice(self.begin, self.end)


def cut_chunks(tokens: int, tp: int, overlap: Overlap) -> tuple[Chunk, ...]:
    """Equal chunks that tp divides. The last ones end in padding where the tokens do not go evenly."""
    size = -(-tokens // (tp * overlap.chunks)) * tp
    lanes = (MAIN, SECOND if overlap.streams else MAIN)
    return tuple(Chunk(n, n * size, (n + 1) * size, lanes[n % 2]) for n in range(overlap.chunks))


def pad_rows(rows: Tensor | None, total: int, value: float = 0) -> Tensor:
    assert rows is not None, "a sublayer needs an input that this call does not have"
    spare = total - len(rows)
    return F.pad(rows, (0, 0) * (rows.ndim - 1) + (0, spare), value=value) if spare else rows.contiguous()


@dataclass(frozen=True)
class Rows:
    """Row i sees rows start[i]..i, which covers causal batches, padding on either side and packed documents."""

    batch: int
    sequence: int
    plain: bool  # no mask and no positions were given
    real: Tensor  # each of these is [batch, sequence]
    position: Tensor
    begins: Tensor  # whether a row sees no earlier one

    @classmethod
    def of(cls, shape: torch.Size, mask: Tensor | None, position: Tensor | None, device: torch.device) -> "Rows":
        batch, sequence = shape[:2]
        if not batch or not sequence:
            raise ValueError(f"the input is empty: its shape is {list(shape)}")
        if mask is not None and mask.shape != shape[:2]:
            raise ValueError(f"attention_mask is {list(mask.shape)}, not [{batch}, {sequence}] like the input")
        if position is not None and position.shape not in (shape[:2], (1, sequence)):
            raise ValueError(f"position_ids is {list(position.shape)}, not [{batch}, {sequence}] like the input")
        plain = mask is None and position is None
        real = torch.ones(shape[:2], dtype=torch.bool, device=device) if mask is None else to_device(mask, device) != 0
        position = (real.cumsum(1) - 1 if position is None else to_device(position, device).long()) * real
        follows = real[:, 1:] & real[:, :-1] & (position[:, 1:] == position[:, :-1] + 1)
        return cls(batch, sequence, plain, real, position, F.pad(~follows, (1, 0), value=True))

    @property
    def tokens(self) -> int:
        return self.batch * self.sequence

    @property
    def shape_number(self) -> int:
        return self.batch << 32 | self.sequence

    def start(self, total: int, window: int | None) -> Tensor:
        index = torch.arange(total, dtype=torch.int32, device=self.real.device)
        begins = self.begins * index[: self.tokens].view_as(self.begins)
        start = torch.cat([begins.cummax(1).values.flatten(), index[self.tokens :]])
        return start if window is None else start.maximum(index - (window - 1))

    def holes(self) -> Tensor:
        """The fault if a sequence's mask has real tokens on both sides of padding."""
        broken = (self.real[:, 1:] & ~self.real[:, :-1]).sum(1) + self.real[:, 0] > 1
        return (torch.arange(self.batch, device=broken.device).add_(Kind.HOLES.code) * broken).max()

    def targets(self, labels: Tensor) -> Tensor:
        """What each row predicts, or -100: nothing is predicted across padding or documents."""
        return labels.masked_fill(self.begins, -100).roll(-1, 1)


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    return tensor.to(device, non_blocking=device.type == "cuda")
