"""Times the first steps of a few layers in a new process, with empty caches and with full ones."""

import sys
from pathlib import Path

# Run as a file: bench/kernels.py must not shadow the `kernels` that transformers looks for.
if not __package__:
    sys.path[0] = str(Path(__file__).parents[1])

import multiprocessing
import os
import tempfile
import time
from argparse import Namespace
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch

from bench.harness import Bench, parser
from bench.workloads import SHAPES, Layers
from domino_triton.kernels.builds import cores_of_this_rank


def first_steps(given: Namespace) -> dict[str, Any]:
    """Times compiling, tuning and the kernels' checks: all until the layers' graph has run."""
    bench = Bench(given)
    began = time.perf_counter()
    shape = SHAPES["llama3-8b"].on(bench)
    layers = Layers(bench, shape, None, precision=given.precision)
    bench.captured(layers)
    if bench.gpu:
        torch.cuda.synchronize()
    seconds = time.perf_counter() - began
    return {
        "shape": str(shape),
        "seconds": seconds,
        "cores": cores_of_this_rank(),
        "plan": repr(layers.plan),
    }


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--precision", choices=("bf16", "fp8"), default="bf16")
    given = options.parse_args()
    if "RANK" in os.environ:
        raise SystemExit("it starts processes of its own; run it without torchrun")
    found = {}
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(TRITON_CACHE_DIR=f"{folder}/triton", DOMINO_TRITON_CACHE=f"{folder}/ours")
        for caches in "cold", "warm":
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                found[f"{given.precision}, {caches}"] = process.submit(first_steps, given).result()
    Bench(given).record_part("tuning", found)


if __name__ == "__main__":
    main()
