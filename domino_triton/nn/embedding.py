"""The embedding, cut by vocabulary. It is a sublayer, so its collectives are hidden."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from ..planning.op_context import OpContext, PartialGradient
from ..planning.rows import pad_rows
from ..planning.setup import Setup
from ..planning.sublayer import RowFormat, Sources, Sublayer
from ..scheduler.plan import Op
from ..sharding.factory import ParameterFactory
from .matrix_view import MatrixView
from .token_rows import ChosenTokens

IDS = "ids"  # int64 [all rows], with -100 for filler
POSITIONS = "positions"  # the same


class LookupTable(NamedTuple):
    """This rank's rows of the tokens' matrix, or of the learned positions'."""

    weight: str  # the parameter's name
    ids: str  # the buffer that indexes it
    first: int  # the id of this rank's first row
    skipped: int | None  # the id whose row gets no gradient

    def rows_of(self, ids: Tensor) -> Tensor:
        return ids - self.first


class Embedding(Sublayer[OpContext]):
    """The first sublayer: looks up each token, and with `positions` adds its learned position.

    The positions are cut like the vocabulary, and join the same sum over tp. `padding_id`'s row
    gets no gradient. `chosen` and `token_rows` are an adapter's trainable tokens, or None.
    `scales_lookup` says that transformers' module applies `scale` itself, before any hooks on it.
    """

    weight: Tensor  # [this rank's tokens, hidden]
    token_rows: Tensor | None  # [chosen tokens, hidden]

    def __init__(
        self,
        hidden: int,
        size: int,
        positions: int | None = None,
        padding_id: int | None = None,
        dropout: float = 0.0,
        scale: float = 1.0,
        scales_lookup: bool = False,
    ) -> None:
        super().__init__(hidden, norm=None, residual_dropout=dropout, residual_scale=scale)
        self.size = size
        self.positions = positions
        self.padding_id = padding_id
        self.scales_lookup = scales_lookup
        self.chosen: ChosenTokens | None = None

    def bind(self, factory: ParameterFactory) -> None:
        super().bind(factory)
        self.make_weight(factory)
        # After the weight, since a model's first parameter has the model's type.
        self.register_parameter("token_rows", None)
        self.position_table = None
        if self.positions:
            own = factory.cut("position.weight", self.positions, "positions")
            self.position_weight = factory.matrix([own], self.hidden)
            self.position_table = LookupTable("position_weight", POSITIONS, own.offset, None)

    def make_weight(self, factory: ParameterFactory) -> None:
        """Makes the tokens' matrix for the present `size`."""
        own = factory.cut("weight", self.size, "vocabulary entries")
        self.weight = factory.matrix([own], self.hidden)
        self.token_table = LookupTable("weight", IDS, own.offset, skipped=self.padding_id)

    @property
    def tables(self) -> list[LookupTable]:
        if self.position_table is None:
            return [self.token_table]
        return [self.token_table, self.position_table]

    @property
    def num_embeddings(self) -> int:
        """The size of the whole vocabulary, of which `weight` is this rank's rows."""
        return self.size

    @cached_property
    def vocabulary(self) -> MatrixView:
        return MatrixView(self, hook_instead=None)

    def output_scale(self) -> float:
        """Returns the scale rounded to the weights' type, as Gemma was trained.

        In bf16 the root of 1152 is 34.
        """
        return torch.tensor(self.residual_scale, dtype=self.weight.dtype, device="cpu").item()

    def gradient_format(self, setup: Setup) -> RowFormat:
        """Returns the residual stream's type, under autocast too, since it has no matmul."""
        return RowFormat(setup.call.residual_dtype)

    def sources(self, setup: Setup) -> Sources:
        every: Sources = {
            IDS: lambda inputs: pad_rows(inputs.ids, setup.rows, -100),
            POSITIONS: lambda inputs: pad_rows(inputs.rows.position, setup.rows, -100),
        }
        return {table.ids: every[table.ids] for table in self.tables}

    def outer_ops(self, ctx: OpContext) -> list[Op]:
        setup = ctx.setup
        tables = self.tables
        chosen = self.chosen if setup.call.adapted else None

        def embed(
            weights: Sequence[Tensor],
            indices: Sequence[Tensor],
            token_rows: Tensor | None,
        ) -> Tensor:
            found = []
            for table, weight, ids in zip(tables, weights, indices, strict=True):
                found.append(look_up(weight, table.rows_of(ids[ctx.chunk.rows])))
            out = found.pop(0)
            if chosen is not None and token_rows is not None:
                index = chosen.index_of(indices[0][ctx.chunk.rows])
                out = torch.where(index[:, None] < 0, out, token_rows.to(out.dtype)[index])
            for positions in found:
                out += positions
            return out

        lookup = ctx.op(
            "lookup",
            embed,
            weights=[setup.stored(getattr(self, table.weight)) for table in tables],
            indices=[table.ids for table in tables],
            token_rows=setup.stored(self.token_rows) if chosen else None,
            writes=ctx.partial,
        )
        return [lookup]

    def weight_gradients(self, ctx: OpContext) -> list[PartialGradient]:
        tokens = self.token_table
        chosen = self.chosen if ctx.setup.call.adapted else None
        if chosen is None:
            terms = [_gradient(ctx, self.weight, tokens, tokens.rows_of)]
        else:

            def rows_not_chosen(ids: Tensor) -> Tensor:
                return tokens.rows_of(ids).where(chosen.index_of(ids) < 0, -1)

            terms = [
                _gradient(ctx, self.weight, tokens, rows_not_chosen),
                _gradient(ctx, self.token_rows, tokens, chosen.index_of),
            ]
        positions = self.position_table
        if positions is not None:
            terms.append(_gradient(ctx, self.position_weight, positions, positions.rows_of))
        return terms


def look_up(weight: Tensor, rows: Tensor) -> Tensor:
    """Returns those rows of the matrix, with zeros for any outside it, such as another rank's."""
    inside = rows.clamp(0, len(weight) - 1)
    return weight.index_select(0, inside).masked_fill_((inside != rows)[:, None], 0)


def _gradient(
    ctx: OpContext,
    parameter: Tensor | None,
    table: LookupTable,
    rows_of: Callable[[Tensor], Tensor],
) -> PartialGradient:
    """Returns a chunk's term. `rows_of` gives each id's row of the parameter, or one outside it."""

    def add(total: Tensor | None, out: Tensor, dy: Tensor, ids: Tensor) -> None:
        if total is None and out.dtype == torch.float32:
            total = out.zero_()
        elif total is None:
            total = torch.zeros_like(out, dtype=torch.float32)
        ids = ids[ctx.chunk.rows]
        if table.skipped is not None:
            ids = ids.where(ids != table.skipped, -1)
        ctx.setup.kernels.scatter_rows(dy, rows_of(ids), total)
        if total is not out:
            out.copy_(total)

    return ctx.gradient(parameter, add, dy=ctx.d_partial, ids=table.ids)
