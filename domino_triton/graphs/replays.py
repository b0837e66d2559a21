"""Decides which of a plain loop's calls are captured and replayed, and keeps their recordings.

NCCL needs the ranks of a tp group to capture and replay together. So each decision follows from
the sequence of calls, which they share, or is put to a vote. None follows from an address, a clock
or whether a tensor is still alive.
"""

import gc
import weakref
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from ..planning.call import Call
from ..planning.passes import (
    BackwardVariant,
    Buffers,
    ForwardPass,
    RunBackward,
    StaleBuckets,
    launch,
    tensors_in,
)
from ..planning.program import BackwardRequest, Program, recent
from ..planning.weight_cache import renewing_outside
from ..scheduler.collectives import without_communication
from ..scheduler.hazards import loads_kernels_in_a_capture
from ..sharding.ranks import Ranks
from ..sharding.record import owner_of
from .capture import release_before_shutdown
from .history import History
from .pool import Pool
from .recording import Recording, copied
from .replay_checks import ReplayChecks
from .room import PoolRoom
from .small import SmallGraph
from .trial import launched_trial

RECORDINGS_KEPT = 64
RECORDINGS_AHEAD = 56  # The rest are left to the sizes that do come.
IDLE_CALLS = 1000  # A full cache drops only a recording so long unused, and so never thrashes.
CALLS_IN_FLIGHT = 4  # that can wait for their backward passes, each in a pool of its own
HISTORIES_KEPT = 16
LONGEST_PAUSE = 1024  # calls

# Gives the program of a call like this one, and made-up sources, for another number of rows.
Resize = Callable[[int], tuple[Program, Buffers]]


@dataclass(eq=False)
class _Lease:
    """A pool that one call at a time holds, from its forward pass until its backward pass."""

    pool: Pool | None = None
    capacity: dict[History, int] = field(default_factory=dict)  # in tokens, for each kind of call
    foreseen: set[Hashable] = field(default_factory=set)  # the keys captured at every likely size
    holder: int | None = None  # the number of the call whose activations wait in the pool


class _RecordingKey(NamedTuple):
    lease: _Lease
    history: History
    signature: Hashable
    size: int
    stale: StaleBuckets
    variant: BackwardVariant | None


class _ReplayedCall(NamedTuple):
    """What a replayed forward pass leaves for its backward pass."""

    number: int
    program: Program
    history: History
    lease: _Lease
    recording: Recording
    outside_memory: Hashable
    sources: Buffers  # in case the forward pass must run again

    def repeats(self, request: BackwardRequest, incoming: Buffers) -> bool:
        """Whether it must: for an unexpected backward pass, or if its activations are gone."""
        return not (
            self.lease.holder == self.number
            and self.recording.passes
            and self.recording.variant == BackwardVariant.of(request, incoming)
            and self.outside_memory == _outside_memory(self.program)
        )


