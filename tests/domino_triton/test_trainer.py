"""dt.Trainer on real ranks, against transformers' Trainer in one process."""

import random
from functools import partial

import datasets
import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers

import domino_triton as dt
from tests.adapters import adapted_pair, lora, with_peft
from tests.ranks import devices, gathered, mesh, on_card, on_ranks, rank
from tests.reference import (
    FAMILIES,
    assert_same_tensors,
    causal_lm_class,
    config_of,
    ours_like,
    reference_model,
)
from tests.trainers import assert_same_files, assert_same_logs, finish, settings, texts, tokenizer

EVALUATING = {
    "eval_strategy": "steps",
    "eval_steps": 2,
    "include_num_input_tokens_seen": "non_padding",
}
# The stock trainer adds a balancing loss for each micro-batch.
WHOLE_BATCH = {"gradient_accumulation_steps": 1}


def rows(count, seed=0):
    ids = tokenizer()(texts(count, seed)).input_ids
    labels = [[-100] * (n % 3) + row[n % 3 :] for n, row in enumerate(ids)]
    return datasets.Dataset.from_dict(
        {"input_ids": ids, "labels": labels, "temperature": [0.5] * count}
    )


def accuracy(found):
    guesses = found.predictions[:, :-1].argmax(-1)
    labels = found.label_ids[:, 1:]
    return {"accuracy": (guesses == labels).sum() / (labels != -100).sum(), "rows": len(labels)}


def build(kind, model, options, **more):
    collator = transformers.DataCollatorForSeq2Seq(tokenizer(), padding="max_length", max_length=12)
    data = {"train_dataset": rows(20), "eval_dataset": rows(8, 1), "data_collator": collator}
    return kind(model, transformers.TrainingArguments(**options), **data | more)


def stock(model, folder, changes, **more):
    return finish(
        build(transformers.Trainer, model, settings(folder, use_cpu=True, **changes), **more)
    )


@on_ranks(lambda p: p["tp"] * p["dp"])
def follow(device, tp, dp, folder, want):
    link = mesh(tp, device)
    for name, model in (
        ("full", ours_like(reference_model("qwen3"), link)),
        ("lora", adapted_pair("llama", link, shard_weights=True)[0]),
    ):
        options = settings(folder / f"our {name}", dp, **EVALUATING)
        assert_same_logs(
            finish(build(dt.Trainer, model, options, compute_metrics=accuracy)), want[name]
        )
        assert_same_files(folder / f"our {name}", folder / name)


@pytest.mark.parametrize(
    ("device", "tp", "dp"),
    [("cpu", 1, 1), ("cpu", 3, 1), ("cpu", 2, 2), on_card(1, 1), on_card(2, 2)],
)
def test_logs_and_saved_weights_are_the_stock_trainers(device, tp, dp, tmp_path):
    models = {"full": reference_model("qwen3"), "lora": with_peft(reference_model("llama"), lora())}
    want = {
        name: stock(model, tmp_path / name, EVALUATING, compute_metrics=accuracy)
        for name, model in models.items()
    }
    follow(device=device, tp=tp, dp=dp, folder=tmp_path, want=want)


@on_ranks(2)
def balance(folder, want):
    options = settings(folder / "ours", 2, **WHOLE_BATCH)
    trainer = build(dt.Trainer, ours_like(reference_model("mixtral"), mesh(1)), options)
    assert_same_logs(finish(trainer), want)
    assert_same_files(folder / "ours", folder / "stock")


def test_two_replicas_have_the_balancing_loss_of_one_process(tmp_path):
    balance(
        folder=tmp_path, want=stock(reference_model("mixtral"), tmp_path / "stock", WHOLE_BATCH)
    )


