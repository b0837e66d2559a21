"""Decides which of a plain loop's calls are captured and replayed, and keeps their recordings.

NCCL needs the ranks of a tp group to capture and replay together. So each decision follows from the sequence of calls,
which they share, or is put to a vote. None follows from an address, a clock or whether a tensor is still alive.
"""

import weakref
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from ..scheduler.collectives import Collectives
from ..scheduler.pool import Pool
from ..scheduler.shutdown import release_before_shutdown
from .call import Call
from .history import History
from .passes import Buffers, Pass, Recording, Stale, Variant, copied, launch
from .program import Program, Request, recent

RECORDINGS_KEPT = 64
IDLE_CALLS = 1000  # A full cache drops a recording only after so many calls without it, and so never thrashes.
POOLS = 4  # one for each call in flight
HISTORIES_KEPT = 16


@dataclass(eq=False)
class _Slot:
    pool: Pool | None = None
    rows: dict[History, int] = field(default_factory=dict)  # that the pool has room for
    holder: int | None = None  # the call whose activations wait in it


class _Key(NamedTuple):
    slot: _Slot
    history: History
    family: Hashable
    size: int
    stale: Stale
    variant: Variant | None


def _state(program: Program) -> Hashable:
    """The memory, beyond the pool, that graphs would read and write. An address alone may return on one rank only."""
    weights = tuple([(weakref.ref(weight.untyped_storage()), weight.data_ptr()) for weight in program.weights.values()])
    return weights, tuple([owner.fresh for owner in program.owners])


class Replays:
    """One module's. `has_room(call, bytes)` is the tp group's answer to whether a pool of that size fits."""

    def __init__(self, tp: Collectives, has_room: Callable[[Call, int], bool]) -> None:
        self.tp, self.has_room, self.short = tp, has_room, False
        self.calls = self.captures = self.replayed = 0
        self.patience = 0  # the most calls that have come between a forward pass and its backward pass
        self.histories: OrderedDict[Call, History] = OrderedDict()
        self.slots = [_Slot() for _ in range(POOLS)]
        self.kept: OrderedDict[_Key, tuple[Recording, int]] = OrderedDict()  # each with its latest call

    def forward(self, program: Program, stale: Stale, sources: Buffers, synced: bool) -> Pass:
        self.calls += 1
        if program.kind not in self.histories:
            self.release()  # Nothing says yet that a call of this kind fits beside the pools.
        history, state = recent(self.histories, program.kind, History, HISTORIES_KEPT), _state(program)
        family = state, *[leaf for leaf in pytree.tree_leaves(sources) if not isinstance(leaf, Tensor)]
        call, variant, slot = program.call, history.expected.get(synced), self._free_slot()
        recording = None
        if history.recurs(family, call.size) and slot and (variant or not call.differentiable):
            recording = self._recording(_Key(slot, history, family, call.size, stale, variant), program, sources)
        if recording is None or slot is None:
            outputs, backward = launch(program, stale, sources, partial(history.launched, family, program))
        else:
            self.replayed += 1
            outputs, slot.holder = recording.forward(sources), self.calls if call.differentiable else None
            own = copied(sources) if call.differentiable else {}
            backward = partial(_backward, program, own, state, recording, slot, self.calls)
        return Pass(outputs, partial(self._noting, history, synced, self.calls, backward))

    def _noting(
        self, history: History, synced: bool, number: int, run: Callable[..., Buffers], request: Request, given: Buffers
    ) -> Buffers:
        self.patience = max(self.patience, self.calls - number)
        history.followed_by(synced, Variant.of(request, given))
        return run(request, given)

    def _free_slot(self) -> _Slot | None:
        """A holder that has waited longer than any before it is taken for one whose backward pass never comes."""
        return next((s for s in self.slots if s.holder is None or self.calls - s.holder > self.patience), None)

    def _recording(self, key: _Key, program: Program, sources: Buffers) -> Recording | None:
        if key in self.kept:
            recording = self.kept.pop(key)[0]
        elif self._make_way() and (pool := self._pool(key.slot, key.history, program)):
            torch.cuda.synchronize()
            try:
                with torch.inference_mode(False), torch.no_grad():
                    recording = Recording(program, key.stale, sources, key.variant, pool)
            except Exception as error:
                error.add_note("while capturing this call in a CUDA graph; graphs=False on the model turns that off")
                raise
            self.captures += 1
        else:
            return None
        self.kept[key] = recording, self.calls
        return recording

    def _make_way(self) -> bool:
        if len(self.kept) >= RECORDINGS_KEPT and self.calls - next(iter(self.kept.values()))[1] > IDLE_CALLS:
            torch.cuda.synchronize()
            self.kept.popitem(last=False)[1][0].release()
        return len(self.kept) < RECORDINGS_KEPT

    def _pool(self, slot: _Slot, history: History, program: Program) -> Pool | None:
        """The slot's, made anew if it is too small. None, for good, if memory is short."""
        old = slot.pool if slot.pool and slot.pool.lanes is program.lanes else None
        if old and slot.rows.get(history, 0) >= program.call.size:
            return old
        rows = history.capacity(program.call.size)
        slabs = history.slabs(rows) | Counter(old.slabs if old else {})
        if self.tp.any(old is None or slabs != old.slabs, program.lanes.device):
            self._empty(slot)
            torch.cuda.empty_cache()  # A capture cannot take back what launched passes have left in the cache.
            if not self.has_room(program.call, slabs.total()):
                self.short = True
                self.release()
                return None
            release_before_shutdown(self)
            slot.pool = Pool(program.lanes, slabs)
        slot.rows[history] = rows
        return slot.pool

    def _empty(self, slot: _Slot) -> None:
        if slot.pool:
            torch.cuda.synchronize()
            for key in [key for key in self.kept if key.slot is slot]:
                self.kept.pop(key)[0].release()
            slot.pool.release()
        slot.pool, slot.rows, slot.holder = None, {}, None

    def release(self) -> None:
        """Frees the graphs and their memory. Later calls capture anew."""
        for slot in self.slots:
            self._empty(slot)

    def forget(self) -> None:
        """And the calls so far, which keep their parameters alive."""
        self.release()
        self.histories.clear()


def _backward(
    program: Program,
    sources: Buffers,
    state: Hashable,
    recording: Recording,
    slot: _Slot,
    number: int,
    request: Request,
    incoming: Buffers,
) -> Buffers:
    """Of a replayed forward pass. If its activations are gone, or this is not the pass expected, both are launched."""
    if slot.holder == number:
        slot.holder = None
        if recording.passes and recording.variant == Variant.of(request, incoming) and state == _state(program):
            return recording.backward(incoming)
    return launch(program, (), sources).backward(request, incoming)
