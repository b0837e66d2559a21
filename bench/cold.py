"""Times the first steps of a few layers in new processes: with nothing compiled or tuned, and then from the caches."""

import sys
from pathlib import Path

if (
    not __package__
):  # Run as a file: bench/kernels.py must not shadow the `kernels` that transformers looks for.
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
    """From building the layers until their graph has run once: compiling, tuning and the kernels' checks."""
    bench = Bench(given)
    began, shape = time.perf_counter(), SHAPES["llama3-8b"].on(bench)
    bench.captured(layers := Layers(bench, shape, None, precision=given.precision))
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
    given, found = options.parse_args(), {}
    if "RANK" in os.environ:
        raise SystemExit("it starts processes of its own; run it without torchrun")
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(TRITON_CACHE_DIR=f"{folder}/triton", DOMINO_TRITON_CACHE=f"{folder}/ours")
        for caches in "cold", "warm":
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                found[f"{given.precision}, {caches}"] = process.submit(first_steps, given).result()
    Bench(given).record_part("tuning", found)


if __name__ == "__main__":
    main()
