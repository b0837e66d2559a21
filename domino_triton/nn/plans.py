"""The forward and backward plans. Megatron's, released Domino's and ours are these same loops with other options.

compute 0   attn A |        | mlp A  |        | attn A ...
compute 1          | attn B |        | mlp B  |
comm               | bdry A | bdry B | bdry A | bdry B
"""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial

from torch import Tensor

from ..scheduler.plan import MAIN, Op, Plan
from .boundary import Boundary
from .buckets import Bucket
from .ledger import Ledger
from .rows import Chunk
from .site import Setup, Site
from .sublayer import Sublayer

RECOMPUTE = (None, "regather", "sublayers")
SEND, RECEIVE = 0, 1


class Planner:
    def __init__(self, setup: Setup, sublayers: Mapping[str, Sublayer], recompute: str | None) -> None:
        self.setup, self.recompute = setup, recompute
        self.names, self.sublayers = list(sublayers), list(sublayers.values())
        self.last = len(sublayers) - 1

    def forward(self, stale: Sequence[Bucket]) -> Plan:
        """While one chunk crosses a boundary, the next one computes."""
        plan, waiting = Plan(), list(reversed(stale))
        for n, sublayer in enumerate(self.sublayers):
            plan.add(self._gather(waiting, self.sublayers[n : n + 3]))
            plan.add(self._cast(sublayer))
            for chunk in self.setup.chunks:
                site = self.site(n, chunk)
                if n > 0:
                    plan.add(self._boundary(n - 1, chunk).forward()[RECEIVE])
                plan.add(sublayer.inner_ops(site) + sublayer.outer_ops(site))
                if n < self.last:
                    plan.add(self._boundary(n, chunk).forward()[SEND])
        return plan

    def backward(self, ledger: Ledger) -> Plan:
        """Weight gradients follow the op that starts a collective, and so run under it.

        Chunks go in reverse, because a key's gradient comes from the queries after it.
        """
        plan, setup = Plan(), self.setup
        blocking = len(setup.chunks) == 1 and not setup.sharded  # Megatron hides only one of the two.
        for n, sublayer in reversed(list(enumerate(self.sublayers))):
            plan.add(self._restore(n))
            plan.add(ledger.open(p for ahead in self.sublayers[max(n - 1, 0) : n + 1][::-1] for p in ahead.matrices()))
            for chunk in reversed(setup.chunks):
                site = self.site(n, chunk)
                shares = sublayer.weight_gradients(site)
                if n < self.last:
                    plan.add(self._boundary(n, chunk).backward()[RECEIVE])
                    if blocking and shares and site["d partial"] in shares[0].reads:
                        plan.add(ledger.add(site, [shares.pop(0)]))
                    shares += self._boundary(n, chunk).weight_gradients()
                plan.add(sublayer.backward_ops(site))
                if n > 0:
                    plan.add(self._boundary(n - 1, chunk).backward()[SEND])
                plan.add(ledger.add(site, shares))
            plan.add(ledger.ready(final=n == 0))
        return plan

    def site(self, n: int, chunk: Chunk) -> Site:
        return Site(self.setup, self.names[n], n, chunk)

    def _boundary(self, n: int, chunk: Chunk) -> Boundary:
        """The one after sublayer n."""
        sites = self.site(n, chunk), self.site(n + 1, chunk)
        return Boundary(self.sublayers[n], self.sublayers[n + 1], *sites, first=n == 0, last=n + 1 == self.last)

    def _restore(self, n: int) -> list[Op]:
        """Gathers the input of the sublayer that comes next under this one's work, and redoes this one's inside."""
        ops, chunks = [], self.setup.chunks
        if self.recompute and n > 1:
            ops += [op for chunk in chunks for op in self._boundary(n - 2, chunk).regather()]
        if self.recompute == "sublayers":
            ops += [op for chunk in chunks for op in self.sublayers[n].inner_ops(self.site(n, chunk))]
        return ops

    def _gather(self, waiting: list[Bucket], soon: Sequence[Sublayer]) -> Iterable[Op]:
        """Updated weights arrive in one order on all dp ranks, two sublayers ahead of their use."""

        def gather(bucket: Bucket, *weights: Tensor) -> Tensor | tuple[Tensor, ...]:
            bucket.gather()
            return weights if len(weights) > 1 else weights[0]

        wanted = {p for sublayer in soon for p in sublayer.parameters()}
        while any(not wanted.isdisjoint(bucket.parameters) for bucket in waiting):
            bucket = waiting.pop(0)
            keys = [key for p in bucket.parameters if (key := self.setup.stored(p))]
            name = f"{self.setup.names[bucket.parameters[-1]]} all_gather"
            yield Op(name, None, self.setup.data_lane, partial(gather, bucket), keys, keys)

    def _cast(self, sublayer: Sublayer) -> Iterable[Op]:
        setup = self.setup
        for weight in sublayer.matrices():
            if weight.dtype != setup.dtype:
                narrow = partial(Tensor.to, dtype=setup.dtype)
                yield Op(
                    f"{setup.names[weight]} cast", None, MAIN, narrow, [setup.stored(weight)], [setup.weight(weight)]
                )
