"""Balancing the experts by their selection bias, under a trainer."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from ..models.output import Output
from ..training.optimizer import ShardedOptimizer

if TYPE_CHECKING:
    from transformers import Trainer as Base
else:
    Base = object


class SelectionBias(Base):
    """The part of `TrainerMixin` that updates the biases after each step of the optimizer.

    State:
        selection_bias_rate  How far a step moves them. With 0 they stay as they are.
        _expert_counts       This replica's, from each of the step's calls that has gradients.
                             None outlasts a step, so a checkpoint has nothing to store.
        _after_step          The hook on the optimizer, from a run's first step to its end.
    """

    selection_bias_rate = 0.0
    _expert_counts: tuple[Tensor, ...] = ()
    _after_step: RemovableHandle | None = None

    def train(self, *positional: Any, **named: Any) -> Any:
        try:
            return super().train(*positional, **named)
        finally:
            if self._after_step is not None:
                self._after_step.remove()
            self._after_step = None
            self._expert_counts = ()  # An error may have ended the run within a step.

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        if not self.selection_bias_rate:
            return super().training_step(model, inputs, num_items_in_batch)
        if self._after_step is None:
            self._after_step = self.optimizer.register_step_post_hook(self._update_biases)
        with self.model.register_forward_hook(self._count_choices):
            return super().training_step(model, inputs, num_items_in_batch)

    def _update_biases(self, optimizer: Any, *arguments: Any) -> None:
        counts = torch.stack(self._expert_counts).sum(0)
        self._expert_counts = ()
        if isinstance(optimizer, ShardedOptimizer):  # Equal counts leave the biases alone.
            counts = counts.masked_fill(optimizer.skipped, 0)
        self.model.update_selection_bias(counts, self.selection_bias_rate)

    def _count_choices(self, model: Any, inputs: Any, output: Output) -> None:
        if not torch.is_grad_enabled():  # It is DPO's reference, or a pass for metrics.
            return
        counts = output.own_expert_counts()
        part = self.accelerator.current.part
        is_filler = part is not None and part.filler
        self._expert_counts += (torch.zeros_like(counts) if is_filler else counts,)
