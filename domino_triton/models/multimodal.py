"""The text model of a checkpoint that also sees images.

We load that alone, and it is a family like any other.
"""

import re
from collections.abc import Mapping
from typing import Any, TypeVar

from .readings import unsupported

T = TypeVar("T")

# By the whole model's type: the text model's type, and the whole model's architecture.
TEXT_MODELS = {"gemma3": ("gemma3_text", "Gemma3ForConditionalGeneration")}
VISION = r".*\b(vision_tower|multi_modal_projector)\..*"
# The whole model's settings that the text model takes over.
_OUTER_SETTINGS = (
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
    """Returns the text model's settings, or those of any other config as they are.

    `architectures` goes on saying what the text model came from.
    """
    model_type = settings.get("model_type")
    if not isinstance(model_type, str) or model_type not in TEXT_MODELS:
        return settings
    text_type, architecture = TEXT_MODELS[model_type]
    text = settings.get("text_config") or {}
    if not isinstance(text, dict):
        raise unsupported("text_config", text, "a JSON object there")
    # transformers applies it to the text model, but not to the whole.
    cap = text.get("final_logit_softcapping")
    if cap:
        raise unsupported("final_logit_softcapping", cap, "only None in a multimodal checkpoint")

    outer = {name: settings[name] for name in _OUTER_SETTINGS if settings.get(name) is not None}
    if text.get("pad_token_id") is not None:  # transformers embeds and pools by this one.
        outer.pop("pad_token_id", None)
    architectures = [architecture, *(settings.get("architectures") or ())]
    return {
        **text,
        **outer,
        "model_type": text_type,
        "architectures": list(dict.fromkeys(architectures)),
        "tie_word_embeddings": bool(settings.get("tie_word_embeddings", True)),
    }


def is_text_model(config: Any) -> bool:
    """Whether the config is that of a multimodal checkpoint's text model."""
    own = config.architectures or ()
    return any(architecture in own for _, architecture in TEXT_MODELS.values())


def text_name(name: str) -> str:
    """Returns a tensor's name in the text model, from that in the whole model or in its files."""
    name = re.sub(r"^(model\.)?language_model\.(model\.)?", "model.", name)
    return name.replace("model.lm_head.", "lm_head.")


def text_tensors(tensors: Mapping[str, T]) -> dict[str, T]:
    return {
        text_name(name): tensor
        for name, tensor in tensors.items()
        if not re.fullmatch(VISION, name)
    }


def name_in_base(config: Any, name: str) -> str:
    """Returns the name that peft uses on the model that the config came from."""
    return re.sub(r"^model\.", "model.language_model.", name) if is_text_model(config) else name
