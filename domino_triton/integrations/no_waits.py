"""Lets the host run ahead of the device in a trainer's loop."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ..planning.batch import to_device

if TYPE_CHECKING:
    from transformers import Trainer as Base
else:
    Base = object

SEE_THE_BATCH = ("get_batch_samples", "training_step", "_prepare_inputs", "compute_loss")
KNOWN_PACKAGES = ("domino_triton", "transformers", "trl")


def shows_batches_to_a_user(trainer: Any) -> bool:
    """Whether a user's code gets a batch before the model, and may change it past all notice."""
    kinds = type(trainer).__mro__
    users = [kind for kind in kinds if kind.__module__.partition(".")[0] not in KNOWN_PACKAGES]
    return any(name in vars(each) for each in [trainer, *users] for name in SEE_THE_BATCH)


class HostCopies:
    """Remembers the host's copy of each tensor in a batch, from which the model reads it freely.

    The trainer gets the batch on the device, as it expects. A write through `.data` would not
    show, so this serves only where no user's code comes between.
    """

    def __init__(self) -> None:
        self._copies = WeakIdKeyDictionary()  # of each device tensor: its version, and the copy

    def send(self, tensor: Tensor, device: torch.device) -> Tensor:
        if not tensor.is_cpu or device.type != "cuda":
            return tensor
        pinned = tensor.contiguous().pin_memory()
        sent = to_device(pinned, device)
        self._copies[sent] = (sent._version, pinned)
        return sent

    def original(self, value: Any) -> Any:
        """Returns the host's copy of a tensor that has not changed, and any other value itself."""
        if not isinstance(value, Tensor) or value not in self._copies:
            return value
        version, on_host = self._copies[value]
        return on_host if value._version == version else value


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
