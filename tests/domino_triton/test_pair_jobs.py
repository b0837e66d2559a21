"""`train --objective dpo` and `reward`, against TRL's trainers and transformers in one process."""

import json
import math
import os
import shutil
from pathlib import Path

import datasets
import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
import trl
from safetensors.torch import load_file

from domino_triton.data.tokenizer import BUILT_IN
from domino_triton.planning.rows import token_bucket
from domino_triton.run import loop
from domino_triton.run.estimate import Estimator
from domino_triton.run.job import prepare
from domino_triton.run.pair_worker import PairWorker
from domino_triton.run.settings import combine
from domino_triton.sharding.ranks import ranks_of
from domino_triton.training.unpack import export_checkpoint
from tests.command import metrics
from tests.domino_triton.test_memory import first_rank_of
from tests.jobs import train
from tests.memory import allocated
from tests.ranks import mesh, on_ranks, rank
from tests.records import lines, reply, user, with_tokens, write
from tests.reference import assert_same_tensors, config_of, reference_model
from tests.trainers import finish

Scorer = transformers.AutoModelForSequenceClassification
Writer = transformers.AutoModelForCausalLM
TINY = {"vocab_size": 260, "num_hidden_layers": 1, "max_position_embeddings": 128}
WORDS = ["mill", "the river", "a", "stone bridge", "ford", "weir and lock", "eel", "dry", "reeds"]


def pairs(numbers):
    return [
        {
            "prompt": [user(f"Where is {n}?")],
            "chosen": [reply(f"At {WORDS[n % 9]}.")],
            "rejected": [reply(WORDS[(2 * n + 1) % 9] + "!")],
            "margin": n % 3 / 2,
        }
        for n in numbers
    ]


TRAINED = pairs(range(5))  # At dp=2, a replica has no pair for the last micro-batch.
HELD_OUT = pairs(range(5, 8))
FLAGS = {"data": "pairs.jsonl", "eval_data": "held.jsonl", "overlap_check": False}
FLAGS |= {"lr": 3e-3, "schedule": "constant", "warmup": 0, "weight_decay": 0.0}


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    """The data, a language model, one with experts, and a reward model."""
    folder = tmp_path_factory.mktemp("pairs")
    write(folder / "pairs.jsonl", lines(*TRAINED))
    write(folder / "held.jsonl", lines(*HELD_OUT))
    torch.manual_seed(0)
    models = {
        "writer": reference_model("qwen3", **TINY),
        "experts": reference_model("qwen3_moe", **TINY),
        "scorer": Scorer.from_config(config_of("qwen3", num_labels=1, **TINY)),
    }
    files = with_tokens("<|im_start|>", "<|im_end|>", template=BUILT_IN["chatml"].read_text())
    for name, model in models.items():
        model.save_pretrained(folder / name)
        for file, data in files.items():
            write(folder / name / file, data)
    return folder


@pytest.fixture
def home(prepared, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(prepared, tmp_path / "home"))
    return Path.cwd()


@on_ranks(lambda given: given["ranks"])
def jobs_on_ranks(home, ranks, jobs):
    os.chdir(home)
    for flags in jobs:
        train(**flags)


def by_trl(kind, config, model, **options):
    """Three steps on all the pairs, so that their order does not matter."""
    arguments = config(
        f"trl-{model.name_or_path}",
        max_steps=3,
        per_device_train_batch_size=len(TRAINED),
        learning_rate=FLAGS["lr"],
        lr_scheduler_type="constant",
        adam_beta2=0.95,
        logging_steps=1,
        eval_strategy="steps",
        eval_steps=3,
        save_strategy="no",
        bf16=False,
        use_cpu=True,
        gradient_checkpointing=False,
        disable_tqdm=True,
        **options,
    )
    data = {"train_dataset": TRAINED, "eval_dataset": HELD_OUT}
    data = {name: datasets.Dataset.from_list(records) for name, records in data.items()}
    return finish(kind(model=model, args=arguments, **data))


