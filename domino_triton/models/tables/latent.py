"""The families with DeepSeek's latent attention."""

from typing import Any

from ...nn.latent_attention import LatentAttention
from .. import readings
from ..family import Block, Setting
from ..readings import positive
from .dense import BIAS, PLAIN
from .sigmoid import BIASED, FINE_GRAINED, LISTED_MLPS

_LATENT: dict[str, Any] = {
    "names": {
        **{f"attention.{name}": f"self_attn.{name}_proj" for name in ("q_a", "q_b", "kv_b")},
        **{f"attention.{name}_a_norm": f"self_attn.{name}_a_layernorm" for name in ("q", "kv")},
        "attention.kv_a": "self_attn.kv_a_proj_with_mqa",
    },
    "lora_targets": ("q_proj", "q_b_proj", "kv_b_proj"),  # They give the queries and the values.
    "attention": Block(
        LatentAttention,
        "attention",
        {
            **BIAS,
            "heads": readings.latent_heads,
            "q_rank": Setting("q_lora_rank"),
            "kv_rank": Setting("kv_lora_rank"),
            "nope_size": Setting("qk_nope_head_dim"),
            "rope_size": Setting("qk_rope_head_dim"),
            "value_size": Setting("v_head_dim"),
            "rope": readings.latent_rope,
            "interleaved": readings.flag("rope_interleave"),
            "scale": readings.latent_scale,
            "dropout": Setting("attention_dropout"),
        },
    ),
}
_DENSE = PLAIN.but("", **_LATENT)
_SPARSE = BIASED.but("", **_LATENT)
DEEPSEEK_V3 = _SPARSE.but("DeepseekV3ForCausalLM", required={"moe_layer_freq": 1})

FAMILIES = {
    "axk1": _SPARSE.but(
        "AXK1ForCausalLM",
        **LISTED_MLPS,
        names={"mlp.post_norm": "mlp.post_mlp_layernorm"},
        attention={"q_rank": positive("q_lora_rank", 1)},
        experts={"post_norm": "rms"},
        stored_as={"mlp.post_mlp_layernorm": "post_mlp_layernorm"},
    ),
    "deepseek_v2": FINE_GRAINED.but("", **_LATENT).but(
        "DeepseekV2ForCausalLM",
        attention={"interleaved": True},
        experts={
            "groups": readings.if_group_limited("n_group"),
            "top_groups": readings.if_group_limited("topk_group"),
        },
        required={
            "topk_method": ("greedy", "group_limited_greedy"),
            "scoring_func": "softmax",
            "norm_topk_prob": False,  # transformers takes it, and does not apply it.
            "moe_layer_freq": 1,
            "mlp_bias": False,
        },
    ),
    "deepseek_v3": DEEPSEEK_V3,
    "glm4_moe_lite": _SPARSE.but("Glm4MoeLiteForCausalLM", **LISTED_MLPS),
    "minicpm3": _DENSE.but(
        "MiniCPM3ForCausalLM",
        embedding={"scale": positive("scale_emb", 1), "scales_lookup": True},
        layers={"residual_scale": readings.minicpm_residual_scale},
        attention={"interleaved": False},
        mlp={"bias": Setting("mlp_bias")},
        head={"scale": readings.minicpm_logit_scale},
    ),
    "sarvam_mla": DEEPSEEK_V3,
    "youtu": _DENSE.but(
        "YoutuForCausalLM",
        initial_std={"embedding.weight": "embedding_initializer_range"},
    ),
}
