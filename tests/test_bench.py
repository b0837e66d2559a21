"""The benchmark scripts, at sizes that show only that they run."""

import json
import os
import sys
from importlib.metadata import distributions
from types import SimpleNamespace

import pytest
import torch

from bench import grpo_reward
from bench.delta_core import check_agreement
from bench.hybrid_step import PeerForm, check_kernels
from bench.layers import OPTIMUM
from bench.results_file import RESULTS, read
from bench.sum_errors import sum_errors
from bench.training import attention_kinds
from bench.transformers_layers import LayersForm, layers_model
from bench.workloads import Shape, layer_inputs
from domino_triton.scheduler.links import find_link
from tests.compare import assert_close
from tests.ranks import on_ranks, run_forked

pytestmark = pytest.mark.slow


def bench(script, out, *flags, ranks=None):
    run_forked(
        f"bench/{script}.py", "--small", "--out", out, *flags, ranks=ranks, CUDA_VISIBLE_DEVICES=""
    )


def test_step(tmp_path):
    bench("step", tmp_path, "--shapes", "gpt3-13b", "--links", "pcie", "--tokens", 512)
    results = json.loads((tmp_path / "step.json").read_text())
    layers = results["layers"]["gpt3-13b.nvls"]
    links = results["links"]["pcie, 512 tokens"]
    assert (layers["card"], layers["link"], links["link"]) == (
        "cpu",
        "emulated link nvlink-multimem",
        "emulated link pcie",
    )
    keys = (
        "over_domino",
        "over_pytorch",
        "of_optimum",
        "of_floor",
        "fp8_over_bf16",
        "regather_over_best_time",
    )
    keys += ("plain_loop_of_graphed",)
    assert {f"gpt3-13b.nvls.{key}" for key in keys} <= results["headline"].keys()
    assert {"lora.over_peft", "one_gpu.over_compile", "one_gpu.fp8_over_compile"} <= results[
        "headline"
    ].keys()
    assert results["headline"]["one_gpu.muon_of_adamw"] > 0
    assert results["headline"]["llama3-8b.zero3.of_zero2"] > 0
    assert all(results[part] for part in ("recompute", "whole", "dp", "one_gpu", "lora", "dpo"))


def test_the_short_part_leaves_out_the_other_plans(tmp_path):
    bench("step", tmp_path, "--parts", "megatron", "--shapes", "llama3-8b")
    results = read(tmp_path / "step.json")
    assert results["headline"].keys() == {"llama3-8b.nvls.of_optimum"}
    assert results["layers"]["llama3-8b.nvls"]["arms"].keys() == {"ours", OPTIMUM}


@pytest.mark.gpu  # With no card, transformers finds no FlashAttention at all.
@pytest.mark.skipif(any(distributions(name="flash-attn")), reason="FlashAttention 2 is installed")
@on_ranks(1)
def test_flash_attention_4_is_not_taken_for_2(tmp_path):
    (tmp_path / "flash_attn" / "cute").mkdir(parents=True)  # Both import as `flash_attn`.
    sys.path.insert(0, str(tmp_path))
    assert attention_kinds(SimpleNamespace(gpu=True)) == ["sdpa", "flex_attention"]


def test_beside_torchao(tmp_path):
    bench("step", tmp_path, "--parts", "fp8", "--shapes", "llama3-8b")
    assert (
        "llama3-8b.nvls.fp8_over_torchao"
        in json.loads((tmp_path / "step.json").read_text())["headline"]
    )
    bench("accuracy", tmp_path, "--parts", "gradients")
    assert (
        json.loads((tmp_path / "accuracy.json").read_text())["headline"][
            "fp8.gradient_error_over_torchao"
        ]
        < 1.1
    )


def test_ragged(tmp_path):
    bench("ragged", tmp_path)
    results = json.loads((tmp_path / "step.json").read_text())
    ours, theirs = results["ragged"]["llama3.2-1b"]["arms"].values()
    ratios = {"over_transformers": ours["tokens_per_s"] / theirs["tokens_per_s"]}
    ratios["slowest_over_median"] = ours["slowest_ms"] / ours["median_ms"]
    assert results["headline"] == pytest.approx(
        {f"ragged.{key}": value for key, value in ratios.items()}, 0.01
    )


def test_rollouts(tmp_path):
    bench("rollouts", tmp_path)
    results = json.loads((tmp_path / "step.json").read_text())
    ratios = {}
    for part, key in ("generate", "generate.over_transformers"), ("grpo", "grpo.over_trl"):
        arms = results[part]["llama3.2-1b"]["arms"]
        ours = arms.pop("ours")
        assert len(arms) >= 2 and all("ms" in arm for arm in arms.values()), arms
        ratios[key] = min(arm["ms"] for arm in arms.values()) / ours["ms"]
    assert results["headline"] == pytest.approx(ratios, 0.01)


@pytest.mark.hub
def test_the_gain_of_grpo(short_distilgpt2, tmp_path):
    training, held_out = grpo_reward.questions(3000, 200)
    pairs = [{(row["smaller"], row["larger"]) for row in rows} for rows in (training, held_out)]
    assert len(pairs[0] | pairs[1]) == 3200
    rows = [{"smaller": 12, "larger": 34}] * 4
    found = grpo_reward.summary(rows, ["", " 34", "345", "12"], ["34.", "is 34", "34", "12, 34"])
    assert found["after"] == {"mean": 0.75, "standard_error": 0.25, "other_number": 0.25}
    assert found["gain"]["mean"] == 0.5

    flags = ["--model", short_distilgpt2, "--steps", 1, "--held-out", 4, "--out", tmp_path]
    run_forked("bench/grpo_reward.py", *flags, ranks=2, CUDA_VISIBLE_DEVICES="")
    results = read(tmp_path / "grpo.json")
    assert results["headline"]["grpo.held_out_gain"] == results["runs"]["seed 0"]["gain"]["mean"]


