"""Whether the card has the memory: for a plan that keeps every sublayer's input, and for a pool of graphs."""

from collections.abc import Sequence

import torch

from ..graphs.recording import Recording
from ..planning.call import Call
from ..planning.objective import LogProbability
from ..planning.sublayer import Sublayer
from ..progress import show_progress
from ..sharding.ranks import Ranks
from ..sharding.record import record_of

SHARE = 0.85  # of what is free; the rest is for the allocator's gaps, a graph's pool and the user's own tensors
RESERVE = 0.02  # of the card, left free beside a tight pool for CUDA's own needs


def free_bytes(device: torch.device) -> int:
    spare = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + spare


def _state_to_come(call: Call, copies: int = 2) -> float:
    """Bytes of gradients and of AdamW's moments that the first step has yet to allocate, as far as can be told.

    A torch optimizer is taken to need so many `copies` of a parameter.
    """
    total = 0.0
    for parameter, trainable, owner in zip(
        call.parameters, call.trainable, call.owners, strict=True
    ):
        if trainable and owner is None:
            moments = 0 if record_of(parameter).stepped else copies
            total += (moments + (parameter.grad is None)) * parameter.nbytes
        elif trainable and owner and not getattr(owner.optimizer(), "state", None):
            total += 8 * parameter.numel() / owner.peers.size
    return total


def needed_bytes(sublayers: Sequence[Sublayer], call: Call, tokens: int) -> float:
    """At most: behind all-reduces, which keep each sublayer's full input twice, before its norm and after."""
    kept, working = zip(*(each.footprint() for each in sublayers), strict=True)
    hidden, objective = sublayers[-1].hidden, call.objective
    in_blocks = objective is None or (isinstance(objective, LogProbability) and not objective.kept)
    logits = 0 if in_blocks else sum(len(matrix) for matrix in sublayers[-1].matrices())
    values = sum(kept) + max(*working, logits) + (len(sublayers) + 2) * hidden
    stream = (len(sublayers) - 1) * hidden * call.residual_dtype.itemsize
    return tokens * (values * call.dtype.itemsize + stream) + _state_to_come(call)


def short_of_memory(ranks: Ranks, sublayers: Sequence[Sublayer], call: Call, tokens: int) -> bool:
    """Collective: true if it is so on any tp rank."""
    return ranks.tp.any(
        needed_bytes(sublayers, call, tokens) > SHARE * free_bytes(ranks.device), ranks.device
    )


def _passing_bytes(device: torch.device) -> int:
    """How far above its present use the job has been."""
    return torch.cuda.max_memory_allocated(device) - torch.cuda.memory_allocated(device)


def _freed_bytes(device: torch.device) -> int:
    return torch.cuda.memory_stats_as_nested_dict(device)["allocated_bytes"]["all"]["freed"]


class PoolRoom:
    """Whether one module's graphs fit. Its answers are the tp group's, so asking is collective.

    Without graphs, a loss or an optimizer's step takes its temporary tensors from memory that the passes also use.
    Beside a pool they need their own: at most what has been freed between two launched passes, which is watched here.
    """

    def __init__(self, ranks: Ranks) -> None:
        self.tp, self.device = ranks.tp, ranks.device
        self.freed_at_last_pass: int | None = None
        self.between_passes = 0  # the most bytes
        self.has_warned = False

    def pass_begins(self) -> None:
        if self.freed_at_last_pass is not None:
            self.between_passes = max(
                self.between_passes, _freed_bytes(self.device) - self.freed_at_last_pass
            )
            self.freed_at_last_pass = None

    def pass_ends(self) -> None:
        self.freed_at_last_pass = _freed_bytes(self.device)

    def is_ample(self, call: Call, pool_bytes: int) -> bool:
        """Whether all that the job has needed so far, a launched pass included, fits beside a new pool."""
        gradients = sum(
            p.nbytes
            for p, trainable in zip(call.parameters, call.trainable, strict=True)
            if trainable
        )
        needed = (
            pool_bytes
            + gradients
            + max(_passing_bytes(self.device), pool_bytes)
            + _state_to_come(call)
        )
        return not self.tp.any(
            needed > SHARE * torch.cuda.mem_get_info(self.device)[0], self.device
        )

    def is_enough(self, call: Call, recording: Recording | None) -> bool:
        """Whether what comes between the passes fits beside the recording, which is None if it did not fit itself."""
        free, total = torch.cuda.mem_get_info(self.device)
        copies = (
            sum(tensor.nbytes for tensor in (*recording.outputs, *recording.incoming))
            if recording
            else 0
        )
        temporaries = min(self.between_passes, _passing_bytes(self.device))
        # The gradients are among the temporaries once a step has freed them. torch's AdamW has a temporary of its own.
        step = max(temporaries, _state_to_come(call, copies=3))
        needed = copies + step + RESERVE * total
        return not self.tp.any(recording is None or needed > free, self.device)

    def ran_short(self, call: Call) -> None:
        self.between_passes = 0  # What happened only once should not count for ever.
        if not self.has_warned:
            self.has_warned = True
            show_progress(
                f"memory is short for graphs of {call.size} tokens, so calls are launched until they fit"
            )
