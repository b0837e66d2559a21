"""The boundary between two sublayers: reduce, then bias, dropout, residual and norm.

Sharded, it is a reduce-scatter, the kernel on 1/tp of the rows, and an all-gather, all on the comm lane. Otherwise it
is an all-reduce there, and the kernel on all rows when the chunk's turn comes on its compute lane. So each direction
has ops to `send`, after the sublayer that feeds it, and ops to `receive`, before the sublayer that it feeds.
"""

from collections.abc import Callable
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from ..kernels.boundary import Norm
from ..scheduler.plan import COMM, Op
from .site import Contribution, Site
from .sublayer import Sublayer, row_sum


@dataclass(frozen=True)
class Boundary:
    """At one chunk. The residual stream is the later sublayer's buffer "residual"; there is none at either end."""

    before: Sublayer
    after: Sublayer
    left: Site
    right: Site
    first: bool
    last: bool

    def _norm(self, weight: Tensor | None, bias: Tensor | None) -> Norm | None:
        return None if weight is None else Norm(weight, bias, self.after.eps, self.after.norm == "layer")

    def _norm_reads(self) -> list[str | None]:
        return [self.left.setup.stored(self.after.norm_weight), self.left.setup.stored(self.after.norm_bias)]

    def _full_rows(self, sublayer: Sublayer, device: torch.device) -> Tensor:
        setup, chunk = self.left.setup, self.left.chunk
        dtype = setup.residual_dtype if sublayer.exact else setup.dtype
        return torch.empty(chunk.end - chunk.begin, sublayer.hidden, dtype=dtype, device=device)

    def _crossing(
        self, source: Sublayer, site: Site, piece: str, name: str, kernel: Callable[[list[str], bool], Op]
    ) -> tuple[list[Op], list[Op]]:
        """The ops to send and to receive. `kernel` makes the middle op from its pieces and whether they are shards."""
        setup, tp = site.setup, site.setup.tp
        pieces = [site[f"{piece} {n}"] for n in range(len(source.pieces(setup)))]
        if source.complete or tp.size == 1:
            return [], [kernel(pieces, False)]
        if not setup.sharded:
            reductions = [site.op(f"{name} all_reduce", tp.all_reduce, [p], [p], lane=COMM) for p in pieces]
            return reductions, [kernel(pieces, False)]
        scatter = [site.op(f"{name} reduce_scatter", tp.reduce_scatter, [p], [f"{p} shard"], lane=COMM) for p in pieces]
        middle = kernel([f"{p} shard" for p in pieces], True)
        full = middle.writes[:1]
        return [*scatter, middle, site.op(f"{name} all_gather", tp.all_gather, full, full, lane=COMM)], []

    def _dropout(self, key: Tensor | None, shard: Tensor | None) -> Any:
        row = self.left.chunk.begin + (0 if shard is None else self.left.setup.tp.rank * len(shard))
        return self.left.dropout(self.before.residual_dropout, key, 0, row)

    def _own(self, rows: Tensor, is_shard: bool) -> Tensor:
        """The residual stream's part of what the kernel has worked on."""
        return self.left.setup.tp.shard(rows) if self.left.setup.sharded and not is_shard else rows

    def forward(self) -> tuple[list[Op], list[Op]]:
        left, right, setup = self.left, self.right, self.left.setup

        def kernel(pieces: list[str], is_shard: bool) -> Op:
            def join(bias: Any, key: Any, residual: Any, weight: Any, shift: Any, *parts: Tensor) -> tuple:
                full = self._full_rows(self.after, parts[0].device)
                out = setup.tp.shard(full) if is_shard else full
                joined = torch.empty_like(out, dtype=setup.residual_dtype) if not self.after.complete else None
                dropout = self._dropout(key, out if is_shard else None)
                setup.kernels.join(parts, out, bias, dropout, residual, joined, self._norm(weight, shift))
                return full, None if joined is None else self._own(joined, is_shard)

            reads = [setup.stored(self.before.output_bias()), left.key(self.before.residual_dropout)]
            reads += [None if self.first else left["residual"], *self._norm_reads(), *pieces]
            return left.op(
                "forward norm", join, reads, [right["normed"], right["residual"]], lane=COMM if is_shard else None
            )

        return self._crossing(self.before, left, "partial", "forward", kernel)

    def backward(self) -> tuple[list[Op], list[Op]]:
        left, right, setup = self.left, self.right, self.left.setup

        def kernel(pieces: list[str], is_shard: bool) -> Op:
            def join(key: Any, joined: Any, later: Any, weight: Any, shift: Any, *parts: Tensor) -> tuple:
                full = self._full_rows(self.before, parts[0].device)
                out = setup.tp.shard(full) if is_shard else full
                dropout, norm = self._dropout(key, out if is_shard else None), self._norm(weight, shift)
                found = setup.kernels.join_backward(
                    parts, out, parts[0] if joined is None else joined, dropout, later, norm
                )
                return full, self._own(found.residual, is_shard), found.sums

            reads = [
                left.key(self.before.residual_dropout),
                right["residual"],
                None if self.last else right["d residual"],
            ]
            writes = [left["d partial"], left["d residual"], right["norm sums"]]
            return right.op(
                "backward norm", join, [*reads, *self._norm_reads(), *pieces], writes, lane=COMM if is_shard else None
            )

        return self._crossing(self.after, right, "d normed", "backward", kernel)

    def regather(self) -> list[Op]:
        """Makes the later sublayer's input again from this rank's rows of the residual stream."""
        right, setup = self.right, self.right.setup

        def normalise(joined: Tensor, weight: Tensor | None, shift: Tensor | None) -> Tensor:
            full = self._full_rows(self.after, joined.device)
            setup.kernels.join(
                [joined], setup.tp.shard(full) if setup.sharded else full, norm=self._norm(weight, shift)
            )
            return full

        full, lane = [right["normed"]], COMM if setup.sharded else None
        ops = [right.op("regather norm", normalise, [right["residual"], *self._norm_reads()], full, lane=lane)]
        return [*ops, right.op("regather all_gather", setup.tp.all_gather, full, full, lane=lane)] if lane else ops

    def weight_gradients(self) -> list[Contribution]:
        return [
            row_sum(self.left, self.before.output_bias(), self.left["d partial"], self.left.setup.tp.shard),
            row_sum(self.left, self.after.norm_weight, self.right["norm sums"], itemgetter(0)),
            row_sum(self.left, self.after.norm_bias, self.right["norm sums"], itemgetter(1)),
        ]