def assert_logged_like(run, log, names):
    *steps, held_out, _ = log
    for ours, theirs in names.items():
        want = [line[theirs] for line in steps]
        assert metrics(Path(run), ours) == pytest.approx(want, rel=1e-3, abs=2e-5), (run, ours)
        if ours != "grad_norm":
            got = metrics(Path(run), f"eval_{ours}")[-1]
            assert got == pytest.approx(held_out[f"eval_{theirs}"], rel=1e-3, abs=2e-5), (run, ours)


def weights(folder):
    (file,) = Path(folder).glob("*.safetensors")
    return load_file(file)


def test_both_objectives_train_as_trl_does_at_tp_2_and_dp_2(home):
    common = FLAGS | {"batch": 5, "steps": 3, "tp": 2, "set": ["attention_dropout=0.5"]}
    dpo = {"model": "writer", "objective": "dpo", "beta": 0.3, "out": "dpo", "micro_batch": 2}
    reward = {"model": "scorer", "objective": "reward", "out": "reward", "micro_batch": 1}
    jobs = [common | dpo | {"overlap_check": True}, common | reward | {"shard_weights": True}]
    jobs_on_ranks(home=home, ranks=4, jobs=jobs)

    same = {"loss": "loss", "grad_norm": "grad_norm"}
    log = by_trl(trl.DPOTrainer, trl.DPOConfig, Writer.from_pretrained("writer"), beta=0.3)
    rewards = {f"{side}_reward": f"rewards/{side}" for side in ("chosen", "rejected")}
    assert_logged_like("dpo", log, same | rewards | {"margin": "rewards/margins"})
    # In the first step every pair is a tie, up to rounding.
    assert metrics(Path("dpo"), "accuracy")[1:] == [line["rewards/accuracies"] for line in log[1:3]]
    assert_same_tensors(weights("dpo/model"), weights("trl-writer"), 1e-3)

    log = by_trl(trl.RewardTrainer, trl.RewardConfig, Scorer.from_pretrained("scorer"))
    assert_logged_like("reward", log, same | {"margin": "margin", "accuracy": "accuracy"})
    assert_same_tensors(weights("reward/model"), weights("trl-scorer"), 1e-3)


def held_out_rewards(model, tokenizer, reference=None):
    """[pairs, 2], in plain torch: scores, or with a reference DPO's rewards at a beta of 0.1."""
    chats = [each["prompt"] + each[side] for each in HELD_OUT for side in ("chosen", "rejected")]
    batch = tokenizer.apply_chat_template(chats, padding=True, return_tensors="pt")
    if reference is None:
        return model(**batch).logits.view(-1, 2)
    prompt = tokenizer.apply_chat_template(HELD_OUT[0]["prompt"], add_generation_prompt=True)
    start = len(prompt["input_ids"])
    gains = model(**batch).logits.log_softmax(2) - reference(**batch).logits.log_softmax(2)
    gains = gains[:, start - 1 : -1].take_along_dim(batch["input_ids"][:, start:, None], 2)
    return 0.1 * (gains[..., 0] * batch["attention_mask"][:, start:]).sum(1).view(-1, 2)


def assert_evaluated_as(run, rewards, margins=0):
    lead = rewards[:, 0] - rewards[:, 1]
    want = {"loss": -F.logsigmoid(lead - margins).mean(), "chosen_reward": rewards[:, 0].mean()}
    for name, value in want.items():
        assert metrics(Path(run), f"eval_{name}")[-1] == pytest.approx(value.item(), rel=1e-3), run


RESUMED = {
    "dpo": {"objective": "dpo"},
    "dpo-lora": {"objective": "dpo", "lora": 2},
    "reward": {"objective": "reward"},
    "reward-lora": {"objective": "reward", "lora": 2},
}


