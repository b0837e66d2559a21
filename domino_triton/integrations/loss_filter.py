"""A trainer's filter for losses that are not finite, with no wait on the host."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

if TYPE_CHECKING:
    from transformers import Trainer as Base
else:
    Base = object


class LossFilter(Base):
    """The part of `TrainerMixin` that does `logging_nan_inf_filter` on the device.

    The trainer would ask the host after every micro-batch whether its loss is finite. So the
    setting is off from the end of `training_step` to the next method that the loop calls.

    State:
        _sum_before  For that time, the sum of the losses before this one.
    """

    _sum_before: Tensor | None = None

    def train(self, *positional: Any, **named: Any) -> Any:
        try:
            return super().train(*positional, **named)
        finally:
            self._end_filtering()

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        loss = super().training_step(model, inputs, num_items_in_batch)
        if self.is_in_train and self.args.logging_nan_inf_filter:
            self._sum_before = self._tr_loss.clone()
            self.args.logging_nan_inf_filter = False
        return loss

    def _track_num_input_tokens(self, inputs: Any) -> None:
        before = self._sum_before
        if before is not None:
            steps = 1 + self.state.global_step - self._globalstep_last_logged
            total = self._tr_loss
            torch.where(total.isfinite(), total, before + before / steps, out=total)
        self._end_filtering()
        super()._track_num_input_tokens(inputs)

    def _end_filtering(self) -> None:
        if self._sum_before is not None:
            self._sum_before = None
            self.args.logging_nan_inf_filter = True
