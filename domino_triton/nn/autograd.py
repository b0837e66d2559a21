"""The autograd function that runs a program: one node for a whole stack, so that the plan orders the backward pass."""

import contextvars
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..graphs.replays import Replays
from ..planning.call import Call, Inputs
from ..planning.passes import Buffers, Pass, launch
from ..planning.program import BackwardRequest, Program
from ..scheduler.capturing import on_replay
from ..sharding.record import ParameterRecord
from ..sharding.shards import ShardedBucket


class Results(NamedTuple):
    """Each output as its chunks."""

    last: list[tuple[Tensor, ...]]  # the last sublayer's
    side: list[tuple[Tensor, ...]]  # any sublayer's, in their order


def run_program(
    program: Program,
    inputs: Inputs,
    syncs: Callable[[], bool],
    replays: Replays | None,
    prepare: Callable[[Program, Buffers], None],
) -> Results:
    """`syncs` says whether gradients are to leave this dp rank, now and later. Without `replays` it is launched.

    `prepare` comes before the forward pass, and gets its sources.
    """
    stale = tuple(owner for owner in program.owners if owner.stale)
    for owner in stale:
        owner.reconcile()
    if program.owners:
        on_replay(partial(_mark_gathered, stale) if stale else partial(_gather, program.owners))

    def forward() -> Pass:
        sources = program.sources_of(inputs)
        prepare(program, sources)
        return (
            replays.forward(program, stale, sources, syncs())
            if replays
            else launch(program, stale, sources)
        )

    with torch.set_grad_enabled(
        program.call.differentiable
    ):  # An adapter that is off still has `requires_grad`.
        outputs = _Node.apply(program, forward, syncs, inputs.x, *program.call.parameters)
    count = len(program.setup.chunks)
    every, side = (
        [outputs[at : at + count] for at in range(0, len(outputs), count)],
        program.first_side_output // count,
    )
    return Results(every[:side], every[side:])


def _gather(owners: Sequence[ShardedBucket]) -> None:
    for owner in reversed(owners):
        if owner.stale:
            owner.gather()


def _mark_gathered(owners: Sequence[ShardedBucket]) -> None:
    for owner in owners:
        owner.stale = False


def _mark(marks: Sequence[tuple[ParameterRecord, bool, bool]]) -> None:
    for record, held, unsent in marks:
        record.held, record.unsent = held, unsent
    on_replay(partial(_mark, marks))


def _versions(program: Program) -> list[tuple[int, torch.dtype]]:
    return [(parameter._version, parameter.dtype) for parameter in program.call.parameters]


def _refuse_changes(program: Program, before: list[tuple[int, torch.dtype]]) -> None:
    if (now := _versions(program)) != before:
        changed = next(
            p for p, a, b in zip(program.call.parameters, before, now, strict=True) if a != b
        )
        raise RuntimeError(
            f"{program.setup.names[changed]} was modified by an inplace operation, such as an optimizer's step, "
            "a load, a cast or a new optimizer, between this forward pass and its backward pass; call backward() first"
        )


def _asked_for(call: Call, nodes: Sequence[tuple[Any, int]]) -> tuple[tuple[bool, ...], bool]:
    """The parameters whose gradients the engine wants, and whether it will add them to `.grad`.

    torch has no public way to ask; its own `register_multi_grad_hook` asks this way.
    """
    wanted, accumulate, own = [], True, nodes[len(nodes) - len(call.parameters) :]
    for parameter, trainable, (node, _) in zip(call.parameters, call.trainable, own, strict=True):
        try:
            wanted.append(
                trainable and parameter.requires_grad and torch._C._will_engine_execute_node(node)
            )
        except RuntimeError:  # for a leaf whose gradient torch.autograd.grad is to return
            wanted.append(True)
            accumulate = False
    return tuple(wanted), accumulate


def _warn_of_hooks(program: Program, request: BackwardRequest) -> None:
    for parameter, owner, wanted in zip(
        program.call.parameters, program.call.owners, request.wanted, strict=True
    ):
        if (
            wanted
            and owner
            and (parameter._backward_hooks or parameter._post_accumulate_grad_hooks)
        ):
            problem = "gets no gradient, since a ShardedOptimizer holds it; read it with dt.full_gradients"
        elif wanted and request.fold and parameter._backward_hooks and parameter.grad is not None:
            problem = "gets what has accumulated too, after no_sync() or in a graphed step; accumulate without them"
        else:
            continue
        warnings.warn(f"the hook on {program.setup.names[parameter]} {problem}", stacklevel=1)


def _request(ctx: Any, result_used: bool) -> BackwardRequest:
    program: Program = ctx.program
    if not program.owners and program.setup.ranks.dp.size == 1:
        # Autograd gets every gradient, and keeps those that it wants.
        return BackwardRequest(wanted=program.call.trainable, result_used=result_used)
    wanted, accumulate = _asked_for(program.call, ctx.next_functions)
    sync = ctx.synced and ctx.syncs()
    # A graph cannot ask again at each replay whether there is something to fold.
    unsent = program.call.graphed or any(
        record.unsent and p.requires_grad for p, record in program.records.items()
    )
    fold = accumulate and sync and unsent
    request = BackwardRequest(
        wanted=wanted, accumulate=accumulate, sync=sync, fold=fold, result_used=result_used
    )
    if accumulate:
        _warn_of_hooks(program, request)
    return request


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        program: Program,
        forward: Callable[[], Pass],
        syncs: Callable[[], bool],
        x: Tensor | None,
        *parameters: Tensor,
    ) -> tuple[Tensor, ...]:
        outputs, backward = forward()
        if program.call.differentiable:
            ctx.program, ctx.run = program, backward
            ctx.syncs, ctx.synced, ctx.versions = syncs, syncs(), _versions(program)
            ctx.first_output = outputs[0].shape, outputs[0].dtype
            ctx.context = (
                contextvars.copy_context()
            )  # A GPU's backward pass runs on another thread.
            ctx.set_materialize_grads(False)
        return outputs

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
        program: Program = ctx.program
        if ctx.run is None:
            raise RuntimeError(
                "backward ran twice through one forward pass, whose buffers it reuses; add the losses first, "
                "and in a pipeline use a schedule that keeps backward whole, which zero-bubble ones do not"
            )
        _refuse_changes(program, ctx.versions)
        chunks, (shape, dtype) = len(program.setup.chunks), ctx.first_output
        result_used = any(
            gradient is not None for gradient in incoming[chunks : program.first_side_output]
        )
        _, results, marks = program.backward(
            request := _request(ctx, result_used or program.call.objective is None)
        )
        run, ctx.run, given = ctx.run, None, {}
        for number, (name, gradient) in enumerate(zip(program.incoming, incoming, strict=True)):
            if gradient is None and number < chunks and not result_used:
                gradient = torch.zeros(shape, dtype=dtype, device=program.setup.ranks.device)
            given[name] = None if gradient is None else gradient.contiguous()
        ctx.context.run(_mark, marks)
        buffers = run(request, given)
        found = {
            parameter: gradient
            for name in results
            for parameter, gradient in buffers.pop(name).items()
        }
        d_x = (
            torch.cat([buffers.pop(name) for name in program.outgoing])[: program.call.size]
            if program.outgoing
            else None
        )
        return (
            None,
            None,
            None,
            d_x,
            *(found.pop(parameter, None) for parameter in program.call.parameters),
        )
