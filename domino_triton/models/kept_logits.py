"""transformers' `logits_to_keep`: the positions whose logits a call returns."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..nn.objective import Logits
from ..nn.picked_logits import PickedLogits
from ..planning.batch import to_device
from ..planning.overlap import FEW_CHUNKS
from ..planning.rows import Rows, token_bucket
from .decoder import Tokens

MOST_PICKED = 2048  # Each chunk projects all the picks, so they must be fewer than its rows.


@dataclass(frozen=True)
class KeptLogits:
    """The head makes only these logits if they are few, and otherwise all, to be sliced."""

    positions: Tensor | slice
    shape: tuple[int, int]  # [batch, kept positions]
    objective: Logits

    @classmethod
    def of(cls, wanted: int | Tensor, shape: torch.Size, device: torch.device) -> "KeptLogits":
        """`wanted` is a number of last positions, of which 0 is all, or a tensor of positions."""
        batch, length = shape
        positions: Tensor | slice
        if isinstance(wanted, int) and wanted >= 0:
            positions = slice(-wanted, None)
            kept = len(range(length)[positions])
        elif isinstance(wanted, Tensor) and wanted.ndim == 1 and not wanted.is_floating_point():
            if wanted.dtype == torch.bool or ((wanted < -length) | (wanted >= length)).any():
                raise IndexError(f"logits_to_keep must have positions below {length}")
            positions = to_device(wanted, device).long()
            kept = len(positions)
        else:
            raise ValueError(
                f"logits_to_keep={wanted!r} is neither a count nor a 1-D tensor of positions"
            )
        count = token_bucket(batch * kept)
        few = kept and count <= min(batch * length // FEW_CHUNKS, MOST_PICKED)
        return cls(positions, (batch, kept), PickedLogits(count) if few else Logits())

    def added_to(self, tokens: Tokens) -> Tokens:
        if not isinstance(self.objective, PickedLogits):
            return tokens
        rows = tokens.inputs.rows
        from_one = torch.arange(1, rows.size + 1, device=tokens.ids.device)
        picks = rows.put_back([from_one])[:, self.positions].flatten() - 1
        return tokens._replace(inputs=replace(tokens.inputs, for_objective=picks))

    def logits(self, rows: Rows, chunks: Sequence[Tensor]) -> Tensor:
        """Returns [batch, kept positions, vocabulary] from the head's results."""
        if not isinstance(self.objective, PickedLogits):
            return rows.put_back(chunks)[:, self.positions]
        batch, kept = self.shape
        return sum(chunks[1:], chunks[0])[: batch * kept].unflatten(0, self.shape)
