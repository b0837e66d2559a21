"""The schedules for one kind of call."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from ..scheduler.collectives import Collectives
from ..scheduler.plan import Plan, Schedule
from ..sharding.buckets import BUCKET_BYTES, Bucket, fill_buckets
from ..sharding.record import ParameterRecord, is_replicated, owners_of, record_of
from ..sharding.shards import ShardedBucket
from .accumulator import GradientAccumulator
from .call import Call, Inputs
from .op_context import KEY
from .plans import Planner
from .setup import Setup
from .stagger import staggered
from .sublayer import Sublayer

PROGRAMS_KEPT = 64  # There are as many sizes up to 16,384 rows.
K = TypeVar("K")
V = TypeVar("V")


def gradient_order(sublayers: Iterable[Sublayer]) -> list[Tensor]:
    """Parameters as their gradients become ready: the replicated ones last, after their sum over tp."""
    first_use = dict.fromkeys(p for sublayer in sublayers for p in sublayer.own_parameters())
    return [p for late in (False, True) for p in reversed(first_use) if is_replicated(p) == late]


@dataclass(frozen=True, kw_only=True)
class BackwardRequest:
    """What one backward pass is asked for, which the forward pass could not know."""

    wanted: tuple[bool, ...]  # for each of the call's parameters
    accumulate: bool = (
        True  # as backward() does; torch.autograd.grad touches no gradient that is stored
    )
    sync: bool = True
    fold: bool = False  # see Bucket
    result_used: bool = True  # The objective's result has a gradient.


class Backward(NamedTuple):
    schedule: Schedule
    results: list[str]  # see Ledger
    marks: list[
        tuple[ParameterRecord, bool, bool]
    ]  # each record's `held` and `unsent` after the pass


class Program:
    """Print one to read its plans."""

    def __init__(self, setup: Setup, sublayers: Mapping[str, Sublayer]) -> None:
        self.setup, self.call, self.sublayers = setup, setup.call, sublayers
        self.kind = replace(setup.call, size=0)
        self.first_of_its_kind = False  # and not yet called
        self.lanes = setup.ranks.blocking_lanes if setup.call.blocking else setup.ranks.lanes
        self.planner = planner = Planner(setup, sublayers)
        self.order = gradient_order(planner.sublayers)
        self.owners = [owner for owner in owners_of(self.order) if owner.planned]
        self.records = {parameter: record_of(parameter) for parameter in self.order}
        self.weights = {
            name: setup.stand_ins.get(p, p)
            for p in setup.call.parameters
            if (name := setup.stored(p))
        }
        self.sources = {
            name: make for each in planner.sublayers for name, make in each.sources(setup).items()
        }
        if any(sublayer.drops() for sublayer in planner.sublayers):
            self.sources[KEY] = lambda inputs: inputs.key(setup.ranks, setup.rows)

        def by_chunk(
            outputs: Callable[[Any], list[tuple[str, str]]], n: int
        ) -> list[tuple[str, str]]:
            each = [outputs(planner.context(n, chunk)) for chunk in setup.chunks]
            return [pair for chunks in zip(*each, strict=True) for pair in chunks]

        pairs = by_chunk(planner.sublayers[-1].outputs, planner.last)
        self.first_side_output = len(pairs)
        pairs += [
            pair
            for n, each in enumerate(planner.sublayers)
            for pair in by_chunk(each.side_outputs, n)
        ]
        self.outputs, self.incoming = [name for name, _ in pairs], [name for _, name in pairs]
        self.outgoing = [
            planner.context(0, chunk).d_partial
            for chunk in setup.chunks
            if setup.call.input_gradient
        ]
        self._forward: dict[tuple[ShardedBucket, ...], Schedule] = {}
        self._backward: dict[BackwardRequest, Backward] = {}
        self.usual = BackwardRequest(wanted=setup.call.trainable)
        self._usual_plan = self._backward_plan(self.usual) if setup.call.differentiable else None
        self.saved = self._usual_plan[0].needs() - set(self.incoming) if self._usual_plan else set()

    def sources_of(self, inputs: Inputs) -> dict[str, Any]:
        """What the forward plan starts from, with the weights."""
        return {name: make(inputs) for name, make in self.sources.items()}

    def forward(self, stale: tuple[ShardedBucket, ...] = ()) -> Schedule:
        if stale not in self._forward:
            plan = self.planner.forward(stale)
            unwritten = {*self.saved, *self.outputs} - {
                name for op in plan.ops for name in op.writes
            }
            if unknown := (plan.needs() | unwritten) - self.weights.keys() - self.sources.keys():
                raise TypeError(
                    f"the plan reads {min(unknown)!r}, which no earlier op writes and no sublayer provides"
                )
            self._forward[stale] = self._in_turns(plan).schedule(self.saved | set(self.outputs))
        return self._forward[stale]

    def backward(self, request: BackwardRequest | None = None) -> Backward:
        if (request := request or self.usual) not in self._backward:
            plan, results = (request == self.usual and self._usual_plan) or self._backward_plan(
                request
            )
            forward = (
                next(iter(self._forward.values()), None) or self.forward()
            )  # Gathers change no buffer's home.
            homes = {name: lane for name, lane in forward.homes.items() if name in self.saved}
            schedule = self._in_turns(plan).schedule([*results, *self.outgoing], homes)
            self._backward[request] = Backward(schedule, results, self._marks(request))
        return self._backward[request]

    def _in_turns(self, plan: Plan) -> Plan:
        if not self.setup.overlap.staggered:
            return plan
        (ordered := Plan()).add(staggered(plan.ops))
        return ordered

    def _wanted(self, request: BackwardRequest) -> dict[Tensor, ShardedBucket | None]:
        """With their owners, in the order of their gradients."""
        chosen = zip(self.call.parameters, self.call.owners, request.wanted, strict=True)
        owners = {parameter: owner for parameter, owner, wanted in chosen if wanted}
        return {parameter: owners[parameter] for parameter in self.order if parameter in owners}

    def _peers(self, owner: ShardedBucket | None) -> Collectives:
        return owner.peers if owner else self.setup.ranks.dp

    def _marks(self, request: BackwardRequest) -> list[tuple[ParameterRecord, bool, bool]]:
        return [
            (
                record_of(parameter),
                owner is not None and owner.planned,
                not request.sync and self._peers(owner).size > 1,
            )
            for parameter, owner in self._wanted(request).items()
            if request.accumulate and (owner or self.setup.ranks.dp.size > 1)
        ]

    def _backward_plan(self, request: BackwardRequest) -> tuple[Plan, list[str]]:
        planner, wanted = self.planner, self._wanted(request)
        if not request.result_used:
            planner = Planner(
                replace(self.setup, call=replace(self.call, objective=None)), self.sublayers
            )
        buckets: list[Bucket] = [*self.owners] if request.accumulate else []
        peers = {p: self._peers(owner) for p, owner in wanted.items() if owner not in buckets}
        rest = [p for p in peers if request.sync and peers[p].size > 1]
        for group in fill_buckets(rest, lambda p: (peers[p].group, is_replicated(p)), BUCKET_BYTES):
            buckets.append(Bucket(group, peers[group[0]], request.fold))
        accumulator = GradientAccumulator(
            planner.setup, planner.sublayers, planner.specs, wanted, buckets, request.sync
        )
        plan = planner.backward(accumulator)
        plan.prune(
            [*accumulator.results, *self.outgoing]
        )  # So the pass stops where everything before it is frozen.
        return plan, accumulator.results

    def __str__(self) -> str:
        backward = f"\nbackward\n{self.backward().schedule}" if self.call.differentiable else ""
        return f"forward\n{self.forward()}{backward}"


def recent(kept: OrderedDict[K, V], key: K, make: Callable[[], V], limit: int) -> V:
    """The entry, which is now the last to be dropped."""
    kept[key] = value = kept.pop(key) if key in kept else make()
    if len(kept) > limit:
        kept.popitem(last=False)
    return value


class Programs:
    """Those of the latest calls."""

    def __init__(self) -> None:
        self.kept: OrderedDict[Call, Program] = OrderedDict()

    def get(self, call: Call, build: Callable[[Call], Program]) -> Program:
        def new() -> Program:
            program = build(call)
            program.first_of_its_kind = all(
                other.kind != program.kind for other in self.kept.values()
            )
            return program

        return recent(self.kept, call, new, PROGRAMS_KEPT)
