"""Sums in fp32 and in a fixed order: of rows into one row or a table, and of each row's terms.

Shapes:
    T  rows
    W  a row's width
    V  the table's rows
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from . import cards
from .launch import Kernel
from .operands import load_tile, pointer_operand


@Kernel
@triton.jit
def _sum_rows_kernel(
    source: tl.tuple,  # [T, W]
    total: tl.tensor,  # fp32 [W], or None
    out: tl.tensor,  # [W]
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A program takes COLUMNS columns down all the rows."""
    first_column = tl.program_id(0) * COLUMNS
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for row in tl.range(0, source[1], ROWS, num_stages=3):
        sums += load_tile(source, row, first_column, ROWS, COLUMNS, False).to(tl.float32)
    columns = first_column + tl.arange(0, COLUMNS)
    result = tl.sum(sums, 0)
    if total is not None:
        result += tl.load(total + columns, columns < source[2], 0.0)
    tl.store(out + columns, result, columns < source[2])


@Kernel
@triton.jit(do_not_specialize=["V"])
def _scatter_rows_kernel(
    rows: tl.tensor,  # [T, W]
    ids: tl.tensor,  # [T], sorted
    order: tl.tensor,  # [T]: the row that each sorted id came from
    run_ends: tl.tensor,  # [T]: where each run of equal ids ends
    table: tl.tensor,  # fp32 [V, W]
    V: tl.tensor,
    W: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The program at the head of each run of equal ids sums the run, for COLUMNS columns."""
    first = tl.program_id(0)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    table_row = tl.load(ids + first)
    column_mask = columns < W
    in_table = (table_row >= 0) & (table_row < V)
    heads_a_run = tl.load(ids + first - 1, first > 0, -1) != table_row
    if in_table & heads_a_run:
        end = tl.load(run_ends + first)
        sums = tl.zeros((ROWS, COLUMNS), tl.float32)
        for step in range(first, end, ROWS):
            run = step + tl.arange(0, ROWS)
            source_rows = tl.load(order + run, run < end, 0)
            source_ptrs = rows + source_rows[:, None] * W + columns[None, :]
            mask = (run < end)[:, None] & column_mask[None, :]
            sums += tl.load(source_ptrs, mask, 0.0).to(tl.float32)
        ptrs = table + table_row.to(tl.int64) * W + columns
        tl.store(ptrs, tl.load(ptrs, column_mask, 0.0) + tl.sum(sums, 0), column_mask)


@Kernel
@triton.jit
def _sum_terms_kernel(
    terms: tl.tensor,  # [T, TERMS, W]
    written: tl.tensor,  # bool [T, MAYBE], or None
    out: tl.tensor,  # [T, W]
    W: tl.tensor,
    TERMS: tl.constexpr,
    MAYBE: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A program takes COLUMNS columns of one row."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((COLUMNS,), tl.float32)
    for term in tl.static_range(TERMS):
        mask = columns < W
        if term < MAYBE:
            mask &= tl.load(written + row * MAYBE + term) != 0
        total += tl.load(terms + (row * TERMS + term) * W + columns, mask, 0.0).to(tl.float32)
    tl.store(out + row * W + columns, total, columns < W)


def sum_rows(rows: Tensor, total: Tensor | None, out: Tensor) -> None:
    """out = total + rows [T, W].sum(0). Both are contiguous, with W values in any shape."""
    block_rows = 256
    block_columns = 32
    grid = (cards.ceil_div(rows.shape[1], block_columns),)
    source = pointer_operand(rows)
    _sum_rows_kernel[grid](source, total, out, block_rows, block_columns, num_warps=8)


def scatter_rows(rows: Tensor, ids: Tensor, table: Tensor) -> None:
    """table [V, W] gains each of rows [T, W] at its id, if that lies inside the table."""
    ids, order = ids.sort(stable=True)
    run_ends = torch.searchsorted(ids, ids, right=True, out_int32=True)
    V, W = table.shape
    block_rows = 8
    block_columns = 512
    grid = (len(rows), cards.ceil_div(rows.shape[1], block_columns))
    _scatter_rows_kernel[grid](rows, ids, order, run_ends, table, V, W, block_rows, block_columns)


def sum_terms(terms: Tensor, written: Tensor | None) -> Tensor:
    """Sums terms [T, count, W]. `written` [T, at most count] says which of the first ones exist."""
    T, count, W = terms.shape
    out = terms.new_empty(T, W)
    maybe = 0 if written is None else written.shape[1]
    block_columns = 1024
    grid = (T, cards.ceil_div(W, block_columns))
    _sum_terms_kernel[grid](terms, written, out, W, count, maybe, block_columns)
    return out


def sum_terms_reference(terms: Tensor, written: Tensor | None) -> Tensor:
    if written is not None:
        exists = F.pad(written, (0, terms.shape[1] - written.shape[1]), value=True)
        terms = terms.where(exists[..., None], 0)
    return terms.sum(1)


def sum_rows_reference(rows: Tensor, total: Tensor | None, out: Tensor) -> None:
    sums = rows.sum(0, dtype=torch.float32).view(out.shape)
    out.copy_(sums if total is None else sums + total)


def scatter_rows_reference(rows: Tensor, ids: Tensor, table: Tensor) -> None:
    clamped = ids.clamp(0, len(table) - 1)
    outside = (clamped != ids)[:, None]
    table.index_add_(0, clamped, rows.float().masked_fill(outside, 0))
