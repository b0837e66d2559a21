"""Spreads a function over the machine's cores, keeping the order and only a few items in memory."""

import multiprocessing
import os
import signal
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextvars import ContextVar
from itertools import chain, islice
from typing import Any, TypeVar

from ...processes import die_with_parent

T = TypeVar("T")
R = TypeVar("R")
_WORK: ContextVar[Callable[[Any], Any]] = ContextVar("work")


def _adopt(function: Callable[[Any], Any]) -> None:
    _WORK.set(function)
    os.environ["TOKENIZERS_PARALLELISM"] = (
        "false"  # Its threads do not survive a fork, and each core has a worker.
    )
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    die_with_parent()


def _work(item: Any) -> Any:
    return _WORK.get()(item)


def in_parallel(function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """The workers are forks, so each has the loaded tokenizer at once. They never touch torch or a GPU."""
    items = iter(items)
    first = list(islice(items, len(os.sched_getaffinity(0))))
    if len(first) < 2:
        yield from map(function, chain(first, items))
        return
    pending = deque[Future[R]]()
    pool = ProcessPoolExecutor(len(first), multiprocessing.get_context("fork"), _adopt, (function,))
    try:
        for item in chain(first, items):
            pending.append(pool.submit(_work, item))
            if len(pending) > 2 * len(first):
                yield pending.popleft().result()
        yield from (future.result() for future in pending)
    except BrokenProcessPool:
        raise MemoryError(
            "a process that tokenizes was killed, most likely for want of memory"
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)
