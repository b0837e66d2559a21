"""What the language model's head makes of its shard of the logits.

An objective gives results for each row, and takes their gradients. In a shape, `own vocabulary` is
this rank's part of it.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..kernels.cross_entropy import LogitScale, merge_softmax_stats
from ..kernels.operands import aligned_rows
from ..planning.op_context import BoundFunction, Buffer, OpContext
from ..planning.rows import pad_rows
from ..planning.setup import Setup
from ..planning.sublayer import Sources
from ..scheduler.plan import COMM, Op

TARGETS = "targets"  # [all rows]
SCALE = "logit scale"  # a float

# Takes a block of logits, [rows, columns], and the token id of its first column.
OnLogits = Callable[[Tensor, int], Tensor]


class HeadContext(OpContext):
    logits = Buffer()  # [rows, own vocabulary], and in the backward pass their gradient
    softmax_stats = Buffer()  # fp32, a few numbers a row: of this rank's logits
    lse = Buffer()  # fp32 [rows]: the log-sum-exp of all logits
    result = Buffer()  # fp32 [rows] log-probabilities, or [rows, vocabulary] logits
    d_result = Buffer()
    entropy = Buffer()  # fp32 [rows]
    d_entropy = Buffer()
    details = Buffer()  # fp32 [rows, 3]
    d_details = Buffer()  # never read
    d_hidden = Buffer()  # [rows, hidden]: the gradient of the hidden states that the call returned


class Objective(ABC):
    """What a call asks of the head. It is part of the `Call`, so a subclass must be frozen.

    In its methods, `runs` are the tp ranks' parts of the vocabulary.
    """

    def sources(self, setup: Setup) -> Sources:
        return {}

    def outputs(self, ctx: HeadContext) -> list[tuple[str, str]]:
        return [(ctx.result, ctx.d_result)]

    @abstractmethod
    def forward_ops(self, ctx: HeadContext, runs: Sequence[range]) -> list[Op]:
        """Returns the ops from `logits` to the outputs."""

    @abstractmethod
    def backward_ops(self, ctx: HeadContext, runs: Sequence[range]) -> list[Op]:
        """Returns the ops from the outputs' gradients to that of the logits, in `logits`."""


@dataclass(frozen=True)
class Logits(Objective):
    """The logits of the whole vocabulary, gathered on every rank."""

    def forward_ops(self, ctx: HeadContext, runs: Sequence[range]) -> list[Op]:
        tp = ctx.setup.tp

        def gather(logits: Tensor) -> Tensor:
            padded = logits.new_zeros(tp.size, len(logits), max(map(len, runs)))
            padded[tp.rank, :, : len(runs[tp.rank])] = logits
            shards = zip(tp.all_gather(padded), runs, strict=True)
            return torch.cat([shard[:, : len(run)] for shard, run in shards], 1)

        lane = COMM if tp.size > 1 else None
        return [ctx.op("all_gather", gather, logits=ctx.logits, writes=[ctx.result], lane=lane)]

    def backward_ops(self, ctx: HeadContext, runs: Sequence[range]) -> list[Op]:
        own = runs[ctx.setup.tp.rank]

        def take(d_result: Tensor) -> Tensor:
            return aligned_rows(d_result, len(own)).copy_(d_result[:, own.start : own.stop])

        return [ctx.op("logit gradient", take, d_result=ctx.d_result, writes=[ctx.logits])]


