"""A boundary option: an RMSNorm of a sublayer's output."""

from operator import itemgetter

import torch
from torch import Tensor

from ..kernels.boundary import Norm
from ..planning.boundary_spec import BranchStep
from ..planning.site import Contribution, Site
from ..planning.sublayer import Sublayer
from ..scheduler.plan import Op
from ..sharding.maker import Maker


class PostNorm(BranchStep):
    def bind(self, sublayer: Sublayer, maker: Maker) -> None:
        super().bind(sublayer, maker)
        sublayer.post_norm_weight = maker.replicated("post_norm.weight", sublayer.hidden, 1.0)

    @property
    def weight(self) -> Tensor:
        return self.sublayer.get_parameter("post_norm_weight")

    def parameters(self) -> list[Tensor]:
        return [self.weight]

    def _norm(self, weight: Tensor) -> Norm:
        return Norm(weight, None, self.sublayer.eps, centred=False)

    def forward(self, site: Site, rows: str, out: str) -> list[Op]:
        def normalise(rows: Tensor, weight: Tensor) -> Tensor:
            site.setup.kernels.join([rows], out := torch.empty_like(rows), norm=self._norm(weight))
            return out

        return [site.op("norm", normalise, rows=rows, weight=site.setup.stored(self.weight), writes=[out])]

    def backward(self, site: Site, rows: str, d_out: str, d_rows: str) -> list[Op]:
        def differentiate(d_out: Tensor, rows: Tensor, weight: Tensor) -> tuple[Tensor, Tensor | None]:
            found = site.setup.kernels.join_backward(
                [d_out], out := torch.empty_like(rows), rows, norm=self._norm(weight)
            )
            return out, found.sums

        weight, writes = site.setup.stored(self.weight), [d_rows, site.norm_sums]
        return [site.op("norm gradient", differentiate, d_out=d_out, rows=rows, weight=weight, writes=writes)]

    def weight_gradients(self, site: Site) -> list[Contribution]:
        return [site.row_sum(self.weight, site.norm_sums, itemgetter(0))]
