"""Writes the tables of docs/performance.md and the README from bench/results. With --check it only compares.

A table lies between `<!-- table: NAME -->` and `<!-- end -->`, and NAME is one of `TABLES`.
"""

import argparse
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

if (
    not __package__
):  # Run as a file: bench/kernels.py must not shadow the `kernels` that transformers looks for.
    sys.path[0] = str(Path(__file__).parents[1])

from bench.results_file import RESULTS, ROOT, read

PAGES = (ROOT / "README.md", ROOT / "docs" / "performance.md")
MARKED = re.compile(r"(<!-- table: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
RATIOS = {
    "over_megatron": "over Megatron-Core",
    "over_pytorch": "over PyTorch TP + torch.compile",
    "over_domino": "over released Domino's plan",
    "of_optimum": "as a share of Megatron's plan with no communication",
    "fp8_over_megatron": "in fp8, over Megatron-Core in bf16",
    "fp8_over_torchao": "in fp8, over PyTorch TP + torchao's fp8 + torch.compile",
}
PEERS = {  # of nvls.json
    "over_megatron": "Megatron-Core",
    "over_domino": "released Domino's plan",
    "of_optimum": "Megatron's plan, no communication",
}
MODELS = ("llama3-8b", "gpt3-13b", "llama3-70b")
Results = dict[str, Any]


def _all(runs: Iterable[Results], key: str) -> str:
    return ", ".join(sorted({str(run[key]) for run in runs}))


def _lines(lines: Sequence[Sequence[str]]) -> str:
    ruled = [lines[0], ["---"] * len(lines[0]), *lines[1:]]
    return "".join(
        f"| {' | '.join(cell.replace('|', '&#124;') for cell in line)} |\n" for line in ruled
    )


def _table(
    runs: Sequence[Results], what: str, columns: Iterable[str], rows: Iterable[Sequence[str]]
) -> str:
    """The corner names the card and the link, so that no figure stands without them."""
    return _lines([[f"{what}; {_all(runs, 'card')}, {_all(runs, 'link')}", *columns], *rows])


def _origin(runs: Sequence[Results]) -> str:
    versions = sorted(
        {f"{name} {version}" for run in runs for name, version in run["versions"].items()}
    )
    return f"\nOne rank of {_all(runs, 'ranks')}, at commit {_all(runs, 'commit')}, with {', '.join(versions)}.\n"


def _nvls_ratios(step: Results, nvls: Results) -> tuple[list[Results], dict[str, float]]:
    """The runs and their ratios: step.json's, or until it has any, those of the times in nvls.json."""
    if runs := [run for model in MODELS if (run := step["layers"].get(f"{model}.nvls"))]:
        return runs, {
            key.replace(".nvls", ""): value
            for key, value in step["headline"].items()
            if ".nvls" in key
        }
    ratios = {
        f"{model}.{key}": fmean(times[peer]) / fmean(times["ours"])
        for model, times in nvls["ms"].items()
        for key, peer in PEERS.items()
    }
    return [nvls], ratios


def speed(step: Results, nvls: Results) -> str:
    """A ratio that no model has is left out."""
    ring = [step["layers"][model] for model in MODELS], step["headline"]
    rows = []
    for link, (runs, ratios) in {"NVLS": _nvls_ratios(step, nvls), "ring": ring}.items():
        for key, label in RATIOS.items():
            found = [ratios.get(f"{model}.{key}") for model in MODELS]
            if any(found):
                cells = [f"{ratio:.2f}" if ratio else "not measured" for ratio in found]
                rows.append(
                    [
                        label,
                        *cells,
                        link,
                        _all(runs, "card").removeprefix("NVIDIA "),
                        _all(runs, "commit"),
                    ]
                )
    return _lines([["speed of a few layers", *MODELS, "emulated link", "card", "commit"], *rows])


def _layers(step: Results) -> dict[str, Results]:
    """On NVLS, or until that has been measured, on the ring."""
    nvls = {model: run for model in MODELS if (run := step["layers"].get(f"{model}.nvls"))}
    return nvls or {model: step["layers"][model] for model in MODELS}


def arms(step: Results) -> str:
    def cell(arm: Results | None) -> str:
        if arm is None:
            return "not measured"
        return f"{arm['ms']:.1f} ({arm['spread']:.1%})" + (
            f" / {arm['peak_gib']:.1f}" if arm["peak_gib"] else ""
        )

    runs = list(_layers(step).values())
    rows = [[name, *(cell(run["arms"].get(name)) for run in runs)] for name in runs[0]["arms"]]
    rows.append(["our tuned plan", *(f"`{run['plan']}`" for run in runs)])
    rows.append(
        ["seconds to tune, with kernels compiled", *(f"{run['first_steps_s']:.0f}" for run in runs)]
    )
    return _table(runs, "ms (spread) / peak GiB", (run["shape"] for run in runs), rows) + _origin(
        runs
    )


def profile(step: Results) -> str:
    lines = {
        "collectives": ("ours", "collective_ms"),
        "of those, exposed": ("ours", "exposed_ms"),
        "our compute lanes are busy": ("ours", "compute_ms"),
        "those of Megatron's plan with no communication": (
            "Megatron's plan, no communication",
            "compute_ms",
        ),
    }
    runs = list(_layers(step).values())
    rows = [
        [label, *(f"{run['profile'][arm][key]:.1f}" for run in runs)]
        for label, (arm, key) in lines.items()
    ]
    return _table(runs, "ms of one profiled replay", _layers(step), rows)


def recompute(step: Results) -> str:
    rows = [
        [f'`"{mode}"`', f"{run['ms']:.1f}", f"{run['peak_gib']:.1f}"]
        for mode, run in step["recompute"].items()
    ]
    return _table(
        runs := list(step["recompute"].values()), "`recompute=`", ["ms", "peak GiB"], rows
    ) + _origin(runs)


def gradients(accuracy: Results) -> str:
    runs, columns = (
        accuracy["gradients"],
        ["ours", "torchao, row-wise", "ratio", "worst tensor's ratio"],
    )
    keys = {"ours": ".3f", "torchao": ".3f", "ratio": ".2f", "worst_ratio": ".2f"}
    rows = [
        [name, *(format(run[key], form) for key, form in keys.items())]
        for name, run in runs.items()
    ]
    card, commit, peer, hidden, tokens = (
        _all(runs.values(), key)
        for key in ("card", "commit", "torchao_version", "hidden", "tokens")
    )
    table = _lines([[f"relative error of fp8 gradients, by outliers; {card}", *columns], *rows])
    return f"{table}\nHidden size {hidden} and {tokens} tokens, at commit {commit}, with torchao {peer}.\n"


def losses(accuracy: Results) -> str:
    runs = accuracy["loss"]
    rows = [
        [name, *(f"{run[key]:.3f}" for key in ("bf16", "fp8", "ratio"))]
        for name, run in runs.items()
    ]
    rows.append(["mean", "", "", f"{accuracy['headline']['fp8.loss_over_bf16']:.3f}"])
    card, commit, steps = (_all(runs.values(), key) for key in ("card", "commit", "steps"))
    return (
        _lines([[f"loss after {steps} steps; {card}", "bf16", "fp8", "ratio"], *rows])
        + f"\nAt commit {commit}.\n"
    )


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

    columns = [
        "ms",
        "collective time hidden",
        "tensor activity",
        "SM activity",
        "clock, MHz",
        "NVML agrees",
    ]
    table = _table(
        [timeline], timeline["shape"], columns, (row(*pair) for pair in timeline["plans"].items())
    )
    cost = f"Sampling NVML changed the step's time by {timeline['nvml_sampling_cost']:+.1%}.\n"
    return table + _origin([timeline]) + cost


def stages(ablation: Results) -> str:
    shapes = ablation["of_optimum"]
    rows = [
        [stage, *(f"{each[stage]:.2f}" for each in shapes.values())]
        for stage in next(iter(shapes.values()))
    ]
    table = _table([ablation], "share of the speed with no communication", shapes, rows)
    return table + _origin([ablation])


TABLES: dict[str, tuple[str, Callable[..., str]]] = {
    "speed": ("step.json nvls.json", speed),
    "arms": ("step.json", arms),
    "profile": ("step.json", profile),
    "recompute": ("step.json", recompute),
    "gradients": ("accuracy.json", gradients),
    "losses": ("accuracy.json", losses),
    "overlap": ("timeline.json", overlap),
    "stages": ("ablation.json", stages),
}


def filled(page: str, folder: Path = RESULTS) -> str:
    def fill(match: re.Match[str]) -> str:
        files, make = TABLES[match[2]]
        return f"{match[1]}{make(*(read(folder / file) for file in files.split()))}{match[3]}"

    return MARKED.sub(fill, page)


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument(
        "--check", action="store_true", help="change nothing, and fail if a table is out of date"
    )
    check = options.parse_args().check
    for path in PAGES:
        if (new := filled(old := path.read_text("utf-8"))) != old:
            if check:
                raise SystemExit(
                    f"{path.relative_to(ROOT)} differs from bench/results; run `python bench/tables.py`"
                )
            path.write_text(new, "utf-8")


if __name__ == "__main__":
    main()
