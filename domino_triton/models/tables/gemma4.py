"""Gemma 4's text models."""

from typing import Any

from ...nn.mlp_and_experts import MLPAndExperts
from .. import readings
from ..family import Block, Setting
from ..readings import activation, of_layer
from .dense import GEMMA2

_DENSE = GEMMA2.but(
    "Gemma4UnifiedForCausalLM",
    tensor_names={"mlp.layer_scalar": "layer_scalar"},
    norms={"norm": "rms"},
    layers={"post_norm": "rms"},
    attention={
        "kv_heads": of_layer("num_key_value_heads"),
        "head_size": of_layer("head_dim"),
        "scale": 1.0,
        "softcap": None,
        "qk_norm": True,
        "v_norm": True,
        "k_eq_v": readings.gemma4_k_eq_v,
    },
    mlp={"layer_scale": True},
    # "vision" lets only an image's tokens see each other.
    required={"use_bidirectional_attention": (None, "vision"), "num_kv_shared_layers": 0},
    per_layer=("head_dim", "num_key_value_heads"),
)
_EXPERTS: dict[str, Any] = {
    "names": {
        "mlp.mlp_post_norm": "post_feedforward_layernorm_1",
        "mlp.experts_norm": "pre_feedforward_layernorm_2",
        "mlp.experts_post_norm": "post_feedforward_layernorm_2",
        "mlp.router": "router",
        **{f"mlp.experts.{name}": "experts.gate_up_proj" for name in ("gate", "up", "gate_up")},
        "mlp.experts.down": "experts.down_proj",
    },
    "tensor_names": {"mlp.router.weight": "router.proj.weight"},
    "sublayers": lambda config, layer: [
        "attention",
        "experts" if config.enable_moe_block else "mlp",
    ],
    "experts": Block(
        MLPAndExperts,
        "mlp",
        {
            "width": Setting("moe_intermediate_size"),
            "experts": Setting("num_experts"),
            "top_k": Setting("top_k_experts"),
            "mlp_width": Setting("intermediate_size"),
            "activation": activation("hidden_activation"),
            "expert_scale": True,
            "layer_scale": True,
        },
    ),
    "aux_loss": False,
    "returns_probabilities": True,
}

FAMILIES = {
    "gemma4_text": _DENSE.but(
        "Gemma4ForCausalLM",
        **_EXPERTS,
        required={"hidden_size_per_layer_input": 0},
    ),
    "gemma4_unified_text": _DENSE,
}
