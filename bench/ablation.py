"""Adds one technique at a time to the blocking plan, and plots each as a share of the optimum (Domino's Figure 10)."""

import sys
from pathlib import Path

if (
    not __package__
):  # Run as a file: bench/kernels.py must not shadow the `kernels` that transformers looks for.
    sys.path[0] = str(Path(__file__).parents[1])

from dataclasses import replace

from matplotlib.figure import Figure

from bench.harness import Bench, Call, parser
from bench.workloads import SHAPES, Layers, Shape, on_vendor
from domino_triton.kernels import cards
from domino_triton.planning.overlap import BLOCKING
from domino_triton.scheduler.collectives import emulating
from domino_triton.scheduler.links import PRESETS


def shares(bench: Bench, shape: Shape, captured: bool) -> dict[str, float]:
    """The optimum is the blocking plan, in a graph, with no communication."""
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
    plan, arms = on_vendor(bench, BLOCKING), dict[str, Call]()
    for name, change in changes.items():
        layers = Layers(bench, shape, plan := replace(plan, **change))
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
    for axes, (name, found) in zip(
        figure.subplots(1, len(results), sharey=True, squeeze=False)[0],
        results.items(),
        strict=True,
    ):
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
    given, results = options.parse_args(), {}
    bench = Bench(given)
    if not emulating():
        raise SystemExit("the optimum needs the emulated link; run this without torchrun")
    for name in given.shapes:
        results[name] = shares(bench, SHAPES[name].on(bench), given.captured)
        bench.forget_arms()
    stem = "ablation-captured" if given.captured else "ablation"
    bench.record(f"{stem}.json", (origin := bench.provenance()) | {"of_optimum": results})
    plot(results, f"One rank of 8 on {origin['card']}, {origin['link']}", bench.out / f"{stem}.png")


if __name__ == "__main__":
    main()
