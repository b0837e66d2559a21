"""The options of the family tables that take more than one field of a config to work out.

Each reading is a function of the config and a layer's number.
"""

from collections.abc import Callable
from typing import Any

from ..nn.rope import COMMON, KINDS

# From transformers' name to ours.
ACTIVATIONS = {
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu": "gelu",
    "silu": "silu",
    "swish": "silu",
    "relu": "relu",
    "relu2": "relu2",
}
LAYER_TYPES = ("full_attention", "sliding_attention")


def unsupported(name: str, value: Any, supported: Any) -> ValueError:
    """Returns the error for a setting whose value we lack."""
    return ValueError(
        f"the config has {name}={value!r:.200}, which is not supported; we have {supported}"
    )


def activation(name: str) -> Callable[[Any, int], str]:
    """Returns a reading of the activation that the field `name` holds."""

    def read(config: Any, layer: int) -> str:
        value = getattr(config, name)
        if value not in ACTIVATIONS:
            raise unsupported(name, value, ", ".join(ACTIVATIONS))
        return ACTIVATIONS[value]

    return read


def positive(name: str, power: float) -> Callable[[Any, int], float]:
    """Returns a reading of the field `name`, which must be positive, to that power."""

    def read(config: Any, layer: int) -> float:
        value = getattr(config, name)
        if not (isinstance(value, int | float) and value > 0):
            raise unsupported(name, value, "positive numbers")
        return value**power

    return read


def padding_id(config: Any, layer: int) -> int | None:
    return None if config.pad_token_id is None else config.pad_token_id % config.vocab_size


def has_window(config: Any, layer: int) -> bool:
    kind = config.layer_types[layer]
    if kind not in LAYER_TYPES:
        raise unsupported("layer_types", kind, " and ".join(LAYER_TYPES))
    return kind == "sliding_attention"


def window_by_layer(config: Any, layer: int) -> int | None:
    if not has_window(config, layer):
        return None
    if not config.sliding_window:
        raise ValueError(
            "the config's layer_types has sliding_attention, "
            f"but sliding_window={config.sliding_window}"
        )
    return config.sliding_window


def has_rope_by_layer(parameters: Any) -> bool:
    return any(kind in (parameters or {}) for kind in LAYER_TYPES)


def partial_rope(config: Any, layer: int) -> dict[str, Any]:
    """Reads a layer's rope, which may rotate only a part of each head.

    The keys that its kind has no use for are left out, as transformers passes over them too.
    """
    given = config.rope_parameters
    if has_rope_by_layer(given) and hasattr(config, "layer_types"):
        given = given.get(config.layer_types[layer]) or {}
        if given.get("truncate") is False:  # transformers looks for it only outside.
            supported = "that only in rope_parameters that all layers share"
            raise unsupported("truncate", False, supported)
    given = {
        name: value for name, value in given.items() if value is not None or name == "rope_type"
    }

    if given.get("rope_type") == "dynamic":  # It changes only positions that we refuse.
        given["rope_type"] = "default"
    kind = given.get("rope_type", "default")
    if str(kind) not in KINDS:
        raise unsupported("rope_type", kind, f"{', '.join(KINDS)} and dynamic")
    original_length = given.get("original_max_position_embeddings")
    if kind in ("yarn", "longrope") and original_length:
        given.setdefault("factor", config.max_position_embeddings / original_length)
    used = {name for names in (COMMON, *KINDS[kind]) for name in names}
    return {name: value for name, value in given.items() if name in used}


def rope(config: Any, layer: int) -> dict[str, Any]:
    """Reads a layer's rope, in a family that rotates whole heads."""
    given = partial_rope(config, layer)
    fraction = given.get("partial_rotary_factor", 1.0)
    if fraction != 1.0:
        raise unsupported("partial_rotary_factor", fraction, f"only 1.0 in {config.model_type}")
    return given


def smollm3_rope(config: Any, layer: int) -> dict[str, Any] | None:
    if len(config.no_rope_layers) < config.num_hidden_layers:
        raise unsupported("no_rope_layers", config.no_rope_layers, "a flag for each layer")
    return rope(config, layer) if config.no_rope_layers[layer] else None


def exaone4_rope(config: Any, layer: int) -> dict[str, Any] | None:
    if config.sliding_window is None or has_window(config, layer):
        return rope(config, layer)
    return None


def llama_4_scaling(config: Any, layer: int) -> tuple[float, int] | None:
    names = ("llama_4_scaling_beta", "original_max_position_embeddings")
    for name in names:
        if config.rope_parameters.get(name) is None:
            raise ValueError(f"the config's rope_parameters lack {name}, which scales the queries")
    beta, length = (config.rope_parameters[name] for name in names)
    return (beta, length) if beta != 0 else None


def bigcode_scale(config: Any, layer: int) -> float:
    if not config.scale_attn_weights:
        return 1.0
    head_size = config.n_embd // max(config.n_head, 1)
    return head_size**-0.5


def gpt2_scale(config: Any, layer: int) -> float:
    divisor = layer + 1 if config.scale_attn_by_inverse_layer_idx else 1
    return bigcode_scale(config, layer) / divisor


def qwen_mixer(config: Any, layer: int) -> str:
    """Names the block that mixes a layer's tokens, in a family that has linear attention."""
    blocks = {"full_attention": "attention", "linear_attention": "linear_attention"}
    kind = config.layer_types[layer]
    if kind not in blocks:
        raise unsupported("layer_types", kind, " and ".join(blocks))
    return blocks[kind]


def qwen_mlp(config: Any, layer: int) -> str:
    """Names a layer's second block, in a family where only some layers need have experts."""
    if config.decoder_sparse_step < 1:
        raise unsupported("decoder_sparse_step", config.decoder_sparse_step, "1 or more")
    sparse = (
        config.num_experts > 0
        and (layer + 1) % config.decoder_sparse_step == 0
        and layer not in config.mlp_only_layers
    )
    return "experts" if sparse else "mlp"
