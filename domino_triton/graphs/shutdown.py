"""NCCL cannot shut down while a graph holds its kernels, so graphs are freed before any process group goes."""

import atexit
import weakref
from collections.abc import Callable
from functools import cache, wraps
from typing import Any, Protocol

import torch.distributed as dist


class Holder(Protocol):
    def release(self) -> None: ...


@cache
def _holders() -> weakref.WeakSet[Holder]:
    """torch has no hook for this, so two of its public functions are wrapped, once, for all groups present and future.

    `destroy_process_group` ends some communicators itself. `shutdown` is reached even by a program that imported that
    function by name before we came.
    """
    holders = weakref.WeakSet[Holder]()

    def release_all() -> None:
        for holder in list(holders):
            holder.release()

    def releasing_first(end: Callable[..., None]) -> Callable[..., None]:
        @wraps(end)
        def wrapped(*args: Any, **kwargs: Any) -> None:
            release_all()
            end(*args, **kwargs)

        return wrapped

    for owner, name in (dist, "destroy_process_group"), (dist.ProcessGroup, "shutdown"):
        setattr(owner, name, releasing_first(getattr(owner, name)))
    atexit.register(release_all)
    return holders


def release_before_shutdown(holder: Holder) -> None:
    """Has `holder.release()` called before a process group shuts down, and at exit. It keeps no reference."""
    _holders().add(holder)
