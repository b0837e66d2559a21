"""The tile shapes of the attention kernels, by card. Each is held to its card's limits by compiling it."""

from typing import NamedTuple

from torch import Tensor

from . import cards
from .heads import HeadLayout
from .operands import fits_tma
from .randomness import Dropout


class Blocks(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int


class Tiles(NamedTuple):
    forward: Blocks
    by_query: Blocks
    by_key: Blocks


_SMALL = Tiles(Blocks(64, 32, 4, 2), Blocks(64, 32, 4, 2), Blocks(32, 64, 8, 2))
# For 16-bit heads of up to 128 values.
_TILES = {
    "A100": (_SMALL, Tiles(Blocks(128, 64, 8, 3), Blocks(128, 32, 8, 3), Blocks(64, 64, 8, 2))),
    "L40S": (_SMALL, Tiles(Blocks(128, 32, 8, 3), Blocks(128, 32, 8, 2), Blocks(64, 64, 8, 2))),
    "B200": (
        Tiles(Blocks(128, 64, 8, 2), Blocks(128, 64, 8, 2), Blocks(64, 128, 8, 2)),
        Tiles(Blocks(128, 64, 8, 3), Blocks(128, 32, 4, 3), Blocks(32, 128, 8, 3)),
    ),
    "MI300X": (
        Tiles(Blocks(128, 64, 4, 1), Blocks(128, 32, 4, 1), Blocks(32, 64, 4, 1)),
        Tiles(Blocks(64, 32, 4, 2), Blocks(64, 32, 4, 2), Blocks(32, 128, 4, 1)),
    ),
}


def by_descriptor(packed: Tensor, heads: HeadLayout) -> bool:
    return packed.itemsize == 2 and heads.size % 8 == 0 and fits_tma(packed)


def _on_hopper(heads: HeadLayout, dropout: Dropout | None) -> tuple[list[Blocks], ...]:
    if heads.size > 128:
        return (
            [Blocks(128, 64, 8, 2), Blocks(64, 32, 4, 2)],
            [Blocks(128, 32, 8, 2), Blocks(64, 32, 4, 2)],
            [Blocks(32, 128, 8, 2), Blocks(32, 64, 4, 2)],
        )
    wide, narrow = Blocks(64, 64, 4, 2), Blocks(32, 64, 4, 3)
    by_key = (
        [narrow, wide] if dropout and heads.size > 64 else [wide, narrow]
    )  # Dropout's bits would spill.
    return (
        [
            Blocks(64, 64, 4, 3),
            Blocks(128, 128, 8, 3),
            Blocks(64, 128, 4, 2),
            Blocks(128, 64, 8, 3),
        ],
        [
            Blocks(64, 64, 4, 2),
            Blocks(128, 64, 8, 3),
            Blocks(64, 64, 4, 3),
            Blocks(128, 64 if heads.cap else 128, 8, 2),
        ],
        [*by_key, Blocks(64, 128, 8, 3), Blocks(64, 64, 4, 3)],
    )


def tiles(
    packed: Tensor, heads: HeadLayout, dropout: Dropout | None = None
) -> tuple[list[Blocks], ...]:
    """For each kernel of `Tiles`, the shapes worth timing, the default first."""
    if packed.itemsize == 4:
        return ([Blocks(16, 16, 8, 1)],) * 3
    card, described = cards.of(packed.device), by_descriptor(packed, heads)
    if card.like == "H100" and described:
        return _on_hopper(heads, dropout)
    if heads.size > 128:
        warps = card.warps(256)
        return [Blocks(32, 32, warps, 1)], [Blocks(32, 32, warps, 1)], [Blocks(16, 32, warps, 1)]
    sets = [_SMALL] if card.tma and not described else _TILES[card.like]
    return tuple(map(list, zip(*sets, strict=True)))


def default_tiles(packed: Tensor, heads: HeadLayout, dropout: Dropout | None = None) -> Tiles:
    return Tiles(*(shapes[0] for shapes in tiles(packed, heads, dropout)))
