"""A boundary option: a constant factor on a sublayer's output."""

from dataclasses import dataclass

from torch import Tensor

from ..planning.boundary_spec import BranchStep
from ..planning.site import Site
from ..scheduler.plan import Op


@dataclass(eq=False)
class ResidualScale(BranchStep):
    factor: float

    def _scale(self, rows: Tensor) -> Tensor:
        return rows * self.factor

    def forward(self, site: Site, rows: str, out: str) -> list[Op]:
        return [site.op("scale", self._scale, rows=rows, writes=[out])]

    def backward(self, site: Site, rows: str, d_out: str, d_rows: str) -> list[Op]:
        return [site.op("scale gradient", self._scale, rows=d_out, writes=[d_rows])]
