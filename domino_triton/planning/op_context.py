"""One sublayer at one chunk: the names of its buffers, and the ops that it makes over them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from ..kernels.randomness import Dropout
from ..scheduler.plan import Op
from .reads import Read, by_position
from .rows import Chunk
from .setup import Setup

KEY = "dropout key"


class PartialGradient(NamedTuple):
    """One chunk's share of a gradient. `add(total, out, *reads)` sets out = total + share; None counts as zero.

    One that `writes` buffers returns their tuple. It runs even if the gradient is not wanted, and then `out` is None.
    """

    parameter: Tensor | None
    add: Callable[..., Any]
    reads: Sequence[str | None]
    writes: tuple[str, ...] = ()


def fp8_of(rows: str) -> str:
    """The buffer with those rows in fp8."""
    return f"{rows} in fp8"


class _Declared:
    def __set_name__(self, owner: type, name: str) -> None:
        self.what = name.replace("_", " ")


class Buffer(_Declared):
    """Declares one for each chunk."""

    def __get__(self, ctx: "OpContext", owner: type) -> str:
        return ctx.named(self.what)


class Shared(_Declared):
    """Declares one for all chunks."""

    def __get__(self, ctx: "OpContext", owner: type) -> str:
        return f"{ctx.name} {self.what}"


class ColumnBuffers(_Declared):
    """Declares one for each chunk and column piece."""

    def __get__(self, ctx: "OpContext", owner: type) -> list[str]:
        return [ctx.named(f"{self.what} {number}") for number in range(len(ctx.columns))]


@dataclass(frozen=True, kw_only=True)
class OpContext:
    """A sublayer declares its own buffers in a subclass. These are the ones that it shares with its boundaries."""

    setup: Setup
    name: str
    number: int  # of the sublayer
    chunk: Chunk
    columns: Sequence[slice]

    normed = Buffer()  # its input: full rows
    partial = ColumnBuffers()  # its output, still to be summed over tp
    d_partial = Buffer()
    own_d_partial = Buffer()  # this rank's rows of it, where the full ones are in fp8
    d_normed = ColumnBuffers()
    residual = Buffer()  # the stream that its input was normalised from
    d_residual = Buffer()
    norm_sums = Buffer()  # of the norm's gradients
    post_norm_sums = Buffer()

    def named(self, what: str) -> str:
        return f"{self.name} {what} [{self.chunk.number}]"

    def at(self, chunk: Chunk) -> Self:
        return replace(self, chunk=chunk)

    def empty(self, width: int, dtype: torch.dtype | None = None) -> Tensor:
        """As many rows as the chunk has; by default in the matmuls' type."""
        setup, chunk = self.setup, self.chunk
        return torch.empty(
            chunk.end - chunk.begin,
            width,
            dtype=dtype or setup.call.dtype,
            device=setup.ranks.device,
        )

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
        """`run` gets each of `reads` as its parameter of that name, and returns a value for each of `writes`."""
        run, names = by_position(run, reads)
        return Op(
            f"{self.name} {what}",
            self.chunk.number,
            lane or self.chunk.lane,
            run,
            names,
            writes,
            after,
        )

    def share(
        self, parameter: Tensor | None, add: Callable[..., Any], /, **reads: Read
    ) -> PartialGradient:
        """`add` takes `total` and `out`, and then `reads`."""
        return PartialGradient(parameter, *by_position(add, reads, skipped=2))

    def row_sum(
        self, parameter: Tensor | None, source: str, pick: Callable[[Any], Tensor]
    ) -> PartialGradient:
        def add(total: Tensor | None, out: Tensor, rows: Any) -> None:
            self.setup.kernels.sum_rows(pick(rows), total, out)

        return self.share(parameter, add, rows=source)

    def dropout(self, p: float, key: Tensor | None, stream: int, row: int = 0) -> Dropout | None:
        """`stream` is 0 at a boundary and 1 inside the sublayer."""
        return None if key is None else Dropout(p, key, 2 * self.number + stream, row)
