"""Times Qwen3.5: DeltaNet's core, a whole step on one GPU, and layers over an emulated link.

It adds to step.json.
"""

import sys
from pathlib import Path

# Run as a file: bench/kernels.py must not shadow the `kernels` that transformers looks for.
if not __package__:
    sys.path[0] = str(Path(__file__).parents[1])

from bench.autotuning import parallel_autotuning
from bench.delta_core import delta_core
from bench.hybrid_step import hybrid_step
from bench.layers import beside_optimum
from bench.parts import Part, run_parts
from bench.workloads import Shape

TP = 8
PARTS = {
    "deltanet": Part(
        delta_core,
        Shape("qwen3.5-9b", 1, 1, 16384),
        "deltanet.over_fla",
        packages=("fla",),
    ),
    "hybrid": Part(
        hybrid_step,
        Shape("qwen3.5-2b", 24, 2, 4096),
        "qwen3.5.over_transformers",
        packages=("fla", "liger_kernel"),
    ),
    "hybrid-link": Part(
        beside_optimum,
        Shape("qwen3.5-27b", 8, 4, 4096),
        "qwen3.5-27b.nvls.of_optimum",
    ),
}

if __name__ == "__main__":
    with parallel_autotuning():
        run_parts(__doc__, PARTS, TP)
