"""A program's two passes, captured in CUDA graphs."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from ..planning.passes import BackwardVariant, Buffers, Edit, Stale, as_planned
from ..planning.program import Program
from .pool import Pool, borrowed
from .segments import GraphSegments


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
        self,
        program: Program,
        stale: Stale,
        sources: Buffers,
        variant: BackwardVariant | None,
        pool: Pool,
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
        self.passes = [GraphSegments(program.forward(stale), buffers, pool)]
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
        self.passes.append(GraphSegments(program.backward(variant.request).schedule, buffers, pool))
        self.results = pytree.tree_map_only(Tensor, borrowed, buffers)

    def _replay(
        self, pieces: GraphSegments, targets: list[Tensor], given: Buffers, edit: Edit
    ) -> Buffers:
        self.pool.enter()
        _copy(targets, _tensors(given))
        made = pieces.replay(edit)
        if self.tp.nccl:
            self.tp.all_reduce(
                self.token
            )  # NCCL's watchdog sees no replay, but it sees this wait behind a stuck one.
        return made

    def forward(self, sources: Buffers, edit: Edit = as_planned) -> tuple[Tensor, ...]:
        self._replay(self.passes[0], self.sources, sources, edit)
        return copied(self.outputs)

    def backward(self, incoming: Buffers, edit: Edit = as_planned) -> Buffers:
        return self._replay(self.passes[1], self.incoming, incoming, edit) | copied(self.results)

    def release(self) -> None:
        while self.passes:
            self.passes.pop().release()
