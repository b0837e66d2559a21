"""Checks that the ranks do the same thing: one batch in a tp group, the same calls in replicas.

Each check is one collective of a fixed size, so it completes whatever the ranks disagree on, and
gives all of them the same error code.
"""

from enum import IntEnum
from types import MappingProxyType
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ..scheduler.collectives import Collectives, lost_a_peer
from .announcements import announce_collective
from .device_errors import ErrorKind, Messages, refuse
from .store_vote import StoreVote, count_check

SAMPLES = 256
# How far the tp ranks' inputs may differ, as a fraction of the largest sample. Rounding can part
# their copies of a user's own layers, but by far less.
DRIFT = 0.05
SAME_CALLS = (
    "every replica must make the same calls, "
    "so give each as many batches (drop or pad the last ones)"
)


class Activity(IntEnum):
    """What a dp replica is doing when it checks on the others."""

    FORWARD = 0
    LABELLED = 1
    UNSYNCED = 2
    STEPPING = 3
    READING = 4
    SAVING = 5
    LOADING = 6
    TRAINER = 7

    def __str__(self) -> str:
        return (
            "a forward pass without labels",
            "a forward pass with labels",
            "a forward pass inside no_sync()",
            "the optimizer's step",
            "a read of the weights or gradients",
            "a save",
            "a load",
            "a trainer's loop",
        )[self]


HOOK_DIGESTS = 2**20  # A digest of which modules have hooks is below this, and 0 for none.
_STATES = len(Activity) * HOOK_DIGESTS
SAME_HOOKS = "every rank must have hooks on the same layers, if only hooks that do nothing"


def _out_of_step(pair: int) -> str:
    first, second = (Activity(state // HOOK_DIGESTS) for state in divmod(pair, _STATES))
    if first == second:
        return f"the dp replicas have hooks on different modules; {SAME_HOOKS}"
    return f"one dp replica is in {first!s} while another is in {second!s}; {SAME_CALLS}"


def _unlike_batches(_: int) -> str:
    return (
        "the ranks of a tp group got different batches, and must get the same one; "
        "choose the data, and seed whatever comes before the stack, by mesh['dp'].get_local_rank()"
        f". Also, {SAME_HOOKS}"
    )


def _media(_: int) -> str:
    return (
        "a record of another dp replica has an image, a video or sound, and only text is trained "
        "on; leave out such records, or remove that from them"
    )


MESSAGES: Messages = MappingProxyType(
    {
        ErrorKind.OUT_OF_STEP: _out_of_step,
        ErrorKind.UNLIKE_BATCHES: _unlike_batches,
        ErrorKind.MEDIA: _media,
    }
)


def digest(integers: Tensor) -> Tensor:
    """One number that depends on every value and on their order."""
    running = integers.flatten().cumsum(0)
    return running.mul_(running).sum()


def votes_for(own: Tensor, count: Tensor) -> Tensor:
    """Returns what `compare_votes` takes: an integer that the tp ranks must share, and a count."""
    return torch.stack([own, ~own, count])


def compare_votes(tp: Collectives, votes: Tensor, more: Tensor | None) -> None:
    """Makes each of the votes the group's largest. `more` is another integer to share.

    That count sizes the rows on every rank, so collectives match even in a step that is going to
    be refused.
    """
    if more is not None:
        votes[0] += more
        votes[1] -= more
    count_check(tp)
    tp.all_reduce(votes, dist.ReduceOp.MAX)


def judge_votes(votes: Tensor, error: Tensor) -> None:
    """Sets `error` if the ranks' integers differ. It follows `compare_votes`."""
    error.masked_fill_(votes[0] != ~votes[1], ErrorKind.UNLIKE_BATCHES.code)


def gather_samples(tp: Collectives, x: Tensor, number: Tensor | int, count: int) -> Tensor:
    """Returns each tp rank's `number`, `count` and a sample of x, as fp64 [tp, 2 + SAMPLES]."""
    flat = x.detach().flatten()
    stride = len(flat) // SAMPLES | 1  # An odd one visits many columns.
    sample = flat[::stride][:SAMPLES]
    everyone = x.new_full((tp.size, 2 + SAMPLES), count, dtype=torch.float64)
    own = everyone[tp.rank]
    own[0].fill_(number % 2**52)
    own[2 : 2 + len(sample)] = sample
    if len(sample) < SAMPLES:
        own[2 + len(sample) :].zero_()
    count_check(tp)
    return tp.all_gather(everyone)


def unlike_samples(everyone: Tensor) -> Tensor:
    """Returns an error code unless the ranks agree: on the samples within rounding."""
    least, most = everyone.aminmax(dim=0)
    spread = most - least
    drifted = spread[2:].max() > DRIFT * everyone[:, 2:].abs().max()
    return (spread[:2].sum() + drifted > 0) * ErrorKind.UNLIKE_BATCHES.code


class Consistency(NamedTuple):
    """What the dp replicas have told each other, as scalars on the device."""

    error: Tensor  # their worst error code
    total: Tensor  # the sum of their counts
    graphs: Tensor  # whether any of them replays its calls


def check_consistency(
    dp: Collectives,
    activity: Activity,
    error: Tensor,
    count: Tensor,
    graphs: bool = False,
    hooked: int = 0,
) -> Consistency:
    """Checks that all replicas are in this activity, and combines their error codes and counts.

    They must also agree on `hooked`, a digest of which modules have hooks.
    """
    state = activity * HOOK_DIGESTS + hooked
    own = torch.stack([error.new_full((), state), error, count, error.new_full((), graphs)])
    count_check(dp)
    try:
        everyone = dp.stack(own)  # [dp, 4]
    except RuntimeError as failure:
        if not lost_a_peer(failure):
            raise
        raise dist.DistError(
            f"a dp replica did not join {activity!s}: it has ended, failed or is elsewhere; "
            f"{SAME_CALLS}. {failure}"
        ) from None
    least, most = everyone.aminmax(dim=0)
    pair = torch.add(most[0], least[0], alpha=_STATES)  # as `_out_of_step` reads it
    out_of_step = pair.add_(ErrorKind.OUT_OF_STEP.code)
    return Consistency(
        error=most[1].where(least[0] == most[0], out_of_step),
        total=everyone[:, 2].sum(),
        graphs=most[3],
    )


def require_replicas(dp: Collectives, device: torch.device, activity: Activity) -> None:
    """Raises unless all replicas are in this activity. It may wait, so no graph can hold it."""
    announce_collective()
    if dp.size > 1:
        zero = torch.zeros((), dtype=torch.int64, device=device)
        vote = StoreVote(dp, device, activity)
        error = check_consistency(dp, activity, zero, zero).error
        if not vote.agreed():
            refuse(int(error), MESSAGES)


def fail_replicas(dp: Collectives, device: torch.device, activity: Activity, code: int) -> None:
    """Has the other replicas' `require_replicas` raise this error. The caller raises its own."""
    announce_collective()
    if dp.size > 1:
        error = torch.tensor(code, device=device)
        check_consistency(dp, activity, error, torch.zeros_like(error))
