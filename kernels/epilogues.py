"""What a matmul can do to its product before storing it.

fused_epilogue.py carries these out inside our kernels, and matmul_reference.py around torch.mm.

Shapes:
    M, N  the product's rows and columns. Under a gated `Activate` it has 2N columns.
    R     the rank of a low-rank term
"""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from .activations import Activation
from .heads import HeadLayout
from .limits import MatmulLimit
from .rotary import CosSin, HeadNorm


class LowRank(NamedTuple):
    """A second product that counts as part of the first. It is laid out as the first is."""

    a: Tensor  # [M, R]
    b: Tensor  # [R, the product's columns]


@dataclass(frozen=True)
class Bias:
    """out [M, N] = product + bias."""

    bias: Tensor | None = None  # [N]
    low_rank: LowRank | None = None
    limit: MatmulLimit | None = None  # not in fp8


@dataclass(frozen=True)
class Activate:
    """pre = product + bias, and out [M, N] = activation(pre)."""

    activation: Activation
    pre: Tensor  # written: [M, N], or if gated [M, 2N]
    bias: Tensor | None = None  # like a row of `pre`
    low_rank: LowRank | None = None


@dataclass(frozen=True)
class ActivateGradient:
    """The product is the gradient of activation(pre), and out is the gradient of pre."""

    activation: Activation
    pre: Tensor  # read: [M, N], or if gated [M, 2N]
    low_rank: LowRank | None = None


@dataclass(frozen=True)
class Rotate:
    """out [M, N] = product + bias, and then `apply_rotary` on those packed rows of Q, K and V."""

    angles: CosSin
    heads: HeadLayout
    norm: HeadNorm | None = None  # of each head. Its `raw` is written.
    bias: Tensor | None = None  # [N]
    low_rank: LowRank | None = None

    @property
    def pairs(self) -> int:
        """How many pairs of a head's columns rotate."""
        return self.angles.table.shape[1] // 2


@dataclass(frozen=True)
class Accumulate:
    """out [M, N] = total + product, summed in fp32."""

    total: Tensor | None  # fp32 [M, N]. It may be `out` itself, and None counts as zero.
    limit: MatmulLimit | None = None  # not in fp8


Epilogue = Bias | Activate | ActivateGradient | Rotate | Accumulate
PLAIN = Bias()


def low_rank_of(epilogue: Epilogue) -> LowRank | None:
    return None if isinstance(epilogue, Accumulate) else epilogue.low_rank


def bias_of(epilogue: Epilogue) -> Tensor | None:
    return epilogue.bias if isinstance(epilogue, Bias | Activate | Rotate) else None


def limit_of(epilogue: Epilogue) -> MatmulLimit | None:
    return epilogue.limit if isinstance(epilogue, Bias | Accumulate) else None
