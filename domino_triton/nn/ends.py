"""The first and the last sublayer of a stack, which take its input and hand out its output."""

import torch

from ..planning.op_context import OpContext
from ..planning.rows import pad_rows
from ..planning.setup import Setup
from ..planning.sublayer import RowFormat, Sources, Sublayer
from ..scheduler.plan import Op

INPUT = "input"  # [all rows, hidden]
STREAM_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class _End(Sublayer[OpContext]):
    """An end of a stack. Its rows are the residual stream itself, whole on every rank."""

    replicated = True

    def __init__(self, hidden: int) -> None:
        super().__init__(hidden, norm=None)

    def input_format(self, setup: Setup) -> RowFormat:
        """Returns the residual stream's type, under autocast too."""
        return RowFormat(setup.call.residual_dtype)


class StackInput(_End):
    """Cuts the stack's input into chunks."""

    def sources(self, setup: Setup) -> Sources:
        return {INPUT: lambda inputs: pad_rows(inputs.x, setup.rows).detach()}

    def outer_ops(self, ctx: OpContext) -> list[Op]:
        return [ctx.op("rows", lambda x: x[ctx.chunk.rows], x=INPUT, writes=ctx.partial)]


class StackOutput(_End):
    """Returns the residual stream."""

    def outputs(self, ctx: OpContext) -> list[tuple[str, str]]:
        return [(ctx.normed, ctx.d_normed[0])]
