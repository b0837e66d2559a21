"""The attention kernels' tiles, by card. Each is held to its card's limits by compiling it."""

from functools import cache
from typing import NamedTuple

from torch import Tensor

from . import cards
from .attention_operands import padded_size, tile_width
from .heads import HeadLayout
from .operands import fits_tma
from .randomness import Dropout


class AttentionTile(NamedTuple):
    """One kernel's block sizes and compiler options."""

    queries: int  # BM
    keys: int  # BN
    warps: int
    stages: int
    step: int = 0  # STEP: the columns of a head that are multiplied at a time, or 0 for all


class AttentionTiles(NamedTuple):
    """A tile for each of attention's three kernels."""

    forward: AttentionTile
    dq: AttentionTile
    dkdv: AttentionTile


class TileCandidates(NamedTuple):
    """For each kernel of `AttentionTiles`, the tiles worth timing, the default first."""

    forward: list[AttentionTile]
    dq: list[AttentionTile]
    dkdv: list[AttentionTile]


def _candidates(
    forward: list[tuple[int, ...]],
    dq: list[tuple[int, ...]],
    dkdv: list[tuple[int, ...]],
) -> TileCandidates:
    """Candidates from lists of (queries, keys, warps, stages), each perhaps with a step."""
    return TileCandidates(
        forward=[AttentionTile(*sizes) for sizes in forward],
        dq=[AttentionTile(*sizes) for sizes in dq],
        dkdv=[AttentionTile(*sizes) for sizes in dkdv],
    )


_FP32 = _candidates(forward=[(16, 16, 8, 1)], dq=[(16, 16, 8, 1)], dkdv=[(16, 16, 8, 1)])
_FP32_HUGE_HEADS = _candidates(
    forward=[(16, 16, 8, 1, 32)],
    dq=[(16, 16, 8, 1, 32)],
    dkdv=[(16, 16, 8, 1, 32)],
)
# For a card with TMA, when the operands do not suit it.
_WITHOUT_TMA = _candidates(forward=[(64, 32, 4, 2)], dq=[(64, 32, 4, 2)], dkdv=[(32, 64, 8, 2)])
# For cards with 99 KiB of shared memory.
_DESKTOP = _candidates(
    forward=[(64, 32, 4, 2), (64, 64, 4, 2), (128, 32, 8, 3)],
    dq=[(64, 32, 4, 2), (64, 32, 4, 3), (128, 32, 8, 2)],
    dkdv=[(32, 64, 8, 2), (32, 64, 8, 3), (64, 64, 8, 2)],
)
# For 16-bit heads of up to 128 values.
_BY_CARD = {
    "A100": _candidates(
        forward=[(64, 32, 4, 2), (128, 64, 8, 3)],
        dq=[(64, 32, 4, 2), (128, 32, 8, 3)],
        dkdv=[(32, 64, 8, 2), (64, 64, 8, 2)],
    ),
    "L40S": _candidates(
        forward=[(64, 32, 4, 2), (128, 32, 8, 3)],
        dq=[(64, 32, 4, 2), (128, 32, 8, 2)],
        dkdv=[(32, 64, 8, 2), (64, 64, 8, 2)],
    ),
    "RTX 3090": _DESKTOP,
    "RTX 5090": _DESKTOP._replace(dq=_DESKTOP.dq[::-1]),  # The first spills in a long call.
    "B200": _candidates(
        forward=[(128, 64, 8, 2), (128, 64, 8, 3)],
        dq=[(128, 64, 8, 2), (128, 32, 4, 3)],
        dkdv=[(64, 128, 8, 2), (32, 128, 8, 3)],
    ),
    "MI300X": _candidates(
        forward=[(128, 64, 4, 1), (64, 32, 4, 2)],
        dq=[(128, 32, 4, 1), (64, 32, 4, 2)],
        dkdv=[(32, 64, 4, 1), (32, 128, 4, 1)],
    ),
}
_HOPPER_LARGE_HEADS = _candidates(
    forward=[(128, 64, 8, 2), (64, 32, 4, 2)],
    dq=[(128, 32, 8, 2), (64, 32, 4, 2)],
    dkdv=[(32, 128, 8, 2), (32, 64, 4, 2)],
)
# For keys of up to 192 values, with values of up to 128.
_HOPPER_LARGE_KEYS = _candidates(
    forward=[(128, 128, 8, 2), (128, 64, 8, 3)],
    dq=[(128, 64, 8, 3), (64, 64, 4, 2)],
    dkdv=[(32, 128, 8, 3), (32, 64, 4, 2)],
)
# For heads of more than 256 values. A sum of 64 rows is all that a program's registers hold, and
# Triton gives half of its columns to each of two warp groups.
_HOPPER_HUGE_HEADS = _candidates(
    forward=[(64, 32, 8, 2), (64, 64, 8, 1), (64, 64, 8, 3, 64)],
    dq=[(64, 16, 8, 2), (64, 32, 8, 1), (64, 64, 8, 3, 64)],
    dkdv=[(16, 64, 8, 2), (64, 64, 8, 3, 64), (32, 64, 8, 3, 64)],
)


