"""Measures how much communication a step hides, and has NVML check the answer."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from ..graphs.host_state import Participants
from ..graphs.step import WARM_UP, Graphed
from ..scheduler.collectives import emulating
from . import nvml, tracing
from .report import UNRECORDED, Report
from .timeline import Timeline

NVML_SECONDS = 0.6  # GPM counters want at least 0.1 s between samples.
_BLOCKING: ContextVar[bool] = ContextVar("blocking", default=False)
_LAUNCHES: ContextVar[bool] = ContextVar("launches", default=False)


def blocking_requested() -> bool:
    """Whether plans should run on one stream, for comparison.

    Their ops, and so their memory, stay as they are.
    """
    return _BLOCKING.get()


def launches_requested() -> bool:
    """Whether plans should run op by op, not as replays, so that a trace has the ops' names."""
    return _LAUNCHES.get()


@contextmanager
def _requesting(what: ContextVar[bool]) -> Iterator[None]:
    token = what.set(True)
    try:
        yield
    finally:
        what.reset(token)


def _plain_timeline(call: Callable[[], Any]) -> tuple[Timeline, bool]:
    """The timeline of a step whose stacks may capture themselves, and whether they did."""
    with _requesting(_LAUNCHES):
        call()
        eager = tracing.trace(call)
    for _ in range(WARM_UP + 1):
        call()
    events = tracing.trace(call)
    if tracing.has_replays(events):
        return tracing.replay_timeline(events, eager), True
    return tracing.eager_timeline(events), False


def gpu_timeline(step: Callable[..., Any], *args: Any, **kwargs: Any) -> Timeline:
    """The timeline of a step. If it can be captured, it is run until it replays."""
    call = partial(step, *args, **kwargs)
    if not isinstance(step, Graphed):
        return _plain_timeline(call)[0]
    if not step.calls:
        call()
    eager = tracing.trace(partial(step.eagerly, *args, **kwargs))
    for _ in range(WARM_UP + 2):
        replays = step.replays
        call()
        if step.replays > replays:
            return tracing.replay_timeline(tracing.trace(call), eager)
    return tracing.eager_timeline(eager)


def _steps_to_sample(call: Callable[[], Any], device: torch.device) -> int:
    """How many steps NVML needs, by the first rank's clock, since the profiler may not work."""
    torch.cuda.synchronize()
    began = time.perf_counter()
    call()
    torch.cuda.synchronize()
    seconds = time.perf_counter() - began
    steps = torch.tensor(math.ceil(NVML_SECONDS / seconds), device=device)
    if dist.is_initialized():
        dist.broadcast(steps, 0)
    return int(steps)


def _sample(call: Callable[[], Any], device: torch.device, steps: int) -> dict[str, Any]:
    """NVML's reading of that many steps, after as many to bring the clocks to where they stay."""
    for _ in range(steps):
        call()
    torch.cuda.synchronize()
    with nvml.Sampler(device) as sampler:
        began = time.perf_counter()
        for _ in range(steps):
            call()
        torch.cuda.synchronize()
        seconds = time.perf_counter() - began
    return {**sampler.latest, "step_ms": seconds * 1e3 / steps}


def check(
    plan: dict[str, Any],
    blocking: dict[str, Any],
    timeline: Timeline,
    baseline: Timeline,
) -> dict[str, Any]:
    """Compares NVML's readings of the plan and of the blocking baseline with their timelines.

    If the timeline has the compute lanes busier than when they block, the tensor cores must be too.
    """
    if not (timeline.compute_ms and baseline.compute_ms):
        return _unchecked(UNRECORDED)
    activity = plan["tensor_activity_percent"]
    blocking_activity = blocking["tensor_activity_percent"]
    for value in activity, blocking_activity:
        if isinstance(value, str):
            return _unchecked(value)
    if min(activity, blocking_activity) < 1:
        return _unchecked(nvml.missing("the tensor cores are hardly used"))

    expected = (timeline.compute_ms / timeline.step_ms) / (baseline.compute_ms / baseline.step_ms)
    same_direction = (activity > 1.02 * blocking_activity) == (expected > 1.02)
    agrees = same_direction or abs(activity / blocking_activity - expected) < 0.03
    verdict = "agrees" if agrees else "disagrees"
    words = (
        f"tensor activity {activity:.1f}%, and {blocking_activity:.1f}% when blocking; "
        f"{verdict} with the timeline"
    )
    return {"agrees": agrees, "check": words}


