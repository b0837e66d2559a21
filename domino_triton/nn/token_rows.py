"""An adapter's trainable tokens: a few rows of the embedding or the head, read for the frozen ones.

The rows are one parameter, `token_rows`, of [chosen tokens, hidden]. Every tp rank holds all of it,
and reads only the rows that fall in its part of the vocabulary. Its gradient is zero in the others,
and is summed over tp as a norm's is. A rank with none of the rows runs the same ops, so all ranks'
plans have the same collectives.
"""

from bisect import bisect_left
from collections.abc import Sequence

import torch
from torch import Tensor

from ..kernels.epilogues import PLAIN, Accumulate, Epilogue
from ..kernels.operands import aligned_rows
from ..planning.op_context import BoundFunction, GradientSum, OpContext, PartialGradient
from ..planning.setup import Setup
from .blockwise import BlockGradients, Blocks, BlockwiseProjection, InputGradientSum
from .nf4 import Nf4Head
from .projection import Projection

EVERY_ROW = slice(None)


class ChosenTokens:
    """Where the chosen tokens lie in this rank's part of the vocabulary, which is `own`.

    A `block` is a slice of that part.
    """

    def __init__(self, ids: Sequence[int], own: range, device: torch.device) -> None:
        self.count = len(ids)
        self.own = own
        held = sorted((token - own.start, index) for index, token in enumerate(ids) if token in own)
        self.sorted_rows = [row for row, _ in held]
        # For each chosen token that this rank holds: its row of the weight, and of `token_rows`.
        self.rows = torch.tensor(self.sorted_rows, dtype=torch.long, device=device)
        self.indices = torch.tensor([index for _, index in held], dtype=torch.long, device=device)
        # The reverse map. Its last entry stands for every token of another rank.
        self.index_by_row = torch.full((len(own) + 1,), -1, device=device)
        self.index_by_row.index_copy_(0, self.rows, self.indices)

    def index_of(self, ids: Tensor) -> Tensor:
        """Returns each token's row of `token_rows`, or -1 if not chosen or not this rank's."""
        rows = ids - self.own.start
        return self.index_by_row[rows.clamp(-1, len(self.own))]

    def replaced(self, weight: Tensor, token_rows: Tensor, block: slice = EVERY_ROW) -> Tensor:
        """Returns a block of the weight with the trained rows put in: a copy only if it has any."""
        inside = self._inside(block)
        if inside is None:
            return weight[block]
        rows, indices = inside
        return weight[block].index_copy(0, rows, token_rows[indices].to(weight.dtype))

    def frozen_rows(self, weight: Tensor) -> Tensor:
        """Returns the weight's chosen rows as an fp32 `token_rows`, with zeros for other ranks'."""
        rows = weight.new_zeros(self.count, weight.shape[1], dtype=torch.float32)
        return rows.index_copy_(0, self.indices, weight[self.rows].float())

    def zero_columns(self, like: Tensor) -> Tensor:
        """Returns zeros, [rows, chosen tokens], for `copy_columns` to fill."""
        return aligned_rows(like, self.count).zero_()

    def copy_columns(self, d_logits: Tensor, d_chosen: Tensor, block: slice = EVERY_ROW) -> Tensor:
        """Copies the chosen tokens' columns of a block of the logits' gradient."""
        inside = self._inside(block)
        if inside is not None:
            columns, indices = inside
            d_chosen.index_copy_(1, indices, d_logits.index_select(1, columns))
        return d_chosen

    def without_columns(self, d_logits: Tensor, block: slice = EVERY_ROW) -> Tensor:
        """Returns the block with zeros in the chosen columns, whose frozen rows are not read."""
        inside = self._inside(block)
        if inside is None:
            return d_logits
        columns, _ = inside
        copy = aligned_rows(d_logits, d_logits.shape[1]).copy_(d_logits)
        return copy.index_fill_(1, columns, 0)

    def _inside(self, block: slice) -> tuple[Tensor, Tensor] | None:
        """Returns the chosen tokens' rows in the block and in `token_rows`, if it has any."""
        start, stop, _ = block.indices(len(self.own))
        some = slice(bisect_left(self.sorted_rows, start), bisect_left(self.sorted_rows, stop))
        if some.start == some.stop:
            return None
        return self.rows[some] - start, self.indices[some]


