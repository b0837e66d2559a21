"""Keeps a config's lists with an entry for each layer in step with a user's overrides."""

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


def has_linear_layers(config_class: Any) -> bool:
    return hasattr(config_class, "linear_num_key_heads")


def update_layer_lists(settings: dict[str, Any], changed: set[str], config_class: Any) -> None:
    """Cuts each list to the new depth, or drops it if what it follows from has `changed`."""
    if has_linear_layers(config_class):
        _update_interval(settings, changed)
        type_settings = {INTERVAL}
    elif hasattr(config_class, "use_sliding_window"):
        type_settings = _WINDOW_SETTINGS
    else:
        type_settings = {"sliding_window_pattern"}
    follows_from = {"layer_types": type_settings, "no_rope_layers": {"no_rope_layer_interval"}}
    for name in follows_from.keys() - changed:
        if changed & follows_from[name]:
            settings.pop(name, None)
        if "num_hidden_layers" in changed:
            entries = settings.pop(name, None)
            depth = settings.get("num_hidden_layers")
            if entries and isinstance(depth, int) and len(entries) >= depth:
                settings[name] = entries[:depth]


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
