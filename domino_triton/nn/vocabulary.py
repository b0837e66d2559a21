"""The embedding and the head, cut by vocabulary. They are sublayers, so their collectives are hidden like the rest."""

from functools import partial

import torch
from torch import Tensor

from ..kernels.operands import aligned_rows
from ..scheduler.plan import COMM, Op
from .placement import Maker, cuts
from .site import Contribution, Site
from .sublayer import Sublayer, outer_product

IDS, POSITIONS, TARGETS = "ids", "positions", "targets"


def _look_up(table: Tensor, ids: Tensor) -> Tensor:
    """Zeros for the ids that another rank holds."""
    inside = ids.clamp(0, len(table) - 1)
    return table.index_select(0, inside).masked_fill_((inside != ids)[:, None], 0)


class Embedding(Sublayer):
    """Learned positions are cut like the vocabulary and join the same sum. `padding_id`'s row gets no gradient."""

    exact = True

    def __init__(self, hidden: int, size: int, positions: int | None, padding_id: int | None, dropout: float) -> None:
        super().__init__(hidden, residual_dropout=dropout)
        self.size, self.positions, self.padding_id = size, positions, padding_id

    def bind(self, maker: Maker) -> None:
        super().bind(maker)
        own = maker.cut("weight", self.size, "vocabulary entries")
        self.weight = maker.matrix([own], self.hidden)
        self.tables = [("weight", IDS, own.offset)]
        if self.positions:
            own = maker.cut("position.weight", self.positions, "positions")
            self.position_weight = maker.matrix([own], self.hidden)
            self.tables.append(("position_weight", POSITIONS, own.offset))

    def outer_ops(self, site: Site) -> list[Op]:
        def embed(*buffers: Tensor) -> Tensor:
            triples = zip(buffers[::2], buffers[1::2], self.tables, strict=True)
            first, *more = (_look_up(table, ids[site.chunk.rows] - offset) for table, ids, (_, _, offset) in triples)
            return first.add_(*more) if more else first

        reads = [name for table, ids, _ in self.tables for name in (site.setup.stored(getattr(self, table)), ids)]
        return [site.op("lookup", embed, reads, [site["partial 0"]])]

    def weight_gradients(self, site: Site) -> list[Contribution]:
        def add(offset: int, skipped: int | None, total: Tensor | None, out: Tensor, dy: Tensor, ids: Tensor) -> None:
            if total is None:
                total = out.zero_() if out.dtype == torch.float32 else torch.zeros_like(out, dtype=torch.float32)
            ids = ids[site.chunk.rows]
            site.setup.kernels.scatter_rows(
                dy, (ids if skipped is None else ids.where(ids != skipped, -1)) - offset, total
            )
            if total is not out:
                out.copy_(total)

        return [
            Contribution(getattr(self, name), partial(add, offset, skipped), [site["d partial"], ids])
            for (name, ids, offset), skipped in zip(self.tables, (self.padding_id, None), strict=False)
        ]


class Head(Sublayer):
    """Its "result" is each row's loss when there are labels, and otherwise its gathered logits."""

    def __init__(self, hidden: int, size: int, norm: str, eps: float) -> None:
        super().__init__(hidden, norm, eps)
        self.size = size

    def bind(self, maker: Maker) -> None:
        super().bind(maker)
        self.runs = cuts(self.size, maker.size, "vocabulary entries")
        self.own = self.runs[maker.rank]
        self.weight = maker.matrix([maker.cut("weight", self.size, "vocabulary entries")], self.hidden)

    def matrices(self) -> list[Tensor]:
        return [self.weight]

    def outer_ops(self, site: Site) -> list[Op]:
        setup, rows = site.setup, site.chunk.rows

        def project(x: Tensor, weight: Tensor) -> Tensor:
            return setup.unbudgeted.matmul(x, weight.T, aligned_rows(x, len(weight)))

        def summarise(logits: Tensor, targets: Tensor) -> Tensor:
            return setup.kernels.summarise(logits, targets[rows] - self.own.start)

        def combine(summary: Tensor) -> tuple[Tensor, Tensor]:
            levels, picked = setup.tp.stack(summary).unbind(1)
            return (lse := levels.logsumexp(0)), lse - picked.sum(0)

        def gather(logits: Tensor) -> Tensor:
            full = logits.new_zeros(setup.tp.size, len(logits), max(map(len, self.runs)))
            full[setup.tp.rank, :, : len(self.own)] = logits
            shards = zip(setup.tp.all_gather(full), self.runs, strict=True)
            return torch.cat([shard[:, : len(run)] for shard, run in shards], 1)

        lane = COMM if setup.tp.size > 1 else None
        logits = site.op("logits", project, [site["normed"], setup.weight(self.weight)], [site["logits"]])
        if not setup.labelled:
            return [logits, site.op("all_gather", gather, [site["logits"]], [site["result"]], lane=lane)]
        return [
            logits,
            site.op("softmax", summarise, [site["logits"], TARGETS], [site["summary"]]),
            site.op(
                "all_gather" if lane else "loss", combine, [site["summary"]], [site["lse"], site["result"]], lane=lane
            ),
        ]

    def backward_ops(self, site: Site) -> list[Op]:
        setup, rows = site.setup, site.chunk.rows

        def from_losses(weights: Tensor, logits: Tensor, targets: Tensor, lse: Tensor) -> Tensor:
            setup.kernels.differentiate(logits, targets[rows] - self.own.start, lse, weights)
            return logits

        def from_logits(d_logits: Tensor) -> Tensor:
            return aligned_rows(d_logits, len(self.own)).copy_(d_logits[:, self.own.start : self.own.stop])

        def project(d_logits: Tensor, weight: Tensor, d_hidden: Tensor | None) -> Tensor:
            partial = setup.unbudgeted.matmul(d_logits, weight, weight.new_empty(len(d_logits), self.hidden))
            return partial if d_hidden is None or setup.tp.rank else partial.add_(d_hidden)

        reads = [site["d result"], *((site["logits"], TARGETS, site["lse"]) if setup.labelled else ())]
        return [
            site.op("logit gradient", from_losses if setup.labelled else from_logits, reads, [site["logits"]]),
            site.op(
                "input gradient",
                project,
                [site["logits"], setup.weight(self.weight), site["d hidden"]],
                [site["d normed 0"]],
            ),
        ]

    def weight_gradients(self, site: Site) -> list[Contribution]:
        return [outer_product(site, self.weight, site["logits"], site["normed"], unbudgeted=True)]