@on_ranks(2)
def test_the_balancing_loss_counts_once_a_step_however_the_batch_is_cut(tmp_path):
    reference = reference_model("mixtral")
    ids = torch.arange(10, 22)
    want = reference(ids[None], labels=ids[None]).loss
    want.backward()
    norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in reference.parameters()])
    links = {tp: mesh(tp) for tp in (1, 2)}
    for tp, batch, accumulation, summed in (
        (2, 4, 1, True),
        (2, 1, 4, True),
        (1, 1, 3, True),
        (1, 1, 2, False),
    ):
        options = settings(tmp_path, max_steps=1, average_tokens_across_devices=summed)
        options |= {
            "per_device_train_batch_size": batch,
            "gradient_accumulation_steps": accumulation,
        }
        data = [
            {"input_ids": ids, "labels": ids}
        ] * 4  # At dp=2 they do not fill three micro-batches.
        trainer = build(
            dt.Trainer,
            ours_like(reference, links[tp]),
            options,
            train_dataset=data,
            data_collator=None,
        )
        trainer.train()
        first = trainer.state.log_history[0]
        assert (first["loss"], first["grad_norm"]) == pytest.approx(
            (want.item(), norm.item()), rel=1e-4
        )


@pytest.mark.slow
@on_ranks(1)
def test_every_family_decays_what_the_stock_trainer_decays(tmp_path):
    link = mesh()
    trainer = build(dt.Trainer, dt.from_config(config_of("llama"), link), settings(tmp_path))
    for family in FAMILIES:
        config = config_of(family)
        model = dt.from_config(config, link)
        with torch.device("meta"):
            reference = causal_lm_class(config)._from_config(config)
        for each in model, reference:
            each.extra = torch.nn.Sequential(torch.nn.LayerNorm(4), torch.nn.PReLU())
        decaying = trainer.get_decay_parameter_names(model)
        got = {name for name in decaying if name.startswith("extra.")}
        for name in set(decaying) - got:
            got.update(piece.name for piece in model.get_parameter(name).placement.pieces)
        want = set(transformers.Trainer.get_decay_parameter_names(trainer, reference))
        assert got - {"lm_head.weight"} == want - {"lm_head.weight"}, family


def z_loss(outputs, labels, num_items_in_batch):
    logits = outputs.logits[:, :-1].flatten(0, 1)
    labels = labels[:, 1:].flatten()
    total = (
        F.cross_entropy(logits, labels, reduction="sum")
        + logits[labels != -100].logsumexp(1).square().sum() / 10
    )
    return total / num_items_in_batch


def ways(model):
    """Changes to the arguments, and to the trainer's own."""
    stream = rows(40).to_iterable_dataset()
    return {
        "smoothing": ({"label_smoothing_factor": 0.1, "gradient_checkpointing": True}, {}),
        "own loss": ({"optim": "sgd", "max_grad_norm": 0}, {"compute_loss_func": z_loss}),
        "own optimizer": (
            {},
            {"optimizers": (torch.optim.SGD(model.parameters(), 0.1, 0.9), None)},
        ),
        "stream": ({"lr_scheduler_type": "linear"}, {"train_dataset": stream}),
    }


@on_ranks(2)
def follow_ways(folder, want):
    link = mesh(1)
    for name, logs in want.items():
        model = ours_like(reference_model("gpt2"), link)
        changes, more = ways(model)[name]
        assert_same_logs(
            finish(
                build(dt.Trainer, model, settings(folder / f"our {name}", 2, **changes), **more)
            ),
            logs,
        )
        assert_same_files(folder / f"our {name}", folder / name)


def test_other_losses_optimizers_and_data(tmp_path):
    want = {}
    for name in ways(reference_model("gpt2")):
        model = reference_model("gpt2")
        changes, more = ways(model)[name]
        want[name] = stock(model, tmp_path / name, changes, **more)
    follow_ways(folder=tmp_path, want=want)


