"""Muon's orthogonalisation of a batch of matrices, which rounds where `torch.optim.Muon` does."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


def orthogonalise_(
    batch: Tensor,
    transposed: bool,
    coefficients: Sequence[float],
    steps: int,
    eps: float,
) -> None:
    """Brings the singular values of each matrix near 1, in place. `batch` is bf16 [count, out, in].

    The Gram matrix is that of the shorter side. For a square it is that of transformers' rows,
    which are our columns if it stores them `transposed`.
    """
    a, b, c = coefficients
    _, rows, columns = batch.shape
    of_columns = rows >= columns if transposed else rows > columns
    with torch.autocast(batch.device.type, enabled=False):
        norms = torch.linalg.vector_norm(batch, dim=(1, 2), keepdim=True)
        x = batch.div_(norms.clamp_(min=eps))
        for step in range(steps):
            gram = _in_bf16(torch.bmm, *((x.mT, x) if of_columns else (x, x.mT)))
            polynomial = _in_bf16(torch.baddbmm, gram, gram, gram, beta=b, alpha=c)
            factors = (x, polynomial.mT) if of_columns else (polynomial, x)
            is_last = step == steps - 1
            out = batch if is_last and x is not batch and not x.is_cpu else None
            x = _in_bf16(torch.baddbmm, x, *factors, beta=a, out=out)
        if x is not batch:
            batch.copy_(x)


def _in_bf16(product: Callable[..., Tensor], *operands: Tensor, **options: Any) -> Tensor:
    """A CPU may be thirty times faster in fp32, which is also what a bf16 product sums in."""
    if operands[0].is_cpu:
        return product(*(each.float() for each in operands), **options).bfloat16()
    return product(*operands, **options)
