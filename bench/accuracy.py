"""fp8's error, to accuracy.json: of gradients beside torchao's row-wise recipe, and of a run's loss beside bf16's.

Without a GPU it measures the kernels' twins, which round alike but add the products in full fp32.
"""

import sys
from pathlib import Path

if (
    not __package__
):  # Run as a file: bench/kernels.py must not shadow the `kernels` that transformers looks for.
    sys.path[0] = str(Path(__file__).parents[1])

import copy
import json
import statistics
import subprocess
import tempfile
from importlib.metadata import version
from typing import Any

import torch
from torch import Tensor

import domino_triton as dt
from bench.harness import Bench, parser
from bench.peers import with_torchao
from domino_triton.models.configs import load_config

# The embedding's entries that are multiplied, and by how much. The norms then hand them to every layer.
OUTLIERS = {
    "none": (slice(0), slice(0), 1),
    "4 channels x 100": (slice(None), slice(1, 5), 100),
    "1 channel of every 16th token x 10,000": (slice(None, None, 16), slice(1, 2), 10_000),
}
SEEDS = 8
LAST = 50  # steps, over which the loss is averaged


def _gradients(model: Any, ids: Tensor) -> dict[str, Tensor]:
    model(ids, labels=ids).loss.backward()
    return {name: parameter.grad.float().cpu() for name, parameter in model.named_parameters()}


def _errors(
    bench: Bench, hidden: int, shape: tuple[int, int], outliers: tuple[slice, slice, int], seed: int
) -> Tensor:
    """[ours or torchao's, tensors], relative to transformers in fp32. Both are in bf16 around their fp8 matmuls."""
    from transformers import AutoModelForCausalLM

    sizes = {
        "hidden_size": hidden,
        "intermediate_size": 4 * hidden,
        "num_hidden_layers": 2,
        "vocab_size": 1024,
    }
    heads = {
        "num_attention_heads": hidden // 64,
        "num_key_value_heads": -(-hidden // 256),
        "head_dim": 64,
    }
    config = load_config("llama3-8b", **sizes, **heads, bos_token_id=0, eos_token_id=0)
    torch.manual_seed(seed)
    with bench.device, torch.no_grad():
        narrow, ids = (
            AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16),
            torch.randint(1024, shape),
        )
        narrow.get_input_embeddings().weight[outliers[:2]] *= outliers[2]
    exact = _gradients(copy.deepcopy(narrow).float(), ids)
    (ours := dt.from_transformers(narrow, bench.alone, precision="fp8"))(
        ids, labels=ids
    ).loss.backward()
    with_torchao(narrow.model.layers, "rowwise", bench)
    found = dt.full_gradients(ours), _gradients(narrow, ids)
    return torch.tensor(
        [[(got[name] - want).norm() / want.norm() for name, want in exact.items()] for got in found]
    )


def gradient_errors(bench: Bench, outliers: tuple[slice, slice, int]) -> dict[str, float]:
    """Over several seeds: where a few channels make up a norm's gradient, its error is a matter of luck."""
    hidden, shape = (
        (64, (2, 16)) if bench.small else (2048, (4, 2048)) if bench.gpu else (512, (4, 256))
    )
    errors = (
        torch.stack([_errors(bench, hidden, shape, outliers, seed) for seed in range(SEEDS)])
        .square()
        .mean(0)
    )
    (ours, theirs), worst = (
        errors.mean(1).sqrt().tolist(),
        (errors[0] / errors[1]).max().sqrt().item(),
    )
    found = {"ours": ours, "torchao": theirs, "ratio": ours / theirs, "worst_ratio": worst}
    return found | {"hidden": hidden, "tokens": shape[0] * shape[1]}


def final_loss(steps: int, precision: str, seed: int) -> float:
    """Of `domino-triton train` on its default model and text. Both precisions see the same batches."""
    with tempfile.TemporaryDirectory() as folder:
        flags = f"--steps {steps} --seed {seed} --dtype bfloat16 --precision {precision} --no-overlap-check"
        subprocess.run(
            [sys.executable, "-m", "domino_triton", "train", *flags.split(), "--out", folder],
            check=True,
        )
        lines = Path(folder, "metrics.jsonl").read_text().splitlines()
    return statistics.mean(json.loads(line)["loss"] for line in lines[-LAST:])


def main() -> None:
    options = parser(__doc__)
    options.add_argument(
        "--parts", nargs="+", choices=("gradients", "loss"), default=("gradients", "loss")
    )
    given = options.parse_args()
    bench = Bench(given, tp=1, needs_gpu=False)
    origin = {key: value for key, value in bench.provenance().items() if key in ("card", "commit")}
    if "gradients" in given.parts:
        origin_of_peer = origin | {"torchao_version": version("torchao")}
        found = {
            name: gradient_errors(bench, outliers) | origin_of_peer
            for name, outliers in OUTLIERS.items()
        }
        headline = {
            "fp8.gradient_error_over_torchao": max(each["ratio"] for each in found.values())
        }
        bench.record("accuracy.json", {"gradients": found, "headline": headline})
    if "loss" in given.parts:
        steps, seeds = (2, 1) if bench.small else (500, 3)
        runs = [
            {each: final_loss(steps, each, seed) for each in ("bf16", "fp8")}
            for seed in range(seeds)
        ]
        found = {
            f"seed {n}": run | {"ratio": run["fp8"] / run["bf16"], "steps": steps} | origin
            for n, run in enumerate(runs)
        }
        headline = {"fp8.loss_over_bf16": statistics.mean(each["ratio"] for each in found.values())}
        bench.record("accuracy.json", {"loss": found, "headline": headline})


if __name__ == "__main__":
    main()
