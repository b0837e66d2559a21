"""A score head under dt.Trainer and TRL's RewardTrainer, against theirs in one process."""

import datasets
import numpy as np
import peft
import pytest
import torch
import transformers
import trl
from safetensors.torch import load_file, save_file
from transformers import AutoModelForSequenceClassification

import domino_triton as dt
from tests.adapters import lora, our_name
from tests.compare import assert_close
from tests.ranks import mesh, on_ranks, rank
from tests.reference import EAGER, assert_same_tensors, config_of, ours_like, reference_model
from tests.trainers import assert_same_files, assert_same_logs, finish, settings, texts, tokenizer

PAD = 99
EVALUATING = {"eval_strategy": "steps", "eval_steps": 2, "max_steps": 3}
CHECKPOINTING = {"save_strategy": "steps", "save_steps": 1}
ATTENTION = ["q_proj", "v_proj"]


class Reward(dt.TrainerMixin, trl.RewardTrainer):
    pass


def classifier(family="qwen3", **changes):
    torch.manual_seed(1)
    config = config_of(family, **{"num_hidden_layers": 1, "num_labels": 1} | changes)
    model = AutoModelForSequenceClassification.from_config(config, **EAGER)
    for name, parameter in model.named_parameters():
        gain = parameter.ndim == 1 and name.endswith("weight")
        torch.nn.init.normal_(parameter, float(gain), 0.15)
    return model


def ours(link, family="qwen3", **changes):
    return dt.from_transformers(classifier(family, **changes), link)


def summary(found):
    """Metrics that depend on every prediction and on their order."""
    scores = found.predictions.sum(1)
    return {"count": len(scores), "ramp": scores @ np.linspace(0, 1, len(scores))}


# dt.Trainer. Of 13 samples, the last micro-batch has one, which leaves a replica none.

LABELS = {
    "classes": (3, lambda n: -100 if n == 5 else n % 3),
    "regression": (1, lambda n: -100.0 if n == 2 else n / 7 - 1),
    "tags": (2, lambda n: [float(n % 2), float(n % 3 == 0)]),
}
CLASSIFYING = {
    "classes": ("classes", {}),
    "regression": ("regression", {}),
    "tags": ("tags", {"average_tokens_across_devices": False}),
    "smoothed": ("classes", {"label_smoothing_factor": 0.2}),
}


def labelled(problem, count, seed=0):
    _, label_of = LABELS[problem]
    ids = tokenizer()(texts(count, seed)).input_ids
    labels = [label_of(n) for n in range(count)]
    return datasets.Dataset.from_dict({"input_ids": ids, "label": labels})


def classifying(kind, model, problem, options, **more):
    given = {
        "train_dataset": labelled(problem, 13),
        "eval_dataset": labelled(problem, 7, seed=1),
        "data_collator": transformers.DataCollatorWithPadding(tokenizer()),
        "compute_metrics": summary,
    }
    return kind(model, transformers.TrainingArguments(**options), **given | more)


def accumulation_of(name):
    """Means over micro-batches of unlike sizes do not add up to the step's mean."""
    return 1 if name == "tags" else 2


