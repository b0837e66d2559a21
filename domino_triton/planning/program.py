"""A program: the schedules for one kind and size of call."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from ..scheduler.collectives import Collectives
from ..scheduler.plan import Op, Plan, Schedule
from ..sharding.buckets import BUCKET_BYTES, Bucket, fill_buckets
from ..sharding.record import is_replicated, owner_of, owners_of
from ..sharding.sharded_tensor import local_of
from ..sharding.shards import ShardedBucket
from ..sharding.weight_ring import RingBucket
from .accumulator import GradientAccumulator
from .bounded_plans import planner_for
from .call import Call, Inputs
from .host_memory import Slabs
from .offload import HOST_MEMORY, Offloading
from .op_context import DROPOUT_KEY
from .setup import Setup
from .sublayer import DerivedSource, Sublayer
from .weight_cache import WeightCache
from .weight_gathers import FIRST

PROGRAMS_KEPT = 64  # There are as many token buckets up to 16,384 rows.
Key = TypeVar("Key")
Value = TypeVar("Value")


def gradient_order(sublayers: Iterable[Sublayer]) -> list[Tensor]:
    """Returns the parameters in the order in which their gradients become ready.

    The replicated ones come last, after their sum over tp.
    """
    by_first_use = dict.fromkeys(p for sublayer in sublayers for p in sublayer.own_parameters())
    backwards = list(by_first_use)[::-1]
    return sorted(backwards, key=is_replicated)


@dataclass(frozen=True, kw_only=True)
class BackwardRequest:
    """What one backward pass is asked for, which the forward pass could not know."""

    wanted: tuple[bool, ...]  # for each of the call's parameters
    # True for backward(). torch.autograd.grad touches no gradient that is stored.
    accumulate: bool = True
    # The numbers of those with hooks. Their gradients go to autograd, which calls the hooks.
    hooked: tuple[int, ...] = ()
    sync: bool = True  # whether gradients are reduced over dp
    fold: bool = False  # see `Bucket`
    result_used: bool = True  # whether the objective's result has a gradient


class Backward(NamedTuple):
    """The backward pass for one request."""

    schedule: Schedule
    results: list[str]  # the buffers that it leaves, each a dict of gradients for autograd
    filled: dict[ShardedBucket, list[Tensor]]  # the other gradients, by the bucket that gets them


class Program:
    """The schedules of a call's two passes, and the buffers at their ends. Print it to read them.

    State:
        weights, sources   The buffers that the forward pass starts with: the parameters and
                           module buffers, and a function of the call's inputs for each other.
                           With `offloading`, it also gets host memory from the engine's `slabs`.
        outputs            The buffers that a call returns, every chunk of one before the next.
                           Those from `first_side_output` on are side outputs.
        saved              The buffers that the forward pass keeps for the backward pass.
        incoming           The buffers in which the outputs' gradients come back.
        read_gradients     Those of them that the backward pass reads.
        outgoing           The chunks of the input's gradient, if the call needs it.
        usual              The request for all trainable gradients, which decides what is saved.
        order, computed    The sublayers' parameters, as their gradients become ready, and as a set.
        owners             The sharded buckets that its plans fill and gather.
        kind               The call without its size and its links.
        first_of_its_kind  Whether it is the first program of that kind, and not yet called.

    A schedule is made when it is first asked for.
    """

    def __init__(self, setup: Setup, sublayers: Mapping[str, Sublayer], slabs: Slabs) -> None:
        call = setup.call
        self.slabs = slabs
        self.setup = setup
        self.call = call
        self.sublayers = sublayers
        self.kind = replace(call, size=0, linked=None)
        self.first_of_its_kind = False
        self.lanes = setup.ranks.blocking_lanes if call.blocking else setup.ranks.lanes
        self.planner = planner_for(setup, sublayers)
        self.order = gradient_order(sublayers.values())
        self.computed = set(self.order)
        self.owners = [owner for owner in owners_of(self.order) if owner.planned]

        self._weights: dict[str, Tensor] = {}
        for parameter in call.parameters:
            name = setup.stored(parameter)
            assert name is not None
            self._weights[name] = setup.stand_ins.get(parameter, parameter)
        self.sources: dict[str, Callable[[Inputs], Any]] = {}
        for sublayer in sublayers.values():
            self.sources.update(sublayer.sources(setup))
        self._deriving: list[Op] = []
        for name, source in list(self.sources.items()):
            if isinstance(source, DerivedSource):
                self.sources[f"{name} arguments"] = source.take
                self._deriving.append(source.op(name, f"{name} arguments"))
                del self.sources[name]
        if any(sublayer.drops() for sublayer in sublayers.values()):
            self.sources[DROPOUT_KEY] = lambda inputs: inputs.key(setup.ranks, setup.rows)

        pairs = self._by_chunk(self.planner.last, self.planner.sublayers[-1].outputs)
        self.first_side_output = len(pairs)
        for n, sublayer in enumerate(sublayers.values()):
            pairs += self._by_chunk(n, sublayer.side_outputs)
        self.outputs = [output for output, _ in pairs]
        self.incoming = [gradient for _, gradient in pairs]
        self.outgoing: list[str] = []
        if call.input_gradient:
            self.outgoing = [self.planner.context(0, chunk).d_partial for chunk in setup.chunks]

        # Those that only the objective reads, such as a head that is not tied.
        *body, head = sublayers.values()
        in_body = {parameter for sublayer in body for parameter in sublayer.own_parameters()}
        self.only_for_result = set(head.result_parameters()) - in_body

        self._forward: dict[tuple[ShardedBucket, ...], Schedule] = {}
        self._backward: dict[BackwardRequest, Backward] = {}
        self.usual = BackwardRequest(wanted=call.trainable)
        self._usual_plan: tuple[Plan, list[str]] | None = None
        self.saved: set[str] = set()
        self.read_gradients: set[str] = set()
        self.offloading: Offloading | None = None
        if call.differentiable:
            self._usual_plan = self._backward_plan(self.usual)
            backward, _ = self._usual_plan
            if call.offload:
                self.offloading = Offloading(
                    forward=self.planner.forward(()),
                    backward=backward,
                    outputs=self.outputs,
                    layers=len(setup.layer_starts),
                    device=setup.ranks.device,
                )
                backward = self.offloading.backward(backward)
            self.saved = backward.needs() - set(self.incoming)
            self.read_gradients = backward.needs() & set(self.incoming)

    @property
    def weights(self) -> dict[str, Tensor]:
        """What kernels read for each parameter and buffer. Users may have replaced its memory."""
        weights = {name: local_of(parameter) for name, parameter in self._weights.items()}
        if self.call.shard_weights:
            for name, parameter in self._weights.items():
                owner = owner_of(parameter)
                if isinstance(owner, RingBucket):
                    weights[name] = owner.gathered[parameter]
        return weights | dict(self.call.module_buffers)

    @cached_property
    def weight_caches(self) -> list[WeightCache]:
        """The functions of the ops whose results last from call to call."""
        functions = (step.op.run for step in self.forward().steps)
        return [function for function in functions if isinstance(function, WeightCache)]

    def gather_alone(self) -> None:
        """Takes part in the gathers of a forward pass that only other replicas run."""
        weights = self.weights
        for step in self.forward().steps:
            if step.op.reuses_memory:
                step.op.run(*[weights[name] for name in step.op.reads if name])

    def sources_of(self, inputs: Inputs) -> dict[str, Any]:
        """Returns the buffers that the forward pass starts with, beside the weights."""
        return {name: make(inputs) for name, make in self.sources.items()}

    def forward(self, stale: tuple[ShardedBucket, ...] = ()) -> Schedule:
        """Returns the forward schedule that also gathers the weights of the `stale` buckets."""
        if stale not in self._forward:
            plan = self.planner.forward(stale)
            # After the first gathers of weights, which need not wait for them.
            first = next(n for n, op in enumerate(plan.ops) if op.chunk is not None)
            plan.ops[first:first] = self._deriving
            if self.offloading:
                plan = self.offloading.forward(plan)
            self._check_names(plan)
            plan = self.planner.with_waits(plan)
            self._forward[stale] = plan.schedule(self.saved | set(self.outputs))
        return self._forward[stale]

    def backward(self, request: BackwardRequest | None = None) -> Backward:
        """Returns the backward pass for a request, by default the usual one."""
        request = request or self.usual
        if request not in self._backward:
            self._backward[request] = self._make_backward(request)
        return self._backward[request]

    def __str__(self) -> str:
        text = f"forward\n{self.forward()}"
        if self.call.differentiable:
            text += f"\nbackward\n{self.backward().schedule}"
        return text

    def _by_chunk(
        self,
        n: int,
        outputs: Callable[[Any], list[tuple[str, str]]],
    ) -> list[tuple[str, str]]:
        """Returns every chunk of sublayer n's first output, then of its second, and so on."""
        by_chunk = [outputs(self.planner.context(n, chunk)) for chunk in self.setup.chunks]
        return [pair for chunks in zip(*by_chunk, strict=True) for pair in chunks]

    def _check_names(self, forward: Plan) -> None:
        written = {name for op in forward.ops for name in op.writes}
        needed = forward.needs() | ({*self.saved, *self.outputs} - written)
        unknown = needed - {*self._weights, *self.call.module_buffers, *self.sources, HOST_MEMORY}
        if unknown:
            raise TypeError(
                f"the plan reads {min(unknown)!r}, "
                "which no earlier op writes and no sublayer provides"
            )

    def _make_backward(self, request: BackwardRequest) -> Backward:
        if request == self.usual and self._usual_plan is not None:
            plan, results = self._usual_plan
        else:
            plan, results = self._backward_plan(request)
        if self.offloading:
            plan = self.offloading.backward(plan)
        # Any forward schedule will do, since gathers change no buffer's home lane.
        forward = next(iter(self._forward.values()), None) or self.forward()
        homes = {name: lane for name, lane in forward.homes.items() if name in self.saved}
        schedule = self.planner.with_waits(plan).schedule([*results, *self.outgoing], homes)
        return Backward(schedule, results, self._filled(request))

    def _backward_plan(self, request: BackwardRequest) -> tuple[Plan, list[str]]:
        planner = self.planner
        if not request.result_used:
            setup = replace(self.setup, call=replace(self.call, objective=None))
            planner = planner_for(setup, self.sublayers)
        wanted = self._wanted(request)
        accumulator = GradientAccumulator(
            planner.setup,
            planner.sublayers,
            planner.specs,
            wanted,
            self._buckets(request, wanted),
            request.sync,
        )
        plan = planner.backward(accumulator)
        # So the pass stops where everything before it is frozen.
        plan.prune([*accumulator.results, *self.outgoing, FIRST])
        return plan, accumulator.results

    def _wanted(self, request: BackwardRequest) -> dict[Tensor, ShardedBucket | None]:
        """Returns the wanted parameters with their owners, in the order of their gradients."""
        triples = zip(self.call.parameters, self.call.owners, request.wanted, strict=True)
        owners = {parameter: owner for parameter, owner, wanted in triples if wanted}
        return {parameter: owners[parameter] for parameter in self.order if parameter in owners}

    def _filled(self, request: BackwardRequest) -> dict[ShardedBucket, list[Tensor]]:
        """Returns the sharded buckets that the pass adds gradients to, each with the parameters."""
        if not request.accumulate:
            return {}
        hooked = {self.call.parameters[number] for number in request.hooked}
        by_owner = owners_of(p for p in self._wanted(request) if p not in hooked)
        return {owner: by_owner[owner] for owner in self.owners if owner in by_owner}

    def _buckets(
        self,
        request: BackwardRequest,
        wanted: Mapping[Tensor, ShardedBucket | None],
    ) -> dict[Bucket, list[Tensor]]:
        """Returns the sharded buckets, and new ones for other gradients that go over dp."""
        buckets: dict[Bucket, list[Tensor]] = dict(self._filled(request).items())
        placed = {parameter for parameters in buckets.values() for parameter in parameters}
        peers = {p: self._peers(owner) for p, owner in wanted.items() if p not in placed}
        others = [p for p in peers if request.sync and peers[p].size > 1]

        def kind(parameter: Tensor) -> tuple[Any, bool]:
            return peers[parameter].group, is_replicated(parameter)

        for group in fill_buckets(others, kind, BUCKET_BYTES):
            buckets[Bucket(group, peers[group[0]], request.fold)] = group
        return buckets

    def _peers(self, owner: ShardedBucket | None) -> Collectives:
        return owner.peers if owner else self.setup.ranks.dp


def recent(kept: OrderedDict[Key, Value], key: Key, make: Callable[[], Value], limit: int) -> Value:
    """Looks a key up in a least-recently-used cache of `limit` entries, or makes its value."""
    value = kept.pop(key) if key in kept else make()
    kept[key] = value
    if len(kept) > limit:
        kept.popitem(last=False)
    return value


class Programs:
    """A cache of the programs of the latest calls. Generation's push out none of training's."""

    def __init__(self) -> None:
        self.kept: OrderedDict[Call, Program] = OrderedDict()
        self.for_generation: OrderedDict[Call, Any] = OrderedDict()

    def get(self, call: Call, build: Callable[[Call], Program]) -> Program:
        def make() -> Program:
            program = build(call)
            others = self.kept.values()
            program.first_of_its_kind = all(other.kind != program.kind for other in others)
            return program

        return recent(self.kept, call, make, PROGRAMS_KEPT)
