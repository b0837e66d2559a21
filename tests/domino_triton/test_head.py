"""The head with labels: only the labelled rows, and each of the three ways of its logits."""

from dataclasses import replace

import peft
import pytest
import torch

import domino_triton as dt
from domino_triton.kernels.suite import REFERENCE_KERNELS
from domino_triton.tuning import suites
from tests.compare import assert_close
from tests.domino_triton.test_ordering import shuffled
from tests.ranks import mesh, on_card, on_ranks, rank
from tests.reference import (
    assert_same_tensors,
    config_of,
    gradients_of,
    ours_like,
    reference_model,
)

VOCABULARY = 300
# With 36 columns a block has 128 rows, and calls of over 200 rows make their gradients ahead.
SMALL = {
    "vocab_size": VOCABULARY,
    "hidden_size": 36,
    "num_hidden_layers": 1,
    "max_position_embeddings": 64,
}


def chats(sequences=16, labelled=0.3, seed=0):
    """Sequences of 48 tokens, of which about that share have a label."""
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(VOCABULARY, (sequences, 48), generator=generator)
    unlabelled = torch.rand(ids.shape, generator=generator) >= labelled
    return {"input_ids": ids, "labels": ids.masked_fill(unlabelled, -100)}


def way_of(model):
    forward = str(model.program.forward())
    if "head block gradients" in forward:
        return "ahead"
    return "kept" if "head logits" in forward else "twice"


def assert_as_transformers(model, reference, batch, way, factor=1.0, **options):
    model.zero_grad()
    reference.zero_grad()
    got = model(**batch, **options).loss
    want = reference(**batch, **options).loss
    (got * factor).backward()
    (want * factor).backward()
    assert way_of(model) == way
    assert_close(got, want, 1e-4)
    assert_same_tensors(dt.full_gradients(model), gradients_of(reference))


@pytest.mark.parametrize(("device", "tp"), [("cpu", 1), ("cpu", 3), on_card(2)])
@on_ranks(lambda p: p["tp"])
def test_each_way_gives_transformers_gradients_for_any_share_of_labels(device, tp):
    link = mesh(tp, device)
    references = [reference_model("llama", **SMALL)]
    if device == "cpu":  # Its logits have a soft cap.
        references.append(reference_model("gemma2", **SMALL | {"num_hidden_layers": 2}))
    for reference in references:
        model = ours_like(reference, link)
        # One graph serves all of these.
        for seed, labelled in enumerate([0.3, 1.0, 0.01, 0.6]):
            batch = chats(labelled=labelled, seed=seed)
            assert_as_transformers(model, reference, batch, "ahead", factor=1.0 + seed)
        assert device == "cpu" or model.engine.replays.captures == 1
        assert_as_transformers(model, reference, chats(), "ahead", num_items_in_batch=77)
        assert_as_transformers(model, reference, chats(4), "kept")
        model.recompute = "sublayers"
        assert_as_transformers(model, reference, chats(), "twice")


@on_ranks(2)
def test_gradients_ahead_in_shuffled_orders():
    reference = reference_model("qwen3", **SMALL)
    model = ours_like(reference, shuffled(2), overlap=dt.Overlap(3))
    assert_as_transformers(model, reference, chats(labelled=0.6), "ahead")


@on_ranks(2)
def test_gradients_ahead_reach_a_sharded_optimizer_and_accumulate():
    reference = reference_model("llama", **SMALL)
    model = ours_like(reference, mesh(1))
    dt.ShardedOptimizer(model)
    for seed in range(2):
        batch = chats(seed=seed)
        model(**{name: value.chunk(2)[rank()] for name, value in batch.items()}).loss.backward()
        reference(**batch).loss.backward()
    assert way_of(model) == "ahead"
    assert_same_tensors(dt.full_gradients(model), gradients_of(reference))


@on_ranks(1)
def test_a_wrong_guess_gives_the_same_bits_as_the_calls_after_it():
    reference = reference_model("qwen3", **SMALL)
    model = ours_like(reference, mesh())
    batch = chats()
    found = []
    for way in "ahead", "twice":
        model.zero_grad()
        out = model(**batch)
        (out.loss + out.token_logprobs.sum(1).square().mean()).backward()
        assert way_of(model) == way
        found.append({"logprobs": out.token_logprobs, **dt.full_gradients(model)})
    assert all(torch.equal(found[0][name], value) for name, value in found[1].items())

    out = reference(**batch)
    losses = torch.nn.functional.cross_entropy(
        out.logits[:, :-1].mT, batch["labels"][:, 1:], reduction="none"
    )
    (out.loss + losses.sum(1).square().mean()).backward()
    assert_same_tensors(dt.full_gradients(model), gradients_of(reference))


@on_ranks(1)
def test_a_batch_without_labels_has_a_loss_and_gradients_of_zero():
    model = dt.from_config(config_of("qwen3", **SMALL), mesh())
    loss = model(**chats(labelled=0)).loss
    loss.backward()
    assert loss == 0 and not any(each.grad.any() for each in model.parameters())


@on_ranks(2)
def test_chats_that_share_a_system_prompt_get_their_gradients_ahead():
    reference = reference_model("llama", **SMALL)
    model = ours_like(reference, mesh())
    batch = chats()
    batch["input_ids"][:, :12] = batch["input_ids"][0, :12]
    batch["attention_mask"] = torch.ones_like(batch["input_ids"])
    # The last shared token predicts nothing, then something in one sequence, and then in all.
    for labelled, ways in (0, ["ahead"]), (1, ["ahead", "twice"]), (16, ["twice"]):
        batch["labels"][:, :13] = -100
        batch["labels"][:labelled, 12] = batch["input_ids"][:labelled, 12]
        assert model(**batch).computed_rows == 640
        assert way_of(model) in ways
        assert_as_transformers(model, reference, batch, way_of(model))


@on_ranks(2)
def test_trainable_tokens_get_their_gradients_ahead():
    found = []
    for recompute, way in ("off", "ahead"), ("regather", "twice"):
        torch.manual_seed(0)
        model = dt.from_config(config_of("llama", **SMALL), mesh(), seed=0, recompute=recompute)
        config = peft.LoraConfig(r=2, target_modules=["v_proj"], trainable_token_indices=[5, 200])
        model.add_adapter(config)
        model(**chats()).loss.backward()
        assert way_of(model) == way
        found.append(dt.full_gradients(model))
    assert_same_tensors(*found)


@on_ranks(1)
def test_the_head_multiplies_the_labelled_rows_three_times():
    def matmul(a, b, out, epilogue=None):
        limit = getattr(epilogue, "limit", None)
        if limit is not None:
            all_rows = a.shape[1] if limit.summed else len(a)
            products.append(a.numel() * b.shape[1] // all_rows * int(limit.rows))
        return REFERENCE_KERNELS.matmul(a, b, out, *[epilogue][: epilogue is not None])

    suites.REFERENCE_KERNELS = replace(REFERENCE_KERNELS, matmul=matmul)
    model = dt.from_config(config_of("qwen3", **SMALL), mesh())
    batch = chats()
    assert 128 < (batch["labels"][:, 1:] != -100).sum() <= 256
    for model.recompute, passes in ("off", 3), ("sublayers", 4):
        products = []
        model(**batch).loss.backward()
        assert sum(products) == passes * 256 * VOCABULARY * 36
