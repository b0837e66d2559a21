"""The model, the tokenizer and the data that a run's settings name."""

import datetime
import warnings
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from ..data import tokenizer
from ..data.readers.files import DataFile
from ..data.readers.listing import Finder, pin_revision
from ..data.stop_tokens import model_stops, with_stops
from ..data.tokens.corpus import Corpus, prepare_corpus
from ..data.tokens.encoder import Tokenizing
from ..models.adapters.adapter import stored_targets
from ..models.bnb_files import stored_nf4
from ..models.causal_lm import CausalLM
from ..models.configs import is_preset, load_config
from ..models.files.carried import CARRIED
from ..models.files.hub import (
    PROCESSOR,
    PROCESSOR_TEMPLATE,
    TEMPLATES,
    TOKENIZER_FILES,
    fetch,
    is_tokenizer_file,
    read_tokenizer_files,
)
from ..models.files.tokenizer_files import SETTINGS, processor_template, tokenizer_among
from ..models.heads import choose_head, model_class
from ..models.loading import plain_weights
from ..models.multimodal import exported_type, is_text_model
from ..nn.nf4_config import Nf4Config
from ..training.manifest import Manifest
from .ownership import is_no_data
from .settings import Settings


def require_language_model(name: str, config: Any) -> None:
    if model_class(config) is not CausalLM:
        raise ValueError(
            f"{name} is a {config.architectures[0]}, and this needs a language model; "
            "train it with --objective reward, or with dt.Trainer"
        )


