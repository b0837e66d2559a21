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


def _burst_ms(call: Call, rough_ms: float, held: int, device: torch.device) -> float:
    """The device sleeps while the host queues the launches, so that their cost stays out of the time."""
    repeats, main = min(math.ceil(1.5 / rough_ms), 12), torch.cuda.current_stream()
    torch.cuda._sleep(int(repeats * 1.2e6))
    if held:
        (side := torch.cuda.Stream(priority=-2)).wait_stream(main)
        with torch.cuda.stream(side):
            hold_sms(held, 2e-3 * rough_ms * repeats, device)
        torch.cuda._sleep(20_000)
    ms = elapsed_ms(call, repeats, device)
    torch.cuda.synchronize()
    return ms


def race(calls: Mapping[str, Call], device: torch.device, held: int = 0, rounds: int = 3) -> dict[str, float]:
    """Median milliseconds of each call, taken in turns, with `held` SMs occupied as by a collective.

    A kernel that does not fit the card is left out.
    """
    torch.cuda.synchronize()
    rough = {}
    for name, call in calls.items():
        try:
            call()
        except OutOfResources:
            continue
        rough[name] = max(_burst_ms(call, 1.0, 0, device), 1e-3)
    times = [{name: _burst_ms(calls[name], ms, held, device) for name, ms in rough.items()} for _ in range(rounds)]
    return {name: statistics.median(each[name] for each in times) for name in rough}
