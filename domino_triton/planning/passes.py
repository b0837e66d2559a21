"""Launches a program's two passes op by op. graphs/recording.py is the other way to run them."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils import _pytree as pytree

from ..scheduler.plan import Schedule
from ..sharding.shards import ShardedBucket
from .offload import HOST_MEMORY
from .program import BackwardRequest, Program

Buffers = dict[str, Any]
StaleBuckets = tuple[ShardedBucket, ...]  # whose new weights the forward pass gathers over dp
ScheduleEdit = Callable[[Schedule], Schedule]  # gives the schedule to run in another's place
RunBackward = Callable[[BackwardRequest, Buffers], Buffers]


def as_planned(schedule: Schedule) -> Schedule:
    return schedule


def tensors_in(value: Any) -> list[Tensor]:
    """The tensors in a buffer, or in any nest of tuples, lists and dicts."""
    return [leaf for leaf in pytree.tree_leaves(value) if isinstance(leaf, Tensor)]


class ForwardPass(NamedTuple):
    """A forward pass that has run.

    `backward` takes a request and the outputs' gradients, and returns what its schedule keeps.
    `repeats` takes the same, and says whether that would run the forward pass again.
    """

    outputs: tuple[Tensor, ...]
    backward: RunBackward
    repeats: Callable[[BackwardRequest, Buffers], bool] = lambda request, incoming: False


class BackwardVariant(NamedTuple):
    """Everything that selects a backward pass's kernels."""

    request: BackwardRequest
    given: tuple[bool, ...]  # whether each output has a gradient

    @classmethod
    def of(cls, request: BackwardRequest, incoming: Buffers) -> "BackwardVariant":
        return cls(request, tuple([gradient is not None for gradient in incoming.values()]))

    @classmethod
    def usual(cls, program: Program) -> "BackwardVariant | None":
        """The variant for a loss on the objective's result, or with none, on the hidden states."""
        if not program.call.differentiable:
            return None
        chunks = len(program.setup.chunks)
        first = chunks if program.call.objective else 0
        of_loss = program.read_gradients.intersection(program.incoming[first : first + chunks])
        given = [name in of_loss for name in program.incoming]
        return cls(program.usual, tuple(given))


def launch(
    program: Program,
    stale: StaleBuckets,
    sources: Buffers,
    inspect: Callable[[Buffers], None] | None = None,
    edit: ScheduleEdit = as_planned,
) -> ForwardPass:
    """Runs the forward pass. `inspect` is shown the buffers that it leaves."""
    buffers = program.weights | sources
    if program.offloading:
        buffers[HOST_MEMORY] = program.slabs.for_pass()
    ends_call = not program.call.differentiable
    with program.setup.watch_launch("forward", ends_call):
        program.lanes.run(edit(program.forward(stale)), buffers)
    if inspect is not None:
        inspect(buffers)
    outputs = tuple(buffers[name].detach() for name in program.outputs)
    saved = {name: buffers[name] for name in program.saved}
    return ForwardPass(outputs, partial(_launch_backward, program, edit, saved))


def _launch_backward(
    program: Program,
    edit: ScheduleEdit,
    buffers: Buffers,
    request: BackwardRequest,
    incoming: Buffers,
) -> Buffers:
    buffers |= incoming
    with program.setup.watch_launch(BackwardVariant.of(request, incoming), True):
        program.lanes.run(edit(program.backward(request).schedule), buffers)
    return buffers