def test_models(tmp_path):
    bench("models", tmp_path)
    results = json.loads((tmp_path / "step.json").read_text())
    keys = {"gemma3.over_compile", "moe.over_transformers", "qwen3-30b-a3b.nvls.of_optimum"}
    assert results["headline"].keys() == keys
    assert results["moe_link"]["qwen3-30b-a3b"]["link"] == "emulated link nvlink-multimem"
    assert all("ms" in arm for arm in results["moe"]["qwen3-30b-a3b"]["arms"].values())


def test_families(tmp_path):
    bench("families", tmp_path)
    results = json.loads((tmp_path / "step.json").read_text())
    assert results["headline"].keys() == {
        "gpt-oss.over_transformers",
        "gemma4.over_transformers",
        "moe.fp8_over_bf16",
        "qwen3-30b-a3b.nvls.whole_over_slices",
    }
    assert results["gemma4"]["gemma4-31b"]["arms"].keys() == {"ours", "sdpa", "eager and sdpa"}


def test_less_memory_and_pcie(tmp_path):
    bench("less_memory", tmp_path)
    bench("pcie", tmp_path)
    results = json.loads((tmp_path / "step.json").read_text())
    assert results["headline"].keys() == {
        "offload.of_resident",
        "llama3-70b.pcie.over_blocking",
        "llama3-70b.pcie.exact_over_blocking",
    }
    assert results["qlora"]["llama3-8b"]["arms"].keys() == {"ours", "peft + bitsandbytes"}
    offloading = results["offload"]["llama3.1-8b"]["arms"].values()
    assert [arm["skipped_steps"] for arm in offloading] == [0, 0, 0]
    pcie = results["pcie"]["llama3-70b.pcie"]
    assert (pcie["ranks"], pcie["link"]) == (4, "emulated link pcie")


def test_the_recorded_error_of_an_fp8_sum_is_todays():
    recorded = read(RESULTS / "accuracy.json")["partial_sums"]["tp=2, outliers"]
    assert sum_errors(2, outliers=True) == pytest.approx(recorded, rel=0.05)


def test_a_peer_that_mixes_two_kinds_of_attention_computes_the_same_layers():
    cpu = SimpleNamespace(dtype=torch.float32, device=torch.device("cpu"))
    shape = Shape("gemma4-31b", 2, 1, 16, small=True)
    plain = layers_model(cpu, shape, LayersForm("eager"))
    mixed = layers_model(cpu, shape, LayersForm("eager", full_attention="sdpa"))
    mixed.load_state_dict(plain.state_dict())
    kinds = [layer.self_attn.config._attn_implementation for layer in mixed.layers]
    assert kinds == ["eager", "sdpa"]
    x, _ = layer_inputs(cpu, shape)
    assert_close(*(model(inputs_embeds=x).last_hidden_state for model in (mixed, plain)))


def test_qwen3_5_records_no_ratio_to_a_peer_that_is_left_out(tmp_path):
    bench("qwen3_5", tmp_path)
    results = json.loads((tmp_path / "step.json").read_text())
    assert results["headline"].keys() == {"qwen3.5-27b.nvls.of_optimum"}
    assert sum(results["deltanet"]["qwen3.5-9b"]["documents"]) == 32
    assert results["hybrid"]["qwen3.5-2b"]["arms"].keys() == {"ours", "transformers alone"}
    assert results["hybrid_link"]["qwen3.5-27b"]["ranks"] == 8


@pytest.mark.parametrize("factor", [1.05, torch.nan])
def test_results_that_differ_from_those_of_fla_are_refused(factor):
    theirs = {"out": torch.ones(4), "d_q": torch.ones(4)}
    close = theirs | {"d_q": theirs["d_q"] * 1.01}
    assert check_agreement(close, theirs, "fla") == pytest.approx({"out": 0, "d_q": 0.01}, 1e-3)
    with pytest.raises(RuntimeError, match="ours and 'fla' differ"):
        check_agreement(theirs | {"d_q": theirs["d_q"] * factor}, theirs, "fla")


def test_transformers_on_its_own_delta_rule_is_refused():
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_config(Shape("qwen3.5-2b", 2, 1, 4, small=True).config)
    ids = torch.arange(4)[None]
    loss = model(ids, labels=ids, use_cache=False).loss
    with pytest.raises(RuntimeError, match="gated_delta_rule 0 times, not 1"):
        check_kernels(loss, model.config, PeerForm())


@pytest.mark.parametrize(
    ("script", "flags", "files"),
    [
        ("ablation", ["--shapes", "llama3-8b"], {"ablation.json", "ablation.png"}),
        (
            "ablation",
            ["--shapes", "gpt3-13b", "--captured"],
            {"ablation-captured.json", "ablation-captured.png"},
        ),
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
    assert (
        json.loads((tmp_path / "step.json").read_text())["layers"]["llama3-8b.real"]["link"]
        == "real gloo link"
    )
    assert find_link(str(tmp_path / "link.json")).name == "fitted"
