"""Makes one tp rank's parameters, and gives them initial values that no split changes."""

import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..kernels.randomness import random_bits
from .placement import Box, Piece, Placement, cuts
from .record import place, placement_of


@dataclass(frozen=True)
class Maker:
    """Makes one tp rank's parameters, not yet filled."""

    rank: int
    size: int
    device: torch.device
    dtype: torch.dtype
    std: float = 0.02

    def __post_init__(self) -> None:
        if self.dtype not in (torch.float32, torch.bfloat16, torch.float16):
            raise ValueError(f"dtype={self.dtype} is not supported; use torch.float32, torch.bfloat16 or torch.float16")

    def cut(self, name: str, total: int, what: str) -> Piece:
        own = cuts(total, self.size, what)[self.rank]
        return Piece(name, total, own.start, len(own), (self.rank,))

    def matrix(self, pieces: Sequence[Piece], other: int, dim: int = 0, replicated: bool = False) -> nn.Parameter:
        size, placement = sum(piece.size for piece in pieces), Placement(tuple(pieces), dim, replicated, std=self.std)
        return self._make((other, size) if dim else (size, other), placement)

    def bias(self, pieces: Sequence[Piece]) -> nn.Parameter:
        """For the rows of a matrix with these pieces."""
        renamed = tuple(piece._replace(name=piece.name.removesuffix("weight") + "bias") for piece in pieces)
        return self._make((sum(piece.size for piece in pieces),), Placement(renamed))

    def replicated(self, name: str, size: int, value: float = 0.0) -> nn.Parameter:
        piece = Piece(name, size, 0, size, tuple(range(self.size)))
        return self._make((size,), Placement((piece,), replicated=True, mean=value))

    def _make(self, shape: tuple[int, ...], placement: Placement) -> nn.Parameter:
        parameter = nn.Parameter(torch.empty(shape, dtype=self.dtype, device=self.device))
        place(parameter, placement)
        return parameter


@torch.no_grad()
def initialise(parameter: Tensor, seed: int, prefix: str = "") -> None:
    """A value depends on the seed, the whole tensor's name and its place in it, and so not on tp."""
    placement = placement_of(parameter)
    assert placement is not None
    parameter.fill_(placement.mean)
    for box in placement.boxes(parameter) if placement.std else ():
        fill(box._replace(name=prefix + box.name), seed, placement.std)


@torch.no_grad()
def fill(box: Box, seed: int, spread: float, normal: bool = True) -> None:
    """Around zero. `spread` is the standard deviation, or for uniform values their bound."""
    key, salt = torch.tensor(seed % 2**63, device=box.values.device), zlib.crc32(box.name.encode()) >> 1
    rows, columns = (torch.arange(part.start, part.stop, device=key.device) for part in box.slices)
    step = max(2**24 // len(columns), 1)
    for some, values in zip(rows.split(step), box.values.split(step), strict=True):
        uniform = (2 * random_bits(key, salt, some[:, None], columns) + 1 - 2**24) / 2**24
        values.copy_(torch.erfinv(uniform) * (math.sqrt(2) * spread) if normal else uniform * spread)
