"""Tells a listener that this rank is about to do something that every rank must do.

It is for code that runs a user's function on all ranks, and has to notice if that does such a
thing on only some.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_LISTENER = ContextVar[Callable[[], None] | None]("listener", default=None)


@contextmanager
def listening(listener: Callable[[], None]) -> Iterator[None]:
    token = _LISTENER.set(listener)
    try:
        yield
    finally:
        _LISTENER.reset(token)


def announce_collective() -> None:
    listener = _LISTENER.get()
    if listener is not None:
        listener()
