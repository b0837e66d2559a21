"""Writes the tables of the README and docs/ from bench/results.

A table lies between `<!-- table: NAME -->` and `<!-- end -->`, and NAME is one of `TABLES`. Tables
show only what has been measured: a row without figures is left out, and a missing figure is blank.
"""

import argparse
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

# Run as a file, bench/kernels.py would shadow the `kernels` that transformers looks for.
if not __package__:
    sys.path[0] = str(Path(__file__).parents[1])

from bench.results_file import RESULTS, ROOT, read

PAGES = (ROOT / "README.md", ROOT / "docs" / "performance.md", ROOT / "docs" / "counts.md")
MARKED = re.compile(r"(<!-- table: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
MODELS = ("llama3-8b", "gpt3-13b", "llama3-70b")
# The labels of the ratios in step.json's headline.
RATIOS = {
    "over_megatron": "Megatron-Core",
    "over_pytorch": "PyTorch TP + torch.compile",
    "over_domino": "released Domino's plan",
    "of_optimum": "Megatron's plan, no communication",
    "fp8_over_megatron": "Megatron-Core in bf16, with ours in fp8",
    "fp8_over_torchao": "PyTorch TP + torchao + torch.compile, both in fp8",
}
Results = dict[str, Any]


def _values(runs: Iterable[Results], key: str) -> str:
    """Lists the distinct values that the runs have for `key`."""
    return ", ".join(sorted({str(run[key]) for run in runs}))


def _markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def line(cells: Sequence[str]) -> str:
        escaped = [cell.replace("|", "&#124;") for cell in cells]
        return f"| {' | '.join(escaped)} |\n"

    rule = "|" + "---|" * len(header) + "\n"
    return line(header) + rule + "".join(map(line, rows))


def _timings(
    runs: Sequence[Results],
    header: Sequence[str],
    rows: Iterable[Sequence[str]],
) -> str:
    """Returns a table with a caption, so that no timing stands without its GPU, link and commit."""
    versions = {f"{name} {version}" for run in runs for name, version in run["versions"].items()}
    caption = (
        f"{_values(runs, 'card')}, one rank of {_values(runs, 'ranks')}, {_values(runs, 'link')}, "
        f"commit {_values(runs, 'commit')}, {', '.join(sorted(versions))}."
    )
    return f"{_markdown(header, rows)}\n{caption}\n"


def _nvls_runs(step: Results) -> dict[str, Results]:
    """Returns step.json's runs over NVLS, by model."""
    layers = step["layers"]
    return {model: layers[f"{model}.nvls"] for model in MODELS if f"{model}.nvls" in layers}


def _layer_runs(step: Results) -> dict[str, Results]:
    """Returns the runs by model: over NVLS if step.json has any, and otherwise over the ring."""
    return _nvls_runs(step) or {model: step["layers"][model] for model in MODELS}


def _nvls_ratios(step: Results, nvls: Results) -> tuple[list[Results], dict[str, float]]:
    """Returns the NVLS runs and their ratios: step.json's if it has any, else nvls.json's."""
    runs = list(_nvls_runs(step).values())
    ratios = {}
    if runs:
        for key, ratio in step["headline"].items():
            if ".nvls" in key:
                ratios[key.replace(".nvls", "")] = ratio
        return runs, ratios
    for model, times in nvls["ms"].items():
        for key, label in RATIOS.items():
            if label in times:
                ratios[f"{model}.{key}"] = fmean(times[label]) / fmean(times["ours"])
    return [nvls], ratios


def _ratio_table(runs: Sequence[Results], ratios: dict[str, float]) -> str:
    rows = []
    for key, label in RATIOS.items():
        found = [ratios.get(f"{model}.{key}") for model in MODELS]
        if any(found):
            cells = [f"{ratio:.2f}" if ratio else "" for ratio in found]
            rows.append([label, *cells])
    return _timings(runs, ["Our speed relative to", *MODELS], rows)


def headline(step: Results, nvls: Results) -> str:
    return _ratio_table(*_nvls_ratios(step, nvls))


def ring(step: Results) -> str:
    return _ratio_table([step["layers"][model] for model in MODELS], step["headline"])


def arms(step: Results) -> str:
    def cell(arm: Results | None) -> str:
        if arm is None:
            return ""
        time = f"{arm['ms']:.1f} ({arm['spread']:.1%})"
        return f"{time} / {arm['peak_gib']:.1f}" if arm["peak_gib"] else time

    runs = list(_layer_runs(step).values())
    names = dict.fromkeys(name for run in runs for name in run["arms"])
    rows = []
    for name in names:
        cells = [cell(run["arms"].get(name)) for run in runs]
        rows.append([name, *cells])
    plans = [f"`{run['plan']}`" for run in runs]
    rows.append(["our tuned plan", *plans])
    seconds = [f"{run['first_steps_s']:.0f}" for run in runs]
    rows.append(["seconds of the first steps", *seconds])
    shapes = [run["shape"] for run in runs]
    return _timings(runs, ["ms (spread) / peak GiB", *shapes], rows)


def profile(step: Results) -> str:
    """It follows `arms` on the page, and shares that table's caption."""
    lines = {
        "collectives": ("ours", "collective_ms"),
        "of those, exposed": ("ours", "exposed_ms"),
        "our compute": ("ours", "compute_ms"),
        "Megatron's plan's compute, no communication": (RATIOS["of_optimum"], "compute_ms"),
    }
    runs = _layer_runs(step)
    rows = []
    for label, (arm, key) in lines.items():
        cells = [f"{run['profile'][arm][key]:.1f}" for run in runs.values()]
        rows.append([label, *cells])
    return _markdown(["ms of one replay in those runs", *runs], rows)


def recompute(step: Results) -> str:
    runs = step["recompute"]
    rows = [
        [f'`"{mode}"`', f"{run['ms']:.1f}", f"{run['peak_gib']:.1f}"] for mode, run in runs.items()
    ]
    return _timings(list(runs.values()), ["`recompute=`", "ms", "Peak GiB"], rows)


def gradients(accuracy: Results) -> str:
    formats = {"ours": ".3f", "torchao": ".3f", "ratio": ".2f", "worst_ratio": ".2f"}
    rows = []
    for outliers, run in accuracy["gradients"].items():
        cells = [format(run[key], spec) for key, spec in formats.items()]
        rows.append([outliers, *cells])
    header = ["Outliers", "Our gradient error", "torchao's, row-wise", "Ratio", "Worst ratio"]
    runs = accuracy["gradients"].values()
    caption = (
        f"On {_values(runs, 'card')}, hidden size {_values(runs, 'hidden')}, "
        f"{_values(runs, 'tokens')} tokens, commit {_values(runs, 'commit')}, "
        f"torchao {_values(runs, 'torchao_version')}."
    )
    return f"{_markdown(header, rows)}\n{caption}\n"


def losses(accuracy: Results) -> str:
    rows = []
    for seed, run in accuracy["loss"].items():
        cells = [f"{run[key]:.3f}" for key in ("bf16", "fp8", "ratio")]
        rows.append([seed, *cells])
    rows.append(["mean", "", "", f"{accuracy['headline']['fp8.loss_over_bf16']:.3f}"])
    runs = accuracy["loss"].values()
    header = [f"Loss after {_values(runs, 'steps')} steps", "bf16", "fp8", "Ratio"]
    caption = f"On {_values(runs, 'card')}, commit {_values(runs, 'commit')}."
    return f"{_markdown(header, rows)}\n{caption}\n"


def partial_sums(accuracy: Results) -> str:
    """Each cell has the error with bf16 sums, and then with fp8 ones."""

    def cell(errors: Results, spec: str, suffix: str = "") -> str:
        return " / ".join(format(errors[kind + suffix], spec) for kind in ("bf16", "fp8"))

    sums = accuracy["partial_sums"]
    runs = accuracy["partial_sums_in_a_model"]
    rows = [
        [
            tp,
            cell(sums[tp], ".2%"),
            cell(sums[f"{tp}, outliers"], ".2%"),
            cell(run, "+.4f", "_loss_change"),
            cell(run, ".1%", "_gradient_error"),
        ]
        for tp, run in runs.items()
    ]
    header = ["bf16 / fp8", "Error of a sum", "With outliers", "Change in loss", "Gradient error"]
    caption = (
        f"{_values(runs.values(), 'model')} on {_values(runs.values(), 'tokens')} tokens, with a "
        f"loss of {_values(runs.values(), 'fp32_loss')} in fp32. "
        f"On {_values(runs.values(), 'card')}, commit {_values(runs.values(), 'commit')}."
    )
    return f"{_markdown(header, rows)}\n{caption}\n"


def overlap(timeline: Results) -> str:
    def counter(value: float | str, unit: str = "") -> str:
        """A counter that the card lacks is a text that says so."""
        return "" if isinstance(value, str) else f"{value:.0f}{unit}"

    def row(name: str, run: Results) -> list[str]:
        nvml = run["nvml"]
        return [
            name,
            f"{run['step_ms']:.1f}",
            f"{run['hidden_fraction']:.0%}",
            counter(nvml["tensor_activity_percent"], "%"),
            counter(nvml["sm_activity_percent"], "%"),
            counter(nvml["sm_clock_mhz"]),
            {True: "yes", False: "no", None: ""}[nvml["agrees"]],
        ]

    columns = ["ms", "Hidden", "Tensor activity", "SM activity", "MHz", "NVML agrees"]
    rows = [row(name, run) for name, run in timeline["plans"].items()]
    table = _timings([timeline], [timeline["shape"], *columns], rows)
    cost = timeline["nvml_sampling_cost"]
    return f"{table}Sampling NVML changed the step's time by {cost:+.1%}.\n"


def stages(ablation: Results) -> str:
    shapes = ablation["of_optimum"]
    rows = []
    for stage in next(iter(shapes.values())):
        cells = [f"{ratios[stage]:.2f}" for ratios in shapes.values()]
        rows.append([stage, *cells])
    return _timings([ablation], ["Speed relative to no communication", *shapes], rows)


def fits(results: Results) -> str:
    jobs = [job for job in results["jobs"].values() if job["ran"]]
    rows = [
        [
            job["job"],
            f"{job['cards']} x {job['card_gib']:g} GiB",
            f"`{job['layout']}`",
            f"{job['peak_gib']:.1f}",
            f"{job['dry_run_gib']:.1f}",
            f"{job['reserved_gib']:.1f}",
            f"{job['dry_run_host_gib']:.0f}",
        ]
        for job in jobs
    ]
    header = [
        "Job",
        "Cards",
        "Layout",
        "Peak GiB",
        "`--dry-run`",
        "Reserved",
        "Host GiB, estimated",
    ]
    caption = (
        f"One rank on the simulated GPU, commit {_values(jobs, 'commit')}, "
        f"torch {_values(jobs, 'torch')}, triton {_values(jobs, 'triton')}."
    )
    return f"{_markdown(header, rows)}\n{caption}\n"


def counts(results: Results) -> str:
    def beside(run: Results, key: str, least: str, unit: float, spec: str) -> str:
        return f"{run[key] / unit:{spec}} / {run[least] / unit:{spec}}"

    def row(name: str, run: Results) -> list[str]:
        ranks = [f"{group}={run[group]}" for group in ("tp", "dp") if run[group] > 1]
        return [
            f"`{name}`",
            ", ".join([run["step"], *ranks]),
            f"{run['tokens']:,}",
            beside(run, "flops", "least_flops", 1e12, ".1f"),
            f"{run['fp8_flops'] / run['flops']:.0%}" if run["fp8_flops"] else "",
            beside(run, "bytes", "least_bytes", 1e9, ".0f"),
            f"{run['replays']:g} of {run['replayed_kernels']:,.0f}",
            f"{run['launches']:,.0f}",
            f"{run['waits']:g}",
            beside(run, "peak_reserved", "least_memory", 2**30, ".1f"),
        ]

    header = ["`--rows`", "Step", "Tokens", "TFLOP / least", "In fp8", "GB moved / least"]
    header += ["Replays, of kernels", "Other launches", "Waits", "Peak GiB / least"]
    runs = results["rows"]
    caption = (
        f"One rank on the simulated GPU, commit {_values(runs.values(), 'commit')}, "
        f"torch {_values(runs.values(), 'torch')}, triton {_values(runs.values(), 'triton')}."
    )
    return f"{_markdown(header, [row(*pair) for pair in runs.items()])}\n{caption}\n"


def grpo(results: Results) -> str:
    def cell(figure: Results) -> str:
        return f"{figure['mean']:.2f} ± {figure['standard_error']:.2f}"

    rows = []
    for seed, run in results["runs"].items():
        cells = [cell(run[key]) for key in ("before", "after", "gain")]
        rows.append([seed, *cells, f"{run['after']['other_number']:.2f}", f"{run['seconds']:.0f}"])
    header = ["Held-out reward", "Before", "After", "Gain", "The smaller number, after", "Seconds"]
    runs = results["runs"].values()
    caption = (
        f"{_values(runs, 'model')} at tp={_values(runs, 'tp')}, {_values(runs, 'steps')} steps of "
        f"{_values(runs, 'completions_a_step')} completions, {_values(runs, 'held_out')} held-out "
        f"prompts. On {_values(runs, 'card')}, commit {_values(runs, 'commit')}."
    )
    return f"{_markdown(header, rows)}\n{caption}\n"


# By name: the function that writes a table, and the results files that it takes.
TABLES: dict[str, tuple[Callable[..., str], list[str]]] = {
    "headline": (headline, ["step.json", "nvls.json"]),
    "ring": (ring, ["step.json"]),
    "arms": (arms, ["step.json"]),
    "profile": (profile, ["step.json"]),
    "recompute": (recompute, ["step.json"]),
    "gradients": (gradients, ["accuracy.json"]),
    "losses": (losses, ["accuracy.json"]),
    "partial_sums": (partial_sums, ["accuracy.json"]),
    "overlap": (overlap, ["timeline.json"]),
    "fits": (fits, ["fits.json"]),
    "counts": (counts, ["counts.json"]),
    "grpo": (grpo, ["grpo.json"]),
    "stages": (stages, ["ablation.json"]),
}


def filled(page: str, folder: Path = RESULTS) -> str:
    """Returns the page with each of its tables written from the results in `folder`."""

    def fill(match: re.Match[str]) -> str:
        opening, name, closing = match.groups()
        write, files = TABLES[name]
        results = [read(folder / file) for file in files]
        return opening + write(*results) + closing

    return MARKED.sub(fill, page)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--check",
        action="store_true",
        help="change nothing, and fail if a table is out of date",
    )
    check = parser.parse_args().check
    for path in PAGES:
        old = path.read_text("utf-8")
        new = filled(old)
        if new == old:
            continue
        if check:
            name = path.relative_to(ROOT)
            raise SystemExit(f"{name} differs from bench/results; run `python bench/tables.py`")
        path.write_text(new, "utf-8")


if __name__ == "__main__":
    main()
