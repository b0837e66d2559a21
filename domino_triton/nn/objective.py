"""What the language model's head makes of its shard of the logits.

An objective gives results for each row, and takes their gradients. In a shape, `own vocabulary` is
this rank's part of it.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from ..kernels.cross_entropy import Entropy, LogitScale, merge_softmax_stats
from ..kernels.operands import aligned_rows
from ..planning.batch import NO_LABEL
from ..planning.op_context import BoundFunction, Buffer, OpContext, SharedBuffer
from ..planning.rows import pad_rows
from ..planning.setup import Setup
from ..planning.sublayer import Sources
from ..scheduler.plan import COMM, Op
from .labelled_rows import LabelledRows

TARGETS = "targets"  # [all rows]
SCALE = "logit scale"  # a float

# Takes a block of logits, [rows, columns], and the token id of its first column.
OnLogits = Callable[[Tensor, int], Tensor]


class HeadContext(OpContext):
    labelled = Buffer()  # `LabelledRows`. With labels, the rows of the next four are in its order.
    logits = Buffer()  # [rows, own vocabulary], and in the backward pass their gradient
    softmax_stats = Buffer()  # fp32, a few numbers a row: of this rank's logits
    merged_stats = Buffer()  # the same of all logits
    lse = Buffer()  # fp32 [rows]: the log-sum-exp of all logits
    result = Buffer()  # fp32 [rows] log-probabilities, or [rows, vocabulary] logits
    d_result = Buffer()
    entropy = Buffer()  # fp32 [rows]
    d_entropy = Buffer()
    details = Buffer()  # fp32 [rows, 3]
    d_details = Buffer()  # never read
    d_hidden = Buffer()  # [rows, hidden]: the gradient of the hidden states that the call returned
    token_weights = Buffer()  # `TokenWeights`
    loss = Buffer()  # fp32 []
    d_loss = Buffer()
    # These three are of gradients_ahead.py, for a loss whose gradient is 1.
    parts_ahead = Buffer()
    d_picked = Buffer()  # [rows, hidden]
    sums_ahead = SharedBuffer()  # in fp32, the gradient of each of the head's matrices or None


class TokenWeights(NamedTuple):
    """The gradients that come back to the head, with the rows in its order."""

    of_loss: Tensor  # fp32 [rows]: of each row's cross-entropy
    entropy: Entropy | None = None
    of_every_label: Tensor | None = None  # fp32 []: that one weight, if no other gradient has come
    given: bool = True  # whether any has


class Objective:
    """What a call asks of the head. It is part of the `Call`, so a subclass must be frozen.

    In its methods, `runs` are the tp ranks' parts of the vocabulary.
    """

    def sources(self, setup: Setup) -> Sources:
        return {}

    def outputs(self, ctx: HeadContext) -> list[tuple[str, str]]:
        return [(ctx.result, ctx.d_result)]


class OfWholeLogits(Objective, ABC):
    """An objective that takes this rank's logits in one buffer."""

    @abstractmethod
    def forward_ops(self, ctx: HeadContext, runs: Sequence[range]) -> list[Op]:
        """Returns the ops from `logits` to the outputs."""

    @abstractmethod
    def backward_ops(self, ctx: HeadContext, runs: Sequence[range]) -> list[Op]:
        """Returns the ops from the outputs' gradients to that of the logits, in `logits`."""