class Replays:
    """Runs one module's calls, from graphs where they recur and op by op otherwise.

    A call is launched until its `History` shows that it recurs, and which backward pass follows
    it. It is then captured into a free lease's pool, checked once, and replayed from there on.
    If its size varies, all the likely sizes are soon captured at once, so no later step stalls.

    A pool serves nothing but its graphs, so the memory beside it makes for three phases:
        ample   A launched pass fits beside the pools.
        tight   It does not. Each capture is first tried out against the allocator, and a launched
                pass frees the pools.
        paused  The pools have had to go, or did not fit. Calls are launched until `paused_until`,
                for twice as long each time.

    State:
        histories  One for each of the latest kinds of call.
        leases     The pools, each with the call that holds it.
        kept       The recordings, least recently used first, each with its latest call's number.
        patience   The most calls that have come between a forward pass and its backward pass.
        calls, captures, replayed   Counts so far. `calls` is also the current call's number.
    """

    def __init__(self, ranks: Ranks, checks: ReplayChecks) -> None:
        self.tp = ranks.tp
        self.device = ranks.device
        self.room = PoolRoom(ranks)
        self.checks = checks
        self.renewing: SmallGraph[None] = SmallGraph(ranks, lambda: True)
        self.histories: OrderedDict[Call, History] = OrderedDict()
        self.leases = [_Lease() for _ in range(CALLS_IN_FLIGHT)]
        self.kept: OrderedDict[_RecordingKey, tuple[Recording, int]] = OrderedDict()
        self.patience = 0
        self.calls = 0
        self.captures = 0
        self.replayed = 0
        self.tight = False
        self.paused_until = 0
        self._next_pause = 1

    def forward(
        self,
        program: Program,
        stale: StaleBuckets,
        sources: Buffers,
        synced: bool,
        resize: Resize | None,
    ) -> ForwardPass:
        """Replays or launches a forward pass. `synced` says that it is outside `no_sync()`."""
        self.calls += 1
        self.room.pass_begins()
        history = recent(self.histories, program.kind, History, HISTORIES_KEPT)
        outside_memory = _outside_memory(program)
        constants = [leaf for leaf in pytree.tree_leaves(sources) if not isinstance(leaf, Tensor)]
        signature = (outside_memory, program.call.linked, *constants)
        variant = history.expected_backward.get(synced)
        lease = self._free_lease()

        recording = None
        if self._is_due(history, signature, program.call, variant) and lease is not None:
            key = _RecordingKey(lease, history, signature, program.call.size, stale, variant)
            self._renew_weight_caches(program, stale)
            if resize is not None:
                self._capture_ahead(key, program.call, resize)
            recording = self._find_or_capture(key, program, sources)

        if recording is None or lease is None:
            self._make_room_to_launch(history, program.call)
            note_launch = partial(history.note_launch, signature, program)
            outputs, launch_backward, _ = launch(program, stale, sources, note_launch)
            self.room.launched_pass_ends()
            backward = partial(self._launch_backward, history, program.call, launch_backward)
            forward = ForwardPass(outputs, backward)
        else:
            self.replayed += 1
            outputs = recording.forward(sources)
            for each in program.weight_caches if stale else ():
                each.note_made()
            differentiable = program.call.differentiable
            lease.holder = self.calls if differentiable else None
            replayed = _ReplayedCall(
                number=self.calls,
                program=program,
                history=history,
                lease=lease,
                recording=recording,
                outside_memory=outside_memory,
                sources=_safe_from_the_caller(sources) if differentiable else {},
            )
            backward = partial(self._backward_after_replay, replayed)
            forward = ForwardPass(outputs, backward, replayed.repeats)
        noted = partial(self._backward, history, synced, self.calls, forward.backward)
        return forward._replace(backward=noted)

    def release(self) -> None:
        """Frees the graphs and their memory. Later calls capture anew."""
        for lease in self.leases:
            self._free_pool(lease)
        self.tight = False

    def forget(self) -> None:
        """Frees the graphs, and forgets the calls so far, which keep their parameters alive."""
        self.release()
        self.histories.clear()

    def _renew_weight_caches(self, program: Program, stale: StaleBuckets) -> None:
        """Makes what a replay expects to find made, if the weights have changed."""
        ready = [each for each in program.weight_caches if owner_of(each.parameter) not in stale]
        outdated = [each for each in ready if not each.is_current()]

        def make() -> None:
            for each in outdated:
                each.make()

        if outdated:
            self.renewing.run(make, key=tuple([each.addresses() for each in outdated]))
        for each in outdated:
            each.note_made()

    # The backward pass.

    def _backward(
        self,
        history: History,
        synced: bool,
        call_number: int,
        run: RunBackward,
        request: BackwardRequest,
        incoming: Buffers,
    ) -> Buffers:
        self.patience = max(self.patience, self.calls - call_number)
        history.note_backward(synced, BackwardVariant.of(request, incoming))
        return run(request, incoming)

    def _launch_backward(
        self,
        history: History,
        call: Call,
        run: RunBackward,
        request: BackwardRequest,
        incoming: Buffers,
    ) -> Buffers:
        self.room.pass_begins()
        if self.tight:
            self._pause()
        history.launched_backward.add((call.size, BackwardVariant.of(request, incoming)))
        results = run(request, incoming)
        self.room.launched_pass_ends()
        return results

    def _backward_after_replay(
        self,
        replayed: _ReplayedCall,
        request: BackwardRequest,
        incoming: Buffers,
    ) -> Buffers:
        """Replays the backward pass if it is the expected one, and its activations are still there.

        Otherwise both passes are launched. So a wrong guess costs time, and changes no gradient.
        """
        program = replayed.program
        repeats = replayed.repeats(request, incoming)
        if replayed.lease.holder == replayed.number:
            replayed.lease.holder = None
        if not repeats:
            return replayed.recording.backward(incoming)
        self._make_room_to_launch(replayed.history, program.call)
        run = launch(program, (), replayed.sources).backward
        return self._launch_backward(replayed.history, program.call, run, request, incoming)

    # Capturing.

    def _is_due(
        self,
        history: History,
        signature: Hashable,
        call: Call,
        variant: BackwardVariant | None,
    ) -> bool:
        """Notes the call in its history, and returns whether it should run from graphs."""
        recurs = history.recurs(signature, call.size, at_any_size=self.tight)
        if not recurs or self.calls < self.paused_until:
            return False
        if call.differentiable and variant is None:
            return False
        return self._captures_unlaunched or history.has_launched(signature, call.size, variant)

    @cached_property
    def _captures_unlaunched(self) -> bool:
        """Whether every tp rank can load a kernel in the middle of a capture."""
        return not self.tp.any(not loads_kernels_in_a_capture(), self.device)

    def _free_lease(self) -> _Lease | None:
        for lease in self.leases:
            # A holder that has waited longer than any before it may never get a backward pass.
            if lease.holder is None or self.calls - lease.holder > self.patience:
                return lease
        return None

    def _capture_ahead(self, key: _RecordingKey, call: Call, resize: Resize) -> None:
        """Captures calls like this one at the sizes that are likely to come, if there is room."""
        any_size = key._replace(size=0)
        if any_size in key.lease.foreseen or self.tight or not self._captures_unlaunched:
            return
        sizes = key.history.expected_sizes()[: max(RECORDINGS_AHEAD - len(self.kept), 0)]
        if not sizes:
            return
        capacity = key.lease.capacity.get(key.history, 0)
        grown = key.history.saved.scaled_to(key.history.pool_capacity(max(sizes))).total()
        if max(sizes) > capacity and not self.room.is_ample(call, grown):
            sizes = [size for size in sizes if size <= capacity]
        # A pool that grows drops its recordings, so the largest goes first. So does a replay's
        # first check, and a second round makes up for that.
        for size in 2 * sorted(sizes, reverse=True):
            sized = key._replace(size=size)
            if sized not in self.kept and not self.tight and self.calls >= self.paused_until:
                self._capture(sized, *resize(size))
        key.lease.foreseen.add(any_size)

    def _find_or_capture(
        self,
        key: _RecordingKey,
        program: Program,
        sources: Buffers,
    ) -> Recording | None:
        if key not in self.kept:
            return self._capture(key, program, sources)
        recording, _ = self.kept.pop(key)
        self.kept[key] = (recording, self.calls)
        return recording

    def _capture(self, key: _RecordingKey, program: Program, sources: Buffers) -> Recording | None:
        """Makes and keeps a recording. Returns None if the cache or the card has no room for it."""
        self._drop_idle_recording()
        if len(self.kept) >= RECORDINGS_KEPT:
            return None

        launched = None
        if self.checks.is_due(program, key.variant):
            self.release()
            launched = launched_trial(program, sources, key.variant)

        def record(pool: Pool) -> Recording:
            with renewing_outside():
                return Recording(program, key.stale, sources, key.variant, pool)

        pool = self._pool_for(key.lease, key.history, program, record)
        if pool is None:
            self._pause()
            self.room.ran_short(program.call)
            return None
        try:
            recording = record(pool)
        except Exception as error:
            error.add_note(
                "while capturing this call in a CUDA graph; "
                "graphs=False on the model turns that off"
            )
            raise
        self.captures += 1
        self.kept[key] = (recording, self.calls)

        if launched is not None:
            try:
                self.checks.check(program, sources, recording, launched)
            except BaseException:
                # The traceback would keep its graphs alive, and NCCL cannot shut down under them.
                self.release()
                raise
        return recording

    def _drop_idle_recording(self) -> None:
        if len(self.kept) < RECORDINGS_KEPT:
            return
        key, (recording, latest_call) = next(iter(self.kept.items()))
        if self.calls - latest_call > IDLE_CALLS:
            torch.cuda.synchronize()
            del self.kept[key]
            recording.release()

    # Memory.

    def _pool_for(
        self,
        lease: _Lease,
        history: History,
        program: Program,
        record: Callable[[Pool], Recording],
    ) -> Pool | None:
        """The lease's pool, or None if none fits the card.

        One that is too small is made anew: with room for larger calls, or failing that, without.
        """
        call = program.call
        if lease.pool is not None and lease.pool.lanes is not program.lanes:
            self._free_pool(lease)
        large_enough = lease.capacity.get(history, 0) >= call.size
        if lease.pool is not None and large_enough and self._fits(lease.pool, call, record):
            return lease.pool

        present_bytes = Counter(lease.pool.block_bytes if lease.pool else {})
        for capacity in dict.fromkeys([history.pool_capacity(call.size), call.size]):
            block_bytes = history.saved.scaled_to(capacity) | present_bytes  # the larger, by lane
            grows = lease.pool is None or block_bytes != lease.pool.block_bytes
            if self.tp.any(grows, self.device):
                self._replace_pool(lease, program, block_bytes)
            assert lease.pool is not None
            if self._fits(lease.pool, call, record):
                lease.capacity[history] = capacity
                return lease.pool
        return None

    def _replace_pool(self, lease: _Lease, program: Program, block_bytes: Counter[str]) -> None:
        self._free_pool(lease)
        torch.cuda.empty_cache()  # A capture cannot take back what launched passes have left there.
        if not self.room.is_ample(program.call, block_bytes.total()):
            self.tight = True
        release_before_shutdown(self)
        lease.pool = Pool(program.lanes, block_bytes, program.slabs)

    def _fits(self, pool: Pool, call: Call, record: Callable[[Pool], Recording]) -> bool:
        """Whether a recording fits. If memory is tight, it is tried out with no collectives.

        A rank can run out of memory alone in such a capture, and leave no peer waiting.
        """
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
        """Frees the pools if a launched pass of this call might not fit beside them."""
        largest_pooled = max(lease.capacity.get(history, 0) for lease in self.leases)
        if self.tight:
            self._pause()
        elif 0 < largest_pooled < call.size:
            needed = history.saved.scaled_to(call.size).total()
            if not self.room.is_ample(call, needed):
                self._pause()

    def _pause(self) -> None:
        self.release()
        self.paused_until = self.calls + self._next_pause
        self._next_pause = min(2 * self._next_pause, LONGEST_PAUSE)

    def _free_pool(self, lease: _Lease) -> None:
        if lease.pool is not None:
            torch.cuda.synchronize()
            for key in [key for key in self.kept if key.lease is lease]:
                recording, _ = self.kept.pop(key)
                recording.release()
            lease.pool.release()
        lease.pool = None
        lease.capacity = {}
        lease.foreseen = set()
        lease.holder = None


def _safe_from_the_caller(sources: Buffers) -> Buffers:
    """Copies any rows of values, which may be the caller's. Indices are the call's own."""
    values = {
        name: value
        for name, value in sources.items()
        if any(tensor.is_floating_point() for tensor in tensors_in(value))
    }
    return sources | copied(values)


def _outside_memory(program: Program) -> Hashable:
    """Identifies the memory outside the pool that graphs would read and write.

    An address alone would not do, since a freed one may come back on one rank only.
    """
    weights = [
        (weakref.ref(weight.untyped_storage()), weight.data_ptr())
        for weight in program.weights.values()
    ]
    owners = program.owners if program.call.differentiable else []
    return tuple(weights), tuple([owner.fresh for owner in owners])