@on_ranks(1)
def test_a_run_resumes_exactly_and_transformers_loads_its_export(home):
    os.chdir(home)
    for name, flags in RESUMED.items():
        flags = FLAGS | flags | {"model": "writer", "batch": 2}
        train(**flags, steps=4, out=name)
        train(**flags, steps=1, out=f"{name}-resumed")  # DPO then lacks three pairs' scores.
        train(resume=True, steps=4, out=f"{name}-resumed")
        for key in "loss", "grad_norm", "margin":
            assert metrics(Path(f"{name}-resumed"), key) == metrics(Path(name), key), name
        torch.testing.assert_close(
            weights(f"{name}-resumed/model"), weights(f"{name}/model"), rtol=0, atol=0
        )

    tokenizer = transformers.AutoTokenizer.from_pretrained("reward/model")
    base = Writer.from_pretrained("writer")
    for run in "dpo", "dpo-lora":
        assert metrics(Path(run))[0] == pytest.approx(math.log(2))
        model = Writer.from_pretrained(f"{run}/model")
        assert_evaluated_as(run, held_out_rewards(model, tokenizer, base))
    export_checkpoint(Path("reward-lora"), Path("merged"), torch.float32)
    with_head = Scorer.from_pretrained("writer", num_labels=1, pad_token_id=256)
    margins = torch.tensor([each["margin"] for each in HELD_OUT])
    for run, model in [
        ("reward", Scorer.from_pretrained("reward/model")),
        ("reward-lora", Scorer.from_pretrained("merged")),
        ("reward-lora", peft.PeftModel.from_pretrained(with_head, "reward-lora/model")),
    ]:
        assert_evaluated_as(run, held_out_rewards(model, tokenizer), margins)

    # The first weights are needed again only for new pairs, and no others will do.
    shutil.copy("dpo/model/model.safetensors", "writer")
    train(resume=True, steps=5, out="dpo")
    assert metrics(Path("dpo"))[-1] < 0.9 * math.log(2)
    write(Path("more.jsonl"), lines(*pairs([9])))
    with pytest.raises(ValueError, match=r"for 1 more pair.*writer has other weights now"):
        train(resume=True, steps=6, out="dpo", eval_data="more.jsonl")
    with pytest.raises(ValueError, match="is of a run with --objective dpo"):
        train(resume=True, steps=6, out="dpo", objective="reward")


@on_ranks(1)
def test_a_step_computes_each_prompt_once_and_no_padding(home):
    os.chdir(home)
    records = [{"prompt": each * 100, "chosen": "yes", "rejected": "no"} for each in "ab"]
    data = str(write(Path("long.jsonl"), lines(*records)))
    for flags in RESUMED.values():
        flags = flags | {"model": "tiny", "data": data, "batch": 2, "seq": 256, "device": "cpu"}
        worker = PairWorker(prepare(combine(flags, None)), ranks_of(mesh()))
        worker.gradients(*worker.next_inputs())
        assert worker.model.program.call.size == token_bucket(2 * (100 + 4 + 3))


ON_CARD = {
    "dpo": {"objective": "dpo", "samples": 1, "sample_tokens": 3, "eval_every": 3},
    "reward": {"objective": "reward"},
}
ON_CARD = {
    name: FLAGS | own | {"model": "writer", "batch": 5, "steps": 5} for name, own in ON_CARD.items()
}


@pytest.fixture
def on_the_cpu(home):
    jobs_on_ranks(home=home, ranks=1, jobs=[own | {"out": name} for name, own in ON_CARD.items()])


@pytest.mark.slow
@on_ranks(2)
def test_the_other_flags_work_with_pairs(home):
    os.chdir(home)
    common = FLAGS | {"model": "writer", "batch": 5, "steps": 2, "overwrite": True, "tp": 1}

    def logged(keys=("loss", "grad_norm", "eval_loss"), **flags):
        train(**common | flags)
        return [value for key in keys for value in metrics(Path("run"), key) if value is not None]

    for objective in "dpo", "reward":
        plain = logged(objective=objective, lora=2)
        saving = {"recompute": "sublayers", "offload": "both", "shard_weights": True}
        saved = logged(objective=objective, lora=2, micro_batch=1, **saving)
        assert saved == pytest.approx(plain, rel=1e-3)
        lossy = {"quantize": "nf4", "lora": 2, "dtype": "float16", "optimizer": "muon"}
        first, second = logged(["loss"], objective=objective, tp=2, partial_sums="fp8", **lossy)
        assert second < first
        assert objective == "reward" or first == pytest.approx(math.log(2))

        names = ("loss", "grad_norm", "expert_load")
        over_dp = logged(names, objective=objective, model="experts")
        over_tp = logged(names, objective=objective, model="experts", tp=2, whole_experts=True)
        assert over_dp == pytest.approx(over_tp, rel=1e-3)
        line = json.loads(Path("run/metrics.jsonl").read_text().splitlines()[0])
        if objective == "dpo":
            assert line["loss"] == pytest.approx(math.log(2) + 0.3 * line["aux_loss"])
        else:
            assert "aux_loss" not in line


