"""Draws the blocking plan, released Domino's and ours on one time axis, and checks them against NVML."""

import sys
from pathlib import Path

if not __package__:  # Run as a file: bench/kernels.py must not shadow the `kernels` that transformers looks for.
    sys.path[0] = str(Path(__file__).parents[1])

from dataclasses import replace

import torch.distributed as dist

import domino_triton as dt
from bench.harness import Bench, Call, parser
from bench.workloads import SHAPES, Layers, reference_plans
from domino_triton.scheduler.drawing import draw
from domino_triton.scheduler.nvml import Sampler
from domino_triton.scheduler.report import FIGURES


def sampling_cost(bench: Bench, step: Call) -> float:
    """As a share of the step, sampling as `domino-triton train` does."""
    step()
    plain = sampled = 0.0
    for _ in range(2):
        plain += bench.sustained_ms(step, window_ms=700)
        with Sampler(bench.device, window=1.0, period=0.25):
            sampled += bench.sustained_ms(step, window_ms=700)
    return sampled / plain - 1


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--shape", choices=SHAPES, default="llama3-8b")
    options.add_argument("--layers", type=int, default=4)
    given = options.parse_args()
    bench = Bench(given)
    shape, plans = replace(SHAPES[given.shape], layers=given.layers).on(bench), reference_plans(bench)
    steps = {
        name: bench.captured(Layers(bench, shape, plan), shared=False)
        for name, plan in (plans | {"domino_triton": None}).items()
    }
    reports = {name: dt.measure_overlap(step) for name, step in steps.items()}

    found = {name: {figure: getattr(r, figure) for figure in FIGURES} | {"nvml": r.nvml} for name, r in reports.items()}
    origin = bench.provenance() | {
        "shape": str(shape),
        "nvml_sampling_cost": sampling_cost(bench, steps["domino_triton"]),
    }
    bench.record("timeline.json", origin | {"plans": found})
    if dist.get_rank() == 0:
        title = (
            f"{shape}, forward and backward. One rank of tp={bench.ranks.tp.size} on {origin['card']}, {origin['link']}"
        )
        draw({name: report.timeline for name, report in reports.items()}, title, bench.out / "timeline.png")


if __name__ == "__main__":
    main()
