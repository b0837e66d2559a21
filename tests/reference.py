"""Small random models in transformers, the independent reference."""

import copy
import json
import tempfile
from contextlib import contextmanager
from pathlib import Path

import torch
import transformers

# The last two are imported here so that they are loaded before ranks fork.
from transformers import (  # noqa: F401
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoModelForCausalLM,
    GPT2LMHeadModel,
    LlamaForCausalLM,
)

import domino_triton as dt
from domino_triton.models.configs import load_config
from domino_triton.models.heads import model_class
from domino_triton.nn.options import EngineOptions
from domino_triton.sharding.ranks import ranks_of
from tests.compare import assert_close
from tests.text_models import WITH_HEAD

VOCABULARY = 101
EAGER = {"attn_implementation": "eager", "experts_implementation": "eager"}
_COMMON = {
    "hidden_size": 48,
    "intermediate_size": 70,
    "num_hidden_layers": 2,
    "vocab_size": VOCABULARY,
}
_COMMON |= {"max_position_embeddings": 64, "bos_token_id": 0, "eos_token_id": 0}
_LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "original_max_position_embeddings": 16,
}
_LLAMA3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
FAMILIES = {
    "gpt2": {"n_embd": 48, "n_head": 6, "n_layer": 2, "n_positions": 64, "vocab_size": VOCABULARY}
    | {"scale_attn_by_inverse_layer_idx": True, "bos_token_id": 0, "eos_token_id": 0}
    | dict.fromkeys(("attn_pdrop", "resid_pdrop", "embd_pdrop"), 0.0),
    "llama": _COMMON
    | {
        "hidden_size": 72,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
        "rope_parameters": _LLAMA3,
    }
    | {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True, "pad_token_id": 3},
    "mistral": _COMMON | {"num_attention_heads": 8, "num_key_value_heads": 2, "sliding_window": 5},
    "qwen2": _COMMON
    | {"num_attention_heads": 4, "num_key_value_heads": 1}
    | {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1},
    "qwen3": _COMMON | {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16},
}
FIRST_FAMILIES = list(FAMILIES)

