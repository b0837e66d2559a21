"""The score head: a few numbers for each sequence, as classifiers and reward models have.

It follows transformers' `...ForSequenceClassification` classes in its pooling and its losses.
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..nn.balance import expert_usage
from ..nn.hidden_states import hidden_buffer, hidden_ops, plus_hidden_gradient, whole_hidden
from ..nn.matrix_view import MatrixView
from ..nn.projection import Multiply, Projecting, Projection
from ..planning.batch import NO_LABEL, Batch, to_device
from ..planning.op_context import Buffer, OpContext, PartialGradient
from ..planning.sublayer import check_sizes
from ..scheduler.plan import Op
from ..sharding.consistency import digest
from ..sharding.device_errors import LARGEST, ErrorKind, Messages
from ..sharding.factory import ParameterFactory
from .decoder import check_ids, check_unsupported
from .families import family_of
from .family import Block, Family, Setting
from .model import Model
from .output import Output
from .token_reader import BatchTensors

REGRESSION = "regression"
SINGLE_LABEL = "single_label_classification"
MULTI_LABEL = "multi_label_classification"


class ScoreContext(OpContext):
    scores = Buffer()  # [rows, labels]
    d_scores = Buffer()  # [rows, labels]
    own_d_scores = Buffer()  # this rank's term of it
    d_hidden = Buffer()  # [rows, hidden]


class ScoreHead(Projecting[ScoreContext]):
    """The last sublayer. Returns every token's scores, and its input after the final norm.

    The matrix is tiny, so every tp rank holds all of it and computes the same scores. The plan
    sums gradients over tp, so only the first rank passes them on.
    """

    context_type = ScoreContext

    def __init__(self, hidden: int, size: int, norm: str, eps: float) -> None:
        super().__init__(hidden, norm=norm, eps=eps)
        check_sizes(size=size)
        self.size = size

    def bind(self, factory: ParameterFactory) -> None:
        super().bind(factory)
        rows = factory.whole("weight", self.size)
        self.weight = factory.matrix([rows], self.hidden, replicated=True)
        self.projections = {"score": Projection(self, "weight")}

    def outputs(self, ctx: ScoreContext) -> list[tuple[str, str]]:
        return [(ctx.scores, ctx.d_scores), (hidden_buffer(ctx), ctx.d_hidden)]

    def outer_ops(self, ctx: ScoreContext) -> list[Op]:
        def project(multiply: Multiply) -> Tensor:
            return multiply(ctx.empty(self.size))

        product = self.projections["score"].forward(ctx, ctx.normed)
        scores = ctx.op("scores", project, multiply=product, writes=[ctx.scores])
        return [*product.prerequisites, scores, *hidden_ops(ctx)]

    def backward_ops(self, ctx: ScoreContext) -> list[Op]:
        first_rank = ctx.setup.tp.rank == 0

        def own_term(d_scores: Tensor | None) -> Tensor:
            if first_rank and d_scores is not None:
                return d_scores
            return ctx.empty(self.size).zero_()

        def project(multiply: Multiply, d_hidden: Tensor | None) -> Tensor:
            return plus_hidden_gradient(ctx, multiply(ctx.empty(self.hidden)), d_hidden)

        product = self.projections["score"].input_gradient(ctx, ctx.own_d_scores)
        return [
            ctx.op("score gradient", own_term, d_scores=ctx.d_scores, writes=[ctx.own_d_scores]),
            *product.prerequisites,
            ctx.op(
                "input gradient",
                project,
                multiply=product,
                d_hidden=ctx.d_hidden,
                writes=ctx.d_normed,
            ),
        ]

    def weight_gradients(self, ctx: ScoreContext) -> list[PartialGradient]:
        return self.projections["score"].weight_gradients(ctx, dy=ctx.own_d_scores, x=ctx.normed)


class SequenceClassifier(Model):
    """A decoder whose head gives `config.num_labels` scores for each sequence."""

    chosen_by = "num_labels"

    @classmethod
    def family_of(cls, config: Any) -> Family:
        from transformers.models.auto.modeling_auto import (
            MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES as ARCHITECTURES,
        )

        if config.model_type not in ARCHITECTURES:
            raise ValueError(
                f"num_labels asks for a score head, which transformers' {config.model_type} lacks, "
                "so no export would load; attach a module of your own to the language model"
            )
        return family_of(config).but(
            ARCHITECTURES[config.model_type],
            head=Block(ScoreHead, "head", {"size": Setting("num_labels")}),
            names={"head": "score"},
            vocabulary_head=False,
            task_type="SEQ_CLS",
        )

    @classmethod
    def error_messages(cls, config: Any) -> Messages:
        message = (
            f"label {{}} is outside this model's {config.num_labels} classes; "
            "-100 marks a sequence with no label"
        )
        return {ErrorKind.LABEL: message.format}

    @property
    def score(self) -> nn.Module:
        """The head's matrix without the final norm, under transformers' name for it."""
        return MatrixView(self.decoder.head)

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        labels: Tensor | None = None,
        num_items_in_batch: Tensor | int | None = None,
        *,
        dropout_key: Tensor | int | None = None,
        first_row: Tensor | int | None = None,
        use_cache: bool | None = None,
        return_dict: bool | None = None,
        token_type_ids: Tensor | None = None,
        mm_token_type_ids: Tensor | None = None,
    ) -> Output:
        """Gives `logits`, [batch, num_labels], from each sequence's last token that is not padding.

        With labels it also gives the loss that `config.problem_type` names: the mean over the
        labelled sequences of all dp ranks, or their sum divided by `num_items_in_batch`.
        """
        check_ids("input_ids", input_ids, input_ids.shape)
        check_unsupported(use_cache, return_dict)
        if labels is None and num_items_in_batch is not None:
            raise ValueError("num_items_in_batch divides the loss, so it needs labels")
        if len(input_ids) > 1 and attention_mask is None and self.config.pad_token_id is None:
            raise ValueError(
                "nothing says where the sequences of this batch end; "
                "give an attention_mask, or set config.pad_token_id"
            )

        decoder = self.decoder
        error = None
        label_digest: Tensor | int = 0
        label_count = None
        if labels is not None:
            labels = self._read_labels(labels, len(input_ids))
            error, label_count = self._check_labels(labels)
            label_digest = digest(labels.float().view(torch.int32).long())
        given = BatchTensors(
            input_ids=input_ids,
            attention_mask=attention_mask,
            position_ids=position_ids,
            token_type_ids=token_type_ids,
            mm_token_type_ids=mm_token_type_ids,
        )
        tokens = decoder.read_tokens(
            given,
            error=error,
            digest=label_digest,
            share_prompts=True,
            dropout_key=dropout_key,
            first_row=first_row,
        )
        results = decoder.run(tokens, label_count)

        rows = tokens.inputs.rows
        scores, hidden = results.outputs
        logits = self._pool(rows.put_back(scores), tokens.ids, rows.batch)
        own_usage = expert_usage(results.side_outputs) if results.side_outputs else None
        usage = own_usage
        loss = None
        if labels is not None:
            count = results.label_count if num_items_in_batch is None else num_items_in_batch
            own = self.sequence_losses(logits, labels).sum() / decoder.divisor(count)
            loss = decoder.sum_over_replicas(own, results.error)
            if usage is not None:
                usage = decoder.sum_over_replicas(usage, results.error)
        return Output(
            rows=rows,
            hidden=partial(whole_hidden, hidden, len(scores[0]), self.ranks),
            loss=loss,
            logits=logits,
            usage=usage,
            own_usage=own_usage,
        )

    def sequence_losses(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Returns each sequence's loss, [batch] in fp32. It is 0 for one without a label."""
        logits = logits.float()
        labels = self._read_labels(labels, len(logits))
        if self.config.problem_type == REGRESSION:
            return F.mse_loss(logits, labels, reduction="none").mean(1)
        if self.config.problem_type == MULTI_LABEL:
            return F.binary_cross_entropy_with_logits(logits, labels, reduction="none").mean(1)
        # A label outside the classes is reported by the engine, and must not trip an assertion.
        classes = labels.clamp(0, self.config.num_labels - 1)
        return F.cross_entropy(logits, classes, reduction="none").where(labels != NO_LABEL, 0)

    def _pool(self, scores: Tensor, input_ids: Tensor, batch: Batch) -> Tensor:
        """From [batch, sequence, labels] to [batch, labels]."""
        candidates = batch.real
        if self.config.pad_token_id is not None:
            candidates = candidates & (input_ids != self.config.pad_token_id)
        index = torch.arange(scores.shape[1], device=scores.device)
        last = index.where(candidates, 0).amax(1)
        return scores.take_along_dim(last[:, None, None], 1).squeeze(1)

    def _read_labels(self, labels: Tensor, sequences: int) -> Tensor:
        """Returns classes as int64 [batch], and any other labels as fp32 [batch, num_labels].

        As in transformers, the first labels settle `config.problem_type` if it is None.
        """
        config = self.config
        problem = config.problem_type
        if problem is None and config.num_labels == 1:
            problem = REGRESSION
        elif problem is None:
            problem = SINGLE_LABEL if labels.dtype in (torch.long, torch.int) else MULTI_LABEL

        width = 1 if problem == SINGLE_LABEL else config.num_labels
        shapes = [(sequences,), (sequences, 1)] if width == 1 else [(sequences, width)]
        if labels.shape not in shapes or (problem == SINGLE_LABEL and labels.is_floating_point()):
            kind = "integers" if problem == SINGLE_LABEL else "numbers"
            raise ValueError(
                f"labels is {labels.dtype} {list(labels.shape)}; for {problem} with "
                f"num_labels={config.num_labels} it must be {kind}, {list(shapes[0])}"
            )
        config.problem_type = problem
        labels = to_device(labels, self.ranks.device)
        if problem == SINGLE_LABEL:
            return labels.long().reshape(sequences)
        return labels.float().reshape(sequences, width)

    def _check_labels(self, labels: Tensor) -> tuple[Tensor | None, Tensor]:
        """Returns the error code of a label outside the classes, and how many labels there are."""
        if self.config.problem_type != SINGLE_LABEL:
            return None, labels.new_full((), len(labels), dtype=torch.long)
        labelled = labels != NO_LABEL
        outside = labelled & ((labels < 0) | (labels >= self.config.num_labels))
        codes = labels.clamp(-LARGEST, LARGEST) + ErrorKind.LABEL.code
        return codes.where(outside, 0).max(), labelled.sum()
