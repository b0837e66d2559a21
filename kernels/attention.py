"""Flash attention over the packed QKV buffer. Its reference is in attention_reference.py.

The backward pass is two kernels, one for queries and one for keys and values, so no atomics are
needed and the bits repeat. Each has one loop with an `if` for the mask: two loops make ptxas
serialise the wgmmas.

A score is (q . k) * scale, or under a soft cap tanh((q . k) * tanh_scale) * scale.

Shapes:
    T       the batch's rows, and S those of the span
    H, KV   this rank's query heads and KV heads
    D       the head size; as a kernel's constant, rounded up to a power of two
    BM, BN  a tile's queries and keys, which begin at rows m and n
    lse     fp32 [H, T]: each row's log-sum-exp of scores, here to base 2
    delta   fp32 [H, T]: each row's out . d_out

The kernels see every matrix as [heads, rows, D]. Their `queries` and `keys` are both the packed
buffer, [H + 2 KV, T, D], as operands for tiles of BM and of BN rows.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from . import cards
from .activations import tanh
from .attention_tiles import AttentionTile, AttentionTiles, default_tiles, takes_tma
from .heads import HeadLayout, Span
from .launch import Kernel
from .operands import load_head, operand, pointer_operand, pointers, store_head
from .randomness import Dropout, drop, dropout_argument, row_seeds

LOG2_E = tl.constexpr(1.4426950409)
_UNSPECIALIZED = ["sequences", "H", "KV", "group", "first_head"]


@triton.jit
def _head_and_row(
    begin: tl.tensor,
    sequences: tl.tensor,
    heads: tl.tensor,
    BLOCK: tl.constexpr,
    LAST_FIRST: tl.constexpr,
) -> tl.tuple:
    """This program's head and first row. Every sequence's blocks with the most work start first."""
    index = tl.program_id(0) // heads
    sequence_blocks = tl.num_programs(0) // heads // sequences
    block = sequence_blocks - 1 - index // sequences if LAST_FIRST else index // sequences
    head = tl.program_id(0) % heads
    row = begin + (index % sequences * sequence_blocks + block) * BLOCK
    return head, row


@triton.jit
def _between(low: tl.tensor, high: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Whether each column of a tile lies in its row's low..high.

    The limits are relative to the tile, so the columns cost no registers.
    """
    columns = tl.arange(0, WIDTH)[None, :]
    return (columns >= low[:, None]) & (columns <= high[:, None])


@triton.jit
def _unscaled_scores(a: tl.tensor, b: tl.tensor, tanh_scale: tl.tensor) -> tl.tensor:
    s = tl.dot(a, b.T, input_precision="ieee")
    return s if tanh_scale is None else tanh(s * tanh_scale)


@triton.jit
def _soft_cap_bwd(ds: tl.tensor, s: tl.tensor, tanh_scale: tl.tensor) -> tl.tensor:
    """The gradient of q . k, from that of the `_unscaled_scores` s."""
    return ds if tanh_scale is None else ds * (tanh_scale - s * s * tanh_scale)


