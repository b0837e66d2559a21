"""A kind of projection whose three products run in fp8.

A product needs both operands scaled, and laid out, along the dimension that it sums. So the weight,
the input and the output's gradient are each cast twice: by rows for one product, and as their
transpose for another. Where a chunk's rows are cast depends on where they come from:

    rows                     by rows                       their transpose
    a boundary's             in its kernel, as `Fp8Rows`   for the weight's gradient, from those
    an `EpilogueOutput`      in an op before the product   in that op, or else for the weight's
    any other                the same, but it must first   gradient if the rows are recomputed
                             find their amax
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..kernels import cards
from ..kernels.epilogues import PLAIN, Accumulate, Epilogue
from ..kernels.fp8 import Amax, Fp8Tensor
from ..planning.op_context import BoundFunction, OpContext, PartialGradient
from ..planning.setup import Setup
from ..planning.sublayer import RowFormat, Sublayer
from ..scheduler.plan import Op
from .expert_fp8 import grouped_in_fp8
from .expert_projections import GroupedProjection
from .fp8_weights import Fp8Weight
from .projection import EpilogueOutput, Projecting, Projection, with_bias


@dataclass(frozen=True)
class Fp8Rows(RowFormat):
    """Rows in fp8, each followed by its scale. A gather moves half the bytes of 16-bit rows."""

    encoded = True

    def buffer(self, rows: str) -> str:
        return _in_fp8(rows)

    def allocate(self, rows: int, width: int, device: torch.device) -> Tensor:
        return Fp8Tensor.memory(rows, width, device)

    def view(self, memory: Tensor, width: int) -> Fp8Tensor:
        return Fp8Tensor.within(memory, width)


class Fp8(Projection):
    """Takes the place of a plain dense projection."""

    def __init__(self, plain: Projection) -> None:
        super().__init__(plain.sublayer, plain.weight_name, plain.bias_name)
        self.casts = Fp8Weight()

    def row_format(self, setup: Setup) -> RowFormat:
        return Fp8Rows(setup.dtype)

    def opening_ops(self, setup: Setup) -> list[Op]:
        return [self.casts.op(setup, self.weight)]

    def forward(self, ctx: OpContext, x: str) -> BoundFunction:
        return self._product(ctx, x, backward=False)

    def input_gradient(self, ctx: OpContext, dy: str) -> BoundFunction:
        return self._product(ctx, dy, backward=True)

    def weight_gradients(self, ctx: OpContext, dy: str, x: str) -> list[PartialGradient]:
        def add(
            total: Tensor | None,
            out: Tensor,
            dy: Callable[[], Fp8Tensor],
            x: Callable[[], Fp8Tensor],
        ) -> None:
            ctx.setup.kernels.fp8_matmul(dy(), x(), out, Accumulate(total))

        term = ctx.gradient(
            self.weight,
            add,
            dy=self._transpose(ctx, dy, backward=True),
            x=self._transpose(ctx, x, backward=False),
        )
        return [term, ctx.row_sum(self.bias, dy)]

    def _cast_at_boundary(self, ctx: OpContext, rows: str) -> bool:
        if rows == ctx.normed:
            return isinstance(self.sublayer.input_format(ctx.setup), Fp8Rows)
        if rows == ctx.d_partial:
            return isinstance(self.sublayer.gradient_format(ctx.setup), Fp8Rows)
        return False

    def _measured_outputs(self, ctx: OpContext) -> list[EpilogueOutput]:
        """Returns the rows whose amax is raised by the epilogue that writes them.

        That takes fp8 on both sides, with no other kind of projection around it.
        """
        formats = [each.row_format(ctx.setup) for each in self.sublayer.projections.values()]
        if all(isinstance(each, Fp8Rows) for each in formats):
            return self.sublayer.epilogue_outputs(ctx)
        return []

    def _known_amax(self, ctx: OpContext, rows: str) -> str | None:
        """Names the buffer with the rows' amax, if the product that writes them measures it."""
        measured = any(output.rows == rows for output in self._measured_outputs(ctx))
        return _amax_of(rows) if measured else None

    def _early_transpose(self, ctx: OpContext, rows: str, backward: bool) -> str | None:
        """Names the buffer for the rows' transpose, if one pass casts them both ways.

        Rows that can be recomputed have none, since keeping it would undo that saving.
        """
        if self.weight not in ctx.setup.trainable or self._cast_at_boundary(ctx, rows):
            return None
        if not backward and (rows == ctx.normed or ctx.setup.call.recompute == "sublayers"):
            return None
        return f"{_in_fp8(rows)} transposed"

    def _cast_op(self, ctx: OpContext, rows: str, backward: bool) -> Op:
        transposed = self._early_transpose(ctx, rows, backward)

        def cast(source: Tensor, amax: Amax | None) -> Any:
            layouts = ctx.setup.kernels.fp8_quantize(source, True, transposed is not None, amax)
            return layouts if transposed else layouts[0]

        writes = [_in_fp8(rows), transposed] if transposed else [_in_fp8(rows)]
        return ctx.op("cast", cast, source=rows, amax=self._known_amax(ctx, rows), writes=writes)

    def _zero_amax_op(self, ctx: OpContext, output: EpilogueOutput) -> Op:
        # Only the reader's weight gradient needs the transpose, and so the columns' amax.
        columns = output.width if output.reader.weight in ctx.setup.trainable else 0

        def zeros() -> Amax:
            return Amax.zeros(ctx.chunk.size, columns, ctx.setup.ranks.device)

        return ctx.op("amax", zeros, writes=[_amax_of(output.rows)])

    def _product(self, ctx: OpContext, rows: str, backward: bool) -> BoundFunction:
        """Returns the product of `rows` with weight', or backward with the weight itself."""
        setup = ctx.setup

        def multiply(
            rows: Fp8Tensor | Tensor,
            weight: Fp8Tensor,
            bias: Tensor | None,
            out_amax: Amax | None,
            out: Tensor,
            epilogue: Epilogue = PLAIN,
            columns: slice | None = None,
        ) -> Tensor:
            if not isinstance(rows, Fp8Tensor):  # A boundary hands over the bytes that it gathered.
                rows = Fp8Tensor.within(rows, weight.values.shape[1])
            return setup.kernels.fp8_matmul(
                rows,
                weight.rows(columns),
                out,
                with_bias(epilogue, bias, columns),
                out_amax,
                fast_sum=not backward,
            )

        prerequisites = []
        if not self._cast_at_boundary(ctx, rows):
            prerequisites.append(self._cast_op(ctx, rows, backward))
        out_amax = None
        for output in self._measured_outputs(ctx):
            if output.source == rows:
                prerequisites.append(self._zero_amax_op(ctx, output))
                out_amax = _amax_of(output.rows)

        by_rows, transposed = self.casts.buffers(setup, self.weight)
        reads = {
            "rows": _in_fp8(rows),
            "weight": transposed if backward else by_rows,
            "bias": None if backward else setup.stored(self.bias),
            "out_amax": out_amax,
        }
        return BoundFunction(multiply, reads, prerequisites)

    def _transpose(self, ctx: OpContext, rows: str, backward: bool) -> BoundFunction:
        """Returns the function that gives the rows' transpose in fp8.

        Unless it was made early, it is made for the weight's gradient alone: off the critical path,
        and not kept.
        """
        early = self._early_transpose(ctx, rows, backward)
        if early:
            return BoundFunction(lambda ready: ready, {"ready": early})
        gathered = self._cast_at_boundary(ctx, rows)
        width = self.shape[0 if backward else 1]

        def cast(source: Tensor, amax: Amax | None) -> Fp8Tensor | None:
            values = Fp8Tensor.within(source, width) if gathered else source
            return ctx.setup.kernels.fp8_quantize(values, False, True, amax)[1]

        source = _in_fp8(rows) if gathered else rows
        return BoundFunction(cast, {"source": source, "amax": self._known_amax(ctx, rows)})


def _in_fp8(rows: str) -> str:
    return f"{rows} in fp8"


def _amax_of(rows: str) -> str:
    return f"{rows} amax"


def check_card(device: torch.device) -> None:
    card = cards.of(device)
    if not card.fp8:
        raise ValueError(
            "precision fp8 needs fp8 matrix units (sm_89, gfx942 or later), "
            f"and this card is {card.architecture}"
        )


def use_fp8(sublayers: Iterable[Sublayer], device: torch.device) -> None:
    """Puts fp8 kinds in the place of these sublayers' projections, which must have been bound."""
    check_card(device)
    for sublayer in sublayers:
        if not isinstance(sublayer, Projecting):
            raise ValueError(
                "precision fp8 covers the sublayers of dt.nn that have our projections, "
                f"and not {type(sublayer).__name__}; leave it out"
            )
        for name, plain in sublayer.projections.items():
            if isinstance(plain, GroupedProjection):
                sublayer.projections[name] = grouped_in_fp8(plain)
            elif not plain.exact:
                sublayer.projections[name] = Fp8(plain)
