"""How a trainer takes its batches: what each counts for, and where a resumed run goes on."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import islice
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from transformers.trainer_utils import has_length

from ..models.model import Model
from ..sharding.consistency import Activity, require_replicas
from .checkpoint_folders import TRAINER_STATE, Progress, host_random_state, set_host_random_state
from .host_copies import shows_batches_to_a_user
from .text_only import refusing_together

if TYPE_CHECKING:
    from transformers import Trainer as Base
else:
    Base = object


@dataclass(frozen=True, kw_only=True)
class BatchPart:
    """A replica's part of one global batch, from a loader of loaders.py.

    The last batch may be `short`, and may leave a replica no samples. That one still has to take
    part in the collectives, so it gets another's sample as filler, which counts for nothing.
    """

    counts: tuple[int, ...]  # of each replica's samples
    rank: int
    short: bool
    digest: int | None = None  # of the global batch, where each replica has read it from a stream
    last: bool = False  # of its pass over the data

    @property
    def filler(self) -> bool:
        return self.counts[self.rank] == 0

    @property
    def start(self) -> int:
        """The index of this replica's first sample in the global batch."""
        return sum(self.counts[: self.rank])

    def weight(self, summed: bool) -> float:
        """Returns what this replica's loss counts for in the mean over replicas.

        A `summed` loss is already divided by all replicas' labels. Any other is taken for a mean
        over its own samples.
        """
        if summed:
            return 0.0 if self.filler else 1.0
        return self.counts[self.rank] * len(self.counts) / sum(self.counts)


@dataclass(kw_only=True)
class CurrentBatch:
    """What a trainer, its accelerator and its wrapped model all know of the batch in hand."""

    part: BatchPart | None = None  # None where accelerate divides the data
    micro_batches: int = 1  # in this step
    weight: float = 1.0  # of this replica's loss
    # These two tell `gather_for_metrics` what it is given in a short batch.
    loss_is_next: bool = False  # the batch's loss, repeated as often as a full batch has samples
    scalars_are_means: bool = False  # each floating-point scalar, over this replica's samples


def is_language_model(model: Model) -> bool:
    """Whether it has a label for each token. Any other model has `sequence_losses`."""
    return model.decoder.family.vocabulary_head


def has_continuous_labels(model: Model) -> bool:
    """Whether the config says that the model does regression."""
    if is_language_model(model):
        return False
    problem = model.config.problem_type
    return problem == "regression" or (problem is None and model.config.num_labels == 1)


def countable_labels(model: Model, labels: Tensor) -> Tensor:
    """Returns labels to count by comparing with -100, which marks "none" only among classes."""
    if is_language_model(model):
        return labels
    if labels.is_floating_point() or has_continuous_labels(model):
        return torch.zeros_like(labels)
    return labels


def _position_in_stream(epoch: float, max_steps: int, accumulation: int) -> tuple[int, int]:
    """Returns the pass that a saved step belongs to, and how many of its batches were done.

    With no length to go by, the trainer counts `epoch` as the pass plus its steps so far over
    `max_steps`.
    """
    finished = max(math.ceil(epoch) - 1, 0)
    # Rounded up, since the pass's last step may have had fewer batches.
    steps = math.ceil(round((epoch - finished) * max_steps, 4))
    return finished, steps * accumulation


def _without_labels(batch: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value[:0] if name == "labels" else value for name, value in batch.items()}