def _unchecked(reason: object) -> dict[str, Any]:
    return {"agrees": None, "check": reason}


def _describe_link() -> str:
    if emulating():
        return f"emulated link {dist.group.WORLD.link.name}"  # type: ignore[union-attr]
    return f"real {dist.get_backend()} link" if dist.is_initialized() else "no link"


def _on_gpu(device: torch.device, step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Measures the step, and then the same step with blocking lanes.

    Every rank makes the same calls whatever its profiler does, since they hold collectives.
    """
    call = partial(step, *args, **kwargs)
    if isinstance(step, Graphed):
        timeline = gpu_timeline(step, *args, **kwargs)
        replayed = step.captured
    else:
        timeline, replayed = _plain_timeline(call)
    steps = _steps_to_sample(call, device)
    reading = _sample(call, device, steps)

    with _blocking(step) as blocking_step:
        baseline = gpu_timeline(blocking_step, *args, **kwargs)
        blocking_reading = _sample(partial(blocking_step, *args, **kwargs), device, steps)
    verdict = check(reading, blocking_reading, timeline, baseline)
    return Report(
        timeline=timeline,
        nvml=reading | verdict | {"blocking": blocking_reading},
        device=torch.cuda.get_device_name(device),
        link=_describe_link(),
        replayed=replayed,
    )


@contextmanager
def _blocking(step: Callable[..., Any]) -> Iterator[Callable[..., Any]]:
    """Yields a step like this one, whose lanes all run on one stream inside the block."""
    blocking_step = step
    if isinstance(step, Graphed):
        # So that two graphs' memory is never needed. Its next call captures it again.
        step.release()
        blocking_step = Graphed(step.function, step.timeout, step.peers)
        blocking_step.stream = step.stream
    torch.cuda.empty_cache()  # What the other streams have cached is of no use to the one left.
    try:
        with _requesting(_BLOCKING):
            yield blocking_step
    finally:
        if isinstance(blocking_step, Graphed):
            blocking_step.release()
        torch.cuda.empty_cache()


def _on_cpu(call: Callable[[], Any]) -> Report:
    """Reports the median of three calls."""
    timelines = [tracing.cpu_timeline(call) for _ in range(3)]
    timelines.sort(key=lambda timeline: timeline.step_ms)
    if not timelines[0].intervals:
        raise ValueError(
            "the step ran no domino_triton model or stack, so there is no timeline to take"
        )
    reading = nvml.unavailable("the run is on a CPU")
    verdict = _unchecked(reading["tensor_activity_percent"])
    return Report(timelines[1], reading | verdict, "cpu", _describe_link(), replayed=False)


def measure_overlap(step: Callable[..., Any], *args: Any, **kwargs: Any) -> Report:
    """Measures how much of its communication `step(*args, **kwargs)` hides.

    It really runs the step, several times, so an optimizer in it moves the weights. Every rank must
    call it, and gets a report of its own device. On a GPU the step also runs with all its lanes on
    one stream, for NVML to compare.
    """
    call = partial(step, *args, **kwargs)
    participants = Participants()
    with participants.finding():
        call()
    parameters = list(participants.parameters)
    if isinstance(step, Graphed):  # A replay shows none.
        parameters += step.participants.parameters
    for parameter in parameters:
        if parameter.is_cuda:
            return _on_gpu(parameter.device, step, *args, **kwargs)
    return _on_cpu(call)
