"""A meeting of a group's ranks on the host, which touches no GPU and no communicator.

A user's code may need a collective on one rank alone, as in `if rank == 0: torch.save(...)`. That
would pair with whatever the others send next. So the ranks first meet, and one that stays alone
gets an error.
"""

import json
import math
import time
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from ..scheduler.capturing import capturing
from ..scheduler.collectives import Collectives, emulating
from .announcements import announce_collective

# Seconds after which a group's first rank takes itself to be alone. The others wait for the job's
# timeout, since it is the first rank that scripts give slow work to.
ALONE = 15.0
WAYS = (
    "Do it on every rank, and let the first keep the result: dt.full_state_dict, "
    "dt.full_gradients and dt.save_checkpoint gather for you, and tensor.local is this rank's "
    "part. If the others were only slow, put dist.barrier() before it"
)

_HELD = WeakKeyDictionary[dist.ProcessGroup, int]()  # how many meetings each group has had


def meet(peers: Collectives, what: str, timeout: float) -> None:
    """Raises unless all the peers are about to do `what`, which needs each one's shard."""
    announce_collective()
    try:
        exchange(peers, what, None, timeout, ALONE if peers.rank == 0 else timeout)
    except TimeoutError as error:
        raise RuntimeError(f"{error}. {WAYS}") from None


def _gpu_is_busy() -> bool:
    return torch.cuda.is_initialized() and (capturing() or not torch.cuda.current_stream().query())


def exchange(
    peers: Collectives,
    what: str,
    value: Any,
    timeout: float,
    when_idle: float = math.inf,
) -> list[Any]:
    """Returns every peer's value, by rank. JSON must hold it.

    It also gives up once the GPU has been idle for `when_idle` seconds. Until it is, this host may
    only have run ahead of its collectives, and so of a peer that is compiling.
    """
    if peers.group is None or peers.size == 1 or emulating():
        return [value]
    store = peers.group.get_group_store()
    number = _HELD.get(peers.group, 0)
    keys = [f"meeting {number} of {rank}" for rank in range(peers.size)]
    store.set(keys[peers.rank], json.dumps([what, value]))

    # The store's own wait would log its timeout as a failure of the network.
    start = time.monotonic()
    idle_since = 0.0
    while not store.check(keys):
        waited = time.monotonic() - start
        if waited > 1 and _gpu_is_busy():
            idle_since = waited
        if waited > timeout or waited - idle_since > when_idle:
            store.delete_key(keys[peers.rank])
            raise TimeoutError(
                f"{what} needs all {peers.size} ranks that hold a part, "
                f"and some did not join within {waited:.0f} s"
            )
        time.sleep(min(waited / 8, 0.05))

    answers = [json.loads(answer) for answer in store.multi_get(keys)]
    _HELD[peers.group] = number + 1
    if number:  # Every rank that is here has read the meeting before.
        store.delete_key(f"meeting {number - 1} of {peers.rank}")
    for other, _ in answers:
        if other != what:
            raise RuntimeError(f"this rank is in {what} while another is in {other}. {WAYS}")
    return [value for _, value in answers]
