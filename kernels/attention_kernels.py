"""The Triton kernels of flash attention. attention.py launches them, and gives the shapes.

The backward pass is two kernels, one for queries and one for keys and values, so no atomics are
needed and the bits repeat. Each has one loop with an `if` for the mask: two loops make ptxas
serialise the wgmmas. So may a path round the loop, so the compiler is shown that there is none.

A score is (q . k) * scale, or under a soft cap tanh((q . k) * tanh_scale) * scale. A head's sink is
one more score in each of its rows, with no value.

With shared prompts a row sees two ranges of keys; see heads.py. A block of queries then jumps over
the keys between them, which are other completions'. A call without prompts compiles none of that.

attention_operands.py says how the kernels take their operands, and what STEP does.
"""

import triton
import triton.language as tl

from .activations import tanh
from .attention_operands import (
    add_product,
    add_to_head,
    dot_each_row,
    dot_rows,
    load_head,
    load_head_tile,
    scale_tiles,
    store_head,
    store_head_tile,
    zero_tiles,
)
from .launch import Kernel
from .randomness import drop, row_seeds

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
def _query_block(start: tl.tensor, m: tl.tensor, end: tl.tensor, BM: tl.constexpr) -> tl.tuple:
    """The BM rows from m, their end, the first key that each sees, and the latest of those."""
    rows = m + tl.arange(0, BM)
    rows_end = tl.minimum(m + BM, end)
    first_keys = tl.load(start + tl.minimum(rows, end - 1))
    unmasked_from = tl.load(start + rows_end - 1)
    return rows, rows_end, first_keys, unmasked_from


