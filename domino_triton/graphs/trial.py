"""Trial passes: a program runs on a call's inputs, and leaves the job as it was.

A trial sends nothing over dp, because the other replicas may not be making one. Whatever gradients a sharded optimizer
holds wait in host memory meanwhile.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from ..kernels.launch import compile_only
from ..planning.passes import BackwardVariant, Buffers, Pass, launch
from ..planning.program import Program
from ..scheduler.collectives import without_communication
from ..scheduler.plan import Op, Schedule
from .recording import Recording

SEGMENTS = 256  # of a tensor, in its sketch
Sketches = dict[str, Tensor]

_IN_TRIAL = ContextVar("in a trial", default=False)


def in_trial() -> bool:
    """If so, an op must keep nothing for later calls."""
    return _IN_TRIAL.get()


@contextmanager
def _trial(program: Program) -> Iterator[None]:
    owners = program.owners if program.call.differentiable else []
    held = {
        owner: [each.cpu() for each in owner.accumulators()]
        for owner in owners
        if owner.holds_gradients()
    }
    for owner in held:
        torch._foreach_zero_(owner.accumulators())
    token = _IN_TRIAL.set(True)
    try:
        with torch.no_grad():
            yield
    finally:
        _IN_TRIAL.reset(token)
        for owner in owners:
            torch._foreach_zero_(owner.accumulators())
            for accumulator, saved in zip(owner.accumulators(), held.get(owner, ()), strict=False):
                accumulator.copy_(saved)


def sketch(tensor: Tensor) -> Tensor:
    """fp32 [2, segments], on the device: the sum and the norm of each segment of the tensor."""
    if tensor.is_contiguous():
        flat = tensor.view(-1)
        whole = len(flat) // SEGMENTS * SEGMENTS
        parts = [flat[:whole].view(SEGMENTS, whole // SEGMENTS), flat[whole:, None]]
    else:
        parts = [tensor.flatten(1)]
    sums = [part.sum(1, dtype=torch.float32) for part in parts]
    norms = [torch.linalg.vector_norm(part, dim=1, dtype=torch.float32) for part in parts]
    return torch.stack([torch.cat(sums), torch.cat(norms)])


def _add_sketches(sketches: Sketches, name: str, value: Any) -> None:
    tensors = [
        leaf
        for leaf in pytree.tree_leaves(value)
        if isinstance(leaf, Tensor) and leaf.is_floating_point()
    ]
    if tensors:
        sketches[name] = torch.cat([sketch(tensor) for tensor in tensors], 1)


def _without_dp(sketches: Sketches, schedule: Schedule) -> Schedule:
    """The dp collectives do nothing, except that the gradients which they would have sent are sketched."""

    def stand_in(op: Op, *values: Any) -> Any:
        given = dict(zip(op.reads, values, strict=True))
        _add_sketches(
            sketches, op.name, [value for name, value in given.items() if name not in op.writes]
        )
        results = [given.get(name, {}) for name in op.writes]
        return results[0] if len(results) == 1 else results

    steps = [
        replace(step, op=replace(step.op, run=partial(stand_in, step.op)))
        if step.op.uncaptured
        else step
        for step in schedule.steps
    ]
    return replace(schedule, steps=steps)


def _made_up_gradients(
    program: Program, variant: BackwardVariant, outputs: tuple[Tensor, ...]
) -> Buffers:
    """The same in every trial, and on every rank."""
    generator = torch.Generator(program.lanes.device).manual_seed(0)
    return {
        name: output.new_empty(output.shape).normal_(std=0.01, generator=generator)
        if given
        else None
        for name, output, given in zip(program.incoming, outputs, variant.given, strict=True)
    }


def _both_passes(
    program: Program, variant: BackwardVariant | None, forward: Pass, sketches: Sketches
) -> None:
    for name, output in zip(program.outputs, forward.outputs, strict=True):
        _add_sketches(sketches, name, output)
    if variant is None:
        return
    results = forward.backward(
        variant.request, _made_up_gradients(program, variant, forward.outputs)
    )
    for name, value in results.items():
        _add_sketches(sketches, name, value)
    for owner in program.owners:
        for parameter in owner.parameters:
            name = f"{program.setup.names.get(parameter, 'a shared weight')} gradient"
            _add_sketches(sketches, name, list(owner.gradients_of([parameter])))


def launched_trial(program: Program, sources: Buffers, variant: BackwardVariant | None) -> Sketches:
    """Collective over tp. Sketches of the outputs and the gradients, by name."""
    sketches: Sketches = {}
    with _trial(program):
        forward = launch(program, (), sources, edit=partial(_without_dp, sketches))
        _both_passes(program, variant, forward, sketches)
    return sketches


def replayed_trial(program: Program, sources: Buffers, recording: Recording) -> Sketches:
    """The same, from the recording's graphs."""
    sketches: Sketches = {}
    edit = partial(_without_dp, sketches)
    with _trial(program):
        forward = Pass(
            recording.forward(sources, edit), lambda _, incoming: recording.backward(incoming, edit)
        )
        _both_passes(program, recording.variant, forward, sketches)
    return sketches


def ask_for_kernels(program: Program, sources: Buffers) -> None:
    """Takes Triton through the program's launches, with no kernel or collective run. A rank can do so alone."""
    # A call that never gets a backward pass need not have the memory for one.
    with compile_only(), without_communication(), suppress(torch.OutOfMemoryError):
        launched_trial(program, sources, BackwardVariant.usual(program))
