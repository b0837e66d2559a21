"""Times Gemma 3 and experts beside transformers, and experts over an emulated link.

It adds to step.json.
"""

import sys
from pathlib import Path

# Run as a file: bench/kernels.py must not shadow the `kernels` that transformers looks for.
if not __package__:
    sys.path[0] = str(Path(__file__).parents[1])

from collections.abc import Callable, Mapping
from functools import partial
from itertools import product
from typing import Any

from bench.harness import Bench, Call
from bench.layers import beside_optimum, profile
from bench.parts import Part, run_parts
from bench.training import Ours, attention_kinds, beside, transformers_step
from bench.transformers_layers import LayersForm, transformers_layers
from bench.workloads import Layers, Shape

GEMMA = Shape("gemma3-1b", 26, 2, 2048)
MOE = Shape("qwen3-30b-a3b", 4, 4, 4096)
TP = 4
Results = tuple[dict[str, Any], float]  # the details, and the headline


def _profiled(
    bench: Bench,
    ours: Call,
    peers: Mapping[str, Callable[[], Call]],
    needed: int,
) -> Results:
    """Times ours beside the peers, of which the first `needed` must run, and profiles it."""
    details, speed = beside(bench, ours, peers, optional=list(peers)[needed:])
    if bench.gpu:
        details["profile"] = profile(ours)
    return details, speed


def gemma3(bench: Bench, shape: Shape) -> Results:
    """Times whole steps. SDPA needs a mask for a window, so the peer gets other kernels too."""
    kinds = attention_kinds(bench)
    peers = {
        f"{kind}, compiled": partial(transformers_step, bench, shape, bench.gpu, kind)
        for kind in kinds
    }
    return _profiled(bench, bench.captured(Ours(bench, shape, bench.alone)), peers, needed=1)


def moe(bench: Bench, shape: Shape) -> Results:
    """Times forward and backward of the layers.

    "batched_mm" is left out: it copies an expert's weights for each token.
    """
    ours = Layers(bench, shape, None, ranks=bench.alone)
    forms = [("eager", False), ("grouped_mm", False)]
    if bench.gpu:
        forms += [("grouped_mm", True), *product(("sonicmoe", "deepgemm"), (False, True))]
    peers = {}
    for experts, compiled in forms:
        name = f"{experts}, compiled" if compiled else experts
        peers[name] = partial(
            transformers_layers, bench, shape, LayersForm("sdpa", experts, compiled)
        )
    return _profiled(bench, bench.captured(ours), peers, needed=2)


PARTS = {
    "gemma3": Part(gemma3, GEMMA, "gemma3.over_compile"),
    "moe": Part(moe, MOE, "moe.over_transformers"),
    "moe-link": Part(beside_optimum, MOE, "qwen3-30b-a3b.nvls.of_optimum"),
}

if __name__ == "__main__":
    run_parts(__doc__, PARTS, TP)
