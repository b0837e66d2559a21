"""Counter-based random bits: a hash of where a value lies, so no split of the work can change it.

The Triton and torch versions give the same bits. The mixer has the constants of MurmurHash3's finaliser.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor


class Dropout(NamedTuple):
    p: float
    key: Tensor  # see `dropout_key`
    salt: int  # tells the sublayers apart
    row: int = 0  # of the tensor's first row in the batch

    @property
    def threshold(self) -> int:
        return round(self.p * 2**24)

    @property
    def gain(self) -> float:
        return 1 / (1 - self.p)


def dropout_key(seed: Tensor, places: Tensor) -> Tensor:
    """int32: the two halves of an int64 seed, and then the place in the global batch of each of the batch's rows."""
    return torch.cat([seed.reshape(1).contiguous().view(torch.int32), places.int()])


def dropout_argument(dropout: Dropout | None) -> Any:
    """Floats (exact to 2^24), because Triton compiles a kernel anew for each alignment of the integers in a tuple."""
    if dropout is None:
        return None
    last = float(len(dropout.key) - 3)
    return (
        dropout.key,
        float(dropout.salt),
        float(dropout.row),
        float(dropout.threshold),
        dropout.gain,
        last,
    )


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@triton.jit
def row_seeds(dropout: tl.tuple, rows: tl.tensor, head: tl.tensor) -> tl.tensor:
    key, salt, row, _threshold, _gain, last = dropout
    places = tl.load(key + 2 + tl.minimum(tl.cast(row, tl.int32) + rows, tl.cast(last, tl.int32)))
    stream = _mix(
        _mix(tl.load(key).to(tl.uint32) ^ tl.cast(salt, tl.uint32)) + tl.cast(head, tl.uint32)
    )
    return _mix(_mix(stream + places.to(tl.uint32)) ^ tl.load(key + 1).to(tl.uint32))


@triton.jit
def drop(x: tl.tensor, dropout: tl.tuple, seeds: tl.tensor, columns: tl.tensor) -> tl.tensor:
    bits = _mix(seeds ^ (columns.to(tl.uint32) * 0x61C88647)) >> 8
    return tl.where(bits >= tl.cast(dropout[3], tl.uint32), x * dropout[4], 0.0)


def _mix_reference(x: Tensor) -> Tensor:
    """torch has no uint32 arithmetic: int32 wraps alike, and the masks make its shifts logical."""
    x = (x ^ ((x >> 16) & 0xFFFF)) * (0x85EBCA6B - 2**32)
    x = (x ^ ((x >> 13) & 0x7FFFF)) * (0xC2B2AE35 - 2**32)
    return x ^ ((x >> 16) & 0xFFFF)


def random_bits(
    seed: Tensor, salt: int, rows: Tensor, columns: Tensor, head: Tensor | int = 0
) -> Tensor:
    """24 bits for each place; rows, columns and head broadcast against one another."""
    stream = _mix_reference(
        _mix_reference(seed.int() ^ salt) + (head.int() if isinstance(head, Tensor) else head)
    )
    seeds = _mix_reference(_mix_reference(stream + rows.int()) ^ (seed >> 32).int())
    return (_mix_reference(seeds ^ (columns.int() * 0x61C88647)) >> 8) & 0xFFFFFF


def dropout_factors(
    dropout: Dropout, rows: Tensor, columns: Tensor, head: Tensor | int = 0
) -> Tensor:
    """What `drop` multiplies by: 0 or 1 / (1 - p)."""
    seed, places = dropout.key[:2].view(torch.int64)[0], dropout.key[2 + dropout.row + rows]
    bits = random_bits(seed, dropout.salt, places, columns, head)
    return (bits >= dropout.threshold) * dropout.gain
