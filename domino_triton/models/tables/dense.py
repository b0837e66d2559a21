"""The families whose layers are attention and an MLP."""

from ...nn.attention import Attention
from ...nn.embedding import Embedding
from ...nn.lm_head import LMHead
from ...nn.mlp import MLP
from .. import readings
from ..family import Block, Family, Setting
from ..readings import activation, positive

BIAS = {"bias": Setting("attention_bias")}
WINDOW = {"window": Setting("sliding_window")}
WINDOW_BY_LAYER = {"window": readings.window_by_layer}
PARTIAL_ROPE = {"rope": readings.partial_rope}
SINKS = {"attention": "self_attn"}  # They lie in the module itself.
_LAYER_NORM = {"norm": "layer", "eps": Setting("layer_norm_eps")}
_GATE_UP = dict.fromkeys(("mlp.gate", "mlp.up"), "mlp.gate_up_proj")
POST_NORMS = {
    "attention.post_norm": "post_attention_layernorm",
    "mlp.post_norm": "post_feedforward_layernorm",
}

# The others start from this, which has no option that a Llama-like family may lack.
PLAIN = Family(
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

GPT2 = PLAIN.but(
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
LLAMA = PLAIN.but("LlamaForCausalLM", attention=BIAS, mlp={"bias": Setting("mlp_bias")})
GEMMA = PLAIN.but(
    "GemmaForCausalLM",
    embedding={"scale": positive("hidden_size", 0.5), "scales_lookup": True},
    norms={"norm": "rms+1"},
    attention=BIAS,
    required={"use_bidirectional_attention": False},
)
VAULT_GEMMA = GEMMA.but(
    "VaultGemmaForCausalLM",
    names={"mlp.norm": "pre_feedforward_layernorm"},
    attention={
        **WINDOW_BY_LAYER,
        "scale": positive("query_pre_attn_scalar", -0.5),
        "softcap": Setting("attn_logit_softcapping"),
    },
    mlp={"activation": activation("hidden_activation")},
    head={"cap": Setting("final_logit_softcapping")},
)
GEMMA2 = VAULT_GEMMA.but("Gemma2ForCausalLM", names=POST_NORMS, layers={"post_norm": "rms+1"})
GLM = PLAIN.but(
    "GlmForCausalLM",
    names=_GATE_UP,
    attention={**BIAS, **PARTIAL_ROPE, "out_bias": False, "interleaved": True},
)
GRANITE = LLAMA.but(
    "GraniteForCausalLM",
    embedding={"scale": Setting("embedding_multiplier")},
    layers={"residual_scale": Setting("residual_multiplier")},
    attention={"scale": Setting("attention_multiplier")},
    head={"scale": positive("logits_scaling", -1)},
)
GRANITE_SWA = GRANITE.but(
    "GraniteSWAForCausalLM",
    names=SINKS,
    attention={**WINDOW_BY_LAYER, "sinks": True, "rope": readings.granite_rope},
)
OLMO2 = PLAIN.but(
    "Olmo2ForCausalLM",
    names=POST_NORMS,
    layers={"norm": None, "post_norm": "rms"},
    attention={**BIAS, "qk_norm": "all"},
)

FAMILIES = {
    "arcee": LLAMA.but("ArceeForCausalLM", mlp={"gated": False}),
    "cwm": LLAMA.but("CwmForCausalLM", attention={**WINDOW_BY_LAYER, "bias": False}),
    "ernie4_5": PLAIN.but(
        "Ernie4_5ForCausalLM",
        layers={"bias": Setting("use_bias")},
        attention={"interleaved": True, "dropout": 0.0},
    ),
    "exaone4": OLMO2.but(
        "Exaone4ForCausalLM",
        attention={
            **WINDOW_BY_LAYER,
            "bias": False,
            "qk_norm": True,
            "rope": readings.exaone4_rope,
        },
    ),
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
    "granite_swa": GRANITE_SWA,
    "helium": LLAMA.but("HeliumForCausalLM", attention={"out_bias": False, "interleaved": True}),
    "hyperclovax": GRANITE.but(
        "HyperCLOVAXForCausalLM",
        names={"attention.post_norm": "post_norm1", "mlp.post_norm": "post_norm2"},
        layers={"post_norm": lambda config, layer: "rms" if config.use_post_norm else None},
        head={"scale": positive("logits_scaling", 1)},
    ),
    "jais2": LLAMA.but("Jais2ForCausalLM", norms=_LAYER_NORM, mlp={"gated": False}),
    "llama": LLAMA,
    "ministral": PLAIN.but("MinistralForCausalLM", attention=WINDOW_BY_LAYER),
    "ministral3": PLAIN.but(
        "Ministral3ForCausalLM",
        attention={**WINDOW, "llama_4_scaling": readings.llama_4_scaling},
    ),
    "mistral": PLAIN.but("MistralForCausalLM", attention=WINDOW),
    "olmo2": OLMO2,
    "olmo3": OLMO2.but("Olmo3ForCausalLM", attention=WINDOW_BY_LAYER),
    "phi3": PLAIN.but(
        "Phi3ForCausalLM",
        names=_GATE_UP | {f"attention.{name}": "self_attn.qkv_proj" for name in "qkv"},
        layers={"residual_dropout": Setting("resid_pdrop")},
        attention={**WINDOW, **PARTIAL_ROPE},
        lora_targets=("qkv_proj",),
    ),
    "qwen2": PLAIN.but(
        "Qwen2ForCausalLM",
        attention={**WINDOW_BY_LAYER, "bias": True, "out_bias": False},
    ),
    "qwen3": PLAIN.but(
        "Qwen3ForCausalLM",
        attention={**BIAS, **WINDOW_BY_LAYER, "qk_norm": True},
    ),
    # transformers has it with a head only inside the multimodal model. On text, the three
    # positions of its multimodal rotary embedding are equal, which makes it the ordinary one.
    "qwen3_vl_text": PLAIN.but("Qwen3VLTextModel", attention={**BIAS, "qk_norm": True}),
    "seed_oss": LLAMA.but(
        "SeedOssForCausalLM",
        layers={"residual_dropout": Setting("residual_dropout")},
        attention={"out_bias": Setting("attention_out_bias")},
    ),
    "smollm3": LLAMA.but(
        "SmolLM3ForCausalLM",
        attention={**WINDOW_BY_LAYER, "rope": readings.smollm3_rope},
    ),
    "stablelm": PLAIN.but(
        "StableLmForCausalLM",
        norms=_LAYER_NORM,
        attention={
            **PARTIAL_ROPE,
            "head_size": None,
            "bias": Setting("use_qkv_bias"),
            "out_bias": False,
        },
        mlp={"residual_dropout": Setting("hidden_dropout")},
        required={"qk_layernorm": False, "use_parallel_residual": False},
    ),
    "starcoder2": PLAIN.but(
        "Starcoder2ForCausalLM",
        names={"mlp.up": "mlp.c_fc", "mlp.down": "mlp.c_proj"},
        embedding={"dropout": Setting("embedding_dropout")},
        norms={"norm": "layer", "eps": Setting("norm_epsilon")},
        layers={"bias": Setting("use_bias"), "residual_dropout": Setting("residual_dropout")},
        attention=WINDOW,
        mlp={"gated": False},
    ),
    "vaultgemma": VAULT_GEMMA,
}
