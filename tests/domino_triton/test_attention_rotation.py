"""Models whose heads are large enough for the QKV matmul to normalise and rotate them."""

import re
from collections import Counter

import pytest
import torch

import domino_triton as dt
from domino_triton.kernels.launch import listing_launches
from tests.adapters import adapted_pair, assert_like_peft
from tests.domino_triton.test_card_checks import checked_ranks
from tests.domino_triton.test_generate import ENDLESS, assert_generates_like, prompts
from tests.domino_triton.test_long_context import LONG
from tests.ranks import mesh, on_ranks
from tests.reference import assert_parity, ours_like, ragged_batch, reference_model


def rotations(model):
    """The kinds of forward op that rotate."""
    return set(re.findall(r"(?:qkv and )?rotary(?= \[)", str(model.program.forward())))


@on_ranks(2)
def test_training_and_generation_are_as_in_transformers():
    """Llama has biases and a KV head on both ranks, and half of GLM's head turns, interleaved."""
    ranks = mesh(2)
    batch = ragged_batch([5, 14])
    for family, size in ("llama", 64), ("glm4", 128), ("gemma3_text", 256), ("qwen3", 128):
        reference = reference_model(family, head_dim=size)
        model = ours_like(reference, ranks)
        assert_parity(model, reference, batch)
        assert rotations(model) == {"qkv and rotary"}

    for options in {"recompute": "sublayers"}, LONG:
        assert_parity(ours_like(reference, ranks, **options), reference, batch)
    assert_like_peft(*adapted_pair("qwen3", ranks, base=reference), batch)
    assert_generates_like(model, reference.eval(), prompts(), max_new_tokens=3, **ENDLESS)


@on_ranks(1)
def test_what_a_tile_cannot_do_keeps_an_op_of_its_own():
    ranks = mesh(1)
    for options in [
        {"head_size": 96},
        {"rope": {"rope_theta": 50.0, "partial_rotary_factor": 0.5}},
        {"rope": None, "qk_norm": True},
        {"qk_norm": "all"},
        {"output_gate": True},
        {"k_eq_v": True},
        {"v_norm": True},
    ]:
        attention = dt.nn.Attention(16, 2, **{"head_size": 64, "rope": 50.0} | options)
        stack = dt.nn.Stack([attention], ranks)
        stack(torch.ones(1, 4, 16))
        assert rotations(stack) == {"rotary"}, options


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", pytest.param("qwen3", marks=pytest.mark.main)])
@on_ranks(1)
def test_a_forward_pass_launches_no_rotary_kernel_and_passes_its_checks(family, tmp_path):
    reference = reference_model(family, head_dim=64, num_hidden_layers=1)
    model = ours_like(reference, checked_ranks(1, tmp_path), torch.float16, graphs=False)
    batch = ragged_batch([5, 9])
    assert_parity(model, reference, batch, 1e-2)

    with listing_launches() as launched:
        model(**batch)
    kernels = Counter(kernel.name for kernel in launched)
    assert kernels["attention_fwd_kernel"] and not kernels["_apply_rotary_kernel"]
