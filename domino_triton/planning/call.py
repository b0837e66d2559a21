"""Everything that selects a program, and the tensors that a call brings to it."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..kernels.randomness import dropout_key
from ..sharding.ranks import Ranks
from ..sharding.shards import ShardedBucket
from .batch import to_device
from .overlap import Overlap
from .rows import Rows


@dataclass(frozen=True, kw_only=True)
class Call:
    """The key of a program: equal calls run the same one.

    Whatever changes a plan must be here, or it would be ignored after the first call.
    """

    size: int  # the number of rows. With the next two, that is all that counts of the batch.
    shared: bool = False  # Some rows are a prompt that several sequences share.
    # No sequence crosses from one run of so many chunks to the next. None is all the chunks.
    linked: int | None = None
    objective: Hashable | None  # what the head is to compute; only the head looks inside
    router_logits: bool  # whether they are among the outputs
    input_gradient: bool
    dtype: torch.dtype  # of matmuls
    residual_dtype: torch.dtype
    choices: tuple[Hashable, ...]  # each sublayer's: its mode, its dropout, its kinds of projection
    # Tensors compare by value, so the four fields after these two are compared in their place.
    parameters: tuple[Tensor, ...] = field(compare=False, repr=False)
    # The sublayers' torch buffers, by their names in a plan.
    module_buffers: Mapping[str, Tensor] = field(compare=False, repr=False)
    identities: tuple[int, ...]  # of those tensors, and of the modules that hold them
    stored_dtypes: tuple[torch.dtype, ...]
    trainable: tuple[bool, ...]
    owners: tuple[ShardedBucket | None, ...]
    adapted: bool  # An adapter, if there is one, is switched on.
    overlap: Overlap | None  # None until the tuner has chosen
    recompute: str | None
    offload: bool = False  # Saved activations wait in host memory.
    partial_sums: str | None = None  # "fp8" if they travel so
    shard_weights: bool  # Both passes gather the weights over dp.
    graphed: bool
    labelled: bool = False  # Its loss is that of all the replicas together.
    grouped: bool = False  # Its dp collectives travel in a few NCCL groups, as replays need.
    blocking: bool  # All lanes are one stream, for measure_overlap to compare with.

    @property
    def differentiable(self) -> bool:
        return self.input_gradient or any(self.trainable)


@dataclass(frozen=True, kw_only=True)
class Inputs:
    """What one call brings, from which the sublayers make the buffers that the plan starts with."""

    rows: Rows
    x: Tensor | None = None  # [rows, hidden]
    ids: Tensor | None = None  # [rows]
    targets: Tensor | None = None  # [rows]
    # These two are for a loss. `Engine.run` puts in those of all the replicas.
    label_count: Tensor | None = None
    error: Tensor | None = None
    objective: Hashable | None = None
    router_logits: bool = False
    temperature: float = 1.0
    dropout_key: Tensor | int | None = None
    first_row: Tensor | int | None = None
    for_objective: Any = None  # whatever else the objective reads; only it looks inside
    last_position: Tensor | None = None  # chooses LongRoPE's factors, in place of the rows' own

    def key(self, ranks: Ranks, total: int) -> Tensor:
        """Returns what the dropout masks of `total` rows follow from.

        That is a seed, and each row's token position in the padded global batch.
        """
        device = ranks.device
        seed = self.dropout_key
        if seed is None:
            seed = ranks.tp.broadcast(torch.randint(2**62, (1,), device=device))
        if ranks.stage_salt:
            seed = seed ^ ranks.stage_salt
        first_row = self.first_row
        if first_row is None:
            first_row = ranks.dp.rank * self.rows.batch.padded_size
        seed = _on_device(seed, device)
        first_row = _on_device(first_row, device).reshape(())
        return dropout_key(seed, first_row + self.rows.batch_indices(total))


def _on_device(value: Tensor | int, device: torch.device) -> Tensor:
    if isinstance(value, Tensor):
        return to_device(value, device).long()
    return torch.full((), value, device=device).long()
