"""Draws the blocking plan, released Domino's and ours on one time axis, and checks them against NVML."""

import sys
from pathlib import Path

if (
    not __package__
):  # Run as a file: bench/kernels.py must not shadow the `kernels` that transformers looks for.
    sys.path[0] = str(Path(__file__).parents[1])

from dataclasses import replace

import torch
import torch.distributed as dist

import domino_triton as dt
from bench.harness import Bench, Call, parser
from bench.workloads import SHAPES, Layers, Shape, reference_plans
from domino_triton.profiling.drawing import draw
from domino_triton.profiling.nvml import Sampler
from domino_triton.profiling.report import FIGURES
from domino_triton.profiling.tracing import cpu_timeline
from domino_triton.scheduler.links import Delayed, link_near


def sampling_cost(bench: Bench, step: Call) -> float:
    """As a share of the step, sampling as `domino-triton train` does."""
    step()
    plain = sampled = 0.0
    for _ in range(2):
        plain += bench.sustained_ms(step, window_ms=700)
        with Sampler(bench.device, window=1.0, period=0.25):
            sampled += bench.sustained_ms(step, window_ms=700)
    return sampled / plain - 1


def slow_the_link(bench: Bench, shape: Shape) -> None:
    """On a CPU, as `domino-triton overlap` does."""
    layers, tp = Layers(bench, shape, None), bench.ranks.tp
    compute_ms = tp.broadcast(
        torch.tensor(min(cpu_timeline(layers).compute_ms for _ in range(3)))
    ).item()
    link = link_near(compute_ms, 4 * shape.layers * layers.x.nbytes)
    bench.ranks = replace(bench.ranks, tp=Delayed(tp.group, link))
    bench.link_name = f"emulated link: {link.name}"


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--shape", choices=SHAPES, default="llama3-8b")
    options.add_argument("--layers", type=int, default=4)
    given = options.parse_args()
    bench = Bench(given, tp=2 if given.small else 8)
    shape = replace(
        Shape("tiny", 0, 16, 128) if given.small else SHAPES[given.shape], layers=given.layers
    )
    if not bench.gpu:
        slow_the_link(bench, shape)
    plans = reference_plans(bench) | {"domino_triton": None}
    steps = {
        name: bench.captured(Layers(bench, shape, plan), shared=False)
        for name, plan in plans.items()
    }
    reports = {name: dt.measure_overlap(step) for name, step in steps.items()}

    found = {
        name: {figure: getattr(r, figure) for figure in FIGURES} | {"nvml": r.nvml}
        for name, r in reports.items()
    }
    origin, cost = (
        bench.provenance(),
        sampling_cost(bench, steps["domino_triton"]) if bench.gpu else None,
    )
    bench.record(
        "timeline.json", origin | {"shape": str(shape), "plans": found, "nvml_sampling_cost": cost}
    )
    if dist.get_rank() == 0:
        where = f"One rank of tp={bench.ranks.tp.size} on {origin['card']}, {origin['link']}"
        timelines = {name: report.timeline for name, report in reports.items()}
        draw(timelines, f"{shape}, forward and backward. {where}", bench.out / "timeline.png")


if __name__ == "__main__":
    main()
