"""Starts a training job, and follows it while it runs."""

import os
import signal
import subprocess
import time
from contextlib import contextmanager, redirect_stdout
from io import StringIO
from pathlib import Path

import pytest
import torch

from domino_triton.run import loop
from domino_triton.run.job import prepare
from domino_triton.run.settings import combine
from tests.command import ROOT, metrics

STEPS = 24


def train(status=0, **flags):
    """Runs a job on the test's own ranks. Returns what was shown; None if it had finished.

    It prints no samples unless it is asked to.
    """
    job = prepare(combine({"device": "cpu", "samples": 0} | flags, None))
    if job.finished:
        return None
    with redirect_stdout(StringIO()) as shown:
        assert loop.train(job) == status
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        torch.distributed.barrier()  # The first rank draws the picture last.
    return shown.getvalue()


@contextmanager
def started(*arguments):
    """In a process group of its own, which must be empty once the command has ended."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        list(map(str, arguments)), cwd=ROOT, start_new_session=True, **pipes
    ) as process:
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


def reach(out, step, process):
    def reached():
        file = out / "metrics.jsonl"
        return file.exists() and file.read_text().count("\n") >= step

    until(lambda: reached() or process.poll() is not None)
    assert reached(), process.communicate()


def assert_same_run(out, plain, tolerance=1e-4):
    assert metrics(out, "step") == list(range(1, STEPS + 1))
    for key in "loss", "grad_norm", "lr":
        assert metrics(out, key) == pytest.approx(metrics(plain, key), rel=tolerance)
    assert metrics(out, "eval_loss")[-1] == pytest.approx(
        metrics(plain, "eval_loss")[-1], rel=tolerance
    )
