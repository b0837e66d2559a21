"""Turns the chunks' terms of weight gradients into ops."""

from collections import Counter
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..scheduler.plan import COMM, Op
from ..sharding.buckets import Bucket, close_buckets, group_buckets
from ..sharding.record import is_replicated
from ..sharding.sharded_tensor import local_shape
from .boundary import BoundarySpec
from .op_context import GradientSum, OpWithGradients, PartialGradient
from .rows import Chunk
from .setup import Setup
from .sublayer import Sublayer

# Replicated gradients are summed over tp once there are this many bytes of them, so that a large
# adapter's travel under the layers before them.
REPLICATED_BYTES = 8 * 2**20

BackwardWork = Op | OpWithGradients | PartialGradient


def add_into(total: Tensor | None, out: Tensor, term: Tensor) -> None:
    """Sets out = total + term, where None counts as zero."""
    if total is None:
        out.copy_(term)
    else:
        torch.add(total, term, out=out)


@dataclass(frozen=True, kw_only=True)
class _Destination:
    """Where one op adds a term of a parameter's gradient: in its bucket, or in a tensor of its own.

    The op reads the buffer `read`, which is the bucket's memory, the sum so far, or None.
    """

    parameter: Tensor
    bucket: Bucket | None
    first: bool  # No term has been added yet.
    last: bool  # The gradient is complete with this one.
    read: str | None
    write: str
    after: Sequence[str] = ()

    def open(self, value: Any) -> GradientSum:
        """Returns the operands of the addition, given the value of `read`."""
        if self.bucket is not None:
            out = self.bucket.view(value, self.parameter)
            return GradientSum(None if self.first and self.bucket.fresh else out, out)
        # The last term is added to the fp32 sum and cast to the parameter's type in one step.
        dtype = self.parameter.dtype if self.last else torch.float32
        if value is not None and value.dtype == dtype:
            return GradientSum(value, value)
        shape = local_shape(self.parameter)
        return GradientSum(value, torch.empty(shape, dtype=dtype, device=self.parameter.device))

    def result(self, out: Tensor) -> Any:
        """Returns the value of `write`."""
        if self.bucket is not None:
            return None
        return {self.parameter: out} if self.last else out


