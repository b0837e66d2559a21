"""A program's two passes, captured in CUDA graphs."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from ..planning.offload import HOST_MEMORY
from ..planning.packed import copy_tensors
from ..planning.passes import (
    BackwardVariant,
    Buffers,
    ScheduleEdit,
    StaleBuckets,
    as_planned,
    tensors_in,
)
from ..planning.program import Program
from .pool import Pool, borrowed
from .segments import GraphSegments


class Recording:
    """One size's forward pass, and the backward pass that is expected to follow it.

    Phases:
        captured  Both passes are captured when it is made, together, while the allocator knows
                  which memory the first leaves for the second. Nothing is computed.
        replayed  `forward`, and then `backward` if nothing else has used the pool in between.
        released  `passes` is empty.

    A recording owns no memory. These are borrowed from the pool, and are copied in or out:
        sources   What the forward pass takes from the batch.
        outputs   What it returns.
        incoming  The gradients of those outputs that have one under `variant`.
        results   What the backward pass leaves, by name.

    `variant` is None for a call with no backward pass.
    """

    @torch.inference_mode(False)
    @torch.no_grad()
    def __init__(
        self,
        program: Program,
        stale: StaleBuckets,
        sources: Buffers,
        variant: BackwardVariant | None,
        pool: Pool,
    ) -> None:
        self.variant = variant
        self.pool = pool
        self.tp = program.setup.tp
        self.incoming: list[Tensor] = []
        self._heartbeat = torch.zeros((), device=pool.lanes.device)

        pool.prepare()
        with pool.capturing():  # It only allocates, and is never replayed.
            buffers = program.weights | pytree.tree_map_only(Tensor, Tensor.clone, sources)
        buffers[HOST_MEMORY] = pool.host
        self.sources = _borrow(buffers, sources)
        self.passes = [GraphSegments(program.forward(stale), buffers, pool)]
        self.outputs = tuple(_borrow(buffers, program.outputs))
        if variant is None:
            return

        buffers = {name: buffers[name] for name in program.saved}
        gradients = zip(program.incoming, self.outputs, variant.given, strict=True)
        with pool.capturing():  # It only allocates, too.
            for name, output, given in gradients:
                buffers[name] = output.new_zeros(output.shape) if given else None
        self.incoming = _borrow(buffers, program.incoming)
        self.passes.append(GraphSegments(program.backward(variant.request).schedule, buffers, pool))
        self.results = pytree.tree_map_only(Tensor, borrowed, buffers)

    def forward(self, sources: Buffers, edit: ScheduleEdit = as_planned) -> tuple[Tensor, ...]:
        self._replay(self.passes[0], self.sources, sources, edit)
        return copied(self.outputs)

    def backward(self, incoming: Buffers, edit: ScheduleEdit = as_planned) -> Buffers:
        from_outside_graphs = self._replay(self.passes[1], self.incoming, incoming, edit)
        return from_outside_graphs | copied(self.results)

    def release(self) -> None:
        while self.passes:
            self.passes.pop().release()

    def _replay(
        self,
        segments: GraphSegments,
        static_inputs: list[Tensor],
        inputs: Buffers,
        edit: ScheduleEdit,
    ) -> Buffers:
        self.pool.wait_for_last_user()
        copy_tensors(static_inputs, tensors_in(inputs))
        results = segments.replay(edit)
        if self.tp.nccl:
            # NCCL's watchdog sees no replay, but it sees this collective wait behind a stuck one.
            self.tp.all_reduce(self._heartbeat)
        return results


def copied(tree: Any) -> Any:
    """A copy of a nest of tensors, made in few launches."""
    copies = pytree.tree_map_only(Tensor, torch.empty_like, tree)
    copy_tensors(tensors_in(copies), tensors_in(tree))
    return copies


def _borrow(buffers: Buffers, names: Iterable[str]) -> list[Tensor]:
    return [borrowed(tensor) for name in names for tensor in tensors_in(buffers[name])]
