"""A trainer's files. `checkpoint-N` holds the export and trainer_state.json, and a save of ours in place of pickles."""

import os
import random
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from ..models.adapter_files import find_adapter, load_adapter_tensors
from ..models.conventions import GENERATION
from ..models.loading import load_weights
from ..sharding.agreement import share_write_failure
from ..training.checkpoint import generators_of, load_checkpoint, save_checkpoint
from ..training.manifest import saves_in

if TYPE_CHECKING:
    from transformers import Trainer as Base
else:
    Base = object


class Saving(Base):
    _random: dict[Any, Any] | None = None  # of the save that is being resumed

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        folder, companions = Path(output_dir or self.args.output_dir), self.model.companions
        tokenizer = self.processing_class or getattr(self.data_collator, "tokenizer", None)
        try:
            if tokenizer is not None:  # It may have changed, and files of the first one would contradict it.
                self.model.companions = {name: data for name, data in companions.items() if name == GENERATION}
            self.model.save_pretrained(folder)
        finally:
            self.model.companions = companions
        ranks, failure = self.model.ranks, None
        if self.args.should_save:
            try:
                if tokenizer is not None:
                    tokenizer.save_pretrained(folder)
                with (folder / "training_args.bin").open("wb") as file:
                    torch.save(self.args, file)
            except OSError as error:
                failure = error
        share_write_failure(ranks.tp, ranks.dp, ranks.device, folder, failure)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        super()._save_checkpoint(model, trial)
        self.accelerator.wait_for_everyone()  # The first rank writes trainer_state.json, which all read.

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        kind, keys, *rest = np.random.get_state()
        extra = {"python": random.getstate(), "numpy": (kind, np.asarray(keys).tolist(), *rest)}
        frozen = self.model.adapter is None or self.model.resized  # The base's own files have the rest.
        save_checkpoint(output_dir, self.model, self.optimizer, self.lr_scheduler, extra=extra, keep=1, frozen=frozen)

    def _save_rng_state(self, output_dir: str) -> None:
        """It is in the save."""

    def _load_scaler(self, checkpoint: str | None) -> None:
        """So is the loss scale."""

    def _load_export(self, folder: str | os.PathLike[str]) -> None:
        if self.model.adapter is None:
            load_weights(self.model, Path(folder))
        else:
            load_adapter_tensors(self.model, self.model.adapter, find_adapter(folder, None, None)[1])

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        if not ((folder := Path(resume_from_checkpoint)) / "trainer_state.json").is_file():
            raise FileNotFoundError(f"{folder} has no trainer_state.json, so it is no finished checkpoint")
        if saves_in(folder):
            return  # The weights come with the optimizer, as its masters.
        if (folder / "optimizer.pt").exists():
            raise ValueError(
                f"{folder} is of another trainer, whose optimizer.pt is a pickle and is never loaded; "
                "start from its weights, with dt.from_pretrained or load_adapter"
            )
        warnings.warn(f"{folder} holds only the model, so the optimizer and the schedule begin again", stacklevel=1)
        self._load_export(folder)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        self._random = None
        if checkpoint is not None and saves_in(Path(checkpoint)):
            extra = load_checkpoint(checkpoint, self.model, self.optimizer, self.lr_scheduler)
            self._random = extra | {"torch": {each: each.get_state() for each in generators_of(self.model).values()}}

    def _load_rng_state(self, checkpoint: str | None) -> None:
        """The trainer calls this once it has skipped the batches that were done, which may draw numbers."""
        if self._random is not None:
            random.setstate(self._random["python"])
            np.random.set_state(self._random["numpy"])
            for generator, state in self._random["torch"].items():
                generator.set_state(state)

    def _load_best_model(self) -> None:
        self._load_export(self.state.best_model_checkpoint)
