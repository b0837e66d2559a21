"""A trainer's files. `checkpoint-N` holds the export and trainer_state.json, and a save of ours in place of pickles."""

import io
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from ..models.adapter_files import find_adapter, load_adapter_tensors
from ..models.loading import load_weights
from ..models.replacing import recover_for_reading
from ..models.transformers_methods import save_pretrained
from ..sharding.consistency import Activity, require_replicas, share_write_failure
from ..training.checkpoint import generators_of, load_checkpoint, save_checkpoint
from ..training.manifest import saves_in
from .checkpoint_folders import CheckpointFolders, is_whole
from .lending import lent
from .progress import TRAINER_STATE, Progress, host_random_state, set_host_random_state
from .tokenizer import give_tokenizer

if TYPE_CHECKING:
    from transformers import Trainer as Base
else:
    Base = object


class Saving(Base):
    _progress: Progress
    _random: dict[Any, Any] | None = None  # of the save that is being resumed

    def _update_tokenizer(self) -> bool:
        """Returns whether the trainer has one."""
        tokenizer = self.processing_class or getattr(self.data_collator, "tokenizer", None)
        if tokenizer is not None:
            give_tokenizer(self.model, tokenizer)
        return tokenizer is not None

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        """The tokenizer and the arguments go among the model's own files, so that all are written as one step."""
        folder = Path(output_dir or self.args.output_dir)
        has_tokenizer = self._update_tokenizer()
        arguments = io.BytesIO()
        torch.save(self.args, arguments)
        origin = self.model.decoder.source.origin(self.model.config)
        files = {**origin.tokenizer_files, "training_args.bin": arguments.getvalue()}
        origin = replace(origin, tokenizer_files=files, tokenizer_given=has_tokenizer)
        save_pretrained(self.model.decoder, folder, origin)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        """The trainer writes it under a hidden folder, and the first rank then puts it in place."""
        require_replicas(self.model.ranks.dp, self.model.device, Activity.SAVING)
        folders = CheckpointFolders(Path(self._get_output_dir(trial)))
        name = f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}"
        with self._shared_failure(folders.root):
            if self.args.should_save:
                folders.clear_staging()
        with self._shared_failure(folders.root / name):
            try:
                with lent(self, _get_output_dir=lambda trial: str(folders.staging)):
                    super()._save_checkpoint(model, trial)
                if self.state.best_model_checkpoint == str(folders.staging / name):
                    self.state.best_model_checkpoint = os.path.join(
                        self._get_output_dir(trial), name
                    )
                if self.args.should_save:
                    self.state.save_to_json(folders.staging / name / TRAINER_STATE)
                    self._progress.write(folders.staging / name)
                    folders.publish(name)
                    folders.rotate(
                        self.args.save_total_limit, name, self.state.best_model_checkpoint
                    )
            finally:
                if self.args.should_save:
                    folders.clear_staging()

    @contextmanager
    def _shared_failure(self, folder: Path) -> Iterator[None]:
        """Ends when the first rank is done, and raises on every rank if that could not write."""
        ranks = self.model.ranks
        failure = None
        try:
            yield
        except OSError as error:
            failure = error
        share_write_failure(ranks.tp, ranks.dp, ranks.device, folder, failure)

    def _finalize_training(self, trial: Any, num_train_samples: Any, start_time: float) -> Any:
        """With a limit of one, the trainer would now remove all checkpoints but the best, a file at a time."""
        best = self.state.best_model_checkpoint
        if best is not None and self.args.save_total_limit == 1:
            folders = CheckpointFolders(Path(self._get_output_dir(trial)))
            with self._shared_failure(folders.root):
                if self.args.should_save:
                    folders.rotate(1, Path(best).name, best)
                    folders.clear_staging()
        return super()._finalize_training(trial, num_train_samples, start_time)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        extra = host_random_state()
        frozen = (
            self.model.adapter is None or self.model.decoder.source.resized
        )  # The base's own files have the rest.
        save_checkpoint(
            output_dir,
            self.model,
            self.optimizer,
            self.lr_scheduler,
            extra=extra,
            keep=1,
            frozen=frozen,
        )

    def _save_rng_state(self, output_dir: str) -> None:
        """It is in the save."""

    def _load_scaler(self, checkpoint: str | None) -> None:
        """So is the loss scale."""

    def _load_export(self, folder: str | os.PathLike[str]) -> None:
        if self.model.adapter is None:
            load_weights(self.model, Path(folder))
        else:
            load_adapter_tensors(
                self.model.decoder, self.model.adapter, find_adapter(folder, None, None)[1]
            )

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        folder = Path(resume_from_checkpoint)
        recover_for_reading(folder)
        if not is_whole(folder):
            raise FileNotFoundError(
                f"{folder} has no whole {TRAINER_STATE}, so it is no finished checkpoint; "
                "resume_from_checkpoint=True takes the last one that is"
            )
        Progress.read(folder)  # It checks the state.
        if saves_in(folder):
            return  # The weights come with the optimizer, as its masters.
        if (folder / "optimizer.pt").exists():
            raise ValueError(
                f"{folder} is of another trainer, whose optimizer.pt is a pickle and is never loaded; "
                "start from its weights, with dt.from_pretrained or load_adapter"
            )
        warnings.warn(
            f"{folder} holds only the model, so the optimizer and the schedule begin again",
            stacklevel=1,
        )
        self._load_export(folder)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        self._random = None
        if checkpoint is not None and saves_in(Path(checkpoint)):
            extra = load_checkpoint(checkpoint, self.model, self.optimizer, self.lr_scheduler)
            self._random = extra | {
                "torch": {each: each.get_state() for each in generators_of(self.model).values()}
            }

    def _load_rng_state(self, checkpoint: str | None) -> None:
        """Once the batches that were done have been skipped, which may draw numbers."""
        if self._random is not None:
            set_host_random_state(self._random)
            for generator, state in self._random["torch"].items():
                generator.set_state(state)
        self._random = None

    def _load_best_model(self) -> None:
        self._load_export(self.state.best_model_checkpoint)
