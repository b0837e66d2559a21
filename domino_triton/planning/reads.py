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
    """A function whose first arguments are buffers. An op that reads it gets it with those filled in.

    `first` are the ops that must be in the plan before any op that reads it.
    """

    run: Callable[..., Any]
    reads: Mapping[str, str | None]
    first: Sequence[Op] = ()


Read = str | Sequence[str | None] | Product | None  # Several names arrive as a sequence, and None as None.


def _in_order(run: Any, reads: Mapping[str, Any], skipped: int = 0, more: bool = False) -> list[Any]:
    """`reads` must name the parameters after the first `skipped`: all of them, unless the caller gives `more`."""
    code = run.__code__
    names = code.co_varnames[ismethod(run) + skipped : code.co_argcount]
    required = 0 if more else len(names) - len(run.__defaults__ or ())
    if set(names[: max(len(reads), required)]) != reads.keys():
        raise TypeError(
            f"{run.__qualname__} takes {', '.join(names) or 'nothing'}, but is given {', '.join(reads) or 'nothing'}"
        )
    return [reads[name] for name in names[: len(reads)]]


def _filled(run: Callable[..., Any], part: slice, values: Sequence[Any]) -> Callable[..., Any]:
    return partial(run, *values[part])


def by_position(
    run: Callable[..., Any], reads: Mapping[str, Read], skipped: int = 0
) -> tuple[Callable[..., Any], list[str | None]]:
    """A function of a flat list of buffers, after `skipped` other arguments; and that list."""
    ordered = _in_order(run, reads, skipped)
    if all(read is None or isinstance(read, str) for read in ordered):
        return run, ordered
    names: list[str | None] = []
    takers: list[Callable[[Any], Any]] = [itemgetter(number) for number in range(skipped)]
    for read in ordered:
        at = skipped + len(names)
        if read is None or isinstance(read, str):
            names.append(read)
            takers.append(itemgetter(at))
        elif isinstance(read, Product):
            names += _in_order(read.run, read.reads, more=True)
            takers.append(partial(_filled, read.run, slice(at, skipped + len(names))))
        else:
            names += read
            takers.append(itemgetter(slice(at, skipped + len(names))))
    return lambda *values: run(*[take(values) for take in takers]), names
