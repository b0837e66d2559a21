"""What happens between two sublayers, as data. boundary.py decides where the rows are when it happens.

residual = residual + dropout(branch(sum of partials + bias));  the next input = norm(residual)
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor

from ..scheduler.plan import Op
from ..sharding.maker import Maker
from .setup import Setup
from .site import Contribution, Site

if TYPE_CHECKING:
    from .sublayer import Sublayer


class BranchStep(ABC):
    """Something done to each row of a sublayer's summed output, before it joins the residual stream.

    It may get all of a chunk's rows or only this rank's, and writes over nothing that it reads.
    """

    def bind(self, sublayer: "Sublayer[Any]", maker: Maker) -> None:
        """Gives the sublayer its parameters, which are replicated."""
        self.sublayer = sublayer

    def parameters(self) -> list[Tensor]:
        return []

    @abstractmethod
    def forward(self, site: Site, rows: str, out: str) -> list[Op]: ...

    @abstractmethod
    def backward(self, site: Site, rows: str, d_out: str, d_rows: str) -> list[Op]: ...

    def weight_gradients(self, site: Site) -> list[Contribution]:
        return []


@dataclass(frozen=True, kw_only=True, eq=False)
class BoundarySpec:
    hidden: int
    bias: Tensor | None
    branch: tuple[BranchStep, ...]
    dropout: float
    takes_residual: bool  # There is no stream before the first sublayer,
    gives_residual: bool  # no gradient of it comes from after the last,
    keeps_residual: bool  # and one that is only handed on need not be stored.
    norm_weight: Tensor | None
    norm_bias: Tensor | None
    eps: float
    centred: bool  # LayerNorm; otherwise RMSNorm
    dtype: torch.dtype  # of the next sublayer's input
    gradient_dtype: torch.dtype  # of the gradient that goes back to the one before

    @classmethod
    def between(cls, before: "Sublayer[Any]", after: "Sublayer[Any]", setup: Setup, first: bool, last: bool) -> Self:
        return cls(
            hidden=after.hidden,
            bias=before.output_bias(),
            branch=before.branch,
            dropout=before.residual_dropout if before.training else 0.0,
            takes_residual=not first,
            gives_residual=not last,
            keeps_residual=not after.complete,
            norm_weight=after.norm_weight,
            norm_bias=after.norm_bias,
            eps=after.eps,
            centred=after.norm == "layer",
            dtype=setup.call.residual_dtype if after.exact else setup.dtype,
            gradient_dtype=setup.call.residual_dtype if before.exact else setup.dtype,
        )

    def row_parameters(self) -> list[Tensor | None]:
        """Those whose gradients come from the rows that this rank works on."""
        return [self.norm_weight, self.norm_bias, *(p for step in self.branch for p in step.parameters())]
