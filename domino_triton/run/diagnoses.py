"""Runs work that only informs the user, so that no error in it ends the run."""

from collections.abc import Callable
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist

from ..scheduler.collectives import lost_a_peer
from ..sharding.all_ranks import HostPeers

T = TypeVar("T")

GRACE = 60.0  # seconds that a rank whose attempt has failed waits for the others to end theirs


def attempt(work: Callable[[], T], peers: HostPeers) -> T | Exception:
    """Returns this rank's result or its error, once every rank has come out of the work.

    A rank that failed alone has left the others inside a collective. Only that cannot be survived,
    so after `GRACE` it raises its error.
    """
    outcome: T | Exception
    try:
        outcome = work()
    except Exception as error:
        if lost_a_peer(error):
            raise
        outcome = error.with_traceback(None)  # Its frames hold activations.
    if peers.size == 1:
        return outcome
    failure = outcome if isinstance(outcome, Exception) else None
    barrier = dist.all_reduce(torch.zeros(1, device="cpu"), group=peers.group, async_op=True)
    try:
        if failure:
            barrier.wait(timedelta(seconds=GRACE))
        else:
            barrier.wait()
    except RuntimeError as error:
        raise failure or error from None
    return outcome