class Batches(Base):
    """The part of `TrainerMixin` that takes batches and weights their losses.

    State:
        _progress        Of the epoch under way. A checkpoint stores it.
        _resumed         The checkpoint's progress, until its epoch has been taken up.
        _to_skip         Batches to read and drop at the start of the next epoch.
        _endless         The training data has no length.
        _epoch_iterator  The latest one, by which a new epoch is recognised.
        _parts           The `BatchPart` of each of this step's batches, by the batch's id.
    """

    _progress = Progress()
    _resumed: Progress | None = None
    _to_skip = 0
    _endless = False
    _epoch_iterator: Iterator[Any] | None = None
    _parts: Mapping[int, BatchPart | None] = {}

    # Resuming.

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        self._endless = not has_length(dataloader)
        if self.accelerator.has_prepared(dataloader):
            # `get_batch_samples` then moves the batches, without waiting.
            dataloader.device = self.accelerator.device if shows_batches_to_a_user(self) else None
        return super().set_initial_training_values(args, dataloader)

    def _init_training_state(
        self,
        max_steps: int,
        num_update_steps_per_epoch: int,
        num_train_epochs: int,
        resume_from_checkpoint: str | None,
        trial: Any,
    ) -> tuple[int, int]:
        """Returns how many epochs and further batches are done.

        The trainer takes a stream for one long epoch, and so would go wrong after the first pass.
        """
        epochs, batches = super()._init_training_state(
            max_steps,
            num_update_steps_per_epoch,
            num_train_epochs,
            resume_from_checkpoint,
            trial,
        )
        self._progress = Progress()
        self._resumed = None
        self._to_skip = 0
        if resume_from_checkpoint is None or self.args.ignore_data_skip:
            return epochs, batches

        progress = Progress.read(resume_from_checkpoint)
        if self._endless:
            saved = type(self.state).load_from_json(f"{resume_from_checkpoint}/{TRAINER_STATE}")
            accumulation = self.args.gradient_accumulation_steps
            epochs, batches = _position_in_stream(saved.epoch, saved.max_steps, accumulation)
            if progress.epoch_is_over:
                return epochs + 1, 0
        if batches:
            self._resumed = progress
        return epochs, batches

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        """Keeps a loader of ours as it is. `_begin_epoch` reads it up to the saved batch."""
        dataset = getattr(dataloader, "dataset", None)
        is_stream = isinstance(dataset, torch.utils.data.IterableDataset)
        if not (is_stream or self.accelerator.divides(dataloader)):
            return super().get_resumed_dataloader(dataloader, num_batches)
        self._to_skip = num_batches
        return dataloader

    def _begin_epoch(self, batches: Iterator[Any]) -> None:
        """Saves or restores the global generators, since they may shuffle the data."""
        self._epoch_iterator = batches
        if self._resumed is not None and self._resumed.random is not None:
            set_host_random_state(self._resumed.random)
            torch.set_rng_state(torch.tensor(self._resumed.random["torch"], dtype=torch.uint8))
        self._resumed = None
        random = host_random_state() | {"torch": torch.get_rng_state().tolist()}
        self._progress = Progress(random=random)
        if self._to_skip:
            for _ in islice(batches, self._to_skip):
                pass
            self._to_skip = 0
            self._load_rng_state(None)

    # A step's batches.

    def get_batch_samples(
        self,
        epoch_iterator: Iterator[Any],
        num_batches: int,
        device: torch.device,
    ) -> tuple[list[Any], Any]:
        current = self.accelerator.current
        with refusing_together(self.model.ranks):
            if epoch_iterator is not self._epoch_iterator:
                self._begin_epoch(epoch_iterator)
            current.part = None
            batches: Iterator[Any] = islice(epoch_iterator, num_batches)
            if not shows_batches_to_a_user(self):
                batches = map(self.accelerator.send_batch, batches)
            taken = [(batch, current.part) for batch in batches]
        current.part = None
        self._parts = {id(batch): part for batch, part in taken}
        self._progress = replace(self._progress, epoch_is_over=not taken)

        if taken:
            # Labels are counted over dp next. A replica in a call of its own would take that
            # collective for its own.
            require_replicas(self.model.ranks.dp, self.model.device, Activity.TRAINER)
        counted = [
            _without_labels(batch) if part is not None and part.filler else batch
            for batch, part in taken
        ]
        _, label_count = super().get_batch_samples(iter(counted), len(counted), device)
        return [batch for batch, _ in taken], label_count

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: torch.device) -> Any:
        """Counts a regression target of -100 too, unless the loss is the user's own."""
        if self.compute_loss_func is None and not is_language_model(self.model):
            batch_samples = [
                {"labels": countable_labels(self.model, batch["labels"])}
                for batch in batch_samples
                if isinstance(batch.get("labels"), Tensor)
            ]
        return super()._get_num_items_in_batch(batch_samples, device)

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        part = self._parts.get(id(inputs))
        weight = 1.0
        if part is not None:
            self.accelerator.require_one_stream(part)
            summed = self.accelerator.summed and num_items_in_batch is not None
            weight = part.weight(summed and self.loss_is_scaled_for_ga is not False)

        current = self.accelerator.current
        current.part = part
        current.weight = weight
        current.micro_batches = max(len(self._parts), 1)
        try:
            return super().training_step(model, inputs, num_items_in_batch) * weight
        finally:
            current.part = None
            current.weight = 1.0
            current.micro_batches = 1

    def evaluation_loop(self, *positional: Any, **named: Any) -> Any:
        self.accelerator.current.part = None  # Someone may have left a loader half read.
        with refusing_together(self.model.ranks):
            return super().evaluation_loop(*positional, **named)