class GradientAccumulator:
    """Plans the way of each gradient through one backward pass. Ask it in the order of the plan.

        1. The chunks' terms are added, in fp32 and in that order.
        2. What several tp ranks hold is summed over them. Only this pass's terms may be, so such a
           gradient is first collected apart from what has accumulated.
        3. The gradient is delivered: to its bucket, or to a dict for autograd.
        4. A bucket whose gradients are all delivered is closed, and sent over dp.

    State:
        remaining   For each parameter, how many of its terms are still to come.
        replicated  The parameters that step 2 has yet to sum whole.
        row_sums    Those of which it has yet to sum some rows, each with the function that does.
        delivered   The parameters that have passed step 3.
        waiting     The groups of buckets that have yet to close, in their order.
        written     The buffers that an op so far has written.
        results     The buffers that the pass leaves. Each is a dict of gradients for autograd.
    """

    def __init__(
        self,
        setup: Setup,
        sublayers: Sequence[Sublayer],
        specs: Sequence[BoundarySpec],
        wanted: Container[Tensor],
        buckets: Mapping[Bucket, Sequence[Tensor]],
        sync: bool,
    ) -> None:
        self.setup = setup
        self.sync = sync
        self.data_lane = setup.ranks.data_lane

        self.remaining: Counter[Tensor] = Counter()
        self.row_sums: dict[Tensor, Callable[..., Tensor]] = {}
        for sublayer in sublayers:
            for parameter in sublayer.own_parameters():
                if parameter not in wanted:
                    continue
                self.remaining[parameter] += len(setup.chunks)
                sum_rows = sublayer.shared_rows(parameter)
                if sum_rows is not None:
                    self.row_sums[parameter] = sum_rows

        # Behind an all-reduce every rank normalises every row, and has a norm's whole gradient.
        whole = set() if setup.sharded else {p for spec in specs for p in spec.row_parameters()}
        self.replicated: dict[Tensor, None] = {}  # a set, in order
        for parameter in self.remaining:
            if setup.tp.size > 1 and is_replicated(parameter) and parameter not in whole:
                self.replicated[parameter] = None

        self.members = buckets  # each with those of its parameters whose gradients go through it
        used = [bucket for bucket in buckets if self._parameters_of([bucket])]
        self.waiting = group_buckets(used, setup.ranks.dp, setup.dp_groups if sync else None)
        self.bucket_of = {parameter: bucket for bucket in used for parameter in buckets[bucket]}
        self.bucket_names = {bucket: f"bucket {number}" for number, bucket in enumerate(used)}
        self.written: set[str] = set()
        self.delivered: set[Tensor] = set()
        self.results: list[str] = []

    def open(self, parameters: Iterable[Tensor]) -> list[Op]:
        """Returns the ops that allocate these parameters' buckets, where that is still to do.

        Buckets come and go on the dp lane, so only a few exist at a time.
        """
        ops = []
        for parameter in parameters:
            bucket = self.bucket_of.get(parameter)
            if bucket is None or self.bucket_names[bucket] in self.written:
                continue
            name = self.bucket_names[bucket]
            self.written.add(name)
            allocate = partial(bucket.open, self.sync)
            ops.append(Op(f"{name} open", None, self.data_lane, allocate, writes=[name]))
        return ops

    def ops_for(self, chunk: Chunk, work: Iterable[BackwardWork]) -> list[Op]:
        """Returns a chunk's work as plain ops, without the gradients that are not wanted."""
        ops = []
        for each in work:
            if isinstance(each, Op):
                ops.append(each)
            elif isinstance(each, OpWithGradients):
                ops += self._fused_ops(each)
            elif each.parameter is not None and each.parameter in self.remaining:
                ops += self._term_ops(each, self._next_term(each.parameter), chunk)
        return ops

    def ready(self, final: bool = False) -> list[Op]:
        """Returns the ops for whatever can be summed over tp, or sent over dp, by now."""
        if final:
            self._check_all_used()
        ops = []
        for parameter in [p for p in self.row_sums if not self.remaining[p]]:
            ops += self._sum_shared_rows(parameter)

        complete = [p for p in self.replicated if not self.remaining[p]]
        size = 4 * sum(local_shape(parameter).numel() for parameter in complete)
        if complete and (final or size >= REPLICATED_BYTES):
            ops += self._sum_replicated(complete)

        # In one order: dp ranks may run different plans, but must issue the same collectives.
        while self.waiting and self._can_close(self.waiting[0], final):
            ops += self._close(self.waiting.pop(0))
        return ops

    def _can_close(self, buckets: Sequence[Bucket], final: bool) -> bool:
        parameters = self._parameters_of(buckets)
        # When those are ready depends on the plan, which must not move them among the gathers.
        if self.setup.call.shard_weights and is_replicated(parameters[0]) and not final:
            return False
        return self.delivered.issuperset(parameters)

    def _check_all_used(self) -> None:
        for parameter, count in self.remaining.items():
            if count:
                name = self.setup.names[parameter]
                raise ValueError(
                    f"{name} would never be trained, since its sublayer does not use it"
                )

    def _sum_buffer(self, parameter: Tensor) -> str:
        """Names the sum so far of a gradient that is not in a bucket."""
        return f"sum {self.setup.names[parameter]}"

    def _filled_marker(self, parameter: Tensor) -> str:
        """Names the marker that orders the ops on a parameter's part of its bucket."""
        return f"filled {self.setup.names[parameter]}"

    def _next_term(self, parameter: Tensor) -> _Destination:
        self.remaining[parameter] -= 1
        apart = parameter in self.replicated or parameter in self.row_sums
        return self._destination(parameter, apart)

    def _destination(self, parameter: Tensor, apart: bool) -> _Destination:
        """Records one more addition to a gradient. One that is `apart` is yet to be summed."""
        bucket = None if apart else self.bucket_of.get(parameter)
        buffer = self._sum_buffer(parameter) if bucket is None else self._filled_marker(parameter)
        first = buffer not in self.written
        last = not apart and not self.remaining[parameter]
        self.written.add(buffer)
        if last:
            self.delivered.add(parameter)

        make = partial(_Destination, parameter=parameter, bucket=bucket, first=first, last=last)
        if bucket is not None:
            after = [] if first else [buffer]
            return make(read=self.bucket_names[bucket], write=buffer, after=after)
        write = buffer
        if last:
            write = f"{self.setup.names[parameter]} gradient"
            self.results.append(write)
        return make(read=None if first else buffer, write=write)

    def _open_buckets_of(self, destinations: Iterable[_Destination]) -> list[Op]:
        return self.open(each.parameter for each in destinations if each.bucket is not None)

    def _term_ops(
        self,
        term: PartialGradient,
        destination: _Destination,
        chunk: Chunk | None,
    ) -> list[Op]:
        """Returns the ops that add one term: on its chunk's lane, or else on the comm lane."""

        def add(so_far: Any, *reads: Any) -> Any:
            total, out = destination.open(so_far)
            term.add(total, out, *reads)
            return destination.result(out)

        op = Op(
            f"{self.setup.names[destination.parameter]} gradient",
            None if chunk is None else chunk.number,
            COMM if chunk is None else chunk.lane,
            add,
            reads=[destination.read, *term.reads],
            writes=[destination.write],
            after=destination.after,
        )
        return [*self._open_buckets_of([destination]), op]

    def _fused_ops(self, fused: OpWithGradients) -> list[Op]:
        """Returns the op, made to read and write the wanted gradients before its own buffers."""
        op = fused.op
        wanted = {p: self._next_term(p) for p in fused.parameters if p in self.remaining}
        destinations = list(wanted.values())

        def run(*values: Any) -> Any:
            sums = {}
            for destination, so_far in zip(destinations, values, strict=False):
                sums[destination.parameter] = destination.open(so_far)
            own = op.run([sums.get(p) for p in fused.parameters], *values[len(destinations) :])
            if not destinations:
                return own
            results = [each.result(sums[each.parameter].out) for each in destinations]
            return (*results, own) if len(op.writes) == 1 else (*results, *own)

        whole = replace(
            op,
            run=run,
            reads=[*(each.read for each in destinations), *op.reads],
            writes=[*(each.write for each in destinations), *op.writes],
            after=[name for each in destinations for name in each.after],
        )
        return [*self._open_buckets_of(destinations), whole]

    def _sum_shared_rows(self, parameter: Tensor) -> list[Op]:
        name = f"{self.setup.names[parameter]} all_reduce"
        buffers = [self._sum_buffer(parameter)]
        run = partial(self.row_sums.pop(parameter), tp=self.setup.tp)
        reduce = Op(name, None, COMM, run, reads=buffers, writes=buffers)
        return [reduce, *self._deliver(parameter, add_into, buffers)]

    def _sum_replicated(self, parameters: list[Tensor]) -> list[Op]:
        """Returns one all-reduce of all these gradients, and the ops that deliver them."""

        def reduce(*gradients: Tensor) -> Tensor:
            return self.setup.tp.all_reduce(torch.cat([each.flatten() for each in gradients]))

        def take(offset: int, total: Tensor | None, out: Tensor, flat: Tensor) -> None:
            add_into(total, out, flat[offset : offset + out.numel()].view(out.shape))

        sums = [self._sum_buffer(parameter) for parameter in parameters]
        flat = f"flat from {sums[0]}"
        ops = [Op("replicated gradients all_reduce", None, COMM, reduce, sums, [flat])]
        offset = 0
        for parameter in parameters:
            del self.replicated[parameter]
            ops += self._deliver(parameter, partial(take, offset), [flat])
            offset += local_shape(parameter).numel()
        return ops

    def _deliver(self, parameter: Tensor, add: Callable[..., None], reads: list[str]) -> list[Op]:
        """Returns the ops that deliver a gradient which was collected apart, as its only term."""
        self.written.discard(self._sum_buffer(parameter))
        destination = self._destination(parameter, apart=False)
        return self._term_ops(PartialGradient(parameter, add, reads), destination, None)

    def _parameters_of(self, buckets: Sequence[Bucket]) -> list[Tensor]:
        """Returns those of the buckets' parameters that get a gradient in this pass."""
        return [p for bucket in buckets for p in self.members[bucket] if p in self.remaining]

    def _close(self, buckets: Sequence[Bucket]) -> list[Op]:
        bucket = buckets[0]
        buffers = [self.bucket_names[each] for each in buckets]
        name = buffers[0] if len(buffers) == 1 else f"{buffers[0]} to {buffers[-1]}"
        sent = self.sync and bucket.peers.size > 1
        done = f"{name} done"
        self.results.append(done)
        close = Op(
            f"{name} {bucket.collective if sent else 'close'}",
            None,
            self.data_lane,
            partial(close_buckets, buckets, sync=self.sync),
            reads=buffers,
            writes=[done],
            after=[self._filled_marker(p) for p in self._parameters_of(buckets)],
            uncaptured=sent,
        )
        ops = [close]
        if not bucket.overlapped:
            for lane in dict.fromkeys(chunk.lane for chunk in self.setup.chunks):
                waited = f"{done} on {lane}"  # a result with no gradients, so that it is not pruned
                self.results.append(waited)
                wait = Op(f"{name} wait", None, lane, dict, [], [waited], [done], uncaptured=sent)
                ops.append(wait)
        return ops