@Kernel
@triton.jit(do_not_specialize=_UNSPECIALIZED)
def _attention_fwd_kernel(
    queries: tl.tensor,
    keys: tl.tensor,
    out: tl.tensor,  # [H, S, D]
    lse: tl.tensor,  # [H, T], written
    start: tl.tensor,  # [T]
    dropout: tl.tuple,
    begin: tl.tensor,
    end: tl.tensor,
    lse_stride: tl.tensor,
    sequences: tl.tensor,
    H: tl.tensor,
    KV: tl.tensor,
    group: tl.tensor,
    first_head: tl.tensor,
    scale: tl.tensor,
    tanh_scale: tl.tensor,
    D: tl.constexpr,
    TMA: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
) -> None:
    """A program takes BM queries of one head through the keys that they see, by online softmax."""
    head, m = _head_and_row(begin, sequences, H, BM, True)
    key_head = H + (head + first_head % group) // group
    rows = m + tl.arange(0, BM)
    rows_end = tl.minimum(m + BM, end)
    first_keys = tl.load(start + tl.minimum(rows, end - 1))
    unmasked_from = tl.load(start + rows_end - 1)
    q = load_head(queries, m, head, BM, D, TMA)
    if dropout is not None:
        seeds = row_seeds(dropout, rows, first_head + head)
    scale *= LOG2_E

    acc = tl.zeros((BM, D), tl.float32)
    row_max = tl.full((BM,), -1e30, tl.float32)
    row_sum = tl.zeros((BM,), tl.float32)
    for n in range(tl.load(start + m), rows_end, BN):
        columns = n + tl.arange(0, BN)
        k = load_head(keys, n, key_head, BN, D, TMA)
        s = _unscaled_scores(q, k, tanh_scale)
        if (n + BN > m) | (n < unmasked_from):
            s = tl.where(_between(first_keys - n, rows - n, BN), s, -float("inf"))
        new_max = tl.maximum(row_max, tl.max(s, 1) * scale)
        p = tl.exp2(s * scale - new_max[:, None])
        rescale = tl.exp2(row_max - new_max)
        row_max = new_max
        row_sum = row_sum * rescale + tl.sum(p, 1)
        if dropout is not None:
            p = drop(p, dropout, seeds[:, None], rows[:, None] - columns[None, :])
        v = load_head(keys, n, key_head + KV, BN, D, TMA)
        acc = tl.dot(p.to(q.dtype), v, acc * rescale[:, None], input_precision="ieee")

    store_head(out, m - begin, head, acc * (1 / row_sum)[:, None], TMA)
    tl.store(lse + head * lse_stride + rows, row_max + tl.log2(row_sum), rows < end)


@Kernel
@triton.jit(do_not_specialize=_UNSPECIALIZED)
def _attention_bwd_dq_kernel(
    queries: tl.tensor,
    keys: tl.tensor,
    out: tl.tensor,  # [H, S, D]
    d_out: tl.tensor,  # [H, T, D]
    d_packed: tl.tensor,  # [H + 2 KV, S, D]: the first H heads are written
    lse: tl.tensor,  # [H, T]
    delta: tl.tensor,  # [H, T], written
    start: tl.tensor,  # [T]
    dropout: tl.tuple,
    begin: tl.tensor,
    end: tl.tensor,
    lse_stride: tl.tensor,
    sequences: tl.tensor,
    H: tl.tensor,
    KV: tl.tensor,
    group: tl.tensor,
    first_head: tl.tensor,
    scale: tl.tensor,
    tanh_scale: tl.tensor,
    D: tl.constexpr,
    TMA: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
) -> None:
    """A program takes BM queries of one head through the keys that they see."""
    head, m = _head_and_row(begin, sequences, H, BM, True)
    key_head = H + (head + first_head % group) // group
    rows = m + tl.arange(0, BM)
    rows_end = tl.minimum(m + BM, end)
    first_keys = tl.load(start + tl.minimum(rows, end - 1))
    unmasked_from = tl.load(start + rows_end - 1)
    q = load_head(queries, m, head, BM, D, TMA)
    do = load_head(d_out, m, head, BM, D, TMA)
    o = load_head(out, m - begin, head, BM, D, TMA)
    row_delta = tl.sum(o.to(tl.float32) * do.to(tl.float32), 1)
    tl.store(delta + head * lse_stride + rows, row_delta, rows < end)
    row_lse = tl.load(lse + head * lse_stride + rows, rows < end, 0.0)
    if dropout is not None:
        seeds = row_seeds(dropout, rows, first_head + head)

    dq = tl.zeros((BM, D), tl.float32)
    for n in range(tl.load(start + m), rows_end, BN):
        columns = n + tl.arange(0, BN)
        k = load_head(keys, n, key_head, BN, D, TMA)
        s = _unscaled_scores(q, k, tanh_scale)
        p = tl.exp2(s * (scale * LOG2_E) - row_lse[:, None])
        v = load_head(keys, n, key_head + KV, BN, D, TMA)
        dp = tl.dot(do, v.T, input_precision="ieee")
        if (n + BN > m) | (n < unmasked_from):
            p = tl.where(_between(first_keys - n, rows - n, BN), p, 0.0)
        if dropout is not None:
            dp = drop(dp, dropout, seeds[:, None], rows[:, None] - columns[None, :])
        ds = _soft_cap_bwd(p * (dp - row_delta[:, None]), s, tanh_scale)
        dq = tl.dot(ds.to(q.dtype), k, dq, input_precision="ieee")
    store_head(d_packed, m - begin, head, dq * scale, TMA)