class TokenRowsProjection(BlockwiseProjection):
    """The head's products with the trained rows put in. Each op makes the part that it needs."""

    def __init__(self, plain: Projection, chosen: ChosenTokens, token_rows: Tensor) -> None:
        if type(plain) not in (BlockwiseProjection, Nf4Head):
            raise TypeError(
                "trainable tokens replace rows of a plain matrix, "
                f"and this head has a {type(plain).__name__}"
            )
        super().__init__(plain.sublayer, plain.weight_name, budgeted=plain.budgeted)
        self.plain = plain
        self.chosen = chosen
        self.token_rows = token_rows

    def parameters(self) -> list[Tensor]:
        return [self.weight, self.token_rows]

    def operand(self, setup: Setup, matrix: Tensor) -> str:
        return self.plain.operand(setup, matrix)

    def forward(self, ctx: OpContext, x: str) -> BoundFunction:
        matmul = self.matmul(ctx.setup)

        def multiply(
            x: Tensor,
            weight: Tensor,
            token_rows: Tensor,
            out: Tensor,
            epilogue: Epilogue = PLAIN,
            columns: slice | None = None,
        ) -> Tensor:
            weight = self.chosen.replaced(weight, token_rows, columns or EVERY_ROW)
            return matmul(x, weight.T, out, epilogue)

        return BoundFunction(multiply, {"x": x, **self._operands(ctx)})

    def input_gradient(self, ctx: OpContext, dy: str) -> BoundFunction:
        matmul = self.matmul(ctx.setup)

        def multiply(
            dy: Tensor,
            weight: Tensor,
            token_rows: Tensor,
            out: Tensor,
            epilogue: Epilogue = PLAIN,
            columns: slice | None = None,
        ) -> Tensor:
            weight = self.chosen.replaced(weight, token_rows)
            return matmul(dy, weight[:, columns] if columns else weight, out, epilogue)

        return BoundFunction(multiply, {"dy": dy, **self._operands(ctx)})

    def weight_gradients(self, ctx: OpContext, dy: str, x: str) -> list[PartialGradient]:
        matmul = self.matmul(ctx.setup)

        def add_weight(total: Tensor | None, out: Tensor, dy: Tensor, x: Tensor) -> None:
            matmul(self.chosen.without_columns(dy).T, x, out, Accumulate(total))

        def add_token_rows(total: Tensor | None, out: Tensor, dy: Tensor, x: Tensor) -> None:
            d_chosen = self.chosen.copy_columns(dy, self.chosen.zero_columns(dy))
            matmul(d_chosen.T, x, out, Accumulate(total))

        return [
            ctx.gradient(self.weight, add_weight, dy=dy, x=x),
            ctx.gradient(self.token_rows, add_token_rows, dy=dy, x=x),
        ]

    def block_gradients(self, ctx: OpContext, x: str) -> BlockGradients:
        """Returns a product that also collects the chosen columns of dy, for `token_rows`."""
        chosen = self.chosen

        def multiply(
            x: Tensor,
            weight: Tensor,
            token_rows: Tensor,
            blocks: Blocks,
            sums: Sequence[GradientSum | None],
            limit: Tensor | None,
        ) -> tuple[Tensor]:
            d_weight, d_token_rows = sums
            dx = InputGradientSum(self, ctx, limit)
            d_chosen = chosen.zero_columns(dx.out)
            for block, dy in blocks:
                dx.add(block, dy, chosen.replaced(weight, token_rows, block))
                chosen.copy_columns(dy, d_chosen, block)
                if d_weight is not None:
                    d_others = chosen.without_columns(dy, block)
                    self.add_block(ctx, d_weight, block, d_others, x, limit)
            if d_token_rows is not None:
                self.add_block(ctx, d_token_rows, EVERY_ROW, d_chosen, x, limit)
            return (dx.out,)

        product = BoundFunction(multiply, {"x": x, **self._operands(ctx)})
        return BlockGradients(product, self.parameters())

    def _operands(self, ctx: OpContext) -> dict[str, str | None]:
        return {
            "weight": self.operand(ctx.setup, self.weight),
            "token_rows": ctx.setup.stored(self.token_rows),
        }
