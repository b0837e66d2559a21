"""Gradient sums over rows, in fp32 and in a fixed order: into one row, or into the rows of an embedding table."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import cards
from .launch import Kernel
from .operands import load_tile, operand


@Kernel
@triton.jit
def _sum_rows(
    source: tl.tuple, total: tl.tensor, out: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    first = tl.program_id(0) * COLUMNS
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for row in tl.range(0, source[1], ROWS, num_stages=3):
        sums += load_tile(source, row, first, ROWS, COLUMNS, False).to(tl.float32)
    columns, result = first + tl.arange(0, COLUMNS), tl.sum(sums, 0)
    if total is not None:
        result += tl.load(total + columns, columns < source[2], 0.0)
    tl.store(out + columns, result, columns < source[2])


@Kernel
@triton.jit(do_not_specialize=["entries"])
def _scatter_rows(
    rows: tl.tensor,
    ids: tl.tensor,
    order: tl.tensor,
    ends: tl.tensor,
    table: tl.tensor,
    entries: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """`ids` is sorted. The program at the head of each run of equal ids sums the run."""
    first, columns = tl.program_id(0), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    entry, inside = tl.load(ids + first), columns < width
    if (entry >= 0) & (entry < entries) & (tl.load(ids + first - 1, first > 0, -1) != entry):
        end, sums = tl.load(ends + first), tl.zeros((ROWS, COLUMNS), tl.float32)
        for step in range(first, end, ROWS):
            run = step + tl.arange(0, ROWS)
            source = rows + tl.load(order + run, run < end, 0)[:, None] * width + columns[None, :]
            sums += tl.load(source, (run < end)[:, None] & inside[None, :], 0.0).to(tl.float32)
        at = table + entry.to(tl.int64) * width + columns
        tl.store(at, tl.load(at, inside, 0.0) + tl.sum(sums, 0), inside)


def sum_rows(rows: Tensor, total: Tensor | None, out: Tensor) -> None:
    """out = total + rows.sum(0). `total` is fp32 and may be `out` itself; None counts as zero."""
    _sum_rows[(cards.ceil_div(rows.shape[1], 32),)](
        operand(rows, [], False), total, out, 256, 32, num_warps=8
    )


def scatter_rows(rows: Tensor, ids: Tensor, table: Tensor) -> None:
    """table[ids[i]] += rows[i], for the ids that lie inside the fp32 table."""
    ids, order = ids.sort(stable=True)
    ends = torch.searchsorted(ids, ids, right=True, out_int32=True)
    grid = len(rows), cards.ceil_div(rows.shape[1], 512)
    _scatter_rows[grid](rows, ids, order, ends, table, *table.shape, 8, 512)


def sum_rows_reference(rows: Tensor, total: Tensor | None, out: Tensor) -> None:
    sums = rows.sum(0, dtype=torch.float32)
    out.copy_(sums if total is None else sums + total)


def scatter_rows_reference(rows: Tensor, ids: Tensor, table: Tensor) -> None:
    inside = ids.clamp(0, len(table) - 1)
    table.index_add_(0, inside, rows.float().masked_fill((inside != ids)[:, None], 0))
