"""The families with experts that a softmax chooses."""

from typing import Any

from ...nn.experts import Experts
from .. import readings
from ..family import Block, Setting
from ..readings import activation
from .dense import BIAS, GRANITE, OLMO2, PLAIN, WINDOW, WINDOW_BY_LAYER


def _experts_in(module: str, router: str = "gate") -> dict[str, str]:
    return {
        "mlp.router": f"{module}.{router}",
        **{
            f"mlp.experts.{name}": f"{module}.experts.gate_up_proj"
            for name in ("gate", "up", "gate_up")
        },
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
_MOE = PLAIN.but("", **_SPARSE)
QWEN_MOE = _MOE.but(
    "",
    sublayers=lambda config, layer: ["attention", readings.qwen_mlp(config, layer)],
    experts={"width": Setting("moe_intermediate_size")},
)
SHARED_EXPERT: dict[str, Any] = {
    "names": {
        **{
            f"mlp.shared.{name}": f"mlp.shared_expert.{name}_proj"
            for name in ("gate", "up", "down")
        },
        "mlp.shared_gate": "mlp.shared_expert_gate",
    },
    "experts": {"shared_width": Setting("shared_expert_intermediate_size"), "shared_gate": True},
}

FAMILIES = {
    "flex_olmo": OLMO2.but("FlexOlmoForCausalLM", **_SPARSE),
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
    "mixtral": _MOE.but(
        "MixtralForCausalLM",
        attention=WINDOW,
        experts=_ALWAYS_NORMALISED,
        required={"router_jitter_noise": 0},
        stored_as={".mlp.": ".block_sparse_moe."},
        per_expert=("w1", "w3", "w2"),
    ),
    "olmoe": _MOE.but(
        "OlmoeForCausalLM",
        attention={**BIAS, "qk_norm": "all"},
        required={"clip_qkv": None},
    ),
    "qwen2_moe": QWEN_MOE.but(
        "Qwen2MoeForCausalLM",
        **SHARED_EXPERT,
        attention={**WINDOW_BY_LAYER, "bias": Setting("qkv_bias"), "out_bias": False},
    ),
    "qwen3_moe": QWEN_MOE.but(
        "Qwen3MoeForCausalLM",
        attention={**BIAS, **WINDOW, "qk_norm": True},
    ),
    # See the note on qwen3_vl_text.
    "qwen3_vl_moe_text": QWEN_MOE.but(
        "Qwen3VLMoeTextModel",
        attention={**BIAS, "qk_norm": True},
        experts={"norm_topk_prob": True},
        per_expert=(),
    ),
}
