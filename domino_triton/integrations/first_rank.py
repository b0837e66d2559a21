"""Work that one rank does for its peers: a user's function, or a request to a server."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from ..sharding.all_ranks import HostPeers, Peers, host_peers, run_on_first

T = TypeVar("T")
# Seconds. A reward function or a server may take longer than any collective should. A rank that
# ends is still noticed at once, since its connections close.
PATIENCE = 24 * 3600.0
ANY_ERROR = (Exception,)


def patient_peers() -> HostPeers:
    """Returns all the job's ranks, which wait on the host."""
    return host_peers(PATIENCE)


def from_first(peers: Peers, value: T) -> T:
    """Returns the first rank's value."""
    return run_on_first(peers, lambda: value)


@dataclass(frozen=True)
class _Request:
    arguments: tuple[Any, ...]


def lead(
    peers: Peers,
    work: Callable[[Callable[..., None]], T],
    follow: Callable[..., Any],
    prefix: str,
) -> T:
    """Runs `work` on the first rank, and gives every rank its result or its error.

    `work` is given a function to call before each collective in it. The other ranks then call
    `follow` with the same arguments, and take part in the collective there.
    """

    def summon(*arguments: Any) -> None:
        from_first(peers, _Request(arguments))

    while True:
        outcome = run_on_first(peers, lambda: work(summon), prefix=prefix, errors=ANY_ERROR)
        if not isinstance(outcome, _Request):
            return outcome
        follow(*outcome.arguments)