@dataclass(frozen=True)
class Logits(OfWholeLogits):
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

    Only a few numbers a row cross the ranks. label_passes.py lists the ops around its own.

    kept:       has the logits kept for the backward pass, whatever their size.
    details:    adds what trainers log: whether the target is the likeliest token, the mean logit,
                and the log of the summed squared probabilities.
    scale, cap: logits z first become scale * z, and then with a cap, cap * tanh(z / cap).
    """

    kept: bool = False
    details: bool = False
    scale: float = 1.0
    cap: float | None = None
    needs_only_logits: ClassVar[bool] = True  # and nothing else of their size

    def sources(self, setup: Setup) -> Sources:
        return {
            TARGETS: lambda inputs: pad_rows(inputs.targets, setup.rows, NO_LABEL),
            SCALE: lambda inputs: LogitScale.of(self.scale, self.cap, inputs.temperature).scale,
        }

    def outputs(self, ctx: HeadContext) -> list[tuple[str, str]]:
        pairs = [(ctx.result, ctx.d_result), (ctx.entropy, ctx.d_entropy)]
        if self.details:
            pairs.append((ctx.details, ctx.d_details))
        return pairs

    def settings(self) -> dict[str, Any]:
        """Returns the fields that every kind of `LogProbability` has."""
        return {field.name: getattr(self, field.name) for field in fields(LogProbability)}

    def label_op(self, ctx: HeadContext, picks: bool) -> Op:
        """Returns the op that writes `labelled`. With `picks` it puts those rows first."""

        def label(targets: Tensor, more: Tensor | None) -> LabelledRows:
            targets = targets[ctx.chunk.rows]
            if not picks:
                return LabelledRows(targets)
            wanted = targets != NO_LABEL
            if more is not None:
                wanted.index_fill_(0, more[ctx.chunk.number], True)
            return LabelledRows.first(targets, wanted)

        return ctx.op("labels", label, targets=TARGETS, more=self.more_rows, writes=[ctx.labelled])

    @property
    def more_rows(self) -> str | None:
        """Names any buffer, [chunks, any], with rows whose logits it needs without a label."""
        return None

    def pick_ops(self, ctx: HeadContext) -> list[Op]:
        """Returns any ops that put its own inputs into the order of `labelled`."""
        return []

    def closing_ops(self, ctx: HeadContext) -> list[Op]:
        """Returns any ops that follow a chunk's results."""
        return []

    def label_weight(self, ctx: HeadContext) -> BoundFunction:
        """Returns what gives the weight that a loss in the plan puts on every label, or None."""
        return BoundFunction(lambda: None, {})

    def weights_op(self, ctx: HeadContext) -> Op:
        """Returns the op from the outputs' gradients to `token_weights`."""

        def weigh(
            labelled: LabelledRows,
            label_weight: Callable[[], Tensor | None],
            d_result: Tensor | None,
            entropy: Tensor,
            d_entropy: Tensor | None,
        ) -> TokenWeights:
            weight = label_weight()
            of_loss = torch.zeros_like(entropy) if d_result is None else -labelled.picked(d_result)
            if weight is not None:
                of_loss += weight * (labelled.targets != NO_LABEL)
            if d_entropy is not None:
                return TokenWeights(of_loss, (labelled.picked(entropy), labelled.picked(d_entropy)))
            if d_result is not None:
                return TokenWeights(of_loss)
            return TokenWeights(of_loss, of_every_label=weight, given=weight is not None)

        return ctx.op(
            "weights",
            weigh,
            labelled=ctx.labelled,
            label_weight=self.label_weight(ctx),
            d_result=ctx.d_result,
            entropy=ctx.entropy,
            d_entropy=ctx.d_entropy,
            writes=[ctx.token_weights],
        )

    def block_stats(self, ctx: HeadContext) -> BoundFunction:
        """Returns the `OnLogits` that gives a block's softmax statistics."""

        def stats_of(labelled: LabelledRows, scale: float, logits: Tensor, first_id: int) -> Tensor:
            columns = labelled.targets - first_id
            kernel = ctx.setup.kernels.cross_entropy_fwd
            return kernel(logits, columns, scale, self.details, self._tanh_scale, labelled.limit)

        return BoundFunction(stats_of, {"labelled": ctx.labelled, "scale": SCALE})

    def block_gradient(self, ctx: HeadContext) -> BoundFunction:
        """Returns the `OnLogits` that gives a block's gradient, and may overwrite the block."""

        def gradient_of(
            labelled: LabelledRows,
            scale: float,
            lse: Tensor,
            weights: TokenWeights,
            logits: Tensor,
            first_id: int,
        ) -> Tensor:
            ctx.setup.kernels.cross_entropy_bwd(
                logits,
                labelled.targets - first_id,
                lse,
                weights.of_loss,
                scale,
                weights.entropy,
                self._tanh_scale,
                labelled.limit,
            )
            return logits

        reads = {
            "labelled": ctx.labelled,
            "scale": SCALE,
            "lse": ctx.lse,
            "weights": ctx.token_weights,
        }
        return BoundFunction(gradient_of, reads)

    def merged(self, stats: Tensor) -> Tensor:
        """Joins blocks' statistics, [blocks, any, rows], which are in the vocabulary's order."""
        return merge_softmax_stats(stats)

    def results(
        self, stats: Tensor, labelled: LabelledRows, vocabulary: int
    ) -> Sequence[Tensor | None]:
        """Returns a value for each of `result_buffers`, from the statistics of whole rows."""
        lse, target_logit, expected_logit, *more = stats
        details = None
        if more:
            _, is_likeliest, logit_sum, doubled_lse = more
            mean_logit = logit_sum / vocabulary
            details = torch.stack([is_likeliest, mean_logit, doubled_lse - 2 * lse], 1)
            details = labelled.put_back(details)
        return lse, *map(labelled.put_back, (target_logit - lse, lse - expected_logit)), details

    def result_buffers(self, ctx: HeadContext) -> list[str]:
        return [ctx.lse, ctx.result, ctx.entropy, ctx.details]

    def combine_op(self, ctx: HeadContext, runs: Sequence[range]) -> Op:
        """Returns the op from each rank's `softmax_stats` to the outputs."""
        tp = ctx.setup.tp

        def combine(stats: Tensor, labelled: LabelledRows) -> Sequence[Tensor | None]:
            return self.results(self.merged(tp.stack(stats)), labelled, runs[-1].stop)

        return ctx.op(
            "all_gather" if tp.size > 1 else "results",
            combine,
            stats=ctx.softmax_stats,
            labelled=ctx.labelled,
            writes=self.result_buffers(ctx),
            lane=COMM if tp.size > 1 else None,
        )

    @property
    def _tanh_scale(self) -> float | None:
        """The factor inside the soft cap's tanh."""
        return LogitScale.of(self.scale, self.cap).tanh_scale
