"""Balancing the experts by their selection bias, under a trainer."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..models.output import Output

if TYPE_CHECKING:
    from transformers import Trainer as Base
else:
    Base = object


class SelectionBias(Base):
    """The part of `TrainerMixin` that updates the biases after a step's last backward pass.

    State:
        selection_bias_rate  How far a step moves them. With 0 they stay as they are.
        _expert_counts       This replica's, from each of the step's calls that has gradients.
                             None outlasts a step, so a checkpoint has nothing to store.
    """

    selection_bias_rate = 0.0
    _expert_counts: tuple[Tensor, ...] = ()

    def train(self, *positional: Any, **named: Any) -> Any:
        self._expert_counts = ()  # An error may have ended an earlier run within a step.
        return super().train(*positional, **named)

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        if not self.selection_bias_rate:
            return super().training_step(model, inputs, num_items_in_batch)
        with self.model.register_forward_hook(self._count_choices):
            loss = super().training_step(model, inputs, num_items_in_batch)
        if self.accelerator.sync_gradients:
            counts = torch.stack(self._expert_counts).sum(0)
            self._expert_counts = ()
            self.model.update_selection_bias(counts, self.selection_bias_rate)
        return loss

    def _count_choices(self, model: Any, inputs: Any, output: Output) -> None:
        if not torch.is_grad_enabled():  # It is DPO's reference, or a pass for metrics.
            return
        counts = output.own_expert_counts()
        part = self.accelerator.current.part
        is_filler = part is not None and part.filler
        self._expert_counts += (torch.zeros_like(counts) if is_filler else counts,)
