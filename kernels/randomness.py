"""Counter-based random bits: a hash of where a value lies, so no split of the work can change it.

The Triton and torch versions give the same bits. The mixer has the constants of MurmurHash3's
finaliser.

Shapes:
    key  int32 [2 + tokens]: the two halves of the seed, then each row's token position in the
         global batch
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import Kernel


class Dropout(NamedTuple):
    """All that decides one dropout mask."""

    p: float
    key: Tensor  # see `dropout_key`
    salt: int  # tells the sublayers apart
    row: int = 0  # of the tensor's first row in the batch

    @property
    def threshold(self) -> int:
        """A value is kept if its 24 random bits are at least this."""
        return round(self.p * 2**24)

    @property
    def gain(self) -> float:
        return 1 / (1 - self.p)


def dropout_key(seed: Tensor, positions: Tensor) -> Tensor:
    """The key for an int64 seed, and rows with these token positions in the global batch."""
    seed_halves = seed.reshape(1).contiguous().view(torch.int32)
    return torch.cat([seed_halves, positions.int()])


def dropout_argument(dropout: Dropout | None) -> Any:
    """The kernel argument: (key, salt, first row, threshold, gain, the key's last row).

    The integers go as floats, which are exact to 2^24, because Triton compiles a kernel anew for
    each alignment of the integers in a tuple.
    """
    if dropout is None:
        return None
    last_row = len(dropout.key) - 3
    return (
        dropout.key,
        float(dropout.salt),
        float(dropout.row),
        float(dropout.threshold),
        dropout.gain,
        float(last_row),
    )


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@triton.jit
def row_seed(seed: tl.tensor, salt: tl.tensor, row: tl.tensor, head: tl.tensor) -> tl.tensor:
    """One row's uint32 seed, from an int64 one."""
    stream = _mix(_mix(seed.to(tl.uint32) ^ tl.cast(salt, tl.uint32)) + tl.cast(head, tl.uint32))
    return _mix(_mix(stream + row.to(tl.uint32)) ^ (seed >> 32).to(tl.uint32))


@triton.jit
def random_word(seeds: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """A uint32 for each element. The rows' seeds and the columns broadcast against each other."""
    return _mix(seeds ^ (columns.to(tl.uint32) * 0x61C88647))


@triton.jit
def row_seeds(dropout: tl.tuple, rows: tl.tensor, head: tl.tensor) -> tl.tensor:
    """A uint32 seed for each of the rows."""
    key, salt, first_row, _threshold, _gain, last_row = dropout
    position_ptr = key + 2
    batch_rows = tl.minimum(tl.cast(first_row, tl.int32) + rows, tl.cast(last_row, tl.int32))
    positions = tl.load(position_ptr + batch_rows)
    salted = _mix(tl.load(key).to(tl.uint32) ^ tl.cast(salt, tl.uint32))
    stream = _mix(salted + tl.cast(head, tl.uint32))
    return _mix(_mix(stream + positions.to(tl.uint32)) ^ tl.load(key + 1).to(tl.uint32))


@triton.jit
def drop(x: tl.tensor, dropout: tl.tuple, seeds: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """Dropout on x. The `row_seeds` and the columns broadcast against it."""
    _key, _salt, _first_row, threshold, gain, _last_row = dropout
    bits = random_word(seeds, columns) >> 8
    return tl.where(bits >= tl.cast(threshold, tl.uint32), x * gain, 0.0)


@Kernel
@triton.jit(do_not_specialize=["salt", "first_column", "width"])
def _uniform_kernel(
    seed: tl.tensor,
    salt: tl.tensor,
    rows: tl.tensor,
    first_column: tl.tensor,
    width: tl.tensor,
    out: tl.tensor,
    COLUMNS: tl.constexpr,
) -> None:
    """A program takes COLUMNS values of one row."""
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    own_seed = row_seed(tl.load(seed), salt, tl.load(rows + row), 0)
    bits = random_word(own_seed, first_column + column) >> 8
    odd = 2 * bits.to(tl.int32) + 1 - 2**24
    tl.store(out + row * width + column, odd.to(tl.float32) * 2.0**-24, column < width)


def uniform(seed: Tensor, salt: int, rows: Tensor, columns: range) -> Tensor:
    """fp32 values in (-1, 1), [*rows.shape, columns], each from its 24 `random_bits`."""
    out = rows.new_empty((*rows.shape, len(columns)), dtype=torch.float32)
    grid = (rows.numel(), triton.cdiv(len(columns), 1024))
    _uniform_kernel[grid](seed, salt, rows.contiguous(), columns.start, len(columns), out, 1024)
    return out


def uniform_reference(seed: Tensor, salt: int, rows: Tensor, columns: range) -> Tensor:
    numbers = torch.arange(columns.start, columns.stop, device=rows.device)
    return (2 * random_bits(seed, salt, rows[..., None], numbers) + 1 - 2**24) / 2**24


def _mix_reference(x: Tensor) -> Tensor:
    # torch has no uint32 arithmetic: int32 wraps alike, and the masks make its shifts logical.
    x = (x ^ ((x >> 16) & 0xFFFF)) * (0x85EBCA6B - 2**32)
    x = (x ^ ((x >> 13) & 0x7FFFF)) * (0xC2B2AE35 - 2**32)
    return x ^ ((x >> 16) & 0xFFFF)


def random_words(
    seed: Tensor,
    salt: int,
    rows: Tensor,
    columns: Tensor,
    head: Tensor | int = 0,
) -> Tensor:
    """32 bits for each element, in int32. Rows, columns and head broadcast against one another."""
    if isinstance(head, Tensor):
        head = head.int()
    stream = _mix_reference(_mix_reference(seed.int() ^ salt) + head)
    seeds = _mix_reference(_mix_reference(stream + rows.int()) ^ (seed >> 32).int())
    return _mix_reference(seeds ^ (columns.int() * 0x61C88647))


def random_bits(
    seed: Tensor,
    salt: int,
    rows: Tensor,
    columns: Tensor,
    head: Tensor | int = 0,
) -> Tensor:
    """The highest 24 bits of `random_words`."""
    return (random_words(seed, salt, rows, columns, head) >> 8) & 0xFFFFFF


def dropout_factors(
    dropout: Dropout,
    rows: Tensor,
    columns: Tensor,
    head: Tensor | int = 0,
) -> Tensor:
    """What `drop` multiplies by: 0 or 1 / (1 - p)."""
    seed = dropout.key[:2].view(torch.int64)[0]
    positions = dropout.key[2 + dropout.row + rows]
    bits = random_bits(seed, dropout.salt, positions, columns, head)
    return (bits >= dropout.threshold) * dropout.gain
