"""Chooses the weights that `shard_weights=True` shards over dp, and that are gathered together."""

from collections.abc import Iterable, Sequence

from torch import Tensor

from ..planning.sublayer import Sublayer
from ..sharding.ranks import Ranks
from ..sharding.record import is_replicated, owner_of
from ..sharding.weight_ring import ENDS, shard_over_dp


def shard_weights(layers: Sequence[Iterable[Sublayer]], ranks: Ranks) -> None:
    """Shards those that are cut over tp and not yet over dp. The first and last layers are ends.

    What every tp rank holds is small, and stays whole. Sublayers go in pairs, as they do when they
    are recomputed.
    """
    if ranks.dp.size == 1:
        return
    first, *middle, last = map(list, layers)
    pairs = [layer[start : start + 2] for layer in middle for start in range(0, len(layer), 2)]
    seen: set[Tensor] = set()

    def weights(sublayers: list[Sublayer]) -> list[Tensor]:
        found: list[Tensor] = [
            p for sublayer in sublayers for p in sublayer.parameters(recurse=False)
        ]
        new = [p for p in found if not (p in seen or is_replicated(p) or owner_of(p))]
        seen.update(new)
        return new

    ends = [(weights(end), ENDS) for end in (first, last)]
    inner = [(group, n % 2) for n, group in enumerate(filter(None, map(weights, pairs)))]
    shard_over_dp([(group, slot) for group, slot in ends + inner if group], ranks)