# Four query heads on two KV heads, which tp=3 cuts inside a group.
_SMALL = _COMMON | {"hidden_size": 32, "intermediate_size": 38, "pad_token_id": None}
_SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2}
_HEADS = _SMALL | {"head_dim": 12}
_LAYERS = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
_GEMMA2 = (
    _HEADS
    | _LAYERS
    | {"query_pre_attn_scalar": 5, "final_logit_softcapping": 2.0, "attn_logit_softcapping": 1.5}
)
_GRANITE = _SMALL | {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "attention_multiplier": 0.2,
}
_GRANITE |= {"logits_scaling": 1.7}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
_LONG = {"type": "longrope", "short_factor": [1.0, 1.2, 1.5], "long_factor": [1.1, 2.0, 5.0]}
_LLAMA4 = _YARN | {"original_max_position_embeddings": 4, "llama_4_scaling_beta": 0.4}
_MROPE = {"rope_theta": 300.0, "mrope_section": [2, 2, 2], "mrope_interleaved": True}
_BALANCED = {"num_experts_per_tok": 2, "output_router_logits": True, "router_aux_loss_coef": 0.3}
_SPARSE = _SMALL | _BALANCED | {"num_experts": 5}
# Three key heads, which tp=2 splits unevenly.
_HYBRID = _HEADS | {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 3,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 6,
    "partial_rotary_factor": 0.5,
}
_QWEN3_5 = _HYBRID | {"rope_parameters": _MROPE | {"mrope_section": [1, 1, 1]}}
_SHARED = _SPARSE | {"moe_intermediate_size": 13, "shared_expert_intermediate_size": 22}
FAMILIES |= {
    "arcee": _SMALL,
    "cwm": _HEADS | _LAYERS,
    "ernie4_5": _HEADS | {"use_bias": True},
    "exaone4": _SMALL | {"sliding_window": 5, "sliding_window_pattern": 2},
    "flex_olmo": _SPARSE,
    "gemma": _HEADS | {"hidden_act": "gelu", "pad_token_id": 3},
    "gemma2": _GEMMA2,
    "gemma3_text": _HEADS
    | {
        "num_key_value_heads": 1,
        "sliding_window": 5,
        "sliding_window_pattern": 2,
        "query_pre_attn_scalar": 5,
    }
    | {
        "rope_theta": 900.0,
        "rope_local_base_freq": 30.0,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
    "glm": _HEADS,
    "glm4": _HEADS,
    "gpt_bigcode": {
        name: value for name, value in FAMILIES["gpt2"].items() if "inverse" not in name
    },
    "granite": _GRANITE,
    "granitemoe": _GRANITE | _BALANCED | {"num_local_experts": 5},
    "helium": _SMALL | {"head_dim": 8},
    "hyperclovax": _GRANITE,
    "jais2": _SMALL,
    "ministral": _HEADS | _LAYERS,
    "ministral3": _HEADS | {"rope_parameters": _LLAMA4 | {"rope_theta": 300.0, "factor": 16.0}},
    "mixtral": _SMALL | _BALANCED | {"num_local_experts": 4, "sliding_window": 5},
    "olmo2": _SMALL | {"attention_bias": True},
    "olmo3": _SMALL | _LAYERS | {"rope_theta": 300.0, "rope_scaling": _YARN},
    "olmoe": _SPARSE,
    "phi3": _SMALL
    | {
        "partial_rotary_factor": 0.75,
        "original_max_position_embeddings": 12,
        "rope_scaling": _LONG,
    },
    "qwen2_moe": _SHARED | {"mlp_only_layers": [0]},
    "qwen3_5_moe_text": _QWEN3_5 | _SHARED,
    "qwen3_5_text": _QWEN3_5,
    "qwen3_moe": _SPARSE | {"moe_intermediate_size": 13, "head_dim": 12, "norm_topk_prob": True},
    "qwen3_next": _HYBRID | _SHARED,
    "qwen3_vl_moe_text": _SPARSE
    | {"moe_intermediate_size": 13, "head_dim": 12, "rope_parameters": _MROPE},
    "qwen3_vl_text": _HEADS | {"rope_parameters": _MROPE},
    "seed_oss": _HEADS | {"attention_dropout": 0.0, "residual_dropout": 0.0},
    "smollm3": _SMALL
    | {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 5},
    "stablelm": _SMALL | {"use_qkv_bias": True, "partial_rotary_factor": 0.5},
    "starcoder2": _SMALL | {"sliding_window": 5},
    "vaultgemma": _GEMMA2,
}
_ROUTED = _SMALL | {
    "num_experts_per_tok": 2,
    "output_router_logits": True,
    "moe_intermediate_size": 13,
}
_FINE = _ROUTED | {"n_routed_experts": 6, "n_shared_experts": 2, "routed_scaling_factor": 1.7}
# Twice any of these numbers is valid too.
_GROUPED = _FINE | {"n_routed_experts": 12, "n_group": 3, "topk_group": 1}
_ONE_DENSE = {"first_k_dense_replace": 1}
_LATENT = {
    "num_key_value_heads": 4,
    "q_lora_rank": 14,
    "kv_lora_rank": 10,
    "qk_nope_head_dim": 6,
    "qk_rope_head_dim": 4,
    "v_head_dim": 8,
}
_LATENT_YARN = {"rope_scaling": _YARN | {"mscale": 0.7, "mscale_all_dim": 1.3}}
_GEMMA4 = (
    _HEADS
    | _LAYERS
    | {
        "global_head_dim": 16,
        "num_global_key_value_heads": 1,
        "attention_k_eq_v": True,
        "final_logit_softcapping": 2.0,
    }
)
_GRANITE_SWA = _LAYERS | {"layer_rope_theta": [300.0, 0]}
_GRANITE_SHARED = FAMILIES["granitemoe"] | {"shared_intermediate_size": 22}
FAMILIES |= {
    "axk1": _GROUPED | _LATENT,
    "deepseek_v2": _GROUPED
    | _LATENT
    | _LATENT_YARN
    | _ONE_DENSE
    | {"q_lora_rank": None, "topk_method": "group_limited_greedy"},
    "deepseek_v3": _GROUPED | _LATENT | _LATENT_YARN | _ONE_DENSE,
    "dots1": _GROUPED | _ONE_DENSE | {"sliding_window": 5, "max_window_layers": 1},
    "exaone_moe": _ROUTED
    | {"num_experts": 12, "n_group": 3, "sliding_window": 5, "sliding_window_pattern": 2},
    "flint": _SHARED | _LAYERS | {"head_dim": 12, "mlp_only_layers": [0]},
    "gemma4_text": _GEMMA4
    | {
        "hidden_size_per_layer_input": 0,
        "enable_moe_block": True,
        "num_experts": 5,
        "top_k_experts": 2,
        "moe_intermediate_size": 13,
    },
    "gemma4_unified_text": _GEMMA4,
    "glm4_moe": _GROUPED
    | _ONE_DENSE
    | {"head_dim": 12, "attention_bias": True, "use_qk_norm": True},
    "glm4_moe_lite": _GROUPED | _LATENT | {"v_head_dim": 10},
    "gpt_oss": _HEADS
    | _BALANCED
    | {"num_local_experts": 5, "sliding_window": 5, "swiglu_limit": 0.9}
    | {"rope_theta": 300.0, "rope_scaling": _YARN | {"truncate": False}},
    "granite_swa": _GRANITE | _GRANITE_SWA,
    "granitemoe_swa": _GRANITE_SHARED | _GRANITE_SWA,
    "granitemoeshared": _GRANITE_SHARED,
    "hy_v3": _ROUTED | {"num_experts": 5, "head_dim": 12},
    "mellum": _SPARSE
    | _LAYERS
    | {"moe_intermediate_size": 13, "head_dim": 12, "mlp_layer_types": ["dense", "sparse"]},
    "minicpm3": _SMALL | _LATENT | {"scale_emb": 3, "dim_model_base": 20},
    "minicpm5_moe": _GROUPED | {"head_dim": 12},
    "minimax_m2": _HEADS | _BALANCED | {"num_local_experts": 5, "rotary_dim": 6},
    "sarvam_mla": _GROUPED | _LATENT | {"q_lora_rank": None},
    "solar_open": _GROUPED | {"head_dim": 12},
    "youtu": _SMALL | _LATENT,
}
SPARSE_FAMILIES = [
    name
    for name, settings in FAMILIES.items()
    if settings.keys() & {"num_experts_per_tok", "top_k_experts"}
]
HYBRID_FAMILIES = ["qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"]
# Between them, these have each building block that the first families lack.
BLOCKS = ["gemma2", "gemma3_text", "glm4", "granite", "olmo3", "phi3", "olmoe", "qwen2_moe"]


def causal_lm_class(config):
    """transformers' class, or ours around its text model where it has none."""
    return WITH_HEAD.get(config.model_type) or MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]


