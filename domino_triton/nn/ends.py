"""The first and the last sublayer of a stack, which take its input and hand out its output."""

from ..planning.op_context import OpContext
from ..planning.rows import pad_rows
from ..planning.setup import Setup
from ..planning.sublayer import Sources, Sublayer
from ..scheduler.plan import Op

INPUT = "input"


class Entry(Sublayer[OpContext]):
    exact = complete = True

    def sources(self, setup: Setup) -> Sources:
        return {INPUT: lambda inputs: pad_rows(inputs.x, setup.rows).detach()}

    def outer_ops(self, ctx: OpContext) -> list[Op]:
        return [ctx.op("rows", lambda x: x[ctx.chunk.rows], x=INPUT, writes=ctx.partial)]


class Exit(Sublayer[OpContext]):
    exact = complete = True

    def outputs(self, ctx: OpContext) -> list[tuple[str, str]]:
        return [(ctx.normed, ctx.d_normed[0])]
