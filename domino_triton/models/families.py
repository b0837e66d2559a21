"""A family is a table of names and a reading of its config. What a config asks for and we lack is refused by name."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ..nn.attention import Attention
from ..nn.embedding import Embedding
from ..nn.head import Head
from ..nn.mlp import MLP
from ..nn.rope import Rope

ACTIVATIONS = {
    **dict.fromkeys(("gelu_new", "gelu_pytorch_tanh", "gelu_fast"), "gelu_tanh"),
    **{"gelu": "gelu", "silu": "silu", "swish": "silu", "relu": "relu"},
}
Parts = tuple[Embedding, list[tuple[Attention, MLP]], Head]


@dataclass(frozen=True)
class Family:
    architecture: str
    base: str  # the prefix that some checkpoints leave out
    layer: str
    names: Mapping[str, str]  # ours, less ".weight" or ".bias", to transformers'
    build: Callable[[Any], Parts]
    lora_targets: tuple[str, ...] = ("q_proj", "v_proj")  # peft's default
    fused: tuple[str, ...] = ()  # ours that lie end to end in one of theirs
    transposed: bool = False  # the layers' matrices are stored [in, out]
    scaled: tuple[str, ...] = ()  # these start 1 / sqrt(2 * layers) smaller
    ignored: tuple[str, ...] = ()  # endings of stored tensors that are not weights
    required: Mapping[str, Any] = field(default_factory=dict)  # settings of which we have one value only


def _lacking(name: str, value: Any, have: Any) -> ValueError:
    return ValueError(f"the config has {name}={value!r}, which is not supported; we have {have}")


def _activation(config: Any, name: str) -> str:
    if (value := getattr(config, name)) not in ACTIVATIONS:
        raise _lacking(name, value, ", ".join(ACTIVATIONS))
    return ACTIVATIONS[value]


def _gpt2(config: Any) -> Parts:
    hidden, eps = config.n_embd, config.layer_norm_epsilon
    common: dict[str, Any] = {"bias": True, "norm": "layer", "eps": eps, "residual_dropout": config.resid_pdrop}

    def layer(number: int) -> tuple[Attention, MLP]:
        scale = (hidden // config.n_head) ** -0.5 if config.scale_attn_weights else 1.0
        scale /= number + 1 if config.scale_attn_by_inverse_layer_idx else 1
        attention = Attention(hidden, config.n_head, scale=scale, dropout=config.attn_pdrop, **common)
        return attention, MLP(hidden, config.n_inner, activation=_activation(config, "activation_function"), **common)

    embedding = Embedding(hidden, config.vocab_size, config.n_positions, None, config.embd_pdrop)
    return embedding, [layer(number) for number in range(config.n_layer)], Head(hidden, config.vocab_size, "layer", eps)


def _rope(config: Any) -> Rope:
    given = config.rope_parameters
    kind, theta = given.get("rope_type", "default"), float(given["rope_theta"])
    if given.get("partial_rotary_factor", 1.0) != 1.0:
        raise _lacking("partial_rotary_factor", given["partial_rotary_factor"], 1.0)
    if kind == "llama3":
        band = given["low_freq_factor"], given["high_freq_factor"], given["original_max_position_embeddings"]
        return Rope(theta, given["factor"], band)
    if kind not in ("default", "linear"):
        raise _lacking("rope_type", kind, "default, linear and llama3")
    return Rope(theta, given["factor"] if kind == "linear" else 1.0)


def _window(config: Any, number: int) -> int | None:
    kinds = config.layer_types if config.model_type in ("ministral", "qwen2", "qwen3") else None
    if kinds is None:
        return config.sliding_window if config.model_type == "mistral" else None
    if kinds[number] not in ("full_attention", "sliding_attention"):
        raise _lacking("layer_types", kinds[number], "full_attention and sliding_attention")
    return config.sliding_window if kinds[number] == "sliding_attention" else None


def _llama_like(options: Callable[[Any], tuple[dict[str, Any], dict[str, Any]]]) -> Callable[[Any], Parts]:
    """`options` gives what is special about the family's attention and its MLP."""

    def build(config: Any) -> Parts:
        hidden, eps, vocabulary = config.hidden_size, config.rms_norm_eps, config.vocab_size
        heads, (attention, mlp) = (config.num_attention_heads, config.num_key_value_heads), options(config)
        attention |= {"head_size": getattr(config, "head_dim", None), "dropout": config.attention_dropout}
        mlp |= {"activation": _activation(config, "hidden_act"), "gated": True}
        layers = [
            (
                Attention(hidden, *heads, rope=_rope(config), window=_window(config, number), eps=eps, **attention),
                MLP(hidden, config.intermediate_size, eps=eps, **mlp),
            )
            for number in range(config.num_hidden_layers)
        ]
        padding = None if config.pad_token_id is None else config.pad_token_id % vocabulary
        return Embedding(hidden, vocabulary, None, padding, 0.0), layers, Head(hidden, vocabulary, "rms", eps)

    return build


