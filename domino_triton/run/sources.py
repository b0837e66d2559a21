"""The model, the tokenizer and the data that a run's settings name."""

import datetime
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from ..data import tokenizer
from ..data.readers import hub_sets
from ..data.readers.files import DataFile
from ..data.readers.listing import Finder
from ..data.tokens.corpus import Corpus, prepare_corpus
from ..data.tokens.encoder import Tokenizing
from ..models.configs import is_preset, load_config
from ..models.hub import TEMPLATES, TOKENIZER_FILES, fetch, is_tokenizer_file, read_tokenizer_files
from ..models.loading import plain_weights
from .ownership import is_no_data
from .settings import Settings


@dataclass
class Sources:
    settings: Settings
    today: datetime.date | None = None
    teaches_stops: bool = (
        True  # An adapter of an earlier release trains no token, and keeps its rows.
    )

    def _fetch(self, name: str, files: list[str], config: bool = True) -> Path:
        revision = self.settings.revision if name == self.settings.model else None
        return fetch(name, files, revision=revision, token=self.settings.token, config=config)

    @cached_property
    def config(self) -> Any:
        if not is_preset(model := self.settings.model):
            return load_config(self._fetch(model, []))
        if self.settings.revision:
            raise ValueError(
                f"--revision {self.settings.revision} needs a model on the hub, and {model} is a preset"
            )
        return load_config(model)

    def weights(self) -> Path | None:
        if is_preset(self.settings.model):
            return None
        return plain_weights(
            self.settings.model,
            self.config,
            revision=self.settings.revision,
            token=self.settings.token,
        )

    def _templates(self, name: str) -> tokenizer.Templates:
        path = Path(name).expanduser()
        if path.is_file():
            templates = tokenizer.read_templates(path)
        elif name in tokenizer.BUILT_IN:
            templates = tokenizer.read_templates(tokenizer.BUILT_IN[name])
        elif path.suffix.lower() in (".jinja", ".jinja2", ".j2", ".json", ".txt"):
            raise FileNotFoundError(f"--chat-template {name} does not exist")
        else:
            folder = self._fetch(name, [tokenizer.SETTINGS, *TEMPLATES], config=False)
            templates = tokenizer.templates_in(read_tokenizer_files(folder))
        if not templates:
            raise ValueError(f"--chat-template {name} has no chat template")
        return templates

    @cached_property
    def tokenizer_files(self) -> dict[str, bytes]:
        """With the config.json that lay beside them, and the chat template that was asked for."""
        settings = self.settings
        if source := settings.tokenizer or (None if is_preset(settings.model) else settings.model):
            folder = self._fetch(source, list(TOKENIZER_FILES), config=False)
            files = read_tokenizer_files(folder, (*TOKENIZER_FILES, "config.json"))
        else:
            files = tokenizer.byte_tokenizer_files()
        return (
            tokenizer.with_templates(files, self._templates(name))
            if (name := settings.chat_template)
            else files
        )

    @cached_property
    def template_date(self) -> datetime.date | None:
        """The date that the chat template prints, if it prints one."""
        given = self.settings.template_date
        if not tokenizer.prints_the_date(self.tokenizer_files):
            if given and not self.settings.resume:
                raise ValueError(
                    "--template-date needs a chat template that prints the date, and this one does not"
                )
            return None
        try:
            return (
                datetime.date.fromisoformat(given) if given else self.today or datetime.date.today()
            )
        except ValueError:
            raise ValueError(f"--template-date {given} is not a date such as 2026-01-31") from None

    @cached_property
    def data_names(self) -> tuple[str, ...]:
        return tuple(hub_sets.pinned(name, self.settings.token) for name in self.settings.data)

    @cached_property
    def eval_names(self) -> tuple[str, ...]:
        return tuple(hub_sets.pinned(name, self.settings.token) for name in self.settings.eval_data)

    @cached_property
    def _eval_files(self) -> list[DataFile]:
        if not self.eval_names:
            return []
        return Finder(held_out=True, skip=is_no_data, token=self.settings.token).find(
            self.eval_names
        )

    def _corpus(self, files: list[DataFile]) -> Corpus:
        date = self.template_date
        tokenizer_files = (
            tokenizer.on_date(self.tokenizer_files, date) if date else self.tokenizer_files
        )
        # peft and transformers stop an adapter's generation at its base's tokens, whatever lies in its own folder.
        fixed_stops = self.own_stops if self.settings.lora and self.teaches_stops else ()
        how = Tokenizing(
            tokenizer_files, self.config.vocab_size, self.settings.text_column, fixed_stops
        )
        return prepare_corpus(files, how)

    @cached_property
    def data(self) -> Corpus:
        """What is trained on. No file of --eval-data is."""
        weights, column = self.settings.data_weights, self.settings.text_column
        finder = Finder(skip=is_no_data, token=self.settings.token, excluded=self._eval_files)
        sets = (
            [finder.find([name]) for name in self.data_names]
            if weights
            else [finder.find(self.data_names)]
        )
        if column and all(file.kind in ("text", "indexed") for files in sets for file in files):
            raise ValueError(
                f"--text-column {column} needs a file of records, and {sets[0][0].path} has no columns"
            )
        return (
            Corpus.mixed(list(map(self._corpus, sets)), weights)
            if weights
            else self._corpus(sets[0])
        )

    @cached_property
    def eval_data(self) -> Corpus | None:
        return self._corpus(self._eval_files) if self._eval_files else None

    @cached_property
    def own_stops(self) -> tuple[int, ...]:
        """The tokens at which the model stops as it comes."""
        files = {} if self.settings.tokenizer else self.tokenizer_files
        ends = tokenizer.ends_in(tokenizer.settings_in(files, tokenizer.GENERATION))
        ends = ends or tokenizer.ends_in(
            {"eos_token_id": getattr(self.config, "eos_token_id", None)}
        )
        return tuple(end for end in ends if 0 <= end < self.config.vocab_size)

    def has_new_stop(self) -> bool:
        """Whether the data's replies end in a token at which the model does not stop yet, as with a base model."""
        return bool(
            set(self.data.stops).intersection(self.data.control_tokens).difference(self.own_stops)
        )

    def files_for_export(self, stops: list[int]) -> dict[str, bytes]:
        """The tokenizer's files for an export that stops at `stops`. The config is made to agree."""
        files, config, foreign = self.tokenizer_files, self.config, bool(self.settings.tokenizer)
        defaults = {
            name: getattr(config, name, None)
            for name in ("bos_token_id", "eos_token_id", "pad_token_id")
        }
        if foreign:  # The model's own token numbers mean nothing in it.
            own = tokenizer.load_tokenizer(files)
            files = tokenizer.standing_alone(files, own)
            config.bos_token_id, defaults = own.bos_token_id, {"bos_token_id": own.bos_token_id}
            stops = stops or ([] if own.eos_token_id is None else [own.eos_token_id])
        stopping, ends = tokenizer.stopping_at(files, stops, defaults)
        if ends and (foreign or stopping != files):
            config.eos_token_id = ends if len(ends) > 1 else ends[0]
        return {name: data for name, data in stopping.items() if is_tokenizer_file(name)}
