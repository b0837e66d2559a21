"""Measures fp8's error: in gradients beside torchao's row-wise recipe, and in a run's loss.

It writes accuracy.json. Without a GPU it measures the reference kernels, which round alike but add
the products in full fp32.
"""

import sys
from pathlib import Path

# Run as a file: bench/kernels.py must not shadow the `kernels` that transformers looks for.
if not __package__:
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

# The embedding's tokens and channels that are multiplied, and by how much. The norms then hand
# them to every layer.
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
    bench: Bench,
    hidden: int,
    shape: tuple[int, int],
    outliers: tuple[slice, slice, int],
    seed: int,
) -> Tensor:
    """Returns the gradients' errors relative to transformers in fp32, [2, tensors].

    The first row is ours and the second torchao's. Both are in bf16 around their fp8 matmuls.
    """
    from transformers import AutoModelForCausalLM

    config = load_config(
        "llama3-8b",
        hidden_size=hidden,
        intermediate_size=4 * hidden,
        num_hidden_layers=2,
        vocab_size=1024,
        num_attention_heads=hidden // 64,
        num_key_value_heads=-(-hidden // 256),
        head_dim=64,
        bos_token_id=0,
        eos_token_id=0,
    )
    tokens, channels, factor = outliers
    torch.manual_seed(seed)
    with bench.device, torch.no_grad():
        theirs = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        ids = torch.randint(1024, shape)
        theirs.get_input_embeddings().weight[tokens, channels] *= factor
    exact = _gradients(copy.deepcopy(theirs).float(), ids)

    ours = dt.from_transformers(theirs, bench.alone, precision="fp8")
    ours(ids, labels=ids).loss.backward()
    with_torchao(theirs.model.layers, "rowwise", bench)
    errors = [
        [(got[name] - want).norm() / want.norm() for name, want in exact.items()]
        for got in (dt.full_gradients(ours), _gradients(theirs, ids))
    ]
    return torch.tensor(errors)


def gradient_errors(bench: Bench, outliers: tuple[slice, slice, int]) -> dict[str, float]:
    """Returns the errors' root mean square over several seeds.

    Where a few channels make up a norm's gradient, one seed's error is a matter of luck.
    """
    if bench.small:
        hidden = 64
        shape = (2, 16)
    else:
        hidden = 2048 if bench.gpu else 512
        shape = (4, 2048 if bench.gpu else 256)
    by_seed = torch.stack([_errors(bench, hidden, shape, outliers, seed) for seed in range(SEEDS)])
    squares = by_seed.square().mean(0)
    ours, theirs = squares.mean(1).sqrt().tolist()
    return {
        "ours": ours,
        "torchao": theirs,
        "ratio": ours / theirs,
        "worst_ratio": (squares[0] / squares[1]).max().sqrt().item(),
        "hidden": hidden,
        "tokens": shape[0] * shape[1],
    }


def final_loss(steps: int, precision: str, seed: int) -> float:
    """Runs `domino-triton train` on its default model and text. The seed fixes the batches."""
    flags = f"--steps {steps} --seed {seed} --dtype bfloat16 --precision {precision}".split()
    command = [sys.executable, "-m", "domino_triton", "train", *flags, "--no-overlap-check"]
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([*command, "--out", folder], check=True)
        lines = Path(folder, "metrics.jsonl").read_text().splitlines()
    return statistics.mean(json.loads(line)["loss"] for line in lines[-LAST:])


def compare_gradients(bench: Bench, origin: dict[str, Any]) -> None:
    origin = origin | {"torchao_version": version("torchao")}
    found = {name: gradient_errors(bench, outliers) | origin for name, outliers in OUTLIERS.items()}
    headline = {"fp8.gradient_error_over_torchao": max(each["ratio"] for each in found.values())}
    bench.record("accuracy.json", {"gradients": found, "headline": headline})


def compare_losses(bench: Bench, origin: dict[str, Any]) -> None:
    steps = 2 if bench.small else 500
    found = {}
    for seed in range(1 if bench.small else 3):
        losses = {precision: final_loss(steps, precision, seed) for precision in ("bf16", "fp8")}
        ratio = losses["fp8"] / losses["bf16"]
        found[f"seed {seed}"] = losses | {"ratio": ratio, "steps": steps} | origin
    headline = {"fp8.loss_over_bf16": statistics.mean(each["ratio"] for each in found.values())}
    bench.record("accuracy.json", {"loss": found, "headline": headline})


def main() -> None:
    parts = ("gradients", "loss")
    options = parser(__doc__)
    options.add_argument("--parts", nargs="+", choices=parts, default=parts)
    given = options.parse_args()
    bench = Bench(given, tp=1, needs_gpu=False)
    origin = {key: value for key, value in bench.provenance().items() if key in ("card", "commit")}
    if "gradients" in given.parts:
        compare_gradients(bench, origin)
    if "loss" in given.parts:
        compare_losses(bench, origin)


if __name__ == "__main__":
    main()
