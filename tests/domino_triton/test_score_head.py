"""The score head, against transformers' sequence classifiers and peft."""

import peft
import pytest
import torch
import transformers
from transformers import AutoModelForSequenceClassification

import domino_triton as dt
from domino_triton.training.unpack import export_checkpoint
from tests.compare import assert_close
from tests.ranks import devices, gathered, mesh, on_ranks, rank
from tests.reference import (
    EAGER,
    FAMILIES,
    VOCABULARY,
    assert_same_tensors,
    config_of,
    gradients_of,
    ragged_batch,
    reference_model,
)

PAD = 3
LENGTHS = [9, 1, 14, 5]
PROBLEMS = {
    "reward": (1, torch.tensor([0.5, -1.0, 2.0, 0.0])),
    "classes": (3, torch.tensor([2, -100, 0, 1])),
    "tags": (2, torch.tensor([[1.0, 0.0], [0.0, 0.0], [1.0, 1.0], [0.0, 1.0]])),
}


def classifier(family="llama", **settings):
    torch.manual_seed(1)
    config = config_of(family, **({"pad_token_id": PAD} | settings))
    model = AutoModelForSequenceClassification.from_config(config, **EAGER)
    for name, parameter in model.named_parameters():
        gain = parameter.ndim == 1 and name.endswith("weight")
        torch.nn.init.normal_(parameter, float(gain), 0.15)
    return model


def batch_of(labels=None, left=False):
    batch = ragged_batch(LENGTHS, left=left)
    mask = batch["attention_mask"]
    ids = batch["input_ids"].clamp(min=PAD + 1).masked_fill(mask == 0, PAD)
    found = {"input_ids": ids, "attention_mask": mask}
    return found if labels is None else found | {"labels": labels}


def share_of(batch, link):
    dp = link["dp"]
    return {name: value.chunk(dp.size())[dp.get_local_rank()] for name, value in batch.items()}


def assert_like(model, reference, batch, link):
    reference.zero_grad()
    model.zero_grad()
    want = reference(**batch)
    want.loss.backward()
    got = model(**share_of(batch, link))
    got.loss.backward()
    assert_close(got.loss, want.loss, 1e-4)
    assert_close(got.logits, share_of({"logits": want.logits}, link)["logits"], 1e-4)
    assert_same_tensors(dt.full_gradients(model), gradients_of(reference))


def first_rank_saves(model, folder):
    if rank() == 0:
        model.save_pretrained(folder)
    torch.distributed.barrier()


def reloaded(folder):
    model, report = AutoModelForSequenceClassification.from_pretrained(
        folder, output_loading_info=True, **EAGER
    )
    assert not any(report.values()), report
    return model


@pytest.mark.slow
@on_ranks(4)
def test_losses_and_gradients_equal_transformers_at_any_tp_and_dp():
    for tp in 1, 2, 4:
        link = mesh(tp)
        for count, labels in PROBLEMS.values():
            reference = classifier(num_labels=count)
            model = dt.from_transformers(reference, link)
            for left in False, True:
                assert_like(model, reference, batch_of(labels, left), link)
            assert model.config.problem_type == reference.config.problem_type
        reference = classifier(num_labels=2, problem_type="regression")
        model = dt.from_transformers(reference, link, recompute="sublayers")
        assert_like(model, reference, batch_of(PROBLEMS["tags"][1] * 3), link)


@pytest.mark.slow
@on_ranks(2)
def test_every_family_equals_transformers_or_is_refused():
    link = mesh(2)
    for family in FAMILIES:
        if type(config_of(family)) in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
            reference = classifier(family, num_labels=3)
            model = dt.from_transformers(reference, link)
            assert_like(model, reference, batch_of(PROBLEMS["classes"][1]), link)
        else:
            with pytest.raises(ValueError, match=f"which transformers' {family} lacks"):
                dt.from_config(config_of(family), link, num_labels=3)


@devices
@on_ranks(2)
def test_a_loss_of_ones_own_and_replays(device):
    """As a reward model is trained. On a card the later calls are replayed from graphs."""
    reference = classifier(num_labels=1)
    model = dt.from_transformers(reference, mesh(2, device))
    batch = batch_of()
    for uses_scores, uses_hidden in *[(True, False)] * 4, (False, True), (True, True):
        reference.zero_grad()
        model.zero_grad()
        out = model(**batch)
        hidden = reference.model(**batch).last_hidden_state * batch["attention_mask"][..., None]
        pairs = (reference(**batch).logits, hidden), (out.logits, out.last_hidden_state)
        for scores, states in pairs:
            terms = [scores.sin().sum()] if uses_scores else []
            if uses_hidden:
                terms.append(states.square().mean())
            sum(terms).backward()
        want = {"score.weight": torch.zeros(1, 72)} | gradients_of(reference)
        assert_same_tensors(dt.full_gradients(model), want)
    assert (model.engine.replays.replayed > 0) == (device == "cuda")


@on_ranks(2)
def test_pooling_follows_the_pad_token_and_the_mask():
    link = mesh(2)
    reference = classifier(num_labels=2)
    model = dt.from_transformers(reference, link)
    ids = batch_of()["input_ids"]
    ids[1] = PAD
    ids[2, 4] = PAD
    assert_close(model(ids).logits, reference(ids).logits, 1e-4)

    want = reference(**batch_of()).logits
    model.config.pad_token_id = None
    reference.config.pad_token_id = None
    assert_close(model(**batch_of()).logits, want, 1e-4)
    assert_close(model(ids[:1]).logits, reference(ids[:1]).logits, 1e-4)
    with pytest.raises(ValueError, match=r"give an attention_mask, or set config\.pad_token_id"):
        model(ids)


