"""grouped.py's interface in torch, an expert at a time. It reads the groups' sizes on the host."""

from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor

from .activations import Activation, activate_twin
from .routing import Groups


def _runs(groups: Groups) -> Iterator[slice]:
    return (slice(*pair) for pair in pairwise(groups.edges.tolist()))


def _gathered(rows: Tensor, groups: Groups) -> Tensor:
    return rows[groups.order // groups.k]


def _product(rows: Tensor, weight: Tensor, groups: Groups) -> Tensor:
    return torch.cat(
        [rows[run] @ matrix for run, matrix in zip(_runs(groups), weight, strict=True)]
    )


def _activated(wide: Tensor, function: str) -> Tensor:
    narrow = wide.new_empty(len(wide), wide.shape[1] // 2, dtype=torch.float32)
    activate_twin(Activation(function, gated=True), wide, narrow)
    return narrow


def _weights(groups: Groups) -> Tensor:
    return groups.weights.view(-1, 1)[groups.order]


def _by_entry(rows: Tensor, groups: Groups) -> Tensor:
    return rows[groups.order.argsort()].unflatten(0, groups.weights.shape)


def expand_twin(x: Tensor, weight: Tensor, groups: Groups, function: str) -> tuple[Tensor, Tensor]:
    wide = _product(_gathered(x, groups), weight.mT, groups)
    return wide, (_activated(wide, function) * _weights(groups)).to(x.dtype)


def expand_backward_twin(
    dy: Tensor, weight: Tensor, groups: Groups, function: str, wide: Tensor
) -> tuple[Tensor, Tensor]:
    d_narrow, d_wide = (
        _product(_gathered(dy, groups), weight, groups).float(),
        torch.empty_like(wide),
    )
    activate_twin(Activation(function, gated=True), wide, d_wide, d_narrow * _weights(groups))
    return d_wide, _by_entry((d_narrow * _activated(wide, function)).sum(1), groups)


def contract_twin(rows: Tensor, weight: Tensor, groups: Groups, out: Tensor) -> None:
    out.copy_(_by_entry(_product(rows, weight, groups), groups))


def weight_gradient_twin(
    dy: Tensor, x: Tensor, groups: Groups, gather_x: bool, total: Tensor | None, out: Tensor
) -> None:
    dy, x = (dy, _gathered(x, groups)) if gather_x else (_gathered(dy, groups), x)
    for expert, run in enumerate(_runs(groups)):
        share = dy[run].T.float() @ x[run].float()
        out[expert] = share if total is None else share + total[expert]
