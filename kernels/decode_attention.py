"""Attention of one new token a sequence, over cached keys and values.

A sequence sees a range of rows in each of two caches: its prompt's, which other sequences may see
too, and its own. The query heads of one KV head are the rows of a tile, so each key is read once.
If that leaves SMs idle, the ranges are cut into parts, and a second kernel merges their results.

Shapes, beside those of heads.py:
    T        the sequences
    cache    [any, `HeadLayout.kv_width`]
    visible  int32 [T, 4]: the first row and the end in one cache, and then in the other
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import cards
from .activations import tanh
from .attention_kernels import LOG2_E
from .attention_operands import (
    add_product,
    dot_rows,
    head_operand,
    load_head,
    padded_size,
    scale_tiles,
    store_head,
    tile_width,
    zero_tiles,
)
from .heads import HeadLayout
from .launch import Kernel

HEADS = 16  # query heads in a tile: the fewest rows that the matrix units take
PROGRAMS_PER_SM = 4
MOST_PARTS = 32
TILE_BYTES = 2**14  # of one step's keys and values
VALUES_AT_A_TIME = 2**24  # that the reference gathers


@triton.jit
def _up_to(source: tl.tuple, end: tl.tensor) -> tl.tuple:
    """An operand that ends at that row, so that loads beyond it give zeros."""
    return source[0], end, source[2], source[3], source[4]


@triton.jit
def _attend(
    state: tl.tuple,  # the online softmax's: the tiles of the sum, the maxima and the sums
    q: tl.tuple,
    cache: tl.tuple,  # the operands of the keys, of the values and of any tail
    bounds: tl.tensor,  # [2]
    key_head: tl.tensor,
    scale: tl.tensor,
    tanh_scale: tl.tensor,
    D: tl.constexpr,
    TAIL: tl.constexpr,
    DV: tl.constexpr,
    BN: tl.constexpr,
) -> tl.tuple:
    """The state after this program's part of one cache's range."""
    acc, row_max, row_sum = state
    first = tl.load(bounds)
    end = tl.load(bounds + 1)
    part_rows = tl.cdiv(end - first, tl.num_programs(2) * BN) * BN
    first += tl.program_id(2) * part_rows
    end = tl.minimum(end, first + part_rows)
    keys = _up_to(cache[0], end)
    values = _up_to(cache[1], end)
    tail = _up_to(cache[2], end) if TAIL else None
    for n in range(first, end, BN):
        s = dot_rows(q, load_head(keys, n, key_head, BN, D, False, tail, 0, TAIL), D, 0)
        if tanh_scale is not None:
            s = tanh(s * tanh_scale)
        s = tl.where(n + tl.arange(0, BN)[None, :] < end, s * scale, -float("inf"))
        new_max = tl.maximum(row_max, tl.max(s, 1))
        p = tl.exp2(s - new_max[:, None])
        rescale = tl.exp2(row_max - new_max)
        row_max = new_max
        row_sum = row_sum * rescale + tl.sum(p, 1)
        v = load_head(values, n, key_head, BN, DV, False)
        acc = add_product(scale_tiles(acc, rescale[:, None]), p, v)
    return acc, row_max, row_sum


@Kernel
@triton.jit(do_not_specialize=["H", "group", "group_offset"])
def _decode_attention_kernel(
    queries: tl.tuple,  # [H, T, D]: a head is a row here, and a sequence is a head
    query_tails: tl.tuple,  # [H, T, TAIL], or None
    prompts: tl.tuple,  # a cache, as `_attend` takes it
    own: tl.tuple,
    visible: tl.tensor,
    sinks: tl.tensor,  # [H], or None
    out: tl.tuple,  # [H, parts * T, DV], written
    lse: tl.tensor,  # fp32 [parts, T, H] to base 2, written; None for a single part
    H: tl.tensor,
    group: tl.tensor,
    group_offset: tl.tensor,
    scale: tl.tensor,
    tanh_scale: tl.tensor,
    D: tl.constexpr,
    TAIL: tl.constexpr,
    DV: tl.constexpr,
    HEADS: tl.constexpr,
    BN: tl.constexpr,
) -> None:
    """A program takes up to HEADS queries of one KV head and sequence through one part."""
    sequence = tl.program_id(0)
    part = tl.program_id(2)
    tiles = tl.cdiv(tl.minimum(group, H), HEADS)
    key_head = tl.program_id(1) // tiles
    first_head = tl.maximum(key_head * group - group_offset, 0) + tl.program_id(1) % tiles * HEADS
    end_head = tl.minimum((key_head + 1) * group - group_offset, H)
    heads = first_head + tl.arange(0, HEADS)
    q = load_head(queries, first_head, sequence, HEADS, D, False, query_tails, sequence, TAIL)
    scale *= LOG2_E

    row_max = tl.full((HEADS,), -1e30, tl.float32)
    row_sum = tl.zeros((HEADS,), tl.float32)
    if sinks is not None:
        sink = tl.load(sinks + heads, heads < H, 0.0).to(tl.float32) * LOG2_E
        row_max = tl.where(part == 0, sink, row_max)
        row_sum += tl.where(part == 0, 1.0, 0.0)
    state = (zero_tiles(HEADS, DV), row_max, row_sum)
    bounds = visible + 4 * sequence
    state = _attend(state, q, prompts, bounds, key_head, scale, tanh_scale, D, TAIL, DV, BN)
    state = _attend(state, q, own, bounds + 2, key_head, scale, tanh_scale, D, TAIL, DV, BN)

    acc, row_max, row_sum = state
    row_sum = tl.maximum(row_sum, 1.0)  # It is less only if there were no keys.
    result = part * tl.num_programs(0) + sequence
    acc = scale_tiles(acc, (1 / row_sum)[:, None])
    store_head(_up_to(out, end_head), first_head, result, acc, False)
    if lse is not None:
        tl.store(lse + result * H + heads, row_max + tl.log2(row_sum), heads < end_head)


@Kernel
@triton.jit(do_not_specialize=["parts"])
def _merge_parts_kernel(
    results: tl.tensor,  # fp32 [parts, T * H, size]
    lse: tl.tensor,  # fp32 [parts, T * H]
    out: tl.tensor,  # [T * H, size], written
    parts: tl.tensor,
    size: tl.tensor,
    PARTS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """A program takes one head of one sequence."""
    head = tl.program_id(0)
    exists = tl.arange(0, PARTS) < parts
    rows = tl.arange(0, PARTS) * tl.num_programs(0) + head
    columns = tl.arange(0, WIDTH)
    part_lse = tl.load(lse + rows, exists, -float("inf"))
    weights = tl.exp2(part_lse - tl.max(part_lse))
    mask = exists[:, None] & (columns < size)[None, :]
    terms = tl.load(results + rows[:, None] * size + columns[None, :], mask, 0.0)
    merged = tl.sum(terms * weights[:, None], 0) / tl.sum(weights)
    tl.store(out + head * size + columns, merged, columns < size)


def _operand(view: Tensor | None) -> Any:
    return head_operand(view, 0, 0, tma=False)


def _cache_operands(cache: Tensor, heads: HeadLayout) -> tuple[Any, ...]:
    tails = [heads.key_tail(cache)] if heads.tail_size else []
    return tuple(map(_operand, [*heads.split_kv(cache), *tails]))


def decode_attention(
    packed: Tensor,
    caches: Sequence[Tensor],
    visible: Tensor,
    heads: HeadLayout,
    sinks: Tensor | None = None,
) -> Tensor:
    T = len(packed)
    card = cards.of(packed.device)
    head_tiles = heads.kv_count * cards.ceil_div(min(heads.group, heads.queries), HEADS)
    parts = min(max(PROGRAMS_PER_SM * card.sms // (T * head_tiles), 1), MOST_PARTS)
    key_size = heads.size - heads.tail_size
    sizes = padded_size(key_size), tile_width(heads.tail_size), padded_size(heads.output_size)
    fitting_keys = TILE_BYTES // cards.next_power_of_2(sum(sizes) * packed.itemsize)

    out = packed.new_empty(T, heads.output_width)
    results = out
    lse = None
    if parts > 1:
        results = out.new_empty(parts * T, heads.output_width, dtype=torch.float32)
        lse = results.new_empty(parts, T, heads.queries)
    queries, tails = heads.queries_of(packed).transpose(0, 1).split([key_size, heads.tail_size], 2)
    _decode_attention_kernel[T, head_tiles, parts](
        _operand(queries),
        _operand(tails if heads.tail_size else None),
        *[_cache_operands(cache, heads) for cache in caches],
        visible,
        sinks,
        _operand(heads.view_output(results).transpose(0, 1)),
        lse,
        heads.queries,
        heads.group,
        heads.group_offset,
        heads.cap or heads.scale,
        heads.scale / heads.cap if heads.cap else None,
        *sizes,
        HEADS,
        min(max(fitting_keys, 16), 64),
        num_warps=4 if fitting_keys >= 16 else 8,
        num_stages=3 if fitting_keys >= 16 else 1,
    )
    if parts > 1:
        _merge_parts_kernel[(T * heads.queries,)](
            results,
            lse,
            out,
            parts,
            heads.output_size,
            MOST_PARTS,
            tile_width(heads.output_size),
        )
    return out


def _gathered(cache: Tensor, bounds: Tensor) -> tuple[Tensor, Tensor]:
    """Each sequence's range of a cache, padded with zeros, and which of those rows it has."""
    first, end = bounds.long().T[:, :, None]
    rows = first + torch.arange(int((end - first).max()), device=cache.device)
    seen = rows < end
    return cache[rows.where(seen, 0)].masked_fill_(~seen[..., None], 0), seen


