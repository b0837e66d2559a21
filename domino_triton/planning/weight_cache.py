"""Results that follow from a weight alone, and so last from call to call, such as its fp8 casts."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from torch import Tensor

_RENEWED_OUTSIDE = ContextVar("renewed outside", default=False)


class WeightCache(ABC):
    """The function of an op whose results lie in memory of their own, outside any graph's pool.

    A launched op makes them if its `parameter` has changed. A replayed pass finds them made,
    unless it gathers that parameter over dp: it then makes them after the gather.
    """

    parameter: Tensor

    @abstractmethod
    def __call__(self, weight: Tensor) -> Any:
        """Returns the results, as any op's function does."""

    @abstractmethod
    def is_current(self) -> bool:
        """Whether the results are those of the parameter as it is."""

    @abstractmethod
    def make(self) -> None:
        """Launches the kernels, and changes nothing on the host."""

    @abstractmethod
    def note_made(self) -> None:
        """Records that the results are current."""

    @abstractmethod
    def addresses(self) -> Hashable:
        """Identifies the memory that `make` touches."""


@contextmanager
def renewing_outside() -> Iterator[None]:
    """Goes around the capture of a pass, before whose replays the results will be made."""
    token = _RENEWED_OUTSIDE.set(True)
    try:
        yield
    finally:
        _RENEWED_OUTSIDE.reset(token)


def renewed_outside() -> bool:
    return _RENEWED_OUTSIDE.get()
