"""attention.py's interface in torch: the reference, and SDPA for the plain causal case.

On Hopper SDPA is cuDNN. Shapes are as in attention.py, but `lse` is to base e.
"""

from collections.abc import Iterator
from itertools import chain
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .heads import HeadLayout, Span, kv_gradient_sums, round_kv_gradient
from .randomness import Dropout, dropout_factors

BLOCK = 128  # queries at a time
LARGEST_SDPA_HEAD = 256  # of cuDNN and FlashAttention


def _row_blocks(begin: int, end: int) -> Iterator[slice]:
    for row in range(begin, end, BLOCK):
        yield slice(row, min(row + BLOCK, end))


def _qkv_by_head(packed: Tensor, kv: Tensor, heads: HeadLayout) -> list[Tensor]:
    """fp32 [H, rows, D] queries, and [H, keys, D] keys and values, repeated for each query head."""
    k, v = heads.split_kv(kv)
    if heads.tail_size:
        k = torch.cat([k, heads.key_tail(kv).expand(-1, heads.kv_count, -1)], 2)
    index = heads.kv_index(packed.device)
    q = heads.queries_of(packed)
    return [t.transpose(0, 1).float() for t in (q, k[:, index], v[:, index])]


def _from(first: int, rows: slice) -> slice:
    """The batch's rows, counted from its row `first`."""
    return slice(rows.start - first, rows.stop - first)


def _keys_seen(span: Span, rows: slice, end: int) -> Tensor:
    """The keys before `end` that any of these rows may see, in order."""
    device = span.start.device
    own_first = int(span.start[rows.start])
    keys = torch.arange(min(own_first, end), end, device=device)
    if span.prompts is None:
        return keys
    firsts = span.prompts.first[rows]
    first = min(int(firsts.min()), end)
    prompts_end = int(span.prompts.end[rows].where(firsts < own_first, first).max())
    in_prompts = torch.arange(first, max(min(prompts_end, own_first, end), first), device=device)
    return torch.cat([in_prompts, keys])


def _scores(
    q: Tensor,
    k: Tensor,
    heads: HeadLayout,
    span: Span,
    rows: slice,
    keys: Tensor,
    dropout: Dropout | None,
) -> tuple[Tensor, Tensor | float, Tensor | float]:
    """The masked [H, rows, keys] scores, their derivative by q . k, and dropout's factors."""
    row = torch.arange(rows.start, rows.stop, device=q.device)[:, None]
    scores = q @ k.mT * heads.scale
    slope: Tensor | float = heads.scale
    if heads.cap:
        tanh = (scores / heads.cap).tanh()
        scores = tanh * heads.cap
        slope = (1 - tanh.square()) * heads.scale
    unseen = (keys > row) | (keys < span.start[rows, None])
    if span.prompts is not None:
        unseen &= (keys < span.prompts.first[rows, None]) | (keys >= span.prompts.end[rows, None])
    scores = scores.masked_fill(unseen, -torch.inf)
    if dropout is None:
        return scores, slope, 1.0
    head = heads.first + torch.arange(heads.queries, device=q.device)[:, None, None]
    return scores, slope, dropout_factors(dropout, row, row - keys, head)


def chunk_attention_fwd_reference(
    packed: Tensor,
    kv: Tensor,
    heads: HeadLayout,
    span: Span,
    dropout: Dropout | None = None,
    sinks: Tensor | None = None,
) -> tuple[Tensor, Any]:
    outs = []
    lse = []
    for rows in _row_blocks(span.begin, span.end):
        keys = _keys_seen(span, rows, rows.stop)
        q, k, v = _qkv_by_head(packed[_from(span.begin, rows)], kv[: span.end][keys], heads)
        scores, _, factors = _scores(q, k, heads, span, rows, keys, dropout)
        if sinks is not None:
            scores = torch.cat([scores, sinks.float()[:, None, None].expand(-1, q.shape[1], 1)], 2)
        lse.append(scores.logsumexp(-1))
        out = (scores.softmax(-1)[..., : k.shape[1]] * factors) @ v
        outs.append(out.transpose(0, 1).flatten(1))
    return torch.cat(outs).to(packed.dtype), torch.cat(lse, 1)


def attention_fwd_reference(
    packed: Tensor,
    lse: Tensor,
    heads: HeadLayout,
    span: Span,
    dropout: Dropout | None = None,
    sinks: Tensor | None = None,
) -> tuple[Tensor, Any]:
    own = slice(span.begin, span.end)
    out, own_lse = chunk_attention_fwd_reference(packed[own], packed, heads, span, dropout, sinks)
    lse[:, own] = own_lse
    return out, None


def _delta(
    out: Tensor,
    d_out: Tensor,
    lse: Tensor,
    heads: HeadLayout,
    sinks: Tensor | None,
    sink_terms: Tensor | None,
) -> Tensor:
    """A span's [H, S] delta. It also writes any `sink_terms`."""
    delta = heads.view_output(out.float() * d_out).sum(-1)
    if sinks is not None and sink_terms is not None:
        sink_terms.copy_(-(sinks.float() - lse.T).exp() * delta)
    return delta.T


