"""Fills torch.compile's cache with the peers of `make gpu`'s first benchmarks, and times nothing.

Compiling one takes a core, and hardly the GPU. So several of these run beside the first commands.
"""

import sys
from pathlib import Path

# Run as a file: bench/kernels.py must not shadow the `kernels` that transformers looks for.
if not __package__:
    sys.path[0] = str(Path(__file__).parents[1])

from dataclasses import replace
from unittest.mock import patch

from torch._inductor.runtime.autotune_cache import AutotuneCache

from bench.harness import Bench, parser
from bench.peers import RECIPES, megatron_core, pytorch_tp
from bench.training import one_gpu_shape, transformers_step
from bench.workloads import SHAPES, Shape

ONE_GPU = "one-gpu"


def compile_layers(bench: Bench, shape: Shape) -> None:
    """A peer's layers are compiled one at a time and are alike, so one stands for all."""
    shape = replace(shape, layers=1)
    for sharded in False, True:
        megatron_core(bench, shape, sharded)()
    for recipe in RECIPES:
        pytorch_tp(bench, shape, recipe)()
        bench.forget_arms()


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--peers-of", choices=(*SHAPES, ONE_GPU), required=True)
    given = options.parse_args()
    bench = Bench(given)
    # Inductor times each kernel's launch settings. On a shared GPU it may choose slow ones, which
    # would flatter us, so the benchmark must choose again.
    with patch.object(AutotuneCache, "save"):
        if given.peers_of == ONE_GPU:
            transformers_step(bench, one_gpu_shape(bench), compiled=True)
        else:
            compile_layers(bench, SHAPES[given.peers_of].on(bench))


if __name__ == "__main__":
    main()
