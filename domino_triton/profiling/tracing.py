"""Takes the timeline of one call: from torch.profiler's kernel records on a GPU, from the lanes' clocks on a CPU."""

import json
import tempfile
import warnings
from bisect import bisect_right
from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from ..scheduler.lanes import recording
from ..scheduler.plan import COMM, MAIN
from ..scheduler.timeline import MARK, Interval, Timeline, parse_annotation

Event = dict[str, Any]
DEVICE_WORK = ("kernel", "gpu_memcpy", "gpu_memset")


def cpu_timeline(call: Callable[[], Any]) -> Timeline:
    with recording() as intervals:
        call()
    return Timeline(intervals)


def trace(call: Callable[[], Any]) -> list[Event]:
    """The events of a Chrome trace of one call; none if the profiler fails, as it may beside another one.

    The call is made once whatever happens, since the other ranks wait for its collectives.
    """
    activities = [torch.profiler.ProfilerActivity.CPU, torch.profiler.ProfilerActivity.CUDA]
    profile, started = torch.profiler.profile(activities=activities), False
    torch.cuda.synchronize()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*Profiler clears events")
        with suppress(RuntimeError):
            profile.start()
            started = True
        try:
            call()
            torch.cuda.synchronize()
        finally:
            with suppress(RuntimeError):
                if started:
                    profile.stop()
    with suppress(RuntimeError, OSError, ValueError), tempfile.TemporaryDirectory() as folder:
        if started:
            profile.export_chrome_trace(path := f"{folder}/trace.json")
            return json.loads(Path(path).read_bytes())["traceEvents"]
    return []


def has_replays(events: list[Event]) -> bool:
    return any(
        "GraphLaunch" in e["name"]
        for e in events
        if e.get("cat") in ("cuda_runtime", "cuda_driver")
    )


def _device_work(events: list[Event]) -> list[Event]:
    return sorted((e for e in events if e.get("cat") in DEVICE_WORK), key=lambda e: e["ts"])


def _interval(kernel: Event, op: tuple[str, int | None, str] | None) -> Interval:
    times = kernel["ts"] / 1e3, (kernel["ts"] + kernel["dur"]) / 1e3
    name, chunk, lane = op or (kernel["name"][:60], None, MAIN)
    interval = Interval(name, chunk, lane, *times, kernel["name"])
    return interval._replace(lane=COMM) if op is None and interval.collective else interval


def eager_timeline(events: list[Event]) -> Timeline:
    """A kernel belongs to the op that was running on the host when it was launched."""
    ops = [e for e in events if e.get("cat") == "user_annotation" and e["name"].startswith(MARK)]
    ops.sort(key=lambda e: e["ts"])
    launches = {
        e["args"].get("correlation"): e["ts"]
        for e in events
        if e.get("cat") in ("cuda_runtime", "cuda_driver")
    }

    def op_of(kernel: Event) -> tuple[str, int | None, str] | None:
        when = launches.get(kernel["args"].get("correlation"), -1)
        index = bisect_right(ops, when, key=lambda e: e["ts"]) - 1
        inside = index >= 0 and when <= ops[index]["ts"] + ops[index]["dur"]
        return parse_annotation(ops[index]["name"]) if inside else None

    return Timeline([_interval(kernel, op_of(kernel)) for kernel in _device_work(events)])


def replay_timeline(events: list[Event], eager_events: list[Event]) -> Timeline:
    """A replay has no host side, so the n-th run of each kernel takes its op from an eager run of the same step."""

    def kind(kernel: Event) -> tuple[str, str]:
        return kernel["name"], str(kernel["args"].get("grid"))

    ops: dict[tuple[str, str], deque[tuple[str, int | None, str]]] = defaultdict(deque)
    named = zip(_device_work(eager_events), eager_timeline(eager_events).intervals, strict=True)
    for kernel, interval in sorted(named, key=lambda pair: pair[0]["args"].get("correlation", 0)):
        ops[kind(kernel)].append(interval[:3])
    return Timeline(
        [
            _interval(k, ops[kind(k)].popleft() if ops[kind(k)] else None)
            for k in _device_work(events)
        ]
    )
