"""One sublayer at one chunk: the names of its buffers, and the ops that it makes over them.

An op's keywords name the buffers that it reads, and are its function's parameters. They are matched
once, when the plan is built, so a wrong keyword fails then and a right one costs nothing later.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from inspect import ismethod
from operator import itemgetter
from typing import Any, NamedTuple, Self, TypeVar

import torch
from torch import Tensor

from ..kernels.randomness import Dropout
from ..scheduler.plan import Op
from .rows import Chunk
from .setup import Setup

DROPOUT_KEY = "dropout key"


@dataclass(frozen=True)
class BoundFunction:
    """A function whose first arguments are buffers. An op that reads it gets it with those given.

    That is how a projection hands a product to a sublayer, which then need not know its operands.
    `prerequisites` are the ops that must be in the plan before any op that reads it.
    """

    run: Callable[..., Any]
    reads: Mapping[str, "Read"]
    prerequisites: Sequence[Op] = ()


# What an op's keyword may name. A sequence of names arrives as a sequence, and None as None.
Read = str | Sequence[str | None] | BoundFunction | None


class GradientSum(NamedTuple):
    """Where a chunk's term of a parameter's gradient goes: out = total + term.

    `total` is fp32 and may be `out` itself. None counts as zero.
    """

    total: Tensor | None
    out: Tensor


class PartialGradient(NamedTuple):
    """One chunk's term of a parameter's gradient. `add(total, out, *reads)` fills a `GradientSum`.

    It is left out of the plan if the parameter is None, or its gradient is not wanted.
    """

    parameter: Tensor | None
    add: Callable[..., None]
    reads: Sequence[str | None]


class OpWithGradients(NamedTuple):
    """A backward op that writes buffers, and also adds its chunk's term to parameters' gradients.

    Before its reads, the op's function gets a list with a `GradientSum` for each of `parameters`,
    or None for one whose gradient is not wanted. It stands where any other backward op would.
    """

    op: Op
    parameters: Sequence[Tensor]


BackwardOp = Op | OpWithGradients


class _Declaration:
    def __set_name__(self, owner: type, name: str) -> None:
        self.what = name.replace("_", " ")


class Buffer(_Declaration):
    """Declares a buffer for each chunk."""

    def __get__(self, ctx: "OpContext", owner: type) -> str:
        return ctx.named(self.what)


class SharedBuffer(_Declaration):
    """Declares one buffer for all chunks."""

    def __get__(self, ctx: "OpContext", owner: type) -> str:
        return f"{ctx.name} {self.what}"


class ColumnBuffers(_Declaration):
    """Declares a buffer for each chunk and each run of `OpContext.columns`."""

    def __get__(self, ctx: "OpContext", owner: type) -> list[str]:
        return [ctx.named(f"{self.what} {number}") for number in range(len(ctx.columns))]


@dataclass(frozen=True, kw_only=True)
class OpContext:
    """Names the buffers of one sublayer at one chunk, and makes ops over them.

    A sublayer declares its own buffers in a subclass. These are the ones that it shares with its
    boundaries. In a shape, `rows` are the chunk's, and `own rows` are this rank's part of them
    under a sharded boundary and otherwise all of them.
    """

    setup: Setup
    name: str
    number: int  # of the sublayer
    chunk: Chunk
    columns: Sequence[slice]  # the runs of the hidden size in which its sums over tp travel

    normed = Buffer()  # [rows, hidden]: its input
    picked = Buffer()  # [rows, hidden]: a head's input, in an order of its own
    partial = ColumnBuffers()  # [rows, columns]: its output, still to be summed over tp
    d_partial = Buffer()  # [rows, hidden]
    own_d_partial = Buffer()  # [rows / tp, hidden]: in plain form, if the full rows are encoded
    d_normed = ColumnBuffers()  # [rows, columns], still to be summed over tp
    residual = Buffer()  # [own rows, hidden]: the stream that its input was normalised from
    d_residual = Buffer()  # [own rows, hidden]
    norm_sums = Buffer()  # fp32 [1 or 2, any, hidden]: terms of the norm's two gradients
    post_norm_sums = Buffer()  # fp32 [any, hidden]
    merged = Buffer()  # [own rows, hidden]: the sum of its normalised summands, if it has any
    d_merged = Buffer()

    def named(self, what: str) -> str:
        """Returns the name of a buffer of this chunk that is not declared."""
        return f"{self.name} {what} [{self.chunk.number}]"

    def at(self, chunk: Chunk) -> Self:
        return replace(self, chunk=chunk)

    @property
    def earlier(self) -> Self | None:
        """The context of the chunk before, if a sequence may come from there."""
        chunks = self.setup.linked(self.chunk)
        is_first = self.chunk == chunks[0]
        return None if is_first else self.at(self.setup.chunks[self.chunk.number - 1])

    @property
    def later(self) -> Self | None:
        """The context of the next chunk, if a sequence may go on there."""
        chunks = self.setup.linked(self.chunk)
        is_last = self.chunk == chunks[-1]
        return None if is_last else self.at(self.setup.chunks[self.chunk.number + 1])

    def part(self, name: str) -> Self:
        """Returns the context of a part of the sublayer, which has buffers of its own."""
        return replace(self, name=f"{self.name} {name}")

    def as_type(self, kind: type["Context"]) -> "Context":
        """Returns the same context with the buffers that another subclass declares."""
        return kind(**{field.name: getattr(self, field.name) for field in fields(OpContext)})

    def empty(self, width: int, dtype: torch.dtype | None = None) -> Tensor:
        """Allocates [rows, width], by default in the matmuls' type."""
        setup = self.setup
        dtype = dtype or setup.call.dtype
        return torch.empty(self.chunk.size, width, dtype=dtype, device=setup.ranks.device)

    def op(
        self,
        what: str,
        run: Callable[..., Any],
        /,
        *,
        writes: Sequence[str],
        after: Sequence[str] = (),
        lane: str | None = None,
        **reads: Read,
    ) -> Op:
        """Makes an op, by default on the chunk's lane.

        `run` gets each of `reads` as its parameter of that name, and returns a value for each of
        `writes`.
        """
        run, names = _by_position(run, reads)
        lane = lane or self.chunk.lane
        return Op(f"{self.name} {what}", self.chunk.number, lane, run, names, writes, after)

    def op_with_gradients(
        self,
        what: str,
        run: Callable[..., Any],
        /,
        *,
        parameters: Sequence[Tensor],
        writes: Sequence[str],
        **reads: Read,
    ) -> OpWithGradients:
        """Makes an op whose `run` takes the parameters' `GradientSum`s, and then `reads`."""
        run, names = _by_position(run, reads, skipped=1)
        op = Op(f"{self.name} {what}", self.chunk.number, self.chunk.lane, run, names, writes)
        return OpWithGradients(op, parameters)

    def gradient(
        self,
        parameter: Tensor | None,
        add: Callable[..., None],
        /,
        **reads: Read,
    ) -> PartialGradient:
        """Makes this chunk's term of a gradient. `add` takes `total`, `out` and then `reads`."""
        add, names = _by_position(add, reads, skipped=2)
        return PartialGradient(parameter, add, names)

    def row_sum(
        self,
        parameter: Tensor | None,
        source: str,
        pick: Callable[[Any], Tensor] | None = None,
    ) -> PartialGradient:
        """Makes a term that is the sum of a buffer's rows, or of those that `pick` finds in it."""

        def add(total: Tensor | None, out: Tensor, rows: Any) -> None:
            self.setup.kernels.sum_rows(pick(rows) if pick else rows, total, out)

        return self.gradient(parameter, add, rows=source)

    def dropout(self, p: float, key: Tensor | None, stream: int, row: int = 0) -> Dropout | None:
        """Describes a mask for a kernel. `stream` is 0 at a boundary and 1 inside the sublayer."""
        number = self.setup.first_number + self.number
        return None if key is None else Dropout(p, key, 2 * number + stream, row)


