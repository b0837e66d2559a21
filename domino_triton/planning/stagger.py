"""Keeps two compute streams out of lockstep.

Left alone, two chunks may come to run the same op side by side, end together, and both wait for their collectives. A
staggered chunk starts its turn only when the one before it has reached the op that feeds its collective.
"""

from collections.abc import Sequence

from ..scheduler.plan import COMM, MAIN, SECOND, Op


def _nothing() -> None:
    pass


def staggered(ops: Sequence[Op]) -> list[Op]:
    """A turn is a run of chunks' ops on one compute lane. One that feeds no collective hands over at its last op."""
    sent = {name for op in ops if op.lane == COMM and op.chunk is not None for name in op.inputs}
    result: list[Op] = []
    handover, feeds = None, False
    for op in ops:
        if op.chunk is not None and op.lane in (MAIN, SECOND):
            if handover is not None and (before := result[handover]).lane != op.lane:
                baton, feeds = f"baton {len(result)}", False
                result.insert(
                    handover, Op("hand over", before.chunk, before.lane, _nothing, writes=[baton])
                )
                result.append(Op("take over", op.chunk, op.lane, _nothing, after=[baton]))
            if (sends := not sent.isdisjoint(op.writes)) or not feeds:
                handover, feeds = len(result), sends
        result.append(op)
    return result
