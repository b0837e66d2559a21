"""Flash attention over the packed QKV buffer. Its reference is in attention_reference.py.

The `chunk_attention` launchers are for batches that are too long to hold whole. Only the keys and
values then have T rows, and all else has the span's S. Each span's queries add their part to fp32
sums of the keys' and values' gradients. Each element belongs to one program, so those bits repeat
too.

Shapes:
    T       the batch's rows, and S those of the span
    H, KV   this rank's query heads and KV heads
    D, DV   the size of a query or a key, and that of a value. As a kernel's constants they are
            padded, and D is without the keys' TAIL.
    BM, BN  a tile's queries and keys, which begin at rows m and n
    lse     fp32 [H, T]: each row's log-sum-exp of scores, here to base 2
    delta   fp32 [H, T]: each row's out . d_out
"""

from typing import Any

import torch
from torch import Tensor

from . import cards
from .attention_kernels import (
    attention_bwd_dkdv_kernel,
    attention_bwd_dq_kernel,
    attention_bwd_sum_groups_kernel,
    attention_fwd_kernel,
)
from .attention_operands import head_operand, padded_size, tile_width
from .attention_tiles import AttentionTile, AttentionTiles, default_tiles, takes_tma
from .heads import HeadLayout, Span, round_kv_gradient, row_statistics
from .randomness import Dropout, dropout_argument


class _AttentionLaunch:
    """One kernel's launch with one tile."""

    def __init__(
        self,
        packed: Tensor,
        lse: Tensor,
        heads: HeadLayout,
        span: Span,
        tile: AttentionTile,
    ) -> None:
        self.heads = heads
        self.span = span
        self.tile = tile
        self.lse = lse
        self.key_size = padded_size(heads.size - heads.tail_size)
        self.tail_size = tile_width(heads.tail_size)
        self.value_size = padded_size(heads.output_size)
        self.tma = not tile.step and takes_tma(packed, heads)
        self.options = {"num_warps": tile.warps, "num_stages": tile.stages}

    def query_operands(self, queries: Tensor) -> tuple[Any, Any]:
        """Those of [rows, H, D] without the columns that meet the keys' tail, and of those."""
        tail_size = self.heads.tail_size
        tails = None
        if tail_size:
            queries, tails = queries.split([self.heads.size - tail_size, tail_size], 2)
        return (
            head_operand(queries, self.tile.queries, self.key_size, self.tma),
            head_operand(tails, self.tile.queries, self.tail_size, self.tma),
        )

    def kv_operands(self, keys: Tensor, tails: Tensor | None, values: Tensor) -> tuple[Any, ...]:
        return (
            head_operand(keys, self.tile.keys, self.key_size, self.tma),
            head_operand(tails, self.tile.keys, self.tail_size, self.tma),
            head_operand(values, self.tile.keys, self.value_size, self.tma),
        )

    def output_operand(self, matrix: Tensor) -> Any:
        view = self.heads.view_output(matrix)
        return head_operand(view, self.tile.queries, self.value_size, self.tma)

    def inputs(self, packed: Tensor, kv: Tensor) -> tuple[Any, ...]:
        """The kernels' arguments from `queries` to `values`. No keys after the span are read."""
        heads = self.heads
        seen = kv[: self.span.end]
        keys, values = heads.split_kv(seen)
        tail = heads.key_tail(seen) if heads.tail_size else None
        return *self.query_operands(heads.queries_of(packed)), *self.kv_operands(keys, tail, values)

    def query_mask(self) -> tuple[Any, ...]:
        """The arguments that say which keys a query sees."""
        prompts = self.span.prompts
        return self.span.start, None if prompts is None else (prompts.first, prompts.end)

    def key_mask(self) -> tuple[Any, ...]:
        """The arguments that say which queries see a key."""
        prompts = self.span.prompts
        first_keys = prompts.first if prompts is not None and prompts.windowed else None
        return self.span.stop, first_keys, prompts is not None

    def wanted_gradients(self) -> list[str]:
        """WANTED, for each launch of the keys' kernel. Two large sums leave too few registers."""
        columns = self.key_size + self.tail_size + self.value_size
        both_fit = columns * self.tile.keys <= 5120 * self.tile.warps
        return ["both"] if both_fit else ["keys", "values"]

    def grid(self, grid_heads: int, block_rows: int) -> tuple[int]:
        return (grid_heads * cards.ceil_div(self.span.rows, block_rows),)

    def shared_arguments(self, block_rows: int) -> tuple[Any, ...]:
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
            self.lse.stride(0),
            sequences,
            heads.queries,
            heads.kv_count,
            heads.group,
            heads.first,
            scale,
            tanh_scale,
            self.key_size,
            self.tail_size,
            self.value_size,
            self.tile.step,
            self.tma,
            self.tile.queries,
            self.tile.keys,
        )

    def forward(
        self,
        packed: Tensor,
        kv: Tensor,
        dropout: Dropout | None,
        sinks: Tensor | None,
        chunk: bool,
    ) -> Tensor:
        """Launches the forward kernel, and returns the span's output."""
        out = packed.new_empty(self.span.rows, self.heads.output_width)
        attention_fwd_kernel[self.grid(self.heads.queries, self.tile.queries)](
            *self.inputs(packed, kv),
            self.output_operand(out),
            sinks,
            self.lse,
            *self.query_mask(),
            dropout_argument(dropout),
            chunk,
            *self.shared_arguments(self.tile.queries),
            **self.options,
        )
        return out

    def query_gradient(
        self,
        packed: Tensor,
        kv: Tensor,
        out: Tensor,
        d_out: Tensor,
        delta: Tensor,
        dropout: Dropout | None,
        sinks: Tensor | None,
        sink_terms: Tensor | None,
        chunk: bool,
    ) -> Tensor:
        """Launches the queries' kernel. Returns the span's `d_packed`, with only those filled."""
        d_packed = packed.new_empty(self.span.rows, self.heads.width)
        attention_bwd_dq_kernel[self.grid(self.heads.queries, self.tile.queries)](
            *self.inputs(packed, kv),
            self.output_operand(out),
            self.output_operand(d_out),
            *self.query_operands(self.heads.queries_of(d_packed)),
            sinks,
            sink_terms,
            self.lse,
            delta,
            *self.query_mask(),
            dropout_argument(dropout),
            chunk,
            *self.shared_arguments(self.tile.queries),
            **self.options,
        )
        return d_packed


