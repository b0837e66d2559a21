"""A schedule as CUDA graphs. It is cut into segments where it has ops that must stay outside them.

    compute            | segment 0 | segment 1 | segment 2 |
    dp lane   | gap -1 | gap 0     | gap 1     | gap 2     | gap 3

The ops of gap n start after segment n - 1, run beside segment n, and end before segment n + 1.

NCCL starts the collectives of all communicators in the order of their launches. So a segment's
first collective waits until the last one of its gap has started, and a gap is hidden only if it is
a single launch.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch

from ..planning.passes import Buffers, ScheduleEdit
from ..planning.setup import GRAPH_SEGMENTS
from ..scheduler.plan import COMM, MAIN, Op, Plan, Schedule
from .pool import Pool, borrowed

Gaps = defaultdict[int, list[Op]]


def cut(ops: Sequence[Op]) -> tuple[list[list[Op]], Gaps]:
    """Returns the segments, and the gaps with the uncaptured ops in their order.

    Such an op either takes what earlier segments have made, or changes in place what later ones
    read. One that `reuses_memory` does the latter, and must also wait for earlier segments. There
    is a cut at each of those and before its first reader, however many that makes.
    """
    # 1. Cut after an uncaptured op, if the segment so far is long enough.
    uncaptured_count = sum(op.uncaptured for op in ops)
    shortest: float = 1
    if uncaptured_count > GRAPH_SEGMENTS:
        shortest = (len(ops) - uncaptured_count) / GRAPH_SEGMENTS
    segments: list[list[Op]] = [[]]
    uncaptured: list[tuple[Op, int]] = []  # each with the segment that it follows, or -1
    cut_is_due = False
    filling: set[str] = set()  # what such ops write beside the latest segment
    for op in ops:
        if op.uncaptured:
            uncaptured.append((op, len(segments) - 1 if segments[0] else -1))
            enough = 1 if op.reuses_memory else shortest
            cut_is_due = cut_is_due or len(segments[-1]) >= enough
            continue
        if cut_is_due:
            beside = [each for each, before in uncaptured if before == len(segments) - 1]
            filling = {name for each in beside if each.reuses_memory for name in each.writes}
            segments.append([])
            cut_is_due = False
        if not filling.isdisjoint(op.inputs):
            filling = set()
            segments.append([])
        segments[-1].append(op)

    # 2. Put each in the gap after its segment, or in the last one that ends before it is needed.
    read_in: defaultdict[str, set[int]] = defaultdict(set)
    for number, segment in enumerate(segments):
        for op in segment:
            for name in op.inputs:
                read_in[name].add(number)
    gaps: Gaps = defaultdict(list)
    gap = len(segments)
    for op, segment_before in reversed(uncaptured):
        earliest = segment_before + 1 if op.reuses_memory else 0
        readers = [number for name in op.writes for number in read_in[name] if number >= earliest]
        preferred = min(readers) - 1 if readers else segment_before + 1
        gap = min(gap, preferred)  # They keep their order.
        gaps[gap].insert(0, op)
    return segments, gaps


class GraphSegments:
    """One schedule's graphs, with the ops that run around them.

    Making one is like `Lanes.run` on `buffers`, except that nothing is computed and the uncaptured
    ops leave no results.

    State:
        graphs      One for each segment.
        schedule    Replays them, with the gaps' ops beside them.
        gap_inputs  The buffers that those ops read, borrowed from the pool.
    """

    def __init__(self, schedule: Schedule, buffers: Buffers, pool: Pool) -> None:
        segments, gaps = cut([step.op for step in schedule.steps])
        self.lanes = pool.lanes
        self.graphs: list[torch.cuda.CUDAGraph] = []
        self.gap_inputs = {name: borrowed(buffers[name]) for name in _reads(gaps, [-1, 0])}

        for number, ops in enumerate(segments):
            later_ops = [op for segment in segments[number + 1 :] for op in segment]
            later_gaps = range(number + 1, len(segments) + 1)
            needed_later = _plan(later_ops).needs() | schedule.keep | _reads(gaps, later_gaps)
            # No buffer of this segment may lie where its gap is at work.
            keep = needed_later | _reads(gaps, [number])
            with pool.capturing() as graph:
                self.lanes.run(_plan(ops).schedule(keep, schedule.homes), buffers)
            self.graphs.append(graph)
            for name in _reads(gaps, [number + 1]):
                self.gap_inputs[name] = borrowed(buffers[name])
            for name in buffers.keys() - needed_later:
                del buffers[name]

        self.schedule = self._replay_plan(gaps).schedule(schedule.keep)

    def replay(self, edit: ScheduleEdit) -> Buffers:
        """Returns what the uncaptured ops have made. `edit` may put others in their place."""
        buffers = dict(self.gap_inputs)
        self.lanes.run(edit(self.schedule), buffers)
        return {name: value for name, value in buffers.items() if name not in self.gap_inputs}

    def release(self) -> None:
        for graph in self.graphs:
            graph.reset()

    def _replay_plan(self, gaps: Gaps) -> Plan:
        plan = Plan()
        made_in_gaps = {name for ops in gaps.values() for op in ops for name in op.writes}
        for number in range(-1, len(self.graphs) + 1):
            for op in gaps[number]:
                after = [name for name in op.after if name in made_in_gaps]
                if number > 0:
                    after.append(f"segment {number - 1}")
                # An op is on the comm lane because it must not run beside that lane's others,
                # which are now in the graphs.
                lane = MAIN if op.lane == COMM else op.lane
                plan.add([replace(op, after=after, lane=lane)])
            if 0 <= number < len(self.graphs):
                label = f"segment {number}"
                after = [op.writes[0] for op in gaps[number - 1]]
                replay = self.graphs[number].replay
                plan.add([Op(label, None, MAIN, replay, writes=[label], after=after)])
        return plan


def _plan(ops: Iterable[Op]) -> Plan:
    plan = Plan()
    plan.add(ops)
    return plan


def _reads(gaps: Gaps, numbers: Iterable[int]) -> set[str]:
    """The buffers that the ops of those gaps read."""
    ops = [op for number in numbers for op in gaps[number]]
    return {name for op in ops for name in op.reads if name is not None}
