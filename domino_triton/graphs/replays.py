"""Decides which of a plain loop's calls are captured and replayed, and keeps their recordings.

NCCL needs the ranks of a tp group to capture and replay together. So each decision follows from the sequence of calls,
which they share, or is put to a vote. None follows from an address, a clock or whether a tensor is still alive.
"""

import gc
import weakref
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from ..planning.call import Call
from ..planning.passes import BackwardVariant, Buffers, Pass, Stale, launch
from ..planning.program import BackwardRequest, Program, recent
from ..scheduler.collectives import without_communication
from ..scheduler.hazards import loads_kernels_in_a_capture
from ..sharding.ranks import Ranks
from .history import History
from .pool import Pool
from .recording import Recording, copied
from .shutdown import release_before_shutdown
from .trial import Sketches, launched_trial, replayed_trial

RECORDINGS_KEPT = 64
IDLE_CALLS = 1000  # A full cache drops a recording only after so many calls without it, and so never thrashes.
POOLS = 4  # one for each call in flight
HISTORIES_KEPT = 16
LONGEST_PAUSE = 1024  # calls


class Room(Protocol):
    """What the card's memory allows. `tuning/memory.py: PoolRoom` answers."""

    def is_ample(self, call: Call, pool_bytes: int) -> bool: ...
    def is_enough(self, call: Call, recording: Recording | None) -> bool: ...
    def ran_short(self, call: Call) -> None: ...
    def pass_begins(self) -> None: ...
    def pass_ends(self) -> None: ...


class ReplayCheck(Protocol):
    """`tuning/replay_checks.py: ReplayChecks`."""

    def is_due(self, program: Program, variant: BackwardVariant | None) -> bool: ...
    def compare(
        self,
        program: Program,
        variant: BackwardVariant | None,
        launched: Sketches,
        replayed: Sketches,
    ) -> None: ...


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
    variant: BackwardVariant | None


def _state(program: Program) -> Hashable:
    """The memory, beyond the pool, that graphs would read and write. An address alone may return on one rank only."""
    weights = tuple(
        [
            (weakref.ref(weight.untyped_storage()), weight.data_ptr())
            for weight in program.weights.values()
        ]
    )
    return weights, tuple([owner.fresh for owner in program.owners])