def attention_fwd(
    packed: Tensor,
    lse: Tensor,
    heads: HeadLayout,
    span: Span,
    dropout: Dropout | None = None,
    sinks: Tensor | None = None,
    tiles: AttentionTiles | None = None,
) -> tuple[Tensor, Any]:
    """The span's [S, H * DV] output from `packed`. It saves nothing but `lse`."""
    tile = (tiles or default_tiles(packed, heads, dropout)).forward
    launch = _AttentionLaunch(packed, lse, heads, span, tile)
    return launch.forward(packed[: span.end], packed, dropout, sinks, chunk=False), None


def attention_bwd(
    packed: Tensor,
    lse: Tensor,
    forward: tuple[Tensor, Any],
    d_out: Tensor,
    delta: Tensor,
    heads: HeadLayout,
    span: Span,
    dropout: Dropout | None = None,
    sinks: Tensor | None = None,
    sink_terms: Tensor | None = None,
    tiles: AttentionTiles | None = None,
) -> Tensor:
    """The gradient of the span's rows of `packed`, from d_out [T, H * DV]."""
    tiles = tiles or default_tiles(packed, heads, dropout)
    out, _ = forward

    # 1. The queries' gradient, the sinks', and the span's delta.
    d_packed = _AttentionLaunch(packed, lse, heads, span, tiles.dq).query_gradient(
        packed[: span.end],
        packed,
        out,
        d_out[: span.end],
        delta,
        dropout,
        sinks,
        sink_terms,
        chunk=False,
    )
    d_keys, d_values = heads.split_kv(d_packed)

    # 2. The keys' and the values'. Summing a group inside the kernel saves a pass, but only many
    # KV heads leave enough programs to fill the card.
    tile = tiles.dkdv
    launch = _AttentionLaunch(packed, lse, heads, span, tile)
    grouped = heads.queries > heads.kv_count
    fills_card = heads.kv_count * span.rows >= 6 * tile.keys * cards.of(packed.device).sms
    whole_group = grouped and fills_card
    sums_later = grouped and not fills_card
    grid_heads = heads.kv_count if whole_group else heads.queries
    key_parts = d_keys
    value_parts = d_values
    if sums_later:
        key_parts = packed.new_empty(span.rows, grid_heads, d_keys.shape[2])
        value_parts = packed.new_empty(span.rows, grid_heads, heads.output_size)
    tail_parts = None
    if heads.tail_size:
        tail_parts = packed.new_empty(span.rows, grid_heads, heads.tail_size)
    for wanted in launch.wanted_gradients():
        attention_bwd_dkdv_kernel[launch.grid(grid_heads, tile.keys)](
            *launch.inputs(packed[: span.reach], packed),
            launch.output_operand(d_out[: span.reach]),
            *launch.kv_operands(key_parts, tail_parts, value_parts),
            lse,
            delta,
            *launch.key_mask(),
            dropout_argument(dropout),
            span.reach,
            None,
            *launch.shared_arguments(tile.keys),
            whole_group,
            wanted,
            **launch.options,
        )

    # 3. The sums over heads that are still to do: over each group, and for the tail over all.
    if sums_later:
        block_rows = 16
        width = tile_width(max(heads.size, heads.output_size))
        views = key_parts, value_parts, d_keys, d_values
        attention_bwd_sum_groups_kernel[cards.ceil_div(span.rows, block_rows), heads.kv_count, 2](
            *[head_operand(view, block_rows, width, tma=False) for view in views],
            heads.queries,
            heads.group,
            heads.group_offset,
            width,
            block_rows,
        )
    if tail_parts is not None:
        torch.sum(tail_parts, 1, keepdim=True, out=heads.key_tail(d_packed))
    return d_packed


