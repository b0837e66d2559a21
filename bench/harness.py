"""What the benchmarks share: the ranks, the timing of arms, and the results files.

An arm is one way to do a job: ours, or a peer's.
"""

import argparse
import gc
import json
import math
import os
import statistics
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import triton

import domino_triton as dt
from bench import results_file
from domino_triton.graphs.step import WARM_UP, Graphed
from domino_triton.scheduler.collectives import Collectives, emulating
from domino_triton.scheduler.emulated import emulate
from domino_triton.scheduler.links import Link, find_link
from domino_triton.sharding.ranks import Ranks, ranks_of
from domino_triton.tuning.timing import elapsed_ms

REHEARSAL = "SOFTCARD_REHEARSAL" in os.environ  # All values are then junk: see rehearse.py.
ROUNDS = 1 if REHEARSAL else 3
NVLS = "nvlink-multimem"
KEYS = {NVLS: ".nvls", "nvlink-ring": ""}  # what follows a model's name in the results of each link
Call = Callable[[], Any]


def parser(description: str | None) -> argparse.ArgumentParser:
    options = argparse.ArgumentParser(description=description)
    options.add_argument(
        "--link",
        default=NVLS,
        help="the preset or file to emulate, unless under torchrun",
    )
    options.add_argument(
        "--small",
        action="store_true",
        help="tiny shapes, to try the script; needs --out",
    )
    options.add_argument("--out", type=Path, help="the folder for results (default: bench/results)")
    return options


def check_options(options: argparse.Namespace, needs_gpu: bool = True) -> None:
    lacks_gpu = needs_gpu and not (torch.cuda.is_available() or options.small)
    if lacks_gpu or (options.small and not options.out):
        raise SystemExit(
            "the figures need a GPU; to try the script without one, give --small and --out",
        )
    if REHEARSAL and not simulated():
        raise SystemExit("SOFTCARD_REHEARSAL skips checks and rounds; unset it to measure anything")


def simulated() -> bool:
    """Whether this is the simulated card, whose times are junk."""
    return torch.cuda.is_available() and torch.cuda.get_device_name() == results_file.SIMULATED


def summary(times: list[float]) -> dict[str, float]:
    return {"ms": statistics.median(times), "spread": (max(times) - min(times)) / min(times)}


def failure(error: Exception) -> dict[str, str]:
    """Returns what the results hold of an arm that did not run."""
    return {"failed": f"{type(error).__name__}: {error}"[:200]}


