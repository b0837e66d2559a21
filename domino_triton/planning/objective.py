"""What a head makes of its shard of the logits: results a row, which take gradients a row."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..kernels.cross_entropy import merge_softmax_stats
from ..kernels.operands import aligned_rows
from ..scheduler.plan import COMM, Op
from .op_context import Buffer, OpContext
from .reads import Product
from .rows import pad_rows
from .setup import Setup
from .sublayer import Sources

TARGETS, SCALE = "targets", "logit scale"
Summarise = Callable[
    [Tensor, int], Tensor
]  # These two take a block of logits, and the id of its first column.
Differentiate = Callable[[Tensor, int], Tensor]


class HeadContext(OpContext):
    logits = Buffer()  # this rank's columns, and in the backward pass their gradient
    summary = Buffer()
    lse = Buffer()
    result = Buffer()
    d_result = Buffer()
    entropy = Buffer()
    d_entropy = Buffer()
    details = Buffer()
    d_details = Buffer()  # never read
    d_hidden = Buffer()
    d_chosen = Buffer()  # the gradient of the logits of an adapter's trainable tokens


class Objective(ABC):
    """`runs` are the tp ranks' parts of the vocabulary. One is part of a `Call`, so it is frozen."""

    def sources(self, setup: Setup) -> Sources:
        return {}

    def outputs(self, ctx: HeadContext) -> list[tuple[str, str]]:
        return [(ctx.result, ctx.d_result)]

    @abstractmethod
    def forward_ops(self, ctx: HeadContext, runs: Sequence[range]) -> list[Op]:
        """From `logits` to the outputs."""

    @abstractmethod
    def backward_ops(self, ctx: HeadContext, runs: Sequence[range]) -> list[Op]:
        """From their gradients to that of the logits, as `logits`."""


@dataclass(frozen=True)
class Logits(Objective):
    """The whole row, gathered."""

    def forward_ops(self, ctx: HeadContext, runs: Sequence[range]) -> list[Op]:
        tp = ctx.setup.tp

        def gather(logits: Tensor) -> Tensor:
            full = logits.new_zeros(tp.size, len(logits), max(map(len, runs)))
            full[tp.rank, :, : len(runs[tp.rank])] = logits
            return torch.cat(
                [
                    shard[:, : len(run)]
                    for shard, run in zip(tp.all_gather(full), runs, strict=True)
                ],
                1,
            )

        lane = COMM if tp.size > 1 else None
        return [ctx.op("all_gather", gather, logits=ctx.logits, writes=[ctx.result], lane=lane)]

    def backward_ops(self, ctx: HeadContext, runs: Sequence[range]) -> list[Op]:
        own = runs[ctx.setup.tp.rank]

        def take(d_result: Tensor) -> Tensor:
            return aligned_rows(d_result, len(own)).copy_(d_result[:, own.start : own.stop])

        return [ctx.op("logit gradient", take, d_result=ctx.d_result, writes=[ctx.logits])]


@dataclass(frozen=True, kw_only=True)
class LogProbability(Objective):
    """Of the row's target, and the row's entropy, in fp32. Only a few numbers a row cross the ranks.

    It can take the vocabulary a block at a time, which the head does unless the logits are `kept`. Trainers log
    the `details`: whether the target is the likeliest, the mean logit, and the log of the summed squared probabilities.
    Logits z are first made `scale` * z, and then with a `cap`, cap * tanh(z / cap).
    """

    kept: bool = False
    details: bool = False
    scale: float = 1.0
    cap: float | None = None

    @property
    def _squash(self) -> float | None:
        return self.cap and self.scale / self.cap

    def sources(self, setup: Setup) -> Sources:
        return {
            TARGETS: lambda inputs: pad_rows(inputs.targets, setup.rows, -100),
            SCALE: lambda inputs: (self.cap or self.scale) / inputs.temperature,
        }

    def outputs(self, ctx: HeadContext) -> list[tuple[str, str]]:
        pairs = [(ctx.result, ctx.d_result), (ctx.entropy, ctx.d_entropy)]
        return pairs + [(ctx.details, ctx.d_details)] * self.details

    def summariser(self, ctx: HeadContext) -> Product:
        def summarise(targets: Tensor, scale: float, logits: Tensor, first: int) -> Tensor:
            return ctx.setup.kernels.cross_entropy_fwd(
                logits, targets[ctx.chunk.rows] - first, scale, self.details, self._squash
            )

        return Product(summarise, {"targets": TARGETS, "scale": SCALE})

    def differentiator(self, ctx: HeadContext) -> Product:
        """It overwrites the block."""

        def differentiate(
            targets: Tensor,
            scale: float,
            lse: Tensor,
            d_result: Tensor | None,
            entropy: Tensor,
            d_entropy: Tensor | None,
            logits: Tensor,
            first: int,
        ) -> Tensor:
            weights = torch.zeros_like(lse) if d_result is None else -d_result
            spread = None if d_entropy is None else (entropy, d_entropy)
            own = targets[ctx.chunk.rows] - first
            ctx.setup.kernels.cross_entropy_bwd(
                logits, own, lse, weights, scale, spread, self._squash
            )
            return logits

        reads = {"targets": TARGETS, "scale": SCALE, "lse": ctx.lse, "d_result": ctx.d_result}
        return Product(differentiate, reads | {"entropy": ctx.entropy, "d_entropy": ctx.d_entropy})

    def combine(self, ctx: HeadContext, runs: Sequence[range]) -> Op:
        """From this rank's `summary` to the outputs."""
        tp = ctx.setup.tp

        def combine(summary: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
            lse, picked, mean, *more = merge_softmax_stats(tp.stack(summary))
            details = (
                torch.stack([more[1], more[2] / runs[-1].stop, more[3] - 2 * lse], 1)
                if more
                else None
            )
            return lse, picked - lse, lse - mean, details

        what, lane = ("all_gather", COMM) if tp.size > 1 else ("loss", None)
        writes = [ctx.lse, ctx.result, ctx.entropy, ctx.details]
        return ctx.op(what, combine, summary=ctx.summary, writes=writes, lane=lane)

    def forward_ops(self, ctx: HeadContext, runs: Sequence[range]) -> list[Op]:
        def softmax(summarise: Summarise, logits: Tensor) -> Tensor:
            return summarise(logits, runs[ctx.setup.tp.rank].start)

        op = ctx.op(
            "softmax",
            softmax,
            summarise=self.summariser(ctx),
            logits=ctx.logits,
            writes=[ctx.summary],
        )
        return [op, self.combine(ctx, runs)]

    def backward_ops(self, ctx: HeadContext, runs: Sequence[range]) -> list[Op]:
        def gradient(differentiate: Differentiate, logits: Tensor) -> Tensor:
            return differentiate(logits, runs[ctx.setup.tp.rank].start)

        product = self.differentiator(ctx)
        return [
            ctx.op(
                "logit gradient",
                gradient,
                differentiate=product,
                logits=ctx.logits,
                writes=[ctx.logits],
            )
        ]
