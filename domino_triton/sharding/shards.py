"""A bucket under ZeRO-2: a dp rank keeps all its weights, and 1/dp of its gradients."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ..scheduler.collectives import Collectives
from .buckets import Bucket
from .layout import Run
from .meetings import meet
from .ranks import Ranks
from .record import record_of
from .shard import Shard
from .sharded_gradients import ShardedGradients
from .sharded_tensor import ShardedTensor, laid_out, layout_of, local_of


class ShardedBucket(Bucket):
    """Some parameters laid end to end, of which each of the `peers` answers for an equal shard.

    The bucket is the `owner` in its parameters' records until `release`, and owns this memory:

        weights    [size], the parameters' type. The parameters' values are views of it.
        own        [shard], this rank's part of `weights`. `parts` has each parameter's part of it.
        gradients  See `ShardedGradients`.

    A training step takes it through four phases:

    1. Fill. The backward pass adds whole gradients into the buffer that `open` returns.
    2. Reduce. `send` reduce-scatters that buffer, and `receive` adds the result to the gradients.
       Inside `no_sync()` both wait.
    3. Update. The optimizer changes `own`, which leaves the other ranks' parts `stale`.
    4. Gather. `gather` fetches those parts, at the latest when someone reads a parameter.

    If the bucket is `planned`, its parameters are an engine's, and plans fill, reduce and gather it
    under their compute. Otherwise autograd makes the gradients, and the optimizer does the rest.
    """

    collective = "reduce_scatter"
    slot: int | None = None  # of the ring that it is gathered into, under ZeRO-3

    @torch.no_grad()
    def __init__(
        self,
        parameters: Sequence[Tensor],
        peers: Collectives,
        ranks: Ranks,
        planned: bool,
        overlapped: bool = True,
    ) -> None:
        super().__init__(parameters, peers)
        self.ranks = ranks
        self.planned = planned
        self.overlapped = overlapped
        # A plain tensor cannot tell when it is read, and so must never be stale.
        self.may_wait = planned and all(isinstance(each, ShardedTensor) for each in parameters)
        self.stale = False
        self.homes: dict[Tensor, Shard] = {}  # the shards that lie in its memory

        self.parts: dict[Tensor, slice] = {}
        self.run_layouts = {}
        shard = self.size // peers.size
        for parameter, entry in self.layouts.items():
            offset = entry.offset - peers.rank * shard
            numel = entry.shape.numel()
            start, stop = (min(max(edge - offset, 0), numel) for edge in (0, shard))
            self.parts[parameter] = (
                slice(offset + start, offset + stop) if stop > start else slice(0)
            )
            run = Run(start, stop, peers, (entry.offset, self.size))
            self.run_layouts[parameter] = replace(layout_of(parameter, ranks), run=run)
            record_of(parameter).owner = self
        self.gradients = ShardedGradients(self, self.run_layouts, self.parts)
        self._lay_out()

    # The weights

    def _lay_out(self) -> None:
        """Moves the parameters into new memory of their type."""
        self.weights = local_of(self.parameters[0]).new_zeros(self.size)
        self.own = self.peers.shard(self.weights)
        for parameter in self.parameters:
            self._move_in(parameter, self._home(parameter).copy_(local_of(parameter)))

    def _home(self, parameter: Tensor) -> Tensor:
        return self.view(self.weights, parameter)

    def _move_in(self, parameter: Tensor, home: Tensor) -> None:
        if isinstance(parameter, ShardedTensor):
            parameter.shard.local = home
            parameter.shard.catch_up = self.catch_up
            self.homes[parameter] = parameter.shard
        else:
            parameter.data = home

    def take_back(self) -> None:
        """Brings back the parameters to which `model.to(...)` or `.data =` gave other memory."""
        moved = [p for p in self.parameters if not self._is_home(p)]
        if not moved:
            return
        dtype = self.parameters[0].dtype
        device = self.own.device
        for p, layout in self.run_layouts.items():
            if (p.dtype, p.device, p.shape) != (dtype, device, layout.whole_shape):
                raise RuntimeError(
                    f"a parameter that was {self.own.dtype} {list(layout.whole_shape)} on {device} "
                    f"when it was sharded over dp is now {p.dtype} {list(p.shape)} on {p.device}, "
                    f"beside others of {dtype}; move, resize or partly cast the model before "
                    "making a ShardedOptimizer, and not at all with shard_weights=True"
                )
        with torch.inference_mode(False), torch.no_grad():
            if dtype != self.own.dtype:
                self._lay_out()
                return
            for parameter in moved:
                home = self._home(parameter)
                if local_of(parameter).data_ptr() != home.data_ptr():
                    if parameter in self.homes:  # The user may mean to put these values back.
                        self.homes[parameter].local = home.clone()
                        self.homes[parameter].catch_up = None
                    home.copy_(local_of(parameter))
                self._move_in(parameter, home)

    def _is_home(self, parameter: Tensor) -> bool:
        if isinstance(parameter, ShardedTensor):
            return parameter.shard is self.homes[parameter]
        return parameter.data_ptr() == self._home(parameter).data_ptr()

    def gather(self) -> None:
        self.peers.all_gather(self.weights)
        self.stale = False

    def catch_up(self) -> None:
        """Gathers stale weights, for a user who reads a parameter."""
        if self.stale:
            what = "the gather of updated weights, which overlap_gather=False does in step(),"
            meet(self.peers, what, self.ranks.timeout)
            self.gather()

    # The gradients

    @property
    def fresh(self) -> bool:  # type: ignore[override]
        gradients = self.gradients
        return gradients.overwrites if self.peers.size == 1 else gradients.buffer is None

    def open(self, sync: bool) -> Tensor:
        gradients = self.gradients
        if gradients.buffer is None:
            if sync:
                return super().open(sync)
            gradients.buffer = super().open(sync)
        return gradients.buffer

    def send(self, flat: Tensor, sync: bool) -> Tensor:
        return self.peers.reduce_scatter(flat) if sync else flat

    def receive(self, flat: Tensor, reduced: Tensor, sync: bool) -> dict[Tensor, Tensor]:
        gradients = self.gradients
        if sync and self.peers.size > 1:
            assert gradients.memory is not None
            if gradients.overwrites:
                torch.mul(reduced, 1 / self.peers.size, out=gradients.memory)
            else:
                gradients.memory.add_(reduced, alpha=1 / self.peers.size)
            if gradients.buffer is not None:  # Then `flat` is its memory.
                flat.zero_()
        return {}

    @torch.no_grad()
    def release(self) -> None:
        """Gives the parameters back, up to date and with their gradients. All the peers call it."""
        if self.stale:
            self.gather()
        self.gradients.send_unsent()
        for parameter in self.parameters:
            if self.gradients.shows(parameter):
                layout = layout_of(parameter, self.ranks)
                local = laid_out(self.gradients.slots[parameter].tensor, layout)
                local = local.to(parameter.dtype, copy=True)
                sharded = isinstance(parameter, ShardedTensor)
                parameter.grad = ShardedTensor(Shard(local, layout)) if sharded else local
            record_of(parameter).owner = None
        for shard in self.homes.values():
            shard.catch_up = None
        # A pass that is under way would leave its gradients here.
        torch.autograd.graph.increment_version(self.parameters)