@on_ranks(2)
def test_bad_labels_are_refused_on_every_rank():
    link = mesh(2)
    model = dt.from_config("tiny", link, num_labels=3)
    for labels, message in [
        (torch.zeros(4, 14, dtype=torch.long), r"it must be integers, \[4\]"),
        (torch.tensor([0, 1, 3, 2]), "label 3 is outside this model's 3 classes"),
        (torch.tensor([0, 1, rank(), 2]), "got different batches"),
        (torch.zeros(4), "it must be integers"),
    ]:
        with pytest.raises(ValueError, match=message):
            model(**batch_of(labels))
    for count in 0, 1.5, "2":
        with pytest.raises(ValueError, match="is not a whole number"):
            dt.from_config("tiny", link, num_labels=count)


@on_ranks(2)
def test_a_language_model_gets_a_new_head_and_no_vocabulary_head(tmp_path):
    link = mesh(2)
    base = reference_model("llama", tie_word_embeddings=False)
    first_rank_saves(base, tmp_path / "base")
    model = dt.from_pretrained(tmp_path / "base", link, num_labels=1)
    weights = dt.full_state_dict(model)
    score = weights.pop("score.weight")
    assert weights.keys() == base.state_dict().keys() - {"lm_head.weight"}
    assert all(torch.equal(value, base.state_dict()[name]) for name, value in weights.items())
    assert 0.01 < score.std() < 0.03
    assert all(torch.equal(each, score) for each in gathered(model.score.weight.detach()))
    assert model.get_output_embeddings() is None

    model.resize_token_embeddings(VOCABULARY + 4)
    model.save_pretrained(tmp_path / "export")
    dt.save_checkpoint(tmp_path / "saves", model)
    want = model(**batch_of()).logits
    exported = reloaded(tmp_path / "export")
    assert exported.config.architectures == ["LlamaForSequenceClassification"]
    assert not exported.config.tie_word_embeddings
    assert_close(exported(**batch_of()).logits, want, 1e-4)
    assert_close(dt.from_pretrained(tmp_path / "export", mesh(1))(**batch_of()).logits, want, 1e-4)
    export_checkpoint(tmp_path / "saves", tmp_path / f"unpacked {rank()}", torch.float32)
    assert_close(reloaded(tmp_path / f"unpacked {rank()}")(**batch_of()).logits, want, 1e-4)


@on_ranks(2)
def test_a_classifiers_checkpoint_has_its_head(tmp_path):
    link = mesh(2)
    names = {0: "no", 1: "maybe", 2: "yes"}
    for family in "gpt2", "qwen2_moe":
        reference = classifier(family, id2label=names).eval()
        first_rank_saves(reference, tmp_path / family)
        for keywords in {}, {"num_labels": 3}:
            model = dt.from_pretrained(tmp_path / family, link, **keywords)
            assert model.config.id2label == names
            assert_close(model(**batch_of()).logits, reference(**batch_of()).logits, 1e-4)
        with pytest.raises(ValueError, match=r"score\.weight is \[3, \d+\] in .* and \[1, \d+\]"):
            dt.from_pretrained(tmp_path / family, link, num_labels=1)


@on_ranks(2)
def test_adapters_go_to_peft_and_back(tmp_path):
    link = mesh(2)
    first_rank_saves(reference_model("llama"), tmp_path / "base")
    batch = batch_of(PROBLEMS["classes"][1])

    def base():
        return AutoModelForSequenceClassification.from_pretrained(
            tmp_path / "base", num_labels=3, **EAGER
        )

    for task_type, targets, trains_head in [
        (None, ["q_proj"], False),
        (None, "all-linear", True),
        ("SEQ_CLS", ["q_proj", "down_proj"], True),
    ]:
        model = dt.from_pretrained(tmp_path / "base", link, num_labels=3)
        options = {"r": 2, "target_modules": targets, "init_lora_weights": False}
        model.add_adapter(peft.LoraConfig(task_type=task_type, **options))
        assert model.score.weight.requires_grad == trains_head
        model.save_pretrained(tmp_path / "ours")
        theirs = peft.PeftModel.from_pretrained(base(), tmp_path / "ours", is_trainable=True)
        want = theirs(**batch).loss
        assert_close(model(**batch).loss, want, 1e-4)

    want.backward()
    first_rank_saves(theirs, tmp_path / "theirs")
    model = dt.from_pretrained(tmp_path / "base", link, num_labels=3)
    model.load_adapter(tmp_path / "theirs")
    model(**batch).loss.backward()
    gradients = {}
    for name, gradient in gradients_of(theirs.base_model.model).items():
        gradients[name.replace(".modules_to_save", "").replace(".default", "")] = gradient
    assert_same_tensors(dt.full_gradients(model), gradients)
    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    assert_close(reloaded(tmp_path / "merged")(**batch).loss, want, 1e-4)

    with pytest.raises(ValueError, match=r"task_type='SEQ_CLS'.*load a model with num_labels"):
        dt.from_pretrained(tmp_path / "base", link).load_adapter(tmp_path / "theirs")