def _attend_reference(
    packed: Tensor,
    caches: Sequence[Tensor],
    visible: Tensor,
    heads: HeadLayout,
    sinks: Tensor | None,
) -> Tensor:
    ranges = zip(*map(_gathered, caches, visible.split(2, 1)), strict=True)
    kv, seen = (torch.cat(both, 1) for both in ranges)
    rows = kv.flatten(0, 1).float()
    keys, values = heads.split_kv(rows)
    if heads.tail_size:
        keys = torch.cat([keys, heads.key_tail(rows).expand(-1, heads.kv_count, -1)], 2)
    k, v = (each.unflatten(0, seen.shape).transpose(1, 2) for each in (keys, values))

    # Heads of zeros fill up the groups that other ranks have a part of.
    own = slice(heads.group_offset, heads.group_offset + heads.queries)
    q = rows.new_zeros(len(packed), heads.kv_count * heads.group, heads.size)
    q[:, own] = heads.queries_of(packed)
    scores = q.unflatten(1, (heads.kv_count, -1)) @ k.mT * heads.scale
    if heads.cap:
        scores = (scores / heads.cap).tanh() * heads.cap
    scores = scores.masked_fill(~seen[:, None, None], -torch.inf).flatten(1, 2)
    sink_scores = scores.new_full((*scores.shape[:2], 1), -1e30)
    if sinks is not None:
        sink_scores[:, own, 0] = sinks.float()
    weights = torch.cat([scores, sink_scores], 2).softmax(2)[..., :-1]
    out = weights.unflatten(1, (heads.kv_count, heads.group)) @ v
    return out.flatten(1, 2)[:, own].flatten(1).to(packed.dtype)


def decode_attention_reference(
    packed: Tensor,
    caches: Sequence[Tensor],
    visible: Tensor,
    heads: HeadLayout,
    sinks: Tensor | None = None,
) -> Tensor:
    longest = int((visible[:, 1::2] - visible[:, ::2]).amax(0).sum())
    step = max(VALUES_AT_A_TIME // (1 + longest * heads.kv_width), 1)
    blocks = zip(packed.split(step), visible.split(step), strict=True)
    return torch.cat([_attend_reference(q, caches, own, heads, sinks) for q, own in blocks])
