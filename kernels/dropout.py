"""Dropout as a pass of its own, for an adapter's input.

Shapes:
    T  rows
    W  the columns that this rank has of each row
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import cards
from .launch import Kernel
from .operands import load_tile, pointer_operand, store_tile
from .randomness import Dropout, drop, dropout_argument, dropout_factors, row_seeds


@Kernel
@triton.jit(do_not_specialize=["first_column"])
def _apply_dropout_kernel(
    source: tl.tuple,  # [T, W]
    out: tl.tuple,  # [T, W]
    dropout: tl.tuple,
    first_column: tl.tensor,
    ADD: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A program takes one [ROWS, COLUMNS] tile."""
    row = tl.program_id(0) * ROWS
    column = tl.program_id(1) * COLUMNS
    seeds = row_seeds(dropout, row + tl.arange(0, ROWS), 0)
    x = load_tile(source, row, column, ROWS, COLUMNS, False).to(tl.float32)
    x = drop(x, dropout, seeds[:, None], (first_column + column + tl.arange(0, COLUMNS))[None, :])
    if ADD:
        x += load_tile(out, row, column, ROWS, COLUMNS, False).to(tl.float32)
    store_tile(out, row, column, x, False)


def apply_dropout(
    x: Tensor,
    out: Tensor,
    dropout: Dropout,
    first_column: int,
    add: bool = False,
) -> Tensor:
    """out [T, W] = dropout(x [T, W]), or with `add`, out += that."""
    block_rows = 8
    block_columns = 256
    grid = (cards.ceil_div(len(x), block_rows), cards.ceil_div(x.shape[1], block_columns))
    _apply_dropout_kernel[grid](
        pointer_operand(x),
        pointer_operand(out),
        dropout_argument(dropout),
        first_column,
        add,
        block_rows,
        block_columns,
    )
    return out


def apply_dropout_reference(
    x: Tensor,
    out: Tensor,
    dropout: Dropout,
    first_column: int,
    add: bool = False,
) -> Tensor:
    rows = torch.arange(len(x), device=x.device)
    columns = first_column + torch.arange(x.shape[1], device=x.device)
    dropped = x * dropout_factors(dropout, rows[:, None], columns)
    return out.copy_(dropped + out if add else dropped)
