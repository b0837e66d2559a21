"""A bucket under ZeRO-2: every dp rank keeps all its weights, and 1/dp of its fp32 masters and gradients."""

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
    """This rank's run of one flattened parameter."""

    parameter: Tensor
    record: ParameterRecord
    start: int
    master: Tensor
    gradient: Tensor


class ShardedBucket(Bucket):
    """The owner in its parameters' records. Plans fill and gather one that is `planned`; `step()` does the others."""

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
        self.optimizer, self.planned, self.overlapped = optimizer, planned, overlapped
        self.stale = self.released = False  # Stale parameters wait for `gather`.
        self.records = {parameter: record_of(parameter) for parameter in parameters}
        self._lay_out()
        peers.broadcast(self.weights)
        self.master = self.own.float()  # For fp32 weights, the very same memory.
        self.gradient = torch.zeros_like(self.master)
        # Where whole gradients add up between reductions: needed at dp=1, and from the first use of no_sync().
        self.accumulation_buffer = self.gradient if peers.size == 1 else None
        self.fresh = self.accumulation_buffer is None
        self.slices = {each.parameter: each for each in self._slices()}
        for parameter, record in self.records.items():
            record.owner, record.known = self, stamp(parameter)
            if planned and type(parameter) is nn.Parameter:
                parameter.__class__ = HeldParameter

    def _lay_out(self) -> None:
        self.weights = self.parameters[0].new_zeros(self.size)
        self.own = self.peers.shard(self.weights)
        for parameter in self.parameters:
            parameter.data = self.view(self.weights, parameter).copy_(parameter)

    def _slices(self) -> Iterator[Slice]:
        first = self.peers.rank * len(self.own)
        for parameter, (_, _, offset) in self.layouts.items():
            low, high = (
                max(offset - first, 0),
                min(offset + parameter.numel() - first, len(self.own)),
            )
            if low < high:
                yield Slice(
                    parameter=parameter,
                    record=self.records[parameter],
                    start=first + low - offset,
                    master=self.master[low:high],
                    gradient=self.gradient[low:high],
                )

    def open(self, sync: bool) -> Tensor:
        if self.accumulation_buffer is None and not sync:
            self.accumulation_buffer, self.fresh = super().open(sync), False
        return super().open(sync) if self.accumulation_buffer is None else self.accumulation_buffer

    def send(self, flat: Tensor, sync: bool) -> Tensor:
        return self.peers.reduce_scatter(flat) if sync else flat

    def receive(self, flat: Tensor, reduced: Tensor, sync: bool) -> dict[Tensor, Tensor]:
        if sync and self.peers.size > 1:
            self.gradient.add_(reduced, alpha=1 / self.peers.size)
            if self.accumulation_buffer is not None:  # Then `flat` is its memory.
                flat.zero_()
        return {}

    def accumulators(self) -> list[Tensor]:
        """All the memory in which gradients add up. It is zero unless the bucket `holds_gradients`."""
        return (
            [self.gradient]
            if self.accumulation_buffer is None or self.accumulation_buffer is self.gradient
            else [self.gradient, self.accumulation_buffer]
        )

    def holds_gradients(self) -> bool:
        return any(record.held or record.unsent for record in self.records.values())

    def incomplete(self) -> bool:
        """Whether `gradient` lacks something that autograd has left in `.grad`, or that no_sync() has kept back."""
        return not self.planned or any(
            record.unsent or p.grad is not None for p, record in self.records.items()
        )

    def graph_state(self) -> tuple[bool, ...]:
        """What decides the kernels of a step, beyond the parameters' own flags."""
        unsent = any(record.unsent for record in self.records.values())
        return (
            self.fresh,
            unsent,
            any(record.held and not p.requires_grad for p, record in self.records.items()),
        )

    @torch.no_grad()
    def collect(self) -> None:
        flat = self.open(sync=True)
        for parameter, record in self.records.items():
            if parameter.grad is not None:
                self.view(flat, parameter).add_(parameter.grad)
                put_gradient(parameter, None)
                record.held = True
            record.unsent = False
        close_buckets([self], flat, sync=True)

    def whole_gradient(self, parameter: Tensor) -> Tensor:
        whole = parameter.new_zeros(parameter.shape, dtype=torch.float32)
        if parameter.grad is not None:
            whole.add_(parameter.grad, alpha=1 / self.peers.size)
        if self.accumulation_buffer is not None and self.records[parameter].unsent:
            whole.add_(self.view(self.accumulation_buffer, parameter), alpha=1 / self.peers.size)
        if own := self.slices.get(parameter):
            whole.view(-1)[own.start : own.start + len(own.gradient)] += own.gradient
        return self.peers.all_reduce(whole)

    def clear(self, zeroed: bool = False) -> None:
        """`zeroed` says that a step has already cleared this rank's shard."""
        if not zeroed:
            self.gradient.zero_()
        if self.accumulation_buffer is not None and self.accumulation_buffer is not self.gradient:
            self.accumulation_buffer.zero_()
        self._mark_empty(self.records.values())

    def gradients_of(self, parameters: Sequence[Tensor]) -> Iterator[Tensor]:
        """Every place where this rank keeps some of them."""
        for parameter in parameters:
            if own := self.slices.get(parameter):
                yield own.gradient
            if (
                self.accumulation_buffer is not None
                and self.accumulation_buffer is not self.gradient
            ):
                yield self.view(self.accumulation_buffer, parameter)

    def forget(self, parameters: Sequence[Tensor]) -> None:
        """Clears these parameters' gradients, at no cost where there are none."""
        held = [p for p in parameters if self.records[p].held]
        if len(held) < len(
            parameters
        ):  # A graph then has no kernel for them, though a replay may find some.
            on_replay(partial(self.forget, [p for p in parameters if not self.records[p].held]))
        if len(held) == len(self.parameters):
            self.clear()
        elif held:
            for gradient in self.gradients_of(held):
                gradient.zero_()
            self._mark_empty([self.records[parameter] for parameter in held])

    def _mark_empty(self, records: Collection[ParameterRecord]) -> None:
        for record in records:
            record.held = record.unsent = False
        on_replay(partial(self._mark_empty, records))

    def publish(self, copied: bool = False) -> None:
        """After the masters have changed. `copied` says that a step has already rounded them into the weights."""
        if self.master is not self.own and not copied:
            self.own.copy_(self.master)
        self.stale = self.peers.size > 1
        self._mark_changed()

    def _mark_changed(self) -> None:
        """So that a backward pass which needs the old values is refused, as after any optimizer's step."""
        torch.autograd.graph.increment_version(self.parameters)
        for parameter, record in self.records.items():
            record.known = stamp(parameter)
        on_replay(self._mark_changed)

    def gather(self) -> None:
        self.peers.all_gather(self.weights)
        self.stale = False

    def reconcile(self, exact: bool = False) -> None:
        """Follows what others have done to the parameters. It is local: stale ones are right where this rank owns them.

        A master keeps its extra bits wherever the weight is still its rounding, unless `exact`.
        """
        if changed := [p for p, record in self.records.items() if record.known != stamp(p)]:
            with torch.inference_mode(False), torch.no_grad():
                self._take_back(changed)
                for parameter in changed:
                    if self.master is not self.own and (own := self.slices.get(parameter)):
                        weight = parameter.view(-1)[own.start : own.start + len(own.master)]
                        own.master.copy_(
                            weight
                            if exact
                            else own.master.where(own.master.to(weight) == weight, weight)
                        )
                    self.records[parameter].known = stamp(parameter)

    def _take_back(self, parameters: Sequence[Tensor]) -> None:
        """After `model.to(...)`, which gives parameters memory of their own."""
        dtype, device = self.parameters[0].dtype, self.weights.device
        for p, (shape, _, _) in self.layouts.items():
            if (p.dtype, p.device, p.shape) != (dtype, device, shape):
                raise RuntimeError(
                    f"a parameter that was {self.weights.dtype} {list(shape)} on {device} when its ShardedOptimizer "
                    f"was made is now {p.dtype} {list(p.shape)} on {p.device}, beside others of {dtype}; "
                    "move, resize or partly cast the model before making the optimizer"
                )
        if dtype != self.weights.dtype:
            self._lay_out()
            self.master = self.own.float()
            for new in self._slices():
                self.slices[
                    new.parameter
                ].master.data = new.master  # The inner optimizer holds the old object.
        for parameter in parameters:
            if (home := self.view(self.weights, parameter)).data_ptr() != parameter.data_ptr():
                parameter.data = home.copy_(parameter)

    def release(self) -> None:
        """Gives the parameters back, up to date and with their gradients. All its peers call it."""
        self.reconcile()
        if self.stale:
            self.gather()
        for parameter, record in self.records.items():
            gradient = (
                self.whole_gradient(parameter).to(parameter.dtype)
                if record.held
                else parameter.grad
            )
            record.owner, record.held, record.unsent = None, False, False
            if type(parameter) is HeldParameter:
                parameter.__class__ = nn.Parameter  # type: ignore[assignment]
            parameter.grad = gradient
        self.released = True
        self._mark_changed()  # A pass that is under way would leave its gradients here.
