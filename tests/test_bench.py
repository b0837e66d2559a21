"""The benchmark scripts, at sizes that show only that they run."""

import json
import os

import pytest

from tests.ranks import run_forked


def bench(script, out, *flags, ranks=None):
    run_forked(f"bench/{script}.py", "--small", "--out", out, *flags, ranks=ranks, CUDA_VISIBLE_DEVICES="")


def test_step(tmp_path):
    bench("step", tmp_path, "--shapes", "gpt3-13b", "--links", "pcie", "--tokens", 512)
    results = json.loads((tmp_path / "step.json").read_text())
    assert (results["card"], results["link"]) == ("cpu", "emulated link nvlink-ring")
    assert {"gpt3-13b.over_domino", "gpt3-13b.over_pytorch", "lora.over_peft"} <= results["headline"].keys()
    assert all(results[part] for part in ("layers", "links", "recompute", "whole", "dp", "one_gpu", "lora", "dpo"))


@pytest.mark.parametrize(
    ("script", "flags", "files"),
    [
        ("ablation", ["--shapes", "llama3-8b"], {"ablation.json", "ablation.png"}),
        ("ablation", ["--shapes", "gpt3-13b", "--captured"], {"ablation-captured.json", "ablation-captured.png"}),
        ("timeline", ["--layers", 1], {"timeline.json", "timeline.png"}),
        ("kernels", [], {"kernels.json"}),
    ],
)
def test_the_others(script, flags, files, tmp_path):
    bench(script, tmp_path, *flags)
    assert set(os.listdir(tmp_path)) == files


def test_on_real_ranks(tmp_path):
    bench("step", tmp_path, "--parts", "layers", "--shapes", "llama3-8b", ranks=2)
    bench("fit_link", tmp_path, ranks=2)
    assert json.loads((tmp_path / "step.json").read_text())["link"] == "real gloo link"
    assert json.loads((tmp_path / "link.json").read_text())["all_reduce"][1] > 0
