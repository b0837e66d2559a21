"""ZeRO-3: a dp rank keeps 1/dp of the weights, and plans gather a layer's as they come to it.

Graphs need fixed addresses, so the weights are gathered into a ring of three slots. Layers take
the first two in turn: one is read while the next is filled. The embedding and the head, which are
of another size, share the third.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from .ranks import Ranks
from .record import masters_of
from .sharded_tensor import ShardedTensor, local_of
from .shards import ShardedBucket

ENDS = 2  # their slot


def shard_over_dp(groups: Iterable[tuple[Sequence[Tensor], int]], ranks: Ranks) -> None:
    """Puts each group of parameters into a bucket, which is gathered into that slot of a ring."""
    ring = WeightRing(ranks.device)
    for parameters, slot in groups:
        bucket = RingBucket(parameters, ranks, ring, slot)
        ring.sizes[slot] = max(ring.sizes[slot], bucket.size)


class WeightRing:
    """The slots. Each has memory for as long as a bucket uses it."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.sizes = Counter[int]()
        self._memory = WeakValueDictionary[tuple[int, torch.dtype], Tensor]()

    def memory(self, slot: int, dtype: torch.dtype) -> Tensor:
        memory = self._memory.get((slot, dtype))
        if memory is None:
            memory = torch.empty(self.sizes[slot], dtype=dtype, device=self.device)
            if self.device.type == "cuda":
                # A trial pass gathers nothing, and its checks would be blind on zeros.
                memory.normal_(std=0.02, generator=torch.Generator(self.device).manual_seed(0))
            self._memory[slot, dtype] = memory
        return memory


class RingBucket(ShardedBucket):
    """A bucket that keeps only `own`, of which its parameters' values are flat runs.

    Its `weights` lie in a slot, and are there only from a plan's `gather` to that slot's next.
    `gathered` has the views of them that kernels read. Both exist from the first `prepare`.
    """

    slot: int

    def __init__(
        self,
        parameters: Sequence[Tensor],
        ranks: Ranks,
        ring: WeightRing,
        slot: int,
    ) -> None:
        self.ring = ring
        self.slot = slot
        self.place = (ring, slot)
        super().__init__(parameters, ranks.dp, ranks, planned=True)
        self.may_wait = False

    def _lay_out(self) -> None:
        self.own = local_of(self.parameters[0]).new_zeros(self.size // self.peers.size)
        self.gathered: dict[Tensor, Tensor] = {}
        for parameter, layout in self.run_layouts.items():
            assert isinstance(parameter, ShardedTensor)
            shard = parameter.shard
            home = self._home(parameter)
            if shard.layout.run is not None:
                home.copy_(shard.local)
            elif shard.local.is_contiguous():  # Otherwise it is deferred, and has no values yet.
                home.copy_(layout.run_of(shard.local))
            shard.layout = replace(shard.layout, run=layout.run)
            self._move_in(parameter, home)

    def _home(self, parameter: Tensor) -> Tensor:
        return self.own[self.parts[parameter]]

    def prepare(self, training: bool) -> None:
        """Comes before each call that reads the weights."""
        self.take_back()
        if not self.gathered:
            with torch.inference_mode(False):
                self.slot_memory = self.ring.memory(self.slot, self.own.dtype)
                self.weights = self.slot_memory[: self.size]
                self.gathered = {p: self.view(self.weights, p) for p in self.parameters}
        if training and any(parameter.requires_grad for parameter in self.parameters):
            with_masters = any(map(masters_of, self.parameters))
            self.gradients.allocate(torch.float32 if with_masters else self.own.dtype)

    def gather(self) -> None:
        self.peers.shard(self.weights).copy_(self.own)
        self.peers.all_gather(self.weights)

    def gather_copy(self) -> dict[Tensor, Tensor]:
        """Gathers the weights into memory of their own, and returns views like `gathered`."""
        self.take_back()
        weights = self.peers.stack(self.own).flatten()
        return {parameter: self.view(weights, parameter) for parameter in self.parameters}
