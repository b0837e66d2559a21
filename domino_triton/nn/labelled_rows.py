"""A chunk's rows in the order in which the head takes them: those with a label first.

How many they are stays on the device, where the head's kernels read it and skip the rest. So the
labels select no program, and cost the host no wait.
"""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from ..kernels.limits import ROW_STEP, MatmulLimit


class LabelledRows(NamedTuple):
    """The last three are None for a head that takes all the rows as they come."""

    targets: Tensor  # [rows], in the head's order
    order: Tensor | None = None  # [rows]: the chunk's row at each place of that order
    places: Tensor | None = None  # [rows]: the reverse
    limit: Tensor | None = None  # see kernels/limits.py

    @classmethod
    def first(cls, targets: Tensor, wanted: Tensor) -> Self:
        """Puts the `wanted` rows first. At least one step of rows is computed, wanted or not."""
        rows = len(targets)
        index = torch.arange(rows, device=targets.device)
        so_far = wanted.cumsum(0)
        count = so_far[-1]
        places = torch.where(wanted, so_far - 1, count + index - so_far)
        order = torch.empty_like(index).index_copy_(0, places, index)
        steps = ((count + ROW_STEP - 1) // ROW_STEP).clamp_(min=1)
        limit = (steps * ROW_STEP).clamp_(max=rows).int()
        return cls(targets.index_select(0, order), order, places, limit)

    @property
    def matmul_limit(self) -> MatmulLimit | None:
        return None if self.limit is None else MatmulLimit(self.limit)

    def places_of(self, rows: Tensor) -> Tensor:
        return rows if self.places is None else self.places[rows]

    def picked(self, values: Tensor) -> Tensor:
        """Puts [rows, ...] into the head's order. Any further entries stay at the end."""
        return _reordered(values, self.order)

    def put_back(self, values: Tensor) -> Tensor:
        """The reverse of `picked`."""
        return _reordered(values, self.places)

    def spread(self, d_picked: Tensor) -> Tensor:
        """Puts back a matrix whose rows past the limit were never written, and count as zeros."""
        if self.places is None or self.limit is None:
            return d_picked
        return self.put_back(d_picked).masked_fill_((self.places >= self.limit)[:, None], 0)

    def block(self, rows: slice) -> "LabelledRows":
        """Returns those of the head's rows as if they were all."""
        assert self.limit is not None
        limit = (self.limit - rows.start).clamp_(0, rows.stop - rows.start)
        return LabelledRows(self.targets[rows], limit=limit)


def _reordered(values: Tensor, index: Tensor | None) -> Tensor:
    if index is None:
        return values
    rows = values.index_select(0, index)
    return rows if len(values) == len(index) else torch.cat([rows, values[len(index) :]])
