"""Options that take more than one field of a config to work out. Each function takes it and a layer's number."""

from collections.abc import Callable
from typing import Any

from ..nn.rope import COMMON, KINDS

ACTIVATIONS = {
    **dict.fromkeys(("gelu_new", "gelu_pytorch_tanh", "gelu_fast"), "gelu_tanh"),
    **{"gelu": "gelu", "silu": "silu", "swish": "silu", "relu": "relu", "relu2": "relu2"},
}
LAYER_TYPES = ("full_attention", "sliding_attention")


def lacking(name: str, value: Any, have: Any) -> ValueError:
    return ValueError(
        f"the config has {name}={value!r:.200}, which is not supported; we have {have}"
    )


def activation(name: str) -> Callable[[Any, int], str]:
    def read(config: Any, layer: int) -> str:
        if (value := getattr(config, name)) not in ACTIVATIONS:
            raise lacking(name, value, ", ".join(ACTIVATIONS))
        return ACTIVATIONS[value]

    return read


def positive(name: str, power: float) -> Callable[[Any, int], float]:
    """The field to that power."""

    def read(config: Any, layer: int) -> float:
        if not (isinstance(value := getattr(config, name), int | float) and value > 0):
            raise lacking(name, value, "positive numbers")
        return value**power

    return read


def padding_id(config: Any, layer: int) -> int | None:
    return None if config.pad_token_id is None else config.pad_token_id % config.vocab_size


def slides(config: Any, layer: int) -> bool:
    if (kind := config.layer_types[layer]) not in LAYER_TYPES:
        raise lacking("layer_types", kind, " and ".join(LAYER_TYPES))
    return kind == "sliding_attention"


def window_by_layer(config: Any, layer: int) -> int | None:
    if slides(config, layer) and not config.sliding_window:
        raise ValueError(
            f"the config's layer_types has sliding_attention, but sliding_window={config.sliding_window}"
        )
    return config.sliding_window if slides(config, layer) else None


def has_rope_by_layer(parameters: Any) -> bool:
    return any(kind in (parameters or {}) for kind in LAYER_TYPES)


def partial_rope(config: Any, layer: int) -> dict[str, Any]:
    """Less the keys that its kind has no use for, which transformers passes over too."""
    given = config.rope_parameters
    if has_rope_by_layer(given) and hasattr(config, "layer_types"):
        given = given.get(config.layer_types[layer]) or {}
        if given.get("truncate") is False:  # transformers looks for it only outside.
            raise lacking("truncate", False, "that only in rope_parameters that all layers share")
    given = {
        name: value for name, value in given.items() if value is not None or name == "rope_type"
    }
    if (
        kind := given.get("rope_type", "default")
    ) == "dynamic":  # It changes only positions that we refuse.
        given["rope_type"] = kind = "default"
    if str(kind) not in KINDS:
        raise lacking("rope_type", kind, f"{', '.join(KINDS)} and dynamic")
    if kind in ("yarn", "longrope") and (original := given.get("original_max_position_embeddings")):
        given.setdefault("factor", config.max_position_embeddings / original)
    return {
        name: value
        for name, value in given.items()
        if any(name in names for names in (COMMON, *KINDS[kind]))
    }


def rope(config: Any, layer: int) -> dict[str, Any]:
    """For a family that turns whole heads."""
    if (share := (given := partial_rope(config, layer)).get("partial_rotary_factor", 1.0)) != 1.0:
        raise lacking("partial_rotary_factor", share, f"only 1.0 in {config.model_type}")
    return given


def smollm3_rope(config: Any, layer: int) -> dict[str, Any] | None:
    if len(config.no_rope_layers) < config.num_hidden_layers:
        raise lacking("no_rope_layers", config.no_rope_layers, "a flag for each layer")
    return rope(config, layer) if config.no_rope_layers[layer] else None


def exaone4_rope(config: Any, layer: int) -> dict[str, Any] | None:
    return rope(config, layer) if config.sliding_window is None or slides(config, layer) else None


def bigcode_scale(config: Any, layer: int) -> float:
    return (config.n_embd // max(config.n_head, 1)) ** -0.5 if config.scale_attn_weights else 1.0


def gpt2_scale(config: Any, layer: int) -> float:
    return bigcode_scale(config, layer) / (
        layer + 1 if config.scale_attn_by_inverse_layer_idx else 1
    )


def qwen_moe_sublayers(config: Any, layer: int) -> list[str]:
    if config.decoder_sparse_step < 1:
        raise lacking("decoder_sparse_step", config.decoder_sparse_step, "1 or more")
    sparse = (
        config.num_experts > 0
        and (layer + 1) % config.decoder_sparse_step == 0
        and layer not in config.mlp_only_layers
    )
    return ["attention", "experts" if sparse else "mlp"]
