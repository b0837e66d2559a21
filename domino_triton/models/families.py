"""The families, each a table of names and options; see family.py for what a table holds.

What a config asks for and we lack is refused by name.
"""

import difflib
from typing import Any

from ..nn.attention import Attention
from ..nn.deltanet import DeltaNet
from ..nn.embedding import Embedding
from ..nn.experts import Experts
from ..nn.lm_head import LMHead
from ..nn.mlp import MLP
from . import readings
from .family import Block, Family, Setting
from .quantized import check_quantization
from .readings import activation, positive, unsupported

_BIAS = {"bias": Setting("attention_bias")}
_WINDOW = {"window": Setting("sliding_window")}
_WINDOW_BY_LAYER = {"window": readings.window_by_layer}
_PARTIAL_ROPE = {"rope": readings.partial_rope}
_LAYER_NORM = {"norm": "layer", "eps": Setting("layer_norm_eps")}
_GATE_UP = dict.fromkeys(("mlp.gate", "mlp.up"), "mlp.gate_up_proj")
_POST_NORMS = {
    "attention.post_norm": "post_attention_layernorm",
    "mlp.post_norm": "post_feedforward_layernorm",
}

# The others start from this, which has no option that a Llama-like family may lack.
_PLAIN = Family(
    architecture="",
    names={
        "embedding": "model.embed_tokens",
        "attention.norm": "input_layernorm",
        **{f"attention.{name}": f"self_attn.{name}_proj" for name in "qkv"},
        **{f"attention.{name}_norm": f"self_attn.{name}_norm" for name in "qk"},
        "attention.out": "self_attn.o_proj",
        "mlp.norm": "post_attention_layernorm",
        **{f"mlp.{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down")},
        "head.norm": "model.norm",
        "head": "lm_head",
    },
    blocks={
        "embedding": Block(
            Embedding,
            "embedding",
            {"size": Setting("vocab_size"), "padding_id": readings.padding_id},
        ),
        "attention": Block(
            Attention,
            "attention",
            {
                "heads": Setting("num_attention_heads"),
                "kv_heads": Setting("num_key_value_heads"),
                "head_size": Setting("head_dim"),
                "rope": readings.rope,
                "dropout": Setting("attention_dropout"),
            },
        ),
        "mlp": Block(
            MLP,
            "mlp",
            {
                "width": Setting("intermediate_size"),
                "activation": activation("hidden_act"),
                "gated": True,
            },
        ),
        "head": Block(LMHead, "head", {"size": Setting("vocab_size")}),
    },
    sublayers=lambda config, layer: ["attention", "mlp"],
    norms={"norm": "rms", "eps": Setting("rms_norm_eps")},
)


def _experts_in(module: str, router: str = "gate") -> dict[str, str]:
    return {
        "mlp.router": f"{module}.{router}",
        **dict.fromkeys(("mlp.experts.gate", "mlp.experts.up"), f"{module}.experts.gate_up_proj"),
        "mlp.experts.down": f"{module}.experts.down_proj",
    }


_SPARSE: dict[str, Any] = {
    "names": _experts_in("mlp"),
    "sublayers": lambda config, layer: ["attention", "experts"],
    "experts": Block(
        Experts,
        "mlp",
        {
            "width": Setting("intermediate_size"),
            "experts": Setting("num_experts"),
            "top_k": Setting("num_experts_per_tok"),
            "activation": activation("hidden_act"),
            "norm_topk_prob": Setting("norm_topk_prob"),
        },
    ),
    "per_expert": ("gate_proj", "up_proj", "down_proj"),
}
_ALWAYS_NORMALISED = {"experts": Setting("num_local_experts"), "norm_topk_prob": True}
_MOE = _PLAIN.but("", **_SPARSE)
_QWEN_MOE = _MOE.but(
    "",
    sublayers=lambda config, layer: ["attention", readings.qwen_mlp(config, layer)],
    experts={"width": Setting("moe_intermediate_size")},
)
_SHARED_EXPERT: dict[str, Any] = {
    "names": {
        **{
            f"mlp.shared.{name}": f"mlp.shared_expert.{name}_proj"
            for name in ("gate", "up", "down")
        },
        "mlp.shared_gate": "mlp.shared_expert_gate",
    },
    "experts": {"shared_width": Setting("shared_expert_intermediate_size"), "shared_gate": True},
}
# Layers of Gated DeltaNet, with gated attention in some.
_HYBRID: dict[str, Any] = {
    "names": {
        "linear_attention": "linear_attn",
        "linear_attention.norm": "input_layernorm",
        **{f"linear_attention.{name}": "linear_attn.in_proj_qkv" for name in "qkv"},
        **{
            f"linear_attention.{name}": f"linear_attn.in_proj_{name}"
            for name in ("z", "b", "a", "qkvz", "ba")
        },
        "linear_attention.conv": "linear_attn.conv1d",
        "linear_attention.out_norm": "linear_attn.norm",
        "linear_attention.out": "linear_attn.out_proj",
    },
    "norms": {"norm": "rms+1"},
    "attention": {**_BIAS, **_PARTIAL_ROPE, "qk_norm": True, "output_gate": True},
    "linear_attention": Block(
        DeltaNet,
        "linear_attention",
        {
            "key_heads": Setting("linear_num_key_heads"),
            "value_heads": Setting("linear_num_value_heads"),
            "key_size": Setting("linear_key_head_dim"),
            "value_size": Setting("linear_value_head_dim"),
            "conv_size": Setting("linear_conv_kernel_dim"),
            "activation": activation("hidden_act"),
        },
    ),
}
_HYBRID_MOE = _QWEN_MOE.but("", **_SHARED_EXPERT).but("", **_HYBRID)

