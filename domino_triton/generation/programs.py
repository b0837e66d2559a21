"""Generation's programs: a forward plan without the weights' preparation, and with caches."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain

import torch
from torch import Tensor

from ..nn.attention import Attention
from ..nn.deltanet import DeltaNet
from ..nn.latent_attention import LatentAttention
from ..nn.objective import HeadContext, OfWholeLogits
from ..planning.passes import Buffers
from ..planning.plans import Planner
from ..planning.rows import Chunk
from ..planning.setup import Setup
from ..planning.sublayer import Sublayer
from ..scheduler.plan import MAIN, Op, Plan, Schedule
from .caches import Cache, CacheSources
from .delta_cache import DeltaCache
from .inputs import CachedInputs
from .kv_cache import KVCache

CACHES: Mapping[type[Sublayer], type[Cache]] = {
    Attention: KVCache,
    LatentAttention: KVCache,
    DeltaNet: DeltaCache,
}


def cache_types(sublayers: Mapping[str, Sublayer]) -> dict[str, type[Cache]]:
    """Returns the kind of cache of each sublayer that mixes tokens, by the sublayer's name."""
    found = {}
    for name, sublayer in list(sublayers.items())[1:-1]:
        kinds = [cache for kind, cache in CACHES.items() if isinstance(sublayer, kind)]
        if kinds:
            found[name] = kinds[0]
        elif not sublayer.row_wise:
            raise TypeError(f"generate has no cache for {name}, a {type(sublayer).__name__}")
    return found


@dataclass(frozen=True)
class OwnLogits(OfWholeLogits):
    """This rank's logits, as they are. It also tells the two kinds of program apart."""

    decoding: bool

    def forward_ops(self, ctx: HeadContext, runs: Sequence[range]) -> list[Op]:
        return []

    def backward_ops(self, ctx: HeadContext, runs: Sequence[range]) -> list[Op]:
        raise TypeError("generation has no backward pass")


class _CachingPlanner(Planner):
    """Lists the ops from the embedding to the head's input."""

    def __init__(self, setup: Setup, sublayers: Mapping[str, Sublayer], decoding: bool) -> None:
        super().__init__(setup, sublayers)
        self.decoding = decoding
        self.caches = cache_types(sublayers)

    def body(self) -> Plan:
        plan = Plan()
        for n, sublayer in enumerate(self.sublayers[:-1]):
            plan.add(op for op in sublayer.opening_ops(self.setup) if op.each_pass)
            by_chunk = [self._cached_phases(n, chunk) for chunk in self.setup.chunks]
            plan.add(chain(*chain(*zip(*by_chunk, strict=True))))
        for chunk in self.setup.chunks:
            plan.add(self._boundary(self.last - 1, chunk).forward.receive)
        return plan

    def _cached_phases(self, n: int, chunk: Chunk) -> list[list[Op]]:
        phases = self._forward_phases(n, chunk)
        cache = self.caches.get(self.names[n])
        if cache is None:
            return phases
        sublayer = self.sublayers[n]
        ctx = self.context(n, chunk)

        def with_cache(op: Op) -> list[Op]:
            if cache.mixed(ctx) not in op.writes:
                return [op]
            if self.decoding:
                return [cache.decode_op(sublayer, ctx)]
            return cache.prefill_ops(sublayer, ctx, op)

        return [list(chain(*map(with_cache, ops))) for ops in phases]


class GenerationProgram:
    """The schedules of a prefill or of a step, for one number of rows.

    A step's few rows have nothing to overlap, so it has one chunk and one lane.

    State:
        opening  Prepares the weights, once for a whole batch. What is too large to keep, such as
                 expanded nf4, is made in each pass instead.
        body     From the embedding to the head's input.
        head     From there to this rank's logits, for the first chunk.
        sources  How to make each buffer that the body needs of the inputs.
    """

    def __init__(self, setup: Setup, sublayers: Mapping[str, Sublayer]) -> None:
        objective = setup.call.objective
        assert isinstance(objective, OwnLogits)
        self.setup = setup
        planner = _CachingPlanner(setup, sublayers, objective.decoding)

        opening = Plan()
        for sublayer in sublayers.values():
            opening.add(op for op in sublayer.opening_ops(setup) if not op.each_pass)
        self.opening = opening.schedule([name for op in opening.ops for name in op.writes])

        at_head = [planner.context(planner.last, chunk) for chunk in setup.chunks]
        self._hidden = [ctx.normed for ctx in at_head]
        body = planner.body()
        if objective.decoding:
            body.prune(self._hidden)
            body.ops = [replace(op, lane=MAIN) for op in body.ops]
        self.body = planner.with_waits(body).schedule(self._hidden)

        head = Plan()
        head.add(op for op in planner.sublayers[-1].opening_ops(setup) if op.each_pass)
        head.add(planner.sublayers[-1].outer_ops(at_head[0]))
        self._logits = at_head[0].as_type(HeadContext).logits
        self.head = head.schedule([self._logits])

        offered: CacheSources = {}
        for name, sublayer in sublayers.items():
            offered.update(sublayer.sources(setup))
            if name in planner.caches:
                offered.update(planner.caches[name].sources(sublayer, setup, objective.decoding))
        needed = body.needs()
        self.sources = {name: make for name, make in offered.items() if name in needed}

    def prepared(self, weights: Buffers) -> Buffers:
        """Returns the weights together with what the matmuls take in their place."""
        return weights | self._run(self.opening, weights)

    def hidden_states(self, buffers: Buffers, inputs: CachedInputs) -> Tensor:
        """Runs the body, given the prepared weights and the caches. Returns [rows, hidden]."""
        sources = {name: make(inputs) for name, make in self.sources.items()}
        results = self._run(self.body, buffers | sources)
        first, *rest = [results[name] for name in self._hidden]
        return torch.cat([first, *rest]) if rest else first

    def logits(self, buffers: Buffers, hidden: Tensor) -> Tensor:
        """Returns [rows, this rank's vocabulary], before any scale or soft cap."""
        return self._run(self.head, buffers | {self._hidden[0]: hidden})[self._logits]

    def _run(self, schedule: Schedule, buffers: Buffers) -> Buffers:
        results = dict(buffers)
        self.setup.ranks.lanes.run(schedule, results)
        return results
