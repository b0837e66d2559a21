"""Takes the timeline of one call: from torch.profiler on a GPU, from the lanes' clocks on a CPU."""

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

from ..scheduler.intervals import MARK, Interval, parse_annotation
from ..scheduler.lanes import recording
from ..scheduler.plan import COMM, MAIN
from .timeline import Timeline

Event = dict[str, Any]  # of a Chrome trace, whose times are microseconds
OpName = tuple[str, int | None, str]  # an op's name, chunk and lane

# Categories of events.
DEVICE_WORK = ("kernel", "gpu_memcpy", "gpu_memset")
HOST_CALLS = ("cuda_runtime", "cuda_driver")


def cpu_timeline(call: Callable[[], Any]) -> Timeline:
    with recording() as intervals:
        call()
    return Timeline(intervals)


def trace(call: Callable[[], Any]) -> list[Event]:
    """The events of one call; none if the profiler fails, as it may beside another one.

    The call is made once whatever happens, since the other ranks wait for its collectives.
    """
    activities = [torch.profiler.ProfilerActivity.CPU, torch.profiler.ProfilerActivity.CUDA]
    profile = torch.profiler.profile(activities=activities)
    started = False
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
            if started:
                with suppress(RuntimeError):
                    profile.stop()
    return _exported(profile) if started else []


def _exported(profile: torch.profiler.profile) -> list[Event]:
    try:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "trace.json")
            profile.export_chrome_trace(str(path))
            return json.loads(path.read_bytes())["traceEvents"]
    except (RuntimeError, OSError, ValueError):
        return []


def has_replays(events: list[Event]) -> bool:
    """Whether the traced call launched a CUDA graph."""
    return any("GraphLaunch" in event["name"] for event in _of_category(events, HOST_CALLS))


def _of_category(events: list[Event], categories: tuple[str, ...]) -> list[Event]:
    return [event for event in events if event.get("cat") in categories]


def _start(event: Event) -> float:
    return event["ts"]


def _device_work(events: list[Event]) -> list[Event]:
    return sorted(_of_category(events, DEVICE_WORK), key=_start)


def _interval(kernel: Event, op: OpName | None) -> Interval:
    """A kernel's interval. One that belongs to no op goes by its own name."""
    name, chunk, lane = op or (kernel["name"][:60], None, MAIN)
    start = kernel["ts"] / 1e3
    end = (kernel["ts"] + kernel["dur"]) / 1e3
    interval = Interval(name, chunk, lane, start, end, kernel["name"])
    if op is None and interval.collective:
        return interval._replace(lane=COMM)
    return interval


def eager_timeline(events: list[Event]) -> Timeline:
    """The timeline of an eager call.

    A kernel belongs to the op that was running on the host when it was launched.
    """
    annotations = _of_category(events, ("user_annotation",))
    ops = sorted((each for each in annotations if each["name"].startswith(MARK)), key=_start)
    launch_times = {
        launch["args"].get("correlation"): launch["ts"]
        for launch in _of_category(events, HOST_CALLS)
    }

    def op_of(kernel: Event) -> OpName | None:
        launched = launch_times.get(kernel["args"].get("correlation"), -1)
        index = bisect_right(ops, launched, key=_start) - 1
        if index < 0 or launched > ops[index]["ts"] + ops[index]["dur"]:
            return None
        return parse_annotation(ops[index]["name"])

    return Timeline([_interval(kernel, op_of(kernel)) for kernel in _device_work(events)])


def replay_timeline(events: list[Event], eager_events: list[Event]) -> Timeline:
    """The timeline of a replay.

    A replay has no host side, so the n-th run of each kernel takes its op from an eager run of the
    same step.
    """

    def kind(kernel: Event) -> tuple[str, str]:
        return kernel["name"], str(kernel["args"].get("grid"))

    eager = zip(_device_work(eager_events), eager_timeline(eager_events).intervals, strict=True)
    in_launch_order = sorted(eager, key=lambda pair: pair[0]["args"].get("correlation", 0))
    ops: dict[tuple[str, str], deque[OpName]] = defaultdict(deque)
    for kernel, interval in in_launch_order:
        ops[kind(kernel)].append((interval.name, interval.chunk, interval.lane))

    intervals = []
    for kernel in _device_work(events):
        remaining = ops[kind(kernel)]
        intervals.append(_interval(kernel, remaining.popleft() if remaining else None))
    return Timeline(intervals)
