"""Runs a program as one node of autograd's graph, so that its plan orders the backward pass."""

import contextvars
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..graphs.replays import Replays, Resize
from ..planning.call import Call, Inputs
from ..planning.passes import Buffers, ForwardPass, launch
from ..planning.program import BackwardRequest, Program
from ..scheduler.capturing import on_replay
from ..sharding.buckets import is_unsent
from ..sharding.direct_use import has_hooks
from ..sharding.meetings import exchange
from ..sharding.own_parameters import own_parameters
from ..sharding.shard import Shard
from ..sharding.sharded_tensor import ShardedTensor, layout_of
from ..sharding.shards import ShardedBucket

Outputs = list[tuple[Tensor, ...]]  # each output as its chunks, [chunk rows, ...] each
Versions = list[tuple[int, torch.dtype]]


def run_program(
    program: Program,
    inputs: Inputs,
    syncs: Callable[[], bool],
    replays: Replays | None,
    prepare: Callable[[Program, Buffers], None],
    resize: Resize | None,
) -> tuple[Outputs, Outputs]:
    """Runs the forward pass, and returns the last sublayer's outputs and the side outputs.

    syncs:   says whether gradients are to leave this dp rank. The backward pass asks again.
    replays: may replay the call from graphs. Without it the call is launched op by op.
    prepare: is called just before the forward pass, with its sources.
    resize:  lets `replays` capture other sizes ahead.
    """
    stale = tuple(owner for owner in program.owners if owner.stale)
    # A graphed step's replay gathers exactly the buckets that were stale at its capture.
    if stale:
        on_replay(partial(_mark_gathered, stale))
    elif program.owners:
        on_replay(partial(_gather_stale, program.owners))

    overwrites: dict[ShardedBucket, bool] = {}  # whether a replayed backward pass would

    def run_forward() -> ForwardPass:
        sources = program.sources_of(inputs)
        prepare(program, sources)
        if replays is None:
            return launch(program, stale, sources)
        for owner in program.owners if program.call.differentiable else ():
            overwrites[owner] = owner.gradients.expect_backward()
        return replays.forward(program, stale, sources, syncs(), resize)

    # An adapter that is switched off still has `requires_grad`.
    with torch.set_grad_enabled(program.call.differentiable):
        flat = _ProgramNode.apply(
            program,
            run_forward,
            syncs,
            overwrites,
            inputs.x,
            *program.call.parameters,
        )

    chunks = len(program.setup.chunks)
    outputs = [flat[first : first + chunks] for first in range(0, len(flat), chunks)]
    first_side_output = program.first_side_output // chunks
    return outputs[:first_side_output], outputs[first_side_output:]


class _ProgramNode(torch.autograd.Function):
    """The node. Its `ctx` holds the backward pass, which can run only once."""

    @staticmethod
    def forward(
        ctx: Any,
        program: Program,
        run_forward: Callable[[], ForwardPass],
        syncs: Callable[[], bool],
        overwrites: dict[ShardedBucket, bool],
        x: Tensor | None,
        *parameters: Tensor,
    ) -> tuple[Tensor, ...]:
        outputs, run_backward, repeats = run_forward()
        if program.call.differentiable:
            ctx.program = program
            ctx.run_backward = run_backward
            ctx.repeats = repeats
            ctx.syncs = syncs
            ctx.overwrites = overwrites
            ctx.forward_synced = syncs()
            ctx.versions = _versions(program)
            ctx.step_replays = program.slabs.step_replays
            ctx.hidden_shape = outputs[0].shape
            ctx.hidden_dtype = outputs[0].dtype
            # A GPU's backward pass runs on another thread.
            ctx.context_variables = contextvars.copy_context()
            ctx.set_materialize_grads(False)
        return outputs

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *d_outputs: Tensor | None) -> tuple[Tensor | None, ...]:
        program: Program = ctx.program
        if ctx.run_backward is None:
            raise RuntimeError(
                "backward ran twice through one forward pass, whose buffers it reuses; "
                "add the losses first, and in a pipeline use a schedule that keeps backward whole, "
                "which zero-bubble ones do not"
            )
        _refuse_changed_parameters(program, ctx.versions)
        if program.offloading and ctx.step_replays != program.slabs.step_replays:
            raise RuntimeError(
                "a step under dt.graphed ran between this forward pass and its backward pass, and "
                "has overwritten the activations that offload=True left on the host; "
                "call backward() first"
            )

        # The outputs are the hidden states, any results of the objective, then the side outputs.
        chunks = len(program.setup.chunks)
        d_results = d_outputs[chunks : program.first_side_output]
        result_used = any(gradient is not None for gradient in d_results)
        request = _request(ctx, result_used)
        _, result_names, filled = program.backward(request)
        run_backward = ctx.run_backward
        repeats = ctx.repeats
        ctx.run_backward = ctx.repeats = None

        incoming: Buffers = {}
        for number, (name, gradient) in enumerate(zip(program.incoming, d_outputs, strict=True)):
            if gradient is None and number < chunks and not result_used:
                device = program.setup.ranks.device
                gradient = torch.zeros(ctx.hidden_shape, dtype=ctx.hidden_dtype, device=device)
            incoming[name] = None if gradient is None else gradient.contiguous()
        for owner, parameters in filled.items():
            prepare = owner.gradients.before_backward
            ctx.context_variables.run(prepare, parameters, request.sync, ctx.overwrites.get(owner))
        if program.call.shard_weights:
            _join_repeated_forward(program, repeats(request, incoming))
        if request.accumulate and any(request.wanted):
            own_parameters(program.setup.ranks).gradients.average_after_backward()
        buffers = run_backward(request, incoming)

        # Popped, because autograd copies a gradient that anything else still refers to.
        gradients: dict[Tensor, Tensor] = {}
        for name in result_names:
            gradients |= buffers.pop(name)
        d_x = None
        if program.outgoing:
            d_x = torch.cat([buffers.pop(name) for name in program.outgoing])[: program.call.size]
        d_parameters = [
            _for_autograd(program, request, parameter, gradients.pop(parameter))
            if gradients and parameter in gradients
            else None
            for parameter in program.call.parameters
        ]
        return None, None, None, None, d_x, *d_parameters


