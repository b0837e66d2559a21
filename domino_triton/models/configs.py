"""transformers configs from presets, folders and hub names."""

import copy
import os
import warnings
from pathlib import Path
from typing import Any

from .checksums import CONFIG_KEY
from .families import family_named
from .hub import fetch, read_json
from .limits import check_limits
from .multimodal import text_settings
from .presets import PRESETS
from .readings import has_rope_by_layer, lacking

_WINDOWS = {
    "use_sliding_window",
    "sliding_window",
    "max_window_layers",
    "no_rope_layers",
    "no_rope_layer_interval",
}
_ROPE = (
    "rope_scaling",
    "rope_parameters",
    "rope_theta",
    "partial_rotary_factor",
)  # in the order in which they apply


def _override_rope(old: dict[str, Any], name: str, value: Any) -> dict[str, Any]:
    """What a new kind does not give stays: the base, and the share of a head that turns.

    Where layers have their own, these names mean those of full attention, as in a published config.
    """
    if has_rope_by_layer(old) and name == "rope_parameters" and has_rope_by_layer(value):
        return {
            kind: _override_rope(own, name, value[kind]) if kind in value else own
            for kind, own in old.items()
        }
    if has_rope_by_layer(old):
        return old | {"full_attention": _override_rope(old["full_attention"], name, value)}
    if name in ("rope_theta", "partial_rotary_factor"):
        return old | {name: value}
    kept = {key: old[key] for key in ("rope_theta", "partial_rotary_factor") if key in old}
    return kept | {"rope_type": (value or {}).get("type", "default"), **(value or {})}


def _update_lists(settings: dict[str, Any], changed: set[str], known: Any) -> None:
    """Cuts each list of layers to the new depth, or drops it where a setting that it follows from has changed."""
    windows = _WINDOWS if hasattr(known, "use_sliding_window") else {"sliding_window_pattern"}
    for name, follows in ("layer_types", windows), ("no_rope_layers", {"no_rope_layer_interval"}):
        if changed & follows and name not in changed:
            settings.pop(name, None)
        if "num_hidden_layers" in changed:
            entries, depth = settings.pop(name, None), settings.get("num_hidden_layers")
            if entries and isinstance(depth, int) and len(entries) >= depth:
                settings[name] = entries[:depth]


def _update_labels(settings: dict[str, Any], overrides: dict[str, Any]) -> None:
    """Drops the stored labels' names if there is now another number of them."""
    if "num_labels" not in overrides:
        return
    count = overrides["num_labels"]
    if type(count) is not int or count < 1:
        raise ValueError(f"num_labels={count!r} is not a whole number of at least 1")
    if len(settings.get("id2label") or ()) != count:
        if overrides.get("id2label"):
            raise ValueError(
                f"num_labels={count} contradicts id2label={overrides['id2label']!r:.80}"
            )
        for name in {"id2label", "label2id", "problem_type"} - overrides.keys():
            settings.pop(name, None)


def as_transformers_reads(settings: dict[str, Any]) -> dict[str, Any]:
    """A stored Mistral config with `layer_types` is a Ministral's, and of a multimodal one we take the text model's."""
    alternating = settings.get("model_type") == "mistral" and "layer_types" in settings
    return settings | {"model_type": "ministral"} if alternating else text_settings(settings)


def _validated(kind: str, settings: dict[str, Any]) -> Any:
    from transformers import AutoConfig

    try:
        return AutoConfig.for_model(kind, **settings)
    except Exception as error:  # transformers validates with exception types of its own.
        raise ValueError(f"the {kind} config is not valid: {error}") from None


def config_from_settings(settings: dict[str, Any], overrides: dict[str, Any] | None = None) -> Any:
    """An override that the family does not know is an error, not a new attribute."""
    from transformers import CONFIG_MAPPING

    settings, overrides = copy.deepcopy(as_transformers_reads(settings)), overrides or {}
    family = family_named(
        kind := settings.pop("model_type", None)
    )  # Refuses the others before transformers sees them.
    if by_layer := (settings | overrides).get("per_layer_config"):
        raise lacking(
            "per_layer_config", by_layer, "layers that differ only in window, rope and experts"
        )
    known = CONFIG_MAPPING[kind]
    settings.pop(CONFIG_KEY, None)
    unlisted = [*known.attribute_map, *(["head_dim"] if family.reads("head_dim") else [])]
    for name, value in overrides.items():
        if not (name in unlisted or hasattr(known, "rope_parameters" if name in _ROPE else name)):
            raise ValueError(f"{name}={value!r} is not a setting of a {kind} config")
        if name not in _ROPE:
            stored = known.attribute_map.get(name, name)
            settings = {
                key: each
                for key, each in settings.items()
                if known.attribute_map.get(key) != stored
            }
            settings[stored] = value
    check_limits(settings)
    _update_labels(settings, overrides)
    _update_lists(settings, set(overrides), known)
    if given := [name for name in _ROPE if name in overrides]:
        rope = _validated(kind, settings).rope_parameters
        for name in given:
            rope = _override_rope(rope, name, overrides[name])
        settings = {name: value for name, value in settings.items() if name not in _ROPE} | {
            "rope_parameters": rope
        }
    config = _validated(kind, settings)
    if (
        kind == "ministral" and config.head_dim is None
    ):  # transformers' Ministral cannot do without it.
        config.head_dim = config.hidden_size // config.num_attention_heads
    return config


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
                "transformers' Mistral ignores layer_types, and so do we; use a MinistralConfig",
                stacklevel=3,
            )
        return config_from_settings(settings, overrides)
    if is_preset(source):
        return config_from_settings(PRESETS[str(source)], overrides)
    return config_from_settings(
        read_json(fetch(source, ["config.json"]) / "config.json"), overrides
    )


def is_preset(name: str | os.PathLike[str]) -> bool:
    return name in PRESETS and not (Path(name) / "config.json").is_file()
