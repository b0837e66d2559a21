"""Times kernels and steps on the device."""

import math
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch
from triton.runtime.errors import OutOfResources

from ..scheduler.emulated import hold_sms

Timed = Callable[[], Any]
CYCLES_PER_SECOND = 2e9  # at most


def elapsed_ms(call: Timed, repeats: int, device: torch.device) -> float:
    """The mean milliseconds of a call, over so many in a row."""
    if device.type != "cuda":
        began = time.perf_counter()
        for _ in range(repeats):
            call()
        return (time.perf_counter() - began) * 1e3 / repeats
    start = torch.cuda.Event(enable_timing=True)
    end = torch.cuda.Event(enable_timing=True)
    start.record()
    for _ in range(repeats):
        call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / repeats


def _burst_ms(
    call: Timed,
    host_seconds: float,
    rough_ms: float,
    held_sms: int,
    device: torch.device,
) -> float:
    """A call's milliseconds on the device, over a burst of about 1 ms.

    The device sleeps while the host queues the launches, so that their cost stays out of the time.
    """
    repeats = min(math.ceil(1.0 / rough_ms), 8)
    torch.cuda._sleep(int((1.5 * host_seconds * repeats + 5e-4) * CYCLES_PER_SECOND))
    if held_sms:
        side = torch.cuda.Stream(priority=-2)
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            hold_sms(held_sms, 2e-3 * rough_ms * repeats, device)
        torch.cuda._sleep(20_000)
    ms = elapsed_ms(call, repeats, device)
    torch.cuda.synchronize()
    return ms


def race(
    calls: Mapping[str, Timed],
    device: torch.device,
    held_sms: int = 0,
    rounds: int = 3,
) -> dict[str, float]:
    """Each call's median milliseconds, with `held_sms` occupied as by a collective.

    Every round times each call once. A kernel that does not fit the card is left out.
    """
    estimates = {}
    for name, call in calls.items():
        try:
            call()
        except OutOfResources:
            continue
        began = time.perf_counter()
        call()
        host_seconds = time.perf_counter() - began
        rough_ms = _burst_ms(call, host_seconds, rough_ms=1.0, held_sms=0, device=device)
        estimates[name] = (host_seconds, max(rough_ms, 1e-3))

    times: dict[str, list[float]] = {name: [] for name in estimates}
    for _ in range(rounds):
        for name, (host_seconds, rough_ms) in estimates.items():
            times[name].append(_burst_ms(calls[name], host_seconds, rough_ms, held_sms, device))
    return {name: statistics.median(each) for name, each in times.items()}
