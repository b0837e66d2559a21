"""The examples, each on two ranks. Only fine_tune.py gets the whole of distilgpt2."""

import os
import runpy

import pytest

from tests.command import ROOT, run, torchrun
from tests.compare import assert_close
from tests.ranks import mesh, on_ranks

EXAMPLES = [
    pytest.param(path.name, marks=[pytest.mark.hub] if "distilgpt2" in path.read_text() else [])
    for path in sorted((ROOT / "examples").glob("*.py"))
    if path.name not in ("fine_tune.py", "grpo.py", "pipeline.py")
]


@pytest.mark.slow
@pytest.mark.parametrize("name", EXAMPLES)
@on_ranks(2)
def test_an_example_learns(name, workplace):
    mesh()
    os.chdir(workplace)
    first, *_, last = runpy.run_path(ROOT / "examples" / name)["losses"]
    assert last < first / 2


@pytest.mark.slow
@pytest.mark.hub
@on_ranks(2)
def test_a_grpo_update_favours_the_rewarded_completions_and_reaches_the_engine(workplace):
    mesh()
    os.chdir(workplace)
    found = runpy.run_path(ROOT / "examples/grpo.py")
    assert ((found["new"] - found["old"]).sum(1) * found["advantages"]).sum() > 0.1
    assert_close(found["engine"](found["ids"]).logits, found["model"](found["ids"]).logits, 1e-4)


@pytest.mark.slow
@pytest.mark.hub
def test_the_fine_tuning_example_under_torchrun(tmp_path):
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    shown = run(
        ROOT / "examples/fine_tune.py", program=torchrun(2), cwd=tmp_path, env=environment
    ).stdout
    assert "The river ran high that spring." in shown