@Kernel
@triton.jit(do_not_specialize=[*_UNSPECIALIZED, "first_target_head"])
def _attention_bwd_dkdv_kernel(
    queries: tl.tensor,
    keys: tl.tensor,
    d_out: tl.tensor,  # [H, T, D]
    target: tl.tensor,  # [heads, S, D]: from `first_target_head` on, dk's heads and then dv's
    lse: tl.tensor,  # [H, T]
    delta: tl.tensor,  # [H, T]
    stop: tl.tensor,  # [T]
    dropout: tl.tuple,
    first_target_head: tl.tensor,
    reach: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    lse_stride: tl.tensor,
    sequences: tl.tensor,
    H: tl.tensor,
    KV: tl.tensor,
    group: tl.tensor,
    first_head: tl.tensor,
    scale: tl.tensor,
    tanh_scale: tl.tensor,
    D: tl.constexpr,
    TMA: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    WHOLE_GROUP: tl.constexpr,
    WANTED: tl.constexpr,
) -> None:
    """A program takes BN keys through the queries that see them, of a whole group or of one head.

    It stores the gradient of the "keys", the "values" or "both". The compiler drops the work for
    any other. Scores are transposed here: [BN, BM].
    """
    grid_heads = KV if WHOLE_GROUP else H
    group_offset = first_head % group
    grid_head, n = _head_and_row(begin, sequences, grid_heads, BN, False)
    if WHOLE_GROUP:
        key_head = H + grid_head
        first_query_head = tl.maximum(grid_head * group - group_offset, 0)
        query_heads = tl.minimum((grid_head + 1) * group - group_offset, H) - first_query_head
    else:
        key_head = H + (grid_head + group_offset) // group
        first_query_head = grid_head
        query_heads = 1
    columns = n + tl.arange(0, BN)
    query_stops = tl.load(stop + tl.minimum(columns, end - 1))
    unmasked_until = tl.load(stop + n)
    rows_end = tl.load(stop + tl.minimum(n + BN, end) - 1)
    steps = tl.cdiv(rows_end - n, BM)
    k = load_head(keys, n, key_head, BN, D, TMA)
    v = load_head(keys, n, key_head + KV, BN, D, TMA)

    dk = tl.zeros((BN, D), tl.float32)
    dv = tl.zeros((BN, D), tl.float32)
    for step in range(steps * query_heads):
        if WHOLE_GROUP:
            head = first_query_head + step // steps
            m = n + step % steps * BM
        else:
            head = first_query_head
            m = n + step * BM
        rows = m + tl.arange(0, BM)
        q = load_head(queries, m, head, BM, D, TMA)
        do = load_head(d_out, m, head, BM, D, TMA)
        row_lse = tl.load(lse + head * lse_stride + rows, rows < reach, 0.0)
        s = _unscaled_scores(k, q, tanh_scale)
        p = tl.exp2(s * (scale * LOG2_E) - row_lse[None, :])
        dp = tl.dot(v, do.T, input_precision="ieee")
        if (m < n + BN) | (m + BM > unmasked_until):
            p = tl.where(_between(columns - m, query_stops - 1 - m, BM), p, 0.0)
        p_dropped = p
        if dropout is not None:
            seeds = row_seeds(dropout, rows, first_head + head)
            factors = drop(1.0, dropout, seeds[None, :], rows[None, :] - columns[:, None])
            p_dropped = p * factors
            dp = dp * factors
        dv = tl.dot(p_dropped.to(q.dtype), do, dv, input_precision="ieee")
        row_delta = tl.load(delta + head * lse_stride + rows, rows < reach, 0.0)
        ds = _soft_cap_bwd(p * (dp - row_delta[None, :]), s, tanh_scale)
        dk = tl.dot(ds.to(q.dtype), q, dk, input_precision="ieee")

    if WANTED != "values":
        store_head(target, n - begin, first_target_head + grid_head, dk * scale, TMA)
    if WANTED != "keys":
        store_head(target, n - begin, first_target_head + grid_heads + grid_head, dv, TMA)


