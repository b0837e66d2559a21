"""The softmax and cross-entropy over one block of the vocabulary.

z is logits * scale, or under a soft cap tanh(logits * tanh_scale) * scale. A target outside the
block, or negative, matches no column. Past a `limit`, as in limits.py, the stats are zeros.

Shapes:
    T      rows
    V      the block's columns
    stats  fp32 [3, T], or with `details` [7, T]. For each row of z:
             0  the log-sum-exp
             1  the target's z, or 0
             2  the mean of z under the softmax
             3  the largest z
             4  whether the target is the first column to reach it
             5  the sum of z
             6  the log-sum-exp of 2z
"""

from typing import NamedTuple, Self

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import cards
from .activations import tanh
from .launch import Kernel
from .limits import copy_below, is_past, zeros_past

BLOCK = 4096
Entropy = tuple[Tensor, Tensor]  # fp32 [T] each: the rows' entropy, and its gradient


class LogitScale(NamedTuple):
    """What makes z of a model's logits."""

    scale: float
    tanh_scale: float | None = None

    @classmethod
    def of(cls, scale: float, cap: float | None, temperature: float = 1.0) -> Self:
        """For logits that are scaled, then capped, and then divided by the temperature."""
        return cls((cap or scale) / temperature, scale / cap if cap else None)


@triton.jit
def load_logits(ptrs: tl.tensor, mask: tl.tensor, tanh_scale: tl.tensor) -> tl.tensor:
    """z / scale, in fp32."""
    x = tl.load(ptrs, mask, 0.0).to(tl.float32)
    return x if tanh_scale is None else tanh(x * tanh_scale)


