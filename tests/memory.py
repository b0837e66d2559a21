"""Measures peaks of memory: of this process, and of the tensors in it."""

import ctypes
import gc
import re
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path
from types import SimpleNamespace

import torch
from torch.profiler import ProfilerActivity, profile


def _status(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


@contextmanager
def resident():
    """Afterwards, `.peak` is the most bytes by which this process's resident memory had grown."""
    gc.collect()  # Garbage that is freed meanwhile would hide as much growth.
    libc = ctypes.CDLL(None)
    libc.mallopt(-3, 2**14)  # M_MMAP_THRESHOLD: as with a real model's tensors, what is freed goes back at once.
    libc.malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    found, before = SimpleNamespace(), _status("VmRSS")
    yield found
    found.peak = _status("VmHWM") - before


@contextmanager
def allocated(device):
    """The same of what torch has allocated on that device. On a CPU it sees this thread alone."""
    found = SimpleNamespace()
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        yield found
        found.peak = torch.cuda.max_memory_allocated() - before
        return
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        yield found
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    found.peak = max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))
