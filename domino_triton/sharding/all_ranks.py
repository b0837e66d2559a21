"""Runs work on all ranks, and gives every rank the results or the error.

A rank that fails alone leaves the others waiting in their next collective. `run_on_all` raises on
all of them instead. It takes the `Peers` to tell, of which there are three kinds.

Every rank of the job, on the host. A value is anything that pickles:

    peers = host_peers(timeout)
    sizes = run_on_all(peers, read_my_shard)        # a list, by rank
    target = run_on_first(peers, make_folder)       # the first rank's result, on all
    hosts = peers.exchange(socket.gethostname())    # where nothing can fail
    peers.group                                     # the gloo group, or None without peers

The ranks of one model, which need not span the job, over its own groups:

    prefix = f"the first rank could not write {folder}: "
    run_on_first(ModelPeers(ranks), write, prefix=prefix)
    run_on_all(ModelPeers(ranks, replicas=False), check_my_part)    # the tp group alone

Every rank before there is a process group, over the launcher's store. JSON must hold a value:

    peers = rendezvous.peers("read the data", timeout)
    facts = run_on_all(peers, read, prefix=f"on {socket.gethostname()}: ")

Work that contains collectives must take part in all of them even if it fails, in a `finally`.
To agree on one flag inside a step, `Collectives.any` is cheaper.
"""

import sys
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any, Protocol, TypeVar
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from ..scheduler.collectives import connecting, emulating
from .ranks import Ranks

T = TypeVar("T")
ErrorTypes = tuple[type[Exception], ...]

# What bad input or a bad disk causes. Any other error is a bug, and ends its rank at once.
SHARED_ERRORS: ErrorTypes = (OSError, ValueError, TypeError, MemoryError, FloatingPointError)


class Peers(Protocol):
    """Some ranks, and a way for them to exchange small values."""

    rank: int
    size: int

    def exchange(self, value: T, *, leaving: bool = False) -> list[T]:
        """Returns every rank's value, by rank. All of them must call it.

        `leaving` says that this rank is about to raise an error, and need not wait long.
        """


def run_on_all(
    peers: Peers,
    work: Callable[[], T],
    *,
    prefix: str = "",
    errors: ErrorTypes = SHARED_ERRORS,
) -> list[T]:
    """Runs `work` on every rank, and returns all the results, by rank.

    If it raises one of `errors` on any rank, every rank raises. A rank that failed raises its own
    error. The others raise the lowest such rank's, with its type, and with that rank's `prefix`
    before its words.
    """
    try:
        result = work()
    except errors as error:
        # This error is the cause, even if the peers have gone and cannot be told.
        with suppress(ConnectionError, RuntimeError):
            peers.exchange({"error": _describe(error, prefix)}, leaving=True)
        raise
    outcomes: list[dict[str, Any]] = peers.exchange({"result": result})
    for outcome in outcomes:
        if "error" in outcome:
            raise _rebuild(outcome["error"])
    return [outcome["result"] for outcome in outcomes]


def run_on_first(
    peers: Peers,
    work: Callable[[], T],
    *,
    prefix: str = "",
    errors: ErrorTypes = SHARED_ERRORS,
) -> T:
    """Runs `work` on the first rank alone. Every rank waits, and gets its result or its error."""
    own_work: Callable[[], Any] = work if peers.rank == 0 else lambda: None
    return run_on_all(peers, own_work, prefix=prefix, errors=errors)[0]


class HostPeers:
    """Every rank of the job, over a new gloo group, so that agreeing never touches the GPU.

    Every rank must construct it together. Two threads cannot share a group, so a background thread
    constructs its own, and all other code calls `host_peers`. A process without peers has no
    `group`, and is rank 0 of 1.
    """

    def __init__(self, timeout: float) -> None:
        self.group: dist.ProcessGroup | None = None
        self.rank = 0
        self.size = 1
        if dist.is_initialized() and dist.get_world_size() > 1 and not emulating():
            with connecting():
                group: Any = dist.new_group(backend="gloo", timeout=timedelta(seconds=timeout))
            self.group = group
            self.rank = group.rank()
            self.size = group.size()

    def exchange(self, value: T, *, leaving: bool = False) -> list[T]:
        return _gather(value, self.group)


# By the default process group, so that one started after it is destroyed gets groups of its own.
_HOST_PEERS: WeakKeyDictionary[dist.ProcessGroup, dict[float, HostPeers]] = WeakKeyDictionary()


def host_peers(timeout: float) -> HostPeers:
    """The main thread's `HostPeers` that wait for `timeout` seconds.

    The first call with a timeout makes the group, so all ranks call it together, with the same one.
    """
    world = dist.group.WORLD if dist.is_initialized() else None
    if world is None:
        return HostPeers(timeout)
    by_timeout = _HOST_PEERS.setdefault(world, {})
    if timeout not in by_timeout:
        by_timeout[timeout] = HostPeers(timeout)
    return by_timeout[timeout]


class ModelPeers:
    """The ranks that hold a model or a pipeline stage: its tp group, in each of its dp replicas.

    It makes no group. Ranks count along tp first. `replicas=False` leaves only this tp group.
    """

    def __init__(self, ranks: Ranks, *, replicas: bool = True) -> None:
        self._tp = ranks.tp.group
        self._dp = ranks.dp.group if replicas else None
        self.rank = ranks.tp.rank
        self.size = ranks.tp.size
        if replicas:
            self.rank += ranks.dp.rank * ranks.tp.size
            self.size *= ranks.dp.size

    def exchange(self, value: T, *, leaving: bool = False) -> list[T]:
        by_replica = _gather(_gather(value, self._tp), self._dp)
        return [each for replica in by_replica for each in replica]


def _gather(value: T, group: dist.ProcessGroup | None) -> list[T]:
    size = 1 if group is None else group.size()
    values = [value] * size
    if size > 1 and not emulating():  # An emulated collective moves no data.
        with torch.inference_mode(False):  # gloo's own thread cannot write to inference tensors.
            dist.all_gather_object(values, value, group)
    return values


def _describe(error: Exception, prefix: str) -> dict[str, Any]:
    """An error as plain data: not every error pickles, and the launcher's store carries JSON."""
    words = str(error)
    if prefix:
        words = prefix + (words or type(error).__name__)
    return {
        "types": [[kind.__module__, kind.__name__] for kind in type(error).__mro__],
        "words": words,
        "errno": error.errno if isinstance(error, OSError) else None,
    }


def _rebuild(description: dict[str, Any]) -> Exception:
    """The error, as the nearest of its types that this rank has imported and that shows its words.

    A UnicodeDecodeError, for one, words itself from its fields, so it arrives as a UnicodeError.
    """
    words = description["words"]
    for module, name in description["types"]:
        kind = getattr(sys.modules.get(module), name, None)
        if not (isinstance(kind, type) and issubclass(kind, Exception)):
            continue
        with suppress(Exception):  # Its __new__ or __str__ may need more than the words.
            error = kind.__new__(kind)
            error.args = (words,)
            if isinstance(error, OSError):
                error.errno = description["errno"]
            if str(error) == words:
                return error
    return RuntimeError(words)
