"""The first replay of each kind of capture is compared with a launched pass, in trials that leave the job as it was."""

import hashlib
from collections.abc import Hashable

import torch
from torch import Tensor

from ..graphs.pool import Pool
from ..graphs.recording import Recording
from ..graphs.trial import Sketches, launched_trial, replayed_trial
from ..planning.passes import BackwardVariant, Buffers
from ..planning.program import Program
from ..sharding.ranks import Ranks
from .cache import has_passed, mark_passed
from .kernel_checks import WrongResult, card_name
from .plans import link_key

# Of a tensor's norm. NCCL and cuDNN may add in another order each time, and deep 16-bit layers magnify that.
TOLERANCE = 0.1
FP32_TOLERANCE = 0.01


def _differs(launched: Tensor, replayed: Tensor, tolerance: float) -> bool:
    """An overflow, as fp16 has in its first steps, must only be in the same places."""
    finite = launched.isfinite().all(0)
    if not torch.equal(finite, replayed.isfinite().all(0)):
        return True
    launched, replayed = launched[:, finite].double(), replayed[:, finite].double()
    return bool((replayed - launched).norm() > tolerance * launched[1].norm())


class ReplayChecks:
    """One module's. Its methods are collective over tp."""

    def __init__(self, ranks: Ranks, on: bool) -> None:
        self.ranks, self.on = ranks, on
        self.passed: set[Hashable] = set()  # on every tp rank

    def _kind(self, program: Program, variant: BackwardVariant | None) -> Hashable:
        """All that makes a capture what it is, but for its size. It is the same in the next run."""
        call, tp = program.call, self.ranks.tp
        schedules = [program.forward(), variant and program.backward(variant.request).schedule]
        weights = [(weight.shape, weight.dtype) for weight in program.weights.values()]
        described = [
            *map(str, schedules),
            weights,
            variant,
            call.overlap,
            call.dtype,
            call.objective,
            call.graphed,
        ]
        return (
            "replay",
            hashlib.sha256(repr(described).encode()).hexdigest(),
            str(tp.size > 1 and link_key(tp)),
        )

    def is_due(self, program: Program, variant: BackwardVariant | None) -> bool:
        if not self.on:
            return False
        kind = self._kind(program, variant)
        if kind not in self.passed and not self.ranks.tp.any(
            not has_passed(kind, self.ranks.device), self.ranks.device
        ):
            self.passed.add(kind)
        return kind not in self.passed

    def compare(
        self,
        program: Program,
        variant: BackwardVariant | None,
        launched: Sketches,
        replayed: Sketches,
    ) -> None:
        device = self.ranks.device
        tolerance = FP32_TOLERANCE if program.call.dtype == torch.float32 else TOLERANCE
        wrong = [
            name
            for name in launched
            if _differs(launched[name].cpu(), replayed[name].cpu(), tolerance)
        ]
        if self.ranks.tp.any(bool(wrong), device):
            way_round = "take the step without dt.graphed, or with --no-graph"
            if not program.call.graphed:
                way_round = "load the model with graphs=False"
            raise WrongResult(
                f"on {card_name(device)}, a CUDA graph's replay differs from the same pass launched op by op, "
                f"{f'first in {wrong[0]!r}' if wrong else 'on another tp rank'}; {way_round}"
            )
        kind = self._kind(program, variant)
        self.passed.add(kind)
        mark_passed(kind, device)

    def check_alone(self, program: Program, sources: Buffers) -> None:
        """For a graphed step, which cannot run twice: the user's code in it may change anything.

        So the program's passes, which are nearly all of its graph, are captured and checked on their own.
        """
        variant = BackwardVariant.usual(program)
        if not self.is_due(program, variant):
            return
        launched = launched_trial(program, sources, variant)
        torch.cuda.empty_cache()
        pool = Pool(program.lanes, {})
        recording = Recording(program, (), sources, variant, pool)
        replayed = replayed_trial(program, sources, recording)
        torch.cuda.synchronize()
        recording.release()
        pool.release()
        torch.cuda.empty_cache()
        self.compare(program, variant, launched, replayed)
