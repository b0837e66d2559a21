"""A kind of projection that the library knows nothing of: y = x weight' + bias + (x down') up'."""

from dataclasses import replace

import torch

from domino_triton.kernels.epilogues import PLAIN, Accumulate
from domino_triton.nn.projection import Projection
from domino_triton.planning.reads import Product
from domino_triton.sharding.factory import initialise
from domino_triton.sharding.record import placement_of


class LowRank(Projection):
    """Each product is one matmul over operands laid side by side, so every epilogue applies to the sum."""

    def __init__(self, plain, factory, rank=2):
        super().__init__(plain.sublayer, plain.weight_name, plain.bias_name, plain.budgeted)
        placement, name = placement_of(self.weight), self.weight_name
        pieces = [piece._replace(name=f"{piece.name}.cut") for piece in placement.pieces]
        cut, length = (
            factory.matrix(pieces, rank, placement.dim),
            self.weight.shape[1 - placement.dim],
        )
        whole = factory.replicated(f"{placement.pieces[0].name}.whole", length * rank)
        initialise(cut, 0)
        self.sublayer.register_parameter(f"{name}_cut", cut)
        self.sublayer.register_parameter(f"{name}_whole", whole)
        self.down, self.up = (cut, whole) if placement.dim else (whole, cut)
        self.rank = rank

    def _narrowed(self, ctx, what, rows, factor, turn):
        def narrow(rows, factor):
            return rows @ turn(factor).to(rows.dtype)

        name = ctx.named(f"{self.weight_name} {what}")
        return name, ctx.op(what, narrow, rows=rows, factor=ctx.setup.stored(factor), writes=[name])

    def forward(self, ctx, x):
        def multiply(x, low, weight, up, bias, out, epilogue=PLAIN, columns=None):
            both = torch.cat([weight, up.view(-1, self.rank).to(weight.dtype)], 1)[
                columns or slice(None)
            ]
            epilogue = epilogue if bias is None else replace(epilogue, bias=bias)
            return self.matmul(ctx.setup)(torch.cat([x, low], 1), both.T, out, epilogue)

        low, op = self._narrowed(ctx, "low", x, self.down, lambda down: down.view(self.rank, -1).T)
        reads = super().forward(ctx, x).reads | {"low": low, "up": ctx.setup.stored(self.up)}
        return Product(multiply, reads, first=[op])

    def input_gradient(self, ctx, dy):
        def multiply(dy, low, weight, down, out, epilogue=PLAIN, columns=None):
            both = torch.cat([weight, down.view(self.rank, -1).to(weight.dtype)])[
                :, columns or slice(None)
            ]
            return self.matmul(ctx.setup)(torch.cat([dy, low], 1), both, out, epilogue)

        low, op = self._narrowed(ctx, "d low", dy, self.up, lambda up: up.view(-1, self.rank))
        reads = super().input_gradient(ctx, dy).reads | {
            "low": low,
            "down": ctx.setup.stored(self.down),
        }
        return Product(multiply, reads, first=[op])

    def weight_gradients(self, ctx, dy, x):
        def add(total, out, dy, x):
            shape = dy.shape[1], x.shape[1]
            self.matmul(ctx.setup)(
                dy.T, x, out.view(shape), Accumulate(None if total is None else total.view(shape))
            )

        low, d_low = (ctx.named(f"{self.weight_name} {what}") for what in ("low", "d low"))
        own = [ctx.share(self.up, add, dy=dy, x=low), ctx.share(self.down, add, dy=d_low, x=x)]
        return [*super().weight_gradients(ctx, dy, x), *own]