_LLAMA_NAMES = {
    "embedding": "model.embed_tokens",
    "attention.norm": "input_layernorm",
    **{f"attention.{name}": f"self_attn.{name}_proj" for name in "qkv"},
    **{f"attention.{name}_norm": f"self_attn.{name}_norm" for name in "qk"},
    "attention.out": "self_attn.o_proj",
    "mlp.norm": "post_attention_layernorm",
    **{f"mlp.{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down")},
    "head.norm": "model.norm",
    "head": "lm_head",
}
_GPT2_NAMES = {
    "embedding": "transformer.wte",
    "embedding.position": "transformer.wpe",
    "attention.norm": "ln_1",
    **{f"attention.{name}": "attn.c_attn" for name in "qkv"},
    "attention.out": "attn.c_proj",
    "mlp.norm": "ln_2",
    "mlp.up": "mlp.c_fc",
    "mlp.down": "mlp.c_proj",
    "head.norm": "transformer.ln_f",
    "head": "lm_head",
}


def _llama_family(name: str, options: Callable[[Any], tuple[dict[str, Any], dict[str, Any]]]) -> Family:
    return Family(
        architecture=f"{name}ForCausalLM",
        base="model.",
        layer="model.layers.{}.",
        names=_LLAMA_NAMES,
        build=_llama_like(options),
        ignored=("rotary_emb.inv_freq",),
    )


FAMILIES = {
    "gpt2": Family(
        architecture="GPT2LMHeadModel",
        base="transformer.",
        layer="transformer.h.{}.",
        names=_GPT2_NAMES,
        build=_gpt2,
        lora_targets=("c_attn",),
        fused=("attention.q", "attention.k", "attention.v"),
        transposed=True,
        scaled=("attention.out", "mlp.down"),
        ignored=(".attn.bias", ".attn.masked_bias"),
        required={"add_cross_attention": False},
    ),
    "llama": _llama_family("Llama", lambda c: ({"bias": c.attention_bias}, {"bias": c.mlp_bias})),
    "mistral": _llama_family("Mistral", lambda c: ({}, {})),
    "ministral": _llama_family("Ministral", lambda c: ({}, {})),
    "qwen2": _llama_family("Qwen2", lambda c: ({"bias": True, "out_bias": False}, {})),
    "qwen3": _llama_family("Qwen3", lambda c: ({"bias": c.attention_bias, "qk_norm": True}, {})),
}
_REQUIRED = {"quantization_config": None, "is_causal": True, "output_attentions": False, "output_hidden_states": False}


def family_named(model_type: Any) -> Family:
    if model_type not in FAMILIES:
        raise _lacking("model_type", model_type, ", ".join(FAMILIES))
    return FAMILIES[model_type]


def family_of(config: Any) -> Family:
    family = family_named(config.model_type)
    for name, only in (_REQUIRED | dict(family.required)).items():
        if (value := getattr(config, name, only)) != only:
            raise _lacking(name, value, f"only {only}")
    return family