def config_of(family, **changes):
    return transformers.AutoConfig.for_model(family, **copy.deepcopy(FAMILIES[family] | changes))


@contextmanager
def config_folder(settings):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(settings))
        yield folder


def reference_model(family, **changes):
    """With every parameter far from its initial value, so that none can be dropped unnoticed.

    transformers reads its config from a file, which `ours_like` reads too: neither sees the other's
    reading.
    """
    settings = {"model_type": family} | FAMILIES[family] | changes
    with torch.random.fork_rng([]), config_folder(settings) as folder:
        torch.manual_seed(1)
        config = transformers.AutoConfig.from_pretrained(folder)
        model = causal_lm_class(config)._from_config(config, **EAGER)
        model.stored_settings = settings
        for name, parameter in model.named_parameters():
            gain = parameter.ndim == 1 and name.endswith("weight")
            torch.nn.init.normal_(parameter, float(gain), 0.15)
            if name.endswith("A_log"):  # A state then lasts for dozens of tokens, so a leak shows.
                parameter.data -= 3
            if name.endswith("conv1d.weight"):  # Else its output is too small for the activation.
                parameter.data *= 3
            if name.endswith(("router.scale", "per_expert_scale", "sinks")):
                parameter.data = 1 + 3 * parameter.data
        for name, buffer in model.named_buffers():
            if name.endswith(("e_score_correction_bias", "layer_scalar")):
                buffer += 0.15 * torch.randn_like(buffer)
    return model


def loaded_in_transformers(folder):
    kind = WITH_HEAD.get(transformers.AutoConfig.from_pretrained(folder).model_type)
    kind = kind or AutoModelForCausalLM
    model, report = kind.from_pretrained(folder, output_loading_info=True, **EAGER)
    assert not any(report.values()), report
    return model


def ours_like(reference, mesh, dtype=torch.float32, overlap=None, recompute=None, **options):
    with config_folder(reference.stored_settings) as folder:
        config = load_config(folder)
    options = EngineOptions(overlap=overlap, recompute=recompute, **options)
    model = model_class(config)(config, ranks_of(mesh), dtype, options)
    dt.load_full_state_dict(model, reference.state_dict())
    return model


def tokens(batch, length, seed=0):
    return torch.randint(VOCABULARY, (batch, length), generator=torch.Generator().manual_seed(seed))


def same_normal(*shape, seed=0):
    """On every rank, whatever its own generator has been through."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def padded_batch(batch=3, length=17, seed=0):
    ids = tokens(batch, length, seed)
    mask = torch.ones(batch, length, dtype=torch.long)
    mask[-1, length // 2 + 1 :] = 0
    ids[0, 1] = 3
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def ragged_batch(lengths, seed=0, left=False):
    """Padding predicts nothing here. transformers would predict a left-padded first token."""
    ids = tokens(len(lengths), max(lengths), seed)
    place = torch.arange(max(lengths))
    mask = place < torch.tensor(lengths)[:, None]
    labelled = place < torch.tensor(lengths)[:, None] - int(left)
    mask, labelled = (mask.flip(1), labelled.flip(1)) if left else (mask, labelled)
    return {
        "input_ids": ids,
        "attention_mask": mask.long(),
        "labels": ids.masked_fill(~labelled, -100),
    }


def gradients_of(reference):
    return {name: p.grad for name, p in reference.named_parameters() if p.grad is not None}


def assert_same_tensors(got, want, tolerance=1e-4):
    """Measures each against at least a little of the largest: a key's bias has a zero gradient."""
    floor = (
        1e-2 * max(tensor.float().square().mean().sqrt().item() for tensor in want.values()) + 1e-30
    )
    assert got.keys() - {"lm_head.weight"} == want.keys() - {"lm_head.weight"}
    for name, tensor in want.items():
        assert_close(got[name], tensor, tolerance, name, floor)


def assert_parity(model, reference, batch, tolerance=1e-4):
    reference.zero_grad()
    model.zero_grad()
    want = reference(**batch).loss
    want.backward()
    got = model(**batch).loss
    got.backward()
    assert_close(got, want, tolerance, "loss")
    assert_same_tensors(dt.full_gradients(model), gradients_of(reference), tolerance)
