"""Compares the first replay of each kind of capture with the same pass launched op by op.

Both run as trials, which leave the job as it was.
"""

import hashlib
from collections.abc import Hashable
from functools import partial

import torch
from torch import Tensor

from ..planning.cache import WrongResult, card_name, has_passed, link_key, mark_passed
from ..planning.passes import BackwardVariant, Buffers
from ..planning.program import Program
from ..scheduler.plan import Schedule
from ..sharding.ranks import Ranks
from .pool import Pool
from .recording import Recording
from .trial import Sketches, launched_trial, replayed_trial

# Of a tensor's norm. NCCL and cuDNN may add in another order each time, and deep 16-bit layers
# magnify that.
TOLERANCE = 0.1
FP32_TOLERANCE = 0.01


def _differs(launched: Tensor, replayed: Tensor, tolerance: float) -> bool:
    """Compares two sketches. An overflow, as in fp16's first steps, need only be in both."""
    finite = launched.isfinite().all(0)
    if not torch.equal(finite, replayed.isfinite().all(0)):
        return True
    launched = launched[:, finite].double()
    replayed = replayed[:, finite].double()
    norm = launched[1].norm()
    return bool((replayed - launched).norm() > tolerance * norm)


def _outline(schedule: Schedule) -> list[tuple[str, str]]:
    """Its ops with their lanes, each once. The head repeats some, more often in a larger call."""
    return list(dict.fromkeys((step.op.label, step.op.lane) for step in schedule.steps))


class ReplayChecks:
    """Checks one module's replays. Every method is collective over tp.

    A kind of capture is due until it has passed on every tp rank, in this run or, by the cache, in
    an earlier one. It is then in `passed`.
    """

    def __init__(self, ranks: Ranks, enabled: bool) -> None:
        self.ranks = ranks
        self.enabled = enabled
        self.passed: set[Hashable] = set()

    def is_due(self, program: Program, variant: BackwardVariant | None) -> bool:
        if not self.enabled:
            return False
        kind = self._kind(program, variant)
        if kind in self.passed:
            return False
        device = self.ranks.device
        if self.ranks.tp.any(not has_passed(kind, device), device):
            return True
        self.passed.add(kind)
        return False

    def check(
        self,
        program: Program,
        sources: Buffers,
        recording: Recording,
        launched: Sketches,
    ) -> None:
        """Raises on every tp rank if a replayed trial differs on any, and else notes the pass."""
        outputs = {name: launched[name] for name in program.outputs}
        check_outputs = partial(self._compare, program, outputs)
        self._compare(program, launched, replayed_trial(program, sources, recording, check_outputs))
        kind = self._kind(program, recording.variant)
        self.passed.add(kind)
        mark_passed(kind, self.ranks.device)

    def _compare(self, program: Program, launched: Sketches, replayed: Sketches) -> None:
        device = self.ranks.device
        tolerance = FP32_TOLERANCE if program.call.dtype == torch.float32 else TOLERANCE
        wrong = [
            name
            for name in launched
            if _differs(launched[name].cpu(), replayed[name].cpu(), tolerance)
        ]
        if self.ranks.tp.any(bool(wrong), device):
            where = f"first in {wrong[0]!r}" if wrong else "on another tp rank"
            if program.call.graphed:
                advice = "take the step without dt.graphed, or with --no-graph"
            else:
                advice = "load the model with graphs=False"
            raise WrongResult(
                f"on {card_name(device)}, a CUDA graph's replay differs from the same pass "
                f"launched op by op, {where}; {advice}"
            )

    def check_for_graphed_step(self, program: Program, sources: Buffers) -> None:
        """Captures and checks the program's two passes, which are nearly all of the step's graph.

        The step itself cannot run twice, since the user's code in it may change anything.
        """
        variant = BackwardVariant.usual(program)
        if not self.is_due(program, variant):
            return
        launched = launched_trial(program, sources, variant)
        torch.cuda.empty_cache()
        pool = Pool(program.lanes, {}, program.slabs)
        recording = Recording(program, (), sources, variant, pool)
        try:
            self.check(program, sources, recording, launched)
        finally:
            torch.cuda.synchronize()
            recording.release()
            pool.release()
        torch.cuda.empty_cache()

    def _kind(self, program: Program, variant: BackwardVariant | None) -> Hashable:
        """Everything that makes a capture what it is, but for its size, as a key of the cache."""
        call = program.call
        backward = None if variant is None else program.backward(variant.request).schedule
        described = [
            _outline(program.forward()),
            None if backward is None else _outline(backward),
            [(weight.shape, weight.dtype) for weight in program.weights.values()],
            variant,
            call.overlap,
            call.dtype,
            call.objective,
            call.graphed,
        ]
        digest = hashlib.sha256(repr(described).encode()).hexdigest()
        link = link_key(self.ranks.tp) if self.ranks.tp.size > 1 else False
        return "replay", digest, str(link)
