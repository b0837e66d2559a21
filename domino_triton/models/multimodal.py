"""Checkpoints that hold more than a text model: towers for media, or multi-token prediction.

We load the text model alone, and it is a family like any other. The rest is carried into exports:
the whole model's settings as the text config's `whole_config`, and its other tensors by
files/carried.py. This file says which settings and names are whose.
"""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from .files.tensor_files import CONFIG_KEY
from .quantized import expanded_settings
from .readings import unsupported

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class WholeModel:
    """A kind of model that has a text model, a vision tower and perhaps an audio tower."""

    text_types: tuple[str, ...]  # The first is the default.
    # transformers' classes: with the vocabulary's head, and with a score head if there is one.
    architecture: str
    classifier: str | None = None
    # Whether transformers has a language model of the text model alone.
    has_text_class: bool = True
    # Whether `AutoModelForCausalLM` builds the whole model.
    is_causal_lm: bool = False
    # Whether the head is tied, if the config does not say. What `text_config` says never counts.
    tied: bool = False
    # Whether the files have "language_model.model." for "model.language_model.", and no "model."
    # before the tower.
    llava_names: bool = False
    # The module that the files have between "vision_tower." and the tower's own names.
    tower_infix: str = ""
    # Whether the files have stacked experts as [experts, in, out].
    transposed_experts: bool = False
    # The beginnings of the tower's names that are others in the files.
    tower_stored_as: Mapping[str, str] = field(default_factory=dict)
    # Whether the whole model applies its text model's `final_logit_softcapping`.
    caps_logits: bool = False
    # The settings that hold the ids of media tokens, with their defaults, if the whole model
    # embeds these as padding even in a batch that has no media.
    media_tokens: Mapping[str, int] = field(default_factory=dict)


_GEMMA4_MEDIA = {"image_token_id": 258880, "audio_token_id": 258881, "video_token_id": 258884}
WHOLE_MODELS = {
    "gemma3": WholeModel(
        text_types=("gemma3_text",),
        architecture="Gemma3ForConditionalGeneration",
        classifier="Gemma3ForSequenceClassification",
        is_causal_lm=True,
        tied=True,
        llava_names=True,
        tower_infix="vision_model.",
    ),
    "gemma4": WholeModel(
        text_types=("gemma4_text",),
        architecture="Gemma4ForConditionalGeneration",
        is_causal_lm=True,
        tied=True,
        caps_logits=True,
        media_tokens=_GEMMA4_MEDIA,
    ),
    "gemma4_unified": WholeModel(
        text_types=("gemma4_unified_text",),
        architecture="Gemma4UnifiedForConditionalGeneration",
        is_causal_lm=True,
        tied=True,
        tower_stored_as={
            "model.embed_vision.patch_": "model.vision_embedder.patch_",
            "model.embed_vision.pos_": "model.vision_embedder.pos_",
            "model.embed_vision.multimodal_embedder.": "model.embed_vision.",
        },
        caps_logits=True,
        media_tokens=_GEMMA4_MEDIA,
    ),
    "mistral3": WholeModel(
        text_types=("mistral", "ministral3"),
        architecture="Mistral3ForConditionalGeneration",
        tied=True,
        llava_names=True,
    ),
    "qwen3_5": WholeModel(
        text_types=("qwen3_5_text",),
        architecture="Qwen3_5ForConditionalGeneration",
        classifier="Qwen3_5ForSequenceClassification",
    ),
    "qwen3_5_moe": WholeModel(
        text_types=("qwen3_5_moe_text",),
        architecture="Qwen3_5MoeForConditionalGeneration",
    ),
    "qwen3_vl": WholeModel(
        text_types=("qwen3_vl_text",),
        architecture="Qwen3VLForConditionalGeneration",
        has_text_class=False,
    ),
    "qwen3_vl_moe": WholeModel(
        text_types=("qwen3_vl_moe_text",),
        architecture="Qwen3VLMoeForConditionalGeneration",
        has_text_class=False,
        transposed_experts=True,
    ),
}
# The text models whose files may have multi-token prediction, which transformers passes over.
_WITH_MTP = ("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text", "exaone_moe", "mellum")
MTP = "mtp."
# DeepSeek and GLM store theirs as further layers, which a projection of their own tells apart.
_MTP_COUNT = "num_nextn_predict_layers"
_LAYER = re.compile(r"(?:model\.)?layers\.(\d{1,9})\.(.*)")
_ONLY_IN_MTP = "eh_proj.weight"
TEXT_IN_WHOLE = "model.language_model."  # what the text model alone calls "model."
_TOWER_MODULES = (
    "(vision_tower|multi_modal_projector|visual"
    "|audio_tower|embed_audio|embed_vision|vision_embedder)"
)
VISION = rf".*\b{_TOWER_MODULES}\..*"
_TOWER = re.compile(rf"(model\.)?{_TOWER_MODULES}\.")