class Bench:
    """The ranks and the device that a benchmark runs on, with its timers and its results files.

    Under torchrun the ranks are real. Otherwise this process plays one of `tp * dp`, on an emulated
    link. Arms never run at once, so their graphs share a stream and a pool of memory, until
    `forget_arms`.
    """

    def __init__(
        self,
        options: argparse.Namespace,
        tp: int = 8,
        dp: int = 1,
        needs_gpu: bool = True,
    ) -> None:
        self.small = options.small
        self.out = options.out or results_file.RESULTS
        self.link = find_link(options.link)
        check_options(options, needs_gpu)
        if "RANK" not in os.environ:
            emulate(tp * dp, self.link)
        self.mesh = dt.init(min(tp, int(os.environ.get("WORLD_SIZE", tp))))
        self.ranks: Ranks = ranks_of(self.mesh)
        self.device = self.ranks.device
        self.gpu = self.device.type == "cuda"
        self.dtype = torch.bfloat16 if self.gpu else torch.float32
        if emulating():
            self.link_name = f"emulated link {self.link.name}"
        else:
            self.link_name = f"real {dist.get_backend()} link"
        self._shared: tuple[Any, Any] | None = None

    def key(self, preset: str) -> str:
        """Names a model's results on this link."""
        if not emulating():
            return f"{preset}.real"
        return preset + KEYS.get(self.link.name, f".{self.link.name}")

    @contextmanager
    def over(self, link: Link, group: Any = None) -> Iterator[None]:
        """Emulates another link for a while, on the tp group by default."""
        group = group or self.ranks.tp.group
        before = group.link
        group.link = link
        try:
            yield
        finally:
            group.link = before

    @property
    def alone(self) -> Ranks:
        """The ranks for work on one GPU, with nothing emulated."""
        return Ranks(Collectives(None), Collectives(None), self.device)

    def _stream_and_pool(self) -> tuple[Any, Any]:
        if not self.gpu:
            return None, None
        if self._shared is None:
            self._shared = (torch.cuda.Stream(), torch.cuda.graph_pool_handle())
        return self._shared

    def forget_arms(self) -> None:
        self._shared = None
        gc.collect()
        torch.cuda.empty_cache()

    def captured(self, call: Call, shared: bool = True) -> Graphed:
        step = Graphed(call)
        if shared:
            step.stream, step.pool = self._stream_and_pool()
        for _ in range(WARM_UP + 1):
            step()
        if self.gpu and not step.captured:
            raise RuntimeError("an arm was not captured")
        return step

    def bare_graph(self, call: Call, shared: bool = True) -> Call:
        """Captures with torch's own graph, which spares a peer our checks before each replay."""
        if not self.gpu:
            return call
        stream, pool = self._stream_and_pool()
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            for _ in range(WARM_UP):
                call()
        with torch.cuda.graph(graph, pool if shared else None, stream):
            call()
        return lambda held=call: graph.replay()  # `held` keeps the graph's inputs alive.

    def sustained_ms(self, call: Call, window_ms: float) -> float:
        """Runs for one window to settle the clocks, and times a second one."""
        calls = 1 if self.small else math.ceil(window_ms / elapsed_ms(call, 1, self.device))
        repeats = torch.tensor(calls, device=self.device)
        dist.broadcast(repeats, 0)
        elapsed_ms(call, int(repeats), self.device)
        return elapsed_ms(call, int(repeats), self.device)

    def in_turns(
        self,
        arms: Mapping[str, Call],
        window_ms: float = 200,
    ) -> dict[str, dict[str, float]]:
        """Times the arms one after another for a few rounds, so that drift affects all alike."""
        times: dict[str, list[float]] = {name: [] for name in arms}
        for _ in range(ROUNDS):
            for name, call in arms.items():
                times[name].append(self.sustained_ms(call, window_ms))
        return {name: summary(each) for name, each in times.items()}

    def allocated_gib(self) -> float:
        return torch.cuda.memory_allocated() / 2**30 if self.gpu else 0.0

    def peak_gib(self, call: Call, base: float = 0.0) -> float | None:
        """Returns the most memory allocated during one eager call, above `base`."""
        if not self.gpu:
            return None
        torch.cuda.reset_peak_memory_stats()
        call()
        return torch.cuda.max_memory_allocated() / 2**30 - base

    def provenance(self) -> dict[str, Any]:
        return {
            "card": torch.cuda.get_device_name() if self.gpu else "cpu",
            "link": self.link_name,
            "ranks": dist.get_world_size(),
            "versions": {
                "torch": torch.__version__,
                "triton": triton.__version__,
                "cuda": torch.version.cuda,
            },
            "commit": results_file.commit(),
        }

    def record_part(self, part: str, results: dict[str, Any], **more: Any) -> None:
        """Adds results to step.json, each with its provenance.

        One that uses no link, or another link, says so itself.
        """
        origin = self.provenance()
        with_origin = {name: origin | each for name, each in results.items()}
        self.record("step.json", {**more, part: with_origin})
        self.forget_arms()

    def record(self, file: str, results: dict[str, Any]) -> None:
        if simulated():
            results_file.check_folder(self.out, results_file.SIMULATED)
            results = _without_figures(results)
        if dist.get_rank() == 0:
            record(self.out / file, results)


def record(path: Path, results: dict[str, Any]) -> None:
    """Adds to what the file holds, so that a benchmark can be run a part at a time."""
    results = _rounded(results)
    held = results_file.read(path)
    for key, value in results.items():
        held[key] = held.get(key, {}) | value if isinstance(value, dict) else value
    results_file.write(path, held)
    print(json.dumps(results), flush=True)


def _without_figures(value: Any) -> Any:
    """Blanks every float but the allocator's GiB, which are real on the simulated card too."""
    if isinstance(value, dict):
        return {
            key: each if key.endswith("_gib") else _without_figures(each)
            for key, each in value.items()
        }
    if isinstance(value, list):
        return [_without_figures(each) for each in value]
    return None if isinstance(value, float) else value


def _rounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _rounded(each) for key, each in value.items()}
    return float(f"{value:.4g}") if isinstance(value, float) else value
