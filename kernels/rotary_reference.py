"""rotary.py's interface in torch, with the same shapes."""

import torch
from torch import Tensor

from .heads import HeadLayout
from .rotary import CosSin, HeadNorm, ValueStep, split_weight_sums, sum_over_heads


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


def _values_fwd(packed: Tensor, heads: HeadLayout, step: ValueStep) -> None:
    _, keys, values = heads.split(packed)
    result = (keys if step.from_keys else values).float()
    if step.rstd is not None and step.eps is not None:
        step.rstd.copy_(torch.rsqrt(result.square().mean(-1) + step.eps))
        result = result * step.rstd[..., None]
    values.copy_(result)


def _values_bwd(d_packed: Tensor, heads: HeadLayout, step: ValueStep) -> None:
    _, d_keys, d_values = heads.split(d_packed)
    gradient = d_values.float()
    if step.rstd is not None and step.packed is not None:
        normed = heads.split(step.packed)[2].float()
        mean_dots = (gradient * normed).mean(-1, keepdim=True)
        gradient = (gradient - normed * mean_dots) * step.rstd[..., None]
    if step.from_keys:
        d_keys.add_(gradient)
    else:
        d_values.copy_(gradient)


def apply_rotary_reference(
    packed: Tensor,
    angles: CosSin | None,
    heads: HeadLayout,
    norm: HeadNorm | None = None,
    backward: bool = False,
    values: ValueStep | None = None,
) -> tuple[Tensor, ...] | None:
    if heads.tail_size:
        queries, _, _ = heads.split(packed)
        for tails in queries[..., -heads.tail_size :], heads.key_tail(packed):
            tails.copy_(_rotate(tails, angles, backward))
        return None
    if values is not None and not backward:
        _values_fwd(packed, heads, values)
    sums = _norm_and_rotate(packed, angles, heads, norm, backward)
    if values is not None and backward:
        _values_bwd(packed, heads, values)
    return sums


def _norm_and_rotate(
    packed: Tensor,
    angles: CosSin | None,
    heads: HeadLayout,
    norm: HeadNorm | None,
    backward: bool,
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