@cache
def _on_hopper(wide_dq_would_spill: bool, dropout_would_spill: bool) -> TileCandidates:
    """The candidates for 16-bit heads of up to 128 values, with TMA."""
    dkdv: list[tuple[int, ...]] = [(64, 64, 4, 2), (32, 64, 4, 3)]
    if dropout_would_spill:
        dkdv.reverse()
    last_dq_keys = 64 if wide_dq_would_spill else 128
    return _candidates(
        forward=[(64, 64, 4, 3), (128, 128, 8, 3), (64, 128, 4, 2), (128, 64, 8, 3)],
        dq=[(64, 64, 4, 2), (128, 64, 8, 3), (64, 64, 4, 3), (128, last_dq_keys, 8, 2)],
        dkdv=[*dkdv, (64, 128, 8, 3), (64, 64, 4, 3)],
    )


def takes_tma(packed: Tensor, heads: HeadLayout) -> bool:
    aligned = heads.size % 8 == heads.output_size % 8 == heads.tail_size % 8 == 0
    return packed.itemsize == 2 and aligned and fits_tma(packed)


def tile_candidates(
    packed: Tensor,
    heads: HeadLayout,
    dropout: Dropout | None = None,
    shared_prompts: bool = False,
) -> TileCandidates:
    key_size = padded_size(heads.size - heads.tail_size) + tile_width(heads.tail_size)
    value_size = padded_size(heads.output_size)
    size = max(key_size, value_size)
    if packed.itemsize == 4:
        return _FP32 if size <= 256 else _FP32_HUGE_HEADS
    card = cards.of(packed.device)
    tma = takes_tma(packed, heads)
    if card.like == "H100" and tma:
        if size > 256:
            return _HOPPER_HUGE_HEADS
        if key_size > 192 or value_size > 128:
            return _HOPPER_LARGE_HEADS
        if size > 128:
            return _HOPPER_LARGE_KEYS
        return _on_hopper(bool(heads.cap) or shared_prompts, dropout is not None and size > 64)
    if size > 256:
        warps = card.warps(256)
        return _candidates(
            forward=[(32, 32, warps, 1, 64)],
            dq=[(32, 32, warps, 1, 64)],
            dkdv=[(32, 32, warps, 1, 64)],
        )
    if size > 128:
        warps = card.warps(256)
        return _candidates(
            forward=[(32, 32, warps, 1)],
            dq=[(32, 32, warps, 1)],
            dkdv=[(16, 32, warps, 1)],
        )
    if card.tma and not tma:
        return _WITHOUT_TMA
    return _BY_CARD[card.like]


def default_tiles(
    packed: Tensor,
    heads: HeadLayout,
    dropout: Dropout | None = None,
) -> AttentionTiles:
    forward, dq, dkdv = tile_candidates(packed, heads, dropout)
    return AttentionTiles(forward[0], dq[0], dkdv[0])
