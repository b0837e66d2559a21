"""Bounds on the time and memory that a user's template or spreadsheet may take."""

import multiprocessing
import os
import resource
import signal
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from typing import Any, TypeVar

import psutil

from ..processes import die_with_parent

R = TypeVar("R")


class OutOfTime(BaseException):
    """The end of a `time_limit`. It is no `Exception`, so the timed code does not catch it."""


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """Raises `OutOfTime` after so much CPU time, so that a busy machine changes nothing."""

    def expire(number: int, frame: Any) -> None:
        raise OutOfTime

    before = signal.signal(signal.SIGVTALRM, expire)
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)


@contextmanager
def memory_limit(size: int) -> Iterator[None]:
    """Makes allocations fail once the process has grown by `size` bytes."""
    soft, hard = resource.getrlimit(resource.RLIMIT_AS)
    limit = psutil.Process().memory_info().vms + size
    if soft != resource.RLIM_INFINITY:
        limit = min(limit, soft)
    resource.setrlimit(resource.RLIMIT_AS, (limit, hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, (soft, hard))


def call_in_child(function: Callable[[Any], R], argument: Any, size: int) -> R:
    """Calls a function in a child process, and raises MemoryError if it needs over `size` bytes.

    It is for compiled code, which aborts its process when memory runs out.
    """
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork"), die_with_parent) as pool:
        try:
            return pool.submit(_call_limited, function, argument, size).result()
        except BrokenProcessPool:
            raise MemoryError from None


def _call_limited(function: Callable[[Any], R], argument: Any, size: int) -> R:
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # Compiled code prints there as it aborts.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with memory_limit(size):
        return function(argument)
