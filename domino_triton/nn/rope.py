"""The frequencies of rotary embeddings."""

import math
from typing import NamedTuple

import torch
from torch import Tensor


class Rope(NamedTuple):
    """`factor` slows every wave; with Llama 3's `band`, only the long ones."""

    theta: float
    factor: float = 1.0
    band: tuple[float, float, int] | None = None  # low and high frequency factors, and the original context

    def frequencies(self, size: int) -> Tensor:
        base = 1.0 / self.theta ** (torch.arange(0, size, 2, dtype=torch.float32, device="cpu") / size)
        if self.band is None:
            return base / self.factor
        low, high, context = self.band
        kept = ((context * base / (2 * math.pi) - low) / (high - low)).clamp(0, 1)
        return torch.lerp(base / self.factor, base, kept)


STILL = Rope(1.0, math.inf)  # turns nothing
