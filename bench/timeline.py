"""Draws the blocking plan, released Domino's and ours on one time axis, with NVML's figures."""

import sys
from pathlib import Path

# Run as a file: bench/kernels.py must not shadow the `kernels` that transformers looks for.
if not __package__:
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
    """Returns the fraction that NVML adds to a step, sampling as `domino-triton train` does."""
    step()
    plain = 0.0
    sampled = 0.0
    for _ in range(2):
        plain += bench.sustained_ms(step, window_ms=700)
        with Sampler(bench.device, window=1.0, period=0.25):
            sampled += bench.sustained_ms(step, window_ms=700)
    return sampled / plain - 1


def slow_the_link(bench: Bench, shape: Shape) -> None:
    """Delays a CPU's collectives to match its compute, as `domino-triton overlap` does."""
    layers = Layers(bench, shape, None)
    tp = bench.ranks.tp
    own_ms = min(cpu_timeline(layers).compute_ms for _ in range(3))
    compute_ms = tp.broadcast(torch.tensor(own_ms)).item()
    link = link_near(compute_ms, 4 * shape.layers * layers.x.nbytes)
    bench.ranks = replace(bench.ranks, tp=Delayed(tp.group, link))
    bench.link_name = f"emulated link: {link.name}"


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--shape", choices=SHAPES, default="llama3-8b")
    options.add_argument("--layers", type=int, default=4)
    given = options.parse_args()
    bench = Bench(given, tp=2 if given.small else 8)
    shape = Shape("tiny", 0, 16, 128) if given.small else SHAPES[given.shape]
    shape = replace(shape, layers=given.layers)
    if not bench.gpu:
        slow_the_link(bench, shape)
    plans = reference_plans(bench) | {"domino_triton": None}
    steps = {
        name: bench.captured(Layers(bench, shape, plan), shared=False)
        for name, plan in plans.items()
    }
    reports = {name: dt.measure_overlap(step) for name, step in steps.items()}

    found = {
        name: {figure: getattr(report, figure) for figure in FIGURES} | {"nvml": report.nvml}
        for name, report in reports.items()
    }
    origin = bench.provenance()
    cost = sampling_cost(bench, steps["domino_triton"]) if bench.gpu else None
    results = {"shape": str(shape), "plans": found, "nvml_sampling_cost": cost}
    bench.record("timeline.json", origin | results)
    if dist.get_rank() == 0:
        where = f"One rank of tp={bench.ranks.tp.size} on {origin['card']}, {origin['link']}"
        timelines = {name: report.timeline for name, report in reports.items()}
        draw(timelines, f"{shape}, forward and backward. {where}", bench.out / "timeline.png")


if __name__ == "__main__":
    main()
