"""A projection whose three products run in fp8.

A product needs both operands scaled, and laid out, along the dimension that it sums. So the weight, the input and the
output's gradient are each cast twice: by rows for one product, and as their transpose for another.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from ..graphs.trial import in_trial
from ..kernels import cards
from ..kernels.epilogues import PLAIN, Accumulate
from ..kernels.fp8 import Amax, Fp8Layouts, Fp8Tensor
from ..planning.op_context import PartialGradient, fp8_of
from ..planning.reads import Product
from ..planning.setup import Setup
from ..planning.sublayer import Sublayer
from ..scheduler.capturing import capturing, graphed_call
from ..scheduler.plan import MAIN, Op
from ..sharding.record import record_of, stamp
from .parallel_block import BlockContext, ParallelBlock
from .projection import Projection


class _Kept(NamedTuple):
    """The weight's casts, and what must still hold for another call to use them."""

    layouts: Fp8Layouts
    state: tuple[Any, ...]
    known: object  # the record's, which is dropped or replaced once someone has had the weight's `.data`
    graphed_call: object  # A graph must make its own, since no replay looks at the rest.

    @classmethod
    def of(cls, weight: Tensor, layouts: Fp8Layouts) -> Self:
        record = record_of(weight)
        known = record.owner and (record.known or object())
        return cls(layouts, (stamp(weight), capturing()), known, graphed_call())

    def holds(self, weight: Tensor) -> bool:
        now = self.of(weight, self.layouts)
        return (
            now.state == self.state
            and now.known is self.known
            and now.graphed_call is self.graphed_call
        )


