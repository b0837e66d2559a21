"""The examples, each on two ranks. Only fine_tune.py gets the whole of distilgpt2."""

import os
import runpy

import pytest

from tests.command import ROOT, run, torchrun
from tests.ranks import mesh, on_ranks

EXAMPLES = [
    pytest.param(path.name, marks=[pytest.mark.hub] if "distilgpt2" in path.read_text() else [])
    for path in sorted((ROOT / "examples").glob("*.py"))
    if path.name not in ("fine_tune.py", "pipeline.py")
]


def logged(found, key):
    return [line[key] for line in found["trainer"].state.log_history if key in line]


@pytest.mark.slow
@pytest.mark.parametrize("name", EXAMPLES)
@on_ranks(2)
def test_an_example_learns(name, workplace):
    mesh()
    os.chdir(workplace)
    found = runpy.run_path(ROOT / "examples" / name)
    if "grpo" in name:
        first, *_, last = found.get("mean_rewards") or logged(found, "reward")
        assert last > first * 1.2
    else:
        first, *_, last = found.get("losses") or logged(found, "loss")
        assert last < first / 2


@pytest.mark.slow
@pytest.mark.hub
def test_the_fine_tuning_example_under_torchrun(tmp_path):
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    shown = run(
        ROOT / "examples/fine_tune.py", program=torchrun(2), cwd=tmp_path, env=environment
    ).stdout
    assert "The river ran high that spring." in shown
