"""The forward and backward plans. Megatron's, released Domino's and ours are these same loops with other options.

compute 0   attn A |        | mlp A  |        | attn A ...
compute 1          | attn B |        | mlp B  |
comm               | bdry A | bdry B | bdry A | bdry B
"""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import pairwise

from torch import Tensor

from ..scheduler.plan import Op, Plan
from ..sharding.buckets import group_buckets
from ..sharding.shards import ShardedBucket
from .accumulator import GradientAccumulator
from .boundary import Boundary
from .boundary_spec import BoundarySpec
from .op_context import OpContext
from .rows import Chunk
from .setup import Setup
from .sublayer import Sublayer

RECOMPUTE = (None, "regather", "sublayers")


class Planner:
    def __init__(self, setup: Setup, sublayers: Mapping[str, Sublayer]) -> None:
        self.setup, self.recompute = setup, setup.call.recompute
        self.names, self.sublayers = list(sublayers), list(sublayers.values())
        self.last = len(sublayers) - 1
        self.columns = [sublayer.columns(setup) for sublayer in self.sublayers]
        self.boundaries: dict[tuple[int, Chunk], Boundary] = {}
        self.specs = [
            BoundarySpec.between(before, after, setup, first=n == 0, last=n + 1 == self.last)
            for n, (before, after) in enumerate(pairwise(self.sublayers))
        ]

    def forward(self, stale: Sequence[ShardedBucket]) -> Plan:
        """While one chunk crosses a boundary, the next one computes."""
        plan, waiting = (
            Plan(),
            group_buckets(stale[::-1], self.setup.ranks.dp, self.setup.dp_groups),
        )
        for n, sublayer in enumerate(self.sublayers):
            plan.add(self._gather(waiting, self.sublayers[n : n + 3]))
            plan.add(sublayer.opening_ops(self.setup))
            chunks = [self._phases(n, chunk) for chunk in self.setup.chunks]
            for phase in zip(*chunks, strict=True):
                plan.add(op for ops in phase for op in ops)
        return plan

    def backward(self, accumulator: GradientAccumulator) -> Plan:
        """Weight gradients follow the op that starts a collective, and so run under it.

        Chunks go in reverse, because a key's gradient comes from the queries after it.
        """
        plan, setup = Plan(), self.setup
        blocking = (
            len(setup.chunks) == 1 and not setup.sharded
        )  # Megatron hides only one of the two.
        for n, sublayer in reversed(list(enumerate(self.sublayers))):
            plan.add(self._restore(n))
            plan.add(
                accumulator.open(
                    p
                    for ahead in self.sublayers[max(n - 1, 0) : n + 1][::-1]
                    for p in ahead.matrices()
                )
            )
            for chunk in reversed(setup.chunks):
                ctx = self.context(n, chunk)
                shares = sublayer.weight_gradients(ctx)
                if (
                    self.recompute == "regather" and 0 < n < self.last
                ):  # Only the turn's last op needs it.
                    plan.add(self._boundary(n - 1, chunk).regather())
                if sublayer.row_wise:  # So only one chunk's inside exists at a time.
                    plan.add(self._redo(n, chunk))
                if n < self.last:
                    plan.add(self._boundary(n, chunk).backward.receive)
                    if blocking and shares and ctx.d_partial in shares[0].reads:
                        plan.add(accumulator.add(ctx, [shares.pop(0)]))
                    shares += self._boundary(n, chunk).weight_gradients()
                plan.add(sublayer.backward_ops(ctx))
                plan.add(accumulator.add(ctx, [share for share in shares if share.writes]))
                if n > 0:
                    plan.add(self._boundary(n - 1, chunk).backward.send)
                plan.add(accumulator.add(ctx, [share for share in shares if not share.writes]))
            plan.add(accumulator.ready(final=n == 0))
        return plan

    def context(self, n: int, chunk: Chunk) -> OpContext:
        kind = self.sublayers[n].context_type
        return kind(
            setup=self.setup, name=self.names[n], number=n, chunk=chunk, columns=self.columns[n]
        )

    def _phases(self, n: int, chunk: Chunk) -> list[list[Op]]:
        """Sublayer n's forward pass, with its side of each boundary."""
        phases = self.sublayers[n].forward_phases(self.context(n, chunk))
        if n > 0:
            phases[0] = self._boundary(n - 1, chunk).forward.receive + phases[0]
        if n < self.last:
            phases[-1] = phases[-1] + self._boundary(n, chunk).forward.send
        return phases

    def _boundary(self, n: int, chunk: Chunk) -> Boundary:
        """The one after sublayer n."""
        if (n, chunk) not in self.boundaries:
            self.boundaries[n, chunk] = Boundary(
                spec=self.specs[n],
                left=self.context(n, chunk),
                right=self.context(n + 1, chunk),
                complete_forward=self.sublayers[n].complete,
                complete_backward=self.sublayers[n + 1].complete,
            )
        return self.boundaries[n, chunk]

    def _restore(self, n: int) -> list[Op]:
        """Gathers the input of the sublayer that comes next under this one's work, and redoes what spans chunks."""
        ops, chunks = [], self.setup.chunks
        if self.recompute == "sublayers" and n > 1 and not self._remade(n - 1):
            ops += [op for chunk in chunks for op in self._boundary(n - 2, chunk).regather()]
        if self._remade(n):
            ops += [
                op
                for chunk in chunks
                for op in self.sublayers[n - 1].inner_ops(self.context(n - 1, chunk))
            ]
        if not self.sublayers[n].row_wise:
            ops += [op for chunk in chunks for op in self._redo(n, chunk)]
        return ops

    def _remade(self, n: int) -> bool:
        """Whether sublayer n's input is not kept, but made again by the sublayer before it.

        Only at tp=1. Elsewhere that would take a collective, and a rank keeps only its own rows anyway.
        """
        if self.recompute != "sublayers" or self.setup.tp.size > 1:
            return False
        start = max(start for start in self.setup.layer_starts if start <= n)
        return n <= self.last and (n - start) % 2 == 1

    def _redo(self, n: int, chunk: Chunk) -> list[Op]:
        """The sublayer's inside, unless it is still there from making the next one's input."""
        if self.recompute != "sublayers" or self._remade(n + 1):
            return []
        inside = self.sublayers[n].inner_ops(self.context(n, chunk))
        if not self._remade(n):
            return inside
        before = self.sublayers[n - 1].outer_ops(self.context(n - 1, chunk))
        return [*before, *self._boundary(n - 1, chunk).forward.receive, *inside]

    def _gather(self, waiting: list[list[ShardedBucket]], soon: Sequence[Sublayer]) -> Iterable[Op]:
        """Updated weights arrive in one order on all dp ranks, two sublayers ahead of their use."""

        def gather(buckets: list[ShardedBucket], *weights: Tensor) -> Tensor | tuple[Tensor, ...]:
            with buckets[0].peers.together() if len(buckets) > 1 else nullcontext():
                for bucket in buckets:
                    bucket.gather()
            return weights if len(weights) > 1 else weights[0]

        wanted = {p for sublayer in soon for p in sublayer.own_parameters()}
        while any(
            not wanted.isdisjoint(bucket.parameters) for group in waiting for bucket in group
        ):
            group = waiting.pop(0)
            # Stacks that share a weight share a bucket.
            ours = [p for bucket in group for p in bucket.parameters if p in self.setup.names]
            keys = [key for p in ours if (key := self.setup.stored(p))]
            name = f"{self.setup.names[ours[-1]]} all_gather"
            yield Op(
                name,
                None,
                self.setup.ranks.data_lane,
                partial(gather, group),
                keys,
                keys,
                uncaptured=True,
            )
