"""A call with a teacher: what the student's head needs of it, and the call's further results."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ..nn.blockwise import BlockwiseProjection
from ..nn.distillation import Resident, Teacher
from ..nn.lm_head import LMHead
from ..nn.nf4 import Nf4Head
from ..sharding.nf4_shard import nf4_shard_of
from ..sharding.record import owner_of
from ..sharding.sharded_tensor import local_of, tp_shard
from ..sharding.weight_ring import RingBucket
from .decoder import Tokens
from .model import Model
from .modes import without_dropout
from .output import Output


@dataclass(frozen=True)
class TeacherPass:
    """A teacher's pass over a batch, short of its logits."""

    head: LMHead
    hidden: Tensor  # [batch, sequence, the teacher's hidden size]
    matrix: Tensor  # this rank's rows of its head
    resident: bool  # whether that is the teacher's own memory, and not a copy for this call

    @classmethod
    def of(cls, teacher: Any, student: Model, **inputs: Any) -> "TeacherPass":
        _check_teacher(teacher, student)
        with torch.no_grad(), without_dropout(teacher):
            hidden = teacher(**inputs, output_logits=False).last_hidden_state
            return cls(teacher.decoder.head, hidden, *_head_matrix(teacher))

    def added_to(self, tokens: Tokens) -> Tokens:
        inputs = tokens.inputs
        teacher = Teacher(
            hidden=inputs.rows.take(self.hidden),
            matrix=Resident(self.matrix) if self.resident else self.matrix,
            first_id=self.head.own.start,
            scale=self.head.logit_scale(inputs.temperature),
        )
        return tokens._replace(inputs=replace(inputs, for_objective=teacher))

    def keep_for_backward(self, result: Tensor) -> None:
        """Keeps the matrix, from which the backward pass makes the teacher's logits again."""
        matrix = self.matrix
        weight = self.head.weight if self.resident else matrix
        version = weight._version

        def check(_: Any, kept: Tensor = matrix) -> None:
            if weight._version != version:
                raise RuntimeError(
                    "the teacher's head was modified between this forward pass and its backward "
                    "pass; call backward() first"
                )

        if result.grad_fn is not None:
            result.grad_fn.register_prehook(check)


class DistillationOutput(Output):
    """The `Output` of a call with a teacher, whose `loss` is the mean of `token_kl`."""

    @cached_property
    def token_kl(self) -> Tensor:
        """KL(teacher || student) of each label's prediction, laid out like `token_logprobs`."""
        return self._at_labels(self._per_token[-2])

    @cached_property
    def token_reverse_kl(self) -> Tensor:
        """KL(student || teacher), likewise."""
        return self._at_labels(self._per_token[-1])

    def __iter__(self) -> Iterator[str]:
        yield from super().__iter__()
        yield from ("token_kl", "token_reverse_kl")


def _check_teacher(teacher: Any, student: Model) -> None:
    if not (isinstance(teacher, Model) and isinstance(teacher.decoder.head, LMHead)):
        raise TypeError(
            f"teacher is a {type(teacher).__name__}; load a language model with dt.from_pretrained"
        )
    if teacher.ranks.tp.group is not student.ranks.tp.group:
        raise ValueError("the teacher is on another mesh; load it on the student's")
    if teacher.vocab_size != student.vocab_size:
        raise ValueError(
            f"the teacher has {teacher.vocab_size} tokens and the student {student.vocab_size}; if "
            "they share a tokenizer and differ only in padding, call "
            f"teacher.resize_token_embeddings({student.vocab_size})"
        )


def _head_matrix(teacher: Model) -> tuple[Tensor, bool]:
    """Returns this rank's rows of the head as the teacher's calls use it, and if they stay put."""
    engine = teacher.engine
    head = teacher.decoder.head
    kind = type(head.projections["logits"])
    if kind not in (BlockwiseProjection, Nf4Head):
        raise TypeError(f"a teacher's head must be a plain matrix, and this is a {kind.__name__}")
    weight = head.weight
    if not engine.adapter_enabled:
        original = engine.adapter_parameters.get(weight)
        weight = weight if original is None else original
    elif head.chosen is not None and head.token_rows is not None:
        return head.chosen.replaced(tp_shard(weight), tp_shard(head.token_rows)), False
    if nf4_shard_of(weight) or isinstance(owner_of(weight), RingBucket):
        return tp_shard(weight), False
    return local_of(weight), True
