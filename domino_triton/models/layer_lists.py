"""Keeps a config's lists with an entry for each layer in step with a user's overrides."""

from collections.abc import Mapping
from typing import Any

from .readings import unsupported

# In a model with linear attention, each run of this many layers ends with full attention.
INTERVAL = "full_attention_interval"
_DEFAULT_INTERVAL = 4
# The settings from which transformers works out which layers have a window.
_WINDOW_SETTINGS = {
    "use_sliding_window",
    "sliding_window",
    "max_window_layers",
    "no_rope_layers",
    "no_rope_layer_interval",
}
# Gemma 4 is published with these two, of which transformers makes `per_layer_config`.
GLOBAL_HEADS = {"head_dim": "global_head_dim", "num_key_value_heads": "num_global_key_value_heads"}
_PER_LAYER_SETTINGS = {*GLOBAL_HEADS.values(), "num_hidden_layers", "layer_types"}


def has_linear_layers(config_class: Any) -> bool:
    return hasattr(config_class, "linear_num_key_heads")


def update_layer_lists(settings: dict[str, Any], changed: set[str], config_class: Any) -> None:
    """Cuts each list to the new depth, or drops it if what it follows from has `changed`."""
    if has_linear_layers(config_class):
        _update_interval(settings, changed)
        type_settings = {INTERVAL}
    elif any(hasattr(config_class, name) for name in ("use_sliding_window", "max_window_layers")):
        type_settings = _WINDOW_SETTINGS
    else:
        type_settings = {"sliding_window_pattern"}
    follows_from = {
        "layer_types": type_settings,
        "no_rope_layers": {"no_rope_layer_interval"},
        "mlp_layer_types": {"first_k_dense_replace"},
        "layer_rope_theta": set(),
    }
    for name in follows_from.keys() - changed:
        if changed & follows_from[name]:
            settings.pop(name, None)
        if "num_hidden_layers" in changed:
            entries = settings.pop(name, None)
            depth = settings.get("num_hidden_layers")
            if entries and isinstance(depth, int) and len(entries) >= depth:
                settings[name] = entries[:depth]


def check_per_layer_config(by_layer: Any, allowed: tuple[str, ...]) -> None:
    if not by_layer:
        return
    layers = by_layer.values() if isinstance(by_layer, Mapping) else [None]
    if not all(isinstance(each, Mapping) and each.keys() <= set(allowed) for each in layers):
        differences = " and ".join(allowed) or "window, rope and experts"
        raise unsupported("per_layer_config", by_layer, f"layers that differ only in {differences}")


def update_global_heads(settings: dict[str, Any], overrides: Mapping[str, Any]) -> None:
    """Prepares Gemma 4's stored settings for overrides that bear on its `per_layer_config`.

    That is put back into the published form, from which transformers makes it anew.
    """
    if "per_layer_config" in overrides:
        for name in overrides.keys() & GLOBAL_HEADS.values():
            raise ValueError(f"{name} and per_layer_config both size the heads; give one of them")
        return
    if not overrides.keys() & _PER_LAYER_SETTINGS:
        return
    kinds = settings.get("layer_types") or []
    full_layers = _full_layers(settings)
    depth = overrides.get("num_hidden_layers", len(kinds))
    is_cut = isinstance(depth, int) and depth < len(kinds) and "layer_types" not in overrides
    if is_cut and depth - 1 not in full_layers:
        depths = ", ".join(str(number + 1) for number in full_layers[:3])
        raise ValueError(
            f"num_hidden_layers={depth} would end with sliding attention, and transformers gives "
            f"Gemma 4's last layer full attention; use a depth such as {depths}"
        )

    if "per_layer_config" in settings:
        heads = _global_heads(settings)
        stored = settings.pop("per_layer_config")
        if heads is None:
            raise ValueError(
                f"the overrides cannot be applied to per_layer_config={stored!r:.80}; give it too"
            )
        for name, global_name in GLOBAL_HEADS.items():
            settings[global_name] = heads.get(name)
        if settings["global_head_dim"] is None:
            settings["global_head_dim"] = overrides.get("head_dim", settings.get("head_dim"))
    kv_heads = overrides.get("num_global_key_value_heads")
    if kv_heads and not (settings | dict(overrides)).get("attention_k_eq_v"):
        raise ValueError(f"num_global_key_value_heads={kv_heads} needs attention_k_eq_v=True")


def with_published_heads(settings: dict[str, Any]) -> dict[str, Any]:
    """Replaces Gemma 4's `per_layer_config` with the published settings, if they say the same.

    Earlier versions of transformers, and other programs, read only those.
    """
    differences = _global_heads(settings)
    if differences is None:
        return settings
    heads = {name: differences.get(name, settings[name]) for name in GLOBAL_HEADS}
    if not settings.get("attention_k_eq_v", True):  # Then the published KV heads do not count.
        if heads["num_key_value_heads"] != settings["num_key_value_heads"]:
            return settings
        heads["num_key_value_heads"] = None
    others = {name: value for name, value in settings.items() if name != "per_layer_config"}
    return others | {GLOBAL_HEADS[name]: value for name, value in heads.items()}


def _full_layers(settings: Mapping[str, Any]) -> list[int]:
    kinds = settings.get("layer_types") or []
    return [number for number, kind in enumerate(kinds) if kind == "full_attention"]


def _global_heads(settings: Mapping[str, Any]) -> Mapping[str, int] | None:
    """Returns what `per_layer_config` gives every full-attention layer; None if it says more."""
    stored = settings.get("per_layer_config") or {}
    by_layer = {int(number): each for number, each in stored.items() if each}
    heads: Mapping[str, int] = next(iter(by_layer.values()), {})
    is_uniform = not by_layer or by_layer == dict.fromkeys(_full_layers(settings), heads)
    return heads if is_uniform else None


def _update_interval(settings: dict[str, Any], changed: set[str]) -> None:
    """Leaves an interval that gives `layer_types`, wherever transformers is to make that anew."""
    interval = settings.get(INTERVAL, _DEFAULT_INTERVAL)
    if type(interval) is not int or interval < 1:
        raise unsupported(INTERVAL, interval, "whole numbers from 1")
    kinds = settings.get("layer_types")
    if not isinstance(kinds, list) or _follows(kinds, interval):
        return

    if "layer_types" in changed:
        if INTERVAL in changed:
            raise ValueError(f"{INTERVAL}={interval} contradicts layer_types={kinds!r:.80}")
        settings.pop(INTERVAL, None)
        return
    depth = settings.get("num_hidden_layers")
    deeper = "num_hidden_layers" in changed and isinstance(depth, int) and depth > len(kinds)
    if deeper and INTERVAL not in changed:
        if "full_attention" not in kinds or not _follows(kinds, kinds.index("full_attention") + 1):
            raise ValueError(
                f"num_hidden_layers={depth} is more than the {len(kinds)} layer_types, which have "
                f"no period to go on with; give layer_types or {INTERVAL} too"
            )
        settings[INTERVAL] = kinds.index("full_attention") + 1


def _follows(kinds: list[str], interval: int) -> bool:
    return all(
        (kind == "full_attention") == (number % interval == 0)
        for number, kind in enumerate(kinds, start=1)
    )
