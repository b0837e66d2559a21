"""Refuses the use of a model in code that only one rank of its tp group runs, which would hang."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from ..sharding.ranks import Ranks

_REFUSAL = ContextVar[str | None]("refusal", default=None)


@contextmanager
def running_alone(refusal: str | None) -> Iterator[None]:
    """A context that refuses in these words. Within it, None says that the others have joined."""
    token = _REFUSAL.set(refusal)
    try:
        yield
    finally:
        _REFUSAL.reset(token)


def refuse_if_alone(ranks: Ranks) -> None:
    refusal = _REFUSAL.get()
    if refusal is not None and ranks.tp.size > 1:
        raise ValueError(refusal)
