"""How the ranks of a job on several hosts talk before they have a process group: over the launcher's store."""

import json
import os
from datetime import timedelta
from functools import cache
from typing import Any

import torch.distributed as dist


def several_hosts() -> bool:
    """Or it may be so, where the launcher does not say how many ranks this host has."""
    launched = {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys()
    return launched and int(os.environ.get("LOCAL_WORLD_SIZE", 1)) < int(os.environ["WORLD_SIZE"])


class Rendezvous:
    def __init__(self, timeout: float) -> None:
        try:
            store, self.rank, self.size = next(
                dist.rendezvous("env://", timeout=timedelta(seconds=timeout))
            )
        except dist.DistError as error:
            place, cause = (
                "{MASTER_ADDR}:{MASTER_PORT}".format_map(os.environ),
                str(error).splitlines()[0],
            )
            raise ConnectionError(
                f"the ranks did not meet at {place} ({cause}); see that every host has started, and reaches "
                "that address, or set MASTER_ADDR and MASTER_PORT"
            ) from None
        self.store: Any = dist.PrefixStore("domino-triton", store)

    def _take(self, keys: list[str], patience: timedelta) -> list[bytes]:
        """torchrun's store outlives a restart of its workers, so nothing is left in it."""
        self.store.wait(keys, patience)
        values = self.store.multi_get(keys)
        for key in keys:
            self.store.delete_key(key)
        return values

    def exchange(self, topic: str, value: Any, seconds: float) -> list[Any]:
        """Every rank's value, which JSON must hold. The topic ends the sentence "waited for the other ranks to"."""
        patience = timedelta(seconds=seconds)
        said, told, heard = (
            [f"{topic}/{part}/{rank}" for rank in range(self.size)] for part in range(3)
        )
        try:
            self.store.set(said[self.rank], json.dumps(value))
            if self.rank == 0:
                answer = json.dumps([json.loads(each) for each in self._take(said, patience)])
                self.store.multi_set(told, [answer] * self.size)
            (values,) = self._take([told[self.rank]], patience)
            self.store.set(heard[self.rank], "")
            if self.rank == 0:  # The store may live in this process, which may be about to end.
                self._take(heard, patience)
        except dist.DistError:
            raise ConnectionError(
                f"rank {self.rank} was waiting for the other ranks to {topic}, and a peer has died or stalled"
            ) from None
        return json.loads(values)


@cache
def join_rendezvous(timeout: float) -> Rendezvous:
    """It lasts as long as the process: the process group is served from the same port, and must find it open."""
    return Rendezvous(timeout)
