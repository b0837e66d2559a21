"""A bucket under ZeRO-2: a dp rank keeps all its weights, and 1/dp of its masters and gradients."""

import weakref
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..scheduler.capturing import on_replay
from ..scheduler.collectives import Collectives
from .buckets import Bucket, close_buckets
from .record import ParameterRecord, put_gradient, record_of, stamp
from .zero_grad import HeldParameter


class Slice(NamedTuple):
    """The run of one flattened parameter that falls in this dp rank's shard."""

    parameter: Tensor
    record: ParameterRecord
    start: int  # the run's first element, counted in the parameter
    master: Tensor  # [run], a view of the bucket's
    gradient: Tensor  # [run], a view of the bucket's

    def part_of(self, whole: Tensor) -> Tensor:
        """The same run of a contiguous tensor that is shaped like the parameter."""
        return whole.view(-1)[self.start : self.start + len(self.master)]


class ShardedBucket(Bucket):
    """Some parameters laid end to end, whose masters and gradients are sharded over `peers`.

    The bucket owns this memory. A shard is `size / peers.size` elements.

        weights              [size], the parameters' type. The parameters are views of it.
        own                  [shard], this rank's part of `weights`.
        master               [shard], fp32. The optimizer steps it. For fp32 weights it is `own`.
        gradient             [shard], fp32, averaged over the peers.
        accumulation_buffer  [size], fp32, where whole gradients add up between reductions. It is
                             None until the first `no_sync()`. Without peers it is `gradient`.

    A training step takes it through four phases:

    1. Fill. The backward pass adds whole gradients into the buffer that `open` returns.
    2. Reduce. `send` reduce-scatters that buffer, and `receive` adds the result to `gradient`.
       Inside `no_sync()` both wait, and the parameters' records say `unsent`.
    3. Update. The optimizer steps `master`, and calls `clear`. `publish` rounds `master` into
       `own`, which leaves the other ranks' parts of `weights` `stale`.
    4. Gather. `gather` fetches those parts.

    If the bucket is `planned`, its parameters are an engine's. Plans then fill, reduce and gather
    it under their compute, and `.grad` stays None. Otherwise autograd fills `.grad`, and the
    optimizer's step calls `collect` and `gather`.

    The bucket is the `owner` in its parameters' records until `release`. Users may still write to
    the parameters or cast them, and `reconcile` follows that.
    """

    collective = "reduce_scatter"

    @torch.no_grad()
    def __init__(
        self,
        parameters: Sequence[Tensor],
        peers: Collectives,
        optimizer: weakref.ref[Optimizer],
        planned: bool,
        overlapped: bool,
    ) -> None:
        super().__init__(parameters, peers)
        self.optimizer = optimizer
        self.planned = planned
        self.overlapped = overlapped
        self.stale = False
        self.released = False
        self.records = {parameter: record_of(parameter) for parameter in parameters}

        self._lay_out()
        peers.broadcast(self.weights)
        self.master = self.own.float()
        self.gradient = torch.zeros_like(self.master)
        self.accumulation_buffer = self.gradient if peers.size == 1 else None
        self.fresh = self.accumulation_buffer is None
        self.slices = {each.parameter: each for each in self._slices()}

        for parameter, record in self.records.items():
            record.owner = self
            record.known = stamp(parameter)
            if planned and type(parameter) is nn.Parameter:
                parameter.__class__ = HeldParameter

    def _lay_out(self) -> None:
        """Moves the parameters into one new flat tensor."""
        self.weights = self.parameters[0].new_zeros(self.size)
        self.own = self.peers.shard(self.weights)
        for parameter in self.parameters:
            parameter.data = self.view(self.weights, parameter).copy_(parameter)

    def _slices(self) -> Iterator[Slice]:
        shard_start = self.peers.rank * len(self.own)
        for parameter, layout in self.layouts.items():
            offset = layout.offset - shard_start
            low = max(offset, 0)
            high = min(offset + parameter.numel(), len(self.own))
            if low < high:
                yield Slice(
                    parameter=parameter,
                    record=self.records[parameter],
                    start=low - offset,
                    master=self.master[low:high],
                    gradient=self.gradient[low:high],
                )

    # Filling and reducing

    def open(self, sync: bool) -> Tensor:
        if self.accumulation_buffer is None:
            if sync:
                return super().open(sync)
            self.accumulation_buffer = super().open(sync)
            self.fresh = False
        return self.accumulation_buffer

    def send(self, flat: Tensor, sync: bool) -> Tensor:
        return self.peers.reduce_scatter(flat) if sync else flat

    def receive(self, flat: Tensor, reduced: Tensor, sync: bool) -> dict[Tensor, Tensor]:
        if sync and self.peers.size > 1:
            self.gradient.add_(reduced, alpha=1 / self.peers.size)
            if self.accumulation_buffer is not None:  # Then `flat` is its memory.
                flat.zero_()
        return {}

    def incomplete(self) -> bool:
        """Whether `gradient` may lack something that is in `.grad`, or that `no_sync()` kept."""
        if not self.planned:
            return True
        return any(record.unsent or p.grad is not None for p, record in self.records.items())

    @torch.no_grad()
    def collect(self) -> None:
        """Reduces whatever an `incomplete` gradient lacks. All the peers call it."""
        flat = self.open(sync=True)
        for parameter, record in self.records.items():
            if parameter.grad is not None:
                self.view(flat, parameter).add_(parameter.grad)
                put_gradient(parameter, None)
                record.held = True
            record.unsent = False
        close_buckets([self], flat, sync=True)

    # Reading and clearing gradients

    @property
    def _unsent_buffer(self) -> Tensor | None:
        """The accumulation buffer, if it has memory of its own."""
        return None if self.accumulation_buffer is self.gradient else self.accumulation_buffer

    def accumulators(self) -> list[Tensor]:
        """All the memory in which gradients add up. It is zero unless `holds_gradients`."""
        if self._unsent_buffer is None:
            return [self.gradient]
        return [self.gradient, self._unsent_buffer]

    def holds_gradients(self) -> bool:
        return any(record.held or record.unsent for record in self.records.values())

    def gradients_of(self, parameters: Sequence[Tensor]) -> Iterator[Tensor]:
        """Views of all the memory in which this rank keeps these parameters' gradients."""
        for parameter in parameters:
            if parameter in self.slices:
                yield self.slices[parameter].gradient
            if self._unsent_buffer is not None:
                yield self.view(self._unsent_buffer, parameter)

    def whole_gradient(self, parameter: Tensor) -> Tensor:
        """One parameter's averaged gradient, in fp32 and its shape. All the peers call it."""
        whole = parameter.new_zeros(parameter.shape, dtype=torch.float32)
        weight = 1 / self.peers.size
        if parameter.grad is not None:
            whole.add_(parameter.grad, alpha=weight)
        if self.accumulation_buffer is not None and self.records[parameter].unsent:
            whole.add_(self.view(self.accumulation_buffer, parameter), alpha=weight)
        if parameter in self.slices:
            own = self.slices[parameter]
            own.part_of(whole).add_(own.gradient)
        return self.peers.all_reduce(whole)

    def clear(self, zeroed: bool = False) -> None:
        """Clears all gradients. `zeroed` says that a step has already cleared `gradient`."""
        if not zeroed:
            self.gradient.zero_()
        if self._unsent_buffer is not None:
            self._unsent_buffer.zero_()
        self._mark_empty(self.records.values())

    def forget(self, parameters: Sequence[Tensor]) -> None:
        """Clears these parameters' gradients, at no cost where there are none."""
        held = [p for p in parameters if self.records[p].held]
        empty = [p for p in parameters if not self.records[p].held]
        if empty:  # A graph then has no kernel for them, though a replay may find gradients.
            on_replay(partial(self.forget, empty))
        if len(held) == len(self.parameters):
            self.clear()
        elif held:
            for gradient in self.gradients_of(held):
                gradient.zero_()
            self._mark_empty([self.records[parameter] for parameter in held])

    def _mark_empty(self, records: Collection[ParameterRecord]) -> None:
        for record in records:
            record.held = False
            record.unsent = False
        on_replay(partial(self._mark_empty, records))

    def graph_state(self) -> tuple[bool, ...]:
        """What decides the kernels of a step, beyond the parameters' own flags."""
        unsent = any(record.unsent for record in self.records.values())
        frozen_but_held = any(
            record.held and not parameter.requires_grad
            for parameter, record in self.records.items()
        )
        return self.fresh, unsent, frozen_but_held

    # Updating and gathering weights

    def publish(self, copied: bool = False) -> None:
        """Rounds changed masters into the weights, unless the step has already `copied` them."""
        if self.master is not self.own and not copied:
            self.own.copy_(self.master)
        self.stale = self.peers.size > 1
        self._mark_changed()

    def _mark_changed(self) -> None:
        """Has a backward pass that needs the old values refused, as after any optimizer's step."""
        torch.autograd.graph.increment_version(self.parameters)
        for parameter, record in self.records.items():
            record.known = stamp(parameter)
        on_replay(self._mark_changed)

    def gather(self) -> None:
        self.peers.all_gather(self.weights)
        self.stale = False

    # Following what users do to the parameters

    def reconcile(self, exact: bool = False) -> None:
        """Brings the masters in line with parameters that others have changed.

        It needs no collective, since even stale weights are right in this rank's shard. Unless
        `exact`, a master keeps its extra bits wherever the weight is still its rounding.
        """
        changed = [p for p, record in self.records.items() if record.known != stamp(p)]
        if not changed:
            return
        with torch.inference_mode(False), torch.no_grad():
            self._take_back(changed)
            for parameter in changed:
                if self.master is not self.own and parameter in self.slices:
                    own = self.slices[parameter]
                    values = own.part_of(parameter)
                    if not exact:
                        values = own.master.where(own.master.to(values) == values, values)
                    own.master.copy_(values)
                self.records[parameter].known = stamp(parameter)

    def _take_back(self, parameters: Sequence[Tensor]) -> None:
        """Makes parameters views of `weights` again, after `model.to(...)` gave them new memory."""
        dtype = self.parameters[0].dtype
        device = self.weights.device
        for p, layout in self.layouts.items():
            if (p.dtype, p.device, p.shape) != (dtype, device, layout.shape):
                raise RuntimeError(
                    f"a parameter that was {self.weights.dtype} {list(layout.shape)} on {device} "
                    f"when its ShardedOptimizer was made is now {p.dtype} {list(p.shape)} on "
                    f"{p.device}, beside others of {dtype}; "
                    "move, resize or partly cast the model before making the optimizer"
                )
        if dtype != self.weights.dtype:
            self._lay_out()
            self.master = self.own.float()
            for new in self._slices():
                # The inner optimizer holds the old tensor objects.
                self.slices[new.parameter].master.data = new.master
        for parameter in parameters:
            home = self.view(self.weights, parameter)
            if home.data_ptr() != parameter.data_ptr():
                parameter.data = home.copy_(parameter)

    def release(self) -> None:
        """Gives the parameters back, up to date and with their gradients. All the peers call it."""
        self.reconcile()
        if self.stale:
            self.gather()
        for parameter, record in self.records.items():
            gradient = parameter.grad
            if record.held:
                gradient = self.whole_gradient(parameter).to(parameter.dtype)
            record.owner = None
            record.held = False
            record.unsent = False
            if type(parameter) is HeldParameter:
                parameter.__class__ = nn.Parameter  # type: ignore[assignment]
            parameter.grad = gradient
        self.released = True
        self._mark_changed()  # A pass that is under way would leave its gradients here.