@Kernel
@triton.jit(do_not_specialize=["H", "KV", "group", "group_offset"])
def _attention_bwd_sum_groups_kernel(
    source: tl.tuple,  # [2 H, S, D]: each query head's part of dk, and then of dv
    d_packed: tl.tuple,  # [H + 2 KV, S, D]: the last 2 KV heads are written
    H: tl.tensor,
    KV: tl.tensor,
    group: tl.tensor,
    group_offset: tl.tensor,
    D: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """A program sums ROWS rows of one KV head's dk or dv over the query heads of its group."""
    row = tl.program_id(0) * ROWS
    is_value = tl.program_id(1) // KV
    kv_head = tl.program_id(1) % KV
    ptrs, mask = pointers(source, row + tl.arange(0, ROWS), tl.arange(0, D))
    acc = tl.zeros((ROWS, D), tl.float32)
    heads_begin = tl.maximum(kv_head * group - group_offset, 0)
    heads_end = tl.minimum((kv_head + 1) * group - group_offset, H)
    for head in range(heads_begin, heads_end):
        acc += tl.load(ptrs + (is_value * H + head) * source[2], mask, 0.0).to(tl.float32)
    store_head(d_packed, row, H + tl.program_id(1), acc, False)


def _heads_first(matrix: Tensor, heads: HeadLayout) -> Tensor:
    """A [rows, heads * D] matrix as [heads, rows, D]."""
    return heads.view(matrix).transpose(0, 1)


class _AttentionLayout:
    """What the launches of one call share."""

    def __init__(self, packed: Tensor, lse: Tensor, heads: HeadLayout, span: Span) -> None:
        self.heads = heads
        self.span = span
        self.lse_stride = lse.stride(0)
        self.padded_size = max(16, cards.next_power_of_2(heads.size))
        self.tma = takes_tma(packed, heads)

    def operand(self, matrix: Tensor, block_rows: int) -> Any:
        block = [1, block_rows, self.padded_size]
        return operand(_heads_first(matrix, self.heads), block, self.tma)

    def grid(self, grid_heads: int, block_rows: int) -> tuple[int]:
        return (grid_heads * cards.ceil_div(self.span.rows, block_rows),)

    def shared_arguments(self, tile: AttentionTile, block_rows: int) -> tuple[Any, ...]:
        """The kernels' arguments from `begin` to `BN`, for programs of `block_rows` rows each."""
        heads = self.heads
        span = self.span
        # Blocks are ordered within each sequence only if none straddles two.
        sequences = 1 if span.sequence % block_rows else max(span.sequences, 1)
        scale = heads.cap or heads.scale
        tanh_scale = heads.scale / heads.cap if heads.cap else None
        return (
            span.begin,
            span.end,
            self.lse_stride,
            sequences,
            heads.queries,
            heads.kv_count,
            heads.group,
            heads.first,
            scale,
            tanh_scale,
            self.padded_size,
            self.tma,
            tile.queries,
            tile.keys,
        )


def attention_fwd(
    packed: Tensor,
    lse: Tensor,
    heads: HeadLayout,
    span: Span,
    dropout: Dropout | None = None,
    tiles: AttentionTiles | None = None,
) -> tuple[Tensor, Any]:
    """The span's [S, H * D] output from packed [T, (H + 2 KV) * D]. It saves nothing but `lse`."""
    tile = (tiles or default_tiles(packed, heads, dropout)).forward
    layout = _AttentionLayout(packed, lse, heads, span)
    out = packed.new_empty(span.rows, heads.queries * heads.size)
    seen = packed[: span.end]
    _attention_fwd_kernel[layout.grid(heads.queries, tile.queries)](
        layout.operand(seen, tile.queries),
        layout.operand(seen, tile.keys),
        layout.operand(out, tile.queries),
        lse,
        span.start,
        dropout_argument(dropout),
        *layout.shared_arguments(tile, tile.queries),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return out, None


def attention_bwd(
    packed: Tensor,
    lse: Tensor,
    forward: tuple[Tensor, Any],
    d_out: Tensor,
    delta: Tensor,
    heads: HeadLayout,
    span: Span,
    dropout: Dropout | None = None,
    tiles: AttentionTiles | None = None,
) -> Tensor:
    """The [S, (H + 2 KV) * D] gradient of the span's rows of `packed`, from d_out [T, H * D]."""
    tiles = tiles or default_tiles(packed, heads, dropout)
    layout = _AttentionLayout(packed, lse, heads, span)
    out, _ = forward
    seen = packed[: span.end]
    d_packed = packed.new_empty(span.rows, heads.width)

    # 1. The queries' gradient, and the span's delta.
    tile = tiles.dq
    _attention_bwd_dq_kernel[layout.grid(heads.queries, tile.queries)](
        layout.operand(seen, tile.queries),
        layout.operand(seen, tile.keys),
        layout.operand(out, tile.queries),
        layout.operand(d_out[: span.end], tile.queries),
        layout.operand(d_packed, tile.queries),
        lse,
        delta,
        span.start,
        dropout_argument(dropout),
        *layout.shared_arguments(tile, tile.queries),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )

    # 2. The keys' and the values'. Summing a group inside the kernel saves a pass, but only many
    # KV heads leave enough programs to fill the card.
    tile = tiles.dkdv
    grouped = heads.queries > heads.kv_count
    fills_card = heads.kv_count * span.rows >= 6 * tile.keys * cards.of(packed.device).sms
    whole_group = grouped and fills_card
    sums_later = grouped and not fills_card
    if sums_later:
        target = packed.new_empty(span.rows, 2 * heads.queries * heads.size)
        first_target_head = 0
    else:
        target = d_packed
        first_target_head = heads.queries
    # Beyond this, the two sums would take all of a thread's registers.
    both_fit = layout.padded_size * tile.keys < 4096 * tile.warps
    launches = ["both"] if both_fit else ["keys", "values"]
    grid = layout.grid(heads.kv_count if whole_group else heads.queries, tile.keys)
    for wanted in launches:
        _attention_bwd_dkdv_kernel[grid](
            layout.operand(packed[: span.reach], tile.queries),
            layout.operand(seen, tile.keys),
            layout.operand(d_out[: span.reach], tile.queries),
            layout.operand(target, tile.keys),
            lse,
            delta,
            span.stop,
            dropout_argument(dropout),
            first_target_head,
            span.reach,
            *layout.shared_arguments(tile, tile.keys),
            whole_group,
            wanted,
            num_warps=tile.warps,
            num_stages=tile.stages,
        )

    # 3. The sum over each group, if that is still to do.
    if sums_later:
        block_rows = 16
        _attention_bwd_sum_groups_kernel[cards.ceil_div(span.rows, block_rows), 2 * heads.kv_count](
            pointer_operand(_heads_first(target, heads)),
            pointer_operand(_heads_first(d_packed, heads)),
            heads.queries,
            heads.kv_count,
            heads.group,
            heads.group_offset,
            layout.padded_size,
            block_rows,
        )
    return d_packed
