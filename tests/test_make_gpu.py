"""What `make gpu` runs, in which order, and what it keeps when it is cut off."""

import json
import os
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest

from bench import gpu, harness, rehearse
from bench.entries import BENCHMARKS, FIRST, OTHERS, SECOND, WARM_UPS
from bench.outcomes import Outcomes
from bench.results_file import RESULTS, ROOT, SIMULATED, read, write
from tests.command import run

MAIN_KEYS = [
    "llama3-8b.nvls.over_megatron",
    "llama3-8b.nvls.of_optimum",
    "llama3-70b.nvls.over_megatron",
    "llama3-70b.nvls.of_optimum",
    "llama3-8b.nvls.fp8_over_megatron",
    "llama3-8b.nvls.fp8_over_torchao",
    "llama3-70b.nvls.fp8_over_megatron",
    "llama3-70b.nvls.fp8_over_torchao",
    "llama3-8b.nvls.plain_loop_of_graphed",
    "one_gpu.over_compile",
    "one_gpu.fp8_over_compile",
    "ragged.over_transformers",
    "ragged.over_liger_padding_free",
    "lora.over_peft",
    "gemma3.over_compile",
    "moe.over_transformers",
]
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


def is_running(pid_file):
    state = Path(f"/proc/{int(pid_file.read_text())}/stat")
    return state.exists() and state.read_text().rpartition(") ")[2][0] != "Z"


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
    assert not is_running(tmp_path / "pid")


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


class Listing(gpu.Runner):
    """Notes what would run. Every part passes, and writes its keys."""

    def __init__(self, out):
        super().__init__(out, "H100", 1000)
        self.ran = []

    @contextmanager
    def warming_up(self, entries):
        self.ran += entries
        yield
        self.ran.append("nothing else runs")

    def _python(self, name, arguments, deadline, folder):
        self.ran.append(name)
        headline = read(self.out / "step.json").get("headline", {})
        headline |= dict.fromkeys(BENCHMARKS.get(name, ()), 1.0)
        write(self.out / "step.json", {"headline": headline})
        return "passed", 1.0


@pytest.fixture
def listing(tmp_path, monkeypatch):
    monkeypatch.setenv("BENCH_COMMIT", "abc")
    monkeypatch.setattr(gpu, "gpu_tests", lambda: ["tests/test_a.py::test_a"])
    return Listing(tmp_path)


def test_the_readmes_command_a_gradient_check_and_the_main_figures_come_first(listing):
    gpu.run_in_order(listing, gpu.KINDS)
    assert listing.ran == [
        *WARM_UPS,
        "README: domino-triton train --tp 2 --share-gpu",
        gpu.GRADIENT_CHECK,
        "nothing else runs",
        *BENCHMARKS,
        "README: domino-triton overlap --tp 2 --share-gpu",
        "1 tests",
    ]
    written = list(read(listing.out / "step.json")["headline"])
    assert written[: len(MAIN_KEYS)] == MAIN_KEYS
    assert [key for keys in FIRST.values() for key in keys][-1] == "one_gpu.fp8_over_compile"


def test_a_second_run_takes_the_main_figures_in_order_and_what_has_passed_last(listing):
    passed, failed, *never_run = FIRST
    other_failed, *others_never_run = OTHERS
    listing.outcomes.record("benchmarks", passed, "passed", 1.0)
    for name in failed, other_failed:
        listing.outcomes.record("benchmarks", name, "failed", 1.0)
    gpu.run_in_order(listing, ["benchmarks"])
    ran = [name for name in listing.ran if name in BENCHMARKS]
    assert ran == [failed, *never_run, *SECOND, *others_never_run, other_failed, passed]
    assert gpu.GRADIENT_CHECK not in listing.ran


def test_the_tests_alone_compile_no_peer(listing):
    gpu.run_in_order(listing, ["tests"])
    assert listing.ran == ["nothing else runs", "1 tests"]


def test_no_warm_up_outlives_its_block_or_fails_the_run(tmp_path, monkeypatch, capsys):
    scripts = {
        "slow": f"import os; os.system('echo $$ > {tmp_path}/pid; exec sleep 600')",
        "broken": "raise SystemExit('no such peer')",
    }
    monkeypatch.setattr(gpu, "WARM_UP_SECONDS", 1)
    monkeypatch.setattr(gpu.Runner, "_script", lambda self, entry: ["-c", scripts[entry]])
    runner = gpu.Runner(tmp_path, "H100", 1000)
    pid = tmp_path / "pid"
    with runner.warming_up(["slow", "broken"]):
        while not (pid.exists() and pid.read_text()):
            time.sleep(0.05)
        assert is_running(pid)
    time.sleep(0.2)
    assert not is_running(pid) and not runner.failed
    assert "no such peer" in capsys.readouterr().out


def test_a_benchmark_that_leaves_out_a_key_has_failed(tmp_path):
    write(tmp_path / "step.json", {"headline": {"of_optimum": 1.0}})
    runner = gpu.Runner(tmp_path, "H100", 1000)
    for key in "of_optimum", "over_megatron":
        runner.part("benchmarks", key, ["-c", "pass"], 60, keys=[key])
    outcomes = [entry["outcome"] for entry in results(tmp_path)["benchmarks"].values()]
    assert outcomes == ["passed", "failed"] and runner.failed


def test_the_docs_have_the_target_of_each_main_figure():
    page = (ROOT / "docs" / "performance.md").read_text("utf-8")
    assert not [key for key in MAIN_KEYS if f"`{key}`" not in page]


def test_the_recorded_outcomes_list_todays_benchmarks():
    assert list(results(RESULTS)["benchmarks"]) == list(BENCHMARKS)


def test_the_simulated_card_records_no_figure(tmp_path, monkeypatch):
    monkeypatch.setattr(harness, "simulated", lambda: True)
    monkeypatch.setattr(harness.dist, "get_rank", lambda: 0)
    arm = {"ms": 1.5, "rounds": [1.5], "peak_gib": 2.5, "plan": "blocking"}
    measured = {"headline": {"ratio": 1.2}, "arms": {"ours": arm}}
    harness.Bench.record(SimpleNamespace(out=tmp_path), "step.json", measured)
    assert read(tmp_path / "step.json") == {
        "headline": {"ratio": None},
        "arms": {"ours": {"ms": None, "rounds": [None], "peak_gib": 2.5, "plan": "blocking"}},
    }
    with pytest.raises(SystemExit, match="may not write to bench/results"):
        harness.Bench.record(SimpleNamespace(out=RESULTS), "refused.json", measured)
    monkeypatch.setattr(gpu, "_card", lambda: SIMULATED)
    monkeypatch.setattr(gpu.signal, "signal", lambda *handler: None)
    monkeypatch.setattr(sys, "argv", ["gpu", "--minutes", "0"])
    with pytest.raises(SystemExit, match="may not write to bench/results"):
        gpu.main()


@pytest.mark.softcard
def test_a_rehearsal_runs_a_benchmark_at_full_size_and_checks_its_keys():
    entry = "step.py --parts plain-loop --shapes llama3-8b"
    fault, _ = rehearse.rehearse(entry, (*BENCHMARKS[entry], "another"), tune=False)
    assert fault == "it wrote no another"


def test_a_rehearsal_lists_the_optional_arms_that_did_not_run():
    arms = {"sdpa": {"ms": None}, "flex": {"failed": "ImportError"}}
    assert list(rehearse.failed_arms({"moe": {"arms": arms}})) == ["flex: ImportError"]