WHOLE_CONFIG = "whole_config"
_TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
_LABELS = ("id2label", "label2id", "problem_type")
# The whole model's settings that the text model takes over.
_OUTER_SETTINGS = (*_TOKEN_IDS, *_LABELS, "num_labels", "quantization_config", "_name_or_path")
# Those that an export always takes from the text model's.
_RENEWED = ("dtype", "torch_dtype", "tie_word_embeddings", "transformers_version")
_NOT_KEPT = (*_RENEWED, "text_config", "architectures", "num_labels", "_name_or_path", CONFIG_KEY)


# Settings.


def text_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Returns the settings of the text model, be it a part of the checkpoint or all of it.

    They describe its weights as expanded. `architectures` goes on saying what it came from.
    """
    settings = expanded_settings(settings)
    model_type = settings.get("model_type")
    if not isinstance(model_type, str) or model_type not in WHOLE_MODELS:
        return settings
    whole = WHOLE_MODELS[model_type]
    text = _checked_text_config(whole, settings.get("text_config"))

    outer = {name: settings[name] for name in _OUTER_SETTINGS if settings.get(name) is not None}
    if text.get("pad_token_id") is not None:  # transformers embeds and pools by this one.
        outer.pop("pad_token_id", None)
    dtype = settings.get("dtype") or settings.get("torch_dtype")
    if dtype:
        outer["dtype"] = dtype
    tied = settings.get("tie_word_embeddings", whole.tied)
    if not isinstance(tied, bool | None):
        raise unsupported("tie_word_embeddings", tied, "true and false")
    architectures = [whole.architecture, *(settings.get("architectures") or ())]
    return {
        **text,
        **outer,
        "architectures": list(dict.fromkeys(architectures)),
        "tie_word_embeddings": bool(tied),
        WHOLE_CONFIG: {name: value for name, value in settings.items() if name not in _NOT_KEPT},
    }


def _checked_text_config(whole: WholeModel, stored: Any) -> dict[str, Any]:
    """Returns a `text_config` with the type that transformers reads it as."""
    if not isinstance(stored, dict):
        raise unsupported("text_config", stored, "a JSON object there")
    text = dict(stored)
    if len(whole.text_types) == 1 or "model_type" not in text:
        text["model_type"] = whole.text_types[0]
    if text["model_type"] not in whole.text_types:
        choices = " or ".join(whole.text_types)
        raise unsupported("text_config.model_type", text["model_type"], f"only {choices} there")
    if text["model_type"] == "mistral":  # Only a config of its own becomes a Ministral by them.
        text.pop("layer_types", None)
    # transformers applies it to the text model, but not to the whole.
    cap = text.get("final_logit_softcapping")
    if cap and not whole.caps_logits:
        raise unsupported("final_logit_softcapping", cap, "only None in a multimodal checkpoint")
    return text


def whole_settings(text: Mapping[str, Any], architecture: str, labelled: bool) -> dict[str, Any]:
    """Undoes `text_settings`: returns the whole model's settings, around the text model's.

    `labelled` says that the model has a score head.
    """
    outer = dict(text[WHOLE_CONFIG])
    for name in (*_TOKEN_IDS, *_LABELS, "vocab_size", "num_hidden_layers"):
        if name in text and (outer.get(name) is not None or (labelled and name in _LABELS)):
            outer[name] = text[name]
    outer |= {name: text[name] for name in _RENEWED if name in text}

    only_outer = (WHOLE_CONFIG, "architectures", "transformers_version")
    inner = {name: value for name, value in text.items() if name not in only_outer}
    return outer | {"architectures": [architecture], "text_config": inner}


def whole_model_of(config: Any) -> WholeModel | None:
    """Returns the kind of model whose text model has this config, if it came from one."""
    for whole in WHOLE_MODELS.values():
        came_from = whole.architecture in (config.architectures or ())
        if config.model_type in whole.text_types and came_from:
            return whole
    return None


def is_text_model(config: Any) -> bool:
    """Whether the config is that of a multimodal checkpoint's text model."""
    return whole_model_of(config) is not None


def media_token_ids(config: Any) -> list[int]:
    """Returns the ids that the config's whole model never embeds as text."""
    whole = whole_model_of(config)
    if whole is None:
        return []
    outer = getattr(config, WHOLE_CONFIG, {})
    ids = [outer.get(name, default) for name, default in whole.media_tokens.items()]
    return [each for each in ids if isinstance(each, int)]


