"""The arithmetic of how much communication a step hid. Times are milliseconds."""

import json
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from ..scheduler.intervals import Interval
from ..scheduler.plan import COMM, DATA

Range = tuple[float, float]


def union(ranges: Iterable[Range]) -> list[Range]:
    """The same times, as sorted ranges that do not touch."""
    merged: list[Range] = []
    for start, end in sorted(ranges):
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(end, merged[-1][1])
        elif end > start:
            merged.append((start, end))
    return merged


def uncovered(start: float, end: float, cover: list[Range]) -> float:
    """How much of start..end lies outside `cover`, which is a union."""
    left = end - start
    first = bisect_right(cover, start, key=lambda each: each[1])
    for index in range(first, len(cover)):
        cover_start, cover_end = cover[index]
        if cover_start >= end:
            break
        left -= min(end, cover_end) - max(start, cover_start)
    return max(left, 0.0)


def _length(ranges: list[Range]) -> float:
    return sum(end - start for start, end in ranges)


@dataclass(frozen=True)
class Timeline:
    """When each op of one step ran."""

    intervals: list[Interval]

    @cached_property
    def origin(self) -> float:
        return min((i.start for i in self.intervals), default=0.0)

    @property
    def step_ms(self) -> float:
        return max((i.end for i in self.intervals), default=0.0) - self.origin

    @cached_property
    def _compute(self) -> list[Range]:
        return union((i.start, i.end) for i in self.intervals if i.computes)

    @cached_property
    def _collectives(self) -> list[Range]:
        return union((i.start, i.end) for i in self.intervals if i.collective)

    @property
    def compute_ms(self) -> float:
        return _length(self._compute)

    @property
    def collective_ms(self) -> float:
        return _length(self._collectives)

    @property
    def exposed_ms(self) -> float:
        return sum(uncovered(*each, self._compute) for each in self._collectives)

    @property
    def idle_ms(self) -> float:
        """Time with nothing running on any lane: the device was waiting for the host."""
        return self.step_ms - _length(union((i.start, i.end) for i in self.intervals))

    @property
    def hidden_fraction(self) -> float:
        """The fraction of collective time with a compute op running; 0 with no collectives."""
        if not self.collective_ms:
            return 0.0
        return max(1 - self.exposed_ms / self.collective_ms, 0.0)

    def exposed_boundaries(self) -> list[tuple[str, float]]:
        """Exposed time by boundary, worst first. That is an op's name less its last word."""
        totals: dict[str, float] = defaultdict(float)
        for each in self.intervals:
            if each.collective:
                boundary = each.name.rpartition(" ")[0] or each.name
                totals[boundary] += uncovered(each.start, each.end, self._compute)
        exposed = [(name, ms) for name, ms in totals.items() if ms > 0]
        return sorted(exposed, key=lambda pair: -pair[1])

    def only(self, lane: str) -> "Timeline":
        """The timeline without the other lanes' collectives."""
        return Timeline([i for i in self.intervals if i.lane == lane or not i.collective])

    def lanes(self) -> list[str]:
        """The lanes that were used, with the compute lanes first."""
        used = {each.lane for each in self.intervals}
        return sorted(used, key=lambda lane: (lane in (COMM, DATA), lane))

    def write_perfetto(self, path: Path) -> None:
        """Writes a Chrome trace, with a thread for each lane."""
        threads = {lane: number for number, lane in enumerate(self.lanes(), 1)}
        events: list[dict[str, Any]] = [
            {"ph": "M", "name": "thread_name", "pid": 1, "tid": number, "args": {"name": lane}}
            for lane, number in threads.items()
        ]
        for each in self.intervals:
            event = {
                "ph": "X",
                "name": each.name if each.chunk is None else f"{each.name} [{each.chunk}]",
                "pid": 1,
                "tid": threads[each.lane],
                "ts": (each.start - self.origin) * 1e3,
                "dur": (each.end - each.start) * 1e3,
                "args": {"chunk": each.chunk, "kernel": each.kernel},
            }
            events.append(event)
        path.write_text(json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}))
