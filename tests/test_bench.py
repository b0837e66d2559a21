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


def test_models(tmp_path):
    bench("models", tmp_path)
    results = json.loads((tmp_path / "step.json").read_text())
    keys = {"gemma3.over_compile", "moe.over_transformers", "qwen3-30b-a3b.nvls.of_optimum"}
    assert results["headline"].keys() == keys and "link" not in results  # That would relabel the other parts.
    assert results["moe_link"]["qwen3-30b-a3b"]["link"] == "emulated link nvlink-multimem"
    assert all("ms" in arm for arm in results["moe"]["qwen3-30b-a3b"]["arms"].values())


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