@pytest.mark.gpu
@on_ranks(2)
def test_on_a_card_the_passes_replay_and_follow_the_cpu(home, on_the_cpu):
    os.chdir(home)
    for name, flags in ON_CARD.items():
        flags = flags | {"tp": 2, "share_gpu": True, "dtype": "float32", "out": f"{name}-card"}
        ours = loop.Loop(prepare(combine(flags, None)))
        assert ours.run() == 0
        assert ours.worker.model.engine.replays.replayed >= 2
        if rank() == 0:
            for key in "loss", "grad_norm", "eval_loss":
                got, want = (filter(None, metrics(Path(run), key)) for run in (flags["out"], name))
                assert list(got) == pytest.approx(list(want), rel=1e-3), key
            assert metrics(Path(flags["out"]), "samples") == metrics(Path(name), "samples")


@pytest.mark.softcard
@pytest.mark.parametrize("flags", [{"objective": "dpo", "lora": 16}, {"objective": "reward"}])
@on_ranks(1)
def test_a_dry_run_is_near_the_peak_of_pairs_that_fill_their_rows(flags, tmp_path):
    records = [{"prompt": each, "chosen": "a" * 2046, "rejected": "b" * 2046} for each in "?!"]
    flags = flags | {"model": "llama3-8b", "set": ["num_hidden_layers=4"], "device": "cuda"}
    flags |= {"data": str(write(tmp_path / "a.jsonl", lines(*records))), "batch": 2, "steps": 4}
    job = prepare(combine(flags, None))
    need = Estimator(job.config, job.adapter).need(job.layout)
    with allocated() as measured:
        worker = PairWorker(job, first_rank_of(1))
        for _ in range(job.steps):
            inputs = worker.next_inputs()
            worker.advance()
            worker.step(*inputs)
    assert need.tensors == pytest.approx(measured.peak, rel=0.03)
    assert torch.cuda.max_memory_reserved() < need.tensors + need.gaps


def test_defaults_and_refusals(home):
    def job(**flags):
        return prepare(
            combine({"model": "writer", "data": "pairs.jsonl", "device": "cpu"} | flags, None)
        )

    rates = [job(**flags).settings.lr for flags in RESUMED.values()]
    assert rates == [1e-6, 1e-5, 1e-5, 1e-4]
    shutil.copy("pairs.jsonl", "again.jsonl")
    with Path("again.jsonl").open("a") as file:
        file.write(lines(TRAINED[0]))
    Scorer.from_config(config_of("qwen3", num_labels=3, **TINY)).save_pretrained("classifier")
    config_of("granite").save_pretrained("granite")
    dpo = {"objective": "dpo"}
    reward = {"objective": "reward"}
    for flags, message in [
        ({}, "line 1: this is preference data"),
        (reward | {"beta": 0.1}, "--beta needs --objective dpo"),
        (dpo | {"beta": 0.0}, "--beta 0 must be a number above 0"),
        (dpo | {"data": ()}, "--objective dpo needs --data"),
        (dpo | {"text_column": "prompt"}, "--text-column reads plain text"),
        (
            dpo | {"model": "scorer"},
            "this needs a language model; train it with --objective reward",
        ),
        (dpo | {"eval_data": "again.jsonl"}, "nothing is left of --eval-data.* in --data too"),
        (reward | {"router_aux_loss_coef": 0.1}, "--router-aux-loss-coef does not work"),
        (reward | {"model": "classifier"}, "is a classifier with 3 labels"),
        (reward | {"model": "granite"}, "--objective reward needs a score head"),
    ]:
        with pytest.raises(ValueError, match=message):
            job(**flags)
