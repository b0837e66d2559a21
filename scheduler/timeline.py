"""When each op ran, and the arithmetic of how much communication that hid. Times are milliseconds."""

import json
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from .plan import COMM, DATA, Op

MARK = "op|"
COLLECTIVES = ("all_reduce", "reduce_scatter", "all_gather", "broadcast")
Range = tuple[float, float]


class Interval(NamedTuple):
    name: str
    chunk: int | None
    lane: str
    start: float
    end: float
    kernel: str | None = None  # on a GPU; on a CPU an interval is a whole op

    @property
    def collective(self) -> bool:
        """Stream ids change under replay, so a GPU's collectives are told by their kernels' names."""
        if self.kernel is None:
            return self.name.endswith(COLLECTIVES)
        return self.kernel.startswith(("nccl", "_emulated_collective"))

    @property
    def computes(self) -> bool:
        """The small steps on a comm lane do not count as cover."""
        return not self.collective and self.lane not in (COMM, DATA)


def annotation(op: Op) -> str:
    """An op's name in a profiler trace."""
    return f"{MARK}{op.lane}|{'' if op.chunk is None else op.chunk}|{op.name}"


def parse_annotation(text: str) -> tuple[str, int | None, str]:
    lane, chunk, name = text.removeprefix(MARK).split("|", 2)
    return name, int(chunk) if chunk else None, lane


def union(ranges: Iterable[Range]) -> list[Range]:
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
    for index in range(bisect_right(cover, start, key=lambda r: r[1]), len(cover)):
        if cover[index][0] >= end:
            break
        left -= min(end, cover[index][1]) - max(start, cover[index][0])
    return max(left, 0.0)


def _length(ranges: list[Range]) -> float:
    return sum(end - start for start, end in ranges)


@dataclass(frozen=True)
class Timeline:
    """One step."""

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
        """The share of collective time during which a compute op was running; 0 with no collectives."""
        return max(1 - self.exposed_ms / self.collective_ms, 0.0) if self.collective_ms else 0.0

    def exposed_boundaries(self) -> list[tuple[str, float]]:
        """Exposed time by op name less its last word, worst first."""
        totals: dict[str, float] = defaultdict(float)
        for each in self.intervals:
            if each.collective:
                totals[each.name.rpartition(" ")[0] or each.name] += uncovered(
                    each.start, each.end, self._compute
                )
        return sorted(
            ((name, ms) for name, ms in totals.items() if ms > 0), key=lambda pair: -pair[1]
        )

    def only(self, lane: str) -> "Timeline":
        """Without the other lanes' collectives."""
        return Timeline([i for i in self.intervals if i.lane == lane or not i.collective])

    def lanes(self) -> list[str]:
        return sorted(
            {i.lane for i in self.intervals}, key=lambda lane: (lane in (COMM, DATA), lane)
        )

    def write_perfetto(self, path: Path) -> None:
        rows = {lane: row for row, lane in enumerate(self.lanes(), 1)}
        events: list[dict] = [
            {"ph": "M", "name": "thread_name", "pid": 1, "tid": row, "args": {"name": lane}}
            for lane, row in rows.items()
        ]
        for each in self.intervals:
            name = each.name if each.chunk is None else f"{each.name} [{each.chunk}]"
            times = {"ts": (each.start - self.origin) * 1e3, "dur": (each.end - each.start) * 1e3}
            details = {"chunk": each.chunk, "kernel": each.kernel}
            events.append(
                {
                    "ph": "X",
                    "name": name,
                    "pid": 1,
                    "tid": rows[each.lane],
                    **times,
                    "args": details,
                }
            )
        path.write_text(json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}))