class Replays:
    """One module's. A pool serves nothing but its graphs, so the memory beside it makes for three states.

    ample:  a launched pass fits beside the pools.
    tight:  it does not. Each capture is first tried out against the allocator, and a launched pass frees the pools.
    paused: the pools have had to go, or did not fit. Calls are launched for a while, twice as long each time.
    """

    def __init__(self, ranks: Ranks, room: Room, checks: ReplayCheck) -> None:
        self.tp, self.device, self.room, self.checks = ranks.tp, ranks.device, room, checks
        self.calls = self.captures = self.replayed = 0
        self.patience = (
            0  # the most calls that have come between a forward pass and its backward pass
        )
        self.tight = False
        self.pause = 1
        self.paused_until = 0
        self.histories: OrderedDict[Call, History] = OrderedDict()
        self.slots = [_Slot() for _ in range(POOLS)]
        self.kept: OrderedDict[_Key, tuple[Recording, int]] = (
            OrderedDict()
        )  # each with its latest call

    def forward(self, program: Program, stale: Stale, sources: Buffers, synced: bool) -> Pass:
        self.calls += 1
        self.room.pass_begins()
        if program.kind not in self.histories:
            self.release()  # Nothing says yet that a call of this kind fits beside the pools.
        history, state = (
            recent(self.histories, program.kind, History, HISTORIES_KEPT),
            _state(program),
        )
        family = (
            state,
            *[leaf for leaf in pytree.tree_leaves(sources) if not isinstance(leaf, Tensor)],
        )
        call, variant, slot = program.call, history.expected.get(synced), self._free_slot()
        recording = None
        if self._is_due(history, family, call, variant) and slot:
            recording = self._recording(
                _Key(slot, history, family, call.size, stale, variant), program, sources
            )
        if recording is None or slot is None:
            self._make_room_to_launch(history, call)
            outputs, launched = launch(
                program, stale, sources, partial(history.launched, family, program)
            )
            self.room.pass_ends()
            backward = partial(self._launched_backward, history, call, launched)
        else:
            self.replayed += 1
            outputs, slot.holder = (
                recording.forward(sources),
                self.calls if call.differentiable else None,
            )
            own = copied(sources) if call.differentiable else {}
            backward = partial(
                self._replayed_backward, history, program, own, state, recording, slot, self.calls
            )
        return Pass(outputs, partial(self._noting, history, synced, self.calls, backward))

    @cached_property
    def _captures_unlaunched(self) -> bool:
        return not self.tp.any(not loads_kernels_in_a_capture(), self.device)

    def _is_due(
        self, history: History, family: Hashable, call: Call, variant: BackwardVariant | None
    ) -> bool:
        recurs = history.recurs(family, call.size, at_any_size=self.tight)
        if (
            not recurs
            or (call.differentiable and variant is None)
            or self.calls < self.paused_until
        ):
            return False
        return self._captures_unlaunched or history.has_launched(family, call.size, variant)

    def _noting(
        self,
        history: History,
        synced: bool,
        number: int,
        run: Callable[..., Buffers],
        request: BackwardRequest,
        given: Buffers,
    ) -> Buffers:
        self.patience = max(self.patience, self.calls - number)
        history.followed_by(synced, BackwardVariant.of(request, given))
        return run(request, given)

    def _launched_backward(
        self,
        history: History,
        call: Call,
        run: Callable[..., Buffers],
        request: BackwardRequest,
        incoming: Buffers,
    ) -> Buffers:
        self.room.pass_begins()
        if self.tight:
            self._give_way()
        history.launched_backward.add((call.size, BackwardVariant.of(request, incoming)))
        results = run(request, incoming)
        self.room.pass_ends()
        return results

    def _replayed_backward(
        self,
        history: History,
        program: Program,
        sources: Buffers,
        state: Hashable,
        recording: Recording,
        slot: _Slot,
        number: int,
        request: BackwardRequest,
        incoming: Buffers,
    ) -> Buffers:
        """If the forward pass's activations are gone, or this is not the pass expected, both are launched."""
        if slot.holder == number:
            slot.holder = None
            if (
                recording.passes
                and recording.variant == BackwardVariant.of(request, incoming)
                and state == _state(program)
            ):
                return recording.backward(incoming)
        self._make_room_to_launch(history, program.call)
        launched = launch(program, (), sources).backward
        return self._launched_backward(history, program.call, launched, request, incoming)

    def _free_slot(self) -> _Slot | None:
        """A holder that has waited longer than any before it is taken for one whose backward pass never comes."""
        return next(
            (s for s in self.slots if s.holder is None or self.calls - s.holder > self.patience),
            None,
        )

    def _recording(self, key: _Key, program: Program, sources: Buffers) -> Recording | None:
        recording = (
            self.kept.pop(key)[0] if key in self.kept else self._capture(key, program, sources)
        )
        if recording is not None:
            self.kept[key] = recording, self.calls
        return recording

    def _capture(self, key: _Key, program: Program, sources: Buffers) -> Recording | None:
        if not self._make_way():
            return None
        launched = None
        if self.checks.is_due(program, key.variant):
            self.release()
            launched = launched_trial(program, sources, key.variant)
        record = partial(Recording, program, key.stale, sources, key.variant)
        pool = self._pool(key.slot, key.history, program, record)
        if pool is None:
            self._give_way()
            self.room.ran_short(program.call)
            return None
        try:
            recording = record(pool)
        except Exception as error:
            error.add_note(
                "while capturing this call in a CUDA graph; graphs=False on the model turns that off"
            )
            raise
        self.captures += 1
        if launched is not None:
            self.kept[key] = recording, self.calls  # So that `release` finds it.
            try:
                self.checks.compare(
                    program, key.variant, launched, replayed_trial(program, sources, recording)
                )
            except BaseException:
                self.release()  # The traceback would keep its graphs alive, and NCCL cannot shut down under them.
                raise
        return recording

    def _make_way(self) -> bool:
        if (
            len(self.kept) >= RECORDINGS_KEPT
            and self.calls - next(iter(self.kept.values()))[1] > IDLE_CALLS
        ):
            torch.cuda.synchronize()
            self.kept.popitem(last=False)[1][0].release()
        return len(self.kept) < RECORDINGS_KEPT

    def _pool(
        self, slot: _Slot, history: History, program: Program, record: Callable[[Pool], Recording]
    ) -> Pool | None:
        """The slot's, made anew if it is too small: with room for larger calls if that fits, and otherwise without."""
        call = program.call
        if slot.pool and slot.pool.lanes is not program.lanes:
            self._empty(slot)
        if (
            slot.pool
            and slot.rows.get(history, 0) >= call.size
            and self._fits(slot.pool, call, record)
        ):
            return slot.pool
        so_far = Counter(slot.pool.slabs if slot.pool else {})
        for rows in dict.fromkeys([history.capacity(call.size), call.size]):
            slabs = history.slabs(rows) | so_far
            if self.tp.any(slot.pool is None or slabs != slot.pool.slabs, self.device):
                self._empty(slot)
                torch.cuda.empty_cache()  # A capture cannot take back what launched passes have left in the cache.
                self.tight |= not self.room.is_ample(call, slabs.total())
                release_before_shutdown(self)
                slot.pool = Pool(program.lanes, slabs)
            assert slot.pool is not None
            if self._fits(slot.pool, call, record):
                slot.rows[history] = rows
                return slot.pool
        return None

    def _fits(self, pool: Pool, call: Call, record: Callable[[Pool], Recording]) -> bool:
        """Where memory is tight, a capture with no collectives shows it, since a rank may fail in that one alone."""
        if not self.tight:
            return True
        torch.cuda.empty_cache()
        try:
            with without_communication():
                tried = record(pool)
        except torch.OutOfMemoryError:
            tried = None
        fits = self.room.is_enough(call, tried)
        if tried is None:
            gc.collect()  # Its graphs keep the pool alive.
        else:
            tried.release()
        return fits

    def _make_room_to_launch(self, history: History, call: Call) -> None:
        pooled = [slot.rows.get(history, 0) for slot in self.slots if slot.pool]
        larger = pooled and 0 < max(pooled) < call.size
        if self.tight or (
            larger and not self.room.is_ample(call, history.slabs(call.size).total())
        ):
            self._give_way()

    def _give_way(self) -> None:
        self.release()
        self.paused_until = self.calls + self.pause
        self.pause = min(2 * self.pause, LONGEST_PAUSE)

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
        self.tight = False

    def forget(self) -> None:
        """And the calls so far, which keep their parameters alive."""
        self.release()
        self.histories.clear()
