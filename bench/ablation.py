"""Adds one technique at a time to the blocking plan, as in Domino's Figure 10.

It plots the speed of each stage as a fraction of the optimum's.
"""

import sys
from pathlib import Path

# Run as a file: bench/kernels.py must not shadow the `kernels` that transformers looks for.
if not __package__:
    sys.path[0] = str(Path(__file__).parents[1])

from dataclasses import replace

from matplotlib.figure import Figure

from bench.harness import Bench, Call, parser
from bench.workloads import SHAPES, Layers, Shape, on_vendor
from domino_triton.kernels import cards
from domino_triton.planning.overlap import BLOCKING
from domino_triton.scheduler.collectives import emulating
from domino_triton.scheduler.links import PRESETS


def of_optimum(bench: Bench, shape: Shape, captured: bool) -> dict[str, float]:
    """Returns each stage's speed over that of the graphed blocking plan with no communication."""
    changes = {
        "blocking": {},
        "+ row split": {"chunks": 2},
        "+ column split": {"columns": 2},
        "+ sharded boundary": {"sharded": True},
        "+ fused kernels": {"kernels": "triton"} if bench.gpu else {},
        "+ SM budget": {"sms": cards.of(bench.device).sms - bench.link.sms} if bench.gpu else {},
        "+ streams": {"streams": True},
        "+ staggered": {"staggered": True},
    }
    plan = on_vendor(bench, BLOCKING)
    arms: dict[str, Call] = {}
    for name, change in changes.items():
        plan = replace(plan, **change)
        layers = Layers(bench, shape, plan)
        arms[name] = bench.captured(layers) if captured else layers
        arms[name]()
    if not captured:
        arms["+ graph"] = bench.captured(Layers(bench, shape, plan))
    arms["- column split"] = bench.captured(Layers(bench, shape, replace(plan, columns=1)))
    with bench.over(PRESETS["none"]):
        arms["optimum"] = bench.captured(Layers(bench, shape, on_vendor(bench, BLOCKING)))
    times = bench.in_turns(arms, window_ms=120)
    optimum = times.pop("optimum")["ms"]
    return {name: optimum / each["ms"] for name, each in times.items()}


def plot(results: dict[str, dict[str, float]], title: str, path: Path) -> None:
    figure = Figure(figsize=(11, 3.6), dpi=120, layout="constrained")
    (panels,) = figure.subplots(1, len(results), sharey=True, squeeze=False)
    for axes, (name, found) in zip(panels, results.items(), strict=True):
        bars = axes.barh(list(found), list(found.values()), color="#2f6fb5")
        axes.bar_label(bars, fmt="{:.0%}", padding=-28, color="white")
        axes.axvline(1, color="#555555", linestyle="--", linewidth=1)
        axes.set(title=name, xlabel="share of the optimum's speed", ylim=(len(found) - 0.4, -0.6))
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(title, x=0.01, ha="left", fontsize=11, parse_math=False)
    figure.savefig(path)


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    options.add_argument(
        "--captured",
        action="store_true",
        help="a graph at every stage, to leave the host's cost out",
    )
    given = options.parse_args()
    bench = Bench(given)
    if not emulating():
        raise SystemExit("the optimum needs the emulated link; run this without torchrun")
    results = {}
    for name in given.shapes:
        results[name] = of_optimum(bench, SHAPES[name].on(bench), given.captured)
        bench.forget_arms()
    stem = "ablation-captured" if given.captured else "ablation"
    origin = bench.provenance()
    bench.record(f"{stem}.json", origin | {"of_optimum": results})
    plot(results, f"One rank of 8 on {origin['card']}, {origin['link']}", bench.out / f"{stem}.png")


if __name__ == "__main__":
    main()