@on_ranks(2)
def follow_classifying(tp, folder, want):
    link = mesh(tp)
    for name, (logs, predictions) in want.items():
        problem, changes = CLASSIFYING[name]
        model = ours(link, num_labels=LABELS[problem][0])  # Its config has no pad token.
        options = settings(folder / f"our {name}", 2 // tp, **EVALUATING, **changes)
        options["gradient_accumulation_steps"] = accumulation_of(name)
        trainer = classifying(dt.Trainer, model, problem, options)
        assert_same_logs(finish(trainer), logs, but=["total_flos"])
        assert_same_files(folder / f"our {name}", folder / name)
        found = trainer.predict(labelled(problem, 5, seed=2).remove_columns("label"))
        assert found.predictions == pytest.approx(predictions, abs=1e-3)
    loaded = AutoModelForSequenceClassification.from_pretrained(folder / f"our {name}")
    assert_same_tensors(loaded.state_dict(), dt.full_state_dict(model), 1e-7)


@pytest.mark.parametrize(
    ("tp", "names"),
    [
        pytest.param(1, ["classes"], id="dp"),
        pytest.param(1, ["regression", "tags", "smoothed"], id="dp-more", marks=pytest.mark.slow),
        pytest.param(2, ["classes"], id="tp", marks=pytest.mark.slow),
    ],
)
def test_a_classifier_trains_as_under_transformers_trainer(tp, names, tmp_path):
    want = {}
    for name in names:
        problem, changes = CLASSIFYING[name]
        model = classifier(num_labels=LABELS[problem][0], pad_token_id=PAD)
        # transformers adds up the micro-batches' means, so it gets each step as one batch.
        options = settings(tmp_path / name, use_cpu=True, **EVALUATING, **changes)
        options["per_device_train_batch_size"] = 4 * accumulation_of(name)
        options["gradient_accumulation_steps"] = 1
        trainer = classifying(transformers.Trainer, model, problem, options)
        logs = finish(trainer)
        unlabelled = labelled(problem, 5, seed=2).remove_columns("label")
        want[name] = logs, trainer.predict(unlabelled).predictions
    follow_classifying(tp=tp, folder=tmp_path, want=want)


# RewardTrainer. Of 11 pairs the last micro-batch has three, and of the 5 evaluated, one.

CENTRED = {"center_rewards_coefficient": 0.1}
# The family, the fields of the LoraConfig, and the arguments
REWARDING = {
    "full": ("qwen3", None, CENTRED),
    "head and adapter": ("llama", {"task_type": "SEQ_CLS", "lora_dropout": 0.2}, {}),
    "adapter alone": ("qwen3", {"target_modules": ATTENTION}, {}),
}


def pairs(count, seed=0):
    columns = {name: texts(count, seed + n) for n, name in enumerate(["chosen", "rejected"])}
    return datasets.Dataset.from_dict(columns | {"margin": [n / 10 for n in range(count)]})


def rewarding(kind, model, options, adapter=None, **more):
    given = {
        "args": trl.RewardConfig(**options),
        "train_dataset": pairs(11),
        "eval_dataset": pairs(5, seed=5),
        "processing_class": tokenizer(),
        "peft_config": None if adapter is None else lora(**adapter),
    }
    return kind(model, **given | more)


@on_ranks(2)
def follow_rewarding(tp, folder, want):
    link = mesh(tp)
    for name, logs in want.items():
        family, adapter, changes = REWARDING[name]
        model = ours(link, family)
        output = folder / f"our {name}"
        options = settings(output, 2 // tp, **EVALUATING, **changes)
        trainer = rewarding(Reward, model, options, adapter, compute_metrics=summary)
        start = load_file(folder / f"{name}.safetensors")
        dt.load_full_state_dict(model, dt.full_state_dict(model) | start)
        # In a short batch, TRL's predictions lack the rejected sequences. See below for ours.
        assert_same_logs(finish(trainer), logs, but=["total_flos", "eval_count", "eval_ramp"])

        saved = load_file(next(output.glob("*.safetensors")))
        stock = load_file(next((folder / name).glob("*.safetensors")))
        if name == "adapter alone":  # peft leaves out the frozen head, which may be a random one.
            del saved["base_model.model.score.weight"]
        assert_same_tensors(saved, stock, 1e-3)

        if adapter is None:
            loaded = AutoModelForSequenceClassification.from_pretrained(output)
        else:
            base = classifier(family, pad_token_id=PAD)
            base.score.weight.data.zero_()
            loaded = peft.PeftModel.from_pretrained(base, output).eval()
        samples = list(trainer.eval_dataset)
        batches = [trainer.data_collator(each) for each in (samples[:4], samples[4:])]
        rewards = [loaded(each["input_ids"], each["attention_mask"]).logits for each in batches]
        found = trainer.predict(trainer.eval_dataset)
        assert_close(torch.tensor(found.predictions), torch.cat(rewards), 1e-4)
        assert found.metrics["test_count"] == 10


@pytest.mark.parametrize(
    ("tp", "names"),
    [
        pytest.param(1, ["full"], id="dp"),
        pytest.param(1, ["head and adapter"], id="dp-adapter", marks=pytest.mark.slow),
        pytest.param(2, ["full", "adapter alone"], id="tp", marks=pytest.mark.slow),
    ],
)
def test_a_reward_model_trains_as_under_trl(tp, names, tmp_path):
    want = {}
    for name in names:
        family, adapter, changes = REWARDING[name]
        options = settings(tmp_path / name, use_cpu=True, **EVALUATING, **changes)
        options |= {"gradient_checkpointing": False, "pad_to_multiple_of": None}
        trainer = rewarding(trl.RewardTrainer, classifier(family), options, adapter)
        # An adapter's first factors are random, so ours starts from these.
        weights = trainer.model.state_dict().items()
        start = {our_name(key): tensor.clone() for key, tensor in weights if "lora_A" in key}
        save_file(start, tmp_path / f"{name}.safetensors")
        want[name] = finish(trainer)
    follow_rewarding(tp=tp, folder=tmp_path, want=want)


# Checkpoints.


@pytest.mark.slow
@on_ranks(2)
def test_a_new_head_is_resumed_at_another_layout_and_the_best_is_loaded(tmp_path):
    def build(name, tp, adapter, seed):
        torch.manual_seed(seed)  # It draws the head.
        model = dt.from_pretrained(tmp_path / "base", links[tp], num_labels=1)
        options = settings(folder / name, 2 // tp, **CHECKPOINTING)
        options |= {"eval_strategy": "steps", "eval_steps": 1, "load_best_model_at_end": True}
        # The first step has a rate of 0, so its loss is the highest on the training data.
        options |= {"metric_for_best_model": "loss", "greater_is_better": True}
        return rewarding(Reward, model, options, adapter, eval_dataset=pairs(5))

    links = {tp: mesh(tp) for tp in (1, 2)}
    if rank() == 0:
        reference_model("qwen3", num_hidden_layers=1).save_pretrained(tmp_path / "base")
    torch.distributed.barrier()
    for number, adapter in enumerate([None, {"target_modules": ATTENTION}]):
        folder = tmp_path / str(number)
        want = finish(build("whole", 2, adapter, seed=0))
        trainer = build("resumed", 1, adapter, seed=1)
        got = finish(trainer, resume_from_checkpoint=str(folder / "whole/checkpoint-1"))
        assert_same_logs(
            got, want, but=["train_loss", "total_flos", "num_tokens", "eval_num_tokens"]
        )
        assert_same_files(folder / "resumed/checkpoint-4", folder / "whole/checkpoint-4", 1e-3)
        losses = [line["eval_loss"] for line in got if "eval_loss" in line]
        assert trainer.evaluate()["eval_loss"] == pytest.approx(losses[0], rel=1e-4)
        assert losses[-1] < 0.99 * losses[0]


@pytest.mark.slow
@on_ranks(2)
def test_an_attached_module_keeps_its_name_in_every_save(tmp_path):
    class WithProbe(dt.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            output = model(**inputs, num_items_in_batch=num_items_in_batch)
            loss = output.loss + model.probe(output.last_hidden_state).square().mean()
            return (loss, output) if return_outputs else loss

    def build(name, adapted):
        model = ours(link, num_labels=3)
        torch.manual_seed(0)
        if adapted:
            model.add_adapter(lora(task_type="SEQ_CLS"))
        model.probe = torch.nn.Linear(48, 2)
        options = settings(tmp_path / f"{name}, {adapted}", max_steps=3, **CHECKPOINTING)
        options |= {"eval_strategy": "steps", "eval_steps": 1, "load_best_model_at_end": True}
        return classifying(WithProbe, model, "classes", options)

    def saved_probe(folder):
        tensors = load_file(next(folder.glob("*.safetensors")))
        return tensors["base_model.model.probe.weight" if adapted else "probe.weight"]

    link = mesh()
    for adapted in False, True:
        whole = tmp_path / f"whole, {adapted}"
        finish(build("whole", adapted))
        assert not torch.equal(*(saved_probe(whole / f"checkpoint-{n}") for n in (2, 3)))
        trainer = build("resumed", adapted)
        finish(trainer, resume_from_checkpoint=str(whole / "checkpoint-2"))
        assert_same_files(tmp_path / f"resumed, {adapted}/checkpoint-3", whole / "checkpoint-3")
        best = saved_probe(whole / f"checkpoint-{trainer.state.best_global_step}")
        assert_close(trainer.model.probe.weight, best, 1e-6)


@pytest.mark.slow
@on_ranks(1)
def test_an_adapter_trains_the_tokens_that_a_chat_template_adds(tmp_path):
    source = tokenizer()
    source.add_tokens(["<start>"], special_tokens=True)
    source.chat_template = "{% for m in messages %}<start> {{ m.content }} {% endfor %}"
    source.save_pretrained(tmp_path / "source")
    chats = {
        name: [[{"role": "user", "content": text}] for text in texts(4, seed)]
        for seed, name in enumerate(["chosen", "rejected"])
    }
    model = ours(mesh())
    options = settings(tmp_path, max_steps=2, chat_template_path=str(tmp_path / "source"))
    data = {"train_dataset": datasets.Dataset.from_dict(chats), "eval_dataset": None}
    finish(rewarding(Reward, model, options, {"task_type": "SEQ_CLS"}, **data))
    assert model.adapter.settings.trainable_token_indices == {"embed_tokens": [*range(101, 128)]}
    base = classifier(pad_token_id=PAD)
    base.resize_token_embeddings(128)
    loaded = peft.PeftModel.from_pretrained(base, tmp_path).eval()
    ids = torch.tensor([[101, 5, 6]])
    assert_close(model.eval()(ids).logits, loaded(ids).logits, 1e-4)


@on_ranks(2)
def test_what_cannot_work_is_refused_by_name(tmp_path):
    link = mesh(1)
    options = settings(tmp_path, 2)
    language_model = ours_like(reference_model("qwen3", num_hidden_layers=1), link)
    model = ours(link)
    with pytest.raises(TypeError, match=r"RewardTrainer needs a score head.*num_labels=1"):
        rewarding(Reward, language_model, options)
    with pytest.raises(ValueError, match="has num_labels=3"):
        rewarding(Reward, ours(link, num_labels=3), options)
    with pytest.raises(ValueError, match="task_type='CAUSAL_LM'"):
        rewarding(Reward, model, options, {"task_type": "CAUSAL_LM"})
    for name, models in ("SFT", [model]), ("DPO", [model]), ("DPO", [language_model, model]):
        kind = type(name, (dt.TrainerMixin, getattr(trl, f"{name}Trainer")), {})
        with pytest.raises(TypeError, match=f"{name}Trainer needs a language model"):
            kind(*models, args=getattr(trl, f"{name}Config")(**options))
    with pytest.raises(ValueError, match=r"label_smoothing_factor=0\.1 is not supported"):
        classifying(dt.Trainer, model, "regression", options | {"label_smoothing_factor": 0.1})

    class Scoring(transformers.TrainerCallback):
        @torch.no_grad()
        def on_train_begin(self, *arguments, **named):
            if rank() == 0:
                model(torch.tensor([[5, 6]]), labels=torch.ones(1))

    with pytest.raises(ValueError, match="labels to a score head on only some dp replicas"):
        classifying(dt.Trainer, model, "regression", options, callbacks=[Scoring]).train()
