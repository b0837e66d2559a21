"""`domino-triton train`, end to end."""

import os
import random
import signal
import time
import warnings

import pytest
import torch
import transformers

from domino_triton.run import loop
from domino_triton.run.job import prepare
from domino_triton.run.settings import combine
from tests.command import COMMAND, metrics, run
from tests.jobs import STEPS, assert_same_run, members, reach, started
from tests.ranks import on_ranks, run_forked


def test_a_run_learns_and_leaves_what_it_promises(job, plain, tmp_path):
    losses = metrics(plain)
    rates = metrics(plain, "lr")
    assert losses[-1] < losses[0] - 1.5 and min(metrics(plain, "tokens_per_s")) > 0
    assert (rates[0], max(rates), rates[-1]) == pytest.approx((1.5e-3, 3e-3, 3e-4))
    assert (plain / "loss.png").stat().st_size and any((plain / "tensorboard").iterdir())
    assert len(list((plain / "checkpoints").iterdir())) == 3
    model = transformers.AutoModelForCausalLM.from_pretrained(plain / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(plain / "model")
    samples = torch.tensor([*tokenizer(job[6].read_text().strip())["input_ids"], 256]).split(16)
    total = sum(model(s[None], labels=s[None]).loss.item() * (len(s) - 1) for s in samples)
    assert len(samples) == 5
    assert metrics(plain, "eval_loss")[-1] == pytest.approx(total / 63, rel=1e-4)
    run_forked("domino_triton", "export", plain, tmp_path)
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).state_dict()
    assert all(torch.equal(tensor, exported[name]) for name, tensor in model.state_dict().items())
    assert (tmp_path / "tokenizer.json").read_bytes() == (
        plain / "model/tokenizer.json"
    ).read_bytes()


@pytest.mark.slow
def test_kills_and_a_signal_then_resumes_at_other_layouts_repeat_the_run(job, plain, tmp_path):
    moments = random.Random(0)
    flags = ["--device", "cpu", "--out", tmp_path]
    for layout, step in (
        ([*job, "--tp", 2], moments.randint(4, 6)),
        (["train", "--resume", "--tp", 1, "--dp", 2], moments.randint(9, 12)),
    ):
        with started(*COMMAND, *layout, *flags) as process:
            reach(tmp_path, step, process)
            time.sleep(moments.random() / 20)
            os.killpg(process.pid, signal.SIGKILL)
    with started(
        *COMMAND,
        "train",
        "--resume",
        "--tp",
        3,
        "--micro-batch",
        2,
        "--recompute",
        "sublayers",
        *flags,
    ) as process:
        reach(tmp_path, 15, process)
        os.killpg(process.pid, signal.SIGUSR1)  # A scheduler's warning reaches every process.
        assert "and saved" in process.communicate()[0]
        assert process.returncode == 128 + signal.SIGUSR1
    stopped = len(metrics(tmp_path))
    assert f"after step {stopped}" in run_forked(
        "domino_triton", "train", "--resume", "--tp", 1, *flags
    )
    assert_same_run(tmp_path, plain)


def test_a_run_in_fp8_follows_the_plain_one_and_resumes_in_bf16(job, plain, tmp_path):
    flags = "--device", "cpu", "--out", tmp_path
    assert "float32 with fp8 matmuls" in run_forked(
        "domino_triton", *job, "--tp", 1, "--precision", "fp8", *flags
    )
    assert metrics(tmp_path) == pytest.approx(metrics(plain), rel=0.03)
    assert metrics(tmp_path)[0] != metrics(plain)[0]
    shown = run_forked(
        "domino_triton", "train", "--resume", "--steps", STEPS + 1, "--precision", "bf16", *flags
    )
    assert "cpu, bfloat16, tp=1" in shown and metrics(tmp_path)[-1] < metrics(plain)[0] - 1.5


@pytest.mark.slow
@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP], ids=["dies", "stalls"])
def test_when_a_rank_fails_the_others_say_what_they_were_waiting_for(job, fate, tmp_path):
    with started(
        *COMMAND,
        *job,
        "--steps",
        10**6,
        "--tp",
        2,
        "--timeout",
        8,
        "--device",
        "cpu",
        "--out",
        tmp_path,
    ) as process:
        reach(tmp_path, 4, process)
        os.kill(
            max(
                pid for pid, parent in members(process).items() if process.pid not in (pid, parent)
            ),
            fate,
        )
        errors = process.communicate(timeout=60)[1]
    assert process.returncode != 0
    assert "rank 0 was waiting for the" in errors
    assert "Traceback" not in errors


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-3), ("bfloat16", 1e-1)])
@on_ranks(4)
def test_a_run_on_nccl_replays_through_its_saves_and_checks_and_follows_the_cpu(
    job, plain, dtype, tolerance, tmp_path
):
    flags = {
        "data": (str(job[4]),),
        "eval_data": (str(job[6]),),
        "eval_every": 5,
        "steps": STEPS,
        "micro_batch": 2,
    }
    flags |= {"tp": 2, "share_gpu": True, "dtype": dtype, "out": str(tmp_path)}
    warnings.filterwarnings("error", "a graphed step ran eagerly")
    ours = loop.Loop(prepare(combine(flags, job[2])))
    assert ours.run() == 0 and ours.step.replays == STEPS - 2 and ours.worker.ranks.dp.nccl
    assert_same_run(tmp_path, plain, tolerance)
    assert (tmp_path / "overlap/overlap.json").exists() and not ours.step.captured


@pytest.mark.gpu
@pytest.mark.real_gpu("it reads the profiler's kernels and NVML's counters")
def test_a_run_reports_what_is_hidden_and_the_cards_power(job, tmp_path):
    shown = run(*job, "--tp", 2, "--dp", 2, "--share-gpu", "--out", tmp_path)
    assert "over nccl" in shown.stdout and "of collectives hidden" in shown.stdout
    assert metrics(tmp_path, "nvml")[-1]["power_w"] > 10
