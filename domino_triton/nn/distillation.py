"""The objective of distillation: each row's KL divergence to a teacher's prediction.

The teacher's logits are made beside the student's, a block of this rank's columns at a time, from
its last hidden states and its shard of its head.
"""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from ..kernels.cross_entropy import LogitScale
from ..kernels.epilogues import Bias
from ..kernels.kl_divergence import divergences, merge_kl_stats
from ..kernels.operands import aligned_rows
from ..planning.call import Inputs
from ..planning.op_context import BoundFunction, Buffer, Read
from ..planning.rows import pad_rows
from ..planning.setup import Setup
from ..planning.sublayer import Sources
from ..scheduler.plan import Op
from .labelled_rows import LabelledRows
from .objective import SCALE, HeadContext, LogProbability, OnLogits, TokenWeights

TEACHER = "teacher"
KL_STATS = 4  # They follow those of the cross-entropy.


class Resident:
    """A tensor that a replayed graph reads where it lies, and does not copy as it does a batch.

    Two are equal if they are the same memory. Whoever makes one must keep the tensor alive.
    """

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = weakref.ref(tensor)
        self._key = weakref.ref(tensor.untyped_storage()), tensor.data_ptr(), tensor.shape

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Resident) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key[1:])


class Teacher(NamedTuple):
    """What a teacher's logits are made of."""

    hidden: Tensor  # [rows, the teacher's hidden size], after its final norm
    matrix: Tensor | Resident  # [this rank's vocabulary, the same]
    first_id: int  # of that vocabulary
    scale: LogitScale  # with the temperature


class _DistillationContext(HeadContext):
    teacher_rows = Buffer()  # [rows, the teacher's hidden size], in the order of `labelled`
    kl_stats = Buffer()  # fp32 [4, rows]: of all logits
    kl = Buffer()  # fp32 [rows]: KL(teacher || student)
    d_kl = Buffer()
    reverse_kl = Buffer()
    d_reverse_kl = Buffer()


@dataclass(frozen=True, kw_only=True)
class Distillation(LogProbability):
    """The results of `LogProbability`, and then the KL divergence in each direction."""

    teacher_width: int  # its hidden size, which a graph's buffers depend on
    needs_only_logits: ClassVar[bool] = False

    def sources(self, setup: Setup) -> Sources:
        def teacher(inputs: Inputs) -> Teacher:
            given: Teacher = inputs.for_objective
            return given._replace(hidden=pad_rows(given.hidden.to(setup.dtype), setup.rows))

        return {**super().sources(setup), TEACHER: teacher}

    def outputs(self, ctx: HeadContext) -> list[tuple[str, str]]:
        own = ctx.as_type(_DistillationContext)
        return [*super().outputs(ctx), (own.kl, own.d_kl), (own.reverse_kl, own.d_reverse_kl)]

    def pick_ops(self, ctx: HeadContext) -> list[Op]:
        def pick(teacher: Teacher, labelled: LabelledRows) -> Tensor:
            return labelled.picked(teacher.hidden[ctx.chunk.rows])

        writes = [ctx.as_type(_DistillationContext).teacher_rows]
        return [ctx.op("teacher", pick, teacher=TEACHER, labelled=ctx.labelled, writes=writes)]

    def merged(self, stats: Tensor) -> Tensor:
        of_loss = super().merged(stats[:, :-KL_STATS])
        return torch.cat([of_loss, merge_kl_stats(stats[:, -KL_STATS:])])

    def results(
        self,
        stats: Tensor,
        labelled: LabelledRows,
        vocabulary: int,
    ) -> Sequence[Tensor | None]:
        kl_stats = stats[-KL_STATS:]
        of_loss = super().results(stats[:-KL_STATS], labelled, vocabulary)
        return *of_loss, kl_stats, *map(labelled.put_back, divergences(kl_stats))

    def result_buffers(self, ctx: HeadContext) -> list[str]:
        own = ctx.as_type(_DistillationContext)
        return [*super().result_buffers(ctx), own.kl_stats, own.kl, own.reverse_kl]

    def block_stats(self, ctx: HeadContext) -> BoundFunction:
        def stats_of(
            of_loss: OnLogits,
            teacher_logits: OnLogits,
            teacher: Teacher,
            labelled: LabelledRows,
            scale: float,
            logits: Tensor,
            first_id: int,
        ) -> Tensor:
            theirs = teacher_logits(logits, first_id)
            student = LogitScale(scale, self._tanh_scale)
            kernel = ctx.setup.kernels.kl_fwd
            kl_stats = kernel(logits, theirs, student, teacher.scale, labelled.limit)
            return torch.cat([of_loss(logits, first_id), kl_stats])

        return BoundFunction(stats_of, {"of_loss": super().block_stats(ctx), **_reads(ctx)})

    def block_gradient(self, ctx: HeadContext) -> BoundFunction:
        def gradient_of(
            of_loss: OnLogits,
            teacher_logits: OnLogits,
            teacher: Teacher,
            labelled: LabelledRows,
            scale: float,
            token_weights: TokenWeights,
            stats: Tensor,
            d_kl: Sequence[Tensor | None],
            logits: Tensor,
            first_id: int,
        ) -> Tensor:
            gradient = teacher_logits(logits, first_id)
            student = LogitScale(scale, self._tanh_scale)
            weights = [
                torch.zeros_like(stats[0]) if d is None else labelled.picked(d) for d in d_kl
            ]
            ctx.setup.kernels.kl_bwd(
                logits,
                gradient,
                student,
                teacher.scale,
                stats,
                torch.stack(weights),
                labelled.limit,
            )
            if token_weights.given:
                gradient += of_loss(logits, first_id)
            return gradient

        own = ctx.as_type(_DistillationContext)
        reads: dict[str, Read] = {
            "of_loss": super().block_gradient(ctx),
            "token_weights": ctx.token_weights,
            "stats": own.kl_stats,
            "d_kl": [own.d_kl, own.d_reverse_kl],
            **_reads(ctx),
        }
        return BoundFunction(gradient_of, reads)


def _reads(ctx: HeadContext) -> dict[str, Read]:
    """Returns what both passes read. `teacher_logits` makes a block like the student's."""

    def teacher_logits(
        teacher: Teacher,
        rows: Tensor,
        labelled: LabelledRows,
        like: Tensor,
        first_id: int,
    ) -> Tensor:
        matrix = teacher.matrix.tensor() if isinstance(teacher.matrix, Resident) else teacher.matrix
        assert matrix is not None
        width = like.shape[1]
        block = matrix.narrow(0, first_id - teacher.first_id, width).to(like)
        epilogue = Bias(limit=labelled.matmul_limit)
        return ctx.setup.unbudgeted.matmul(rows, block.T, aligned_rows(like, width), epilogue)

    shared: dict[str, Read] = {"teacher": TEACHER, "labelled": ctx.labelled}
    rows = ctx.as_type(_DistillationContext).teacher_rows
    product = BoundFunction(teacher_logits, {**shared, "rows": rows})
    return {**shared, "teacher_logits": product, "scale": SCALE}