@dataclass(frozen=True, kw_only=True)
class LogProbability(Objective):
    """The log-probability of each row's target, and the row's entropy, in fp32.

    Only a few numbers a row cross the ranks.

    kept:       whether the logits are kept for the backward pass. If not, the head takes the
                vocabulary a block at a time.
    details:    adds what trainers log: whether the target is the likeliest token, the mean logit,
                and the log of the summed squared probabilities.
    scale, cap: logits z first become scale * z, and then with a cap, cap * tanh(z / cap).
    """

    kept: bool = False
    details: bool = False
    scale: float = 1.0
    cap: float | None = None

    def sources(self, setup: Setup) -> Sources:
        return {
            TARGETS: lambda inputs: pad_rows(inputs.targets, setup.rows, -100),
            SCALE: lambda inputs: LogitScale.of(self.scale, self.cap, inputs.temperature).scale,
        }

    def outputs(self, ctx: HeadContext) -> list[tuple[str, str]]:
        pairs = [(ctx.result, ctx.d_result), (ctx.entropy, ctx.d_entropy)]
        if self.details:
            pairs.append((ctx.details, ctx.d_details))
        return pairs

    def forward_ops(self, ctx: HeadContext, runs: Sequence[range]) -> list[Op]:
        def softmax(stats_of: OnLogits, logits: Tensor) -> Tensor:
            return stats_of(logits, runs[ctx.setup.tp.rank].start)

        own = ctx.op(
            "softmax",
            softmax,
            stats_of=self.block_stats(ctx),
            logits=ctx.logits,
            writes=[ctx.softmax_stats],
        )
        return [own, self.combine_op(ctx, runs)]

    def backward_ops(self, ctx: HeadContext, runs: Sequence[range]) -> list[Op]:
        def gradient(gradient_of: OnLogits, logits: Tensor) -> Tensor:
            return gradient_of(logits, runs[ctx.setup.tp.rank].start)

        op = ctx.op(
            "logit gradient",
            gradient,
            gradient_of=self.block_gradient(ctx),
            logits=ctx.logits,
            writes=[ctx.logits],
        )
        return [op]

    def block_stats(self, ctx: HeadContext) -> BoundFunction:
        """Returns the `OnLogits` that gives a block's softmax statistics."""

        def stats_of(targets: Tensor, scale: float, logits: Tensor, first_id: int) -> Tensor:
            columns = targets[ctx.chunk.rows] - first_id
            kernel = ctx.setup.kernels.cross_entropy_fwd
            return kernel(logits, columns, scale, self.details, self._tanh_scale)

        return BoundFunction(stats_of, {"targets": TARGETS, "scale": SCALE})

    def block_gradient(self, ctx: HeadContext) -> BoundFunction:
        """Returns the `OnLogits` that gives a block's gradient, and may overwrite the block."""

        def gradient_of(
            targets: Tensor,
            scale: float,
            lse: Tensor,
            d_result: Tensor | None,
            entropy: Tensor,
            d_entropy: Tensor | None,
            logits: Tensor,
            first_id: int,
        ) -> Tensor:
            d_loss = torch.zeros_like(lse) if d_result is None else -d_result
            entropy_pair = None if d_entropy is None else (entropy, d_entropy)
            columns = targets[ctx.chunk.rows] - first_id
            kernel = ctx.setup.kernels.cross_entropy_bwd
            kernel(logits, columns, lse, d_loss, scale, entropy_pair, self._tanh_scale)
            return logits

        reads = {
            "targets": TARGETS,
            "scale": SCALE,
            "lse": ctx.lse,
            "d_result": ctx.d_result,
            "entropy": ctx.entropy,
            "d_entropy": ctx.d_entropy,
        }
        return BoundFunction(gradient_of, reads)

    def merged(self, stats: Tensor) -> Tensor:
        """Joins blocks' statistics, [blocks, any, rows], which are in the vocabulary's order."""
        return merge_softmax_stats(stats)

    def results(self, stats: Tensor, vocabulary: int) -> Sequence[Tensor | None]:
        """Returns a value for each of `result_buffers`, from the statistics of whole rows."""
        lse, target_logit, expected_logit, *more = stats
        details = None
        if more:
            _, is_likeliest, logit_sum, doubled_lse = more
            mean_logit = logit_sum / vocabulary
            details = torch.stack([is_likeliest, mean_logit, doubled_lse - 2 * lse], 1)
        return lse, target_logit - lse, lse - expected_logit, details

    def result_buffers(self, ctx: HeadContext) -> list[str]:
        return [ctx.lse, ctx.result, ctx.entropy, ctx.details]

    def combine_op(self, ctx: HeadContext, runs: Sequence[range]) -> Op:
        """Returns the op from each rank's `softmax_stats` to the outputs."""
        tp = ctx.setup.tp

        def combine(stats: Tensor) -> Sequence[Tensor | None]:
            return self.results(self.merged(tp.stack(stats)), runs[-1].stop)

        return ctx.op(
            "all_gather" if tp.size > 1 else "loss",
            combine,
            stats=ctx.softmax_stats,
            writes=self.result_buffers(ctx),
            lane=COMM if tp.size > 1 else None,
        )

    @property
    def _tanh_scale(self) -> float | None:
        """The factor inside the soft cap's tanh."""
        return LogitScale.of(self.scale, self.cap).tanh_scale
