"""The embedding, cut by vocabulary. It is a sublayer, so its collectives are hidden like the rest."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from ..planning.op_context import OpContext, PartialGradient
from ..planning.rows import pad_rows
from ..planning.setup import Setup
from ..planning.sublayer import Sources, Sublayer
from ..scheduler.plan import Op
from ..sharding.factory import ParameterFactory
from .token_rows import ChosenTokens
from .vocabulary import VocabularyView

IDS, POSITIONS = "ids", "positions"


class Table(NamedTuple):
    weight: str  # the parameter's name
    ids: str  # the buffer that indexes it
    first: int  # the id of this rank's first row
    skipped: int | None  # the id whose row gets no gradient

    def rows_of(self, ids: Tensor) -> Tensor:
        return ids - self.first


def _look_up(table: Tensor, ids: Tensor) -> Tensor:
    """Zeros for the ids that another rank holds."""
    inside = ids.clamp(0, len(table) - 1)
    return table.index_select(0, inside).masked_fill_((inside != ids)[:, None], 0)


class Embedding(Sublayer[OpContext]):
    """Learned positions are cut like the vocabulary and join the same sum. `padding_id`'s row gets no gradient."""

    exact = True
    token_rows: Tensor | None  # an adapter's, for the `chosen` tokens

    def __init__(
        self,
        hidden: int,
        size: int,
        positions: int | None = None,
        padding_id: int | None = None,
        dropout: float = 0.0,
        scale: float = 1.0,
    ) -> None:
        super().__init__(hidden, residual_dropout=dropout, residual_scale=scale)
        self.size, self.positions, self.padding_id = size, positions, padding_id
        self.chosen: ChosenTokens | None = None

    def bind(self, factory: ParameterFactory) -> None:
        super().bind(factory)
        self.tables: list[Table] = []
        self.make_weight(factory)
        self.register_parameter(
            "token_rows", None
        )  # After the weight: a model's first parameter has its type.
        if self.positions:
            own = factory.cut("position.weight", self.positions, "positions")
            self.position_weight = factory.matrix([own], self.hidden)
            self.tables.append(
                Table(weight="position_weight", ids=POSITIONS, first=own.offset, skipped=None)
            )

    def make_weight(self, factory: ParameterFactory) -> None:
        own = factory.cut("weight", self.size, "vocabulary entries")
        self.weight = factory.matrix([own], self.hidden)
        self.tables[:1] = [
            Table(weight="weight", ids=IDS, first=own.offset, skipped=self.padding_id)
        ]

    def output_scale(self) -> float:
        """Rounded to the weights' type, as Gemma was trained: in bf16 the root of 1152 is 34."""
        return torch.tensor(self.residual_scale, dtype=self.weight.dtype, device="cpu").item()

    @property
    def num_embeddings(self) -> int:
        """Of the whole vocabulary, where `weight` is this rank's rows."""
        return self.size

    @cached_property
    def vocabulary(self) -> VocabularyView:
        return VocabularyView(self)

    def sources(self, setup: Setup) -> Sources:
        every: Sources = {
            IDS: lambda inputs: pad_rows(inputs.ids, setup.rows, -100),
            POSITIONS: lambda inputs: pad_rows(inputs.rows.position, setup.rows, -100),
        }
        return {table.ids: every[table.ids] for table in self.tables}

    def outer_ops(self, ctx: OpContext) -> list[Op]:
        chosen = self.chosen if ctx.setup.call.adapted else None

        def embed(
            weights: Sequence[Tensor], indices: Sequence[Tensor], token_rows: Tensor | None
        ) -> Tensor:
            triples = zip(weights, indices, self.tables, strict=True)
            first, *more = (
                _look_up(weight, ids[ctx.chunk.rows] - table.first)
                for weight, ids, table in triples
            )
            if chosen and token_rows is not None:
                index = chosen.index_of(indices[0][ctx.chunk.rows])
                first = torch.where(index[:, None] < 0, first, token_rows.to(first.dtype)[index])
            return first.add_(*more) if more else first

        lookup = ctx.op(
            "lookup",
            embed,
            weights=[ctx.setup.stored(getattr(self, table.weight)) for table in self.tables],
            indices=[table.ids for table in self.tables],
            token_rows=ctx.setup.stored(self.token_rows) if chosen else None,
            writes=ctx.partial,
        )
        return [lookup]

    def _gradient(
        self,
        ctx: OpContext,
        parameter: Tensor | None,
        table: Table,
        rows_of: Callable[[Tensor], Tensor],
    ) -> PartialGradient:
        """`rows_of` gives each id's row of the parameter, or a number outside it."""

        def add(total: Tensor | None, out: Tensor, dy: Tensor, ids: Tensor) -> None:
            if total is None:
                total = (
                    out.zero_()
                    if out.dtype == torch.float32
                    else torch.zeros_like(out, dtype=torch.float32)
                )
            ids = ids[ctx.chunk.rows]
            ids = ids if table.skipped is None else ids.where(ids != table.skipped, -1)
            ctx.setup.kernels.scatter_rows(dy, rows_of(ids), total)
            if total is not out:
                out.copy_(total)

        return ctx.share(parameter, add, dy=ctx.d_partial, ids=table.ids)

    def weight_gradients(self, ctx: OpContext) -> list[PartialGradient]:
        shares = [
            self._gradient(ctx, getattr(self, table.weight), table, table.rows_of)
            for table in self.tables
        ]
        chosen = self.chosen if ctx.setup.call.adapted else None
        if chosen is None:
            return shares
        vocabulary = self.tables[0]

        def rows_not_chosen(ids: Tensor) -> Tensor:
            return vocabulary.rows_of(ids).where(chosen.index_of(ids) < 0, -1)

        return [
            self._gradient(ctx, self.weight, vocabulary, rows_not_chosen),
            self._gradient(ctx, self.token_rows, vocabulary, chosen.index_of),
            *shares[1:],
        ]
