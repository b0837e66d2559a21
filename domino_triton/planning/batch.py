"""The tokens of a [batch, sequence] input: which are real, their positions, and their documents."""

from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from ..scheduler.capturing import capturing
from ..sharding.device_errors import ErrorKind

NO_LABEL = -100
HOLES = (
    "attention_mask has padding between real tokens in sequence {}; "
    "pad on the left or the right only"
)


@dataclass(frozen=True, kw_only=True)
class Batch:
    """The layout of a padded batch, without its values."""

    # Two of the `marks`: of a document's first token, and of its others.
    FIRST: ClassVar[int] = 3
    LATER: ClassVar[int] = 1

    shape: torch.Size  # [batch, sequence], which is the shape of the next three
    real: Tensor  # bool: False for padding
    position: Tensor  # int64: in the token's document
    begins: Tensor  # bool: whether the token sees no earlier one
    masked: bool  # whether there may be padding
    packed: bool  # whether a sequence may hold several documents

    @classmethod
    def of(
        cls,
        shape: torch.Size,
        mask: Tensor | None,
        position: Tensor | None,
        device: torch.device,
        documents: Tensor | None = None,
    ) -> "Batch":
        """Reads a batch's layout. `documents` marks first tokens, whatever the positions say."""
        _check_shapes(shape, mask, position)
        packed = position is not None or documents is not None
        if mask is None:
            real = torch.ones(shape[:2], dtype=torch.bool, device=device)
        else:
            real = to_device(mask, device) != 0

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
            masked=mask is not None,
            packed=packed,
        )

    @property
    def padded_size(self) -> int:
        """The number of tokens, with the padding."""
        return self.shape.numel()

    @property
    def shape_number(self) -> int:
        """The shape as one integer, for ranks to compare."""
        return self.shape[0] << 32 | self.shape[1]

    @property
    def marks(self) -> Tensor:
        """`real` and `begins` in one int64 [batch, sequence]."""
        return self.real.long().add_(self.begins, alpha=2)

    def earlier_tokens(self) -> Tensor:
        """Returns how many earlier tokens each one sees, as int64 [batch, sequence]."""
        index = torch.arange(self.shape[1], device=self.real.device)
        return index - (self.begins * index).cummax(1).values

    def holes(self) -> Tensor:
        """Returns the error code of a sequence with real tokens on both sides of padding, or 0."""
        real_runs = (self.real[:, 1:] & ~self.real[:, :-1]).sum(1) + self.real[:, 0]
        broken = real_runs > 1
        codes = torch.arange(len(broken), device=broken.device).add_(ErrorKind.HOLES.code)
        return (codes * broken).max()

    def targets(self, labels: Tensor) -> Tensor:
        """Returns what each token predicts: the next label, or -100 across padding or documents."""
        return labels.masked_fill(self.begins, NO_LABEL).roll(-1, 1)


def _check_shapes(shape: torch.Size, mask: Tensor | None, position: Tensor | None) -> None:
    batch, sequence = shape[:2]
    if not batch or not sequence:
        raise ValueError(f"the input is empty: its shape is {list(shape)}")
    if mask is not None and mask.shape != shape[:2]:
        raise ValueError(
            f"attention_mask is {list(mask.shape)}, not [{batch}, {sequence}] like the input"
        )
    if position is not None and position.ndim == 3:
        raise ValueError(
            f"position_ids is {list(position.shape)}, with the planes that only images need; "
            f"on text they are all equal, so give one of them, [{batch}, {sequence}]"
        )
    if position is not None and position.shape not in (shape[:2], (1, sequence)):
        raise ValueError(
            f"position_ids is {list(position.shape)}, not [{batch}, {sequence}] like the input"
        )


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Does not wait. A copy from pageable memory may, so it goes through pinned memory."""
    if tensor.is_cpu and device.type == "cuda" and not capturing():
        tensor = tensor.contiguous().pin_memory()
    return tensor.to(device, non_blocking=device.type == "cuda")
