"""rotary.py's interface in torch, with the same shapes."""

import torch
from torch import Tensor

from .heads import HeadLayout
from .rotary import CosSin, HeadNorm, split_weight_sums, sum_over_heads


def _queries_and_keys(packed: Tensor, heads: HeadLayout) -> Tensor:
    """A [T, QK, D] view."""
    return heads.view(packed)[:, : heads.queries + heads.kv_count]


def _rotate(qk: Tensor, angles: CosSin | None, backward: bool) -> Tensor:
    """[T, QK, D] rotated, or rotated back, in fp32."""
    if angles is None:
        return qk.float()
    cos, sin = angles.table[:, None].chunk(2, -1)
    if backward:
        sin = -sin
    width = angles.table.shape[1]
    rotating = qk[..., :width].float()
    if angles.interleaved:
        x = rotating[..., ::2]
        y = rotating[..., 1::2]
    else:
        x, y = rotating.chunk(2, -1)
    pair_dim = -1 if angles.interleaved else -2
    rotated = torch.stack([x * cos - y * sin, y * cos + x * sin], pair_dim)
    return torch.cat([rotated.flatten(-2), qk[..., width:]], -1)


def _gains(heads: HeadLayout, norm: HeadNorm) -> Tensor:
    """Each head's fp32 gain, as [QK, D]."""
    of_queries = norm.query_weight.view(-1, heads.size).expand(heads.queries, -1)
    of_keys = norm.key_weight.view(-1, heads.size).expand(heads.kv_count, -1)
    return torch.cat([of_queries, of_keys]).float() + norm.offset


def _means(values: Tensor, totals: Tensor | None, heads: HeadLayout, norm: HeadNorm) -> Tensor:
    """The [T, QK, 1] means of each head's values, or of all heads' if their totals are given."""
    if totals is None or norm.widths is None:
        return values.mean(-1, keepdim=True)
    query_width, key_width = norm.widths
    of_queries = (totals[0] / query_width)[:, None, None].expand(-1, heads.queries, 1)
    of_keys = (totals[1] / key_width)[:, None, None].expand(-1, heads.kv_count, 1)
    return torch.cat([of_queries, of_keys], 1)


def _normalise(heads: HeadLayout, norm: HeadNorm) -> tuple[Tensor, Tensor]:
    """The norm's [T, QK, D] result before its gain, and the reciprocal RMS that gave it."""
    raw = heads.view(norm.raw).float()
    rstd = torch.rsqrt(_means(raw.square(), norm.squares, heads, norm) + norm.eps)
    return raw * rstd, rstd


def qk_norm_sums_reference(
    packed: Tensor,
    angles: CosSin | None,
    heads: HeadLayout,
    norm: HeadNorm,
    backward: bool = False,
) -> Tensor:
    qk = _queries_and_keys(packed, heads)
    if backward:
        wdy = _rotate(qk, angles, backward=True) * _gains(heads, norm)
        x_hat, _ = _normalise(heads, norm)
        return sum_over_heads((wdy * x_hat).sum(-1).T, heads)
    squares = qk.float().square().sum(-1).T
    if heads.group_offset:  # The first key head counts in another rank.
        squares[heads.queries] = 0
    return sum_over_heads(squares, heads)


def apply_rotary_reference(
    packed: Tensor,
    angles: CosSin | None,
    heads: HeadLayout,
    norm: HeadNorm | None = None,
    backward: bool = False,
) -> tuple[Tensor, ...] | None:
    qk = _queries_and_keys(packed, heads)
    if norm is None:
        qk.copy_(_rotate(qk, angles, backward))
        return None
    if not backward:
        heads.view(norm.raw).copy_(qk)
        normed = _normalise(heads, norm)[0] * _gains(heads, norm)
        qk.copy_(_rotate(normed, angles, backward=False))
        return None

    x_hat, rstd = _normalise(heads, norm)
    dy = _rotate(qk, angles, backward=True)
    wdy = dy * _gains(heads, norm)
    sums = (dy * x_hat).sum(0)
    mean_dots = _means(wdy * x_hat, norm.dots, heads, norm)
    if norm.widths and heads.group_offset:  # The first key head counts in another rank.
        mean_dots[:, heads.queries] = 0
    qk.copy_((wdy - x_hat * mean_dots) * rstd)
    return split_weight_sums(sums.unsqueeze(0 if norm.widths else 1), heads, norm)