def chunk_attention_fwd(
    packed: Tensor,
    kv: Tensor,
    heads: HeadLayout,
    span: Span,
    dropout: Dropout | None = None,
    sinks: Tensor | None = None,
    tiles: AttentionTiles | None = None,
) -> tuple[Tensor, Any]:
    """The span's [S, H * DV] output, from its own `packed` rows and the batch's `kv`.

    Its `lse` and the tiles are for the backward pass.
    """
    tiles = tiles or default_tiles(packed, heads, dropout)
    lse = row_statistics(packed, heads)
    launch = _AttentionLaunch(packed, lse, heads, span, tiles.forward)
    return launch.forward(packed, kv, dropout, sinks, chunk=True), (lse, tiles)


def chunk_attention_bwd(
    packed: Tensor,
    kv: Tensor,
    forward: tuple[Tensor, Any],
    d_out: Tensor,
    kv_sums: Tensor,
    heads: HeadLayout,
    span: Span,
    dropout: Dropout | None = None,
    sinks: Tensor | None = None,
    sink_terms: Tensor | None = None,
) -> Tensor:
    """The gradient of the span's `packed`, once all later spans have added to `kv_sums`."""
    out, (lse, tiles) = forward
    delta = row_statistics(packed, heads)

    # 1. The queries' gradient, the sinks', and delta.
    d_packed = _AttentionLaunch(packed, lse, heads, span, tiles.dq).query_gradient(
        packed,
        kv,
        out,
        d_out,
        delta,
        dropout,
        sinks,
        sink_terms,
        chunk=True,
    )

    # 2. These queries' part of the gradient of every key and value so far.
    tile = tiles.dkdv
    launch = _AttentionLaunch(packed, lse, heads, span._replace(begin=0), tile)
    keys, tails, values = heads.split_kv_sums(kv_sums[: span.end])
    sums = keys, tails if heads.tail_size else None, values
    for wanted in launch.wanted_gradients():
        attention_bwd_dkdv_kernel[launch.grid(heads.kv_count, tile.keys)](
            *launch.inputs(packed, kv),
            launch.output_operand(d_out),
            *[head_operand(view, tile.keys, 0, tma=False) for view in sums],
            lse,
            delta,
            *launch.key_mask(),
            dropout_argument(dropout),
            span.end,
            span.begin,
            *launch.shared_arguments(tile.keys),
            heads.queries > heads.kv_count,
            wanted,
            **launch.options,
        )

    # 3. No earlier query sees the span's own keys, so theirs is now complete.
    round_kv_gradient(kv_sums[span.begin : span.end], d_packed, heads)
    return d_packed
