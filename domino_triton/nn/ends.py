"""The first and the last sublayer of a stack, which take its input and hand out its output."""

from ..planning.op_context import Site
from ..planning.rows import pad_rows
from ..planning.setup import Setup
from ..planning.sublayer import Sources, Sublayer
from ..scheduler.plan import Op

INPUT = "input"


class Entry(Sublayer[Site]):
    exact = complete = True

    def sources(self, setup: Setup) -> Sources:
        return {INPUT: lambda inputs: pad_rows(inputs.x, setup.rows).detach()}

    def outer_ops(self, site: Site) -> list[Op]:
        return [site.op("rows", lambda x: x[site.chunk.rows], x=INPUT, writes=site.partial)]


class Exit(Sublayer[Site]):
    exact = complete = True

    def outputs(self, site: Site) -> list[tuple[str, str]]:
        return [(site.normed, site.d_normed[0])]
