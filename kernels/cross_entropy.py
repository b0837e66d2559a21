"""Cross-entropy over one shard of the vocabulary. A target outside the shard, or negative, matches no column."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import cards

BLOCK = 4096


@triton.jit
def _summarise(
    logits: tl.tensor, targets: tl.tensor, out: tl.tensor, width: tl.tensor, stride: tl.tensor, BLOCK: tl.constexpr
) -> None:
    row = tl.program_id(0)
    logits += row.to(tl.int64) * stride
    top, total = tl.full((), -1e30, tl.float32), tl.zeros((), tl.float32)
    for first in range(0, width, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        x = tl.load(logits + columns, columns < width, -float("inf")).to(tl.float32)
        higher = tl.maximum(top, tl.max(x))
        top, total = higher, total * tl.exp(top - higher) + tl.sum(tl.exp(x - higher))
    target = tl.load(targets + row)
    tl.store(out + row, top + tl.log(total))
    tl.store(out + tl.num_programs(0) + row, tl.load(logits + target, (target >= 0) & (target < width), 0.0))


@triton.jit
def _differentiate(
    logits: tl.tensor,
    targets: tl.tensor,
    lse: tl.tensor,
    weights: tl.tensor,
    width: tl.tensor,
    stride: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at = logits + row.to(tl.int64) * stride + columns
    p = tl.exp(tl.load(at, columns < width, -float("inf")).to(tl.float32) - tl.load(lse + row))
    p -= tl.where(columns == tl.load(targets + row), 1.0, 0.0)
    tl.store(at, p * tl.load(weights + row), columns < width)


def summarise(logits: Tensor, targets: Tensor) -> Tensor:
    """fp32 [2, rows]: each row's log-sum-exp over this shard, and its target's logit or 0."""
    out = logits.new_empty(2, len(logits), dtype=torch.float32)
    _summarise[(len(logits),)](logits, targets, out, logits.shape[1], logits.stride(0), BLOCK, num_warps=8)
    return out


def differentiate(logits: Tensor, targets: Tensor, lse: Tensor, weights: Tensor) -> None:
    """Overwrites the logits with the gradient of sum(weights * loss). `lse` is over the whole vocabulary."""
    rows, width = logits.shape
    grid = rows, cards.blocks(width, BLOCK)
    _differentiate[grid](logits, targets, lse, weights, width, logits.stride(0), BLOCK, num_warps=8)


def _hits(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's column, and whether it is the target."""
    column = targets.clamp(0, logits.shape[1] - 1)
    return column[:, None].long(), (column == targets)[:, None]


def summarise_twin(logits: Tensor, targets: Tensor) -> Tensor:
    column, hit = _hits(logits, targets)
    return torch.stack([logits.float().logsumexp(1), (logits.gather(1, column).float() * hit)[:, 0]])


def differentiate_twin(logits: Tensor, targets: Tensor, lse: Tensor, weights: Tensor) -> None:
    column, hit = _hits(logits, targets)
    logits.copy_((logits - lse[:, None]).exp_().scatter_add_(1, column, -hit.float()).mul_(weights[:, None]))
