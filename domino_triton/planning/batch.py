"""The places of a [batch, sequence] input: which are real, their positions, and where documents begin."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ..sharding.device_errors import ErrorKind

HOLES = "attention_mask has padding between real tokens in sequence {}; pad on the left or the right only"


@dataclass(frozen=True, kw_only=True)
class Batch:
    shape: torch.Size  # [batch, sequence], as are the next three
    real: Tensor
    position: Tensor
    begins: Tensor  # whether a place sees no earlier one
    count: (
        Tensor | None
    )  # Of the real places, if there is a mask. It is where that was, so perhaps on the host.
    packed: bool  # A sequence may hold several documents.

    @classmethod
    def of(
        cls,
        shape: torch.Size,
        mask: Tensor | None,
        position: Tensor | None,
        device: torch.device,
        documents: Tensor | None = None,
    ) -> "Batch":
        """`documents` marks places that begin one, whatever the positions say."""
        batch, sequence = shape[:2]
        if not batch or not sequence:
            raise ValueError(f"the input is empty: its shape is {list(shape)}")
        if mask is not None and mask.shape != shape[:2]:
            raise ValueError(
                f"attention_mask is {list(mask.shape)}, not [{batch}, {sequence}] like the input"
            )
        if position is not None and position.shape not in (shape[:2], (1, sequence)):
            raise ValueError(
                f"position_ids is {list(position.shape)}, not [{batch}, {sequence}] like the input"
            )
        packed = position is not None or documents is not None
        real = (
            torch.ones(shape[:2], dtype=torch.bool, device=device)
            if mask is None
            else to_device(mask, device) != 0
        )
        if position is None:
            position = real.cumsum(1) - 1
            if documents is not None:
                position -= (position * (documents & real)).cummax(1).values
        position = to_device(position, device).long() * real
        follows = real[:, 1:] & real[:, :-1] & (position[:, 1:] == position[:, :-1] + 1)
        begins = F.pad(~follows, (1, 0), value=True)
        return cls(
            shape=shape[:2],
            real=real,
            position=position,
            begins=begins if documents is None else begins | documents,
            count=None if mask is None else (mask != 0).sum(),
            packed=packed,
        )

    @property
    def places(self) -> int:
        return self.shape.numel()

    @property
    def masked(self) -> bool:
        return self.count is not None

    @property
    def shape_number(self) -> int:
        return self.shape[0] << 32 | self.shape[1]

    def seen(self) -> Tensor:
        """How many earlier places each one sees."""
        index = torch.arange(self.shape[1], dtype=torch.int32, device=self.real.device)
        return index - (self.begins * index).cummax(1).values

    def holes(self) -> Tensor:
        """The fault if a sequence's mask has real tokens on both sides of padding."""
        broken = (self.real[:, 1:] & ~self.real[:, :-1]).sum(1) + self.real[:, 0] > 1
        return (
            torch.arange(len(broken), device=broken.device).add_(ErrorKind.HOLES.code) * broken
        ).max()

    def targets(self, labels: Tensor) -> Tensor:
        """What each place predicts, or -100: nothing is predicted across padding or documents."""
        return labels.masked_fill(self.begins, -100).roll(-1, 1)


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    return tensor.to(device, non_blocking=device.type == "cuda")
