"""attention.py's interface in torch: the twin, and SDPA (cuDNN on Hopper) for the plain causal case."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .heads import HeadLayout, Span
from .randomness import Dropout, dropout_factors

BLOCK = 128


def _blocks(begin: int, end: int) -> Iterator[slice]:
    return (slice(row, min(row + BLOCK, end)) for row in range(begin, end, BLOCK))


def _by_head(packed: Tensor, heads: HeadLayout, rows: slice, keys: slice) -> list[Tensor]:
    """fp32 [heads, rows, size] queries, and keys and values repeated for each query head."""
    q, k, v = heads.split(packed)
    index = heads.kv_index(packed.device)
    return [t.transpose(0, 1).float() for t in (q[rows], k[keys][:, index], v[keys][:, index])]


def _scores(
    q: Tensor,
    k: Tensor,
    heads: HeadLayout,
    span: Span,
    rows: slice,
    keys: slice,
    dropout: Dropout | None,
) -> tuple[Tensor, Tensor | float, Tensor | float]:
    """Masked scores, their slope by the products, and dropout's factors."""
    row = torch.arange(rows.start, rows.stop, device=q.device)[:, None]
    column = torch.arange(keys.start, keys.stop, device=q.device)
    scores = q @ k.mT * heads.scale
    slope: Tensor | float = heads.scale
    if heads.cap:
        squashed = (scores / heads.cap).tanh()
        scores, slope = squashed * heads.cap, (1 - squashed.square()) * heads.scale
    scores = scores.masked_fill((column > row) | (column < span.start[rows, None]), -torch.inf)
    if dropout is None:
        return scores, slope, 1.0
    head = heads.first + torch.arange(heads.queries, device=q.device)[:, None, None]
    return scores, slope, dropout_factors(dropout, row, row - column, head)


def attention_fwd_reference(
    packed: Tensor, lse: Tensor, heads: HeadLayout, span: Span, dropout: Dropout | None = None
) -> tuple[Tensor, Any]:
    outs = []
    for rows in _blocks(span.begin, span.end):
        keys = slice(int(span.start[rows.start]), rows.stop)
        q, k, v = _by_head(packed, heads, rows, keys)
        scores, _, factors = _scores(q, k, heads, span, rows, keys, dropout)
        lse[:, rows] = scores.logsumexp(-1)
        outs.append(((scores.softmax(-1) * factors) @ v).transpose(0, 1).flatten(1))
    return torch.cat(outs).to(packed.dtype), None


def attention_bwd_reference(
    packed: Tensor,
    lse: Tensor,
    forward: tuple[Tensor, Any],
    d_out: Tensor,
    delta: Tensor,
    heads: HeadLayout,
    span: Span,
    dropout: Dropout | None = None,
) -> Tensor:
    own = slice(span.begin, span.end)
    delta[:, own] = heads.view(forward[0].float() * d_out[own]).sum(-1).T
    d_packed = packed.new_zeros(span.reach, heads.width, dtype=torch.float32)
    dq, dk, dv = heads.split(d_packed)
    index = heads.kv_index(packed.device)
    for rows in (*_blocks(span.begin, span.end), *_blocks(span.end, span.reach)):
        keys = slice(int(span.start[rows.start]), min(rows.stop, span.end))
        if keys.start >= keys.stop:
            break
        q, k, v = _by_head(packed, heads, rows, keys)
        scores, slope, factors = _scores(q, k, heads, span, rows, keys, dropout)
        p, do = (scores - lse[:, rows, None]).exp(), heads.view(d_out[rows]).transpose(0, 1).float()
        ds = p * (do @ v.mT * factors - delta[:, rows, None]) * slope
        dq[rows] = (ds @ k).transpose(0, 1)
        dk[keys].index_add_(1, index, (ds.mT @ q).transpose(0, 1))
        dv[keys].index_add_(1, index, ((p * factors).mT @ do).transpose(0, 1))
    return d_packed[own].to(packed.dtype)


def suits_sdpa(heads: HeadLayout, span: Span, dropout: Dropout | None) -> bool:
    """SDPA knows only whole causal sequences and equal groups, has no soft cap, and draws its own dropout masks."""
    even = heads.kv_count == 1 or heads.queries == heads.kv_count * heads.group
    return span.plain and span.sequences > 0 and even and dropout is None and heads.cap is None


def _by_sequence(rows: Tensor, span: Span) -> Tensor:
    return rows.unflatten(0, (span.sequences, -1)).transpose(1, 2)


def sdpa_fwd(packed: Tensor, heads: HeadLayout, span: Span) -> tuple[Tensor, Any]:
    # `.data`: autograd must not mind that other chunks write their own rows of the buffer later.
    leaves = [
        _by_sequence(t, span).detach().requires_grad_()
        for t in heads.split(packed.data[span.begin : span.end])
    ]
    with torch.enable_grad():
        q, k, v = leaves
        out = F.scaled_dot_product_attention(
            q, k, v, is_causal=True, scale=heads.scale, enable_gqa=heads.kv_count < heads.queries
        )
    return out.detach().transpose(1, 2).reshape(span.rows, -1), (out, leaves)


def sdpa_bwd(forward: tuple[Tensor, Any], d_out: Tensor, heads: HeadLayout, span: Span) -> Tensor:
    out, leaves = forward[1]
    gradients = torch.autograd.grad(
        out, leaves, _by_sequence(heads.view(d_out[span.begin : span.end]), span)
    )
    return torch.cat([g.transpose(1, 2).reshape(span.rows, -1) for g in gradients], 1)
