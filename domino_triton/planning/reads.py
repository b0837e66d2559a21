"""Matches the buffers that an op reads to its function's parameters by keyword, once, when the plan is built."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from inspect import ismethod
from operator import itemgetter
from typing import Any

from ..scheduler.plan import Op


@dataclass(frozen=True)
class Product:
    """A function whose first arguments are buffers or other products. An op that reads it gets it with those given.

    `first` are the ops that must be in the plan before any op that reads it.
    """

    run: Callable[..., Any]
    reads: Mapping[str, "Read"]
    first: Sequence[Op] = ()


Read = (
    str | Sequence[str | None] | Product | None
)  # Several names arrive as a sequence, and None as None.


def _in_order(
    run: Any, reads: Mapping[str, Any], skipped: int = 0, more: bool = False
) -> list[Any]:
    """`reads` must name the parameters after the first `skipped`: all of them, unless the caller gives `more`."""
    code = run.__code__
    names = code.co_varnames[ismethod(run) + skipped : code.co_argcount]
    required = 0 if more else len(names) - len(run.__defaults__ or ())
    if set(names[: max(len(reads), required)]) != reads.keys():
        raise TypeError(
            f"{run.__qualname__} takes {', '.join(names) or 'nothing'}, but is given {', '.join(reads) or 'nothing'}"
        )
    return [reads[name] for name in names[: len(reads)]]


def _all_single(reads: Sequence[Read]) -> bool:
    return all(read is None or isinstance(read, str) for read in reads)


def _taker(read: Read, names: list[str | None]) -> Callable[[Sequence[Any]], Any]:
    """Adds the read's buffers to `names`, and returns what makes its argument from all their values."""
    at = len(names)
    if read is None or isinstance(read, str):
        names.append(read)
        return itemgetter(at)
    if not isinstance(read, Product):
        names += read
        return itemgetter(slice(at, len(names)))
    run, inner = read.run, _in_order(read.run, read.reads, more=True)
    takers, own = [_taker(each, names) for each in inner], slice(at, len(names))
    if not _all_single(inner):
        return lambda values: partial(run, *[take(values) for take in takers])
    return lambda values: partial(run, *values[own])


def by_position(
    run: Callable[..., Any], reads: Mapping[str, Read], skipped: int = 0
) -> tuple[Callable[..., Any], list[str | None]]:
    """A function of a flat list of buffers, after `skipped` other arguments; and that list."""
    ordered = _in_order(run, reads, skipped)
    if _all_single(ordered):
        return run, ordered
    names: list[str | None] = [None] * skipped
    takers: list[Callable[..., Any]] = [
        *map(itemgetter, range(skipped)),
        *(_taker(read, names) for read in ordered),
    ]
    return lambda *values: run(*[take(values) for take in takers]), names[skipped:]
