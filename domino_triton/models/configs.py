"""transformers configs from presets, folders and hub names."""

import copy
import json
import os
import warnings
from pathlib import Path
from typing import Any

from .families import family_named
from .hub import fetch
from .presets import PRESETS


def _replace_rope(settings: dict[str, Any], rope: dict[str, Any], default_theta: float) -> None:
    """The base stays unless `rope` has one."""
    old = (settings.pop("rope_scaling", None) or {}) | (settings.pop("rope_parameters", None) or {})
    theta = old.get("rope_theta") or settings.get("rope_theta") or default_theta
    settings["rope_parameters"] = {"rope_type": rope.get("type", "default"), "rope_theta": theta, **rope}


def _update_layer_types(settings: dict[str, Any], changed: set[str], derived: bool) -> None:
    """Cuts the list to the new depth, or drops it where transformers derives it from other settings."""
    windows = {"use_sliding_window", "sliding_window", "max_window_layers"}
    if derived and changed & windows and "layer_types" not in changed:
        settings.pop("layer_types", None)
    if "num_hidden_layers" in changed:
        kinds, depth = settings.pop("layer_types", None), settings.get("num_hidden_layers")
        if kinds and isinstance(depth, int) and len(kinds) >= depth:
            settings["layer_types"] = kinds[:depth]


def as_transformers_reads(settings: dict[str, Any]) -> dict[str, Any]:
    """A stored Mistral config with `layer_types` is a Ministral's."""
    alternating = settings.get("model_type") == "mistral" and "layer_types" in settings
    return settings | {"model_type": "ministral"} if alternating else settings


def config_from_settings(settings: dict[str, Any], overrides: dict[str, Any] | None = None) -> Any:
    """An override that the family does not know is an error, not a new attribute."""
    from transformers import AutoConfig

    settings = copy.deepcopy(as_transformers_reads(settings))
    family_named(kind := settings.pop("model_type", None))  # Refuses the others before transformers sees them.
    known, rope = AutoConfig.for_model(kind), {}
    for name, value in (overrides or {}).items():
        if name == "rope_theta" and kind != "gpt2":
            rope = {name: value}
        elif not hasattr(known, name):
            raise ValueError(f"{name}={value!r} is not a setting of a {kind} config")
        elif name in ("rope_scaling", "rope_parameters"):
            _replace_rope(settings, value or {}, known.rope_parameters["rope_theta"])
        else:
            settings[known.attribute_map.get(name, name)] = value
    _update_layer_types(settings, set(overrides or ()), derived=hasattr(known, "max_window_layers"))
    try:
        config = AutoConfig.for_model(kind, **settings)
    except Exception as error:  # transformers validates with exception types of its own.
        raise ValueError(f"the {kind} config is not valid: {error}") from None
    if kind == "ministral" and config.head_dim is None:  # transformers' Ministral cannot do without it.
        config.head_dim = config.hidden_size // config.num_attention_heads
    if rope:
        config.rope_parameters |= rope
    return config


def read_json(path: Path) -> Any:
    """In any of the encodings that JSON is saved in, with or without a BOM."""
    try:
        value = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise ValueError(f"{path} holds a {type(value).__name__}, not a JSON object")
    return value


def load_config(source: Any, **overrides: Any) -> Any:
    """From a transformers config, a preset's name, a folder or a hub name. The caller's object is not changed."""
    if not isinstance(source, str | os.PathLike):
        if not hasattr(source, "model_type"):
            raise TypeError(
                f"a {type(source).__name__} is not a transformers config; the presets are {', '.join(PRESETS)}"
            )
        settings = source.to_dict()
        if source.model_type == "mistral" and settings.pop("layer_types", None):
            warnings.warn(
                "transformers' Mistral ignores layer_types, and so do we; use a MinistralConfig", stacklevel=3
            )
        return config_from_settings(settings, overrides)
    if is_preset(source):
        return config_from_settings(PRESETS[str(source)], overrides)
    return config_from_settings(read_json(fetch(source, ["config.json"]) / "config.json"), overrides)


def is_preset(name: str | os.PathLike[str]) -> bool:
    return name in PRESETS and not (Path(name) / "config.json").is_file()
