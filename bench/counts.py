"""Counts the work in a steady step of each benchmark, on the simulated card. It writes counts.json.

For one rank it gives the arithmetic, the bytes of device memory moved, the launches, the host's
waits and the peak of memory, beside the least that the model needs. Nothing is tuned, checked or
timed. docs/counts.md has the method.
"""

import sys
from pathlib import Path

# Run as a file: bench/kernels.py must not shadow the `kernels` that transformers looks for.
if not __package__:
    sys.path[0] = str(Path(__file__).parents[1])

import argparse
import multiprocessing
import os
import warnings
from collections import Counter, defaultdict
from collections.abc import Mapping
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from statistics import fmean
from typing import Any, NamedTuple

from bench.results_file import RESULTS, commit, read, write
from tests import softcard

CARD = {
    "SOFTCARD_VALUES": "0",
    "DOMINO_TRITON_TUNE": "0",
    "DOMINO_TRITON_CHECK": "0",
    "MALLOC_MMAP_THRESHOLD_": "131072",  # Or a long capture leaves GiB of holes in the heap.
}
# Imported once, before each row is given a process of its own.
PRELOADED = ["bench.counts_steps", "torch._dynamo", "triton.experimental.gluon"]


class Counts(NamedTuple):
    figures: dict[str, Any]  # of one step, or the mean of several
    lines: dict[tuple[str, str], Counter]  # a `Tally`'s, over all the counted steps


def count(row: Any) -> Counts:
    """Takes a `Counted` row's steps in this process, which has the card and no process group."""
    import torch

    from bench import harness
    from tests.softcard import rehearsal, tally, work

    warnings.filterwarnings("ignore", "skipped an optimizer step")  # The gradients are junk.
    rehearsal.choose_real_tokens()
    bench = None
    if row.link is not None:
        bench = harness.Bench(harness.parser(None).parse_args(["--link", row.link]), row.tp, row.dp)
    with tally.counting() as found:
        run = row.build(bench, row.shape, **row.options)
        for take in run.warm_up:
            take()
        found.clear()
        warm_up_peak = torch.cuda.max_memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        waits_before = work.waits()
        for step in run.steps:
            step.take()
        waits = work.waits() - waits_before

    total = found.total()
    replays = found.by_name().get(tally.GRAPH, Counter())["launched"]
    least = [run.least_of(step, row.tp, row.dp) for step in run.steps]
    steps = len(run.steps)
    tokens = [tokens for step in run.steps for tokens in step.tokens]
    figures = {
        "steps": steps,
        "tokens": round(sum(sum(each.documents) for each in tokens) / steps),
        "labelled": round(sum(each.labelled for each in tokens) / steps),
        "flops": (total["flops"] + total["fp8_flops"]) // steps,
        "fp8_flops": total["fp8_flops"] // steps,
        "least_flops": round(fmean(each.flops for each in least)),
        "bytes": total["bytes"] // steps,
        "least_bytes": round(fmean(each.bytes for each in least)),
        "replays": round(replays / steps, 2),
        "replayed_kernels": round(total["replayed"] / steps, 2),
        "launches": round((total["launched"] - replays) / steps, 2),
        "waits": round(waits / steps, 2),
        "captures": len(found.captures),
        # A graph's pool counts as reserved, but as allocated only while it is captured.
        "peak_reserved": torch.cuda.max_memory_reserved(),
        "peak_allocated": max(warm_up_peak, torch.cuda.max_memory_allocated()),
        "least_memory": round(max(each.memory for each in least)),
    }
    return Counts(figures, dict(found.lines))


def listing(counts: Counts, with_callers: bool) -> str:
    """Shows where a step's work comes from, the most bytes first."""
    lines: dict[str, Counter] = defaultdict(Counter)
    for (name, caller), line in counts.lines.items():
        lines[f"{name} ({caller})" if with_callers else name] += line
    columns = {
        "launched": ("launched", 1),
        "replayed": ("replayed", 1),
        "GFLOP": ("flops", 1e9),
        "in fp8": ("fp8_flops", 1e9),
        "MB": ("bytes", 1e6),
    }
    shown = ["".join(f"{title:>12}" for title in columns)]
    steps = counts.figures["steps"]
    for label in sorted(lines, key=lambda label: (-lines[label]["bytes"], label)):
        values = [lines[label][field] / unit / steps for field, unit in columns.values()]
        cells = [f"{value:12,.1f}" if value else " " * 12 for value in values]
        shown.append(f"{''.join(cells)}  {label}")
    return "\n".join(shown)


def _in_a_new_process(row: Any) -> Counts:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
        return process.submit(count, row).result()


def _record(path: Path, name: str, rows: Mapping[str, Any], figures: dict[str, Any]) -> None:
    row = rows[name]
    result = {"step": row.title, "shape": str(row.shape), "tp": row.tp, "dp": row.dp}
    result |= {"card": "simulated card", "commit": commit()}
    result |= {package: version(package) for package in ("torch", "triton")}
    held = read(path).get("rows", {}) | {name: result | figures}
    write(path, {"simulated": True, "rows": {key: held[key] for key in rows if key in held}})


def main() -> None:
    if not softcard.active() or not CARD.items() <= os.environ.items():
        environment = softcard.environment(**CARD, CUDA_VISIBLE_DEVICES=None)
        os.execve(sys.executable, sys.orig_argv, environment)
    for module in PRELOADED:
        __import__(module)
    from bench.counts_steps import ROWS

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--by-kernel", action="store_true", help="list each kernel's share")
    parser.add_argument(
        "--by-caller",
        action="store_true",
        help="the same, apart for each line that launches it",
    )
    parser.add_argument("--out", type=Path, default=RESULTS, help="the folder for counts.json")
    given = parser.parse_args()
    for name in given.rows:
        counts = _in_a_new_process(ROWS[name])
        print(name, counts.figures, flush=True)
        if given.by_kernel or given.by_caller:
            print(listing(counts, given.by_caller), flush=True)
        _record(given.out / "counts.json", name, ROWS, counts.figures)


if __name__ == "__main__":
    main()
