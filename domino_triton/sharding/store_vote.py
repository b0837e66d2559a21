"""A vote through the store, which tells the host early what a check on the device will find.

The device's answer comes only after all the work before it, and a host that waited for it would
leave the device idle. So each rank also posts its value in the group's store. If all have posted
the same one for this check, it will pass. In any other case the device's answer counts.
"""

import json
import time
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from ..scheduler.collectives import Collectives, emulating

LONGEST_SLEEP = 1e-3  # seconds


@dataclass
class _Checks:
    count: int = 0
    # This rank's latest two posts, by the check's number. A peer may still want the earlier one.
    posts: dict[str, int] = field(default_factory=dict)


_CHECKS = WeakKeyDictionary[dist.ProcessGroup, _Checks]()


def count_check(peers: Collectives) -> None:
    """Comes with every check's collective. They pair in order, so equal numbers are one check."""
    if peers.group is not None:
        _CHECKS.setdefault(peers.group, _Checks()).count += 1


class StoreVote:
    """Make it just before the check's collective, and ask `agreed` just after."""

    def __init__(self, peers: Collectives, device: torch.device, value: int) -> None:
        self.peers = peers
        self.device = device
        self.value = value
        self.alone = peers.size == 1 or emulating()
        if self.alone or device.type != "cuda":
            return
        assert peers.group is not None
        checks = _CHECKS.setdefault(peers.group, _Checks())
        self.number = str(checks.count)
        checks.posts = dict([*checks.posts.items(), (self.number, value)][-2:])
        self.store = peers.group.get_group_store()
        self.keys = [f"checks of {rank}" for rank in range(peers.size)]
        self.store.set(self.keys[peers.rank], json.dumps(checks.posts))

    def agreed(self) -> bool:
        """Whether all ranks have this value. If not, read the device's answer."""
        if self.alone or self.device.type != "cuda":
            return self.alone
        answered = torch.cuda.current_stream().record_event()
        start = time.monotonic()
        while True:
            # Asked first: once the device has its answer, every rank that posts has done so.
            is_last_look = answered.query()
            posts = self.store.multi_get(self.keys) if self.store.check(self.keys) else ["{}"]
            values = [json.loads(each).get(self.number) for each in posts]
            if None not in values or is_last_look:
                return set(values) == {self.value}
            time.sleep(min((time.monotonic() - start) / 8, LONGEST_SLEEP))


def values_among(peers: Collectives, device: torch.device, own: int) -> set[int]:
    """Returns the ranks' values. The host waits for the device only if they are not all equal."""
    vote = StoreVote(peers, device, own)
    count_check(peers)
    everyone = peers.stack(torch.full((), own, device=device))
    return {own} if vote.agreed() else set(everyone.tolist())
