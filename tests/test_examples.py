"""The examples, and the Python in the manual, each on two ranks."""

import os
import re
import runpy

import pytest

from tests.command import ROOT, run, torchrun
from tests.ranks import mesh, on_ranks

EXAMPLES = sorted(path.name for path in (ROOT / "examples").glob("*.py"))


@pytest.mark.parametrize("name", [name for name in EXAMPLES if name != "fine_tune.py"])
@on_ranks(2)
def test_an_example_learns(name):
    mesh()
    first, *_, last = runpy.run_path(ROOT / "examples" / name)["losses"]
    assert last < first / 2


@pytest.mark.hub
def test_the_fine_tuning_example_under_torchrun(tmp_path):
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    shown = run(ROOT / "examples/fine_tune.py", program=torchrun(2), cwd=tmp_path, env=environment).stdout
    assert "The river ran high that spring." in shown


@pytest.mark.parametrize("page", [pytest.param("README.md", marks=pytest.mark.hub), "docs/library.md"])
@on_ranks(2)
def test_a_pages_snippets_run_in_order(page, tmp_path):
    mesh()
    os.chdir(tmp_path)
    snippets, names = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL), {}
    for snippet in snippets:
        exec(snippet, names)
    assert snippets and all(parameter.isfinite().all() for parameter in names["model"].parameters())
