"""A piece of work on a stream: run at once, or kept for its graph's replays.

torch's operators, Triton's kernels and NCCL's collectives all arrive at `submit`. The library gives
each piece its position among the streams, and says whether its stream is capturing. Once a piece
has run, what it touched is compared with the earlier work that does not come before that position.
A graph's pieces hold raw addresses, as a real one's do.
"""

import ctypes
import os
import sys
import sysconfig
import threading
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

from tests.softcard import settings, tally
from tests.softcard.library import callback, native

counts = Counter()  # of what the host has launched or made, by kind; README.md lists the kinds
_counting = threading.Lock()
_running = threading.RLock()
_graphs = defaultdict(list)  # each capture's work
_warned = set()


class Work(NamedTuple):
    label: str
    position: ctypes.Array
    run: Callable[[], None]
    regions: bytes
    entry: tally.Entry | None


def count(kind, number=1):
    with _counting:
        counts[kind] += number


def waits():
    """How often the host has waited for a stream, an event or the device."""
    return native.soft_waits()


def capturing(stream):
    return native.soft_is_capturing(stream)


def wait_for(stream, why):
    if native.cudaStreamSynchronize(stream):
        native.cudaGetLastError()
        raise RuntimeError(f"CUDA error: operation not permitted when stream is capturing ({why})")


def complain(text):
    """Reports what a real card would let pass, with results that depend on luck."""
    if settings.on_races() == "raise":
        raise RuntimeError(f"softcard: {text}")
    if text not in _warned:
        _warned.add(text)
        print(f"softcard: {text}", file=sys.stderr)


def packed(regions):
    return array("q", regions).tobytes()


@cache
def _name_in_labels(path):
    """A file's name, or None for a library's and the card's own."""
    folder, name = os.path.split(path)
    in_library = "site-packages" in path or path.startswith(
        (sysconfig.get_path("stdlib"), "<frozen")
    )
    in_card = folder == os.path.dirname(__file__) and not name.startswith("test_")
    return None if in_library or in_card else name


def _callers():
    found = []
    frame = sys._getframe(2)
    while frame and len(found) < 3:
        name = _name_in_labels(frame.f_code.co_filename)
        if name:
            found.append(f"{name}:{frame.f_lineno}")
        frame = frame.f_back
    return " < ".join(found)


@cache
def _position_type():
    return ctypes.c_char * native.soft_position_bytes()


@cache
def _process_history():
    return native.soft_history_begin(False)


def _run_and_check(work, history, replayed=False):
    tally.add(work.entry, replayed)
    try:
        work.run()
    except BaseException:
        native.soft_forget_touches()
        raise
    if settings.on_races() == "off":
        return
    earlier = native.soft_history_add(
        history, work.position, work.label.encode(), work.regions, len(work.regions)
    )
    if earlier:
        complain(f"a race between streams: {earlier.decode()}, then {work.label}")


def submit(kind, name, stream, run, regions, launches=1, measure=tally.Cost):
    """Puts work on a stream.

    `run` must keep no device tensor alive, and `regions` are those of regions.py. `measure` is
    called at once if a tally is counting, and returns the `cost` of a `tally.Entry`.
    """
    position = _position_type()()
    capture = native.soft_enqueue(stream, position)
    if capture < 0:
        raise RuntimeError("CUDA error: operation failed due to a previous error during capture")
    entry = tally.entry_for(name, launches, measure, capture)
    work = Work(f"{name} ({_callers()})", position, run, packed(regions), entry)
    count("captured" if capture else kind, launches)
    if capture:
        _graphs[capture].append(work)
        return
    with _running:
        _run_and_check(work, _process_history())


def do_nothing():
    """The `run` of work that only takes time."""


def _run_graph(graph):
    history = native.soft_history_begin(True)
    try:
        for work in _graphs[graph]:
            if not native.soft_all_allocated(work.regions, len(work.regions)):
                raise RuntimeError(
                    f"softcard: a graph touches memory that has been freed: {work.label}"
                )
            _run_and_check(work, history, replayed=True)
    finally:
        native.soft_history_end(history)


@callback(ctypes.c_uint64, ctypes.c_void_p, failure=1)
def _replay(graph, stream):
    for dead in iter(native.soft_take_dead_graph, 0):
        _graphs.pop(dead, None)
    submit("replay", tally.GRAPH, stream, partial(_run_graph, graph), [])


def install():
    native.soft_on_replay(_replay)