@triton.jit
def _between(low: tl.tensor, high: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Whether each column of a tile lies in its row's low..high.

    The limits are relative to the tile, so the columns cost no registers.
    """
    columns = tl.arange(0, WIDTH)[None, :]
    return (columns >= low[:, None]) & (columns <= high[:, None])


@triton.jit
def _prompt_keys(
    prompts: tl.tuple,
    rows: tl.tensor,
    own_first: tl.tensor,
    BN: tl.constexpr,
) -> tl.tuple:
    """Where a block of queries finds its prompts, if its own keys begin at `own_first`.

    Returns the first key, the tile at which the loop jumps, by how many keys, and for `_seen` the
    rows' ranges with the range that they all have.
    """
    firsts = tl.load(prompts[0] + rows)
    ends = tl.load(prompts[1] + rows)
    first_key = tl.minimum(tl.min(firsts), own_first)
    keys_end = tl.max(tl.where(firsts < own_first, ends, first_key))
    jump_at = first_key + tl.cdiv(keys_end - first_key, BN) * BN
    jump = tl.maximum(own_first - jump_at, 0)
    return first_key, jump_at, jump, (firsts, ends, tl.max(firsts), tl.min(ends))


@triton.jit
def _needs_mask(
    m: tl.tensor,
    n: tl.tensor,
    unmasked_from: tl.tensor,
    ranges: tl.tuple,
    BN: tl.constexpr,
) -> tl.tensor:
    """Whether some query of the block from m does not see some key of the tile from n."""
    needed = (n + BN > m) | (n < unmasked_from)
    if ranges is not None:
        needed &= (n < ranges[2]) | (n + BN > ranges[3])
    return needed


@triton.jit
def _seen(
    rows: tl.tensor,
    n: tl.tensor,
    first_keys: tl.tensor,
    ranges: tl.tuple,
    BN: tl.constexpr,
) -> tl.tensor:
    """Whether each query sees each key of the tile from n, [BM, BN]."""
    seen = _between(first_keys - n, rows - n, BN)
    if ranges is not None:
        seen |= _between(ranges[0] - n, ranges[1] - 1 - n, BN)
    return seen


@triton.jit
def _soft_cap(s: tl.tensor, tanh_scale: tl.tensor) -> tl.tensor:
    """The scores before their scale, from q . k."""
    return s if tanh_scale is None else tanh(s * tanh_scale)


@triton.jit
def _soft_cap_bwd(ds: tl.tensor, s: tl.tensor, tanh_scale: tl.tensor) -> tl.tensor:
    """The gradient of q . k, from that of `_soft_cap`'s result s."""
    return ds if tanh_scale is None else ds * (tanh_scale - s * s * tanh_scale)


@Kernel
@triton.jit(do_not_specialize=_UNSPECIALIZED)
def attention_fwd_kernel(
    queries: tl.tensor,  # [T, H, D]
    query_tails: tl.tensor,  # [T, H, TAIL], or None
    keys: tl.tensor,  # [T, KV, D]
    key_tail: tl.tensor,  # [T, 1, TAIL], or None
    values: tl.tensor,  # [T, KV, DV]
    out: tl.tensor,  # [S, H, DV]
    sinks: tl.tensor,  # [H], or None
    lse: tl.tensor,  # [H, T], written
    start: tl.tensor,  # [T]
    prompts: tl.tuple,  # `first` and `end` of the `PromptRanges`, or None
    dropout: tl.tuple,
    CHUNK: tl.constexpr,  # whether all but the keys, values and `start` begin at row `begin`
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
    TAIL: tl.constexpr,
    DV: tl.constexpr,
    STEP: tl.constexpr,
    TMA: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
) -> None:
    """A program takes BM queries of one head through the keys that they see, by online softmax."""
    head, m = _head_and_row(begin, sequences, H, BM, True)
    key_head = (head + first_head % group) // group
    rows, rows_end, first_keys, unmasked_from = _query_block(start, m, end, BM)
    own_m = m - begin if CHUNK else m
    own_rows = own_m + tl.arange(0, BM)
    q = load_head(queries, own_m, head, BM, D, TMA, query_tails, head, TAIL)
    if dropout is not None:
        seeds = row_seeds(dropout, rows, first_head + head)
    scale *= LOG2_E

    acc = zero_tiles(BM, DV)
    row_max = tl.full((BM,), -1e30, tl.float32)
    row_sum = tl.zeros((BM,), tl.float32)
    if sinks is not None:
        row_max = tl.maximum(row_max, tl.load(sinks + head).to(tl.float32) * LOG2_E)
        row_sum += 1
    first_key = tl.load(start + m)
    loop_end = rows_end
    ranges = None
    if prompts is not None:
        own_prompts = _prompt_keys(prompts, tl.minimum(rows, end - 1), first_key, BN)
        first_key, jump_at, jump, ranges = own_prompts
        loop_end -= jump
    tl.assume(first_key < loop_end)
    for tile in range(first_key, loop_end, BN):
        n = tile if prompts is None else tl.where(tile < jump_at, tile, tile + jump)
        columns = n + tl.arange(0, BN)
        k = load_head(keys, n, key_head, BN, D, TMA, key_tail, 0, TAIL)
        s = _soft_cap(dot_rows(q, k, D, STEP), tanh_scale)
        if _needs_mask(m, n, unmasked_from, ranges, BN):
            s = tl.where(_seen(rows, n, first_keys, ranges, BN), s, -float("inf"))
        new_max = tl.maximum(row_max, tl.max(s, 1) * scale)
        p = tl.exp2(s * scale - new_max[:, None])
        rescale = tl.exp2(row_max - new_max)
        row_max = new_max
        row_sum = row_sum * rescale + tl.sum(p, 1)
        if dropout is not None:
            p = drop(p, dropout, seeds[:, None], rows[:, None] - columns[None, :])
        v = load_head(values, n, key_head, BN, DV, TMA)
        acc = add_product(scale_tiles(acc, rescale[:, None]), p, v)

    store_head(out, m - begin, head, scale_tiles(acc, (1 / row_sum)[:, None]), TMA)
    tl.store(lse + head * lse_stride + own_rows, row_max + tl.log2(row_sum), rows < end)


@Kernel
@triton.jit(do_not_specialize=_UNSPECIALIZED)
def attention_bwd_dq_kernel(
    queries: tl.tensor,  # [T, H, D]
    query_tails: tl.tensor,  # [T, H, TAIL], or None
    keys: tl.tensor,  # [T, KV, D]
    key_tail: tl.tensor,  # [T, 1, TAIL], or None
    values: tl.tensor,  # [T, KV, DV]
    out: tl.tensor,  # [S, H, DV]
    d_out: tl.tensor,  # [T, H, DV]
    d_queries: tl.tensor,  # [S, H, D], written
    d_query_tails: tl.tensor,  # [S, H, TAIL], written, or None
    sinks: tl.tensor,  # [H], or None
    sink_terms: tl.tensor,  # fp32 [S, H], written, or None
    lse: tl.tensor,  # [H, T]
    delta: tl.tensor,  # [H, T], written
    start: tl.tensor,  # [T]
    prompts: tl.tuple,  # `first` and `end` of the `PromptRanges`, or None
    dropout: tl.tuple,
    CHUNK: tl.constexpr,  # whether all but the keys, values and `start` begin at row `begin`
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
    TAIL: tl.constexpr,
    DV: tl.constexpr,
    STEP: tl.constexpr,
    TMA: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
) -> None:
    """A program takes BM queries of one head through the keys that they see."""
    head, m = _head_and_row(begin, sequences, H, BM, True)
    key_head = (head + first_head % group) // group
    rows, rows_end, first_keys, unmasked_from = _query_block(start, m, end, BM)
    own_m = m - begin if CHUNK else m
    own_rows = own_m + tl.arange(0, BM)
    q = load_head(queries, own_m, head, BM, D, TMA, query_tails, head, TAIL)
    do = load_head(d_out, own_m, head, BM, DV, TMA)
    o = load_head(out, m - begin, head, BM, DV, TMA)
    row_delta = dot_each_row(o, do, STEP)
    tl.store(delta + head * lse_stride + own_rows, row_delta, rows < end)
    row_lse = tl.load(lse + head * lse_stride + own_rows, rows < end, 0.0)
    if sinks is not None:
        p_sink = tl.exp2(tl.load(sinks + head).to(tl.float32) * LOG2_E - row_lse)
        tl.store(sink_terms + (rows - begin) * H + head, -p_sink * row_delta, rows < end)
    if dropout is not None:
        seeds = row_seeds(dropout, rows, first_head + head)

    dq = zero_tiles(BM, D, TAIL)
    first_key = tl.load(start + m)
    loop_end = rows_end
    ranges = None
    if prompts is not None:
        own_prompts = _prompt_keys(prompts, tl.minimum(rows, end - 1), first_key, BN)
        first_key, jump_at, jump, ranges = own_prompts
        loop_end -= jump
    tl.assume(first_key < loop_end)
    for tile in range(first_key, loop_end, BN):
        n = tile if prompts is None else tl.where(tile < jump_at, tile, tile + jump)
        columns = n + tl.arange(0, BN)
        k = load_head(keys, n, key_head, BN, D, TMA, key_tail, 0, TAIL)
        s = _soft_cap(dot_rows(q, k, D, STEP), tanh_scale)
        p = tl.exp2(s * (scale * LOG2_E) - row_lse[:, None])
        v = load_head(values, n, key_head, BN, DV, TMA)
        dp = dot_rows(do, v, DV, STEP)
        if _needs_mask(m, n, unmasked_from, ranges, BN):
            p = tl.where(_seen(rows, n, first_keys, ranges, BN), p, 0.0)
        if dropout is not None:
            dp = drop(dp, dropout, seeds[:, None], rows[:, None] - columns[None, :])
        ds = _soft_cap_bwd(p * (dp - row_delta[:, None]), s, tanh_scale)
        dq = add_product(dq, ds, k)
    store_head(d_queries, m - begin, head, scale_tiles(dq, scale), TMA, d_query_tails, TAIL)


@Kernel
@triton.jit(do_not_specialize=_UNSPECIALIZED)
def attention_bwd_dkdv_kernel(
    queries: tl.tensor,  # [T, H, D]
    query_tails: tl.tensor,  # [T, H, TAIL], or None
    keys: tl.tensor,  # [T, KV, D]
    key_tail: tl.tensor,  # [T, 1, TAIL], or None
    values: tl.tensor,  # [T, KV, DV]
    d_out: tl.tensor,  # [T, H, DV]
    d_keys: tl.tensor,  # [S, KV if WHOLE_GROUP else H, D], written
    d_key_tails: tl.tensor,  # the same for each of those heads' part of the tail's, or None
    d_values: tl.tensor,  # the same for the values
    lse: tl.tensor,  # [H, T]
    delta: tl.tensor,  # [H, T]
    stop: tl.tensor,  # [T]
    first_keys: tl.tensor,  # [T]: `first` of `PromptRanges` that are windowed, or None
    SHARED: tl.constexpr,  # whether there are prompts, so that `stop` may fall
    dropout: tl.tuple,
    reach: tl.tensor,
    first_query: tl.tensor,  # None, or the row at which queries, d_out, lse and delta begin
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
    TAIL: tl.constexpr,
    DV: tl.constexpr,
    STEP: tl.constexpr,
    TMA: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    WHOLE_GROUP: tl.constexpr,
    WANTED: tl.constexpr,
) -> None:
    """A program takes BN keys through the queries that see them, of a whole group or of one head.

    It stores the gradient of the "keys", the "values" or "both". The compiler drops the work for
    any other. Scores are transposed here: [BN, BM].

    With a `first_query` it takes only the queries from there to `reach`, and adds to the gradients,
    which are then fp32 and without TMA.
    """
    grid_heads = KV if WHOLE_GROUP else H
    group_offset = first_head % group
    grid_head, n = _head_and_row(begin, sequences, grid_heads, BN, False)
    if WHOLE_GROUP:
        key_head = grid_head
        first_query_head = tl.maximum(grid_head * group - group_offset, 0)
        query_heads = tl.minimum((grid_head + 1) * group - group_offset, H) - first_query_head
    else:
        key_head = (grid_head + group_offset) // group
        first_query_head = grid_head
        query_heads = 1
    columns = n + tl.arange(0, BN)
    query_stops = tl.load(stop + tl.minimum(columns, end - 1))
    if SHARED:
        unmasked_until = tl.min(query_stops)
        rows_end = tl.max(query_stops)
    else:
        unmasked_until = tl.load(stop + n)
        rows_end = tl.load(stop + tl.minimum(n + BN, end) - 1)
    if first_query is None:
        first_m = n
        steps = tl.cdiv(rows_end - n, BM)
    else:
        # Keys that none of these queries see take one step, all of it masked.
        first_m = tl.maximum(n, first_query)
        steps = tl.maximum(tl.cdiv(tl.minimum(rows_end, reach) - first_m, BM), 1)
    k = load_head(keys, n, key_head, BN, D, TMA, key_tail, 0, TAIL)
    v = load_head(values, n, key_head, BN, DV, TMA)

    dk = zero_tiles(BN, D, TAIL)
    dv = zero_tiles(BN, DV)
    for step in range(tl.maximum(steps * query_heads, 1)):
        if WHOLE_GROUP:
            head = first_query_head + step // steps
            m = first_m + step % steps * BM
        else:
            head = first_query_head
            m = first_m + step * BM
        rows = m + tl.arange(0, BM)
        own_m = m if first_query is None else m - first_query
        own_rows = own_m + tl.arange(0, BM)
        q = load_head(queries, own_m, head, BM, D, TMA, query_tails, head, TAIL)
        do = load_head(d_out, own_m, head, BM, DV, TMA)
        row_lse = tl.load(lse + head * lse_stride + own_rows, rows < reach, 0.0)
        s = _soft_cap(dot_rows(k, q, D, STEP), tanh_scale)
        p = tl.exp2(s * (scale * LOG2_E) - row_lse[None, :])
        dp = dot_rows(v, do, DV, STEP)
        if (m < n + BN) | (m + BM > unmasked_until):
            p = tl.where(_between(columns - m, query_stops - 1 - m, BM), p, 0.0)
        if first_keys is not None:
            in_window = columns[:, None] >= tl.load(first_keys + rows, rows < reach, 0)[None, :]
            p = tl.where(in_window, p, 0.0)
        p_dropped = p
        if dropout is not None:
            seeds = row_seeds(dropout, rows, first_head + head)
            factors = drop(1.0, dropout, seeds[None, :], rows[None, :] - columns[:, None])
            p_dropped = p * factors
            dp = dp * factors
        if WANTED != "keys":
            dv = add_product(dv, p_dropped, do)
        row_delta = tl.load(delta + head * lse_stride + own_rows, rows < reach, 0.0)
        ds = _soft_cap_bwd(p * (dp - row_delta[None, :]), s, tanh_scale)
        if WANTED != "values":
            dk = add_product(dk, ds, q)

    dk = scale_tiles(dk, scale)
    if first_query is None:
        if WANTED != "values":
            store_head(d_keys, n - begin, grid_head, dk, TMA, d_key_tails, TAIL)
        if WANTED != "keys":
            store_head(d_values, n - begin, grid_head, dv, TMA)
    elif rows_end > first_query:
        if WANTED != "values":
            add_to_head(d_keys, n - begin, grid_head, dk, d_key_tails, TAIL)
        if WANTED != "keys":
            add_to_head(d_values, n - begin, grid_head, dv)


@triton.jit
def _sum_heads(
    source: tl.tuple,
    target: tl.tuple,
    heads_begin: tl.tensor,
    heads_end: tl.tensor,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    row = tl.program_id(0) * ROWS
    acc = tl.zeros((ROWS, WIDTH), tl.float32)
    for head in range(heads_begin, heads_end):
        acc += load_head_tile(source, row, head, 0, ROWS, WIDTH, False).to(tl.float32)
    store_head_tile(target, row, tl.program_id(1), 0, acc, False)


@Kernel
@triton.jit(do_not_specialize=["H", "group", "group_offset"])
def attention_bwd_sum_groups_kernel(
    key_parts: tl.tuple,  # [S, H, D]: each query head's part of dk
    value_parts: tl.tuple,  # [S, H, DV]
    d_keys: tl.tuple,  # [S, KV, D], written
    d_values: tl.tuple,  # [S, KV, DV], written
    H: tl.tensor,
    group: tl.tensor,
    group_offset: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """A program sums ROWS rows of one KV head's dk or dv over the query heads of its group."""
    kv_head = tl.program_id(1)
    heads_begin = tl.maximum(kv_head * group - group_offset, 0)
    heads_end = tl.minimum((kv_head + 1) * group - group_offset, H)
    if tl.program_id(2) == 0:
        _sum_heads(key_parts, d_keys, heads_begin, heads_end, ROWS, WIDTH)
    else:
        _sum_heads(value_parts, d_values, heads_begin, heads_end, ROWS, WIDTH)
