"""Attention over the packed QKV buffer, forward and backward. Its twin is in attention_reference.py.

The backward pass is two kernels, one for queries and one for keys and values, so no atomics are needed and the bits
repeat. Each has one loop with an `if` for the mask: two loops make ptxas serialise the wgmmas.

A score is product * scale, or under a soft cap tanh(product * squash) * scale.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from . import cards
from .activations import tanh
from .attention_tiles import Blocks, Tiles, by_descriptor, default_tiles
from .heads import HeadLayout, Span
from .launch import Kernel
from .operands import load_head, operand, pointers, store_head
from .randomness import Dropout, drop, dropout_argument, row_seeds

LOG2_E = tl.constexpr(1.4426950409)
VARYING = ["sequences", "heads", "kv_heads", "group", "first_head"]


@triton.jit
def _place(
    begin: tl.tensor, sequences: tl.tensor, heads: tl.tensor, BLOCK: tl.constexpr, UP: tl.constexpr
) -> tl.tuple:
    """This program's head and first row. The longest blocks of every sequence start first."""
    index, each = tl.program_id(0) // heads, tl.num_programs(0) // heads // sequences
    block = each - 1 - index // sequences if UP else index // sequences
    return tl.program_id(0) % heads, begin + (index % sequences * each + block) * BLOCK