@Kernel
@triton.jit
def _cross_entropy_fwd_kernel(
    logits: tl.tensor,  # [T, V]
    targets: tl.tensor,  # [T]
    stats: tl.tensor,  # fp32 [3 or 7, T], written
    V: tl.tensor,
    stride: tl.tensor,
    scale: tl.tensor,
    tanh_scale: tl.tensor,
    limit: tl.tensor,
    DETAILS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program takes one row, by online softmax."""
    row = tl.program_id(0)
    T = tl.num_programs(0)
    if is_past(row, limit):
        for i in tl.static_range(7 if DETAILS else 3):
            tl.store(stats + i * T + row, 0.0)
        return
    logits += row.to(tl.int64) * stride
    z_max = tl.full((), -1e30, tl.float32)
    argmax = tl.zeros((), tl.int32)
    sum_e = tl.zeros((), tl.float32)  # e is exp(z - z_max)
    sum_ez = tl.zeros((), tl.float32)
    sum_z = tl.zeros((), tl.float32)
    sum_ee = tl.zeros((), tl.float32)
    for first in range(0, V, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        z = load_logits(logits + columns, columns < V, tanh_scale) * scale
        masked = tl.where(columns < V, z, -float("inf"))
        new_max = tl.maximum(z_max, tl.max(masked))
        rescale = tl.exp(z_max - new_max)
        e = tl.exp(masked - new_max)
        sum_e = sum_e * rescale + tl.sum(e)
        sum_ez = sum_ez * rescale + tl.sum(e * z)
        if DETAILS:
            rose = new_max > z_max
            argmax = tl.where(rose, tl.min(tl.where(masked == new_max, columns, V)), argmax)
            sum_z = sum_z + tl.sum(z)
            sum_ee = sum_ee * rescale * rescale + tl.sum(e * e)
        z_max = new_max

    target = tl.load(targets + row)
    target_z = load_logits(logits + target, (target >= 0) & (target < V), tanh_scale) * scale
    tl.store(stats + row, z_max + tl.log(sum_e))
    tl.store(stats + T + row, target_z)
    tl.store(stats + 2 * T + row, sum_ez / sum_e)
    if DETAILS:
        tl.store(stats + 3 * T + row, z_max)
        tl.store(stats + 4 * T + row, tl.where(argmax == target, 1.0, 0.0))
        tl.store(stats + 5 * T + row, sum_z)
        tl.store(stats + 6 * T + row, 2 * z_max + tl.log(sum_ee))


@Kernel
@triton.jit
def _cross_entropy_bwd_kernel(
    logits: tl.tensor,  # [T, V], overwritten
    targets: tl.tensor,  # [T]
    lse: tl.tensor,  # fp32 [T]
    weights: tl.tensor,  # fp32 [T]
    entropy: tl.tuple,  # an `Entropy`, or None
    V: tl.tensor,
    stride: tl.tensor,
    scale: tl.tensor,
    tanh_scale: tl.tensor,
    limit: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """A program takes BLOCK columns of one row."""
    row = tl.program_id(0)
    if is_past(row, limit):
        return
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    ptrs = logits + row.to(tl.int64) * stride + columns
    x = load_logits(ptrs, columns < V, tanh_scale)
    log_p = x * scale - tl.load(lse + row)
    p = tl.exp(log_p)
    one_hot = tl.where(columns == tl.load(targets + row), 1.0, 0.0)
    gradient = (p - one_hot) * tl.load(weights + row)
    if entropy is not None:
        row_entropy, d_entropy = entropy
        gradient -= p * (log_p + tl.load(row_entropy + row)) * tl.load(d_entropy + row)
    if tanh_scale is not None:
        gradient *= (1 - x * x) * tanh_scale
    tl.store(ptrs, gradient * scale, columns < V)


def cross_entropy_fwd(
    logits: Tensor,
    targets: Tensor,
    scale: float = 1.0,
    details: bool = False,
    tanh_scale: float | None = None,
    limit: Tensor | None = None,
) -> Tensor:
    """The [3 or 7, T] stats of logits [T, V] and targets [T]."""
    T, V = logits.shape
    stats = logits.new_empty(7 if details else 3, T, dtype=torch.float32)
    _cross_entropy_fwd_kernel[(T,)](
        logits,
        targets,
        stats,
        V,
        logits.stride(0),
        scale,
        tanh_scale,
        limit,
        details,
        BLOCK,
        num_warps=8,
    )
    return stats


def cross_entropy_bwd(
    logits: Tensor,
    targets: Tensor,
    lse: Tensor,
    weights: Tensor,
    scale: float = 1.0,
    entropy: Entropy | None = None,
    tanh_scale: float | None = None,
    limit: Tensor | None = None,
) -> None:
    """Overwrites logits [T, V] with their gradient. The other tensors are [T]."""
    T, V = logits.shape
    _cross_entropy_bwd_kernel[T, cards.ceil_div(V, BLOCK)](
        logits,
        targets,
        lse,
        weights,
        entropy,
        V,
        logits.stride(0),
        scale,
        tanh_scale,
        limit,
        BLOCK,
        num_warps=8,
    )


def merge_softmax_stats(stats: Tensor) -> Tensor:
    """The stats of whole rows, from [blocks, 3 or 7, T], in the vocabulary's order."""
    if len(stats) == 1:
        return stats[0]
    lse, target_z, mean_z, *details = stats.unbind(1)
    merged = [lse.logsumexp(0), target_z.sum(0), (lse.softmax(0) * mean_z).sum(0)]
    if details:
        block_max, hits, sum_z, lse_of_2z = details
        z_max, best_block = block_max.max(0)
        hit = hits.gather(0, best_block[None])[0]
        merged += [z_max, hit, sum_z.sum(0), lse_of_2z.logsumexp(0)]
    return torch.stack(merged)


def _target_columns(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's column that is nearest to its target, and whether it is the target: [T, 1]."""
    column = targets.clamp(0, logits.shape[1] - 1)
    return column[:, None].long(), (column == targets)[:, None]


def soft_cap(logits: Tensor, tanh_scale: float | None) -> Tensor:
    return logits if tanh_scale is None else (logits.float() * tanh_scale).tanh_()


def cross_entropy_fwd_reference(
    logits: Tensor,
    targets: Tensor,
    scale: float = 1.0,
    details: bool = False,
    tanh_scale: float | None = None,
    limit: Tensor | None = None,
) -> Tensor:
    column, is_target = _target_columns(logits, targets)
    z = soft_cap(logits, tanh_scale).float() * scale
    z_max = z.amax(1)
    e = (z - z_max[:, None]).exp_()
    sum_e = e.sum(1)
    stats = [
        z_max + sum_e.log(),
        (z.gather(1, column) * is_target)[:, 0],
        torch.linalg.vecdot(e, z) / sum_e,
    ]
    if details:
        stats += [
            z_max,
            (z.argmax(1) == targets).float(),
            z.sum(1),
            2 * z_max + e.square_().sum(1).log(),
        ]
    return zeros_past(limit, torch.stack(stats))


def cross_entropy_bwd_reference(
    logits: Tensor,
    targets: Tensor,
    lse: Tensor,
    weights: Tensor,
    scale: float = 1.0,
    entropy: Entropy | None = None,
    tanh_scale: float | None = None,
    limit: Tensor | None = None,
) -> None:
    x = soft_cap(logits, tanh_scale)
    column, is_target = _target_columns(logits, targets)
    log_p = torch.add(-lse[:, None], x, alpha=scale)
    gradient = log_p.exp().scatter_add_(1, column, -is_target.float())
    gradient.mul_(weights[:, None] * scale)
    if entropy is not None:
        row_entropy, d_entropy = entropy
        gradient -= log_p.exp() * (log_p + row_entropy[:, None]) * (d_entropy[:, None] * scale)
    if tanh_scale is not None:
        gradient = gradient * (1 - x * x) * tanh_scale
    copy_below(limit, logits, gradient)
