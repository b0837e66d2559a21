"""The families with linear attention."""

from typing import Any

from ...nn.deltanet import DeltaNet
from .. import readings
from ..family import Block, Setting
from ..readings import activation
from .dense import BIAS, PARTIAL_ROPE, PLAIN
from .sparse import QWEN_MOE, SHARED_EXPERT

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
    "attention": {**BIAS, **PARTIAL_ROPE, "qk_norm": True, "output_gate": True},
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
_HYBRID_MOE = QWEN_MOE.but("", **SHARED_EXPERT).but("", **_HYBRID)

FAMILIES = {
    "qwen3_5_moe_text": _HYBRID_MOE.but(
        "Qwen3_5MoeForCausalLM",
        sublayers=lambda config, layer: [readings.qwen_mixer(config, layer), "experts"],
        experts={"norm_topk_prob": True},
    ),
    "qwen3_5_text": PLAIN.but(
        "Qwen3_5ForCausalLM",
        **_HYBRID,
        sublayers=lambda config, layer: [readings.qwen_mixer(config, layer), "mlp"],
    ),
    "qwen3_next": _HYBRID_MOE.but(
        "Qwen3NextForCausalLM",
        sublayers=lambda config, layer: [
            readings.qwen_mixer(config, layer),
            readings.qwen_mlp(config, layer),
        ],
        linear_attention={"grouped": True},
    ),
}
