"""Turns chunks' shares of weight gradients into ops: added in a fixed order, summed over tp, then sent over dp."""

from collections import Counter
from collections.abc import Container, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..scheduler.plan import COMM, Op
from ..sharding.buckets import Bucket, close_buckets, group_buckets
from ..sharding.record import is_replicated
from .boundary_spec import BoundarySpec
from .op_context import OpContext, PartialGradient
from .setup import Setup
from .sublayer import Sublayer

REPLICATED_BYTES = (
    8 * 2**20
)  # so that a large adapter's gradients travel under the layers before them


def add_into(total: Tensor | None, out: Tensor, share: Tensor) -> None:
    if total is None:
        out.copy_(share)
    else:
        torch.add(total, share, out=out)


class GradientAccumulator:
    """Only this backward pass's share may be summed over tp, so a shared gradient is first collected apart.

    Each buffer in `results` ends up a dict of the gradients to hand to autograd.
    """

    def __init__(
        self,
        setup: Setup,
        sublayers: Sequence[Sublayer],
        specs: Sequence[BoundarySpec],
        wanted: Container[Tensor],
        buckets: Sequence[Bucket],
        sync: bool,
    ) -> None:
        self.setup, self.sync, self.data_lane = setup, sync, setup.ranks.data_lane
        trainable = [
            (sublayer, p)
            for sublayer in sublayers
            for p in sublayer.own_parameters()
            if p in wanted
        ]
        self.owed: Counter[Tensor] = Counter(p for _, p in trainable for _ in setup.chunks)
        self.row_sums = {
            p: total for sublayer, p in trainable if (total := sublayer.shared_rows(p))
        }
        # Behind an all-reduce every rank normalises every row, and so has the whole of a norm's gradient.
        whole = set() if setup.sharded else {p for spec in specs for p in spec.row_parameters()}
        self.summed = {
            p: None for p in self.owed if setup.tp.size > 1 and is_replicated(p) and p not in whole
        }
        filled = [bucket for bucket in buckets if any(p in self.owed for p in bucket.parameters)]
        self.waiting = group_buckets(filled, setup.ranks.dp, setup.dp_groups if sync else None)
        self.bucket_of = {p: bucket for bucket in filled for p in bucket.parameters}
        self.names = {bucket: f"bucket {number}" for number, bucket in enumerate(filled)}
        self.written: set[str] = set()
        self.delivered: set[Tensor] = set()
        self.results: list[str] = []

    def open(self, parameters: Iterable[Tensor]) -> list[Op]:
        """Buckets come and go on the dp lane, so only a few exist at a time."""
        ops = []
        for parameter in parameters:
            if (bucket := self.bucket_of.get(parameter)) and (
                name := self.names[bucket]
            ) not in self.written:
                self.written.add(name)
                ops.append(
                    Op(
                        f"{name} open",
                        None,
                        self.data_lane,
                        partial(bucket.open, self.sync),
                        [],
                        [name],
                    )
                )
        return ops

    def add(self, ctx: OpContext, shares: Iterable[PartialGradient]) -> list[Op]:
        ops = []
        for share in shares:
            if (parameter := share.parameter) is not None and parameter in self.owed:
                self.owed[parameter] -= 1
                apart = parameter in self.summed or parameter in self.row_sums
                ops += self._write(parameter, share, ctx.chunk.number, ctx.chunk.lane, apart)
            elif share.writes:
                run, chunk = partial(share.add, None, None), ctx.chunk
                ops.append(
                    Op(
                        f"{ctx.name} gradient",
                        chunk.number,
                        chunk.lane,
                        run,
                        share.reads,
                        share.writes,
                    )
                )
        return ops

    def ready(self, final: bool = False) -> list[Op]:
        """What can leave now. Replicated gradients are summed together: at the end, or when they have grown large."""
        ops, setup = [], self.setup
        if (
            final
            and (unused := next((p for p, owed in self.owed.items() if owed), None)) is not None
        ):
            raise ValueError(
                f"{setup.names[unused]} would never learn, since its sublayer does not use it"
            )
        for parameter in [p for p in self.row_sums if not self.owed[p]]:
            keys, run = [self._sum(parameter)], partial(self.row_sums.pop(parameter), tp=setup.tp)
            ops.append(Op(f"{setup.names[parameter]} all_reduce", None, COMM, run, keys, keys))
            ops += self._deliver(parameter, PartialGradient(parameter, add_into, keys))
        finished = [p for p in self.summed if not self.owed[p]]
        if finished and (final or 4 * sum(p.numel() for p in finished) >= REPLICATED_BYTES):
            ops += self._sum_replicated(finished)
        # Always in one order: dp ranks may run different plans, but must issue the same collectives.
        while self.waiting and self.delivered.issuperset(self._owed_to(self.waiting[0])):
            ops += self._close(self.waiting.pop(0))
        return ops

    def _sum(self, parameter: Tensor) -> str:
        return f"sum {self.setup.names[parameter]}"

    def _filled(self, parameter: Tensor) -> str:
        return f"filled {self.setup.names[parameter]}"

    def _sum_replicated(self, parameters: list[Tensor]) -> list[Op]:
        def exchange(*shares: Tensor) -> Tensor:
            return self.setup.tp.all_reduce(torch.cat([share.flatten() for share in shares]))

        def take(at: int, total: Tensor | None, out: Tensor, flat: Tensor) -> None:
            add_into(total, out, flat[at : at + out.numel()].view(out.shape))

        sums, at = [self._sum(parameter) for parameter in parameters], 0
        flat = f"flat from {sums[0]}"
        ops = [Op("replicated gradients all_reduce", None, COMM, exchange, sums, [flat])]
        for parameter in parameters:
            del self.summed[parameter]
            ops += self._deliver(parameter, PartialGradient(parameter, partial(take, at), [flat]))
            at += parameter.numel()
        return ops

    def _deliver(self, parameter: Tensor, share: PartialGradient) -> list[Op]:
        self.written.discard(self._sum(parameter))
        return self._write(parameter, share, None, COMM, apart=False)

    def _write(
        self, parameter: Tensor, share: PartialGradient, chunk: int | None, lane: str, apart: bool
    ) -> list[Op]:
        bucket = None if apart else self.bucket_of.get(parameter)
        key = self._filled(parameter) if bucket else self._sum(parameter)
        first, last = key not in self.written, not apart and not self.owed[parameter]
        self.written.add(key)
        if last:
            self.delivered.add(parameter)
        name = f"{self.setup.names[parameter]} gradient"
        more = share.writes

        def into_bucket(bucket: Bucket, flat: Tensor, *reads: Any) -> Any:
            out = bucket.view(flat, parameter)
            written = share.add(None if first and bucket.fresh else out, out, *reads)
            return (None, *written) if more else None

        def into_tensor(total: Tensor | None, *reads: Any) -> Any:
            dtype = (
                parameter.dtype if last else torch.float32
            )  # The last share narrows the fp32 sum as it adds.
            out = (
                total
                if total is not None and total.dtype == dtype
                else torch.empty_like(parameter, dtype=dtype)
            )
            written, result = share.add(total, out, *reads), {parameter: out} if last else out
            return (result, *written) if more else result

        if bucket:
            reads = [self.names[bucket], *share.reads]
            op = Op(
                name,
                chunk,
                lane,
                partial(into_bucket, bucket),
                reads,
                [key, *more],
                [] if first else [key],
            )
            return [*self.open([parameter]), op]
        if last:
            self.results.append(name)
        reads = [None if first else key, *share.reads]
        return [Op(name, chunk, lane, into_tensor, reads, [name if last else key, *more])]

    def _owed_to(self, buckets: Sequence[Bucket]) -> list[Tensor]:
        return [p for bucket in buckets for p in bucket.parameters if p in self.owed]

    def _close(self, buckets: Sequence[Bucket]) -> list[Op]:
        bucket, flats = buckets[0], [self.names[each] for each in buckets]
        name = flats[0] if len(flats) == 1 else f"{flats[0]} to {flats[-1]}"
        filled = [self._filled(p) for p in self._owed_to(buckets)]
        what = bucket.collective if (sent := self.sync and bucket.peers.size > 1) else "close"
        self.results.append(done := f"{name} done")
        close = partial(close_buckets, buckets, sync=self.sync)
        ops = [
            Op(
                f"{name} {what}",
                None,
                self.data_lane,
                close,
                flats,
                [done],
                filled,
                uncaptured=sent,
            )
        ]
        for lane in (
            () if bucket.overlapped else dict.fromkeys(chunk.lane for chunk in self.setup.chunks)
        ):
            self.results.append(waited := f"{done} on {lane}")
            ops.append(Op(f"{name} wait", None, lane, dict, [], [waited], [done], uncaptured=sent))
        return ops
