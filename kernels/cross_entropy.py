"""The softmax over one block of the vocabulary. A target outside the block, or negative, matches no column.

z is logits * scale, or under a soft cap tanh(logits * squash) * scale.

A summary is fp32, with a column for each row of z. Its rows are the log-sum-exp, the target's z or 0,
and the mean of z under the softmax. With `details` there follow the largest z, whether the target is the first to reach
it, the sum of z, and the log-sum-exp of 2z.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import cards
from .activations import tanh
from .launch import Kernel

BLOCK = 4096
Entropy = tuple[Tensor, Tensor]  # each row's, and its gradient


@triton.jit
def _load(at: tl.tensor, inside: tl.tensor, squash: tl.tensor) -> tl.tensor:
    x = tl.load(at, inside, 0.0).to(tl.float32)
    return x if squash is None else tanh(x * squash)


@Kernel
@triton.jit
def _cross_entropy_fwd_kernel(
    logits: tl.tensor,
    targets: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    stride: tl.tensor,
    scale: tl.tensor,
    squash: tl.tensor,
    DETAILS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, rows = tl.program_id(0), tl.num_programs(0)
    logits += row.to(tl.int64) * stride
    top, best = tl.full((), -1e30, tl.float32), tl.zeros((), tl.int32)
    total, weighted = tl.zeros((), tl.float32), tl.zeros((), tl.float32)
    plain, squares = tl.zeros((), tl.float32), tl.zeros((), tl.float32)
    for first in range(0, width, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        z = _load(logits + columns, columns < width, squash) * scale
        masked = tl.where(columns < width, z, -float("inf"))
        higher = tl.maximum(top, tl.max(masked))
        fade, e = tl.exp(top - higher), tl.exp(masked - higher)
        total, weighted = total * fade + tl.sum(e), weighted * fade + tl.sum(e * z)
        if DETAILS:
            best = tl.where(higher > top, tl.min(tl.where(masked == higher, columns, width)), best)
            plain, squares = plain + tl.sum(z), squares * fade * fade + tl.sum(e * e)
        top = higher
    target = tl.load(targets + row)
    picked = _load(logits + target, (target >= 0) & (target < width), squash) * scale
    tl.store(out + row, top + tl.log(total))
    tl.store(out + rows + row, picked)
    tl.store(out + 2 * rows + row, weighted / total)
    if DETAILS:
        tl.store(out + 3 * rows + row, top)
        tl.store(out + 4 * rows + row, tl.where(best == target, 1.0, 0.0))
        tl.store(out + 5 * rows + row, plain)
        tl.store(out + 6 * rows + row, 2 * top + tl.log(squares))


@Kernel
@triton.jit
def _cross_entropy_bwd_kernel(
    logits: tl.tensor,
    targets: tl.tensor,
    lse: tl.tensor,
    weights: tl.tensor,
    entropy: tl.tuple,
    width: tl.tensor,
    stride: tl.tensor,
    scale: tl.tensor,
    squash: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at = logits + row.to(tl.int64) * stride + columns
    x = _load(at, columns < width, squash)
    log_p = x * scale - tl.load(lse + row)
    p = tl.exp(log_p)
    gradient = (p - tl.where(columns == tl.load(targets + row), 1.0, 0.0)) * tl.load(weights + row)
    if entropy is not None:
        gradient -= p * (log_p + tl.load(entropy[0] + row)) * tl.load(entropy[1] + row)
    if squash is not None:
        gradient *= (1 - x * x) * squash
    tl.store(at, gradient * scale, columns < width)


def cross_entropy_fwd(
    logits: Tensor,
    targets: Tensor,
    scale: float = 1.0,
    details: bool = False,
    squash: float | None = None,
) -> Tensor:
    out = logits.new_empty(7 if details else 3, len(logits), dtype=torch.float32)
    _cross_entropy_fwd_kernel[(len(logits),)](
        logits,
        targets,
        out,
        logits.shape[1],
        logits.stride(0),
        scale,
        squash,
        details,
        BLOCK,
        num_warps=8,
    )
    return out


def cross_entropy_bwd(
    logits: Tensor,
    targets: Tensor,
    lse: Tensor,
    weights: Tensor,
    scale: float = 1.0,
    entropy: Entropy | None = None,
    squash: float | None = None,
) -> None:
    """Overwrites the logits with the gradient of sum(weights * loss), and of the entropy. `lse` is the whole row's."""
    rows, width = logits.shape
    grid = rows, cards.ceil_div(width, BLOCK)
    _cross_entropy_bwd_kernel[grid](
        logits,
        targets,
        lse,
        weights,
        entropy,
        width,
        logits.stride(0),
        scale,
        squash,
        BLOCK,
        num_warps=8,
    )


def merge_softmax_stats(summaries: Tensor) -> Tensor:
    """One summary from those of blocks, which are stacked in the vocabulary's order."""
    if len(summaries) == 1:
        return summaries[0]
    levels, picked, means, *details = summaries.unbind(1)
    merged = [levels.logsumexp(0), picked.sum(0), (levels.softmax(0) * means).sum(0)]
    if details:
        tops, hits, sums, squares = details
        top, block = tops.max(0)
        merged += [top, hits.gather(0, block[None])[0], sums.sum(0), squares.logsumexp(0)]
    return torch.stack(merged)


def _hits(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's column, and whether it is the target."""
    column = targets.clamp(0, logits.shape[1] - 1)
    return column[:, None].long(), (column == targets)[:, None]


def _squashed(logits: Tensor, squash: float | None) -> Tensor:
    return logits if squash is None else (logits.float() * squash).tanh_()


def cross_entropy_fwd_reference(
    logits: Tensor,
    targets: Tensor,
    scale: float = 1.0,
    details: bool = False,
    squash: float | None = None,
) -> Tensor:
    (column, hit), z = _hits(logits, targets), _squashed(logits, squash).float() * scale
    top = z.amax(1)
    total = (e := (z - top[:, None]).exp_()).sum(1)
    summary = [
        top + total.log(),
        (z.gather(1, column) * hit)[:, 0],
        torch.linalg.vecdot(e, z) / total,
    ]
    if details:
        summary += [
            top,
            (z.argmax(1) == targets).float(),
            z.sum(1),
            2 * top + e.square_().sum(1).log(),
        ]
    return torch.stack(summary)


def cross_entropy_bwd_reference(
    logits: Tensor,
    targets: Tensor,
    lse: Tensor,
    weights: Tensor,
    scale: float = 1.0,
    entropy: Entropy | None = None,
    squash: float | None = None,
) -> None:
    x = _squashed(logits, squash)
    (column, hit), log_p = _hits(logits, targets), torch.add(-lse[:, None], x, alpha=scale)
    gradient = log_p.exp().scatter_add_(1, column, -hit.float()).mul_(weights[:, None] * scale)
    if entropy is not None:
        gradient -= log_p.exp() * (log_p + entropy[0][:, None]) * (entropy[1][:, None] * scale)
    logits.copy_(gradient if squash is None else gradient * (1 - x * x) * squash)
