"""Draws the blocking plan, released Domino's and ours on one time axis, and checks them against NVML."""

import sys
from pathlib import Path

if not __package__:  # Run as a file: bench/kernels.py must not shadow the `kernels` that transformers looks for.
    sys.path[0] = str(Path(__file__).parents[1])

from dataclasses import replace

import torch.distributed as dist

import domino_triton as dt
from bench.harness import Bench, parser
from bench.workloads import SHAPES, Layers, reference_plans
from domino_triton.scheduler.drawing import draw
from domino_triton.scheduler.nvml import Sampler
from domino_triton.scheduler.report import FIGURES


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--shape", choices=SHAPES, default="llama3-8b")
    options.add_argument("--layers", type=int, default=3)
    given = options.parse_args()
    bench = Bench(given)
    shape, plans = replace(SHAPES[given.shape], layers=given.layers).on(bench), reference_plans(bench)
    steps = {
        name: bench.captured(Layers(bench, shape, plan), shared=False)
        for name, plan in (plans | {"domino_triton": None}).items()
    }
    reports = {name: dt.measure_overlap(step) for name, step in steps.items()}

    steps["domino_triton"]()

    def sampled() -> None:
        with Sampler(bench.device, window=1.0, period=0.25):  # as in `domino-triton train`
            sampling.append(bench.in_turns({"": steps["domino_triton"]}, 1, 700)[""]["ms"])

    sampling, plain = list[float](), list[float]()
    for _ in range(2):
        plain.append(bench.in_turns({"": steps["domino_triton"]}, 1, 700)[""]["ms"])
        sampled()
    found = {name: {figure: getattr(r, figure) for figure in FIGURES} | {"nvml": r.nvml} for name, r in reports.items()}
    origin = bench.provenance() | {"shape": str(shape), "nvml_sampling_cost": sum(sampling) / sum(plain) - 1}
    bench.record("timeline.json", origin | {"plans": found})
    if dist.get_rank() == 0:
        title = (
            f"{shape}, forward and backward. One rank of tp={bench.ranks.tp.size} on {origin['card']}, {origin['link']}"
        )
        draw({name: report.timeline for name, report in reports.items()}, title, bench.out / "timeline.png")


if __name__ == "__main__":
    main()
