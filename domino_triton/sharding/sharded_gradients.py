"""The gradients of a sharded bucket: memory that plans add into, and that `.grad` shows."""

import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import partial
from weakref import WeakMethod

import torch
from torch import Tensor

from ..scheduler.capturing import capturing, on_replay
from .buckets import Bucket, close_buckets
from .layout import Layout
from .meetings import meet
from .shard import Shard
from .sharded_tensor import ShardedTensor, laid_out


class _Slot:
    """One parameter's run of the memory, and the tensor that serves as its `.grad` at each step."""

    def __init__(self, memory: Tensor, layout: Layout, catch_up: Callable[[], None]) -> None:
        self.memory = memory
        self.layout = layout
        self.catch_up = catch_up
        self._renew()

    def _renew(self) -> None:
        self.shard = Shard(self.memory, self.layout, catch_up=self.catch_up)
        self.tensor = ShardedTensor(self.shard)
        self.unused = self._references()

    def _references(self) -> tuple[int, ...]:
        in_torch = self.tensor._use_count()  # type: ignore[attr-defined]
        return sys.getrefcount(self.tensor), sys.getrefcount(self.shard), in_torch

    def shows(self, gradient: Tensor | None) -> bool:
        return gradient is self.tensor and self.tensor.shard is self.shard

    def vacate(self, complete: bool) -> None:
        """Comes before the memory is cleared. A user who has kept the gradient keeps its values."""
        is_kept = self._references() != self.unused and not capturing()
        if is_kept:
            self.shard.local = self.memory.clone()
            self.shard.catch_up = None if complete else _refuse_incomplete
        if is_kept or self.tensor.shard is not self.shard:
            self._renew()


def _call_if_alive(method: WeakMethod[Callable[[], None]]) -> None:
    """A `.grad` must not hold its bucket, since the collector cannot see a cycle through it."""
    alive = method()
    if alive is not None:
        alive()


def _refuse_incomplete() -> None:
    raise RuntimeError(
        "this gradient was cleared before no_sync() had let it be averaged; clone it first"
    )


