"""Adam's whole step, in one pass over many tensors. torch's Adam is its reference.

The pass unscales the gradient, updates the master and rounds it into the weight.

Shapes:
    N       the tensors of one launch. Each is flat, and is cut into blocks of BLOCK values.
    blocks  all the tensors' blocks together, one for each program
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import cards
from .launch import Kernel

# Four values a thread. With more, a 16-bit weight takes another layout, through shared memory.
BLOCK = 1024
# The type that a master is rounded to. An fp32 weight is its own master.
_WEIGHT_TYPES = {torch.bfloat16: tl.bfloat16, torch.float16: tl.float16, torch.float32: None}


class Entry(NamedTuple):
    """One tensor's size and addresses, on 16-byte boundaries. All are fp32 but the weight."""

    size: int
    master: int
    gradient: int
    weight: int  # It may be the master.
    step: int  # one value, which already counts this step
    mean: int  # torch's exp_avg
    square: int  # exp_avg_sq
    max_square: int  # max_exp_avg_sq, for amsgrad


@dataclass(frozen=True, kw_only=True)
class AdamSettings:
    """A parameter group's hyperparameters."""

    rate: Tensor | float  # A tensor is on the device.
    betas: tuple[float, float]
    eps: float
    decay: float
    decoupled: bool  # AdamW
    amsgrad: bool
    maximize: bool