@pytest.mark.slow
@on_ranks(2)
def test_a_resumed_run_goes_on_as_if_never_stopped_and_at_another_layout(tmp_path):
    class Drawing(transformers.TrainerCallback):
        def on_step_end(self, *arguments, **more):
            drawn.append((random.random(), np.random.rand(), torch.rand(()).item()))

    def trainer(name, tp, adapter, **changes):
        model = ours_like(reference_model("llama", attention_dropout=0.1), links[tp])
        if adapter:
            transformers.set_seed(0)
            model.add_adapter(lora(lora_dropout=0.1))
        options = settings(
            tmp_path / name, 2 // tp, max_steps=5, save_strategy="steps", save_steps=2
        )
        return build(dt.Trainer, model, options | changes, callbacks=[Drawing])

    links = {tp: mesh(tp) for tp in (1, 2)}
    drawn = []
    for adapter in False, True:
        want = finish(trainer("whole", 2, adapter))
        for tp, step in (2, 2), (1, 4):
            got = finish(
                trainer("resumed", tp, adapter),
                resume_from_checkpoint=f"{tmp_path}/whole/checkpoint-{step}",
            )
            assert_same_logs(got, want, but=["train_loss"])
            assert_same_files(tmp_path / "resumed", tmp_path / "whole")
        assert drawn[-4:-1] == drawn[-7:-4] and drawn[-1] == drawn[-2]
        assert not [path for path in tmp_path.rglob("*") if path.suffix in (".pt", ".pth")]
        torch.distributed.barrier()
        tmp_path /= "next"

    finish(trainer("weights", 2, True, save_only_model=True))
    with pytest.warns(UserWarning, match="holds only the model"):
        again = trainer("weights", 2, True, max_steps=6)
        finish(again, resume_from_checkpoint=True)
    assert again.state.global_step == 6 and len(again.state.log_history) == 7
    # The warm-up's first rate is 0.
    assert_same_files(tmp_path / "weights/checkpoint-5", tmp_path / "weights", 1e-7)
    (tmp_path / "weights/checkpoint-2/optimizer.pt").touch()
    with pytest.raises(ValueError, match="never loaded"):
        again.train(str(tmp_path / "weights/checkpoint-2"))


@pytest.mark.slow
@on_ranks(2)
def test_a_run_that_decayed_only_matrices_resumes_with_its_own_groups(tmp_path):
    class Earlier(dt.Trainer):
        def get_decay_parameter_names(self, model):
            return [name for name, each in model.named_parameters() if each.ndim > 1]

    def trainer(kind, name):
        model = ours_like(reference_model("hyperclovax"), link)
        model.add_adapter(lora(modules_to_save=["post_norm1"]))
        return build(kind, model, settings(tmp_path / name, save_strategy="steps", save_steps=2))

    link = mesh(2)
    assert len(trainer(dt.Trainer, "new").create_optimizer().param_groups) == 1
    want = finish(trainer(Earlier, "whole"))
    checkpoint = str(tmp_path / "whole/checkpoint-2")
    got = finish(trainer(dt.Trainer, "resumed"), resume_from_checkpoint=checkpoint)
    assert_same_logs(got, want, but=["train_loss"])
    assert_same_files(tmp_path / "resumed", tmp_path / "whole")


@on_ranks(2)
def test_early_stopping_ends_with_the_best_model_and_keeps_few_checkpoints(tmp_path):
    best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "save_total_limit": 1}
    options = settings(
        tmp_path,
        2,
        max_steps=30,
        eval_strategy="steps",
        eval_steps=1,
        save_strategy="steps",
        **best,
    )
    model = ours_like(reference_model("llama"), mesh(1))
    stopping = transformers.EarlyStoppingCallback(2)
    trainer = build(
        dt.Trainer, model, options | {"save_steps": 1, "learning_rate": 0.1}, callbacks=[stopping]
    )
    losses = [line["eval_loss"] for line in finish(trainer) if "eval_loss" in line]
    assert (
        2 < len(losses) < 30
        and trainer.evaluate()["eval_loss"] == pytest.approx(min(losses)) != losses[-1]
    )
    assert [path.name for path in tmp_path.glob("checkpoint-*")] == [
        f"checkpoint-{np.argmin(losses) + 1}"
    ]
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_same_tensors(dt.full_state_dict(model), loaded.state_dict(), 1e-7)

    odd = rows(7, 2)
    found = trainer.predict(odd)
    want = loaded(torch.tensor(odd[6]["input_ids"])[None]).logits[0].detach().numpy()
    assert len(found.predictions) == 7 and np.allclose(
        found.predictions[6, : len(want)], want, atol=1e-4
    )


