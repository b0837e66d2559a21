"""Dropout as a pass of its own, for an adapter's input."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import cards
from .launch import Kernel
from .operands import load_tile, operand, store_tile
from .randomness import Dropout, drop, dropout_argument, dropout_factors, row_seeds


@Kernel
@triton.jit(do_not_specialize=["first"])
def _apply_dropout_kernel(
    source: tl.tuple,
    out: tl.tuple,
    dropout: tl.tuple,
    first: tl.tensor,
    ADD: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column = tl.program_id(0) * ROWS, tl.program_id(1) * COLUMNS
    seeds = row_seeds(dropout, row + tl.arange(0, ROWS), 0)
    x = load_tile(source, row, column, ROWS, COLUMNS, False).to(tl.float32)
    x = drop(x, dropout, seeds[:, None], (first + column + tl.arange(0, COLUMNS))[None, :])
    if ADD:
        x += load_tile(out, row, column, ROWS, COLUMNS, False).to(tl.float32)
    store_tile(out, row, column, x, False)


def apply_dropout(
    x: Tensor, out: Tensor, dropout: Dropout, first: int, add: bool = False
) -> Tensor:
    """out = dropout(x), or with `add`, out += that. `first` is the place of x's first column in the whole row."""
    grid = cards.ceil_div(len(x), 8), cards.ceil_div(x.shape[1], 256)
    _apply_dropout_kernel[grid](
        operand(x, [], False),
        operand(out, [], False),
        dropout_argument(dropout),
        first,
        add,
        8,
        256,
    )
    return out


def apply_dropout_reference(
    x: Tensor, out: Tensor, dropout: Dropout, first: int, add: bool = False
) -> Tensor:
    rows, columns = (torch.arange(size, device=x.device) for size in x.shape)
    dropped = x * dropout_factors(dropout, rows[:, None], first + columns)
    return out.copy_(dropped + out if add else dropped)