@triton.jit
def _between(low: tl.tensor, high: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Whether each column of a tile lies in its row's low..high. Tile-relative, so the columns cost no registers."""
    columns = tl.arange(0, WIDTH)[None, :]
    return (columns >= low[:, None]) & (columns <= high[:, None])


@triton.jit
def _products(a: tl.tensor, b: tl.tensor, squash: tl.tensor) -> tl.tensor:
    s = tl.dot(a, b.T, input_precision="ieee")
    return s if squash is None else tanh(s * squash)


@triton.jit
def _unsquashed(gradient: tl.tensor, s: tl.tensor, squash: tl.tensor) -> tl.tensor:
    """The gradient of the products, from that of `_products`' result s."""
    return gradient if squash is None else gradient * (squash - s * s * squash)


@Kernel
@triton.jit(do_not_specialize=VARYING)
def _forward(
    queries: tl.tensor,
    keys: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    start: tl.tensor,
    dropout: tl.tuple,
    begin: tl.tensor,
    end: tl.tensor,
    stride: tl.tensor,
    sequences: tl.tensor,
    heads: tl.tensor,
    kv_heads: tl.tensor,
    group: tl.tensor,
    first_head: tl.tensor,
    scale: tl.tensor,
    squash: tl.tensor,
    D: tl.constexpr,
    TMA: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
) -> None:
    head, m = _place(begin, sequences, heads, BM, True)
    key_head = heads + (head + first_head % group) // group
    rows, last = m + tl.arange(0, BM), tl.minimum(m + BM, end)
    first, clear = tl.load(start + tl.minimum(rows, end - 1)), tl.load(start + last - 1)
    q = load_head(queries, m, head, BM, D, TMA)
    if dropout is not None:
        seeds = row_seeds(dropout, rows, first_head + head)
    scale *= LOG2_E
    result, top, total = (
        tl.zeros((BM, D), tl.float32),
        tl.full((BM,), -1e30, tl.float32),
        tl.zeros((BM,), tl.float32),
    )
    for n in range(tl.load(start + m), last, BN):
        columns = n + tl.arange(0, BN)
        s = _products(q, load_head(keys, n, key_head, BN, D, TMA), squash)
        if (n + BN > m) | (n < clear):
            s = tl.where(_between(first - n, rows - n, BN), s, -float("inf"))
        higher = tl.maximum(top, tl.max(s, 1) * scale)
        p, fade = tl.exp2(s * scale - higher[:, None]), tl.exp2(top - higher)
        top, total = higher, total * fade + tl.sum(p, 1)
        if dropout is not None:
            p = drop(p, dropout, seeds[:, None], rows[:, None] - columns[None, :])
        v = load_head(keys, n, key_head + kv_heads, BN, D, TMA)
        result = tl.dot(p.to(q.dtype), v, result * fade[:, None], input_precision="ieee")
    store_head(out, m - begin, head, result * (1 / total)[:, None], TMA)
    tl.store(lse + head * stride + rows, top + tl.log2(total), rows < end)


@Kernel
@triton.jit(do_not_specialize=VARYING)
def _query_gradient(
    queries: tl.tensor,
    keys: tl.tensor,
    out: tl.tensor,
    d_out: tl.tensor,
    d_packed: tl.tensor,
    lse: tl.tensor,
    delta: tl.tensor,
    start: tl.tensor,
    dropout: tl.tuple,
    begin: tl.tensor,
    end: tl.tensor,
    stride: tl.tensor,
    sequences: tl.tensor,
    heads: tl.tensor,
    kv_heads: tl.tensor,
    group: tl.tensor,
    first_head: tl.tensor,
    scale: tl.tensor,
    squash: tl.tensor,
    D: tl.constexpr,
    TMA: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
) -> None:
    head, m = _place(begin, sequences, heads, BM, True)
    key_head = heads + (head + first_head % group) // group
    rows, last = m + tl.arange(0, BM), tl.minimum(m + BM, end)
    first, clear = tl.load(start + tl.minimum(rows, end - 1)), tl.load(start + last - 1)
    q, do = load_head(queries, m, head, BM, D, TMA), load_head(d_out, m, head, BM, D, TMA)
    mean = tl.sum(load_head(out, m - begin, head, BM, D, TMA).to(tl.float32) * do.to(tl.float32), 1)
    tl.store(delta + head * stride + rows, mean, rows < end)
    level = tl.load(lse + head * stride + rows, rows < end, 0.0)
    if dropout is not None:
        seeds = row_seeds(dropout, rows, first_head + head)
    dq = tl.zeros((BM, D), tl.float32)
    for n in range(tl.load(start + m), last, BN):
        columns = n + tl.arange(0, BN)
        k = load_head(keys, n, key_head, BN, D, TMA)
        s = _products(q, k, squash)
        p = tl.exp2(s * (scale * LOG2_E) - level[:, None])
        dp = tl.dot(
            do, load_head(keys, n, key_head + kv_heads, BN, D, TMA).T, input_precision="ieee"
        )
        if (n + BN > m) | (n < clear):
            p = tl.where(_between(first - n, rows - n, BN), p, 0.0)
        if dropout is not None:
            dp = drop(dp, dropout, seeds[:, None], rows[:, None] - columns[None, :])
        dq = tl.dot(
            _unsquashed(p * (dp - mean[:, None]), s, squash).to(q.dtype),
            k,
            dq,
            input_precision="ieee",
        )
    store_head(d_packed, m - begin, head, dq * scale, TMA)


@Kernel
@triton.jit(do_not_specialize=[*VARYING, "target_head"])
def _key_gradient(
    queries: tl.tensor,
    keys: tl.tensor,
    d_out: tl.tensor,
    target: tl.tensor,
    lse: tl.tensor,
    delta: tl.tensor,
    stop: tl.tensor,
    dropout: tl.tuple,
    target_head: tl.tensor,
    reach: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    stride: tl.tensor,
    sequences: tl.tensor,
    heads: tl.tensor,
    kv_heads: tl.tensor,
    group: tl.tensor,
    first_head: tl.tensor,
    scale: tl.tensor,
    squash: tl.tensor,
    D: tl.constexpr,
    TMA: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    WHOLE_GROUP: tl.constexpr,
    WANTED: tl.constexpr,
) -> None:
    """A program takes a block of keys through every query that sees it: of a whole group, or of one query head.

    It stores the gradient of the "keys", the "values" or "both". The compiler drops the work for any other.
    """
    slots, phase = kv_heads if WHOLE_GROUP else heads, first_head % group
    slot, n = _place(begin, sequences, slots, BN, False)
    if WHOLE_GROUP:
        key_head, head = heads + slot, tl.maximum(slot * group - phase, 0)
        members = tl.minimum((slot + 1) * group - phase, heads) - head
    else:
        key_head, head, members = heads + (slot + phase) // group, slot, 1
    columns = n + tl.arange(0, BN)
    beyond, clear = tl.load(stop + tl.minimum(columns, end - 1)), tl.load(stop + n)
    steps = tl.cdiv(tl.load(stop + tl.minimum(n + BN, end) - 1) - n, BM)
    k, v = (
        load_head(keys, n, key_head, BN, D, TMA),
        load_head(keys, n, key_head + kv_heads, BN, D, TMA),
    )
    dk, dv = tl.zeros((BN, D), tl.float32), tl.zeros((BN, D), tl.float32)
    for step in range(steps * members):
        member, m = (
            (head + step // steps, n + step % steps * BM) if WHOLE_GROUP else (head, n + step * BM)
        )
        rows = m + tl.arange(0, BM)
        q, do = load_head(queries, m, member, BM, D, TMA), load_head(d_out, m, member, BM, D, TMA)
        level = tl.load(lse + member * stride + rows, rows < reach, 0.0)
        s = _products(k, q, squash)
        p = tl.exp2(s * (scale * LOG2_E) - level[None, :])
        dp = tl.dot(v, do.T, input_precision="ieee")
        if (m < n + BN) | (m + BM > clear):
            p = tl.where(_between(columns - m, beyond - 1 - m, BM), p, 0.0)
        kept = p
        if dropout is not None:
            seeds = row_seeds(dropout, rows, first_head + member)
            factors = drop(1.0, dropout, seeds[None, :], rows[None, :] - columns[:, None])
            kept, dp = p * factors, dp * factors
        dv = tl.dot(kept.to(q.dtype), do, dv, input_precision="ieee")
        mean = tl.load(delta + member * stride + rows, rows < reach, 0.0)
        dk = tl.dot(
            _unsquashed(p * (dp - mean[None, :]), s, squash).to(q.dtype),
            q,
            dk,
            input_precision="ieee",
        )
    if WANTED != "values":
        store_head(target, n - begin, target_head + slot, dk * scale, TMA)
    if WANTED != "keys":
        store_head(target, n - begin, target_head + slots + slot, dv, TMA)


@Kernel
@triton.jit(do_not_specialize=["heads", "kv_heads", "group", "phase"])
def _sum_groups(
    source: tl.tuple,
    target: tl.tuple,
    heads: tl.tensor,
    kv_heads: tl.tensor,
    group: tl.tensor,
    phase: tl.tensor,
    D: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    row, kind, kv = (
        tl.program_id(0) * ROWS,
        tl.program_id(1) // kv_heads,
        tl.program_id(1) % kv_heads,
    )
    at, inside = pointers(source, row + tl.arange(0, ROWS), tl.arange(0, D))
    total = tl.zeros((ROWS, D), tl.float32)
    for head in range(
        tl.maximum(kv * group - phase, 0), tl.minimum((kv + 1) * group - phase, heads)
    ):
        total += tl.load(at + (kind * heads + head) * source[2], inside, 0.0).to(tl.float32)
    store_head(target, row, heads + tl.program_id(1), total, False)


class _Launch:
    """The arguments that the three kernels share."""

    def __init__(self, packed: Tensor, lse: Tensor, heads: HeadLayout, span: Span) -> None:
        self.heads, self.span, self.stride = heads, span, lse.stride(0)
        self.size, self.tma = (
            max(16, cards.next_power_of_2(heads.size)),
            by_descriptor(packed, heads),
        )

    def operand(self, rows: Tensor, block: int) -> Any:
        return operand(self.heads.view(rows).transpose(0, 1), [1, block, self.size], self.tma)

    def __call__(
        self,
        kernel: Any,
        slots: int,
        block: int,
        shape: Blocks,
        *arguments: Any,
        last: tuple[Any, ...] = (),
    ) -> None:
        heads, span = self.heads, self.span
        sequences = 1 if span.sequence % block else span.sequences or 1
        scales = (heads.cap, heads.scale / heads.cap) if heads.cap else (heads.scale, None)
        kernel[(slots * cards.ceil_div(span.rows, block),)](
            *arguments,
            *(
                span.begin,
                span.end,
                self.stride,
                sequences,
                heads.queries,
                heads.kv_count,
                heads.group,
                heads.first,
            ),
            *(*scales, self.size, self.tma, shape.queries, shape.keys, *last),
            num_warps=shape.warps,
            num_stages=shape.stages,
        )


def attention_fwd(
    packed: Tensor,
    lse: Tensor,
    heads: HeadLayout,
    span: Span,
    dropout: Dropout | None = None,
    shapes: Tiles | None = None,
) -> tuple[Tensor, Any]:
    """The span's [rows, heads * size] output, and whatever else the backward pass needs (here nothing).

    `packed` and `lse` (see `row_statistics`) cover the whole batch; the span's columns of `lse` are written.
    """
    shape, launch = (
        (shapes or default_tiles(packed, heads, dropout)).forward,
        _Launch(packed, lse, heads, span),
    )
    out, seen = packed.new_empty(span.rows, heads.queries * heads.size), packed[: span.end]
    launch(
        *(_forward, heads.queries, shape.queries, shape),
        *(
            launch.operand(seen, shape.queries),
            launch.operand(seen, shape.keys),
            launch.operand(out, shape.queries),
        ),
        *(lse, span.start, dropout_argument(dropout)),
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
    shapes: Tiles | None = None,
) -> Tensor:
    """The gradient of the span's rows of `packed`, given what `attend` returned.

    `d_out` and `delta` cover the whole batch. Spans up to `span.reach` must have had their turn: keys collect their
    gradient from the later rows' `d_out` and `delta`, and this call writes the span's own `delta`.
    """
    _, by_query, by_key = shapes or default_tiles(packed, heads, dropout)
    launch, seen, key = (
        _Launch(packed, lse, heads, span),
        packed[: span.end],
        dropout_argument(dropout),
    )
    d_packed = packed.new_empty(span.rows, heads.width)
    launch(
        *(_query_gradient, heads.queries, by_query.queries, by_query),
        *(launch.operand(seen, by_query.queries), launch.operand(seen, by_query.keys)),
        *(launch.operand(t, by_query.queries) for t in (forward[0], d_out[: span.end], d_packed)),
        *(lse, delta, span.start, key),
    )

    # Summing a group inside the kernel saves a pass, but only many KV heads leave enough programs to fill the card.
    grouped = heads.queries > heads.kv_count
    whole = grouped and heads.kv_count * span.rows >= 6 * by_key.keys * cards.of(packed.device).sms
    apart = grouped and not whole
    target = packed.new_empty(span.rows, 2 * heads.queries * heads.size) if apart else d_packed
    fits = (
        launch.size * by_key.keys < 4096 * by_key.warps
    )  # Else the two sums would take all of a thread's registers.
    for wanted in ("both",) if fits else ("keys", "values"):
        launch(
            *(_key_gradient, heads.kv_count if whole else heads.queries, by_key.keys, by_key),
            *(
                launch.operand(packed[: span.reach], by_key.queries),
                launch.operand(seen, by_key.keys),
            ),
            *(
                launch.operand(d_out[: span.reach], by_key.queries),
                launch.operand(target, by_key.keys),
            ),
            *(lse, delta, span.stop, key, 0 if apart else heads.queries, span.reach),
            last=(whole, wanted),
        )
    if apart:
        _sum_groups[cards.ceil_div(span.rows, 16), 2 * heads.kv_count](
            *(operand(heads.view(t).transpose(0, 1), [], False) for t in (target, d_packed)),
            *(heads.queries, heads.kv_count, heads.group, heads.phase, launch.size, 16),
        )
    return d_packed
