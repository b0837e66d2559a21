"""A teacher's KL divergence, and `logits_to_keep`, against transformers' logits."""

import peft
import pytest
import torch

import domino_triton as dt
from tests.compare import assert_close
from tests.memory import allocated
from tests.ranks import mesh, on_ranks
from tests.reference import (
    assert_same_tensors,
    gradients_of,
    ours_like,
    ragged_batch,
    reference_model,
    tokens,
)

TEMPERATURE = 1.7


def by_hand(student, teacher, batch, temperature=TEMPERATURE):
    """Both divergences and the labels' log-probabilities, each at the predicted token."""
    inputs = {name: batch[name] for name in ("input_ids", "attention_mask")}
    own = (student(**inputs).logits[:, :-1] / temperature).log_softmax(2)
    theirs = (teacher(**inputs).logits[:, :-1].detach() / temperature).log_softmax(2)
    labels = batch["labels"][:, 1:]
    results = [
        (theirs.exp() * (theirs - own)).sum(2),
        (own.exp() * (own - theirs)).sum(2),
        own.gather(2, labels.clamp(min=0)[..., None])[..., 0],
    ]
    return [torch.nn.functional.pad(each * (labels >= 0), (1, 0)) for each in results]


def mixed(kl, reverse_kl, logprobs):
    return (kl * torch.arange(kl.shape[1])).sum() + 0.3 * reverse_kl.sum() - 0.5 * logprobs.sum()


@on_ranks(2)
def test_both_divergences_and_their_gradients_equal_those_of_whole_logits():
    """The models differ in width, soft cap and scale. Three rows share a prompt."""
    ranks = mesh(2)
    batch = ragged_batch([60, 4, 51, 55])
    batch["input_ids"][2:, :45] = batch["input_ids"][0, :45]
    batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    batch["labels"][0, :6] = -100
    long = {"overlap": dt.Overlap(5), "recompute": "sublayers"}
    for family, of_teacher, options, keywords in [
        ("gemma2", "llama", {}, {}),
        ("granite", "gemma2", {}, {"keep_logits": True}),
        ("llama", "granite", long, {}),
    ]:
        reference = reference_model(family)
        their_teacher = reference_model(of_teacher, attention_dropout=0.5).eval()
        model = ours_like(reference, ranks, **options)
        teacher = ours_like(their_teacher, ranks)
        want = by_hand(reference, their_teacher, batch)
        mixed(*want).backward()
        out = model(**batch, teacher=teacher, temperature=TEMPERATURE, **keywords)
        got = out.token_kl, out.token_reverse_kl, out.token_logprobs
        mixed(*got).backward()
        for pair in zip(got, want, strict=True):
            assert_close(*pair, 1e-4)
        assert_close(out.loss, want[0].sum() / (batch["labels"][:, 1:] >= 0).sum(), 1e-4)
        assert_same_tensors(dt.full_gradients(model), gradients_of(reference))
        assert out.computed_rows < 170
        assert all(parameter.grad is None for parameter in teacher.parameters())

    with pytest.raises(ValueError, match="a teacher needs labels"):
        model(batch["input_ids"], teacher=teacher)
    with pytest.raises(TypeError, match="teacher is a GraniteForCausalLM; load"):
        model(**batch, teacher=their_teacher)
    loss = model(**batch, teacher=teacher).loss
    with torch.no_grad():
        teacher.head.weight.mul_(2)
    with pytest.raises(RuntimeError, match="the teacher's head was modified"):
        loss.backward()
    teacher.resize_token_embeddings(104)
    with pytest.raises(ValueError, match=r"teacher.resize_token_embeddings\(101\)"):
        model(**batch, teacher=teacher)


@on_ranks(2)
def test_a_teacher_is_followed_as_it_predicts_with_any_kind_of_head():
    ranks = mesh(1)
    batch = ragged_batch([9, 5])
    reference = reference_model("qwen3")
    model = ours_like(reference, ranks)
    nf4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "llm_int8_skip_modules": []}
    for options, adapter in [
        ({"shard_weights": True}, None),
        ({"quantization_config": nf4}, None),
        ({}, {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]}),
        ({}, {"target_modules": ["q_proj"], "trainable_token_indices": {"lm_head": [3, 70]}}),
    ]:
        teacher = ours_like(reference_model("mistral"), ranks, **options)
        if adapter:
            teacher.add_adapter(peft.LoraConfig(r=2, **adapter))
            with torch.no_grad():
                for parameter in teacher.parameters():
                    parameter.add_(0.1 * parameter.requires_grad).mul_(1 + parameter.requires_grad)

        def check(teacher=teacher):
            got = model(**batch, teacher=teacher, temperature=TEMPERATURE).token_kl
            assert_close(got, by_hand(reference, teacher, batch)[0], 1e-4)

        check()
        if adapter:
            with teacher.disable_adapter():
                check()


@on_ranks(2)
def test_logits_to_keep_are_those_of_transformers():
    ranks = mesh(2)
    reference = reference_model("gemma2")
    model = ours_like(reference, ranks)
    batch = ragged_batch([40, 33, 3], left=True)
    batch["input_ids"][1, 7:] = batch["input_ids"][0, :33]  # a shared prompt
    del batch["labels"]
    for kept, picked in [(1, True), (torch.tensor([38, 37, -1, 38]), True), (30, False)]:
        reference.zero_grad()
        model.zero_grad()
        want = reference(**batch, logits_to_keep=kept).logits
        got = model(**batch, logits_to_keep=kept).logits
        real = batch["attention_mask"][:, slice(-kept, None) if isinstance(kept, int) else kept]
        weights = tokens(*want.shape[1:]) * real[..., None]
        (want * weights).sum().backward()
        (got * weights).sum().backward()
        assert_close(got, want * real[..., None], 1e-4)
        assert_same_tensors(dt.full_gradients(model), gradients_of(reference))
        assert ("pick" in str(model.program)) == picked

    with pytest.raises(ValueError, match="logits_to_keep needs a call that returns logits"):
        model(**ragged_batch([4]), logits_to_keep=1)
    with pytest.raises(IndexError, match="positions below 40"):
        model(**batch, logits_to_keep=torch.tensor([40]))


@pytest.mark.gpu
@on_ranks(1)
def test_on_a_card_a_replay_reads_the_teacher_in_place_and_no_logits_are_whole():
    ranks = mesh(1, "cuda")
    reference = reference_model("mistral", vocab_size=16384)
    model = ours_like(reference, ranks)
    teacher = ours_like(reference_model("mistral", vocab_size=16384), ranks)
    batch = ragged_batch([64, 64])
    whole_logits = 128 * 16384 * 4
    peaks = []
    for step in range(4):
        with torch.no_grad():
            teacher.head.weight.mul_(1.1)
        with allocated() as found:
            model(**batch, teacher=teacher if step else None).loss.backward()
        peaks.append(found.peak)
        model.zero_grad()
    assert peaks[1] - peaks[0] < whole_logits / 4

    replayed = model.engine.replays.replayed
    with torch.no_grad():
        teacher.head.weight.mul_(1.1)
    out = model(**batch, teacher=teacher)
    out.loss.backward()
    assert model.engine.replays.replayed == replayed + 1
    their_teacher = reference_model("mistral", vocab_size=16384)
    their_teacher.load_state_dict(dt.full_state_dict(teacher))
    want = by_hand(reference, their_teacher, batch, temperature=1)[0].sum() / 126
    want.backward()
    assert_close(out.loss, want, 1e-4)
    assert_same_tensors(dt.full_gradients(model), gradients_of(reference))
