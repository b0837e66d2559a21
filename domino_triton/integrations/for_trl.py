"""What TRL's trainers would do through peft, transformers' loaders and torch's modules, done for a model of ours."""

import hashlib
import os
from typing import TYPE_CHECKING, Any

from torch import Tensor
from transformers import AutoTokenizer, set_seed

from ..models.lora_settings import LoraSettings
from ..models.model import Model
from ..nn.attention import Attention
from .lending import lent
from .recomputation import recomputation_held
from .reference import Reference
from .wrapped import Wrapped

if TYPE_CHECKING:
    from trl import DPOTrainer as Base
else:
    Base = object


def trl_bases(kind: type) -> list[str]:
    return [base.__name__ for base in kind.__mro__ if base.__module__.startswith("trl.")]


def _disable_dropout(model: Model) -> None:
    for sublayer in model.decoder.sublayers:
        sublayer.residual_dropout = 0.0
        if isinstance(sublayer, Attention):
            sublayer.dropout = 0.0
    for lora in model.adapter.projections.values() if model.adapter else ():
        lora.dropout = 0.0
    model.engine.forget_programs()


def _clones_a_template(args: Any) -> bool:
    """Whether SFT's `chat_template_path` names a tokenizer, whose added tokens come with its template."""
    path = args.chat_template_path
    return path is not None and not (os.path.isfile(path) and path.endswith((".jinja", ".j2")))


def _clone_template(given: dict[str, Any]) -> list[int]:
    """Returns the new tokens. The embeddings grow before there is an adapter, and TRL then finds nothing to add."""
    from trl import clone_chat_template

    model = given["model"]
    args = given["args"]
    if given.get("processing_class") is None:
        given["processing_class"] = AutoTokenizer.from_pretrained(
            model.name_or_path,
            revision=model.decoder.source.revision,
            trust_remote_code=args.trust_remote_code,
        )
    with lent(
        model, can_generate=lambda: True
    ):  # Its export can, and has to stop at the template's EOS.
        _, _, added = clone_chat_template(model, given["processing_class"], args.chat_template_path)
    return added


def _with_tokens(config: Any, model: Model, added: list[int]) -> dict[str, Any]:
    """The fields of a `LoraConfig`, changed so that new tokens are trained too.

    As in TRL, that means their rows of the embedding, and the whole head. A tied head shares those rows instead, since
    peft cannot run a copy of it beside them.
    """
    settings = LoraSettings.of(config)
    modules = {role: model.decoder.family.names[role] for role in ("embedding", "head")}
    short = {role: name.rpartition(".")[2] for role, name in modules.items()}
    tied = bool(model.tied_names)
    saved = list(settings.modules_to_save or ())
    whole = {role for role, name in modules.items() if settings.saves(name)}
    if tied and whole and settings.ensure_weight_tying:
        return settings.model_dump()
    if "head" not in whole and (whole or not tied):
        saved.append(short["head"])
        whole.add("head")
    chosen = {"embedding": [], **settings.token_ids(modules)}
    tokens = {
        short[role]: list(dict.fromkeys([*ids, *added]))
        for role, ids in chosen.items()
        if role not in whole
    }
    return settings.model_dump() | {
        "modules_to_save": saved or None,
        "trainable_token_indices": tokens,
    }


def _prepare(given: dict[str, Any], dpo: bool) -> None:
    """Changes the trainer's arguments, and the models among them."""
    if (args := given.get("args")) is None:
        raise ValueError("args is missing; give an SFTConfig or a DPOConfig")
    if given.get("quantization_config") is not None:
        raise ValueError("quantization_config is not supported; a frozen base can be bfloat16")
    model, reference = given["model"], given.get("ref_model")
    if args.pad_to_multiple_of == "auto":
        args.pad_to_multiple_of = None  # The model rounds its rows itself.
    config = given.pop("peft_config", None)
    if not dpo and _clones_a_template(args):
        added = _clone_template(given)
        if added and config is not None:
            config = _with_tokens(config, model, added)
    if config is not None:
        set_seed(args.seed)
        model.add_adapter(config)
    for each in (model, reference) if dpo and args.disable_dropout else ():
        if isinstance(each, Model):
            _disable_dropout(each)
    if dpo and reference is None and (model.adapter or not args.precompute_ref_log_probs):
        given["ref_model"] = Reference(model, args, base=config is not None)


def _settings_of(model: Any) -> list[Any]:
    """What its log-probabilities depend on, beside its weights."""
    found = [model.config.to_json_string(use_diff=False)]
    if isinstance(model, Model | Wrapped):
        found += [model.precision, model.adapter and model.adapter.settings.model_dump_json()]
    if isinstance(model, Reference):
        found.append(model.base)
    return found


class ForTrl(Base):
    _shard_hash: str | None = (
        None  # TRL's hash of the reference's weights, which covers only this rank's
    )

    def __init__(self, **given: Any) -> None:
        if names := trl_bases(type(self)):
            _prepare(given, dpo="DPOTrainer" in names)
        super().__init__(**given)
        # TRL puts a forward pass of its own on each model, which needs transformers' layers.
        for model in (given["model"], given.get("ref_model")) if names else ():
            if isinstance(model, Model):
                vars(model).pop("forward", None)

    def compute_loss(self, *positional: Any, **named: Any) -> Any:
        with recomputation_held(self.model):
            return super().compute_loss(*positional, **named)

    def compute_ref_log_probs(self, model: Any, inputs: dict[str, Tensor]) -> Any:
        """With no reference, DPO reads the model itself before it learns."""
        if model is self.model:
            model = Reference(model, self.args, copy=False)
        with recomputation_held(self.model):
            return super().compute_ref_log_probs(model, inputs)

    def _reference_key(self, shard_hash: str) -> str:
        """Names the cached log-probabilities by all that they depend on but the data, which TRL adds."""
        from accelerate.utils import gather_object

        args = self.args
        shards = gather_object([shard_hash])[: self.model.ranks.tp.size]
        cutting = [args.max_length, args.truncation_mode, repr(self.data_collator)]
        parts = [
            shards,
            _settings_of(self.ref_model or self.model),
            cutting,
            args.ld_alpha,
            args.mixed_precision,
        ]
        return hashlib.sha256(repr(parts).encode()).hexdigest()

    def _precompute_ref_logps(self, dataset: Any, name: str, batch_size: int) -> Any:
        """TRL has the first rank write them for all. Data in memory has a folder a process, so there each writes."""
        from datasets import is_caching_enabled

        if self._shard_hash is None:
            self._shard_hash = self._precompute_model_hash
        self._precompute_model_hash: str = self._reference_key(self._shard_hash)
        self.accelerator.all_are_main = not (
            getattr(dataset, "cache_files", None) and is_caching_enabled()
        )
        try:
            return super()._precompute_ref_logps(dataset, name, batch_size)
        finally:
            self.accelerator.all_are_main = False
