"""Times kernels and steps on the device."""

import math
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch
from triton.runtime.errors import OutOfResources

from ..scheduler.emulated import hold_sms

Call = Callable[[], Any]
CYCLES_PER_SECOND = 2e9  # at most


def elapsed_ms(call: Call, repeats: int, device: torch.device) -> float:
    """For one call."""
    if device.type != "cuda":
        began = time.perf_counter()
        for _ in range(repeats):
            call()
        return (time.perf_counter() - began) * 1e3 / repeats
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    for _ in range(repeats):
        call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / repeats


def _burst_ms(call: Call, host_s: float, rough_ms: float, held: int, device: torch.device) -> float:
    """The device sleeps while the host queues the launches, so that their cost stays out of the time."""
    repeats, main = min(math.ceil(1.0 / rough_ms), 8), torch.cuda.current_stream()
    torch.cuda._sleep(int((1.5 * host_s * repeats + 5e-4) * CYCLES_PER_SECOND))
    if held:
        (side := torch.cuda.Stream(priority=-2)).wait_stream(main)
        with torch.cuda.stream(side):
            hold_sms(held, 2e-3 * rough_ms * repeats, device)
        torch.cuda._sleep(20_000)
    ms = elapsed_ms(call, repeats, device)
    torch.cuda.synchronize()
    return ms


def race(
    calls: Mapping[str, Call], device: torch.device, held: int = 0, rounds: int = 3
) -> dict[str, float]:
    """Median milliseconds of each call, taken in turns, with `held` SMs occupied as by a collective.

    A kernel that does not fit the card is left out.
    """
    rough = {}
    for name, call in calls.items():
        try:
            call()
        except OutOfResources:
            continue
        began = time.perf_counter()
        call()
        host_s = time.perf_counter() - began
        rough[name] = host_s, max(_burst_ms(call, host_s, 1.0, 0, device), 1e-3)
    times = [
        {name: _burst_ms(calls[name], *each, held, device) for name, each in rough.items()}
        for _ in range(rounds)
    ]
    return {name: statistics.median(each[name] for each in times) for name in rough}
