"""Adam's whole step in one pass over many tensors: unscale, update, round into the working copy, clear the gradient.

torch's Adam is its twin.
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

BLOCK = 1024  # Four values a thread. With more, a 16-bit weight takes another layout, through shared memory.
_COPIES = {torch.bfloat16: tl.bfloat16, torch.float16: tl.float16, torch.float32: None}


class Entry(NamedTuple):
    """Addresses of `size` values, on 16-byte boundaries. All are fp32 but the weight, which may be the master."""

    size: int
    master: int
    gradient: int
    weight: int
    step: int  # one value, which already counts this step
    mean: int
    square: int
    peak: int  # amsgrad's highest `square`


@dataclass(frozen=True, kw_only=True)
class AdamSettings:
    rate: Tensor | float  # A tensor is on the device.
    betas: tuple[float, float]
    eps: float
    decay: float
    decoupled: bool  # AdamW
    amsgrad: bool
    maximize: bool


class Table:
    """What a launch reads of its entries. Making one copies from the host, which a graph cannot capture."""

    def __init__(
        self, entries: Sequence[Entry], weights: torch.dtype, device: torch.device
    ) -> None:
        counts = torch.tensor(
            [cards.ceil_div(entry.size, BLOCK) for entry in entries], device="cpu"
        )
        rows = torch.column_stack([counts.cumsum(0) - counts, torch.tensor(entries, device="cpu")])
        self.rows, self.weights = rows.to(device), weights
        self.owners = torch.repeat_interleave(counts.int()).to(device)  # each block's entry


@triton.jit
def _pointers(address: tl.tensor, at: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    return tl.multiple_of(tl.load(address).to(tl.pointer_type(KIND)), 16) + at


@triton.jit
def _one_less(x: tl.tensor) -> tl.tensor:
    """1 - exp(x). Near 0, where the first steps' corrections lie, that difference would lose four digits."""
    return tl.where(
        x > -0.1, -x * (1 + x / 2 * (1 + x / 3 * (1 + x / 4 * (1 + x / 5)))), 1 - tl.exp(x)
    )


@triton.jit
def _update(
    row: tl.tensor,
    first: tl.tensor,
    size: tl.tensor,
    taken: tl.tensor,
    factor: tl.tensor,
    rate: tl.tensor,
    numbers: tl.tuple,
    DECOUPLED: tl.constexpr,
    AMSGRAD: tl.constexpr,
    COPY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`row` points at an `Entry`. A block that is whole is given no `size`."""
    at = first + tl.arange(0, BLOCK)
    inside = None if size is None else at < size
    share, square_share, log_beta, log_square_beta, eps, decay = numbers
    gradients = _pointers(row + 2, at, tl.float32)
    if taken:
        masters, step = (
            _pointers(row + 1, at, tl.float32),
            tl.load(tl.load(row + 4).to(tl.pointer_type(tl.float32))),
        )
        means, squares = _pointers(row + 5, at, tl.float32), _pointers(row + 6, at, tl.float32)
        master, g = tl.load(masters, inside), tl.load(gradients, inside) * factor
        mean, square = tl.load(means, inside), tl.load(squares, inside)
        if DECOUPLED:
            master -= rate * decay * master
        else:
            g += decay * master
        mean += share * (g - mean)
        square += square_share * (g * g - square)
        tl.store(means, mean, inside)
        tl.store(squares, square, inside)
        if AMSGRAD:
            amax = _pointers(row + 7, at, tl.float32)
            square = tl.maximum(square, tl.load(amax, inside))
            tl.store(amax, square, inside)
        spread = tl.sqrt(square) * tl.rsqrt(_one_less(step * log_square_beta)) + eps
        master -= rate / _one_less(step * log_beta) * (mean / spread)
        tl.store(masters, master, inside)
        if COPY is not None:
            tl.store(_pointers(row + 3, at, COPY), master.to(COPY), inside)
    tl.store(gradients, tl.zeros(at.shape, tl.float32), inside)


@Kernel
@triton.jit(do_not_specialize=["rate_on_device"], do_not_specialize_on_alignment=["device_rate"])
def _adam(
    rows: tl.tensor,
    owners: tl.tensor,
    skipped: tl.tensor,
    divisor: tl.tensor,
    sign: tl.tensor,
    host_rate: tl.tensor,
    device_rate: tl.tensor,
    rate_on_device: tl.tensor,
    numbers: tl.tuple,
    DECOUPLED: tl.constexpr,
    AMSGRAD: tl.constexpr,
    COPY: tl.constexpr,
    FIELDS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One build takes the rate from either place, so a capture finds the kernel that the steps before it loaded."""
    row = rows + tl.load(owners + tl.program_id(0)) * FIELDS
    first, size = (tl.program_id(0) - tl.load(row)) * BLOCK, tl.load(row + 1)
    taken, factor = tl.load(skipped) == 0, sign / tl.load(divisor)
    lr = tl.where(rate_on_device != 0, tl.load(device_rate).to(tl.float32), host_rate)
    if first + BLOCK <= size:  # A mask of unknown length would split each 16-byte access into four.
        _update(row + 1, first, None, taken, factor, lr, numbers, DECOUPLED, AMSGRAD, COPY, BLOCK)
    else:
        _update(row + 1, first, size, taken, factor, lr, numbers, DECOUPLED, AMSGRAD, COPY, BLOCK)


def step(table: Table, settings: AdamSettings, skipped: Tensor, divisor: Tensor) -> None:
    """On the gradients / `divisor`, unless `skipped`. Either way the gradients end up zero."""
    shares, logs = (
        [1.0 - beta for beta in settings.betas],
        [math.log(beta or 1e-38) for beta in settings.betas],
    )
    rates = (
        (0.0, settings.rate, 1)
        if isinstance(settings.rate, Tensor)
        else (settings.rate, divisor, 0)
    )
    _adam[(len(table.owners),)](
        *(table.rows, table.owners, skipped, divisor, -1.0 if settings.maximize else 1.0, *rates),
        (*shares, *logs, settings.eps, settings.decay),
        *(settings.decoupled, settings.amsgrad, _COPIES[table.weights]),
        *(table.rows.shape[1], BLOCK),
        num_warps=cards.of(divisor.device).warps(256),
    )