GPT2 = _PLAIN.but(
    "GPT2LMHeadModel",
    names={
        "embedding": "transformer.wte",
        "embedding.position": "transformer.wpe",
        "attention.norm": "ln_1",
        **{f"attention.{name}": "attn.c_attn" for name in "qkv"},
        "attention.out": "attn.c_proj",
        "mlp.norm": "ln_2",
        "mlp.up": "mlp.c_fc",
        "mlp.down": "mlp.c_proj",
        "head.norm": "transformer.ln_f",
    },
    embedding={
        "positions": Setting("n_positions"),
        "padding_id": None,
        "dropout": Setting("embd_pdrop"),
    },
    norms={"norm": "layer", "eps": Setting("layer_norm_epsilon")},
    layers={"bias": True, "residual_dropout": Setting("resid_pdrop")},
    attention={
        "kv_heads": None,
        "head_size": None,
        "rope": None,
        "scale": readings.gpt2_scale,
        "dropout": Setting("attn_pdrop"),
    },
    mlp={
        "width": Setting("n_inner"),
        "activation": activation("activation_function"),
        "gated": False,
    },
    required={"add_cross_attention": False},
    base="transformer.",
    layer_prefix="transformer.h.{}.",
    lora_targets=("c_attn",),
    transposed=True,
    scaled=("attention.out", "mlp.down"),
    ignored=(".attn.bias", ".attn.masked_bias"),
)
LLAMA = _PLAIN.but("LlamaForCausalLM", attention=_BIAS, mlp={"bias": Setting("mlp_bias")})
GEMMA = _PLAIN.but(
    "GemmaForCausalLM",
    embedding={"scale": positive("hidden_size", 0.5), "scales_lookup": True},
    norms={"norm": "rms+1"},
    attention=_BIAS,
    required={"use_bidirectional_attention": False},
)
VAULT_GEMMA = GEMMA.but(
    "VaultGemmaForCausalLM",
    names={"mlp.norm": "pre_feedforward_layernorm"},
    attention={
        **_WINDOW_BY_LAYER,
        "scale": positive("query_pre_attn_scalar", -0.5),
        "softcap": Setting("attn_logit_softcapping"),
    },
    mlp={"activation": activation("hidden_activation")},
    head={"cap": Setting("final_logit_softcapping")},
)
GEMMA2 = VAULT_GEMMA.but("Gemma2ForCausalLM", names=_POST_NORMS, layers={"post_norm": "rms+1"})
GLM = _PLAIN.but(
    "GlmForCausalLM",
    names=_GATE_UP,
    attention={**_BIAS, **_PARTIAL_ROPE, "out_bias": False, "interleaved": True},
)
GRANITE = LLAMA.but(
    "GraniteForCausalLM",
    embedding={"scale": Setting("embedding_multiplier")},
    layers={"residual_scale": Setting("residual_multiplier")},
    attention={"scale": Setting("attention_multiplier")},
    head={"scale": positive("logits_scaling", -1)},
)
OLMO2 = _PLAIN.but(
    "Olmo2ForCausalLM",
    names=_POST_NORMS,
    layers={"norm": None, "post_norm": "rms"},
    attention={**_BIAS, "qk_norm": "all"},
)

