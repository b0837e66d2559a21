"""The two ways to run a program: op by op, or from a recording of its graphs."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from ..scheduler.plan import Schedule
from ..sharding.shards import ShardedBucket
from .program import BackwardRequest, Program

Buffers = dict[str, Any]
Stale = tuple[ShardedBucket, ...]
Edit = Callable[[Schedule], Schedule]  # of a schedule that is about to run


def as_planned(schedule: Schedule) -> Schedule:
    return schedule


class Pass(NamedTuple):
    """A forward pass that has run. `backward` takes the outputs' gradients, and gives what its plan leaves."""

    outputs: tuple[Tensor, ...]
    backward: Callable[[BackwardRequest, Buffers], Buffers]


class BackwardVariant(NamedTuple):
    """All that selects a backward pass's kernels."""

    request: BackwardRequest
    given: tuple[bool, ...]  # whether each output has a gradient

    @classmethod
    def of(cls, request: BackwardRequest, incoming: Buffers) -> "BackwardVariant":
        return cls(request, tuple([gradient is not None for gradient in incoming.values()]))

    @classmethod
    def usual(cls, program: Program) -> "BackwardVariant | None":
        """That of a loss on the call's main output: the objective's result, or else the hidden states."""
        if not program.call.differentiable:
            return None
        chunks = len(program.setup.chunks)
        first = chunks if program.call.objective else 0
        return cls(
            program.usual,
            tuple(first <= number < first + chunks for number in range(len(program.incoming))),
        )


def _launch_backward(
    program: Program, edit: Edit, buffers: Buffers, request: BackwardRequest, incoming: Buffers
) -> Buffers:
    buffers |= incoming
    with program.setup.watch_launch(BackwardVariant.of(request, incoming), True):
        program.lanes.run(edit(program.backward(request).schedule), buffers)
    return buffers


def launch(
    program: Program,
    stale: Stale,
    sources: Buffers,
    look: Callable[[Buffers], None] | None = None,
    edit: Edit = as_planned,
) -> Pass:
    """`look` sees the buffers that the forward pass leaves."""
    buffers = program.weights | sources
    with program.setup.watch_launch("forward", not program.call.differentiable):
        program.lanes.run(edit(program.forward(stale)), buffers)
    if look:
        look(buffers)
    outputs = tuple(buffers[name].detach() for name in program.outputs)
    return Pass(
        outputs,
        partial(_launch_backward, program, edit, {name: buffers[name] for name in program.saved}),
    )
