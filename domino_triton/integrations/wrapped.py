"""The model as a trainer calls it, standing where DDP's wrapper would."""

from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from transformers.utils import ModelOutput

from ..models.model import Model
from ..planning.batch import NO_LABEL
from .batches import CurrentBatch, countable_labels, is_language_model
from .host_copies import on_host

# Collators add these beside position_ids, which say the same.
PACKING = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")


@dataclass
class Scores(ModelOutput):
    """A score head's output, with only the keys that a trainer should take for predictions.

    Any other attribute, such as `last_hidden_state`, is that of the model's own output, `whole`.
    """

    loss: Tensor | None = None
    logits: Tensor | None = None  # [batch, num_labels]

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "whole"), name)


class Wrapped:
    """Calls a model under autocast to `dtype`, and gives this replica's own loss.

    The model's loss is over all replicas, but a trainer averages over them itself. With `summed`, a
    trainer that gives `num_items_in_batch` takes the loss for this replica's term of a sum. Any
    other attribute is the model's.
    """

    def __init__(
        self,
        module: Model,
        dtype: torch.dtype | None,
        summed: bool = False,
        current: CurrentBatch | None = None,
    ) -> None:
        self.module = module
        self.autocast_dtype = dtype
        self.summed = summed
        self.current = current or CurrentBatch()

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "module"), name)

    def __call__(self, *positional: Any, num_items_in_batch: Any = None, **inputs: Any) -> Any:
        if inputs.get("position_ids") is not None:
            inputs = {name: value for name, value in inputs.items() if name not in PACKING}
        if is_language_model(self.module):
            return self._predict_tokens(positional, inputs, num_items_in_batch)
        return self._score_sequences(positional, inputs, num_items_in_batch)

    forward = __call__

    def _run(self, *positional: Any, **inputs: Any) -> Any:
        positional = tuple(map(on_host, positional))
        inputs = {name: on_host(value) for name, value in inputs.items()}
        enabled = self.autocast_dtype is not None
        with torch.autocast(self.module.device.type, self.autocast_dtype, enabled=enabled):
            output = self.module(*positional, **inputs)
        if enabled and output.logits is not None:
            output.logits = output.logits.float()
        return output

    def _score_sequences(
        self,
        positional: tuple[Any, ...],
        inputs: dict[str, Any],
        num_items_in_batch: Any,
    ) -> Scores:
        """Unlike transformers' classifiers, divides the loss by `num_items_in_batch`.

        Theirs ignore it, though the trainer relies on them, so their loss and gradients grow with
        the number of micro-batches and replicas.
        """
        inputs.pop("margin", None)  # RewardTrainer hands over its whole batch.
        output = self._run(*positional, **inputs)
        loss = None
        if output.loss is not None:
            model: Any = self.module
            labels = positional[3] if len(positional) > 3 else inputs["labels"]
            count = num_items_in_batch
            if count is None:
                count = (countable_labels(model, labels) != NO_LABEL).sum()
            # The count is of single labels, and a sequence's loss is a mean over its labels.
            labels_per_sequence = labels.numel() // len(labels)
            total = model.sequence_losses(output.logits, labels).sum() * labels_per_sequence
            loss = total / model.decoder.divisor(count)
            loss = loss.masked_fill(output.loss.isnan(), torch.nan)  # as after a refused batch
        scores = Scores(loss=loss, logits=output.logits)
        scores.whole = output
        return scores

    def _predict_tokens(
        self,
        positional: tuple[Any, ...],
        inputs: dict[str, Any],
        num_items_in_batch: Any,
    ) -> Any:
        for_trl = inputs.pop("fused_lm_head", False)
        details = inputs.pop("_details", for_trl)
        if self.module.decoder.has_experts and not positional and inputs.get("labels") is not None:
            inputs["attention_mask"] = self._balancing_mask(inputs)
        if len(positional) > 3 or inputs.get("labels") is not None:
            inputs["num_items_in_batch"] = 1  # So that `own_loss` is the sum.
        output = self._run(*positional, **inputs, _details=details)
        if output.loss is not None:
            output.loss = self._token_loss(output, num_items_in_batch)
        return _as_trl_reads_it(output, details) if for_trl else output

    def _token_loss(self, output: Any, num_items_in_batch: Any) -> Tensor:
        if num_items_in_batch is None:
            count = output.predicted_tokens().sum()
            terms = 1
        else:
            count = torch.as_tensor(num_items_in_batch)
            # The trainer adds up this many losses, and the balancing loss is a mean already.
            terms = self.current.micro_batches * (self.module.ranks.dp.size if self.summed else 1)
        loss = output.own_loss / count.clamp(min=1)
        if "aux_loss" in output:
            loss = loss + self.module.config.router_aux_loss_coef / terms * output.aux_loss
        return loss

    def _balancing_mask(self, inputs: dict[str, Any]) -> Tensor | None:
        """Returns which tokens the experts' balancing loss counts."""
        ids = inputs["input_ids"]
        part = self.current.part
        if part is not None and part.filler:
            return torch.zeros_like(ids)
        mask = inputs.get("attention_mask")
        pad_token_id = self.module.config.pad_token_id
        if mask is None and inputs.get("position_ids") is not None and pad_token_id is not None:
            return _mask_of_packed(ids, inputs["position_ids"], inputs["labels"], pad_token_id)
        return mask


def _mask_of_packed(ids: Tensor, positions: Tensor, labels: Tensor, pad_token_id: int) -> Tensor:
    """Finds the padding of packed sequences: a last document of pad tokens without labels."""
    blank = (ids == pad_token_id) & (labels == NO_LABEL)
    trailing = blank.flip(1).cumprod(1).flip(1).bool()
    return (trailing & (positions == 0)).cumsum(1) == 0


def _as_trl_reads_it(output: Any, details: bool) -> SimpleNamespace:
    """Returns the results for each token as TRL's `fused_lm_head` does, [batch, sequence - 1]."""
    results = SimpleNamespace(
        loss=output.loss,
        aux_loss=output.aux_loss,
        log_probs=output.token_logprobs[:, 1:],
        entropy=output.token_entropy[:, 1:],
        label_mask=output.predicted_tokens()[:, 1:],
    )
    if details:
        likeliest, mean, squares = (each[:, 1:] for each in output.token_details())
        results.is_top1 = likeliest == 1
        results.mean_logits = mean
        results.log_sum_sq_probs = squares
    return results
