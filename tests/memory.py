"""Measures peaks of memory: of this process, and of the tensors in it."""

import ctypes
import gc
import re
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import torch


def _status(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


@contextmanager
def resident():
    """Afterwards, `.peak` is the most bytes by which this process's resident memory had grown."""
    gc.collect()  # Garbage that is freed meanwhile would hide as much growth.
    libc = ctypes.CDLL(None)
    # M_MMAP_THRESHOLD: as with a real model's tensors, what is freed goes back at once.
    libc.mallopt(-3, 2**14)
    libc.malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    found = SimpleNamespace()
    before = _status("VmRSS")
    yield found
    found.peak = _status("VmHWM") - before


@contextmanager
def allocated():
    """The same of what torch has allocated on the card."""
    torch.cuda.reset_peak_memory_stats()
    found = SimpleNamespace()
    before = torch.cuda.memory_allocated()
    yield found
    found.peak = torch.cuda.max_memory_allocated() - before
