"""Where a model's weights came from, and the files that go with them into an export."""

import json
import time
from pathlib import Path
from typing import Any

from .carried import CarriedTensors
from .hub import GENERATION
from .model_folder import Origin
from .tokenizer_files import has_vocabulary, tokenizer_among


class ModelSource:
    """A model's provenance.

    State:
        tokenizer_files  The tokenizer's files, the processor's and the generation config, by name.
        carried          The checkpoint's tensors that are no part of the model.
        revision         On the hub.
        base_folders     The folders that the whole model was loaded from or saved to.
        resized          Whether the embeddings are no longer those of the model's files.
        made_at          When the model was built, by the wall clock.
    """

    def __init__(self) -> None:
        self.tokenizer_files: dict[str, bytes] = {}
        self.carried = CarriedTensors()
        self.revision: str | None = None
        self.base_folders: frozenset[Path] = frozenset()
        self.resized = False
        self.made_at = time.time()
        self._loaded_tokenizer: dict[str, bytes] = {}
        self._generation_config: Any = None  # until someone reads or sets it

    def generation_config(self, config: Any) -> Any:
        """Returns the one object that a user may edit. An export has it as it then stands."""
        if self._generation_config is None:
            self._generation_config = self._stored_generation_config(config)
        return self._generation_config

    def set_generation_config(self, generation_config: Any) -> None:
        self._generation_config = generation_config

    def take_files(self, files: dict[str, bytes], config: Any) -> None:
        """Takes the files that came with loaded weights. An edited generation config stays."""
        current = self._generation_config
        if current is not None and current == self._stored_generation_config(config):
            self._generation_config = None
        self.tokenizer_files = files
        self._loaded_tokenizer = tokenizer_among(files)

    def files_for_export(self) -> dict[str, bytes]:
        if self._generation_config is None:
            return self.tokenizer_files
        edited = self._generation_config.to_json_string().encode()
        return self.tokenizer_files | {GENERATION: edited}

    def origin(self, config: Any) -> Origin:
        """Returns what an export needs to know beside the weights and the config."""
        tokenizer = tokenizer_among(self.tokenizer_files)
        base_folders = self.base_folders
        if config.name_or_path:
            base_folders |= {Path(config.name_or_path).expanduser().resolve()}
        return Origin(
            tokenizer_files=self.files_for_export(),
            tokenizer_given=has_vocabulary(tokenizer) and tokenizer != self._loaded_tokenizer,
            made_at=self.made_at,
            base_folders=base_folders,
            carried=self.carried,
        )

    def _stored_generation_config(self, config: Any) -> Any:
        from transformers import GenerationConfig

        if GENERATION in self.tokenizer_files:
            return GenerationConfig.from_dict(json.loads(self.tokenizer_files[GENERATION]))
        return GenerationConfig.from_model_config(config)
