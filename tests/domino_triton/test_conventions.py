"""What trainers expect of a transformers model."""

import pytest
import torch
from transformers import AutoModelForCausalLM

import domino_triton as dt
from tests.adapters import lora, with_peft
from tests.compare import assert_close
from tests.ranks import mesh, on_ranks, rank
from tests.reference import (
    FIRST_FAMILIES,
    VOCABULARY,
    assert_parity,
    assert_same_tensors,
    ours_like,
    padded_batch,
    reference_model,
    tokens,
)


@on_ranks(4)
def test_a_model_in_memory_is_taken_with_the_first_ranks_weights_and_its_frozen_parts():
    link = mesh(2)
    for family in "phi3", "mixtral", *FIRST_FAMILIES:
        reference = reference_model(family)
        loaded = reference_model(family)
        for each in reference, loaded:
            each.get_input_embeddings().requires_grad_(False)
        loaded.get_output_embeddings().weight.data += rank()
        model = dt.from_transformers(loaded, link)
        assert_parity(model, reference, padded_batch())
        for options in {}, {"only_trainable": True}, {"exclude_embeddings": True}:
            assert model.num_parameters(**options) == reference.num_parameters(**options)
    loaded.gradient_checkpointing_enable()
    model = dt.from_transformers(loaded.bfloat16().eval(), link)
    assert (model.dtype, model.device.type, model.training) == (torch.bfloat16, "cpu", False)
    assert model.is_gradient_checkpointing and model.recompute == "sublayers"
    for bad, message in (
        (with_peft(reference, lora()), "adapter"),
        (reference.model, "head"),
        (loaded.to("meta"), "meta"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            dt.from_transformers(bad, link)


@on_ranks(1)
def test_outputs_by_key_and_number_and_the_arguments_that_trainers_pass():
    reference = reference_model("llama")
    model = ours_like(reference, mesh())
    batch = padded_batch()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    assert_parity(
        model, reference, batch | {"num_items_in_batch": torch.tensor(77), "use_cache": False}
    )
    out = model(**batch, return_dict=True)
    assert (
        out["loss"] is out[0] is out.loss
        and out["token_logprobs"] is out.token_logprobs
        and "logits" not in out
    )
    out = model(batch["input_ids"])
    assert out["logits"] is out[0] and out.get("loss") is None and out.token_logprobs is None
    with pytest.raises(ValueError, match="use_cache"):
        model(**batch, use_cache=True)
    with pytest.raises(ValueError, match="context_fn"):
        model.gradient_checkpointing_enable({"context_fn": print})


@on_ranks(3)
def test_resized_embeddings_train_and_export(tmp_path):
    link = mesh()
    for family, size, multiple in ("llama", 105, 8), ("qwen3", 110, None), ("gpt2", 90, None):
        reference = reference_model(family)
        model = ours_like(reference, link)
        for each in model, reference:
            torch.manual_seed(0)
            each.resize_token_embeddings(size, multiple)
        assert model.config.vocab_size == reference.config.vocab_size != VOCABULARY
        # Its new rows have some noise.
        assert_same_tensors(dt.full_state_dict(model), reference.state_dict(), 2e-3)
        dt.load_full_state_dict(model, reference.state_dict())
        ids = (tokens(2, 9) + 50) % size
        ids[0, 3] = size - 1
        assert_parity(model, reference, {"input_ids": ids, "labels": ids})
        model.save_pretrained(tmp_path / family)
        assert_close(
            AutoModelForCausalLM.from_pretrained(tmp_path / family)(ids).logits,
            reference(ids).logits,
        )
    model.add_adapter(lora())
    with pytest.raises(ValueError, match="before adding an adapter"):
        model.resize_token_embeddings(200)

    model.save_pretrained(tmp_path / "adapter")
    again = ours_like(reference_model("gpt2"), link)
    again.resize_token_embeddings(90, mean_resizing=False)
    again.get_input_embeddings().weight.data.zero_()
    again.load_adapter(tmp_path / "adapter")
    assert_same_tensors(dt.full_state_dict(again), dt.full_state_dict(model), 1e-7)
