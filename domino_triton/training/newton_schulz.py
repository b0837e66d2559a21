"""Muon's orthogonalisation of a batch of matrices, which rounds where `torch.optim.Muon` does."""

from collections.abc import Sequence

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
            gram = x.mT @ x if of_columns else x @ x.mT
            polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
            factors = (x, polynomial.mT) if of_columns else (polynomial, x)
            is_last = step == steps - 1
            out = batch if is_last and x is not batch else None
            x = torch.baddbmm(x, *factors, beta=a, out=out)
        if x is not batch:
            batch.copy_(x)
