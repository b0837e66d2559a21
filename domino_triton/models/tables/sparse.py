"""The families with experts that a softmax chooses."""

from typing import Any

from ...nn.experts import Experts
from .. import readings
from ..family import Block, Setting
from ..readings import activation
from .dense import BIAS, GRANITE, GRANITE_SWA, OLMO2, PLAIN, SINKS, WINDOW, WINDOW_BY_LAYER


def _experts_in(module: str, router: str = "gate") -> dict[str, str]:
    return {
        "mlp.router": f"{module}.{router}",
        **{
            f"mlp.experts.{name}": f"{module}.experts.gate_up_proj"
            for name in ("gate", "up", "gate_up")
        },
        "mlp.experts.down": f"{module}.experts.down_proj",
    }


def mlp_in(ours: str, theirs: str) -> dict[str, str]:
    return {f"{ours}.{name}": f"{theirs}.{name}_proj" for name in ("gate", "up", "down")}


SPARSE: dict[str, Any] = {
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
_MOE = PLAIN.but("", **SPARSE)
QWEN_MOE = _MOE.but(
    "",
    sublayers=lambda config, layer: ["attention", readings.qwen_mlp(config, layer)],
    experts={"width": Setting("moe_intermediate_size")},
)
SHARED_EXPERT: dict[str, Any] = {
    "names": {
        **mlp_in("mlp.shared", "mlp.shared_expert"),
        "mlp.shared_gate": "mlp.shared_expert_gate",
    },
    "experts": {"shared_width": Setting("shared_expert_intermediate_size"), "shared_gate": True},
}
_GRANITE_EXPERTS: dict[str, Any] = {
    "names": _experts_in("block_sparse_moe", "router"),
    "experts": _ALWAYS_NORMALISED,
    "per_expert": (),
}
_GRANITE_SHARED: dict[str, Any] = {
    "names": {
        **dict.fromkeys(("mlp.shared.gate", "mlp.shared.up"), "shared_mlp.input_linear"),
        "mlp.shared.down": "shared_mlp.output_linear",
    },
    "experts": {"shared_width": lambda config, layer: config.shared_intermediate_size or None},
}
_GRANITE_FILES = {
    "moe.experts.gate_up_proj": "moe.input_linear.weight",
    "moe.experts.down_proj": "moe.output_linear.weight",
    "router.weight": "router.layer.weight",
}

FAMILIES = {
    "flex_olmo": OLMO2.but("FlexOlmoForCausalLM", **SPARSE),
    "gpt_oss": _MOE.but(
        "GptOssForCausalLM",
        names={**SINKS, **_experts_in("mlp", "router")},
        attention={**BIAS, **WINDOW_BY_LAYER, "sinks": True},
        experts={
            **_ALWAYS_NORMALISED,
            "activation": "silu",  # transformers does not read `hidden_act`.
            "swiglu_clamp": readings.swiglu_clamp,
            "interleaved": True,
            "bias": True,
            "router_bias": True,
        },
        transposed_experts=True,
        per_expert=(),
    ),
    "granitemoe": GRANITE.but("", **SPARSE).but(
        "GraniteMoeForCausalLM",
        **_GRANITE_EXPERTS,
        stored_as=_GRANITE_FILES,
    ),
    "granitemoe_swa": GRANITE_SWA.but("", **SPARSE)
    .but("", **_GRANITE_EXPERTS)
    .but("GraniteMoeSWAForCausalLM", **_GRANITE_SHARED),
    "granitemoeshared": GRANITE.but("", **SPARSE)
    .but("", **_GRANITE_EXPERTS)
    .but("GraniteMoeSharedForCausalLM", **_GRANITE_SHARED, stored_as=_GRANITE_FILES),
    "mellum": QWEN_MOE.but(
        "MellumForCausalLM",
        sublayers=lambda config, layer: ["attention", readings.listed_mlp(config, layer)],
        attention={**BIAS, **WINDOW_BY_LAYER, "qk_norm": True},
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
