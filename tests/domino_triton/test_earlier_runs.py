"""Runs that earlier releases made, each stopped after step 4 with a save of step 3.

A folder's name begins with its commit.
"""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch

from domino_triton.run.schedules import rate_factor
from domino_triton.run.worker import Worker
from domino_triton.training.entries import WEIGHT
from domino_triton.training.manifest import Manifest
from tests.command import metrics
from tests.jobs import train
from tests.ranks import on_ranks


@pytest.fixture
def home(tmp_path):
    return shutil.copytree(Path(__file__).with_name("earlier_runs"), tmp_path / "home")


@on_ranks(1)
def test_a_run_that_gets_the_same_tokens_goes_on_exactly(home):
    os.chdir(home)
    for run, losses in json.loads(Path("uninterrupted.json").read_text()).items():
        assert "resume   after step 3\n" in train(resume=True, out=run)
        assert metrics(Path(run)) == pytest.approx(losses, rel=1e-5)


@pytest.mark.parametrize(
    ("run", "share", "steps"),
    [
        # It had seen 15 samples, and today's tokens would fill 12 end to end. Examples now stay
        # whole, in six samples.
        ("f7c3877-examples", 8 / 6, 8),
        # It had seen 12 of 24 samples, of which half were held out. Now there are 12, and 18 are
        # left of its two epochs.
        ("bdb653f-leak", 0.5, 8),
    ],
)
@on_ranks(1)
def test_one_that_gets_others_opens_whole_and_goes_on_from_the_same_share_of_its_epoch(
    home, run, share, steps
):
    def advance(self, real=Worker.advance):
        if self.steps_done == 3:
            stored = {name: tensor.clone() for name, tensor in self.model.stream_weights()}
            moments = [
                state["exp_avg"].double().square().sum()
                for state in self.optimizer.inner.state.values()
            ]
            opened.extend([stored, sum(moments), self.samples_seen / self.samples.per_epoch])
        return real(self)

    os.chdir(home)
    saved = Manifest.read(Path(run, "checkpoints"))
    opened = []
    Worker.advance = advance
    weights = {
        name.removeprefix(WEIGHT): saved.whole(name)
        for name in saved.tensors
        if name.startswith(WEIGHT)
    }
    moments = sum(
        saved.whole(name).double().square().sum() for name in saved.tensors if "/exp_avg/" in name
    )
    (line,) = (
        line for line in train(resume=True, out=run).splitlines() if line.startswith("resume")
    )
    assert "after step 3" in line and "from the same share" in line
    assert opened[0].keys() == weights.keys()
    assert all(torch.equal(opened[0][name], weights[name]) for name in weights)
    assert opened[1] == pytest.approx(moments.item())
    assert opened[2] == share
    assert metrics(Path(run), "step") == list(range(1, steps + 1))
    warmup = 1 if run == "bdb653f-leak" else 0
    assert metrics(Path(run), "lr")[3:] == [
        0.01 * rate_factor("cosine", n, warmup, steps) for n in range(4, steps + 1)
    ]

    assert train(resume=True, out=run) is None
    assert f"resume   after step {steps}\n" in train(resume=True, out=run, steps=steps + 1)
    with pytest.raises(ValueError, match="--seq differs"):  # It is now a run of today's.
        train(resume=True, out=run, steps=steps + 2, seq=32)
