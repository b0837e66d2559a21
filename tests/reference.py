"""Small random models in transformers, the independent reference."""

import json
import tempfile
from contextlib import contextmanager
from pathlib import Path

import torch
import transformers
from transformers import AutoModelForCausalLM, GPT2LMHeadModel, LlamaForCausalLM  # noqa: F401 (loaded before ranks fork)

import domino_triton as dt
from tests.compare import assert_close

VOCABULARY = 101
_COMMON = {"hidden_size": 48, "intermediate_size": 70, "num_hidden_layers": 2, "vocab_size": VOCABULARY}
_COMMON |= {"max_position_embeddings": 64, "bos_token_id": 0, "eos_token_id": 0}
_LLAMA3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 16}
_LLAMA3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
FAMILIES = {
    "gpt2": {"n_embd": 48, "n_head": 6, "n_layer": 2, "n_positions": 64, "vocab_size": VOCABULARY}
    | {"scale_attn_by_inverse_layer_idx": True, "bos_token_id": 0, "eos_token_id": 0}
    | dict.fromkeys(("attn_pdrop", "resid_pdrop", "embd_pdrop"), 0.0),
    "llama": _COMMON
    | {"hidden_size": 72, "num_attention_heads": 9, "num_key_value_heads": 3, "rope_parameters": _LLAMA3}
    | {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True, "pad_token_id": 3},
    "mistral": _COMMON | {"num_attention_heads": 8, "num_key_value_heads": 2, "sliding_window": 5},
    "qwen2": _COMMON
    | {"num_attention_heads": 4, "num_key_value_heads": 1}
    | {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1},
    "qwen3": _COMMON | {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16},
}


def config_of(family, **changes):
    return transformers.AutoConfig.for_model(family, **(FAMILIES[family] | changes))


@contextmanager
def config_folder(settings):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(settings))
        yield folder


def reference_model(family, **changes):
    """With every parameter far from its initial value, so that none can be dropped unnoticed.

    transformers reads its config from a file, which `ours_like` reads too: neither sees the other's reading.
    """
    settings = {"model_type": family} | FAMILIES[family] | changes
    with torch.random.fork_rng([]), config_folder(settings) as folder:
        torch.manual_seed(1)
        config = transformers.AutoConfig.from_pretrained(folder)
        model = AutoModelForCausalLM.from_config(config, attn_implementation="eager")
        model.stored_settings = settings
        for name, parameter in model.named_parameters():
            gain = parameter.ndim == 1 and name.endswith("weight")
            torch.nn.init.normal_(parameter, float(gain), 0.15)
    return model


def ours_like(reference, mesh, **options):
    with config_folder(reference.stored_settings) as folder:
        model = dt.from_config(folder, mesh, **options)
    dt.load_full_state_dict(model, reference.state_dict())
    return model


def tokens(batch, length, seed=0):
    return torch.randint(VOCABULARY, (batch, length), generator=torch.Generator().manual_seed(seed))


def same_normal(*shape, seed=0):
    """On every rank, whatever its own generator has been through."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def padded_batch(batch=3, length=17, seed=0):
    ids, mask = tokens(batch, length, seed), torch.ones(batch, length, dtype=torch.long)
    mask[-1, length // 2 + 1 :], ids[0, 1] = 0, 3
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def gradients_of(reference):
    return {name: p.grad for name, p in reference.named_parameters() if p.grad is not None}


def assert_same_tensors(got, want, tolerance=1e-4):
    """A key's bias has a gradient of zero, so each is measured against at least a little of the largest."""
    floor = 1e-2 * max(tensor.float().square().mean().sqrt().item() for tensor in want.values()) + 1e-30
    assert got.keys() - {"lm_head.weight"} == want.keys() - {"lm_head.weight"}
    for name, tensor in want.items():
        assert_close(got[name], tensor, tolerance, name, floor)


def assert_parity(model, reference, batch, tolerance=1e-4):
    reference.zero_grad()
    model.zero_grad()
    (want := reference(**batch).loss).backward()
    (got := model(**batch).loss).backward()
    assert_close(got, want, tolerance, "loss")
    assert_same_tensors(dt.full_gradients(model), gradients_of(reference), tolerance)
