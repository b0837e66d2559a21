"""The values behind a `ShardedTensor`, which its aliases share as plain tensors share a storage."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from ..scheduler.capturing import capturing
from .layout import Layout
from .meetings import meet


@dataclass(eq=False, slots=True)
class Shard:
    """One rank's part of a tensor.

    local     The values. They may be behind until `read`.
    layout    Where they lie.
    writes    How often torch's operations have changed them, through any alias.
    in_graph  A captured graph writes to them, and its replays are not counted.
    unsent    It is a gradient from inside `no_sync()`, and not yet the replicas' average.
    catch_up  Set by a bucket in whose memory `local` lies. It finishes any collective that the
              bucket has put off.
    """

    local: Tensor
    layout: Layout
    writes: int = 0
    unsent: bool = False
    catch_up: Callable[[], None] | None = None
    in_graph: bool = False

    # True of an `Nf4Shard`, whose `local` has no values, and whose `read` gives a copy.
    quantized: ClassVar[bool] = False

    def note_write(self) -> None:
        self.writes += 1
        self.in_graph |= capturing()

    def plain_alias(self) -> Tensor:
        """Returns `local` as a tensor for a user, who may write to it."""
        self.writes += 1
        return self.local.detach()

    @property
    def is_aliased(self) -> bool:
        """Whether another tensor has this memory, through which it could be written unseen.

        A bucket gives its memory to no user.
        """
        if self.catch_up is not None:
            return False
        storage = self.local.untyped_storage()
        return torch._C._storage_Use_Count(storage._cdata) > 2  # `local`, and `storage` itself

    def check_writable(self) -> None:
        """Raises if a write to what `read` returns would be lost."""

    def converted(self, dtype: torch.dtype, device: torch.device, copy: bool = False) -> "Shard":
        """Returns a shard of the same kind, in that type and on that device."""
        return Shard(self.read().to(device, dtype, copy=copy), self.layout)

    def take_codes(self, other: "Shard") -> bool:
        """Copies another shard if both are quantized alike, and says whether they are."""
        return False

    def read(self) -> Tensor:
        """Returns `local`, up to date. If it is behind, all replicas must call this."""
        if self.catch_up is not None:
            self.catch_up()
        if self.unsent:
            ranks = self.layout.ranks
            what = f"the average of {self.layout.names[0]}'s gradient from inside no_sync()"
            meet(ranks.dp, what, ranks.timeout)
            total = ranks.dp.all_reduce(self.local.float().contiguous())
            self.local.copy_(total.div_(ranks.dp.size))
            self.unsent = False
        return self.local

    def whole(self, what: str = "a read") -> Tensor:
        """Returns the whole tensor. All the ranks that have a part call it."""
        local = self.read()
        self.layout.meet(what)
        return self.layout.gather(local)

    def laid_out_as(self, layout: Layout) -> Tensor:
        """Returns the local tensor that another layout of the same whole would have."""
        own = self.layout
        if own is layout or own.key == layout.key:
            return self.read()
        if own.tp_key != layout.tp_key:
            return layout.cut(self.whole())
        local = self.read()
        if own.run is not None:
            meet(own.run.peers, f"a read of {own.names[0]}", own.ranks.timeout)
        return layout.run_of(own.tp_shard(local))
