"""The text model of a checkpoint that also sees images. We load that alone, and it is a family like any other."""

import re
from collections.abc import Mapping
from typing import Any, TypeVar

from .readings import lacking

T = TypeVar("T")
TEXT_MODELS = {
    "gemma3": ("gemma3_text", "Gemma3ForConditionalGeneration")
}  # with the whole model's architecture
VISION = r".*\b(vision_tower|multi_modal_projector)\..*"
_OUTER = (
    "bos_token_id",
    "eos_token_id",
    "pad_token_id",
    "quantization_config",
    "_name_or_path",
    "id2label",
    "label2id",
    "problem_type",
)


def text_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Any other config is returned as it is. `architectures` goes on saying what the text model came from."""
    if not isinstance(kind := settings.get("model_type"), str) or kind not in TEXT_MODELS:
        return settings
    (family, architecture), text = TEXT_MODELS[kind], settings.get("text_config") or {}
    if not isinstance(text, dict):
        raise lacking("text_config", text, "a JSON object there")
    if cap := text.get(
        "final_logit_softcapping"
    ):  # transformers applies it to the text model, but not to the whole.
        raise lacking("final_logit_softcapping", cap, "only None in a multimodal checkpoint")
    outer = {name: settings[name] for name in _OUTER if settings.get(name) is not None}
    architectures = list(dict.fromkeys([architecture, *(settings.get("architectures") or ())]))
    tied = bool(settings.get("tie_word_embeddings", True))
    return (
        text
        | outer
        | {"model_type": family, "architectures": architectures, "tie_word_embeddings": tied}
    )


def is_text_model(config: Any) -> bool:
    return any(
        architecture in (config.architectures or ()) for _, architecture in TEXT_MODELS.values()
    )


def text_name(name: str) -> str:
    """From its name in the whole model: in memory, or in the files."""
    return re.sub(r"^(model\.)?language_model\.(model\.)?", "model.", name).replace(
        "model.lm_head.", "lm_head."
    )


def text_tensors(tensors: Mapping[str, T]) -> dict[str, T]:
    return {
        text_name(name): tensor
        for name, tensor in tensors.items()
        if not re.fullmatch(VISION, name)
    }


def name_in_base(config: Any, name: str) -> str:
    """As peft calls it on the model that the config came from."""
    return re.sub(r"^model\.", "model.language_model.", name) if is_text_model(config) else name
