"""The embedding and the head, cut by vocabulary. They are sublayers, so their collectives are hidden like the rest."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..kernels.operands import aligned_rows
from ..planning.objective import HeadSite
from ..planning.rows import pad_rows
from ..planning.setup import Setup
from ..planning.site import Contribution, Site
from ..planning.sublayer import Sources, Sublayer
from ..scheduler.plan import Op
from ..sharding.maker import Maker
from ..sharding.placement import cuts
from .projection import Multiply, Projecting, Projection

IDS, POSITIONS = "ids", "positions"


class Table(NamedTuple):
    weight: str  # the parameter's name
    ids: str  # the buffer that indexes it
    first: int  # the id of this rank's first row
    skipped: int | None  # the id whose row gets no gradient


def _look_up(table: Tensor, ids: Tensor) -> Tensor:
    """Zeros for the ids that another rank holds."""
    inside = ids.clamp(0, len(table) - 1)
    return table.index_select(0, inside).masked_fill_((inside != ids)[:, None], 0)


class Embedding(Sublayer[Site]):
    """Learned positions are cut like the vocabulary and join the same sum. `padding_id`'s row gets no gradient."""

    exact = True

    def __init__(self, hidden: int, size: int, positions: int | None, padding_id: int | None, dropout: float) -> None:
        super().__init__(hidden, residual_dropout=dropout)
        self.size, self.positions, self.padding_id = size, positions, padding_id

    def bind(self, maker: Maker) -> None:
        super().bind(maker)
        own = maker.cut("weight", self.size, "vocabulary entries")
        self.weight = maker.matrix([own], self.hidden)
        self.tables = [Table(weight="weight", ids=IDS, first=own.offset, skipped=self.padding_id)]
        if self.positions:
            own = maker.cut("position.weight", self.positions, "positions")
            self.position_weight = maker.matrix([own], self.hidden)
            self.tables.append(Table(weight="position_weight", ids=POSITIONS, first=own.offset, skipped=None))

    def sources(self, setup: Setup) -> Sources:
        every: Sources = {
            IDS: lambda inputs: pad_rows(inputs.ids, setup.rows, -100),
            POSITIONS: lambda inputs: pad_rows(inputs.rows.position.flatten(), setup.rows, -100),
        }
        return {table.ids: every[table.ids] for table in self.tables}

    def outer_ops(self, site: Site) -> list[Op]:
        def embed(weights: Sequence[Tensor], indices: Sequence[Tensor]) -> Tensor:
            triples = zip(weights, indices, self.tables, strict=True)
            first, *more = (_look_up(weight, ids[site.chunk.rows] - table.first) for weight, ids, table in triples)
            return first.add_(*more) if more else first

        weights = [site.setup.stored(getattr(self, table.weight)) for table in self.tables]
        return [site.op("lookup", embed, weights=weights, indices=[t.ids for t in self.tables], writes=site.partial)]

    def _gradient(self, site: Site, table: Table) -> Contribution:
        def add(total: Tensor | None, out: Tensor, dy: Tensor, ids: Tensor) -> None:
            if total is None:
                total = out.zero_() if out.dtype == torch.float32 else torch.zeros_like(out, dtype=torch.float32)
            ids = ids[site.chunk.rows]
            ids = ids if table.skipped is None else ids.where(ids != table.skipped, -1)
            site.setup.kernels.scatter_rows(dy, ids - table.first, total)
            if total is not out:
                out.copy_(total)

        return site.share(getattr(self, table.weight), add, dy=site.d_partial, ids=table.ids)

    def weight_gradients(self, site: Site) -> list[Contribution]:
        return [self._gradient(site, table) for table in self.tables]


def _add_nothing(total: Tensor | None, out: Tensor) -> None:
    if total is None:
        out.zero_()
    elif total is not out:
        out.copy_(total)


class Head(Projecting[HeadSite]):
    """Returns its normalised input, and what the call's objective makes of the logits. With none it has no matmul."""

    site_type = HeadSite

    def __init__(self, hidden: int, size: int, norm: str, eps: float) -> None:
        super().__init__(hidden, norm, eps)
        self.size = size

    def bind(self, maker: Maker) -> None:
        super().bind(maker)
        self.runs = cuts(self.size, maker.size, "vocabulary entries")
        self.own = self.runs[maker.rank]
        self.weight = maker.matrix([maker.cut("weight", self.size, "vocabulary entries")], self.hidden)
        self.projections = {"logits": Projection(self, "weight", budgeted=False)}

    def sources(self, setup: Setup) -> Sources:
        return setup.call.objective.sources(setup) if setup.call.objective else {}

    def outputs(self, site: HeadSite) -> list[tuple[str, str]]:
        return [(site.normed, site.d_hidden), *([(site.result, site.d_result)] if site.setup.call.objective else [])]

    def opening_ops(self, setup: Setup) -> list[Op]:
        return super().opening_ops(setup) if setup.call.objective else []

    def outer_ops(self, site: HeadSite) -> list[Op]:
        def project(multiply: Multiply) -> Tensor:
            return multiply(aligned_rows(site.empty(0), len(self.own)))

        if not (objective := site.setup.call.objective):
            return []
        product = self.projections["logits"].forward(site, site.normed)
        logits = site.op("logits", project, multiply=product, writes=[site.logits])
        return [*product.first, logits, *objective.forward_ops(site, self.runs)]

    def backward_ops(self, site: HeadSite) -> list[Op]:
        first = site.setup.tp.rank == 0  # Every rank gets all of d_hidden, which must enter the sum once.

        def pass_on(d_hidden: Tensor) -> Tensor:
            return d_hidden.clone() if first else torch.zeros_like(d_hidden)

        def project(multiply: Multiply, d_hidden: Tensor | None) -> Tensor:
            partial = multiply(site.empty(self.hidden))
            return partial.add_(d_hidden) if first and d_hidden is not None else partial

        if not (objective := site.setup.call.objective):
            return [site.op("input gradient", pass_on, d_hidden=site.d_hidden, writes=site.d_normed)]
        product = self.projections["logits"].input_gradient(site, site.logits)
        gradient = site.op("input gradient", project, multiply=product, d_hidden=site.d_hidden, writes=site.d_normed)
        return [*objective.backward_ops(site, self.runs), *product.first, gradient]

    def weight_gradients(self, site: HeadSite) -> list[Contribution]:
        if not site.setup.call.objective:
            # Zeros, so that dp gets the same buckets from a replica that used the logits.
            return [site.share(matrix, _add_nothing) for matrix in self.matrices()]
        return self.projections["logits"].weight_gradients(site, dy=site.logits, x=site.normed)