class ShardedGradients:
    """`.grad` is the truth. Users clear or replace it unseen, and `follow` has the memory agree.

    State:
        memory  [shard], this rank's part of the peers' average. None until `allocate`.
        buffer  [size], fp32, where whole gradients add up between reductions. It is None until the
                first `no_sync()`. Without peers it is `memory`.
        filled  The parameters that have a gradient in those two.
        unsent  `buffer` holds something that `memory` lacks. Reading a gradient then reduces it.

    Clearing a gradient writes no zeros, since the next pass most often overwrites it:
        outdated     The parameters that have no gradient, and still have an old one in `memory`.
        overwrites   The pass under way replaces what is in `memory`, and does not add to it.
        overtaken    A pass that was expected to overwrite has come after another. No more are.

    `layouts` and `parts` give each parameter's run, and where that lies in `memory`.
    """

    def __init__(
        self,
        bucket: Bucket,
        layouts: Mapping[Tensor, Layout],
        parts: Mapping[Tensor, slice],
    ) -> None:
        self.bucket = bucket
        self.layouts = layouts
        self.parts = parts
        self.memory: Tensor | None = None
        self.buffer: Tensor | None = None
        self.slots: dict[Tensor, _Slot] = {}
        self.filled: set[Tensor] = set()
        self.unsent = False
        self.outdated: set[Tensor] = set()
        self.overwrites = True
        self.overtaken = False

    def allocate(self, dtype: torch.dtype) -> None:
        """Gradients that exist stay in their old memory until the next `follow`."""
        if self.memory is not None and self.memory.dtype == dtype:
            return
        bucket = self.bucket
        device = bucket.parameters[0].device
        with torch.inference_mode(False):
            self.memory = torch.zeros(bucket.size // bucket.peers.size, dtype=dtype, device=device)
            for parameter, layout in self.layouts.items():
                run = self.memory[self.parts[parameter]]
                self.slots[parameter] = _Slot(
                    run, layout, partial(_call_if_alive, WeakMethod(self.catch_up))
                )
                parameter.grad_dtype = None  # So that a 16-bit weight can have an fp32 gradient.
        self.filled = set()
        self.outdated = set()
        if bucket.peers.size == 1:
            self.buffer = self.memory

    @property
    def _apart(self) -> Tensor | None:
        """The buffer, if it has memory of its own."""
        return None if self.buffer is self.memory else self.buffer

    def accumulators(self) -> list[Tensor]:
        """All the memory in which gradients add up."""
        return [each for each in (self.memory, self._apart) if each is not None]

    def memory_of(self, parameter: Tensor) -> Iterator[Tensor]:
        """Views of all the memory in which this rank keeps the parameter's gradient."""
        if self.memory is not None and len(self.slots[parameter].memory):
            yield self.slots[parameter].memory
        if self._apart is not None:
            yield self.bucket.view(self._apart, parameter)

    def shows(self, parameter: Tensor) -> bool:
        """Whether the parameter's `.grad` is this memory."""
        return parameter in self.filled and self.slots[parameter].shows(parameter.grad)

    def show(self, parameter: Tensor) -> None:
        parameter.grad = self.slots[parameter].tensor

    def follow(self) -> None:
        """Clears what users have cleared, and takes in what they or autograd put in `.grad`."""
        dropped = [p for p in self.filled if not self.slots[p].shows(p.grad)]
        if dropped:
            self.vacate(dropped)
            self.clear(dropped)
        for parameter in self.bucket.parameters:
            if parameter.grad is not None and parameter not in self.filled:
                slot = self.slots[parameter]
                slot.memory.copy_(laid_out(parameter.grad.detach(), slot.layout))
                self.show(parameter)
                self.filled.add(parameter)
                self.outdated.discard(parameter)

    def expect_backward(self) -> bool:
        """Says whether a pass will overwrite, for one that is replayed with its forward pass."""
        if self.bucket.peers.size == 1:
            self.overwrites = not (self.overtaken or any(map(self.shows, self.filled)))
        return self.overwrites

    def before_backward(
        self,
        parameters: Collection[Tensor],
        sync: bool,
        expected: bool | None,
    ) -> None:
        """Comes before a plan gives these parameters gradients. See `expect_backward`."""
        self.follow()
        if self.bucket.peers.size > 1:  # Only the reduction writes to `memory`, and no replay does.
            self.overwrites = sync and not self.filled
        else:
            self.overwrites = expected is not False and not self.filled
            self.overtaken = self.overtaken or bool(expected and self.filled)
        if self.overwrites:
            self.outdated.difference_update(parameters)
        else:
            self.zero_outdated()
        self._fill(parameters, sync)

    def fill_with_zeros(self, parameters: Iterable[Tensor], sync: bool) -> None:
        """Gives a gradient of zeros to those of the parameters that have none."""
        self.follow()
        self.overwrites = False
        self.zero_outdated()
        self._fill(parameters, sync)

    def zero_outdated(self) -> None:
        if not self.outdated:
            return
        assert self.memory is not None
        if self.filled:
            torch._foreach_zero_([self.slots[parameter].memory for parameter in self.outdated])
        else:
            self.memory.zero_()
        self.outdated = set()
        self._set_state(self.filled, self.unsent)

    def _fill(self, parameters: Iterable[Tensor], sync: bool) -> None:
        for parameter in parameters:
            if parameter not in self.filled:
                self.show(parameter)
                self.filled.add(parameter)
        self._set_state(self.filled, not sync and self.bucket.peers.size > 1)

    def catch_up(self) -> None:
        """Reduces what `no_sync()` has kept back, for a user who reads a gradient."""
        if self.unsent:
            layout = next(iter(self.layouts.values()))
            what = "the average of the gradients from inside no_sync()"
            meet(self.bucket.peers, what, layout.ranks.timeout)
            self.send_unsent()

    def send_unsent(self) -> None:
        if self.unsent:
            assert self.buffer is not None
            close_buckets([self.bucket], self.buffer, sync=True)
            self._set_state(self.filled, False)

    def vacate(self, parameters: Iterable[Tensor]) -> None:
        """Comes before `clear`, once these parameters' `.grad` is no longer this memory."""
        for parameter in parameters:
            self.slots[parameter].vacate(complete=not self.unsent)

    def clear(self, parameters: Collection[Tensor]) -> None:
        cleared = self.filled.intersection(parameters)
        left = self.filled - cleared
        if cleared and self.unsent and self._apart is not None:
            parts = [self.bucket.view(self._apart, parameter) for parameter in cleared]
            torch._foreach_zero_(parts if left else [self._apart])
        self.outdated |= cleared
        self._set_state(left, self.unsent and bool(left))

    def _set_state(self, filled: Iterable[Tensor], unsent: bool) -> None:
        self.filled = set(filled)
        self.unsent = unsent
        state = frozenset(filled), unsent, frozenset(self.outdated), self.overwrites
        on_replay(partial(self._restore, *state))

    def _restore(
        self,
        filled: Iterable[Tensor],
        unsent: bool,
        outdated: Iterable[Tensor],
        overwrites: bool,
    ) -> None:
        self.filled = set(filled)
        self.unsent = unsent
        self.outdated = set(outdated)
        self.overwrites = overwrites

    def graph_state(self) -> tuple[object, ...]:
        """What decides the kernels of a step, beyond which parameters have a `.grad`."""
        shown = {id(parameter): self.shows(parameter) for parameter in self.filled}
        return self.buffer is None, self.unsent, shown, set(map(id, self.outdated))
