"""What TRL's trainers would do through peft, transformers' loaders and torch's modules."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

import torch
from torch import Tensor
from transformers import set_seed

from ..models.adapters.lora_settings import LoraSettings
from ..models.files.kimi_tokenizer import is_kimis
from ..models.model import Model
from ..models.modes import disable_dropout
from ..models.multimodal import is_text_model
from .answer_ends import without_answer_ends
from .arguments import recomputation_held
from .batches import is_language_model
from .host_copies import mirrored, shows_batches_to_a_user
from .reference import Reference, settings_of
from .tokenizer import own_tokenizer
from .trl_kinds import DPO, KTO, REWARD, SFT, replaced_in_trl

if TYPE_CHECKING:
    from trl import DPOTrainer as Base
else:
    Base = object


class ForTrl(Base):
    """The part of `TrainerMixin` for TRL's trainers.

    State:
        _trl_trainer  One of trl_kinds.py's, and None for a trainer that is not TRL's.
        _shard_hash   TRL's hash of the reference, which covers only this rank's weights.
    """

    _trl_trainer: str | None = None
    _shard_hash: str | None = None

    def __init__(self, **given: Any) -> None:
        if not self._trl_trainer:
            super().__init__(**given)
            return
        model = given["model"]
        args = given["args"]
        has_new_adapter = given.get("peft_config") is not None
        _prepare(given, self._trl_trainer)
        # TRL prepares the data before transformers sets these.
        self.model: Any = model
        self.args: Any = args

        def reference(*arguments: Any, **options: Any) -> Reference:
            return Reference(model, args, base=has_new_adapter)

        # TRL would load a reference from the model's name. One that only precomputes needs none.
        precomputes = getattr(args, "precompute_ref_log_probs", False)
        only_precomputes = precomputes and model.adapter is None
        lacks_reference = self._trl_trainer in (DPO, KTO) and given.get("ref_model") is None
        if lacks_reference and not only_precomputes:
            given["ref_model"] = reference()
        with (
            _our_offloading(model, args),
            patch.object(args, "model_init_kwargs", None),  # by_name.py has used them.
            replaced_in_trl(self, create_model_from_path=reference),
        ):
            super().__init__(**given)

        if self._trl_trainer == SFT:
            self.data_collator: Any = without_answer_ends(self.data_collator, self.processing_class)
        # TRL has put a forward pass of its own on each model, which needs transformers' layers.
        for each in model, given.get("ref_model"):
            if isinstance(each, Model):
                with suppress(AttributeError):
                    del each.forward

    def _prepare_dataset(self, *positional: Any, **named: Any) -> Any:
        """Has KTO mismatch prompts and completions within the batch of all replicas.

        Its estimate of the KL is a mean over that batch, and then does not depend on dp.
        """
        if self._trl_trainer != KTO:
            return super()._prepare_dataset(*positional, **named)
        args = self.args
        size = args.per_device_train_batch_size * self.model.ranks.dp.size
        with patch.object(args, "per_device_train_batch_size", size):
            return super()._prepare_dataset(*positional, **named)

    def compute_loss(self, model: Any, inputs: Any, *positional: Any, **named: Any) -> Any:
        # These two make their labels on the device.
        if self._trl_trainer in (DPO, KTO) and not shows_batches_to_a_user(self):
            inputs = {name: mirrored(value) for name, value in inputs.items()}
        current = self.accelerator.current
        current.scalars_are_means = self._trl_trainer == REWARD  # its accuracy and its margin
        try:
            with recomputation_held(self.model):
                return super().compute_loss(model, inputs, *positional, **named)
        finally:
            current.scalars_are_means = False

    def prediction_step(self, *positional: Any, **named: Any) -> Any:
        loss, logits, labels = super().prediction_step(*positional, **named)
        if self._trl_trainer == REWARD and isinstance(logits, Tensor):
            logits = self._in_global_order(logits)
        return loss, logits, labels

    def _in_global_order(self, rewards: Tensor) -> Tensor:
        """Exchanges rewards, so that gathering them gives a batch's chosen and then its rejected.

        That is their order in one process. `rewards` is [2 * pairs, 1], and so is the result.
        """
        accelerator = self.accelerator
        everyones = torch.cat(accelerator.gather(list(rewards.chunk(2))))
        part = accelerator.current.part
        if part is not None and part.filler:
            return rewards
        start = accelerator.process_index * len(rewards) if part is None else 2 * part.start
        return everyones[start : start + len(rewards)]

    def compute_ref_log_probs(self, model: Any, inputs: dict[str, Tensor]) -> Any:
        """With no reference, TRL reads the model itself before it is trained."""
        if model is self.model:
            model = Reference(model, self.args, copy=False)
        with recomputation_held(self.model):
            return super().compute_ref_log_probs(model, inputs)

    def _precompute_ref_logps(self, dataset: Any, name: str, batch_size: int) -> Any:
        """TRL has the first rank write the log-probabilities to a cache that all ranks read.

        Data in memory has a cache folder for each process, so there every rank writes.
        """
        from datasets import is_caching_enabled

        if self._shard_hash is None:
            self._shard_hash = self._precompute_model_hash
        self._precompute_model_hash: str = self._reference_key(self._shard_hash)
        shared_cache = getattr(dataset, "cache_files", None) and is_caching_enabled()
        self.accelerator.all_are_main = not shared_cache
        try:
            return super()._precompute_ref_logps(dataset, name, batch_size)
        finally:
            self.accelerator.all_are_main = False

    def _reference_key(self, shard_hash: str) -> str:
        """Hashes all that cached log-probabilities depend on but the data, which TRL adds."""
        from accelerate.utils import gather_object

        args = self.args
        shards = gather_object([shard_hash])[: self.model.ranks.tp.size]
        mode = getattr(args, "truncation_mode", None)  # KTO has neither this nor `ld_alpha`.
        truncation = [args.max_length, mode, repr(self.data_collator)]
        settings = settings_of(self.ref_model or self.model)
        length_weight = getattr(args, "ld_alpha", None)
        parts = [shards, settings, truncation, length_weight, args.mixed_precision]
        return hashlib.sha256(repr(parts).encode()).hexdigest()


# Before TRL's constructor.


@contextmanager
def _our_offloading(model: Model, args: Any) -> Iterator[None]:
    """Does what `activation_offloading` asks, and hides it from TRL's constructor.

    TRL's way goes through autograd's hooks, which see none of our buffers.
    """
    if not getattr(args, "activation_offloading", False):
        yield
        return
    model.offload = True
    with patch.object(args, "activation_offloading", False):
        yield


def _prepare(given: dict[str, Any], trainer: str) -> None:
    """Changes the trainer's arguments, and the models among them."""
    args = given["args"]
    model = given["model"]
    reference = given.get("ref_model")
    our_models = [each for each in (model, reference) if isinstance(each, Model)]
    for each in our_models:
        _check_head(each, trainer)
    if args.pad_to_multiple_of == "auto":
        args.pad_to_multiple_of = None  # The model rounds its number of tokens up itself.

    config = given.pop("peft_config", None)
    clones = trainer in (SFT, REWARD) and _clones_a_template(args)
    # TRL would load a processor, ask to run the folder's code, or read another revision.
    source = model.decoder.source
    is_unusual = is_text_model(model.config) or is_kimis(source.tokenizer_files) or source.revision
    if given.get("processing_class") is None and (clones or is_unusual):
        given["processing_class"] = own_tokenizer(model, args.trust_remote_code)
    if clones:
        added = _clone_template(given)
        if added and config is not None:
            config = _with_tokens(config, model, added)
    if config is not None:
        set_seed(args.seed)
        model.add_adapter(config)

    if trainer != SFT and args.disable_dropout:
        for each in our_models:
            disable_dropout(each)


