"""The ordinary loss of TRL's SFT, with its metrics left on the device until they are logged.

TRL would read each metric between a micro-batch's two passes. It would also sum the tokens'
log-probabilities itself, for which the head makes large logits twice.
"""

from functools import cache
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .host_copies import shows_batches_to_a_user
from .overrides import TESTED

if TYPE_CHECKING:
    from trl import SFTTrainer as Base
else:
    Base = object


@cache
def _is_the_tested_trl() -> bool:
    """Another release may have another loss, or more metrics."""
    return version("trl").startswith(f"{TESTED['trl']}.")


class SftLoss(Base):
    """The part of `TrainerMixin` that stands in for SFT's `compute_loss` while training.

    State:
        _metric_sums    Over the micro-batches that TRL has not been told of: the tokens, and the
                        means of the entropy, the accuracy and the balancing loss.
        _metric_count   How many those are.
    """

    _metric_sums: Tensor | None = None
    _metric_count = 0

    def compute_loss(self, model: Any, inputs: Any, *positional: Any, **named: Any) -> Any:
        as_the_loop_calls = not positional and named.keys() == {"num_items_in_batch"}
        if as_the_loop_calls and self._has_the_ordinary_loss(inputs):
            return self._ordinary_loss(model, inputs, **named)
        self._hand_over_metrics()
        return super().compute_loss(model, inputs, *positional, **named)

    def log(self, *positional: Any, **named: Any) -> None:
        self._hand_over_metrics()
        super().log(*positional, **named)

    def _has_the_ordinary_loss(self, inputs: Any) -> bool:
        return (
            # Some of TRL's own trainers are built on SFT's, with another loss.
            super().compute_loss.__module__ == "trl.trainer.sft_trainer"
            and _is_the_tested_trl()
            and self.model.training
            and self.args.loss_type == "nll"
            and self.compute_loss_func is None
            and self.label_smoother is None
            and not shows_batches_to_a_user(self)
            and "labels" in inputs
            and ("attention_mask" in inputs or "position_ids" in inputs)
        )

    def _ordinary_loss(self, model: Any, inputs: Any, num_items_in_batch: Any) -> Tensor:
        options = {"output_router_logits": True} if self.aux_loss_enabled else {}
        output = model(**{**inputs, **options, "use_cache": False}, _details=True)
        labelled = output.predicted_tokens().sum()
        self._add_metrics(inputs, output, labelled)

        if num_items_in_batch is None:
            loss = output.own_loss / labelled.clamp(min=1)
            micro_batches = 1  # The trainer divides by them.
        else:
            loss = output.own_loss / torch.as_tensor(num_items_in_batch).clamp(min=1)
            micro_batches = self.current_gradient_accumulation_steps
            if self.args.average_tokens_across_devices:
                loss = loss * self.accelerator.num_processes
        if self.aux_loss_enabled:
            loss = loss + self.router_aux_loss_coef / micro_batches * output.aux_loss
        return loss

    @torch.no_grad()
    def _add_metrics(self, inputs: Any, output: Any, labelled: Tensor) -> None:
        if "attention_mask" in inputs:
            tokens = inputs["attention_mask"].sum()
        else:
            tokens = torch.full_like(labelled, inputs["position_ids"].numel())
        entropy = output.token_entropy.sum()
        correct = (output.token_details()[0] == 1).sum()
        aux_loss = output.aux_loss if self.aux_loss_enabled else torch.zeros_like(entropy)
        own = [each.double() for each in (labelled, tokens, entropy, correct, aux_loss)]

        by_replica = self.accelerator.gather_for_metrics(torch.stack(own)[None])
        labelled, tokens, entropy, correct, aux_loss = by_replica.sum(0)
        count = labelled.clamp(min=1)
        found = torch.stack([tokens, entropy / count, correct / count, aux_loss / len(by_replica)])
        self._metric_sums = found if self._metric_sums is None else self._metric_sums + found
        self._metric_count += 1

    def _hand_over_metrics(self) -> None:
        """Waits for the sums, and adds them to the lists that TRL averages."""
        if self._metric_sums is None:
            return
        tokens, entropy, accuracy, aux_loss = self._metric_sums.tolist()
        count = self._metric_count
        self._metric_sums = None
        self._metric_count = 0

        metrics = self._metrics["train"]
        metrics["entropy"] += [entropy / count] * count
        metrics["mean_token_accuracy"] += [accuracy / count] * count
        self._total_train_tokens += round(tokens)
        metrics["num_tokens"] = [self._total_train_tokens]
        if self.aux_loss_enabled:
            metrics["aux_loss"] += [aux_loss / count] * count
