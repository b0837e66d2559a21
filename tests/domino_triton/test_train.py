"""`domino-triton train`, end to end."""

import json
import os
import random
import signal
import socket
import subprocess
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers

from domino_triton.data.tokenizer import byte_tokenizer_files
from domino_triton.run import loop, overlap_check, trainer
from domino_triton.run.job import prepare
from domino_triton.run.settings import combine
from domino_triton.scheduler import lanes
from tests import pretend_cuda
from tests.command import COMMAND, ROOT, TORCHRUN, metrics, run
from tests.ranks import on_ranks, run_forked
from tests.reference import reference_model

STEPS = 24


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """Flags for a small GPT-2 with dropout. Its held-out file makes five samples."""
    folder = tmp_path_factory.mktemp("job")
    reference_model("gpt2", vocab_size=257, n_layer=1, attn_pdrop=0.1, resid_pdrop=0.1).save_pretrained(
        folder / "model"
    )
    for name, data in byte_tokenizer_files().items():
        (folder / "model" / name).write_bytes(data)
    (folder / "a.jsonl").write_text("".join(json.dumps({"text": f"{n} squared is {n * n}"}) + "\n" for n in range(60)))
    (folder / "held.txt").write_text("7 squared is 49, " * 4)
    (folder / "job.toml").write_text(
        f'model = "{folder}/model"\nseq = 16\nbatch = 5\nlr = 3e-3\nsteps = 99\nsave-every = 2'
    )
    data = ["--data", folder / "a.jsonl", "--eval-data", folder / "held.txt"]
    return ["train", "--config", folder / "job.toml", *data, "--steps", STEPS]


@pytest.fixture(scope="module")
def plain(job, tmp_path_factory):
    out = tmp_path_factory.mktemp("plain")
    cache = str(out.parent / "cache")
    run_forked("domino_triton", *job, "--device", "cpu", "--out", out, "--tensorboard", DOMINO_TRITON_CACHE=cache)
    return out