def _gradients(
    packed: Tensor,
    kv: Tensor,
    lse: Tensor,
    d_out: Tensor,
    delta: Tensor,
    kv_sums: Tensor,
    heads: HeadLayout,
    span: Span,
    dropout: Dropout | None,
) -> Tensor:
    """The gradient of the span's `packed`, from the queries up to `span.reach`.

    They add to `kv_sums`. That and `kv` begin with the batch, and the others with the span.
    """
    d_packed = packed.new_empty(span.rows, heads.width)
    d_queries = heads.queries_of(d_packed)
    index = heads.kv_index(packed.device)
    for rows in chain(_row_blocks(span.begin, span.end), _row_blocks(span.end, span.reach)):
        keys = _keys_seen(span, rows, min(rows.stop, span.end))
        if not len(keys):
            continue
        own = _from(span.begin, rows)
        q, k, v = _qkv_by_head(packed[own], kv[: span.end][keys], heads)
        scores, slope, factors = _scores(q, k, heads, span, rows, keys, dropout)
        p = (scores - lse[:, own, None]).exp()
        do = heads.view_output(d_out[own]).transpose(0, 1).float()
        ds = p * (do @ v.mT * factors - delta[:, own, None]) * slope
        if rows.stop <= span.end:
            d_queries[own] = (ds @ k).transpose(0, 1)
        by_query_head = torch.cat([ds.mT @ q, (p * factors).mT @ do], 2)
        kv_sums[keys] = kv_sums[keys].index_add_(1, index, by_query_head.transpose(0, 1))
    round_kv_gradient(kv_sums[span.begin : span.end], d_packed, heads)
    return d_packed


def chunk_attention_bwd_reference(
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
    out, lse = forward
    delta = _delta(out, d_out, lse, heads, sinks, sink_terms)
    alone = span._replace(reach=span.end)
    return _gradients(packed, kv, lse, d_out, delta, kv_sums, heads, alone, dropout)


def attention_bwd_reference(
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
) -> Tensor:
    out, _ = forward
    own = slice(span.begin, span.end)
    delta[:, own] = _delta(out, d_out[own], lse[:, own], heads, sinks, sink_terms)
    onwards = slice(span.begin, span.reach)
    return _gradients(
        packed[onwards],
        packed,
        lse[:, onwards],
        d_out[onwards],
        delta[:, onwards],
        kv_gradient_sums(packed[: span.end], heads),
        heads,
        span,
        dropout,
    )


def suits_sdpa(
    heads: HeadLayout,
    span: Span,
    dropout: Dropout | None,
    sinks: Tensor | None = None,
) -> bool:
    """Whether SDPA can make this call with a fused kernel.

    It knows only whole causal sequences, equal groups and whole keys. It has no soft cap and no
    sinks, and draws its own dropout masks.
    """
    whole_sequences = span.plain and span.sequences > 0 and span.prompts is None
    equal_groups = heads.kv_count == 1 or heads.queries == heads.kv_count * heads.group
    plain_heads = heads.size == heads.output_size <= LARGEST_SDPA_HEAD and not heads.tail_size
    plain_softmax = dropout is None and heads.cap is None and sinks is None
    return whole_sequences and equal_groups and plain_heads and plain_softmax


def _to_sdpa(rows: Tensor, span: Span) -> Tensor:
    """[S, heads, D] as [sequences, heads, length, D]."""
    return rows.unflatten(0, (span.sequences, -1)).transpose(1, 2)


def _from_sdpa(by_sequence: Tensor, span: Span) -> Tensor:
    """[sequences, heads, length, D] as [S, heads * D]."""
    return by_sequence.transpose(1, 2).reshape(span.rows, -1)


def sdpa_fwd(packed: Tensor, heads: HeadLayout, span: Span) -> tuple[Tensor, Any]:
    """The span's [S, H * D] output, and autograd's graph of it."""
    # `.data`: autograd must not mind that other chunks write their own rows of the buffer later.
    own = packed.data[span.begin : span.end]
    leaves = [_to_sdpa(t, span).detach().requires_grad_() for t in heads.split(own)]
    q, k, v = leaves
    with torch.enable_grad():
        out = F.scaled_dot_product_attention(
            q,
            k,
            v,
            is_causal=True,
            scale=heads.scale,
            enable_gqa=heads.kv_count < heads.queries,
        )
    return _from_sdpa(out.detach(), span), (out, leaves)


def sdpa_bwd(forward: tuple[Tensor, Any], d_out: Tensor, heads: HeadLayout, span: Span) -> Tensor:
    """The gradient of the span's rows of `packed`, given what `sdpa_fwd` returned."""
    out, leaves = forward[1]
    own_d_out = _to_sdpa(heads.view(d_out[span.begin : span.end]), span)
    gradients = torch.autograd.grad(out, leaves, own_d_out)
    return torch.cat([_from_sdpa(gradient, span) for gradient in gradients], 1)