def declares_mtp(config: Any, from_files: bool) -> bool:
    """Whether the config says that its checkpoint has multi-token prediction.

    DeepSeek's and GLM's classes say so by default, so they count only if read `from_files`.
    """
    as_layers = from_files and getattr(config, _MTP_COUNT, False)
    return bool(as_layers or getattr(config, "mtp_num_hidden_layers", 0))


def with_mtp_count(settings: dict[str, Any], carried: Collection[str]) -> dict[str, Any]:
    """Has an export's settings say how many layers of multi-token prediction it really has."""
    count = len(_mtp_layers(carried))
    is_apart = any(name.startswith(MTP) for name in carried)
    if count or (_MTP_COUNT in settings and not is_apart):
        return settings | {_MTP_COUNT: count}
    return settings


def exported_type(config: Any) -> str:
    """Returns the `model_type` of the config's exports."""
    return getattr(config, WHOLE_CONFIG, {}).get("model_type", config.model_type)


# Names.


def name_in_whole(name: str) -> str:
    """Returns the name that a tensor or a module of the text model has in the whole model."""
    return re.sub(r"^model\.", TEXT_IN_WHOLE, name)


def text_name(name: str) -> str:
    """Returns a tensor's name in the text model, from that in the whole model or in its files."""
    name = re.sub(r"^(model\.)?language_model\.(model\.)?", "model.", name)
    return name.replace("model.lm_head.", "lm_head.")


def is_in_tower(name: str) -> bool:
    """Whether a whole model's tensor or module is in a tower or in a tower's projector."""
    return _TOWER.match(name) is not None


def _mtp_layers(names: Iterable[str]) -> list[int]:
    """Returns the numbers of the layers among these tensors that are multi-token prediction."""
    matches = filter(None, map(_LAYER.fullmatch, names))
    return sorted(int(match[1]) for match in matches if match[2] == _ONLY_IN_MTP)


def text_tensors(tensors: Mapping[str, T]) -> dict[str, T]:
    return {text_name(name): tensor for name, tensor in tensors.items() if not is_in_tower(name)}


def split_tensors(config: Any, tensors: Mapping[str, T]) -> tuple[dict[str, T], dict[str, T]]:
    """Returns the text model's tensors under its own names, and the others as they are published.

    `tensors` are those of a checkpoint's files, or of a transformers model.
    """
    whole = whole_model_of(config)
    has_mtp = config.model_type in _WITH_MTP
    if whole is None and not has_mtp:
        return _split_mtp_layers(config, tensors)
    text = {}
    others = {}
    for name, tensor in tensors.items():
        if is_in_tower(name):
            others[_stored_tower_name(whole, name) if whole else name] = tensor
        elif has_mtp and name.startswith(MTP):
            others[name] = tensor
        else:
            text[text_name(name)] = tensor
    return text, others


def _split_mtp_layers(config: Any, tensors: Mapping[str, T]) -> tuple[dict[str, T], dict[str, T]]:
    """Numbers them on from the config's last layer, which an override may have moved."""
    numbers = {old: new for new, old in enumerate(_mtp_layers(tensors), config.num_hidden_layers)}
    text = {}
    others = {}
    for name, tensor in tensors.items():
        match = _LAYER.fullmatch(name)
        if match is not None and int(match[1]) in numbers:
            others[f"model.layers.{numbers[int(match[1])]}.{match[2]}"] = tensor
        else:
            text[name] = tensor
    return text, others


def stored_text_name(whole: WholeModel, name: str) -> str:
    """Returns the name that a tensor of the text model has in the whole model's files."""
    if whole.llava_names:
        return re.sub(r"^(?=(model|lm_head)\.)", "language_model.", name)
    return name_in_whole(name)


def _stored_tower_name(whole: WholeModel, name: str) -> str:
    for in_memory, in_files in whole.tower_stored_as.items():
        name = name.replace(in_memory, in_files)
    if not whole.llava_names or not name.startswith("model."):
        return name
    tower = "vision_tower."
    name = name.removeprefix("model.").replace(tower + whole.tower_infix, tower)
    return name.replace(tower, tower + whole.tower_infix)


def tower_module(whole: WholeModel, stored_name: str) -> str:
    """Returns peft's name for the module of a tensor in the tower's files."""
    module = stored_name.rpartition(".")[0].removeprefix("model.")
    return "model." + module.replace(f"vision_tower.{whole.tower_infix}", "vision_tower.")


def name_in_base(config: Any, name: str) -> str:
    """Returns the name that peft uses on the model that the config came from."""
    return name_in_whole(name) if is_text_model(config) else name
