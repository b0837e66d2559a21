"""The two ways to run a program: op by op, or from a recording of its graphs."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from ..scheduler.pieces import Pieces
from ..scheduler.plan import Schedule
from ..scheduler.pool import Pool, borrowed
from ..sharding.shards import ShardedBucket
from .program import Program, Request

Buffers = dict[str, Any]
Stale = tuple[ShardedBucket, ...]
Edit = Callable[[Schedule], Schedule]  # of a schedule that is about to run


def _as_planned(schedule: Schedule) -> Schedule:
    return schedule


class Pass(NamedTuple):
    """A forward pass that has run. `backward` takes the outputs' gradients, and gives what its plan leaves."""

    outputs: tuple[Tensor, ...]
    backward: Callable[[Request, Buffers], Buffers]


class Variant(NamedTuple):
    """All that selects a backward pass's kernels."""

    request: Request
    given: tuple[bool, ...]  # whether each output has a gradient

    @classmethod
    def of(cls, request: Request, incoming: Buffers) -> "Variant":
        return cls(request, tuple([gradient is not None for gradient in incoming.values()]))

    @classmethod
    def usual(cls, program: Program) -> "Variant | None":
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
    program: Program, edit: Edit, buffers: Buffers, request: Request, incoming: Buffers
) -> Buffers:
    buffers |= incoming
    with program.setup.watch_launch(Variant.of(request, incoming), True):
        program.lanes.run(edit(program.backward(request).schedule), buffers)
    return buffers


def launch(
    program: Program,
    stale: Stale,
    sources: Buffers,
    look: Callable[[Buffers], None] | None = None,
    edit: Edit = _as_planned,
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


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Tensor)]


def _copy(targets: Sequence[Tensor], tensors: Sequence[Tensor]) -> None:
    if targets:
        torch._foreach_copy_(list(targets), list(tensors))


def copied(tree: Any) -> Any:
    """With tensors of its own, in few launches."""
    copies = pytree.tree_map_only(Tensor, torch.empty_like, tree)
    _copy(_tensors(copies), _tensors(tree))
    return copies


class Recording:
    """One size's forward pass, and the backward pass that is expected to follow it.

    They are captured together, while the allocator knows which memory the first leaves for the second. Afterwards a
    recording owns none, and whatever goes in or comes out is copied.
    """

    @torch.inference_mode(False)
    @torch.no_grad()
    def __init__(
        self, program: Program, stale: Stale, sources: Buffers, variant: Variant | None, pool: Pool
    ) -> None:
        self.variant, self.pool, self.tp = variant, pool, program.setup.tp
        self.token = torch.zeros((), device=pool.lanes.device)
        self.incoming: list[Tensor] = []
        pool.prepare()
        with pool.capturing():  # These two only allocate, and are never replayed.
            buffers = program.weights | pytree.tree_map_only(Tensor, Tensor.clone, sources)
        self.sources = [
            borrowed(tensor) for tensor in _tensors([buffers[name] for name in sources])
        ]
        self.passes = [Pieces(program.forward(stale), buffers, pool)]
        self.outputs = tuple(borrowed(buffers[name]) for name in program.outputs)
        if variant is None:
            return
        buffers = {name: buffers[name] for name in program.saved}
        with pool.capturing():
            for name, output, given in zip(
                program.incoming, self.outputs, variant.given, strict=True
            ):
                buffers[name] = output.new_zeros(output.shape) if given else None
        self.incoming = [
            borrowed(tensor) for tensor in _tensors([buffers[name] for name in program.incoming])
        ]
        self.passes.append(Pieces(program.backward(variant.request).schedule, buffers, pool))
        self.results = pytree.tree_map_only(Tensor, borrowed, buffers)

    def _replay(self, pieces: Pieces, targets: list[Tensor], given: Buffers, edit: Edit) -> Buffers:
        self.pool.enter()
        _copy(targets, _tensors(given))
        made = pieces.replay(edit)
        if self.tp.nccl:
            self.tp.all_reduce(
                self.token
            )  # NCCL's watchdog sees no replay, but it sees this wait behind a stuck one.
        return made

    def forward(self, sources: Buffers, edit: Edit = _as_planned) -> tuple[Tensor, ...]:
        self._replay(self.passes[0], self.sources, sources, edit)
        return copied(self.outputs)

    def backward(self, incoming: Buffers, edit: Edit = _as_planned) -> Buffers:
        return self._replay(self.passes[1], self.incoming, incoming, edit) | copied(self.results)

    def release(self) -> None:
        while self.passes:
            self.passes.pop().release()
