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
from ..scheduler.timeline import Timeline
from . import nvml, tracing
from .report import UNRECORDED, Report

NVML_SECONDS = 0.6  # GPM counters want at least 0.1 s between samples.
_BLOCKING: ContextVar[bool] = ContextVar("blocking", default=False)
_LAUNCHES: ContextVar[bool] = ContextVar("launches", default=False)


def blocking_requested() -> bool:
    """Whether plans should run on one stream, for comparison. Their ops, and so their memory, stay as they are."""
    return _BLOCKING.get()


def launches_requested() -> bool:
    """Whether plans should run op by op although they could be replayed, so that a trace has the ops' names."""
    return _LAUNCHES.get()


@contextmanager
def _requesting(what: ContextVar[bool]) -> Iterator[None]:
    token = what.set(True)
    try:
        yield
    finally:
        what.reset(token)


def _plain_timeline(call: Callable[[], Any]) -> tuple[Timeline, bool]:
    """Of a step whose stacks may capture themselves, and whether they did."""
    with _requesting(_LAUNCHES):
        call()
        eager = tracing.trace(call)
    for _ in range(WARM_UP + 1):
        call()
    if tracing.has_replays(events := tracing.trace(call)):
        return tracing.replay_timeline(events, eager), True
    return tracing.eager_timeline(events), False


def gpu_timeline(step: Callable[..., Any], *args: Any, **kwargs: Any) -> Timeline:
    """Of a replay if the step comes to one, which this brings about."""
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
    """By the first rank's clock, which works where the profiler does not."""
    torch.cuda.synchronize()
    began = time.perf_counter()
    call()
    torch.cuda.synchronize()
    steps = torch.tensor(math.ceil(NVML_SECONDS / (time.perf_counter() - began)), device=device)
    if dist.is_initialized():
        dist.broadcast(steps, 0)
    return int(steps)


def _sample(call: Callable[[], Any], device: torch.device, steps: int) -> dict[str, Any]:
    """One round to bring the clocks to where they stay, and one under the sampler."""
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
    plan: dict[str, Any], blocking: dict[str, Any], timeline: Timeline, baseline: Timeline
) -> dict[str, Any]:
    """If the timeline has the compute lanes busier than when they block, the tensor cores must be too."""
    if not (timeline.compute_ms and baseline.compute_ms):
        return {"agrees": None, "check": UNRECORDED}
    ours, theirs = plan["tensor_activity_percent"], blocking["tensor_activity_percent"]
    if isinstance(ours, str) or isinstance(theirs, str) or min(ours, theirs) < 1:
        reason = next(
            (v for v in (ours, theirs) if isinstance(v, str)),
            nvml.missing("the tensor cores are hardly used"),
        )
        return {"agrees": None, "check": reason}
    expected = (timeline.compute_ms / timeline.step_ms) / (baseline.compute_ms / baseline.step_ms)
    agrees = (ours > 1.02 * theirs) == (expected > 1.02) or abs(ours / theirs - expected) < 0.03
    verdict = f"{'agrees' if agrees else 'disagrees'} with the timeline"
    return {
        "agrees": agrees,
        "check": f"tensor activity {ours:.1f}%, and {theirs:.1f}% when blocking; {verdict}",
    }


def _describe_link() -> str:
    if emulating():
        return f"emulated link {dist.group.WORLD.link.name}"  # type: ignore[union-attr]
    return f"real {dist.get_backend()} link" if dist.is_initialized() else "no link"


def _on_gpu(device: torch.device, step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Every rank makes the same calls whatever its profiler does, since they hold collectives."""
    call = partial(step, *args, **kwargs)
    if isinstance(step, Graphed):
        timeline, replayed = gpu_timeline(step, *args, **kwargs), step.captured
    else:
        timeline, replayed = _plain_timeline(call)
    other, steps = step, _steps_to_sample(call, device)
    ours = _sample(call, device, steps)
    if isinstance(step, Graphed):
        step.release()  # So that two graphs' memory is never needed. Its next call captures it again.
        other = Graphed(step.function, step.timeout, step.peers)
        other.stream = step.stream
    torch.cuda.empty_cache()  # What the other streams have cached is of no use to the one that is left.
    try:
        with _requesting(_BLOCKING):
            baseline = gpu_timeline(other, *args, **kwargs)
            theirs = _sample(partial(other, *args, **kwargs), device, steps)
    finally:
        if isinstance(other, Graphed):
            other.release()
        torch.cuda.empty_cache()
    readings = ours | check(ours, theirs, timeline, baseline) | {"blocking": theirs}
    return Report(
        timeline, readings, torch.cuda.get_device_name(device), _describe_link(), replayed
    )


def measure_overlap(step: Callable[..., Any], *args: Any, **kwargs: Any) -> Report:
    """Really runs `step(*args, **kwargs)`, several times, so an optimizer in it moves the weights.

    Every rank must call it, and gets a report of its own device. On a GPU the step also runs with all its lanes on
    one stream, for NVML to compare.
    """
    call, participants = partial(step, *args, **kwargs), Participants()
    with participants.finding():
        call()
    found = [
        *participants.parameters,
        *(step.participants.parameters if isinstance(step, Graphed) else ()),
    ]
    device = next((p.device for p in found if p.is_cuda), None)
    if device is None:
        timelines = sorted((tracing.cpu_timeline(call) for _ in range(3)), key=lambda t: t.step_ms)
        if not timelines[0].intervals:
            raise ValueError(
                "the step ran no domino_triton model or stack, so there is no timeline to take"
            )
        reading = nvml.unavailable("the run is on a CPU")
        verdict = {"agrees": None, "check": reading["tensor_activity_percent"]}
        return Report(timelines[1], reading | verdict, "cpu", _describe_link(), replayed=False)
    return _on_gpu(device, step, *args, **kwargs)
