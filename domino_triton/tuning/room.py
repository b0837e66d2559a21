"""Whether the card has the memory: for a plan that keeps every sublayer's input, and for a pool of graphs."""

from collections.abc import Sequence
from itertools import compress

import torch

from ..planning.call import Call
from ..planning.objective import LogProbability
from ..planning.sublayer import Sublayer
from ..sharding.ranks import Ranks
from .cache import show_progress

SHARE = 0.85  # of what is free; the rest is for the allocator's gaps, a graph's pool and the user's own tensors


def free_bytes(device: torch.device) -> int:
    spare = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + spare


def _state_to_come(call: Call) -> float:
    """Bytes of gradients and of AdamW's moments that the first step has yet to allocate, as far as can be told."""
    total = 0.0
    for parameter, trainable, owner in zip(call.parameters, call.trainable, call.owners, strict=True):
        if trainable and owner is None:
            total += (2 + (parameter.grad is None)) * parameter.nbytes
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
    return ranks.tp.any(needed_bytes(sublayers, call, tokens) > SHARE * free_bytes(ranks.device), ranks.device)


def unused_and_passing_bytes(device: torch.device) -> tuple[int, int]:
    """What is free beside the allocator's blocks, and how far above its present use the job has been."""
    passing = torch.cuda.max_memory_allocated(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0], passing


def has_room_for_pool(ranks: Ranks, call: Call, pool: int) -> bool:
    """Collective. A pool serves nothing else, so all that the job has needed so far must still fit beside it."""
    unused, passing = unused_and_passing_bytes(ranks.device)
    gradients = sum(parameter.nbytes for parameter in compress(call.parameters, call.trainable))
    if short := ranks.tp.any(
        pool + gradients + max(passing, pool) + _state_to_come(call) > SHARE * unused, ranks.device
    ):
        show_progress(f"memory is short for graphs of {call.size} tokens, so calls are launched op by op from now on")
    return not short
