"""The experts' projections in fp8. The router stays in the model's type, and so do its rows.

As in fp8.py, each operand is cast by rows for one product, and as its transpose for another:

    rows               by rows                       their transpose
    the batch's        in an op before the product   gathered, for the weight's gradient alone
    grouped ones       the same                      in that op, or else for the weight's gradient
                                                     if the rows are recomputed
"""

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..kernels.fp8 import Fp8Layouts, Fp8Tensor
from ..kernels.routing import ExpertGroups
from ..planning.op_context import BoundFunction, OpContext, PartialGradient
from ..planning.setup import Setup
from ..scheduler.plan import Op
from .expert_projections import GroupedDown, GroupedProjection, GroupedUp, stacked
from .fp8_weights import Fp8Weight


class GroupedFp8(GroupedProjection):
    """Takes the place of a plain grouped projection."""

    def __init__(self, plain: GroupedProjection) -> None:
        super().__init__(plain.sublayer, plain.weight_name, plain.groups, plain.bias_name)
        self.casts = Fp8Weight()

    def opening_ops(self, setup: Setup) -> list[Op]:
        experts = math.prod(self.shape[:-2])

        def by_expert(layouts: Fp8Layouts) -> Fp8Layouts:
            # They are cast as one tall matrix, so the transposes of all experts share their scales.
            rowwise, tall = layouts
            assert rowwise is not None
            by_rows = Fp8Tensor(
                rowwise.values.unflatten(0, (experts, -1)),
                rowwise.scales.unflatten(0, (experts, -1)),
            )
            if tall is None:
                return by_rows, None
            transposes = tall.values.unflatten(1, (experts, -1)).transpose(0, 1)
            return by_rows, Fp8Tensor(transposes, tall.scales[None])

        return [self.casts.op(setup, self.weight, by_expert)]

    def matrix_gradient(self, ctx: OpContext, dy: str, x: str) -> PartialGradient:
        def add(
            total: Tensor | None,
            out: Tensor,
            dy: Callable[[], Fp8Tensor],
            x: Callable[[], Fp8Tensor],
            groups: ExpertGroups,
        ) -> None:
            so_far = None if total is None else stacked(total)
            ctx.setup.kernels.grouped_fp8_weight_gradient(dy(), x(), groups, so_far, stacked(out))

        return ctx.gradient(
            self.weight,
            add,
            dy=self._transpose(ctx, dy, backward=True),
            x=self._transpose(ctx, x, backward=False),
            groups=ctx.named(self.groups),
        )

    def operands(self, ctx: OpContext, rows: str, backward: bool) -> tuple[str, str, list[Op]]:
        kernels = ctx.setup.kernels
        gathered = self._has_batch_rows(backward)
        early = self._early_transpose(ctx, backward)

        def cast(source: Tensor, groups: ExpertGroups) -> Any:
            if gathered:
                return kernels.fp8_quantize(source, True, False)[0]
            layouts = kernels.grouped_fp8_quantize(source, groups, False, True, early is not None)
            return layouts if early else layouts[0]

        in_fp8 = self._cast_of(ctx, backward)
        writes = [in_fp8, early] if early else [in_fp8]
        op = ctx.op("cast", cast, source=rows, groups=ctx.named(self.groups), writes=writes)
        by_rows, transposed = self.casts.buffers(ctx.setup, self.weight)
        return in_fp8, transposed if backward else by_rows, [op]

    def _has_batch_rows(self, backward: bool) -> bool:
        """Whether the input, or backward the output's gradient, is yet to be gathered."""
        return self.gathers_input != backward

    def _cast_of(self, ctx: OpContext, backward: bool) -> str:
        return ctx.named(f"{self.weight_name} {'gradient' if backward else 'input'} in fp8")

    def _early_transpose(self, ctx: OpContext, backward: bool) -> str | None:
        """Names the buffer for the rows' transpose, if one pass casts them both ways."""
        if self.weight not in ctx.setup.trainable or self._has_batch_rows(backward):
            return None
        if not backward and ctx.setup.call.recompute == "sublayers":
            return None
        return f"{self._cast_of(ctx, backward)} transposed"

    def _transpose(self, ctx: OpContext, rows: str, backward: bool) -> BoundFunction:
        """Returns the function that gives the rows' transpose in fp8."""
        early = self._early_transpose(ctx, backward)
        if early:
            return BoundFunction(lambda ready: ready, {"ready": early})
        gather = self._has_batch_rows(backward)

        def cast(source: Tensor, groups: ExpertGroups) -> Fp8Tensor | None:
            return ctx.setup.kernels.grouped_fp8_quantize(source, groups, gather, False, True)[1]

        return BoundFunction(cast, {"source": rows, "groups": ctx.named(self.groups)})


class Fp8Up(GroupedFp8, GroupedUp):
    """`GroupedUp` in fp8."""


class Fp8Down(GroupedFp8, GroupedDown):
    """`GroupedDown` in fp8."""


def grouped_in_fp8(plain: GroupedProjection) -> GroupedFp8:
    return Fp8Up(plain) if plain.gathers_input else Fp8Down(plain)
