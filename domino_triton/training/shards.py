"""A bucket under ZeRO-2: every dp rank keeps all its weights, and 1/dp of its fp32 masters and gradients."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..nn.buckets import Bucket
from ..scheduler.collectives import Collectives


class Slice(NamedTuple):
    """This rank's run of one flattened parameter."""

    parameter: Tensor
    start: int
    master: Tensor
    gradient: Tensor


class ShardedBucket(Bucket):
    collective = "reduce_scatter"

    @torch.no_grad()
    def __init__(self, parameters: Sequence[Tensor], peers: Collectives) -> None:
        super().__init__(parameters, peers)
        self.weights = parameters[0].new_zeros(self.size)
        for parameter in parameters:
            parameter.data = self.view(self.weights, parameter).copy_(parameter)
            vars(parameter).update(
                gather_gradient=partial(self._whole_gradient, parameter), on_load=partial(self._reload, parameter)
            )
        self.own = peers.shard(peers.broadcast(self.weights))
        self.master = self.own.float()  # For fp32 weights, the very same memory.
        self.gradient = torch.zeros_like(self.master)
        # Where whole gradients add up between reductions: needed at dp=1, and from the first use of no_sync().
        self.held = self.gradient if peers.size == 1 else None
        self.fresh = self.held is None
        self.slices = {each.parameter: each for each in self._slices()}

    def _slices(self) -> Iterator[Slice]:
        first = self.peers.rank * len(self.own)
        for parameter, offset in self.offsets.items():
            low, high = max(offset - first, 0), min(offset + parameter.numel() - first, len(self.own))
            if low < high:
                yield Slice(parameter, first + low - offset, self.master[low:high], self.gradient[low:high])

    def open(self, sync: bool) -> Tensor:
        if self.held is None and not sync:
            self.held, self.fresh = super().open(sync), False
        return super().open(sync) if self.held is None else self.held

    def close(self, flat: Tensor, sync: bool) -> dict[Tensor, Tensor]:
        if sync and self.peers.size > 1:
            self.gradient.add_(self.peers.reduce_scatter(flat), alpha=1 / self.peers.size)
            if flat is self.held:
                flat.zero_()
        return {}

    @torch.no_grad()
    def collect(self) -> None:
        """Takes in what autograd has left in `.grad`."""
        flat = self.open(sync=True)
        for parameter in self.parameters:
            if parameter.grad is not None:
                self.view(flat, parameter).add_(parameter.grad)
                parameter.grad = None
        self.close(flat, sync=True)

    def clear(self) -> None:
        self.gradient.zero_()
        if self.held is not None and self.held is not self.gradient:
            self.held.zero_()

    def publish(self) -> None:
        """After the masters have changed."""
        if self.master is not self.own:
            self.own.copy_(self.master)
        self.stale = self.peers.size > 1

    def gather(self) -> None:
        self.peers.all_gather(self.weights)
        self.stale = False

    def _whole_gradient(self, parameter: Tensor) -> Tensor:
        whole = parameter.new_zeros(parameter.shape, dtype=torch.float32)
        if parameter.grad is not None:
            whole.add_(parameter.grad, alpha=1 / self.peers.size)
        if own := self.slices.get(parameter):
            whole.view(-1)[own.start : own.start + len(own.gradient)] += own.gradient
        return self.peers.all_reduce(whole)

    def _reload(self, parameter: Tensor) -> None:
        if own := self.slices.get(parameter):
            own.master.copy_(parameter.detach().view(-1)[own.start : own.start + len(own.master)])
