"""The schedules for one kind of call, and the autograd function that runs them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..scheduler.lanes import Lanes
from ..scheduler.plan import Plan, Schedule
from .buckets import Bucket
from .ledger import Ledger
from .plans import Planner


class Program:
    """`outputs` are buffers of the last sublayer, each with the buffer in which its gradient comes back.

    `ledger(sync)` makes a ledger, and is None when no gradient is wanted. `input_gradient` says whether the first
    sublayer's "d partial" is.
    """

    def __init__(
        self,
        planner: Planner,
        lanes: Lanes,
        outputs: Sequence[tuple[str, str]],
        ledger: Callable[[bool], Ledger] | None,
        input_gradient: bool,
    ) -> None:
        self.planner, self.setup, self.lanes, self.ledger = planner, planner.setup, lanes, ledger
        last = [planner.site(planner.last, chunk) for chunk in self.setup.chunks]
        self.outputs = [site[name] for name, _ in outputs for site in last]
        self.incoming = [site[name] for _, name in outputs for site in last]
        self.outgoing = [planner.site(0, chunk)["d partial"] for chunk in self.setup.chunks] if input_gradient else []
        self._forward: dict[tuple[Bucket, ...], Schedule] = {}
        self._backward: dict[bool, tuple[Schedule, list[str]]] = {}
        self.saved = self._backward_plan(True)[0].needs() - set(self.incoming) if ledger else set()

    def _backward_plan(self, sync: bool) -> tuple[Plan, list[str]]:
        assert self.ledger is not None
        plan = self.planner.backward(ledger := self.ledger(sync))
        plan.prune([*ledger.results, *self.outgoing])  # So the pass stops where everything before it is frozen.
        return plan, ledger.results

    def forward(self, stale: tuple[Bucket, ...] = ()) -> Schedule:
        if stale not in self._forward:
            self._forward[stale] = self.planner.forward(stale).schedule(self.saved | set(self.outputs))
        return self._forward[stale]

    def backward(self, sync: bool = True) -> tuple[Schedule, list[str]]:
        if sync not in self._backward:
            plan, results = self._backward_plan(sync)
            homes = {name: lane for name, lane in self.forward().homes.items() if name in self.saved}
            self._backward[sync] = plan.schedule([*results, *self.outgoing], homes), results
        return self._backward[sync]

    def __str__(self) -> str:
        return f"forward\n{self.forward()}" + (f"\nbackward\n{self.backward()[0]}" if self.ledger else "")


class Run(torch.autograd.Function):
    """One node for the whole stack, so that the plan, not autograd, orders the backward pass."""

    @staticmethod
    def forward(
        ctx: Any,
        program: Program,
        buffers: dict[str, Any],
        stale: tuple[Bucket, ...],
        syncs: Callable[[], bool],
        x: Tensor | None,
        *parameters: Tensor,
    ) -> tuple[Tensor, ...]:
        program.lanes.run(program.forward(stale), buffers)
        outputs = tuple(buffers[name].detach() for name in program.outputs)
        ctx.program, ctx.buffers = program, {name: buffers[name] for name in program.saved}
        ctx.syncs, ctx.synced, ctx.parameters = syncs, syncs(), parameters
        ctx.result = outputs[0].shape, outputs[0].dtype, outputs[0].device
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*parameters)
        buffers.clear()
        return outputs

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
        program, buffers, ctx.buffers = ctx.program, ctx.buffers, None
        if buffers is None:
            raise RuntimeError(
                "backward ran twice through one forward pass, whose buffers it reuses; add the losses first"
            )
        _ = ctx.saved_tensors  # Raises if a weight has changed since the forward pass.
        shape, dtype, device = ctx.result
        for number, (name, gradient) in enumerate(zip(program.incoming, incoming, strict=True)):
            if gradient is None and number < len(program.setup.chunks):
                gradient = torch.zeros(shape, dtype=dtype, device=device)
            buffers[name] = None if gradient is None else gradient.contiguous()
        schedule, results = program.backward(ctx.synced and ctx.syncs())
        program.lanes.run(schedule, buffers)
        found = {parameter: gradient for name in results for parameter, gradient in buffers.pop(name).items()}
        d_x = torch.cat([buffers.pop(name) for name in program.outgoing]) if program.outgoing else None
        return None, None, None, None, d_x, *(found.pop(parameter, None) for parameter in ctx.parameters)
