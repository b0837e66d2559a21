"""What `make gpu` runs, in which order, and what it keeps when it is cut off."""

import json
import os
import sys
import time
from pathlib import Path

from bench import gpu
from bench.outcomes import Outcomes
from tests.command import run

SAMPLE = """
import os, time, pytest
def test_passes(): pass
def test_fails(): assert False
def test_skips(): pytest.skip()
def test_crashes(): os._exit(1)
def test_hangs(): time.sleep(600)
"""


def results(folder):
    return json.loads((folder / "gpu-tests.json").read_text())


def test_each_outcome_is_written_as_it_arrives(tmp_path, monkeypatch):
    def cut_off(self, timeout=None, real=gpu.subprocess.Popen.wait):
        while (
            timeout
            and results(tmp_path)["tests"][names[3]]["outcome"] == "not run"
            and self.poll() is None
        ):
            time.sleep(0.05)
        runner.ends = time.monotonic()
        return real(self, timeout and 0.5)

    (tmp_path / "test_a.py").write_text(SAMPLE)
    names = [f"test_a.py::test_{name}" for name in ("passes", "fails", "skips", "crashes", "hangs")]
    monkeypatch.setenv("BENCH_COMMIT", "abc")
    monkeypatch.setattr(gpu, "MAX_WORKERS", 1)
    monkeypatch.setattr(gpu.subprocess.Popen, "wait", cut_off)
    runner = gpu.Runner(tmp_path, "H100", 1000)
    runner.outcomes.expect("tests", names)
    runner.tests(names, tmp_path)
    found = results(tmp_path)
    assert [found["tests"][name]["outcome"] for name in names] == [
        "passed",
        "failed",
        "skipped",
        "failed",
        "not run",
    ]
    assert (
        found["headline"]["share_passed"] == 0.2
        and found["tests"][names[0]]["commit"] == "abc"
        and runner.failed
    )


def test_what_has_no_pass_for_this_code_and_card_goes_first(tmp_path):
    outcomes = Outcomes(tmp_path, "H100")
    names = ["passed", "failed", "new"]
    outcomes.expect("tests", names)
    for name in names[:2]:
        outcomes.record("tests", name, name, 1.0)
    assert outcomes.open("tests", names) == ["new", "failed"]
    assert Outcomes(tmp_path, "A100").open("tests", names) == ["new", "passed", "failed"]
    assert outcomes.unrun("tests", names) == ["new"]
    outcomes.current["tests"]["code"] = "changed"
    outcomes.expect("tests", names)
    assert (
        len(outcomes.open("tests", names)) == 3
        and results(tmp_path)["headline"]["share_passed"] == 0
    )


def test_a_deadline_ends_a_part_with_its_children_and_the_time_limit_the_rest(tmp_path):
    runner = gpu.Runner(tmp_path, "H100", 1000)
    runner.part(
        "benchmarks",
        "slow",
        ["-c", "import os; os.system('echo $$ > pid; exec sleep 600')"],
        2,
        tmp_path,
    )
    runner.ends = time.monotonic()
    runner.part("benchmarks", "late", ["-c", "pass"], 2)
    assert {name: entry["outcome"] for name, entry in results(tmp_path)["benchmarks"].items()} == {
        "slow": "timed out"
    }
    time.sleep(0.2)
    state = Path(f"/proc/{int((tmp_path / 'pid').read_text())}/stat")
    assert not state.exists() or state.read_text().rpartition(") ")[2][0] == "Z"


def test_it_knows_the_readmes_commands_and_needs_a_gpu(tmp_path):
    assert "domino-triton train --tp 2 --share-gpu" in gpu.readme_commands()
    no_gpu = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    refusal = run(
        "-m", "bench.gpu", "--out", tmp_path, program=[sys.executable], env=no_gpu, status=1
    )
    assert "torch sees no GPU" in refusal.stderr and not os.listdir(tmp_path)


def test_what_ranks_fork_from_is_shown_no_gpu_and_the_ranks_are(tmp_path):
    """torchao starts CUDA on import if it sees a card, and no fork could then use one."""
    (tmp_path / "spy.py").write_text(
        "import os\nAT_IMPORT = os.environ.get('CUDA_VISIBLE_DEVICES')\n"
        "def show(): print(repr(AT_IMPORT), os.environ.get('CUDA_VISIBLE_DEVICES'))"
    )
    code = (
        "from domino_triton.cli.launch import *; preload('spy'); import spy; "
        "launch(spy.show, [], 1, inline=False)"
    )
    environment = {
        name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"
    }
    environment |= {
        "PYTHONPATH": os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    }
    assert run("-c", code, program=[sys.executable], env=environment).stdout == "'' None\n"
