"""Muon's two element-wise passes, before and after the orthogonalisation, over many runs at once.

`directions` is a flat bf16 buffer. The first pass fills it from the gradients and the momentum, and
the second steps the masters along what it holds by then.

Shapes:
    N       the runs of one launch. Each is cut into blocks of BLOCK values.
    blocks  all the runs' blocks together, one for each program
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import cards
from .launch import Kernel

# A run may begin anywhere, so a thread's accesses are 4 bytes wide, and it takes eight values.
BLOCK = 2048


class Entry(NamedTuple):
    """A `Run` with addresses in place of its tensors."""

    size: int
    offset: int
    gradient: int
    momentum: int
    master: int
    scale: float


class Run(NamedTuple):
    """Consecutive values of one parameter, as flat fp32 tensors."""

    gradient: Tensor
    momentum: Tensor
    master: Tensor
    offset: int  # where its values lie in `directions`
    scale: float  # of the learning rate, for its matrix's shape

    def entry(self) -> Entry:
        return Entry(
            size=len(self.master),
            offset=self.offset,
            gradient=self.gradient.data_ptr(),
            momentum=self.momentum.data_ptr(),
            master=self.master.data_ptr(),
            scale=self.scale,
        )

    def part_of(self, directions: Tensor) -> Tensor:
        return directions[self.offset : self.offset + len(self.master)]


class Table:
    """A launch's entries, on the device. Making one copies from the host, which no graph can hold.

    State:
        rows           int64 [N, 6]: each run's first block, and then its `Entry` but for the scale
        scales         fp32 [N]
        block_entries  int32 [blocks]: each block's row
    """

    def __init__(self, entries: Sequence[Entry], device: torch.device) -> None:
        counts = [cards.ceil_div(entry.size, BLOCK) for entry in entries]
        block_counts = torch.tensor(counts, device="cpu")
        first_blocks = block_counts.cumsum(0) - block_counts
        integers = torch.tensor([entry[:-1] for entry in entries], device="cpu")
        scales = [entry.scale for entry in entries]
        self.rows = torch.column_stack([first_blocks, integers]).to(device)
        self.scales = torch.tensor(scales, dtype=torch.float32, device=device)
        self.block_entries = torch.repeat_interleave(block_counts.int()).to(device)


@triton.jit
def _block_of(row: tl.tensor, BLOCK: tl.constexpr) -> tl.tuple:
    """This program's offsets in its run, and which of them exist."""
    offsets = (tl.program_id(0) - tl.load(row)) * BLOCK + tl.arange(0, BLOCK)
    return offsets, offsets < tl.load(row + 1)


@triton.jit
def _floats_at(address: tl.tensor) -> tl.tensor:
    return tl.load(address).to(tl.pointer_type(tl.float32))


@Kernel
@triton.jit
def _muon_momentum_kernel(
    rows: tl.tensor,  # int64 [N, ROW_SIZE]
    block_entries: tl.tensor,  # int32 [blocks]
    directions: tl.tensor,  # bf16, flat
    skipped: tl.tensor,  # bool []
    divisor: tl.tensor,  # fp32 []
    one_minus_beta: tl.tensor,
    NESTEROV: tl.constexpr,
    ROW_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = rows + tl.load(block_entries + tl.program_id(0)) * ROW_SIZE
    offsets, mask = _block_of(row, BLOCK)
    direction = tl.zeros((BLOCK,), tl.float32)
    if tl.load(skipped) == 0:
        momentum_ptrs = _floats_at(row + 4) + offsets
        grad = tl.load(_floats_at(row + 3) + offsets, mask) * (1 / tl.load(divisor))
        direction = tl.load(momentum_ptrs, mask)
        direction += one_minus_beta * (grad - direction)
        tl.store(momentum_ptrs, direction, mask)
        if NESTEROV:
            direction += one_minus_beta * (grad - direction)
    tl.store(directions + tl.load(row + 2) + offsets, direction.to(tl.bfloat16), mask)


@Kernel
@triton.jit(do_not_specialize=["lr_is_on_device"], do_not_specialize_on_alignment=["device_lr"])
def _muon_update_kernel(
    rows: tl.tensor,  # int64 [N, ROW_SIZE]
    block_entries: tl.tensor,  # int32 [blocks]
    scales: tl.tensor,  # fp32 [N]
    directions: tl.tensor,  # bf16, flat
    skipped: tl.tensor,  # bool []
    host_lr: tl.tensor,
    device_lr: tl.tensor,  # []
    lr_is_on_device: tl.tensor,
    decay: tl.tensor,
    ROW_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One build takes the learning rate from the host or the device, as Adam's kernel does."""
    if tl.load(skipped) == 0:
        number = tl.load(block_entries + tl.program_id(0))
        row = rows + number * ROW_SIZE
        offsets, mask = _block_of(row, BLOCK)
        lr = tl.where(lr_is_on_device != 0, tl.load(device_lr).to(tl.float32), host_lr)
        master_ptrs = _floats_at(row + 5) + offsets
        master = tl.load(master_ptrs, mask)
        direction = tl.load(directions + tl.load(row + 2) + offsets, mask).to(tl.float32)
        master -= lr * (decay * master + tl.load(scales + number) * direction)
        tl.store(master_ptrs, master, mask)


def momentum_step(
    table: Table,
    directions: Tensor,
    beta: float,
    nesterov: bool,
    skipped: Tensor,
    divisor: Tensor,
) -> None:
    """Adds the gradients / `divisor` to the momentum, and writes the directions.

    If the scalar `skipped` is true, the momentum stays and the directions are zero.
    """
    _muon_momentum_kernel[(len(table.block_entries),)](
        table.rows,
        table.block_entries,
        directions,
        skipped,
        divisor,
        1.0 - beta,
        nesterov,
        table.rows.shape[1],
        BLOCK,
        num_warps=cards.of(directions.device).warps(256),
    )


def momentum_step_reference(
    runs: Sequence[Run],
    directions: Tensor,
    beta: float,
    nesterov: bool,
    skipped: Tensor,
    divisor: Tensor,
) -> None:
    for run in runs:
        if skipped:
            run.part_of(directions).zero_()
            continue
        gradient = run.gradient / divisor
        run.momentum.lerp_(gradient, 1 - beta)
        direction = gradient.lerp_(run.momentum, beta) if nesterov else run.momentum
        run.part_of(directions).copy_(direction)


def update(
    table: Table,
    directions: Tensor,
    rate: Tensor | float,
    decay: float,
    skipped: Tensor,
) -> None:
    """Decays the masters and steps them against the directions, unless `skipped`.

    A `rate` that is a tensor is on the device.
    """
    lr_is_on_device = isinstance(rate, Tensor)
    _muon_update_kernel[(len(table.block_entries),)](
        table.rows,
        table.block_entries,
        table.scales,
        directions,
        skipped,
        0.0 if lr_is_on_device else rate,
        rate if lr_is_on_device else table.scales,  # The kernel loads it either way.
        int(lr_is_on_device),
        decay,
        table.rows.shape[1],
        BLOCK,
        num_warps=cards.of(directions.device).warps(256),
    )


def update_reference(
    runs: Sequence[Run],
    directions: Tensor,
    rate: Tensor | float,
    decay: float,
    skipped: Tensor,
) -> None:
    if skipped:
        return
    rate = float(rate)
    for run in runs:
        run.master.mul_(1 - rate * decay)
        run.master.add_(run.part_of(directions), alpha=-rate * run.scale)
