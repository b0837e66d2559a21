"""The objective of distillation: each row's KL divergence to a teacher's prediction.

The teacher's logits are made beside the student's, a block of this rank's columns at a time, from
its last hidden states and its shard of its head.
"""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..kernels.cross_entropy import LogitScale
from ..kernels.kl_divergence import divergences, merge_kl_stats
from ..kernels.operands import aligned_rows
from ..planning.call import Inputs
from ..planning.op_context import BoundFunction, Buffer, Read
from ..planning.rows import pad_rows
from ..planning.setup import Setup
from ..planning.sublayer import Sources
from .objective import SCALE, HeadContext, LogProbability, OnLogits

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
    kl_stats = Buffer()  # fp32 [4, rows]: of all logits
    kl = Buffer()  # fp32 [rows]: KL(teacher || student)
    d_kl = Buffer()
    reverse_kl = Buffer()
    d_reverse_kl = Buffer()


@dataclass(frozen=True, kw_only=True)
class Distillation(LogProbability):
    """The results of `LogProbability`, and then the KL divergence in each direction."""

    teacher_width: int  # its hidden size, which a graph's buffers depend on

    def sources(self, setup: Setup) -> Sources:
        def teacher(inputs: Inputs) -> Teacher:
            given: Teacher = inputs.for_objective
            return given._replace(hidden=pad_rows(given.hidden.to(setup.dtype), setup.rows))

        return {**super().sources(setup), TEACHER: teacher}

    def outputs(self, ctx: HeadContext) -> list[tuple[str, str]]:
        own = ctx.as_type(_DistillationContext)
        return [*super().outputs(ctx), (own.kl, own.d_kl), (own.reverse_kl, own.d_reverse_kl)]

    def merged(self, stats: Tensor) -> Tensor:
        of_loss = super().merged(stats[:, :-KL_STATS])
        return torch.cat([of_loss, merge_kl_stats(stats[:, -KL_STATS:])])

    def results(self, stats: Tensor, vocabulary: int) -> Sequence[Tensor | None]:
        kl_stats = stats[-KL_STATS:]
        return *super().results(stats[:-KL_STATS], vocabulary), kl_stats, *divergences(kl_stats)

    def result_buffers(self, ctx: HeadContext) -> list[str]:
        own = ctx.as_type(_DistillationContext)
        return [*super().result_buffers(ctx), own.kl_stats, own.kl, own.reverse_kl]

    def block_stats(self, ctx: HeadContext) -> BoundFunction:
        def stats_of(
            of_loss: OnLogits,
            teacher: Teacher,
            scale: float,
            logits: Tensor,
            first_id: int,
        ) -> Tensor:
            theirs = _teacher_logits(ctx, teacher, logits, first_id)
            student = LogitScale(scale, self._tanh_scale)
            kl_stats = ctx.setup.kernels.kl_fwd(logits, theirs, student, teacher.scale)
            return torch.cat([of_loss(logits, first_id), kl_stats])

        reads: dict[str, Read] = {
            "of_loss": super().block_stats(ctx),
            "teacher": TEACHER,
            "scale": SCALE,
        }
        return BoundFunction(stats_of, reads)

    def block_gradient(self, ctx: HeadContext) -> BoundFunction:
        def gradient_of(
            of_loss: OnLogits,
            d_loss: Sequence[Tensor | None],
            teacher: Teacher,
            scale: float,
            stats: Tensor,
            d_kl: Sequence[Tensor | None],
            logits: Tensor,
            first_id: int,
        ) -> Tensor:
            gradient = _teacher_logits(ctx, teacher, logits, first_id)
            student = LogitScale(scale, self._tanh_scale)
            weights = torch.stack([torch.zeros_like(stats[0]) if d is None else d for d in d_kl])
            ctx.setup.kernels.kl_bwd(logits, gradient, student, teacher.scale, stats, weights)
            if any(each is not None for each in d_loss):
                gradient += of_loss(logits, first_id)
            return gradient

        own = ctx.as_type(_DistillationContext)
        reads: dict[str, Read] = {
            "of_loss": super().block_gradient(ctx),
            "d_loss": [ctx.d_result, ctx.d_entropy],
            "teacher": TEACHER,
            "scale": SCALE,
            "stats": own.kl_stats,
            "d_kl": [own.d_kl, own.d_reverse_kl],
        }
        return BoundFunction(gradient_of, reads)


def _teacher_logits(ctx: HeadContext, teacher: Teacher, like: Tensor, first_id: int) -> Tensor:
    """Returns the teacher's block of the logits that `like` is the student's of."""
    matrix = teacher.matrix.tensor() if isinstance(teacher.matrix, Resident) else teacher.matrix
    assert matrix is not None
    width = like.shape[1]
    block = matrix.narrow(0, first_id - teacher.first_id, width).to(like)
    hidden = teacher.hidden[ctx.chunk.rows]
    return ctx.setup.unbudgeted.matmul(hidden, block.T, aligned_rows(like, width))
