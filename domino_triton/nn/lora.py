"""LoRA, as a projection around another: y = x weight' + bias + the sum over targets of scale (dropout(x) A') B'.

It needs no collective of its own. The factor on the weight's cut side is cut with it, and the other is replicated; so
every product is a part of the partial sum that the plain one already leaves. x A' is a small matmul, and its product
with B is the last steps of the weight's own matmul, before the epilogue.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from ..kernels import cards
from ..kernels.epilogues import PLAIN, Accumulate, ActivateGradient, LowRank
from ..kernels.randomness import Dropout
from ..planning.op_context import KEY, OpContext, PartialGradient
from ..planning.reads import Product
from ..planning.setup import Setup
from ..scheduler.plan import MAIN, Op
from ..sharding.factory import ParameterFactory
from ..sharding.placement import Placement
from ..sharding.record import placement_of
from .projection import Multiply, Projection

FIRST_SALT = 2**20  # above those of the sublayers' own dropout


@dataclass(frozen=True, kw_only=True)
class Target:
    """A matrix of the whole model that gets an adapter. One projection may hold several, such as Q, K and V."""

    module: str  # the matrix's name, less ".weight"
    rank: int
    scale: float
    number: int  # among the model's targets; it tells their dropout masks apart


class LoRA(Projection):
    """Its parameters are the targets' A end to end, and a B for each. They are the sublayer's, and not yet filled."""

    def __init__(
        self, base: Projection, targets: Sequence[Target], dropout: float, factory: ParameterFactory
    ) -> None:
        super().__init__(base.sublayer, base.weight_name, base.bias_name, base.budgeted)
        self.base, self.targets, self.dropout = base, targets, dropout
        placement = placement_of(base.weight)
        assert placement is not None
        edges = list(accumulate((target.rank for target in targets), initial=0))
        self.ranks, self.rank = [slice(*pair) for pair in pairwise(edges)], edges[-1]
        self.padded = cards.ceil_div(self.rank, 8) * 8  # so that rows of x A' suit TMA
        self.first_column = placement.pieces[0].offset if placement.dim else 0
        prefix = self.weight_name.removesuffix("weight")
        self.names = [
            f"{prefix}lora_A",
            *(f"{prefix}lora_B{number}" for number in range(len(targets))),
        ]
        factors, self.rows = (self._cut_a if placement.dim else self._cut_b)(placement, factory)
        for name, factor in zip(self.names, factors, strict=True):
            setattr(self.sublayer, name, factor)

    def _cut_b(
        self, placement: Placement, factory: ParameterFactory
    ) -> tuple[list[Tensor], list[slice]]:
        """For a column-parallel weight: the factors, and the rows of the weight that each B follows."""
        pieces = placement.pieces
        whole = [factory.whole(f"{each.module}.lora_A.weight", each.rank) for each in self.targets]
        factors: list[Tensor] = [factory.matrix(whole, self.weight.shape[1], replicated=True)]
        starts, rows = list(accumulate((piece.size for piece in pieces), initial=0)), []
        for target in self.targets:
            own = [n for n, piece in enumerate(pieces) if piece.name == f"{target.module}.weight"]
            cut = [pieces[n]._replace(name=f"{target.module}.lora_B.weight") for n in own]
            factors.append(factory.matrix(cut, target.rank))
            rows.append(slice(starts[own[0]], starts[own[-1] + 1]))
        return factors, rows

    def _cut_a(
        self, placement: Placement, factory: ParameterFactory
    ) -> tuple[list[Tensor], list[slice]]:
        (target,), (piece,), height = self.targets, placement.pieces, len(self.weight)
        a = factory.matrix(
            [piece._replace(name=f"{target.module}.lora_A.weight")], target.rank, dim=1
        )
        whole = factory.whole(f"{target.module}.lora_B.weight", height)
        return [a, factory.matrix([whole], target.rank, replicated=True)], [slice(0, height)]

    @property
    def factors(self) -> list[Tensor]:
        """A, and then each B."""
        return [getattr(self.sublayer, name) for name in self.names]

    @torch.no_grad()
    def merged(self) -> Tensor:
        """This rank's weight with the adapter added in."""
        (a, *bs), weight = self.factors, self.weight.clone()
        with torch.autocast(weight.device.type, enabled=False):
            for target, b, rows, ranks in zip(self.targets, bs, self.rows, self.ranks, strict=True):
                weight[rows] = (
                    weight[rows].float().addmm(b.float(), a[ranks].float(), alpha=target.scale)
                )
        return weight

    def remove(self) -> Projection:
        for name in self.names:
            delattr(self.sublayer, name)
        return self.base

    def matrices(self) -> list[Tensor]:
        return self.base.matrices()

    def rows_of(self, parameter: Tensor) -> slice:
        own = (rows for b, rows in zip(self.factors[1:], self.rows, strict=True) if b is parameter)
        return next(own, None) or self.base.rows_of(parameter)

    def drops(self) -> bool:
        return self.sublayer.training and self.dropout > 0

    def takes_fp8(self, setup: Setup) -> bool:
        return not setup.call.adapted and self.base.takes_fp8(setup)

    def _operands(self, setup: Setup) -> tuple[str, str]:
        """A and the scaled Bs, which lie on a block diagonal, in the matmuls' type and padded with zeros."""
        return f"down {setup.names[self.weight]}", f"up {setup.names[self.weight]}"

    def _low(self, ctx: OpContext, prefix: str = "") -> str:
        return ctx.named(f"{prefix}low {self.weight_name}")

    def _key(self) -> str | None:
        return KEY if self.drops() else None

    def _mask(self, ctx: OpContext, key: Tensor, target: Target) -> Dropout:
        return Dropout(self.dropout, key, FIRST_SALT + target.number, ctx.chunk.begin)

    def _dropped(self, ctx: OpContext, x: Tensor, key: Tensor, target: Target) -> Tensor:
        """Made again for the backward pass, and not kept."""
        mask = self._mask(ctx, key, target)
        return ctx.setup.kernels.apply_dropout(x, x.new_empty(x.shape), mask, self.first_column)

    def opening_ops(self, setup: Setup) -> list[Op]:
        def prepare(a: Tensor, *bs: Tensor) -> tuple[Tensor, Tensor]:
            down = a.to(setup.dtype)
            if self.padded > self.rank:
                down = torch.cat([down, down.new_zeros(self.padded - self.rank, down.shape[1])])
            up = down.new_zeros(len(self.weight), self.padded)
            for target, b, rows, ranks in zip(self.targets, bs, self.rows, self.ranks, strict=True):
                torch.mul(b, target.scale, out=up[rows, ranks])
            return down, up

        if not setup.call.adapted:
            return self.base.opening_ops(setup)
        reads, name = (
            [setup.stored(factor) for factor in self.factors],
            f"{setup.names[self.weight]} adapter",
        )
        return [
            *self.base.opening_ops(setup),
            Op(name, None, MAIN, prepare, reads, self._operands(setup)),
        ]

    def forward(self, ctx: OpContext, x: str) -> Product:
        setup, matmul, plain = ctx.setup, self.matmul(ctx.setup), self.base.forward(ctx, x)

        def narrow(x: Tensor, down: Tensor, key: Tensor | None) -> Tensor:
            if key is None:
                return matmul(x, down.T, ctx.empty(self.padded))
            low = ctx.empty(self.padded).zero_()
            for target, ranks in zip(self.targets, self.ranks, strict=True):
                matmul(self._dropped(ctx, x, key, target), down[ranks].T, low[:, ranks])
            return low

        def multiply(
            plain: Multiply,
            low: Tensor,
            up: Tensor,
            out: Tensor,
            epilogue: Any = PLAIN,
            columns: slice | None = None,
        ) -> Tensor:
            return plain(
                out,
                replace(epilogue, low_rank=LowRank(low, (up[columns] if columns else up).T)),
                columns,
            )

        if not setup.call.adapted:
            return plain
        (down, up), low = self._operands(setup), self._low(ctx)
        first = ctx.op(
            f"{self.weight_name} adapter", narrow, x=x, down=down, key=self._key(), writes=[low]
        )
        return Product(multiply, {"plain": plain, "low": low, "up": up}, [*plain.first, first])

    def input_gradient(self, ctx: OpContext, dy: str) -> Product:
        setup, matmul, plain = (
            ctx.setup,
            self.matmul(ctx.setup),
            self.base.input_gradient(ctx, dy),
        )

        def narrow(dy: Tensor, up: Tensor) -> Tensor:
            return matmul(dy, up, ctx.empty(self.padded))

        def multiply(
            plain: Multiply,
            d_low: Tensor,
            down: Tensor,
            key: Tensor | None,
            out: Tensor,
            epilogue: Any = PLAIN,
            columns: slice | None = None,
        ) -> Tensor:
            down = down[:, columns] if columns else down
            if key is None:
                return plain(out, replace(epilogue, low_rank=LowRank(d_low, down)), columns)
            # Behind a mask the adapter's part has full rank, so it is added in a pass of its own.
            activated = isinstance(epilogue, ActivateGradient)
            dx = (
                plain(ctx.empty(down.shape[1]), PLAIN, columns)
                if activated
                else plain(out, epilogue, columns)
            )
            part, first = (
                ctx.empty(down.shape[1]),
                self.first_column + (columns.start if columns else 0),
            )
            for target, ranks in zip(self.targets, self.ranks, strict=True):
                matmul(d_low[:, ranks], down[ranks], part)
                setup.kernels.apply_dropout(part, dx, self._mask(ctx, key, target), first, add=True)
            if activated:
                setup.kernels.apply_activation(epilogue.activation, epilogue.pre, out, dx)
            return out

        if not setup.call.adapted:
            return plain
        (down, up), d_low = self._operands(setup), self._low(ctx, "d ")
        first = ctx.op(f"{self.weight_name} adapter gradient", narrow, dy=dy, up=up, writes=[d_low])
        reads = {"d_low": d_low, "down": down, "key": self._key()}
        return Product(multiply, {"plain": plain, **reads}, [*plain.first, first])

    def weight_gradients(self, ctx: OpContext, dy: str, x: str) -> list[PartialGradient]:
        matmul, (a, *bs) = self.matmul(ctx.setup), self.factors

        def add_a(
            total: Tensor | None, out: Tensor, d_low: Tensor, x: Tensor, key: Tensor | None
        ) -> None:
            if key is None:
                matmul(d_low[:, : self.rank].T, x, out, Accumulate(total))
                return
            for target, ranks in zip(self.targets, self.ranks, strict=True):
                so_far = None if total is None else total[ranks]
                matmul(
                    d_low[:, ranks].T,
                    self._dropped(ctx, x, key, target),
                    out[ranks],
                    Accumulate(so_far),
                )

        def share_of_b(b: Tensor, target: Target, rows: slice, ranks: slice) -> PartialGradient:
            def add(total: Tensor | None, out: Tensor, dy: Tensor, low: Tensor) -> None:
                unscaled = torch.empty_like(out, dtype=torch.float32)
                matmul(dy[:, rows].T, low[:, ranks], unscaled, Accumulate(None))
                if total is None:
                    torch.mul(unscaled, target.scale, out=out)
                else:
                    torch.add(total, unscaled, alpha=target.scale, out=out)

            return ctx.share(b, add, dy=dy, low=self._low(ctx))

        if not ctx.setup.call.adapted:
            return self.base.weight_gradients(ctx, dy, x)
        return [
            *self.base.weight_gradients(ctx, dy, x),
            *map(share_of_b, bs, self.targets, self.rows, self.ranks),
            ctx.share(a, add_a, d_low=self._low(ctx, "d "), x=x, key=self._key()),
        ]
