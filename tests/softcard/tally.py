"""Adds up the arithmetic and the bytes of the work that runs inside `counting()`.

Outside that block no cost is worked out. So a graph must be captured inside one, if its replays are
to be counted.
"""

import os
import sys
import sysconfig
import threading
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple

FIELDS = ("launched", "replayed", "flops", "fp8_flops", "bytes")
GRAPH = "a graph"  # the name of a replay's own launch
_open = []
_adding = threading.Lock()


class Cost(NamedTuple):
    flops: int = 0  # of matrix products in 16 bits or more; a multiply and an add are two
    fp8_flops: int = 0
    bytes: int = 0  # of device memory, read or written


class Entry(NamedTuple):
    """What a piece of work adds to a tally each time it runs."""

    name: str
    caller: str
    launches: int
    cost: Cost | Callable[[], Cost]  # a function, if it depends on values in device memory


class Tally:
    """The work that has run, by its name and the line that launched it.

    State:
        lines     A `Counter` of `FIELDS` for each name and caller. Work is `launched` by the host,
                  or `replayed` inside a graph.
        captures  The numbers of the graphs that were captured.
    """

    def __init__(self):
        self.lines = defaultdict(Counter)
        self.captures = set()

    def clear(self):
        self.lines.clear()
        self.captures.clear()

    def total(self):
        return sum(self.lines.values(), Counter())

    def by_name(self):
        found = defaultdict(Counter)
        for (name, _), line in sorted(self.lines.items()):
            found[name] += line
        return dict(found)


@contextmanager
def counting():
    tally = Tally()
    _open.append(tally)
    try:
        yield tally
    finally:
        _open.remove(tally)


def is_counting():
    return bool(_open)


@cache
def _name_as_caller(path):
    """A file's name, or None for a library's, the card's own, and a kernel's launcher."""
    folder, name = os.path.split(path)
    if "site-packages" in path or path.startswith((sysconfig.get_path("stdlib"), "<")):
        return None
    in_card = folder == os.path.dirname(__file__) and not name.startswith("test_")
    return None if in_card or os.path.basename(folder) == "kernels" else name


def _caller():
    frame = sys._getframe()
    while frame:
        name = _name_as_caller(frame.f_code.co_filename)
        if name:
            return f"{name}:{frame.f_lineno}"
        frame = frame.f_back
    return "autograd"


def entry_for(name, launches, measure, capture):
    """Returns the entry of work that is being submitted, or None if nothing is counting."""
    if not _open:
        return None
    if capture:
        for tally in _open:
            tally.captures.add(capture)
    return Entry(name, _caller(), launches, measure())


def add(entry, replayed):
    """Counts work that is about to run."""
    if not _open:
        return
    if entry is None:
        raise RuntimeError("softcard: a graph that was captured outside counting() has no costs")
    cost = entry.cost() if callable(entry.cost) else entry.cost
    added = cost._asdict() | {"replayed" if replayed else "launched": entry.launches}
    with _adding:
        for tally in _open:
            tally.lines[entry.name, entry.caller].update(added)