Context = TypeVar("Context", bound=OpContext)


def module_buffer(sublayer: str, attribute: str) -> str:
    """Names the buffer in which a plan has a tensor that a sublayer gave to `register_buffer`."""
    return f"buffer {sublayer}.{attribute}"


def _by_position(
    run: Callable[..., Any],
    reads: Mapping[str, Read],
    skipped: int = 0,
) -> tuple[Callable[..., Any], list[str | None]]:
    """Returns `run` as a function of a flat list of buffers, and the names in that list.

    Its first `skipped` arguments are not buffers, and are passed through.
    """
    ordered = _in_parameter_order(run, reads, skipped)
    if _all_single(ordered):
        return run, ordered

    names: list[str | None] = [None] * skipped
    getters: list[Callable[..., Any]] = [itemgetter(index) for index in range(skipped)]
    for read in ordered:
        getters.append(_argument_getter(read, names))

    def run_flat(*values: Any) -> Any:
        return run(*[get(values) for get in getters])

    return run_flat, names[skipped:]


def _in_parameter_order(
    run: Any,
    reads: Mapping[str, Any],
    skipped: int = 0,
    more: bool = False,
) -> list[Any]:
    """Returns the reads in the order of the parameters that follow the first `skipped`.

    They must name all that have no default, unless the caller is to give `more` arguments.
    """
    code = run.__code__
    first = skipped + 1 if ismethod(run) else skipped
    names = code.co_varnames[first : code.co_argcount]
    required = 0 if more else len(names) - len(run.__defaults__ or ())
    if set(names[: max(len(reads), required)]) != reads.keys():
        taken = ", ".join(names) or "nothing"
        given = ", ".join(reads) or "nothing"
        raise TypeError(f"{run.__qualname__} takes {taken}, but is given {given}")
    return [reads[name] for name in names[: len(reads)]]


def _all_single(reads: Sequence[Read]) -> bool:
    return all(read is None or isinstance(read, str) for read in reads)


def _argument_getter(read: Read, names: list[str | None]) -> Callable[[Sequence[Any]], Any]:
    """Appends the read's buffers to `names`. Returns what makes its argument from their values."""
    start = len(names)
    if read is None or isinstance(read, str):
        names.append(read)
        return itemgetter(start)
    if not isinstance(read, BoundFunction):
        names += read
        return itemgetter(slice(start, len(names)))

    run = read.run
    inner = _in_parameter_order(run, read.reads, more=True)
    getters = [_argument_getter(each, names) for each in inner]
    if _all_single(inner):
        own = slice(start, len(names))
        return lambda values: partial(run, *values[own])
    return lambda values: partial(run, *[get(values) for get in getters])