class Table:
    """A launch's entries, on the device. Making one copies from the host, which no graph can hold.

    State:
        rows           int64 [N, 9]: each tensor's first block, and then its `Entry`
        block_entries  int32 [blocks]: each block's row
        weight_dtype   of all the weights
    """

    def __init__(
        self,
        entries: Sequence[Entry],
        weight_dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        counts = [cards.ceil_div(entry.size, BLOCK) for entry in entries]
        block_counts = torch.tensor(counts, device="cpu")
        first_blocks = block_counts.cumsum(0) - block_counts
        rows = torch.column_stack([first_blocks, torch.tensor(entries, device="cpu")])
        self.rows = rows.to(device)
        self.block_entries = torch.repeat_interleave(block_counts.int()).to(device)
        self.weight_dtype = weight_dtype


@triton.jit
def _pointers_at(address: tl.tensor, offsets: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Pointers into the tensor whose address is stored at `address`."""
    return tl.multiple_of(tl.load(address).to(tl.pointer_type(DTYPE)), 16) + offsets


@triton.jit
def _one_minus_exp(x: tl.tensor) -> tl.tensor:
    """1 - exp(x). Near 0, where the first steps' corrections lie, that would lose four digits."""
    near_zero = x > -0.1
    series = -x * (1 + x / 2 * (1 + x / 3 * (1 + x / 4 * (1 + x / 5))))
    return tl.where(near_zero, series, 1 - tl.exp(x))


@triton.jit
def _update_block(
    entry: tl.tensor,  # points at an `Entry`
    first: tl.tensor,
    size: tl.tensor,  # None for a whole block
    scalars: tl.tuple,
    DECOUPLED: tl.constexpr,
    AMSGRAD: tl.constexpr,
    WEIGHT_TYPE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Updates BLOCK values of one tensor, from `first` on."""
    offsets = first + tl.arange(0, BLOCK)
    mask = None if size is None else offsets < size
    grad_scale, lr, hyperparameters = scalars
    one_minus_beta1, one_minus_beta2, log_beta1, log_beta2, eps, decay = hyperparameters
    grad_ptrs = _pointers_at(entry + 2, offsets, tl.float32)
    master_ptrs = _pointers_at(entry + 1, offsets, tl.float32)
    step = tl.load(tl.load(entry + 4).to(tl.pointer_type(tl.float32)))
    exp_avg_ptrs = _pointers_at(entry + 5, offsets, tl.float32)
    exp_avg_sq_ptrs = _pointers_at(entry + 6, offsets, tl.float32)
    master = tl.load(master_ptrs, mask)
    grad = tl.load(grad_ptrs, mask) * grad_scale
    exp_avg = tl.load(exp_avg_ptrs, mask)
    exp_avg_sq = tl.load(exp_avg_sq_ptrs, mask)

    if DECOUPLED:
        master -= lr * decay * master
    else:
        grad += decay * master
    exp_avg += one_minus_beta1 * (grad - exp_avg)
    exp_avg_sq += one_minus_beta2 * (grad * grad - exp_avg_sq)
    tl.store(exp_avg_ptrs, exp_avg, mask)
    tl.store(exp_avg_sq_ptrs, exp_avg_sq, mask)
    if AMSGRAD:
        max_ptrs = _pointers_at(entry + 7, offsets, tl.float32)
        exp_avg_sq = tl.maximum(exp_avg_sq, tl.load(max_ptrs, mask))
        tl.store(max_ptrs, exp_avg_sq, mask)

    denominator = tl.sqrt(exp_avg_sq) * tl.rsqrt(_one_minus_exp(step * log_beta2)) + eps
    master -= lr / _one_minus_exp(step * log_beta1) * (exp_avg / denominator)
    tl.store(master_ptrs, master, mask)
    if WEIGHT_TYPE is not None:
        tl.store(_pointers_at(entry + 3, offsets, WEIGHT_TYPE), master.to(WEIGHT_TYPE), mask)


@Kernel
@triton.jit(do_not_specialize=["lr_is_on_device"], do_not_specialize_on_alignment=["device_lr"])
def _adam_kernel(
    rows: tl.tensor,  # int64 [N, ROW_SIZE]
    block_entries: tl.tensor,  # int32 [blocks]
    skipped: tl.tensor,  # bool []
    divisor: tl.tensor,  # fp32 []
    sign: tl.tensor,
    host_lr: tl.tensor,
    device_lr: tl.tensor,  # []
    lr_is_on_device: tl.tensor,
    hyperparameters: tl.tuple,
    DECOUPLED: tl.constexpr,
    AMSGRAD: tl.constexpr,
    WEIGHT_TYPE: tl.constexpr,
    ROW_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program takes one block.

    One build takes the learning rate from the host or the device, so a capture finds the kernel
    that the steps before it loaded.
    """
    if tl.load(skipped) != 0:
        return
    row = rows + tl.load(block_entries + tl.program_id(0)) * ROW_SIZE
    first = (tl.program_id(0) - tl.load(row)) * BLOCK
    entry = row + 1
    size = tl.load(entry)
    grad_scale = sign / tl.load(divisor)
    lr = tl.where(lr_is_on_device != 0, tl.load(device_lr).to(tl.float32), host_lr)
    scalars = (grad_scale, lr, hyperparameters)
    # A whole block gets no mask: one of unknown length would split each 16-byte access into four.
    if first + BLOCK <= size:
        _update_block(entry, first, None, scalars, DECOUPLED, AMSGRAD, WEIGHT_TYPE, BLOCK)
    else:
        _update_block(entry, first, size, scalars, DECOUPLED, AMSGRAD, WEIGHT_TYPE, BLOCK)


def step(table: Table, settings: AdamSettings, skipped: Tensor, divisor: Tensor) -> None:
    """Takes a step on the gradients / `divisor`, unless `skipped`.

    `skipped` and `divisor` are scalars on the device.
    """
    beta1, beta2 = settings.betas
    hyperparameters = (
        1.0 - beta1,
        1.0 - beta2,
        math.log(beta1 or 1e-38),
        math.log(beta2 or 1e-38),
        settings.eps,
        settings.decay,
    )
    lr_is_on_device = isinstance(settings.rate, Tensor)
    host_lr = 0.0 if lr_is_on_device else settings.rate
    device_lr = settings.rate if lr_is_on_device else divisor  # The kernel loads it either way.
    _adam_kernel[(len(table.block_entries),)](
        table.rows,
        table.block_entries,
        skipped,
        divisor,
        -1.0 if settings.maximize else 1.0,
        host_lr,
        device_lr,
        int(lr_is_on_device),
        hyperparameters,
        settings.decoupled,
        settings.amsgrad,
        _WEIGHT_TYPES[table.weight_dtype],
        table.rows.shape[1],
        BLOCK,
        num_warps=cards.of(divisor.device).warps(256),
    )
