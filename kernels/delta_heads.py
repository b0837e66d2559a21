"""What DeltaNet's kernels and their reference work on: heads, weights, and what chunks hand on.

Shapes:
    S          a chunk's rows
    HK, HV     this rank's key heads and value heads. Each key head has G = HV / HK value heads.
    K, V       the size of a key head and of a value head
    C          the convolution's channels, 2 HK K + HV V: the queries, the keys, then the values
    W          its taps, of which the last is on the row itself
    projected  [S, C + HV V + 2 HV]: queries, keys and values, the output's gate z, and the inputs
               b and a of each value head's write strength and decay
"""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from .operands import aligned_rows

L2_EPS = 1e-6  # under the root of the queries' and keys' lengths


class DeltaHeads(NamedTuple):
    """A run of a model's key heads, each with its value heads."""

    key_heads: int  # HK
    group: int  # G
    key_size: int  # K
    value_size: int  # V
    conv_size: int = 4  # W
    activation: str = "silu"  # after the convolution
    # `projected` has q, k, v and z of one key head after another, and then their b and a likewise.
    # Otherwise it has all of q, then all of k, and so on.
    grouped: bool = False

    @property
    def value_heads(self) -> int:
        return self.key_heads * self.group

    @property
    def widths(self) -> tuple[int, ...]:
        """The columns of q, k, v, z, b and a that belong to one key head."""
        values = self.group * self.value_size
        return self.key_size, self.key_size, values, values, self.group, self.group

    @property
    def width(self) -> int:
        """The columns of `projected`."""
        return self.key_heads * sum(self.widths)

    @property
    def channels(self) -> int:
        return self.key_heads * sum(self.widths[:3])

    @property
    def output_width(self) -> int:
        return self.value_heads * self.value_size

    @property
    def columns(self) -> tuple[tuple[int, int], ...]:
        """For each of q, k, v, z, b and a: its first column, and the step to the next key head."""
        widths = self.widths
        if not self.grouped:
            return tuple((self.key_heads * sum(widths[:n]), widths[n]) for n in range(6))
        step = sum(widths[:4])
        b = self.key_heads * step
        vectors = tuple((sum(widths[:n]), step) for n in range(4))
        return *vectors, (b, 2 * self.group), (b + self.group, 2 * self.group)

    def indices(self, device: torch.device) -> list[Tensor]:
        """For each of q, k, v, z, b and a: all its columns, in the order of its heads."""
        key_heads = torch.arange(self.key_heads, device=device)[:, None]
        return [
            (first + key_heads * step + torch.arange(width, device=device)).flatten()
            for (first, step), width in zip(self.columns, self.widths, strict=True)
        ]


class DeltaWeights(NamedTuple):
    """The small parameters between the two projections, or in fp32 the terms of their gradients.

    A term is a matrix whose rows sum to the flattened gradient.
    """

    conv: Tensor  # [C, 1, W]
    a_log: Tensor  # [HV]: a row decays the state by exp(-exp(a_log) * softplus(a + dt_bias))
    dt_bias: Tensor  # [HV]
    norm: Tensor  # [V]: the gain of the output's RMSNorm


class Carry(NamedTuple):
    """All that later rows need of earlier ones, or its gradient."""

    state: Tensor  # fp32 [HV, V, K]
    # [W - 1, width]: the last rows of `projected`. Their z, b and a have a gradient of zero.
    rows: Tensor

    @classmethod
    def empty(cls, heads: DeltaHeads, dtype: torch.dtype, device: torch.device) -> Self:
        state = torch.empty(
            (heads.value_heads, heads.value_size, heads.key_size),
            dtype=torch.promote_types(dtype, torch.float32),
            device=device,
        )
        like = state.new_empty((heads.conv_size - 1, 0), dtype=dtype)
        return cls(state, aligned_rows(like, heads.width))

    @classmethod
    def zeros(cls, heads: DeltaHeads, dtype: torch.dtype, device: torch.device) -> Self:
        """What comes before the first chunk, and in the backward pass after the last."""
        state, rows = cls.empty(heads, dtype, device)
        return cls(state.zero_(), rows.zero_())