def _gather_stale(owners: Sequence[ShardedBucket]) -> None:
    for owner in reversed(owners):
        if owner.stale:
            owner.gather()


def _mark_gathered(owners: Sequence[ShardedBucket]) -> None:
    for owner in owners:
        owner.stale = False


def _join_repeated_forward(program: Program, repeats: bool) -> None:
    """A replica that has replayed its forward pass may have to run it again, with its gathers."""
    ranks = program.setup.ranks
    if ranks.device.type == "cuda" and not program.call.graphed:
        anyone = any(exchange(ranks.dp, "a backward pass", repeats, ranks.timeout))
        if anyone and not repeats:
            program.gather_alone()


def _for_autograd(
    program: Program,
    request: BackwardRequest,
    parameter: Tensor,
    gradient: Tensor,
) -> Tensor:
    """Makes the gradient of a tp shard into one of the whole parameter, sharded alike."""
    ranks = program.setup.ranks
    layout = layout_of(parameter, ranks)
    if layout.is_whole and not layout.rearranged and ranks.dp.size == 1:
        return gradient
    if layout.run is not None:
        gradient = layout.run_of(gradient).clone()
    unsent = request.accumulate and not request.sync and ranks.dp.size > 1
    sharded = ShardedTensor(Shard(gradient, layout, unsent=unsent))
    sharded.from_our_layers = True
    return sharded


def _versions(program: Program) -> Versions:
    tensors = [*program.call.parameters, *program.call.module_buffers.values()]
    return [(tensor._version, tensor.dtype) for tensor in tensors]


def _refuse_changed_parameters(program: Program, before: Versions) -> None:
    now = _versions(program)
    if now == before:
        return
    names = [program.setup.names[parameter] for parameter in program.call.parameters]
    for name, old, new in zip([*names, *program.call.module_buffers], before, now, strict=True):
        if old != new:
            raise RuntimeError(
                f"{name} was modified by an inplace operation, such as "
                "an optimizer's step, a load, a cast or a new optimizer, between this forward pass "
                "and its backward pass; call backward() first"
            )


def _request(ctx: Any, result_used: bool) -> BackwardRequest:
    """What this backward pass is asked for, which the forward pass could not know."""
    program: Program = ctx.program
    call = program.call
    planned_result = result_used or call.objective is None
    dp = program.setup.ranks.dp
    if not program.owners and dp.size == 1:
        # Autograd gets every gradient, and keeps those that it wants.
        wanted = _without_unused(program, call.trainable, result_used, sync=False)
        return BackwardRequest(wanted=wanted, result_used=planned_result)

    wanted, accumulate = _wanted_by_autograd(call, ctx.next_functions)
    parameters = [(number, p) for number, p in enumerate(call.parameters) if wanted[number]]
    hooked = tuple([number for number, p in parameters if has_hooks(p) and p in program.computed])
    # A hook must see the replicas' average. Under ZeRO-3, no rank has room to keep it back.
    sync = (ctx.forward_synced and ctx.syncs()) or bool(hooked) or call.shard_weights
    # With no peers it makes no difference, and one graph serves both.
    sync = sync or all(each.size == 1 for each in [dp, *(o.peers for o in program.owners)])
    fold = accumulate and sync and not hooked and any(is_unsent(p.grad) for _, p in parameters)
    return BackwardRequest(
        wanted=_without_unused(program, wanted, result_used, sync),
        accumulate=accumulate,
        hooked=hooked if program.owners else (),
        sync=sync,
        fold=fold,
        result_used=planned_result,
    )


def _without_unused(
    program: Program,
    wanted: tuple[bool, ...],
    result_used: bool,
    sync: bool,
) -> tuple[bool, ...]:
    """Leaves a head without a gradient, unless some replica has used its result."""
    head = program.only_for_result
    if program.setup.trainable.isdisjoint(head):
        return wanted
    if sync and not program.call.labelled:  # A loss is all the replicas', and logits are one's.
        ranks = program.setup.ranks
        result_used = any(exchange(ranks.dp, "a backward pass", result_used, ranks.timeout))
    if result_used:
        return wanted
    pairs = zip(wanted, program.call.parameters, strict=True)
    return tuple([flag and parameter not in head for flag, parameter in pairs])


def _wanted_by_autograd(
    call: Call,
    next_functions: Sequence[tuple[Any, int]],
) -> tuple[tuple[bool, ...], bool]:
    """Whether autograd wants each parameter's gradient, and whether it will add them to `.grad`.

    torch has no public way to ask; its own `register_multi_grad_hook` asks this way.
    """
    wanted = []
    accumulate = True
    edges = next_functions[len(next_functions) - len(call.parameters) :]
    for parameter, trainable, (node, _) in zip(call.parameters, call.trainable, edges, strict=True):
        if not (trainable and parameter.requires_grad):
            wanted.append(False)
            continue
        try:
            wanted.append(torch._C._will_engine_execute_node(node))
        except RuntimeError:  # for a leaf whose gradient torch.autograd.grad is to return
            wanted.append(True)
            accumulate = False
    return tuple(wanted), accumulate
