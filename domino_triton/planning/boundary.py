"""How a chunk's rows travel between two sublayers. What is done to them on the way is a `BoundarySpec`.

Sharded, a boundary is a reduce-scatter, the join on 1/tp of the rows, and an all-gather, all on the comm lane.
Otherwise it is an all-reduce there, and the join on all rows when the chunk's turn comes on its compute lane.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from ..scheduler.plan import COMM, Op
from .add_norm import FusedAddNorm, shards_of
from .boundary_spec import BoundarySpec
from .op_context import OpContext, PartialGradient


class Crossing(NamedTuple):
    send: list[Op]  # after the sublayer that feeds it
    receive: list[Op]  # before the sublayer that it feeds


@dataclass(frozen=True, kw_only=True)
class Boundary:
    spec: BoundarySpec
    left: OpContext
    right: OpContext
    complete_forward: bool  # The rows that arrive are the same on every rank, and need no sum.
    complete_backward: bool

    def _join(self, on_shard: bool) -> FusedAddNorm:
        return FusedAddNorm(self.spec, self.left, self.right, on_shard)

    def _cross(
        self,
        name: str,
        ctx: OpContext,
        pieces: Sequence[str],
        complete: bool,
        join: Callable[[FusedAddNorm, Sequence[str]], list[Op]],
        full: str,
    ) -> Crossing:
        """From `ctx`'s `pieces` to the buffer `full`."""
        setup, tp = ctx.setup, ctx.setup.tp
        # A post-norm's backward pass needs the rows that its forward pass had, which behind a sum were this rank's.
        if tp.size == 1 or (complete and not (setup.sharded and self.spec.post_norm.kind)):
            return Crossing([], join(self._join(on_shard=False), pieces))
        if not setup.sharded:
            sums = [
                ctx.op(f"{name} all_reduce", tp.all_reduce, partial=p, writes=[p], lane=COMM)
                for p in pieces
            ]
            return Crossing(sums, join(self._join(on_shard=False), pieces))
        shards = shards_of(pieces)
        scatter = [
            ctx.op(f"{name} own rows", tp.shard, full=piece, writes=[shard], lane=COMM)
            if complete
            else ctx.op(
                f"{name} reduce_scatter",
                tp.reduce_scatter,
                partial=piece,
                writes=[shard],
                lane=COMM,
            )
            for piece, shard in zip(pieces, shards, strict=True)
        ]
        gather = ctx.op(f"{name} all_gather", tp.all_gather, full=full, writes=[full], lane=COMM)
        return Crossing([*scatter, *join(self._join(on_shard=True), shards), gather], [])

    @cached_property
    def forward(self) -> Crossing:
        left, full = self.left, self._join(on_shard=True).normed
        return self._cross(
            "forward", left, left.partial, self.complete_forward, FusedAddNorm.forward, full
        )

    @cached_property
    def backward(self) -> Crossing:
        right, full = self.right, self._join(on_shard=True).d_partial
        return self._cross(
            "backward", right, right.d_normed, self.complete_backward, FusedAddNorm.backward, full
        )

    def regather(self) -> list[Op]:
        """Makes the later sublayer's input again from this rank's rows of the residual stream."""
        setup = self.right.setup
        full = (join := self._join(setup.sharded)).normed
        gather = self.right.op(
            "regather all_gather", setup.tp.all_gather, full=full, writes=[full], lane=COMM
        )
        return [join.normalise_again(), *([gather] if setup.sharded else [])]

    def weight_gradients(self) -> list[PartialGradient]:
        return self._join(self.left.setup.sharded).weight_gradients()