class Fp8(Projection):
    """Of a sandwich. If that is `all_fp8`, the boundaries beside it cast their rows before they gather them."""

    sublayer: ParallelBlock

    def __init__(self, plain: Projection) -> None:
        super().__init__(plain.sublayer, plain.weight_name, plain.bias_name)
        self.kept: _Kept | None = None

    def takes_fp8(self, setup: Setup) -> bool:
        return True

    def _casts(self, setup: Setup) -> list[str]:
        return [f"fp8 {setup.names[self.weight]}", f"fp8 transposed {setup.names[self.weight]}"]

    def opening_ops(self, setup: Setup) -> list[Op]:
        """Micro-batches share one cast. Only a sharded optimizer says for certain that a step is still under way."""
        witness = setup.stepped_record

        def cast(weight: Tensor) -> Fp8Layouts:
            any_micro_batch = capturing() and graphed_call() is None
            if witness is None or any_micro_batch or in_trial():
                self.kept = None
                return setup.kernels.fp8_quantize(weight, True, setup.call.differentiable)
            if not (witness.held and self.kept and self.kept.holds(weight)):
                self.kept = None  # Its memory serves the new casts.
                self.kept = _Kept.of(weight, setup.kernels.fp8_quantize(weight, True, True))
            return self.kept.layouts

        name, reads = f"{setup.names[self.weight]} cast", [setup.stored(self.weight)]
        return [Op(name, None, MAIN, cast, reads, self._casts(setup))]

    def _from_boundary(self, ctx: BlockContext, rows: str) -> bool:
        return rows in (ctx.normed, ctx.d_partial) and self.sublayer.all_fp8(ctx.setup)

    def _amax(self, ctx: BlockContext, rows: str) -> str | None:
        """The buffer in which the matmul that makes those rows leaves their peaks, if it does."""
        measured = self.sublayer.activates and self.sublayer.all_fp8(ctx.setup)
        return f"{rows} peaks" if measured and rows in (ctx.narrow, ctx.d_wide) else None

    def _transposed_early(self, ctx: BlockContext, rows: str) -> str | None:
        """The buffer for their transpose, if one pass writes both. It would undo the saving of making rows again."""
        remade = rows == ctx.normed or (
            rows == ctx.narrow and ctx.setup.call.recompute == "sublayers"
        )
        early = (
            self.weight in ctx.setup.learning and not remade and not self._from_boundary(ctx, rows)
        )
        return f"{fp8_of(rows)} transposed" if early else None

    def _product(self, ctx: BlockContext, rows: str, backward: bool) -> Product:
        setup, transposed, first = ctx.setup, self._transposed_early(ctx, rows), []
        result = ctx.d_wide if backward else ctx.narrow
        amax = self._amax(ctx, result) if self._from_boundary(ctx, rows) else None

        def cast(source: Tensor, amax: Amax | None) -> Any:
            layouts = setup.kernels.fp8_quantize(source, True, transposed is not None, amax)
            return layouts if transposed else layouts[0]

        def empty_amax() -> Amax:
            reader = self.sublayer.in_weight if backward else self.sublayer.out_weight
            columns = reader.shape[0 if backward else 1] if reader in setup.learning else 0
            return Amax.zeros(ctx.chunk.end - ctx.chunk.begin, columns, setup.ranks.device)

        def multiply(
            a: Fp8Tensor | Tensor,
            weight: Fp8Tensor,
            bias: Tensor | None,
            amax: Amax | None,
            out: Tensor,
            epilogue: Any = PLAIN,
            columns: slice | None = None,
        ) -> Tensor:
            epilogue = (
                epilogue
                if bias is None
                else replace(epilogue, bias=bias[columns] if columns else bias)
            )
            a = _scaled(a, weight.values.shape[1])
            return setup.kernels.fp8_matmul(
                a, weight.rows(columns), out, epilogue, amax, fast_sum=not backward
            )

        if not self._from_boundary(ctx, rows):
            writes = [fp8_of(rows), *filter(None, [transposed])]
            first.append(
                ctx.op("cast", cast, source=rows, amax=self._amax(ctx, rows), writes=writes)
            )
        if amax:
            first.append(ctx.op("peaks", empty_amax, writes=[amax]))
        bias = None if backward else setup.stored(self.bias)
        reads = {
            "a": fp8_of(rows),
            "weight": self._casts(setup)[backward],
            "bias": bias,
            "amax": amax,
        }
        return Product(multiply, reads, first)

    def forward(self, ctx: Any, x: str) -> Product:
        return self._product(ctx, x, backward=False)

    def input_gradient(self, ctx: Any, dy: str) -> Product:
        return self._product(ctx, dy, backward=True)

    def _transpose(self, ctx: BlockContext, rows: str, width: int) -> Product:
        """Unless it is there, it is made for the weight's gradient alone: off the critical path, and not kept."""

        def cast(source: Tensor, amax: Amax | None) -> Fp8Tensor | None:
            return ctx.setup.kernels.fp8_quantize(
                _scaled(source, width) if packed else source, False, True, amax
            )[1]

        if early := self._transposed_early(ctx, rows):
            return Product(lambda ready: ready, {"ready": early})
        packed = self._from_boundary(ctx, rows)
        return Product(
            cast, {"source": fp8_of(rows) if packed else rows, "amax": self._amax(ctx, rows)}
        )

    def weight_gradients(self, ctx: Any, dy: str, x: str) -> list[PartialGradient]:
        def add(total: Tensor | None, out: Tensor, dy: Any, x: Any) -> None:
            ctx.setup.kernels.fp8_matmul(dy(), x(), out, Accumulate(total))

        height, width = self.weight.shape
        share = ctx.share(
            self.weight,
            add,
            dy=self._transpose(ctx, dy, height),
            x=self._transpose(ctx, x, width),
        )
        return [share, ctx.row_sum(self.bias, dy, lambda rows: rows)]


def _scaled(rows: Fp8Tensor | Tensor, width: int) -> Fp8Tensor:
    """A boundary hands over the bytes that it has gathered."""
    return rows if isinstance(rows, Fp8Tensor) else Fp8Tensor.within(rows, width)


def check_card(device: torch.device) -> None:
    if not (card := cards.of(device)).fp8:
        raise ValueError(
            f"precision fp8 needs fp8 matrix units (sm_89, gfx942 or later), and this card is {card.architecture}"
        )


def use_fp8(sublayers: Iterable[Sublayer], device: torch.device) -> None:
    """For those between a model's two ends, once they are bound."""
    check_card(device)
    for sublayer in sublayers:
        if not isinstance(sublayer, ParallelBlock):
            raise ValueError(
                f"precision fp8 covers Attention and MLP, and not {type(sublayer).__name__}; leave it out"
            )
        sublayer.projections = {name: Fp8(plain) for name, plain in sublayer.projections.items()}
