"""Everything that selects a program, and the tensors that a call brings to it."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ..kernels.randomness import dropout_key
from ..sharding.ranks import Ranks
from ..sharding.shards import ShardedBucket
from .batch import to_device
from .overlap import Overlap
from .rows import Rows

if TYPE_CHECKING:
    from .objective import Objective


@dataclass(frozen=True, kw_only=True)
class Call:
    """Equal calls run the same program. What changes a plan, and is not here, would be ignored after the first call."""

    size: int  # of the rows, and all that counts of the batch
    objective: "Objective | None"
    router_logits: bool  # They are among the outputs.
    input_gradient: bool
    dtype: torch.dtype  # of matmuls
    residual_dtype: torch.dtype
    choices: tuple[Hashable, ...]  # each sublayer's: its mode, its dropout, its kinds of projection
    parameters: tuple[Tensor, ...] = field(
        compare=False, repr=False
    )  # Tensors compare by value, so the next four do.
    identities: tuple[int, ...]  # of the parameters, and of the modules that hold them
    stored_dtypes: tuple[torch.dtype, ...]
    trainable: tuple[bool, ...]
    owners: tuple[ShardedBucket | None, ...]
    adapted: bool  # An adapter, if there is one, is switched on.
    overlap: Overlap | None  # None until the tuner has chosen
    recompute: str | None
    graphed: bool
    grouped: bool = False  # Its dp collectives travel in a few NCCL groups, as replays need.
    blocking: bool  # all lanes on one stream, for measure_overlap to compare with

    @property
    def differentiable(self) -> bool:
        return self.input_gradient or any(self.trainable)


@dataclass(frozen=True, kw_only=True)
class Inputs:
    """`x` is [rows, hidden]; `ids` and `targets` have a value a row."""

    rows: Rows
    x: Tensor | None = None
    ids: Tensor | None = None
    targets: Tensor | None = None
    objective: "Objective | None" = None
    router_logits: bool = False
    temperature: float = 1.0
    dropout_key: Tensor | int | None = None
    first_row: Tensor | int | None = None

    def key(self, ranks: Ranks, total: int) -> Tensor:
        """What dropout masks follow from: a seed, and each row's place in the global batch, with its padding."""
        device, seed = ranks.device, self.dropout_key
        if seed is None:
            seed = ranks.tp.broadcast(torch.randint(2**62, (1,), device=device))
        if ranks.stage_salt:
            seed = seed ^ ranks.stage_salt
        first_row = (
            ranks.dp.rank * self.rows.batch.places if self.first_row is None else self.first_row
        )
        seed, first_row = (
            to_device(value, device)
            if isinstance(value, Tensor)
            else torch.full((), value, device=device)
            for value in (seed, first_row)
        )
        return dropout_key(seed.long(), first_row.long().reshape(()) + self.rows.places(total))
