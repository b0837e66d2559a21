"""What happens between two sublayers, as data. boundary.py decides where the rows are when it happens.

residual = residual + dropout(scale * post_norm(sum of partials + bias));  the next input = norm(residual)
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor

from ..kernels.add_norm import Norm
from .setup import Setup

if TYPE_CHECKING:
    from .sublayer import Sublayer

NORMS = ("rms", "rms+1", "layer")


def offset_of(norm: str | None) -> float:
    """What that kind of norm adds to its weight."""
    return float(norm == "rms+1")


@dataclass(frozen=True, eq=False)
class NormSpec:
    kind: str | None
    eps: float
    weight: Tensor | None
    bias: Tensor | None = None

    def given(self, weight: Tensor | None, bias: Tensor | None = None) -> Norm | None:
        """For a kernel, with the values that an op has read."""
        return (
            None
            if weight is None
            else Norm(weight, bias, self.eps, self.kind == "layer", offset_of(self.kind))
        )


@dataclass(frozen=True, kw_only=True, eq=False)
class BoundarySpec:
    hidden: int
    bias: Tensor | None
    post_norm: NormSpec
    scale: float
    dropout: float
    takes_residual: bool  # There is no stream before the first sublayer,
    gives_residual: bool  # no gradient of it comes from after the last,
    keeps_residual: bool  # and one that is only handed on need not be stored.
    norm: NormSpec
    dtype: torch.dtype  # of the next sublayer's input
    gradient_dtype: torch.dtype  # of the gradient that goes back to the one before
    fp8: bool  # These two say that each is cast to fp8 before it is gathered.
    gradient_fp8: bool

    @classmethod
    def between(
        cls, before: "Sublayer[Any]", after: "Sublayer[Any]", setup: Setup, first: bool, last: bool
    ) -> Self:
        return cls(
            hidden=after.hidden,
            bias=before.output_bias(),
            post_norm=NormSpec(before.post_norm, before.eps, before.post_norm_weight),
            scale=before.output_scale(),
            dropout=before.residual_dropout if before.training else 0.0,
            takes_residual=not first,
            gives_residual=not last,
            keeps_residual=not after.complete,
            norm=NormSpec(after.norm, after.eps, after.norm_weight, after.norm_bias),
            dtype=setup.call.residual_dtype if after.exact else setup.dtype,
            gradient_dtype=setup.call.residual_dtype if before.exact else setup.dtype,
            fp8=after.all_fp8(setup),
            gradient_fp8=before.all_fp8(setup),
        )

    def row_parameters(self) -> list[Tensor | None]:
        """Those whose gradients come from the rows that this rank works on."""
        return [self.norm.weight, self.norm.bias, self.post_norm.weight]