@dataclass
class RunSources:
    """Fetches and reads each thing when it is first asked for, and then keeps it."""

    settings: Settings
    today: datetime.date | None = None
    # Whether --lora adds the base's stop to chats. A resumed adapter that trains no token was
    # trained without, and must keep its samples.
    adds_stops: bool = True
    checkpoint: Manifest | None = None  # that the run resumes from

    def _fetch(self, name: str, files: list[str], config: bool = True) -> Path:
        revision = self.settings.revision if name == self.settings.model else None
        return fetch(name, files, revision=revision, token=self.settings.token, config=config)

    # The model

    @cached_property
    def config(self) -> Any:
        settings = self.settings
        model = settings.model
        if is_preset(model) and settings.revision:
            raise ValueError(
                f"--revision {settings.revision} needs a model on the hub, and {model} is a preset"
            )
        source = model if is_preset(model) else self._fetch(model, [])
        config = load_config(source, **settings.set)
        if settings.objective != "reward":
            return config
        if model_class(config) is not CausalLM and config.num_labels != 1:
            raise ValueError(
                f"{model} is a classifier with {config.num_labels} labels, and --objective reward "
                "trains one score; start from a language model or a reward model"
            )
        config = load_config(source, **settings.overrides)
        try:
            choose_head(config, settings.overrides)
        except ValueError:
            raise ValueError(
                f"--objective reward needs a score head, which transformers' {config.model_type} "
                "lacks, so no export would load; use a model of another family"
            ) from None
        return config

    @cached_property
    def stored_nf4(self) -> Nf4Config | None:
        """How the model's weights will load, if they are stored in nf4."""
        model = self.settings.model
        return None if is_preset(model) else stored_nf4(self._fetch(model, []))

    @property
    def adapter(self) -> dict[str, Any] | None:
        """What --lora asks for. A resumed run keeps the targets that it began with."""
        adapter = self.settings.adapter
        if adapter and self.checkpoint:
            return adapter | stored_targets(self.checkpoint.state.get("adapter"))
        return adapter

    def weights(self) -> Path | None:
        """Downloads the model's weights, and returns their folder. A preset has none.

        It unties `config` if they have a head of their own.
        """
        if is_preset(self.settings.model):
            return None
        return plain_weights(
            self.settings.model,
            self.config,
            revision=self.settings.revision,
            token=self.settings.token,
        )

    def untie_like(self, checkpoint: Manifest) -> None:
        """Unties `config` if `weights` did when the run began. They may be gone by now."""
        if checkpoint.state["config"].get("tie_word_embeddings") is False:
            self.config.tie_word_embeddings = False

    def tower_for(self, checkpoint: Manifest) -> Path | None:
        """Returns the folder with the model's vision tower, if the checkpoint lacks that."""
        if not is_text_model(self.config) or CARRIED in checkpoint.files:
            return None
        try:
            return self.weights()
        except FileNotFoundError as error:
            warnings.warn(f"the export will have no vision tower: {error}", stacklevel=1)
            return None

    @cached_property
    def own_stops(self) -> tuple[int, ...]:
        """The tokens at which the model stops as it comes."""
        own_files = {} if self.settings.tokenizer else self.tokenizer_files
        return model_stops(own_files, self.config)

    # The tokenizer

    @cached_property
    def tokenizer_files(self) -> dict[str, bytes]:
        """The tokenizer's files, with the config.json beside them and any --chat-template."""
        settings = self.settings
        if settings.tokenizer or not is_preset(settings.model):
            name = settings.tokenizer or settings.model
            folder = self._fetch(name, list(TOKENIZER_FILES), config=False)
            files = read_tokenizer_files(folder, (*TOKENIZER_FILES, "config.json"))
        else:
            files = tokenizer.byte_tokenizer_files()
        if settings.chat_template:
            files = tokenizer.with_templates(files, self._templates(settings.chat_template))
        return files

    @cached_property
    def _loaded_tokenizer(self) -> Any:
        return tokenizer.load_tokenizer(self.tokenizer_files)

    def _templates(self, name: str) -> tokenizer.Templates:
        path = Path(name).expanduser()
        if path.is_file():
            templates = tokenizer.read_templates(path)
        elif name in tokenizer.BUILT_IN:
            templates = tokenizer.read_templates(tokenizer.BUILT_IN[name])
        elif path.suffix.lower() in (".jinja", ".jinja2", ".j2", ".json", ".txt"):
            raise FileNotFoundError(f"--chat-template {name} does not exist")
        else:
            folder = self._fetch(name, [SETTINGS, *TEMPLATES], config=False)
            templates = tokenizer.templates_in(read_tokenizer_files(folder))
        if not templates:
            raise ValueError(f"--chat-template {name} has no chat template")
        return templates

    @cached_property
    def template_date(self) -> datetime.date | None:
        """The date that the chat template prints, if it prints one."""
        given = self.settings.template_date
        if not tokenizer.prints_the_date(self.tokenizer_files):
            if given and not self.settings.resume:
                raise ValueError(
                    "--template-date needs a chat template that prints the date, "
                    "and this one does not"
                )
            return None
        if not given:
            return self.today or datetime.date.today()
        try:
            return datetime.date.fromisoformat(given)
        except ValueError:
            raise ValueError(f"--template-date {given} is not a date such as 2026-01-31") from None

    def files_for_export(self, stops: list[int]) -> dict[str, bytes]:
        """Returns the tokenizer's files for an export that stops at `stops`.

        It changes `config` to agree.
        """
        files = self.tokenizer_files
        config = self.config
        token_ids = ("bos_token_id", "eos_token_id", "pad_token_id")
        defaults = {name: getattr(config, name, None) for name in token_ids}
        if self.settings.tokenizer:  # The model's own token ids mean nothing in it.
            loaded = self._loaded_tokenizer
            files = tokenizer.self_contained(files, loaded)
            config.bos_token_id = loaded.bos_token_id
            defaults = {"bos_token_id": loaded.bos_token_id}
            if not stops and loaded.eos_token_id is not None:
                stops = [loaded.eos_token_id]
        exported, all_stops = with_stops(files, stops, defaults)
        if all_stops and (self.settings.tokenizer or exported != files):
            config.eos_token_id = all_stops if len(all_stops) > 1 else all_stops[0]
        if self.settings.objective == "reward":
            exported = tokenizer.with_pad_token(exported, self._loaded_tokenizer)
        if self.settings.tokenizer:  # The processor goes with the vision tower.
            exported = {name: data for name, data in exported.items() if name not in PROCESSOR}
            exported |= self._processor_files(exported)
        if self.settings.tokenizer or is_preset(self.settings.model):
            self._warn_if_misread(exported)
        return {name: data for name, data in exported.items() if is_tokenizer_file(name)}

    @property
    def pad_token_id(self) -> int | None:
        """The token that a reward model takes for padding. Its score is read before any."""
        if "pad_token_id" in self.settings.set:
            return self.config.pad_token_id
        loaded = self._loaded_tokenizer
        return loaded.eos_token_id if loaded.pad_token_id is None else loaded.pad_token_id

    def _processor_files(self, exported: dict[str, bytes]) -> dict[str, bytes]:
        if is_preset(self.settings.model):
            return {}
        names = (*PROCESSOR, PROCESSOR_TEMPLATE)
        files = read_tokenizer_files(self._fetch(self.settings.model, list(names)), names)
        return tokenizer_among(files, PROCESSOR) | processor_template(files, exported)

    def _warn_if_misread(self, exported: dict[str, bytes]) -> None:
        model_type = exported_type(self.config)
        if tokenizer.is_misread_beside(model_type, exported, self._loaded_tokenizer):
            warnings.warn(
                f"beside a {model_type} config, transformers' AutoTokenizer takes another class "
                "than this run's tokenizer has, and so splits text differently; load the export's "
                f"tokenizer with {type(self._loaded_tokenizer).__name__}.from_pretrained",
                stacklevel=1,
            )

    # The data

    @cached_property
    def data_names(self) -> tuple[str, ...]:
        return tuple(pin_revision(name, self.settings.token) for name in self.settings.data)

    @cached_property
    def eval_names(self) -> tuple[str, ...]:
        return tuple(pin_revision(name, self.settings.token) for name in self.settings.eval_data)

    @cached_property
    def data(self) -> Corpus:
        """What is trained on. No file of --eval-data is."""
        objective = self.settings.objective
        if objective != "sft" and not self.settings.data:
            raise ValueError(f"--objective {objective} needs --data, with preference pairs")
        weights = self.settings.data_weights
        column = self.settings.text_column
        finder = Finder(skip=is_no_data, token=self.settings.token, excluded=self._eval_files)
        if weights:
            sets = [finder.find([name]) for name in self.data_names]
        else:
            sets = [finder.find(self.data_names)]
        if column and all(file.kind in ("text", "indexed") for files in sets for file in files):
            raise ValueError(
                f"--text-column {column} needs a file of records, "
                f"and {sets[0][0].path} has no columns"
            )
        corpora = [self._tokenize(files) for files in sets]
        return Corpus.mixed(corpora, weights) if weights else corpora[0]

    @cached_property
    def eval_data(self) -> Corpus | None:
        return self._tokenize(self._eval_files) if self._eval_files else None

    @cached_property
    def _eval_files(self) -> list[DataFile]:
        if not self.eval_names:
            return []
        finder = Finder(held_out=True, skip=is_no_data, token=self.settings.token)
        return finder.find(self.eval_names)

    def _tokenize(self, files: list[DataFile]) -> Corpus:
        tokenizer_files = self.tokenizer_files
        if self.template_date:
            tokenizer_files = tokenizer.with_fixed_date(tokenizer_files, self.template_date)
        tokenizing = Tokenizing(
            tokenizer_files=tokenizer_files,
            vocabulary=self.config.vocab_size,
            column=self.settings.text_column,
            fixed_stops=self.own_stops if self.settings.lora and self.adds_stops else (),
            objective=self.settings.objective,
        )
        return prepare_corpus(files, tokenizing)
