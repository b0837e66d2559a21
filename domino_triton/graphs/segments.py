"""A schedule as CUDA graphs. It is cut into pieces where it has ops that must stay outside them.

    compute            | piece 0  | piece 1  | piece 2  |
    dp lane   | gap -1 | gap 0    | gap 1    | gap 2    | gap 3

The ops of gap n start after piece n - 1, run beside piece n, and end before piece n + 1.

NCCL starts the collectives of all communicators in the order of their launches. So a piece's first collective waits
until the last one of its gap has started, and a gap is hidden only if it is a single launch.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch

from ..planning.setup import GRAPH_SEGMENTS
from ..scheduler.plan import COMM, MAIN, Op, Plan, Schedule
from .pool import Pool, borrowed


def cut(ops: Sequence[Op]) -> tuple[list[list[Op]], dict[int, list[Op]]]:
    """The pieces, and the gaps with the uncaptured ops in their order.

    Such an op either takes what earlier pieces have made, or changes in place what later ones read, and not both.
    """
    uncaptured = sum(op.uncaptured for op in ops)
    least = (
        1 if uncaptured <= GRAPH_SEGMENTS else (len(ops) - uncaptured) / GRAPH_SEGMENTS
    )  # ops in a piece
    pieces, outside, due = [list[Op]()], [], False
    for op in ops:
        if op.uncaptured:
            outside.append((op, len(pieces) - 1))
        elif due:
            pieces.append([op])
        else:
            pieces[-1].append(op)
        due = op.uncaptured and len(pieces[-1]) >= least
    first_reader = {
        name: n for n in reversed(range(len(pieces))) for op in pieces[n] for name in op.inputs
    }
    gaps, latest = defaultdict[int, list[Op]](list), len(pieces)
    for op, piece in reversed(outside):
        readers = [first_reader[name] for name in op.writes if name in first_reader]
        latest = min(latest, min(readers) - 1 if readers else piece + 1)
        gaps[latest].insert(0, op)
    return pieces, gaps


def _plan(ops: Iterable[Op]) -> Plan:
    (plan := Plan()).add(ops)
    return plan


def _reads(gaps: dict[int, list[Op]], numbers: Iterable[int]) -> set[str]:
    return {
        name for number in numbers for op in gaps[number] for name in op.reads if name is not None
    }


class GraphSegments:
    """Making one is like `Lanes.run`, except that nothing is computed and the uncaptured ops leave no results."""

    def __init__(self, schedule: Schedule, buffers: dict[str, Any], pool: Pool) -> None:
        pieces, gaps = cut([step.op for step in schedule.steps])
        self.lanes, self.graphs, count = pool.lanes, list[torch.cuda.CUDAGraph](), len(pieces)
        self.handed = {name: borrowed(buffers[name]) for name in _reads(gaps, (-1, 0))}
        for number, ops in enumerate(pieces):
            later = (
                _plan(op for piece in pieces[number + 1 :] for op in piece).needs() | schedule.keep
            )
            later |= _reads(gaps, range(number + 1, count + 1))
            keep = later | _reads(
                gaps, [number]
            )  # No buffer of this piece may lie where its gap is at work.
            with pool.capturing() as graph:
                self.lanes.run(_plan(ops).schedule(keep, schedule.homes), buffers)
            self.graphs.append(graph)
            self.handed |= {name: borrowed(buffers[name]) for name in _reads(gaps, [number + 1])}
            for name in buffers.keys() - later:
                del buffers[name]
        self.schedule = self._around(gaps).schedule(schedule.keep)

    def _around(self, gaps: dict[int, list[Op]]) -> Plan:
        plan, made = Plan(), {name for ops in gaps.values() for op in ops for name in op.writes}
        for number in range(-1, len(self.graphs) + 1):
            for op in gaps[number]:
                after = [name for name in op.after if name in made] + [f"piece {number - 1}"] * (
                    number > 0
                )
                # An op is on the comm lane because it must not run beside that lane's others, which are in the graphs.
                plan.add([replace(op, after=after, lane=MAIN if op.lane == COMM else op.lane)])
            if 0 <= number < len(self.graphs):
                name, after = (
                    f"piece {number}",
                    [name for op in gaps[number - 1] for name in op.writes],
                )
                plan.add([Op(name, None, MAIN, self.graphs[number].replay, [], [name], after)])
        return plan

    def replay(self, edit: Callable[[Schedule], Schedule]) -> dict[str, Any]:
        """Returns what the uncaptured ops have made. `edit` may put others in their place."""
        self.lanes.run(edit(self.schedule), buffers := dict(self.handed))
        return {name: value for name, value in buffers.items() if name not in self.handed}

    def release(self) -> None:
        for graph in self.graphs:
            graph.reset()
