"""Fits a link preset to the group that torchrun starts, and writes link.json for `--link`.

Without torchrun it times the emulated link instead, and reports how far that is from its preset.
"""

import sys
from pathlib import Path

# Run as a file: bench/kernels.py must not shadow the `kernels` that transformers looks for.
if not __package__:
    sys.path[0] = str(Path(__file__).parents[1])

from functools import partial

import torch
import torch.distributed as dist

from bench.harness import Bench, parser
from domino_triton.profiling.tracing import trace
from domino_triton.scheduler.collectives import emulating
from domino_triton.scheduler.links import KINDS, PRESETS, Link, fit_cost


def seconds(bench: Bench, kind: str, size: int) -> float:
    """Times one collective of `size` bytes, in a graph of ten."""
    tp = bench.ranks.tp
    full = torch.zeros(tp.size, size // 2 // tp.size, dtype=torch.bfloat16, device=bench.device)

    def ten_times() -> torch.Tensor:
        results = [getattr(tp, kind)(full) for _ in range(10)]
        return results[-1][0, :1]

    step = bench.captured(ten_times, shared=False)
    return bench.in_turns({kind: step}, window_ms=10)[kind]["ms"] / 1e4


def held_sms(bench: Bench) -> int:
    """Returns how many SMs an all-reduce holds. NCCL runs one block on each."""
    if not bench.gpu:
        return 1
    events = trace(partial(bench.ranks.tp.all_reduce, torch.zeros(2**24, device=bench.device)))
    kernels = [event for event in events if event.get("cat") == "kernel"]
    return max(each["args"]["grid"][0] for each in kernels if each["name"].startswith("nccl"))


def worst_relative_error(bench: Bench, link: Link, sizes: list[int]) -> float:
    with bench.over(link):
        errors = [
            seconds(bench, kind, size) / link.seconds(kind, size) - 1
            for kind in KINDS
            for size in sizes
        ]
    return max(errors, key=abs)


def main() -> None:
    bench = Bench(parser(__doc__).parse_args())
    sizes = [2**12, 2**24] if bench.small else [2**24, 2**26, 2**28]
    if emulating():
        links = [link for link in PRESETS.values() if link.sms]
        errors = {link.name: worst_relative_error(bench, link, sizes) for link in links}
        bench.record("emulation.json", bench.provenance() | {"worst_relative_error": errors})
        return
    costs = [fit_cost(sizes, [seconds(bench, kind, size) for size in sizes]) for kind in KINDS]
    hardware = f"{bench.ranks.tp.size} x {bench.provenance()['card']}"
    link = Link("fitted", held_sms(bench), *costs, hardware)
    if dist.get_rank() == 0:
        bench.out.mkdir(parents=True, exist_ok=True)
        link.save(bench.out / "link.json")
        print(link)


if __name__ == "__main__":
    main()