def _check_head(model: Model, trainer: str) -> None:
    if trainer != REWARD and not is_language_model(model):
        raise TypeError(
            f"{trainer} needs a language model, and this one has a score head; "
            "load a ...ForCausalLM checkpoint without num_labels",
        )
    if trainer == REWARD and is_language_model(model):
        raise TypeError(
            f"{trainer} needs a score head, and this is a language model; "
            "load it with num_labels=1",
        )
    if trainer == REWARD and model.config.num_labels != 1:
        raise ValueError(
            f"{trainer} needs one score for each sequence, and this model has "
            f"num_labels={model.config.num_labels}; load it with num_labels=1",
        )


def _clones_a_template(args: Any) -> bool:
    """Whether `chat_template_path` names a tokenizer, whose added tokens come with its template."""
    path = args.chat_template_path
    return path is not None and not (os.path.isfile(path) and path.endswith((".jinja", ".j2")))


def _clone_template(given: dict[str, Any]) -> list[int]:
    """Grows the embeddings before there is an adapter, and returns the new tokens.

    TRL then finds nothing to add.
    """
    from trl import clone_chat_template

    model = given["model"]
    args = given["args"]
    tokenizer = given["processing_class"]
    _, _, added = clone_chat_template(model, tokenizer, args.chat_template_path)
    return added


def _with_tokens(config: Any, model: Model, added: list[int]) -> dict[str, Any]:
    """Returns the fields of a `LoraConfig`, changed so that new tokens are trained too.

    As in TRL, that means their rows of the embedding, and a language model's whole head. A tied
    head shares those rows instead, since peft cannot run a copy of it beside them.
    """
    settings = LoraSettings.of(config)
    modules = {role: model.decoder.family.names[role] for role in model.decoder.vocabulary_ends}
    short_names = {role: name.rpartition(".")[2] for role, name in modules.items()}
    tied = bool(model.tied_names)
    saved = list(settings.modules_to_save or ())
    trained_whole = {role for role, name in modules.items() if settings.saves(name)}
    if tied and trained_whole and settings.ensure_weight_tying:
        return settings.model_dump()
    if "head" in modules and "head" not in trained_whole and (trained_whole or not tied):
        saved.append(short_names["head"])
        trained_whole.add("head")
    chosen = {"embedding": [], **settings.token_ids(modules)}
    tokens = {
        short_names[role]: list(dict.fromkeys([*ids, *added]))
        for role, ids in chosen.items()
        if role not in trained_whole
    }
    changes = {"modules_to_save": saved or None, "trainable_token_indices": tokens}
    return settings.model_dump() | changes
