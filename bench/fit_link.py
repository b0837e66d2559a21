"""Fits a link preset to the group that torchrun starts, and writes link.json for `--link`.

Without torchrun it times the emulated link instead, and reports how far that is from its stated times.
"""

import sys
from pathlib import Path

if (
    not __package__
):  # Run as a file: bench/kernels.py must not shadow the `kernels` that transformers looks for.
    sys.path[0] = str(Path(__file__).parents[1])

from functools import partial

import torch
import torch.distributed as dist

from bench.harness import Bench, parser
from domino_triton.profiling.tracing import trace
from domino_triton.scheduler.collectives import emulating
from domino_triton.scheduler.links import KINDS, PRESETS, Link, fit_cost


def seconds(bench: Bench, kind: str, size: int) -> float:
    tp = bench.ranks.tp
    full = torch.zeros(tp.size, size // 2 // tp.size, dtype=torch.bfloat16, device=bench.device)
    step = bench.captured(
        lambda: [getattr(tp, kind)(full) for _ in range(10)][-1][0, :1], shared=False
    )
    return bench.in_turns({kind: step}, window_ms=10)[kind]["ms"] / 1e4


def held_sms(bench: Bench) -> int:
    """NCCL runs one block an SM."""
    if not bench.gpu:
        return 1
    events = trace(partial(bench.ranks.tp.all_reduce, torch.zeros(2**24, device=bench.device)))
    return max(
        e["args"]["grid"][0]
        for e in events
        if e.get("cat") == "kernel" and e["name"].startswith("nccl")
    )


def main() -> None:
    bench = Bench(parser(__doc__).parse_args())
    sizes = [2**12, 2**24] if bench.small else [2**24, 2**26, 2**28]
    if emulating():
        errors = {}
        for link in (link for link in PRESETS.values() if link.sms):
            with bench.over(link):
                errors[link.name] = max(
                    (seconds(bench, k, n) / link.seconds(k, n) - 1 for k in KINDS for n in sizes),
                    key=abs,
                )
        bench.record("emulation.json", bench.provenance() | {"worst_relative_error": errors})
        return
    costs = [fit_cost(sizes, [seconds(bench, kind, size) for size in sizes]) for kind in KINDS]
    link = Link(
        "fitted", held_sms(bench), *costs, f"{bench.ranks.tp.size} x {bench.provenance()['card']}"
    )
    if dist.get_rank() == 0:
        bench.out.mkdir(parents=True, exist_ok=True)
        link.save(bench.out / "link.json")
        print(link)


if __name__ == "__main__":
    main()
