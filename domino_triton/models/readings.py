"""The options of the family tables that take more than one field of a config to work out.

Each reading is a function of the config and a layer's number.
"""

import math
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


def flag(name: str) -> Callable[[Any, int], bool]:
    """Returns a reading of the field `name`, in which None means False."""
    return lambda config, layer: bool(getattr(config, name))


def if_group_limited(name: str) -> Callable[[Any, int], int | None]:
    """Returns a reading of the field `name`, which DeepSeek-V2's plain top k does not use."""

    def read(config: Any, layer: int) -> int | None:
        if config.topk_method != "group_limited_greedy":
            return None
        return getattr(config, name) or 0  # None is then refused

    return read


def of_layer(name: str) -> Callable[[Any, int], Any]:
    """Returns a reading of the field `name`, which `per_layer_config` may change."""

    def read(config: Any, layer: int) -> Any:
        try:
            return getattr(config.per_layer_config[config.layer_types[layer]], name)
        except ValueError as error:  # transformers makes one rope for each type of layer.
            raise ValueError(f"the config's per_layer_config is not valid: {error}") from None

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
    if fraction != 1.0 and given.get("rope_type") != "proportional":  # Its other angles are 0.
        raise unsupported(
            "partial_rotary_factor",
            fraction,
            f"only 1.0 in {config.model_type}, unless the rope_type is 'proportional'",
        )
    return given


def smollm3_rope(config: Any, layer: int) -> dict[str, Any] | None:
    if len(config.no_rope_layers) < config.num_hidden_layers:
        raise unsupported("no_rope_layers", config.no_rope_layers, "a flag for each layer")
    return rope(config, layer) if config.no_rope_layers[layer] else None


def exaone4_rope(config: Any, layer: int) -> dict[str, Any] | None:
    if config.sliding_window is None or has_window(config, layer):
        return rope(config, layer)
    return None


def rope_with_window(config: Any, layer: int) -> dict[str, Any] | None:
    return rope(config, layer) if has_window(config, layer) else None


def granite_rope(config: Any, layer: int) -> dict[str, Any] | None:
    if len(config.layer_rope_theta) < config.num_hidden_layers:
        raise unsupported("layer_rope_theta", config.layer_rope_theta, "a base for each layer")
    theta = config.layer_rope_theta[layer]
    return rope(config, layer) | {"rope_theta": theta} if theta else None


def latent_rope(config: Any, layer: int) -> dict[str, Any]:
    if config.head_dim != config.qk_rope_head_dim:  # transformers sizes the rope by it.
        raise unsupported("head_dim", config.head_dim, "only qk_rope_head_dim in latent attention")
    return rope(config, layer)


def latent_heads(config: Any, layer: int) -> int:
    heads = config.num_attention_heads
    if config.num_key_value_heads != heads:
        supported = f"only num_attention_heads={heads} in latent attention"
        raise unsupported("num_key_value_heads", config.num_key_value_heads, supported)
    return heads


def latent_scale(config: Any, layer: int) -> float | None:
    """Reads the scale of the scores, which YaRN's `mscale_all_dim` raises. None is the usual."""
    given = config.rope_parameters
    mscale = given.get("mscale_all_dim")
    if given.get("rope_type", "default") == "default" or not mscale:
        return None
    for name in "factor", "mscale_all_dim":
        if not isinstance(given.get(name), int | float):
            raise unsupported(name, given.get(name), "only numbers in a rope with mscale_all_dim")
    magnitude = 1 + 0.1 * mscale * math.log(max(given["factor"], 1))
    size = config.qk_nope_head_dim + config.qk_rope_head_dim
    return magnitude**2 * max(size, 1) ** -0.5


def minicpm_residual_scale(config: Any, layer: int) -> float:
    return positive("scale_depth", 1)(config, layer) * config.num_hidden_layers**-0.5


def minicpm_logit_scale(config: Any, layer: int) -> float:
    return positive("dim_model_base", 1)(config, layer) / config.hidden_size


def gemma4_k_eq_v(config: Any, layer: int) -> bool:
    return config.attention_k_eq_v and not has_window(config, layer)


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


def mlp_after_dense(config: Any, layer: int) -> str:
    """Names a layer's second block, in a family whose first few layers have no experts."""
    if config.first_k_dense_replace is None:
        raise unsupported("first_k_dense_replace", None, "whole numbers")
    return "experts" if layer >= config.first_k_dense_replace else "mlp"


def listed_mlp(config: Any, layer: int) -> str:
    """Names a layer's second block, in a family whose config lists them."""
    blocks = {"dense": "mlp", "sparse": "experts"}
    kinds = config.mlp_layer_types
    if len(kinds) < config.num_hidden_layers or kinds[layer] not in blocks:
        raise unsupported("mlp_layer_types", kinds, "dense or sparse for each layer")
    return blocks[kinds[layer]]


def shared_width(name: str) -> Callable[[Any, int], int]:
    """Returns a reading of the width of all shared experts, whose number is the field `name`."""

    def read(config: Any, layer: int) -> int:
        count = getattr(config, name)
        if not count or count < 1:  # transformers would expect matrices of no size in an export.
            raise unsupported(name, count, "1 or more")
        return count * config.moe_intermediate_size

    return read


def swiglu_clamp(config: Any, layer: int) -> tuple[float, float]:
    alpha, limit = (positive(name, 1)(config, layer) for name in ("swiglu_alpha", "swiglu_limit"))
    return alpha, limit
