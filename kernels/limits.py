"""A count of rows that is on the device, so that one graph serves every count.

A kernel that is given such a limit works on the rows before it. It neither reads nor writes the
others. The limit is an int32 scalar: a multiple of ROW_STEP, or all the rows.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

ROW_STEP = 128  # Every tile's rows and depth divide it, so no tile needs a mask for the limit.


class MatmulLimit(NamedTuple):
    """A limit on the rows of a product, or if `summed` on the dimension that it sums.

    That one may be 0 only where the product is added in place.
    """

    rows: Tensor
    summed: bool = False


@triton.jit
def is_past(row: tl.tensor, limit: tl.tensor) -> tl.tensor:
    return False if limit is None else row >= tl.load(limit)


def below(limit: Tensor, rows: int) -> Tensor:
    """Whether each of so many rows is before the limit."""
    return torch.arange(rows, device=limit.device) < limit


def zeros_past(limit: Tensor | None, stats: Tensor) -> Tensor:
    """Returns [any, rows] with zeros for the rows past a limit."""
    return stats if limit is None else stats.where(below(limit, stats.shape[1]), 0)


def copy_below(limit: Tensor | None, out: Tensor, values: Tensor) -> Tensor:
    """Copies the rows of a matrix that are before a limit."""
    if limit is not None:
        values = values.where(below(limit, len(out))[:, None], out)
    return out.copy_(values)