@devices
@on_ranks(2)
def test_mixed_precision_stays_near_fp32(device, tmp_path):
    link = mesh(2, device)
    found = []
    for changes in {}, {"bf16": True}, {"fp16": True}:
        options = settings(tmp_path, use_cpu=device == "cpu", learning_rate=1e-3, **changes)
        model = ours_like(reference_model("llama"), link)
        trainer = build(dt.Trainer, model, options)
        found.append([line["loss"] for line in finish(trainer)[:2]])
        dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(
            next(iter(changes), None), torch.float32
        )
        assert model.program.call.dtype == dtype and trainer.optimizer.loss_scale.used == (
            "fp16" in changes
        )
    assert found[0] != found[1] == pytest.approx(found[0], rel=1e-2) and found[2] == pytest.approx(
        found[0], rel=2e-3
    )


def noisy(collator, features):
    batch = collator(features)
    batch["input_ids"][:, 0] = random.randrange(99)
    return batch


@on_ranks(4)
def test_a_tp_group_gets_one_batch_and_replicas_get_others(tmp_path):
    trainer = build(dt.Trainer, ours_like(reference_model("llama"), mesh(2)), settings(tmp_path, 2))
    trainer.data_collator = partial(noisy, trainer.data_collator)
    trainer.args.dataloader_num_workers = 1
    trainer.args.dataloader_multiprocessing_context = "fork"
    seen = gathered(
        [row for batch in trainer.get_train_dataloader() for row in batch["input_ids"].tolist()]
    )
    assert (
        seen[0] == seen[1]
        and seen[2] == seen[3]
        and len({tuple(row[1:]) for row in seen[0] + seen[2]}) == 20
    )
    assert trainer.accelerator.gather_for_metrics([f"replica {rank() // 2}"]) == [
        "replica 0",
        "replica 1",
    ]
    assert trainer.accelerator.reduce(torch.tensor(rank() // 2 + 1)) == 3


@on_ranks(2)
def test_a_file_that_the_first_rank_cannot_write_fails_on_every_rank(tmp_path):
    trainer = build(dt.Trainer, ours_like(reference_model("llama"), mesh()), settings(tmp_path))
    for name in "tokenizer_config.json", "training_args.bin":
        (tmp_path / name / name).mkdir(parents=True, exist_ok=True)
        with pytest.raises(OSError, match=name):
            trainer.save_model(tmp_path / name)


@on_ranks(2)
def test_what_cannot_be_honoured_is_refused_by_name(tmp_path):
    reference = reference_model("llama")
    model = ours_like(reference, mesh())
    refused = {
        "torch_compile": True,
        "auto_find_batch_size": True,
        "optim": "adafactor",
    }
    refused |= {
        "push_to_hub": True,
        "fp16_full_eval": True,
        "train_sampling_strategy": "batch_rebalance",
    }
    for name, value in refused.items():
        with pytest.raises(ValueError, match=f"{name}={value!r} is not supported"):
            build(dt.Trainer, model, settings(tmp_path, **{name: value}))
    with pytest.raises(TypeError, match="LlamaForCausalLM"):
        build(dt.Trainer, reference, settings(tmp_path))
    with pytest.raises(TypeError, match="must come before"):
        type("Backwards", (transformers.Trainer, dt.TrainerMixin), {})
    with pytest.raises(ValueError, match="without labels"):
        build(
            dt.Trainer,
            model,
            settings(tmp_path),
            data_collator=lambda _: {"input_ids": torch.ones(1, 4).long()},
        ).train()
    with pytest.raises(ValueError, match=r"clip=0\.1"):
        build(
            dt.Trainer,
            model,
            settings(tmp_path),
            optimizers=(dt.ShardedOptimizer(model, clip=0.1), None),
        ).train()
