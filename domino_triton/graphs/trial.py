"""Trial passes: a program runs on a call's inputs, and leaves the job as it was.

A trial sends nothing over dp, because the other replicas may not be making one. Whatever gradients
lie in sharded buckets wait in host memory meanwhile.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..kernels.launch import compile_only
from ..planning.passes import BackwardVariant, Buffers, ForwardPass, launch, tensors_in
from ..planning.program import BackwardRequest, Program
from ..scheduler.collectives import without_communication
from ..scheduler.plan import Op, Schedule
from .recording import Recording

SKETCH_PARTS = 256
Sketches = dict[str, Tensor]  # of a trial's outputs and gradients, by name

_IN_TRIAL = ContextVar("in a trial", default=False)


def in_trial() -> bool:
    """Whether ops are running in a trial, and so must keep nothing for later calls."""
    return _IN_TRIAL.get()


@contextmanager
def keeping_nothing() -> Iterator[None]:
    """Inside the block, `in_trial` is true."""
    token = _IN_TRIAL.set(True)
    try:
        yield
    finally:
        _IN_TRIAL.reset(token)


def launched_trial(program: Program, sources: Buffers, variant: BackwardVariant | None) -> Sketches:
    """Launches both passes, and sketches their results. It is collective over tp."""
    sketches: Sketches = {}
    with _gradients_set_aside(program), keeping_nothing(), torch.no_grad():
        forward = launch(program, (), sources, edit=partial(_without_dp, sketches))
        _finish_trial(program, variant, forward, sketches)
    return sketches


def replayed_trial(
    program: Program,
    sources: Buffers,
    recording: Recording,
    check_outputs: Callable[[Sketches], None],
) -> Sketches:
    """Replays both passes, and sketches their results. It is collective over tp.

    `check_outputs` comes between them, since a wrong forward pass may leave wild indices.
    """
    sketches: Sketches = {}
    edit = partial(_without_dp, sketches)

    def backward(request: BackwardRequest, incoming: Buffers) -> Buffers:
        check_outputs(sketches)
        return recording.backward(incoming, edit)

    with _gradients_set_aside(program), keeping_nothing(), torch.no_grad():
        forward = ForwardPass(recording.forward(sources, edit), backward)
        _finish_trial(program, recording.variant, forward, sketches)
    return sketches


def ask_for_kernels(program: Program, sources: Buffers) -> None:
    """Takes Triton through the program's launches, and runs none. A rank can do so alone."""
    # A call that never gets a backward pass need not have the memory for one.
    with compile_only(), without_communication(), suppress(torch.OutOfMemoryError):
        launched_trial(program, sources, BackwardVariant.usual(program))


def sketch(tensor: Tensor) -> Tensor:
    """The sum and the norm of each part of a tensor, as fp32 [2, parts] on the device."""
    if tensor.is_contiguous():
        flat = tensor.view(-1)
        length = len(flat) // SKETCH_PARTS
        even, rest = flat.split([SKETCH_PARTS * length, len(flat) % SKETCH_PARTS])
        matrices = [even.view(SKETCH_PARTS, length), rest[:, None]]
    else:
        matrices = [tensor.flatten(1)]
    sums = [matrix.sum(1, dtype=torch.float32) for matrix in matrices]
    norms = [torch.linalg.vector_norm(matrix, dim=1, dtype=torch.float32) for matrix in matrices]
    return torch.stack([torch.cat(sums), torch.cat(norms)])


def _add_sketch(sketches: Sketches, name: str, value: Any) -> None:
    tensors = [tensor for tensor in tensors_in(value) if tensor.is_floating_point()]
    if tensors:
        sketches[name] = torch.cat([sketch(tensor) for tensor in tensors], 1)


@contextmanager
def _gradients_set_aside(program: Program) -> Iterator[None]:
    """The block starts with the sharded buckets' gradients at zero, and they are then restored."""
    owners = program.owners if program.call.differentiable else []
    owners = [owner for owner in owners if owner.gradients.memory is not None]
    on_host = {
        owner: [accumulator.cpu() for accumulator in owner.gradients.accumulators()]
        for owner in owners
        if owner.gradients.filled
    }
    for owner in owners:
        torch._foreach_zero_(owner.gradients.accumulators())
    try:
        yield
    finally:
        for owner in owners:
            accumulators = owner.gradients.accumulators()  # The block may have added one.
            torch._foreach_zero_(accumulators)
            for accumulator, saved in zip(accumulators, on_host.get(owner, ()), strict=False):
                accumulator.copy_(saved)


def _without_dp(sketches: Sketches, schedule: Schedule) -> Schedule:
    """Replaces the dp collectives by ops that only sketch the gradients which they would send."""

    def stand_in(op: Op, *values: Any) -> Any:
        given = dict(zip(op.reads, values, strict=True))
        sent = [value for name, value in given.items() if name not in op.writes]
        _add_sketch(sketches, op.name, sent)
        results = [given.get(name, {}) for name in op.writes]
        return results[0] if len(results) == 1 else results

    steps = []
    for step in schedule.steps:
        if step.op.uncaptured:
            step = replace(step, op=replace(step.op, run=partial(stand_in, step.op)))
        steps.append(step)
    return replace(schedule, steps=steps)


def _finish_trial(
    program: Program,
    variant: BackwardVariant | None,
    forward: ForwardPass,
    sketches: Sketches,
) -> None:
    """Sketches the outputs, runs any backward pass, and sketches the gradients."""
    for name, output in zip(program.outputs, forward.outputs, strict=True):
        _add_sketch(sketches, name, output)
    if variant is None:
        return
    incoming = _made_up_gradients(program, variant, forward.outputs)
    for name, value in forward.backward(variant.request, incoming).items():
        _add_sketch(sketches, name, value)
    for owner in program.owners:
        for parameter in owner.parameters:
            name = program.setup.names.get(parameter, "a shared weight")
            _add_sketch(sketches, f"{name} gradient", list(owner.gradients.memory_of(parameter)))


def _made_up_gradients(
    program: Program,
    variant: BackwardVariant,
    outputs: tuple[Tensor, ...],
) -> Buffers:
    """Random gradients of the outputs, which are the same in every trial and on every rank."""
    generator = torch.Generator(program.lanes.device).manual_seed(0)
    gradients: Buffers = dict.fromkeys(program.incoming)
    for name, output, given in zip(program.incoming, outputs, variant.given, strict=True):
        if given:
            gradients[name] = output.new_empty(output.shape).normal_(std=0.01, generator=generator)
    return gradients