@contextmanager
def started(*arguments):
    """In a process group of its own, which must be empty once the command has ended."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(list(map(str, arguments)), cwd=ROOT, start_new_session=True, **pipes) as process:
        try:
            yield process
            until(lambda: not members(process))
        finally:
            for pid in members(process):
                os.kill(pid, signal.SIGKILL)


def members(process):
    """The live processes of its group, each with its parent."""
    found = {}
    for stat in Path("/proc").glob("[0-9]*/stat"):
        try:
            state, parent, group = stat.read_text().rpartition(") ")[2].split()[:3]
        except (OSError, ValueError):
            continue
        if int(group) == process.pid and state != "Z":
            found[int(stat.parent.name)] = int(parent)
    return found


def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def reach(out, step):
    until(lambda: (file := out / "metrics.jsonl").exists() and file.read_text().count("\n") >= step)


def assert_same_run(out, plain, tolerance=1e-4):
    assert metrics(out, "step") == list(range(1, STEPS + 1))
    for key in "loss", "grad_norm", "lr":
        assert metrics(out, key) == pytest.approx(metrics(plain, key), rel=tolerance)
    assert metrics(out, "eval_loss")[-1] == pytest.approx(metrics(plain, "eval_loss")[-1], rel=tolerance)


def test_a_run_learns_and_leaves_what_it_promises(job, plain, tmp_path):
    losses, rates = metrics(plain), metrics(plain, "lr")
    assert losses[-1] < losses[0] - 1.5 and min(metrics(plain, "tokens_per_s")) > 0
    assert (rates[0], max(rates), rates[-1]) == pytest.approx((1.5e-3, 3e-3, 3e-4))
    assert (plain / "loss.png").stat().st_size and any((plain / "tensorboard").iterdir())
    assert len(list((plain / "checkpoints").iterdir())) == 3
    model = transformers.AutoModelForCausalLM.from_pretrained(plain / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(plain / "model")
    samples = torch.tensor([*tokenizer(job[6].read_text().strip())["input_ids"], 256]).split(16)
    total = sum(model(s[None], labels=s[None]).loss.item() * (len(s) - 1) for s in samples)
    assert len(samples) == 5 and metrics(plain, "eval_loss")[-1] == pytest.approx(total / 63, rel=1e-4)
    run_forked("domino_triton", "export", plain, tmp_path)
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).state_dict()
    assert all(torch.equal(tensor, exported[name]) for name, tensor in model.state_dict().items())
    assert (tmp_path / "tokenizer.json").read_bytes() == (plain / "model/tokenizer.json").read_bytes()


def test_kills_and_a_signal_then_resumes_at_other_layouts_repeat_the_run(job, plain, tmp_path):
    moments, flags = random.Random(0), ["--device", "cpu", "--out", tmp_path]
    for layout, step in (
        ([*job, "--tp", 2], moments.randint(4, 6)),
        (["train", "--resume", "--tp", 1, "--dp", 2], moments.randint(9, 12)),
    ):
        with started(*COMMAND, *layout, *flags) as process:
            reach(tmp_path, step)
            time.sleep(moments.random() / 20)
            os.killpg(process.pid, signal.SIGKILL)
    with started(
        *COMMAND, "train", "--resume", "--tp", 3, "--micro-batch", 2, "--recompute", "sublayers", *flags
    ) as process:
        reach(tmp_path, 15)
        process.terminate()
        assert "and saved" in process.communicate()[0] and process.returncode == 143
    stopped = len(metrics(tmp_path))
    assert f"after step {stopped}" in run_forked("domino_triton", "train", "--resume", "--tp", 1, *flags)
    assert_same_run(tmp_path, plain)


def test_two_torchrun_agents_train_together(job, plain, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    agent = [*TORCHRUN, "--nnodes", 2, "--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--master-port", port]
    flags = ["-m", "domino_triton", *job, "--tp", 2, "--micro-batch", 2, "--device", "cpu", "--out", tmp_path]
    with started(*agent, "--node-rank", 0, *flags) as first, started(*agent, "--node-rank", 1, *flags) as second:
        (shown, errors), _ = first.communicate(), second.communicate()
        assert first.returncode == second.returncode == 0, errors
    for line in (
        "cpu, float32, tp=2 dp=2 over gloo",
        "torch twins",
        "2 chunks, sharded boundary",
        "not captured",
        "hidden",
    ):
        assert line in shown
    assert_same_run(tmp_path, plain)


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP], ids=["dies", "stalls"])
def test_when_a_rank_fails_the_others_say_what_they_were_waiting_for(job, fate, tmp_path):
    with started(
        *COMMAND, *job, "--steps", 10**6, "--tp", 2, "--timeout", 8, "--device", "cpu", "--out", tmp_path
    ) as process:
        reach(tmp_path, 4)
        os.kill(max(pid for pid, parent in members(process).items() if process.pid not in (pid, parent)), fate)
        errors = process.communicate(timeout=60)[1]
    assert process.returncode != 0 and "rank 0 was waiting for the" in errors and "Traceback" not in errors


@on_ranks(4)
def test_a_run_in_stand_in_graphs_replays_through_its_saves_and_checks(job, plain, tmp_path):
    def measure(probe, *inputs, real=overlap_check.measure_overlap):
        while not probe.replays:
            probe(*inputs)
        return real(probe.function, *inputs)  # A replay has no lanes to time.

    flags = {"data": (str(job[4]),), "eval_data": (str(job[6]),), "eval_every": 5, "steps": STEPS, "micro_batch": 2}
    patch, settings = pytest.MonkeyPatch(), combine(flags | {"tp": 2, "device": "cpu", "out": str(tmp_path)}, job[2])
    ours = loop.Loop(prepare(settings))
    ours.step.stream, ours._captures = pretend_cuda.install(patch), lambda: True
    patch.setattr(lanes._Threads, "run", lambda self: [self._perform(*each) for each in enumerate(self.steps)])
    patch.setattr(overlap_check, "measure_overlap", measure)
    patch.setattr(trainer, "ShardedOptimizer", partial(trainer.ShardedOptimizer, fused=True))
    assert ours.run() == 0 and ours.step.replays == STEPS - 2
    assert_same_run(tmp_path, plain)
    assert (tmp_path / "overlap/overlap.json").exists() and not ours.step.captured


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-3), ("bfloat16", 1e-1)])
def test_a_captured_run_on_nccl_follows_the_cpu(job, plain, dtype, tolerance, tmp_path):
    shown = run(*job, "--tp", 2, "--dp", 2, "--share-gpu", "--dtype", dtype, "--out", tmp_path)
    assert "over nccl" in shown.stdout and "captured in a CUDA graph" in shown.stdout and "eagerly" not in shown.stderr
    assert "of collectives hidden" in shown.stdout
    assert_same_run(tmp_path, plain, tolerance)
    assert metrics(tmp_path, "nvml")[-1]["power_w"] > 10
