"""Makes one tp rank's parameters, and gives them initial values that no split changes."""

import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..kernels.randomness import random_bits
from .placement import Box, Piece, Placement, split_evenly
from .record import placement_of, set_placement


@dataclass(frozen=True)
class ParameterFactory:
    """Makes one tp rank's parameters, not yet filled."""

    rank: int
    size: int
    device: torch.device
    dtype: torch.dtype
    std: float = 0.02

    def __post_init__(self) -> None:
        if self.dtype not in (torch.float32, torch.bfloat16, torch.float16):
            raise ValueError(
                f"dtype={self.dtype} is not supported; use torch.float32, torch.bfloat16 or torch.float16"
            )

    def cut(self, name: str, total: int, what: str, unit: int = 8) -> Piece:
        own = split_evenly(total, self.size, what, unit)[self.rank]
        return Piece(name, total, own.start, len(own), (self.rank,))

    def whole(self, name: str, total: int) -> Piece:
        return Piece(name, total, 0, total, tuple(range(self.size)))

    def matrix(
        self, pieces: Sequence[Piece], other: int, dim: int = 0, replicated: bool = False
    ) -> nn.Parameter:
        size, placement = (
            sum(piece.size for piece in pieces),
            Placement(tuple(pieces), dim, replicated, std=self.std),
        )
        return self._make((other, size) if dim else (size, other), placement)

    def matrices(
        self, count: int, pieces: Sequence[Piece], other: int, dim: int = 0
    ) -> nn.Parameter:
        """That many in one tensor, each cut alike."""
        size, placement = (
            sum(piece.size for piece in pieces),
            Placement(tuple(pieces), dim + 1, std=self.std),
        )
        return self._make((count, other, size) if dim else (count, size, other), placement)

    def vector(self, pieces: Sequence[Piece], value: float = 0.0) -> nn.Parameter:
        return self._make(
            (sum(piece.size for piece in pieces),), Placement(tuple(pieces), mean=value)
        )

    def bias(self, pieces: Sequence[Piece]) -> nn.Parameter:
        """For the rows of a matrix with these pieces."""
        return self.vector(
            [piece._replace(name=piece.name.removesuffix("weight") + "bias") for piece in pieces]
        )

    def replicated(self, name: str, size: int, value: float = 0.0) -> nn.Parameter:
        return self._make(
            (size,), Placement((self.whole(name, size),), replicated=True, mean=value)
        )

    def _make(self, shape: tuple[int, ...], placement: Placement) -> nn.Parameter:
        parameter = nn.Parameter(torch.empty(shape, dtype=self.dtype, device=self.device))
        set_placement(parameter, placement)
        return parameter


@torch.no_grad()
def initialise(parameter: Tensor, seed: int, prefix: str = "") -> None:
    """A value depends on the seed, the whole tensor's name and its place in it, and so not on tp."""
    placement = placement_of(parameter)
    assert placement is not None
    parameter.fill_(placement.mean)
    for box in placement.boxes(parameter) if placement.std else ():
        fill_random(box._replace(name=prefix + box.name), seed, placement.std)


@torch.no_grad()
def fill_random(box: Box, seed: int, spread: float, normal: bool = True) -> None:
    """Around zero. `spread` is the standard deviation, or for uniform values their bound."""
    key, salt = (
        torch.tensor(seed % 2**63, device=box.values.device),
        zlib.crc32(box.name.encode()) >> 1,
    )
    *leading, columns = (
        torch.arange(part.start, part.stop, device=key.device) for part in box.slices
    )
    rows = leading[0] if len(leading) == 1 else leading[0][:, None] * box.shape[1] + leading[1]
    step = max(
        (2**24 if key.is_cuda else 2**18) // box.values[0].numel(), 1
    )  # Each value takes ten words meanwhile.
    for some, values in zip(rows.split(step), box.values.split(step), strict=True):
        uniform = (2 * random_bits(key, salt, some[..., None], columns) + 1 - 2**24) / 2**24
        values.copy_(
            torch.erfinv(uniform) * (math.sqrt(2) * spread) if normal else uniform * spread
        )
