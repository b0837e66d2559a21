"""The families whose router scores each expert by a sigmoid. Most add a bias to choose them."""

from typing import Any

from .. import readings
from ..family import Setting
from .dense import BIAS, PARTIAL_ROPE, PLAIN, SINKS, WINDOW_BY_LAYER
from .sparse import QWEN_MOE, SPARSE, mlp_in

# Published configs have these for the model's own code. transformers computes one form of each.
AS_DEEPSEEK_V3 = {"scoring_func": "sigmoid", "topk_method": "noaux_tc"}
# DeepSeek's experts: many narrow ones after a few dense layers, beside some that take every token.
FINE_GRAINED = PLAIN.but("", **SPARSE).but(
    "",
    names=mlp_in("mlp.shared", "mlp.shared_experts"),
    sublayers=lambda config, layer: ["attention", readings.mlp_after_dense(config, layer)],
    experts={
        "width": Setting("moe_intermediate_size"),
        "experts": Setting("n_routed_experts"),
        "shared_width": readings.shared_width("n_shared_experts"),
        "routed_scale": Setting("routed_scaling_factor"),
    },
    aux_loss=False,
)
BIASED = FINE_GRAINED.but(
    "",
    experts={
        "score": "sigmoid",
        "selection_bias": True,
        "groups": Setting("n_group"),
        "top_groups": Setting("topk_group"),
    },
    required=AS_DEEPSEEK_V3,
)
LISTED_MLPS: dict[str, Any] = {
    "sublayers": lambda config, layer: ["attention", readings.listed_mlp(config, layer)],
}
_BIAS_BESIDE_ROUTER = {"mlp.router.e_score_correction_bias": "mlp.e_score_correction_bias"}
_UNGROUPED = {"groups": None, "top_groups": None}
_PLAINLY_NAMED = {
    "experts": Setting("num_experts"),
    "shared_width": readings.shared_width("num_shared_experts"),
}

FAMILIES = {
    "dots1": BIASED.but(
        "Dots1ForCausalLM",
        attention={**BIAS, **WINDOW_BY_LAYER, "qk_norm": True},
        required={"moe_layer_freq": 1, "scoring_func": ("sigmoid", "noaux_tc")},
    ),
    "exaone_moe": BIASED.but(
        "ExaoneMoeForCausalLM",
        **LISTED_MLPS,
        attention={**WINDOW_BY_LAYER, "qk_norm": True, "rope": readings.exaone4_rope},
        experts=_PLAINLY_NAMED,
        stored_as={"mlp.gate.e_score_correction_bias": "mlp.e_score_correction_bias"},
    ),
    "flint": QWEN_MOE.but(
        "FlintForCausalLM",
        names={**SINKS, **mlp_in("mlp.shared", "mlp.shared_expert")},
        attention={
            **BIAS,
            **WINDOW_BY_LAYER,
            "qk_norm": True,
            "sinks": True,
            "rope": readings.rope_with_window,
        },
        experts={"score": "sigmoid", "shared_width": Setting("shared_expert_intermediate_size")},
        stored_as={"self_attn.sinks": "self_attn.softmax_offset"},
    ),
    "glm4_moe": BIASED.but(
        "Glm4MoeForCausalLM",
        attention={**BIAS, **PARTIAL_ROPE, "out_bias": False, "qk_norm": Setting("use_qk_norm")},
    ),
    "hy_v3": BIASED.but(
        "HYV3ForCausalLM",
        **LISTED_MLPS,
        tensor_names=_BIAS_BESIDE_ROUTER,
        attention={**BIAS, "qk_norm": True},
        experts={
            **_PLAINLY_NAMED,
            **_UNGROUPED,
            "norm_topk_prob": True,
            "routed_scale": Setting("router_scaling_factor"),
        },
        required={"mlp_bias": False},
        stored_as={
            "mlp.gate.weight": "mlp.router.gate.weight",
            "mlp.e_score_correction_bias": "mlp.expert_bias",
            "mlp.shared_experts.": "mlp.shared_mlp.",
        },
    ),
    "minicpm5_moe": BIASED.but(
        "MiniCPM5MoeForCausalLM",
        **LISTED_MLPS,
        names={"attention.q": "self_attn.q_gate_proj"},
        attention={**BIAS, "output_gate": True},
        stored_as={"self_attn.q_gate_proj": "self_attn.q_proj"},
        lora_targets=("q_gate_proj", "v_proj"),
    ),
    "minimax_m2": PLAIN.but("", **SPARSE).but(
        "MiniMaxM2ForCausalLM",
        tensor_names=_BIAS_BESIDE_ROUTER,
        attention={**PARTIAL_ROPE, "qk_norm": "all"},
        experts={
            "experts": Setting("num_local_experts"),
            "score": "sigmoid",
            "selection_bias": True,
            "norm_topk_prob": True,
        },
        required={
            "router_jitter_noise": 0,
            "scoring_func": "sigmoid",
            "use_routing_bias": True,
            "use_qk_norm": True,
            "qk_norm_type": "per_layer",
            "shared_intermediate_size": 0,
        },
        stored_as={".mlp.": ".block_sparse_moe."},
        per_expert=("w1", "w3", "w2"),
    ),
    "solar_open": BIASED.but(
        "SolarOpenForCausalLM",
        sublayers=lambda config, layer: ["attention", "experts"],
        attention={**BIAS, "out_bias": False},
        required={"first_k_dense_replace": 0},
    ),
}
