"""Gives the embedding and the head another number of rows, cut afresh over the tp ranks."""

from dataclasses import replace

import torch

from ..nn.embedding import Embedding
from ..nn.lm_head import LMHead
from ..sharding.factory import ParameterFactory, fill_random
from ..sharding.full_tensors import gather_full
from ..sharding.ranks import Ranks
from ..sharding.record import placement_of, set_placement


@torch.no_grad()
def resize(end: Embedding | LMHead, size: int, ranks: Ranks, seed: int | None) -> None:
    """New rows are random, or without a seed the mean of the old ones, whose logits then disturb the softmax little."""
    old, before = end.weight, placement_of(end.weight)
    assert before is not None
    ((name, whole),) = gather_full(before.boxes(old), ranks.tp)
    end.size = size
    end.make_weight(ParameterFactory(ranks.tp.rank, ranks.tp.size, old.device, old.dtype))
    fresh = placement_of(end.weight)
    assert fresh is not None
    set_placement(
        end.weight, placement := replace(before, pieces=(fresh.pieces[0]._replace(name=name),))
    )
    (box,) = placement.boxes(end.weight.requires_grad_(old.requires_grad))
    if seed is None:
        box.values.copy_(whole.mean(0, dtype=torch.float32))
    else:
        fill_random(box, seed, before.std)
    kept = whole[box.slices]
    box.values[: len(kept)] = kept
