"""An offloaded optimizer's step: the resident one's arithmetic, on each block in turn."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..sharding.masters import Slice
from .fused_adam import FusedAdam, entry_of, moments_of
from .guards import step_unless
from .host_state import MASTER, HostState, follows_elements
from .streaming import Block, BlockStream, Piece, Span

Group = dict[str, Any]
State = dict[str, Any]


class OffloadedStep:
    """Steps slices whose masters and state are in `host`, and writes their weights.

    `inner` has all the parameter groups. The optimizer that steps may have only some, as Muon's
    AdamW does, and shares its state.
    """

    def __init__(self, host: HostState, inner: Optimizer, device: torch.device) -> None:
        self.host = host
        self.inner = inner
        self.stream = BlockStream(host, device)

    def with_kernel(
        self,
        fused: FusedAdam,
        optimizer: Optimizer,
        stepped: Collection[Slice],
        skipped: Tensor,
        divisor: Tensor,
    ) -> None:
        """Steps torch's Adam with our kernel."""
        for own in stepped:
            state = optimizer.state[own.master]
            if not state:
                state["step"] = own.gradient.new_zeros(())
                for name in moments_of(self.inner.param_groups[self.host.group_of[own].number]):
                    state[name] = self.host.zeros(own, name)
        fused.count_steps([optimizer.state[own.master] for own in stepped], skipped)

        def step(block: Block) -> None:
            group = self.inner.param_groups[block.group.number]
            entries = []
            for piece in block.pieces:
                state = piece.staged | {"step": optimizer.state[piece.own.master]["step"]}
                master = piece.staged[MASTER]
                entries.append(entry_of(master, piece.gradient, piece.weight, state, group))
            dtype = block.pieces[0].own.weight.dtype
            fused.launch(block.number, entries, dtype, group, skipped, divisor)

        self.stream.run(self._blocks(stepped), step)

    def with_torch(
        self,
        optimizer: Optimizer,
        stepped: Collection[Slice],
        skipped: Tensor,
        divisor: Tensor,
        has_state: bool,
    ) -> bool:
        """Does `step_unless` for each block, whose pieces stand in for the parameters."""
        if not has_state and skipped:
            return False
        blocks = self._blocks(stepped)
        last_blocks = {block.group.number: block for block in blocks}

        def step(block: Block) -> None:
            group = self.inner.param_groups[block.group.number]
            states = {}
            for piece in block.pieces:
                master = piece.staged[MASTER]
                master.grad = piece.gradient
                states[master] = _staged_state(piece, optimizer.state.get(piece.own.master, {}))
            with standing_in(optimizer, group, states) as stand_in:
                step_unless(skipped, optimizer, divisor, has_state)
            for piece in block.pieces:
                master = piece.staged[MASTER]
                master.grad = None
                self._keep_state(optimizer, piece, states[master])
            block.write_weights()
            if block is last_blocks[block.group.number]:  # Some count their steps in the group.
                group.update(stand_in, params=group["params"])

        self.stream.run(blocks, step)
        return True

    def _blocks(self, stepped: Collection[Slice]) -> list[Block]:
        return self.stream.blocks("whole", [Span(own, range(len(own.weight))) for own in stepped])

    def _keep_state(self, optimizer: Optimizer, piece: Piece, state: State) -> None:
        """Sends home the tensors that a step has made. The last piece's state is the slice's."""
        for key, value in state.items():
            if not follows_elements(value):
                continue
            home = self.host.group_of[piece.own].home(piece.own, key, value.dtype)
            if key not in piece.staged:  # A setting has changed, such as a momentum that was 0.
                home[piece.values].copy_(value, non_blocking=True)
            elif value is not piece.staged[key]:
                piece.staged[key].copy_(value)
            state[key] = home
        if piece.is_last and state:
            optimizer.state[piece.own.master] = state


def _staged_state(piece: Piece, state: State) -> State:
    """A slice's state for one piece. All begin from its scalars, and only the last changes them."""
    staged = {}
    for key, value in state.items():
        if follows_elements(value):
            value = piece.staged[key]
        elif isinstance(value, Tensor) and not piece.is_last:
            value = value.clone()
        staged[key] = value
    return staged


@contextmanager
def standing_in(optimizer: Optimizer, group: Group, states: dict[Tensor, State]) -> Iterator[Group]:
    """Gives the optimizer only these parameters and states, and yields their copy of `group`."""
    groups = optimizer.param_groups
    state = optimizer.state
    stand_in = group | {"params": list(states)}
    optimizer.param_groups = [stand_in]
    optimizer.state = defaultdict(dict, states)
    try:
        yield stand_in
        states.update({parameter: optimizer.state[parameter] for parameter in states})
    finally:
        optimizer.param_groups = groups
        optimizer.state = state
