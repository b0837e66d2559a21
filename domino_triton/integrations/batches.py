"""How a trainer takes its batches: what each counts for, and where in the data a resumed run goes on."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import islice
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from transformers.trainer_utils import has_length

from ..sharding.consistency import Activity, require_replicas
from .current import Share
from .progress import TRAINER_STATE, Progress, host_random_state, set_host_random_state

if TYPE_CHECKING:
    from transformers import Trainer as Base
else:
    Base = object


def _place_in_stream(epoch: float, max_steps: int, accumulation: int) -> tuple[int, int]:
    """The pass that a saved step belongs to, and how many batches of it were done.

    With no length to go by, the trainer counts `epoch` as the pass plus its steps so far over `max_steps`.
    """
    finished = max(math.ceil(epoch) - 1, 0)
    steps = math.ceil(
        round((epoch - finished) * max_steps, 4)
    )  # The pass's last step may have had fewer batches.
    return finished, steps * accumulation


def _without_labels(batch: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: torch.full_like(value, -100) if name == "labels" else value
        for name, value in batch.items()
    }


class Batches(Base):
    _progress = Progress()  # of the epoch under way
    _resumed: Progress | None = None  # of the checkpoint, until its epoch has been taken up
    _to_skip = 0  # batches at the start of the next epoch
    _endless = False  # The training data has no length.
    _epoch_iterator: Iterator[Any] | None = None
    _shares: Mapping[int, Share | None] = {}  # of this step's batches, by their identity

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        self._endless = not has_length(dataloader)
        return super().set_initial_training_values(args, dataloader)

    def _init_training_state(
        self,
        max_steps: int,
        num_update_steps_per_epoch: int,
        num_train_epochs: int,
        resume_from_checkpoint: str | None,
        trial: Any,
    ) -> tuple[int, int]:
        """The trainer takes a stream for one long epoch, and so would lose its place after the first pass."""
        epochs, batches = super()._init_training_state(
            max_steps, num_update_steps_per_epoch, num_train_epochs, resume_from_checkpoint, trial
        )
        self._progress = Progress()
        self._resumed = None
        self._to_skip = 0
        if resume_from_checkpoint is None or self.args.ignore_data_skip:
            return epochs, batches
        progress = Progress.read(resume_from_checkpoint)
        if self._endless:
            saved = type(self.state).load_from_json(f"{resume_from_checkpoint}/{TRAINER_STATE}")
            epochs, batches = _place_in_stream(
                saved.epoch, saved.max_steps, self.args.gradient_accumulation_steps
            )
            if progress.epoch_is_over:
                return epochs + 1, 0
        if batches:
            self._resumed = progress
        return epochs, batches

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        """A stream has to be read up to its place, which `get_batch_samples` does."""
        if not isinstance(getattr(dataloader, "dataset", None), torch.utils.data.IterableDataset):
            return super().get_resumed_dataloader(dataloader, num_batches)
        self._to_skip = num_batches
        return dataloader

    def _begin_epoch(self, batches: Iterator[Any]) -> None:
        """Data may be shuffled by the global generators, so a resumed epoch finds them as it did the first time."""
        self._epoch_iterator = batches
        if self._resumed is not None and self._resumed.random is not None:
            set_host_random_state(self._resumed.random)
            torch.set_rng_state(torch.tensor(self._resumed.random["torch"], dtype=torch.uint8))
        self._resumed = None
        self._progress = Progress(
            random=host_random_state() | {"torch": torch.get_rng_state().tolist()}
        )
        if self._to_skip:
            for _ in islice(batches, self._to_skip):
                pass
            self._to_skip = 0
            self._load_rng_state(None)

    def get_batch_samples(
        self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device
    ) -> tuple[list[Any], Any]:
        if epoch_iterator is not self._epoch_iterator:
            self._begin_epoch(epoch_iterator)
        current = self.accelerator.current
        current.share = None
        taken = [(batch, current.share) for batch in islice(epoch_iterator, num_batches)]
        current.share = None
        self._shares = {id(batch): share for batch, share in taken}
        self._progress = replace(self._progress, epoch_is_over=not taken)
        if taken:  # Labels are counted over dp next, which a replica in a call of its own would take for its answer.
            require_replicas(self.model.ranks.dp, self.model.device, Activity.TRAINER)
        counted = [
            _without_labels(batch) if share and share.filler else batch for batch, share in taken
        ]
        _, labels = super().get_batch_samples(iter(counted), len(counted), device)
        return [batch for batch, _ in taken], labels

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        current = self.accelerator.current
        share = self._shares.get(id(inputs))
        weight = 1.0
        if share is not None:
            self.accelerator.require_one_stream(share)
            summed = self.accelerator.summed and num_items_in_batch is not None
            weight = share.weight(summed and self.loss_is_scaled_for_ga is not False)
        current.share = share
        current.weight = weight
        current.micro_batches = max(len(self._shares), 1)
        try:
            return super().training_step(model, inputs, num_items_in_batch) * weight
        finally:
            current.share = None
            current.weight = 1.0
            current.micro_batches = 1

    def evaluation_loop(self, *positional: Any, **named: Any) -> Any:
        self.accelerator.current.share = None  # Someone may have left a stream half read.
        return super().evaluation_loop(*positional, **named)
