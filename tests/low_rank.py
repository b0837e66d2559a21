"""Kinds of projection that the library knows nothing of."""

from dataclasses import replace

import torch

from domino_triton.kernels.epilogues import PLAIN, Accumulate
from domino_triton.nn.blockwise import BlockGradients, BlockwiseProjection, InputGradientSum
from domino_triton.nn.projection import Projection, WrappedProjection, with_bias
from domino_triton.planning.op_context import BoundFunction
from domino_triton.scheduler.plan import MAIN, Op
from domino_triton.sharding.factory import initialise
from domino_triton.sharding.record import placement_of
from domino_triton.sharding.sharded_tensor import copy_of_parameter


class LowRank(Projection):
    """y = x weight' + bias + (x down') up'.

    Each product is one matmul of operands laid side by side, so every epilogue applies to the sum.
    """

    def __init__(self, plain, factory, rank=2):
        super().__init__(plain.sublayer, plain.weight_name, plain.bias_name, plain.budgeted)
        placement = placement_of(self.weight)
        pieces = [piece._replace(name=f"{piece.name}.cut") for piece in placement.pieces]
        cut = factory.matrix(pieces, rank, placement.dim)
        length = self.shape[1 - placement.dim]
        whole = factory.replicated(f"{placement.pieces[0].name}.whole", length * rank)
        initialise(cut, 0)
        self.sublayer.register_parameter(f"{self.weight_name}_cut", cut)
        self.sublayer.register_parameter(f"{self.weight_name}_whole", whole)
        self.down = cut if placement.dim else whole
        self.up = whole if placement.dim else cut
        self.rank = rank

    def parameters(self):
        return [*super().parameters(), self.down, self.up]

    def low(self, ctx):
        return ctx.named(f"{self.weight_name} low")

    def d_low(self, ctx):
        return ctx.named(f"{self.weight_name} d low")

    def forward(self, ctx, x):
        def project_down(x, down):
            return x @ down.view(self.rank, -1).T.to(x.dtype)

        def multiply(x, low, weight, up, bias, out, epilogue=PLAIN, columns=None):
            both = torch.cat([weight, up.view(-1, self.rank).to(weight.dtype)], 1)
            both = both[columns or slice(None)]
            epilogue = with_bias(epilogue, bias, columns)
            return self.matmul(ctx.setup)(torch.cat([x, low], 1), both.T, out, epilogue)

        stored = ctx.setup.stored
        op = ctx.op("low", project_down, x=x, down=stored(self.down), writes=[self.low(ctx)])
        reads = super().forward(ctx, x).reads | {"low": self.low(ctx), "up": stored(self.up)}
        return BoundFunction(multiply, reads, prerequisites=[op])

    def input_gradient(self, ctx, dy):
        def project_down(dy, up):
            return dy @ up.view(-1, self.rank).to(dy.dtype)

        def multiply(dy, d_low, weight, down, out, epilogue=PLAIN, columns=None):
            both = torch.cat([weight, down.view(self.rank, -1).to(weight.dtype)])
            both = both[:, columns or slice(None)]
            return self.matmul(ctx.setup)(torch.cat([dy, d_low], 1), both, out, epilogue)

        stored = ctx.setup.stored
        op = ctx.op("d low", project_down, dy=dy, up=stored(self.up), writes=[self.d_low(ctx)])
        own = {"d_low": self.d_low(ctx), "down": stored(self.down)}
        reads = super().input_gradient(ctx, dy).reads | own
        return BoundFunction(multiply, reads, prerequisites=[op])

    def weight_gradients(self, ctx, dy, x):
        return [
            *super().weight_gradients(ctx, dy, x),
            self.factor_gradient(ctx, self.up, dy, self.low(ctx)),
            self.factor_gradient(ctx, self.down, self.d_low(ctx), x),
        ]

    def factor_gradient(self, ctx, factor, dy, x):
        def add(total, out, dy, x):
            shape = dy.shape[1], x.shape[1]
            epilogue = Accumulate(None if total is None else total.view(shape))
            self.matmul(ctx.setup)(dy.T, x, out.view(shape), epilogue)

        return ctx.gradient(factor, add, dy=dy, x=x)


class BlockwiseLowRank(LowRank, BlockwiseProjection):
    """A column-parallel `LowRank` whose backward pass can take a block of columns at a time."""

    def block_gradients(self, ctx, x):
        def multiply(x, low, weight, up, down, blocks, sums, limit):
            dx = InputGradientSum(self, ctx)
            d_low = torch.zeros_like(low)
            for block, dy in blocks:
                dx.add(block, dy, weight[block])
                d_low += dy @ up[block]
                for gradient, rows in zip(sums, (x, low), strict=True):
                    if gradient is not None:
                        self.add_block(ctx, gradient, block, dy, rows)
            return dx.out.addmm_(d_low, down.view(self.rank, -1)), d_low

        reads = {
            "x": x,
            "low": self.low(ctx),
            "weight": self.operand(ctx.setup, self.weight),
            "up": ctx.setup.stored(self.up),
            "down": ctx.setup.stored(self.down),
        }
        return BlockGradients(
            product=BoundFunction(multiply, reads),
            parameters=[self.weight, self.up],
            writes=[self.d_low(ctx)],
            later=[self.factor_gradient(ctx, self.down, self.d_low(ctx), x)],
        )


class WithDelta(WrappedProjection):
    """A projection of any form with weight + delta for its matrix, where delta is a parameter."""

    def __init__(self, base):
        super().__init__(base)
        placement = placement_of(self.weight)
        pieces = tuple(piece._replace(name=f"{piece.name}.delta") for piece in placement.pieces)
        self.delta = copy_of_parameter(self.weight, replace(placement, pieces=pieces))
        self.delta.local.zero_()
        self.sublayer.register_parameter(f"{self.weight_name}_delta", self.delta)

    def parameters(self):
        return [*self.base.parameters(), self.delta]

    def merged(self, setup):
        return f"merged {setup.names[self.weight]}"

    def opening_ops(self, setup):
        reads = [setup.stored(self.weight), setup.stored(self.delta)]
        return [Op("merge", None, MAIN, torch.add, reads, [self.merged(setup)])]

    def forward(self, ctx, x):
        product = self.base.forward(ctx, x)
        return replace(product, reads=product.reads | {"weight": self.merged(ctx.setup)})

    def input_gradient(self, ctx, dy):
        product = self.base.input_gradient(ctx, dy)
        return replace(product, reads=product.reads | {"weight": self.merged(ctx.setup)})

    def weight_gradients(self, ctx, dy, x):
        terms = self.base.weight_gradients(ctx, dy, x)
        return [*terms, terms[0]._replace(parameter=self.delta)]


class Scaled(WrappedProjection):
    """A projection of any kind and form, on rows that an op of its own has scaled first."""

    def __init__(self, base, factor):
        super().__init__(base)
        self.factor = factor

    def scaled(self, rows):
        return f"{rows} scaled for {self.weight_name}"

    def after_scaling(self, ctx, rows, product):
        op = ctx.op("scale", lambda rows: rows * self.factor, rows=rows, writes=[self.scaled(rows)])
        return replace(product, prerequisites=[op, *product.prerequisites])

    def forward(self, ctx, x):
        return self.after_scaling(ctx, x, self.base.forward(ctx, self.scaled(x)))

    def input_gradient(self, ctx, dy):
        return self.after_scaling(ctx, dy, self.base.input_gradient(ctx, self.scaled(dy)))

    def weight_gradients(self, ctx, dy, x):
        return self.base.weight_gradients(ctx, dy, self.scaled(x))
