"""How ranks on several hosts talk before they have a process group: over the launcher's store."""

import json
import os
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch.distributed as dist

T = TypeVar("T")

LEAVING_TIMEOUT = 30.0  # seconds that a rank with an error waits to tell the others


def several_hosts() -> bool:
    """Whether the job spans hosts, or may, as the launcher does not count this host's ranks."""
    if not {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
        return False
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1)) < int(os.environ["WORLD_SIZE"])


class Rendezvous:
    """This rank's connection to the launcher's store."""

    def __init__(self, timeout: float) -> None:
        try:
            connections = dist.rendezvous("env://", timeout=timedelta(seconds=timeout))
            store, self.rank, self.size = next(connections)
        except dist.DistError as error:
            address = f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
            cause = str(error).splitlines()[0]
            raise ConnectionError(
                f"the ranks did not meet at {address} ({cause}); see that every host has started, "
                "and reaches that address, or set MASTER_ADDR and MASTER_PORT"
            ) from None
        self.store: Any = dist.PrefixStore("domino-triton", store)

    def peers(self, topic: str, timeout: float) -> "StorePeers":
        """All ranks, for `run_on_all`. `topic` and `timeout` are those of `exchange`."""
        return StorePeers(self, topic, timeout)

    def exchange(self, topic: str, value: Any, timeout: float) -> list[Any]:
        """Returns every rank's value, which JSON must hold.

        The topic ends the sentence "was waiting for the other ranks to".
        """
        patience = timedelta(seconds=timeout)
        values = self._keys(topic, 0)  # from each rank to the first
        answers = self._keys(topic, 1)  # from the first to each
        receipts = self._keys(topic, 2)
        try:
            self.store.set(values[self.rank], json.dumps(value))
            if self.rank == 0:
                collected = [json.loads(each) for each in self._take(values, patience)]
                self.store.multi_set(answers, [json.dumps(collected)] * self.size)
            (answer,) = self._take([answers[self.rank]], patience)
            self.store.set(receipts[self.rank], "")
            if self.rank == 0:  # The store may live in this process, which may be about to end.
                self._take(receipts, patience)
        except dist.DistError:
            raise ConnectionError(
                f"rank {self.rank} was waiting for the other ranks to {topic}, "
                "and a peer has died or stalled"
            ) from None
        return json.loads(answer)

    def _keys(self, topic: str, phase: int) -> list[str]:
        return [f"{topic}/{phase}/{rank}" for rank in range(self.size)]

    def _take(self, keys: list[str], patience: timedelta) -> list[bytes]:
        """Reads keys and deletes them, since torchrun's store outlives a restart of its workers."""
        self.store.wait(keys, patience)
        values = self.store.multi_get(keys)
        for key in keys:
            self.store.delete_key(key)
        return values


class StorePeers:
    """The `Peers` of one exchange over the launcher's store."""

    def __init__(self, rendezvous: Rendezvous, topic: str, timeout: float) -> None:
        self.rendezvous = rendezvous
        self.topic = topic
        self.timeout = timeout
        self.rank = rendezvous.rank
        self.size = rendezvous.size

    def exchange(self, value: T, *, leaving: bool = False) -> list[T]:
        timeout = min(LEAVING_TIMEOUT, self.timeout) if leaving else self.timeout
        return self.rendezvous.exchange(self.topic, value, timeout)


@cache
def join_rendezvous(timeout: float) -> Rendezvous:
    """The process's rendezvous, which is never closed.

    The process group is served from the same port, and must find it open.
    """
    return Rendezvous(timeout)
