"""Writes the tables of docs/performance.md and the README from bench/results. With --check it only compares.

A table lies between `<!-- table: NAME -->` and `<!-- end -->`, and NAME is one of `TABLES`.
"""

import argparse
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

if not __package__:  # Run as a file: bench/kernels.py must not shadow the `kernels` that transformers looks for.
    sys.path[0] = str(Path(__file__).parents[1])

from bench.results_file import RESULTS, ROOT, read

PAGES = (ROOT / "README.md", ROOT / "docs" / "performance.md")
MARKED = re.compile(r"(<!-- table: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
RATIOS = {
    "over_megatron": "over Megatron-Core",
    "over_pytorch": "over PyTorch TP + torch.compile",
    "over_domino": "over released Domino's plan",
    "of_optimum": "as a share of Megatron's plan with no communication",
}
Results = dict[str, Any]


def _table(results: Results, what: str, columns: Iterable[str], rows: Iterable[Sequence[str]]) -> str:
    """The corner names the card and the link, so that no figure stands without them."""
    head = [f"{what}; {results['card']}, {results['link']}", *columns]
    lines = [head, ["---"] * len(head), *rows]
    return "".join(f"| {' | '.join(cell.replace('|', '&#124;') for cell in line)} |\n" for line in lines)


def _origin(results: Results, commits: Iterable[str]) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in results["versions"].items())
    return f"\nOne rank of {results['ranks']}, at commit {', '.join(sorted(set(commits)))}, with {versions}.\n"


def speed(step: Results) -> str:
    shapes, ratios = list(step["layers"]), step["headline"]
    rows = [[label, *(f"{ratios[f'{shape}.{key}']:.2f}" for shape in shapes)] for key, label in RATIOS.items()]
    return _table(step, "speed of a few layers", shapes, rows)


def arms(step: Results) -> str:
    def cell(arm: Results) -> str:
        return f"{arm['ms']:.1f} ({arm['spread']:.1%})" + (f" / {arm['peak_gib']:.1f}" if arm["peak_gib"] else "")

    runs = list(step["layers"].values())
    rows = [[name, *(cell(run["arms"][name]) for run in runs)] for name in runs[0]["arms"]]
    rows.append(["our tuned plan", *(f"`{run['plan']}`" for run in runs)])
    rows.append(["seconds to tune, with kernels compiled", *(f"{run['first_steps_s']:.0f}" for run in runs)])
    table = _table(step, "ms (spread) / peak GiB", (run["shape"] for run in runs), rows)
    return table + _origin(step, (run["commit"] for run in runs))


def profile(step: Results) -> str:
    lines = {
        "collectives": ("ours", "collective_ms"),
        "of those, exposed": ("ours", "exposed_ms"),
        "our compute lanes are busy": ("ours", "compute_ms"),
        "those of Megatron's plan with no communication": ("Megatron's plan, no communication", "compute_ms"),
    }
    runs = step["layers"].values()
    rows = [[label, *(f"{run['profile'][arm][key]:.1f}" for run in runs)] for label, (arm, key) in lines.items()]
    return _table(step, "ms of one profiled replay", step["layers"], rows)


def recompute(step: Results) -> str:
    modes = step["recompute"]
    rows = [[f'`"{mode}"`', f"{run['ms']:.1f}", f"{run['peak_gib']:.1f}"] for mode, run in modes.items()]
    return _table(step, "`recompute=`", ["ms", "peak GiB"], rows) + _origin(step, (r["commit"] for r in modes.values()))


def overlap(timeline: Results) -> str:
    def row(name: str, run: Results) -> list[str]:
        nvml = run["nvml"]
        activity = (f"{nvml[f'{unit}_activity_percent']:.0f}%" for unit in ("tensor", "sm"))
        agrees = {True: "yes", False: "no", None: "not available"}[nvml["agrees"]]
        return [
            name,
            f"{run['step_ms']:.1f}",
            f"{run['hidden_fraction']:.0%}",
            *activity,
            f"{nvml['sm_clock_mhz']:.0f}",
            agrees,
        ]

    columns = ["ms", "collective time hidden", "tensor activity", "SM activity", "clock, MHz", "NVML agrees"]
    table = _table(timeline, timeline["shape"], columns, (row(*pair) for pair in timeline["plans"].items()))
    cost = f"Sampling NVML changed the step's time by {timeline['nvml_sampling_cost']:+.1%}.\n"
    return table + _origin(timeline, [timeline["commit"]]) + cost


def stages(ablation: Results) -> str:
    shapes = ablation["of_optimum"]
    rows = [[stage, *(f"{each[stage]:.2f}" for each in shapes.values())] for stage in next(iter(shapes.values()))]
    table = _table(ablation, "share of the speed with no communication", shapes, rows)
    return table + _origin(ablation, [ablation["commit"]])


TABLES: dict[str, tuple[str, Callable[[Results], str]]] = {
    "speed": ("step.json", speed),
    "arms": ("step.json", arms),
    "profile": ("step.json", profile),
    "recompute": ("step.json", recompute),
    "overlap": ("timeline.json", overlap),
    "stages": ("ablation.json", stages),
}


def filled(page: str, folder: Path = RESULTS) -> str:
    def fill(match: re.Match[str]) -> str:
        file, make = TABLES[match[2]]
        return f"{match[1]}{make(read(folder / file))}{match[3]}"

    return MARKED.sub(fill, page)


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--check", action="store_true", help="change nothing, and fail if a table is out of date")
    check = options.parse_args().check
    for path in PAGES:
        if (new := filled(old := path.read_text("utf-8"))) != old:
            if check:
                raise SystemExit(f"{path.relative_to(ROOT)} differs from bench/results; run `python bench/tables.py`")
            path.write_text(new, "utf-8")


if __name__ == "__main__":
    main()
