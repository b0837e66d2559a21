"""The model, the tokenizer and the data that a run's settings name."""

import warnings
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from ..data import tokenizer, version1
from ..data.corpus import Corpus, prepare_corpus
from ..models.configs import is_preset, load_config
from ..models.hub import COMPANIONS, WEIGHTS, fetch, read_companions
from ..models.loading import weight_files
from .ownership import is_no_data
from .settings import Settings

DATA_RULES = 2  # A checkpoint names the version of the rules that made its rows, since it holds a place among them.


@dataclass
class Sources:
    settings: Settings

    def _fetch(self, name: str, files: list[str], config: bool = True) -> Path:
        revision = self.settings.revision if name == self.settings.model else None
        return fetch(name, files, revision=revision, token=self.settings.token, config=config)

    @cached_property
    def config(self) -> Any:
        if not is_preset(model := self.settings.model):
            return load_config(self._fetch(model, []))
        if self.settings.revision:
            raise ValueError(f"--revision {self.settings.revision} needs a model on the hub, and {model} is a preset")
        return load_config(model)

    def weights(self) -> Path | None:
        if is_preset(self.settings.model):
            return None
        weight_files(folder := self._fetch(self.settings.model, list(WEIGHTS)))
        return folder

    def _template(self, name: str) -> Any:
        if (path := Path(name).expanduser()).is_file():
            template = tokenizer.read_template(path)
        elif name in tokenizer.BUILT_IN:
            template = tokenizer.read_template(tokenizer.BUILT_IN[name])
        elif path.suffix.lower() in (".jinja", ".jinja2", ".j2", ".json", ".txt"):
            raise FileNotFoundError(f"--chat-template {name} does not exist")
        else:
            wanted = [tokenizer.SETTINGS, "chat_template.*"]
            template = tokenizer.template_in(read_companions(self._fetch(name, wanted, config=False)))
        if not template:
            raise ValueError(f"--chat-template {name} has no chat template")
        return template

    @cached_property
    def tokenizer_files(self) -> dict[str, bytes]:
        """With the config.json that lay beside them, and the chat template that was asked for."""
        settings = self.settings
        if source := settings.tokenizer or (None if is_preset(settings.model) else settings.model):
            folder = self._fetch(source, list(COMPANIONS), config=False)
            files = read_companions(folder, (*COMPANIONS, "config.json"))
        else:
            files = tokenizer.byte_tokenizer_files()
        return tokenizer.with_template(files, self._template(name)) if (name := settings.chat_template) else files

    def corpus(self, held_out: bool = False, rules: int = DATA_RULES) -> Corpus:
        names, column = self.settings.eval_data if held_out else self.settings.data, self.settings.text_column
        arguments = names, self.tokenizer_files, self.config.vocab_size
        if rules == DATA_RULES:
            return prepare_corpus(*arguments, column=column, skip=is_no_data, held_out=held_out)
        if rules != 1:
            raise ValueError(f"the run's data rules have version {rules}, and this release has {DATA_RULES}; upgrade")
        if column:
            raise ValueError("--text-column would change the rows of a run that has begun; start a new run")
        if not held_out:
            warnings.warn(
                "this run keeps the rows of the release that began it: examples are cut at row ends, and tools and "
                "message weights are dropped. For today's labels, start a new run with --model set to its export",
                stacklevel=1,
            )
        return version1.prepare_corpus(*arguments, is_no_data)

    def companions(self, stops: list[int]) -> dict[str, bytes]:
        """The tokenizer's files for an export that stops at `stops`. The config is made to agree."""
        files, config, foreign = self.tokenizer_files, self.config, bool(self.settings.tokenizer)
        defaults = {name: getattr(config, name, None) for name in ("bos_token_id", "eos_token_id", "pad_token_id")}
        if foreign:  # The model's own token numbers mean nothing in it.
            own = tokenizer.load_tokenizer(files)
            files = tokenizer.standing_alone(files, own)
            config.bos_token_id, defaults = own.bos_token_id, {"bos_token_id": own.bos_token_id}
            stops = stops or ([] if own.eos_token_id is None else [own.eos_token_id])
        stopping, ends = tokenizer.stopping_at(files, stops, defaults)
        if ends and (foreign or stopping != files):
            config.eos_token_id = ends if len(ends) > 1 else ends[0]
        return {name: data for name, data in stopping.items() if name in COMPANIONS}