FAMILIES = {
    "arcee": LLAMA.but("ArceeForCausalLM", mlp={"gated": False}),
    "cwm": LLAMA.but("CwmForCausalLM", attention={**_WINDOW_BY_LAYER, "bias": False}),
    "ernie4_5": _PLAIN.but(
        "Ernie4_5ForCausalLM",
        layers={"bias": Setting("use_bias")},
        attention={"interleaved": True, "dropout": 0.0},
    ),
    "exaone4": OLMO2.but(
        "Exaone4ForCausalLM",
        attention={
            **_WINDOW_BY_LAYER,
            "bias": False,
            "qk_norm": True,
            "rope": readings.exaone4_rope,
        },
    ),
    "flex_olmo": OLMO2.but("FlexOlmoForCausalLM", **_SPARSE),
    "gemma": GEMMA,
    "gemma2": GEMMA2,
    "gemma3_text": GEMMA2.but(
        "Gemma3ForCausalLM",
        attention={"qk_norm": True},
        required={"attn_logit_softcapping": None},  # transformers takes one, and does not apply it.
    ),
    "glm": GLM,
    "glm4": GLM.but(
        "Glm4ForCausalLM",
        names={
            "attention.post_norm": "post_self_attn_layernorm",
            "mlp.post_norm": "post_mlp_layernorm",
        },
        layers={"post_norm": "rms"},
    ),
    "gpt2": GPT2,
    "gpt_bigcode": GPT2.but(
        "GPTBigCodeForCausalLM",
        attention={"kv_heads": 1, "scale": readings.bigcode_scale},
        required={"multi_query": True},
        transposed=False,
    ),
    "granite": GRANITE,
    "granitemoe": GRANITE.but("", **_SPARSE).but(
        "GraniteMoeForCausalLM",
        names=_experts_in("block_sparse_moe", "router"),
        experts=_ALWAYS_NORMALISED,
        stored_as={
            "experts.gate_up_proj": "input_linear.weight",
            "experts.down_proj": "output_linear.weight",
            "router.weight": "router.layer.weight",
        },
        per_expert=(),
    ),
    "helium": LLAMA.but("HeliumForCausalLM", attention={"out_bias": False, "interleaved": True}),
    "hyperclovax": GRANITE.but(
        "HyperCLOVAXForCausalLM",
        names={"attention.post_norm": "post_norm1", "mlp.post_norm": "post_norm2"},
        layers={"post_norm": lambda config, layer: "rms" if config.use_post_norm else None},
        head={"scale": positive("logits_scaling", 1)},
    ),
    "jais2": LLAMA.but("Jais2ForCausalLM", norms=_LAYER_NORM, mlp={"gated": False}),
    "llama": LLAMA,
    "ministral": _PLAIN.but("MinistralForCausalLM", attention=_WINDOW_BY_LAYER),
    "ministral3": _PLAIN.but(
        "Ministral3ForCausalLM",
        attention={**_WINDOW, "llama_4_scaling": readings.llama_4_scaling},
    ),
    "mistral": _PLAIN.but("MistralForCausalLM", attention=_WINDOW),
    "mixtral": _MOE.but(
        "MixtralForCausalLM",
        attention=_WINDOW,
        experts=_ALWAYS_NORMALISED,
        required={"router_jitter_noise": 0},
        stored_as={".mlp.": ".block_sparse_moe."},
        per_expert=("w1", "w3", "w2"),
    ),
    "olmo2": OLMO2,
    "olmo3": OLMO2.but("Olmo3ForCausalLM", attention=_WINDOW_BY_LAYER),
    "olmoe": _MOE.but(
        "OlmoeForCausalLM",
        attention={**_BIAS, "qk_norm": "all"},
        required={"clip_qkv": None},
    ),
    "phi3": _PLAIN.but(
        "Phi3ForCausalLM",
        names=_GATE_UP | {f"attention.{name}": "self_attn.qkv_proj" for name in "qkv"},
        layers={"residual_dropout": Setting("resid_pdrop")},
        attention={**_WINDOW, **_PARTIAL_ROPE},
        lora_targets=("qkv_proj",),
    ),
    "qwen2": _PLAIN.but(
        "Qwen2ForCausalLM",
        attention={**_WINDOW_BY_LAYER, "bias": True, "out_bias": False},
    ),
    "qwen2_moe": _QWEN_MOE.but(
        "Qwen2MoeForCausalLM",
        **_SHARED_EXPERT,
        attention={**_WINDOW_BY_LAYER, "bias": Setting("qkv_bias"), "out_bias": False},
    ),
    "qwen3": _PLAIN.but(
        "Qwen3ForCausalLM",
        attention={**_BIAS, **_WINDOW_BY_LAYER, "qk_norm": True},
    ),
    "qwen3_5_moe_text": _HYBRID_MOE.but(
        "Qwen3_5MoeForCausalLM",
        sublayers=lambda config, layer: [readings.qwen_mixer(config, layer), "experts"],
        experts={"norm_topk_prob": True},
    ),
    "qwen3_5_text": _PLAIN.but(
        "Qwen3_5ForCausalLM",
        **_HYBRID,
        sublayers=lambda config, layer: [readings.qwen_mixer(config, layer), "mlp"],
    ),
    "qwen3_moe": _QWEN_MOE.but(
        "Qwen3MoeForCausalLM",
        attention={**_BIAS, **_WINDOW, "qk_norm": True},
    ),
    "qwen3_next": _HYBRID_MOE.but(
        "Qwen3NextForCausalLM",
        sublayers=lambda config, layer: [
            readings.qwen_mixer(config, layer),
            readings.qwen_mlp(config, layer),
        ],
        linear_attention={"grouped": True},
    ),
    # transformers has these two with a head only inside the multimodal model. On text, the three
    # positions of their multimodal rotary embedding are equal, which makes it the ordinary one.
    "qwen3_vl_moe_text": _QWEN_MOE.but(
        "Qwen3VLMoeTextModel",
        attention={**_BIAS, "qk_norm": True},
        experts={"norm_topk_prob": True},
        per_expert=(),
    ),
    "qwen3_vl_text": _PLAIN.but("Qwen3VLTextModel", attention={**_BIAS, "qk_norm": True}),
    "seed_oss": LLAMA.but(
        "SeedOssForCausalLM",
        layers={"residual_dropout": Setting("residual_dropout")},
        attention={"out_bias": Setting("attention_out_bias")},
    ),
    "smollm3": LLAMA.but(
        "SmolLM3ForCausalLM",
        attention={**_WINDOW_BY_LAYER, "rope": readings.smollm3_rope},
    ),
    "stablelm": _PLAIN.but(
        "StableLmForCausalLM",
        norms=_LAYER_NORM,
        attention={
            **_PARTIAL_ROPE,
            "head_size": None,
            "bias": Setting("use_qkv_bias"),
            "out_bias": False,
        },
        mlp={"residual_dropout": Setting("hidden_dropout")},
        required={"qk_layernorm": False, "use_parallel_residual": False},
    ),
    "starcoder2": _PLAIN.but(
        "Starcoder2ForCausalLM",
        names={"mlp.up": "mlp.c_fc", "mlp.down": "mlp.c_proj"},
        embedding={"dropout": Setting("embedding_dropout")},
        norms={"norm": "layer", "eps": Setting("norm_epsilon")},
        layers={"bias": Setting("use_bias"), "residual_dropout": Setting("residual_dropout")},
        attention=_WINDOW,
        mlp={"gated": False},
    ),
    "vaultgemma": VAULT_GEMMA,
}
# The one value of each that we support, in every family.
_REQUIRED = {
    "is_causal": True,
    "output_attentions": False,
    "output_hidden_states": False,
}


def family_named(model_type: Any) -> Family:
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        nearest = difflib.get_close_matches(str(model_type)[:64].lower(), FAMILIES, cutoff=0)
        raise ValueError(
            f"the config has model_type={model_type!r:.80}, which is not supported; "
            f"the nearest that we have are {', '.join(nearest)}, "
            f"and the others are {', '.join(sorted(FAMILIES.keys() - nearest))}"
        )
    return FAMILIES[model_type]


def family_of(config: Any) -> Family:
    """Returns the config's table, after checking the settings that it requires."""
    family = family_named(config.model_type)
    check_quantization(config)
    for name, only in (_REQUIRED | dict(family.required)).items():
        value = getattr(config, name, only)
        unset = value is None and not only
        if value != only and not unset:
            raise unsupported(name, value, f"only {only}")
    return family
