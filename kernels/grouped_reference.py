"""grouped.py's interface in torch, an expert at a time. It reads the groups' sizes on the host."""

from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor

from .activations import Activation, apply_activation_reference
from .routing import ExpertGroups


def _runs(groups: ExpertGroups) -> Iterator[slice]:
    return (slice(*pair) for pair in pairwise(groups.edges.tolist()))


def _gathered(rows: Tensor, groups: ExpertGroups) -> Tensor:
    return rows[groups.order // groups.k]


def _product(rows: Tensor, weight: Tensor, groups: ExpertGroups) -> Tensor:
    return torch.cat(
        [rows[run] @ matrix for run, matrix in zip(_runs(groups), weight, strict=True)]
    )


def _activated(wide: Tensor, function: str) -> Tensor:
    narrow = wide.new_empty(len(wide), wide.shape[1] // 2, dtype=torch.float32)
    apply_activation_reference(Activation(function, gated=True), wide, narrow)
    return narrow


def _weights(groups: ExpertGroups) -> Tensor:
    return groups.weights.view(-1, 1)[groups.order]


def _by_entry(rows: Tensor, groups: ExpertGroups) -> Tensor:
    return rows[groups.order.argsort()].unflatten(0, groups.weights.shape)


def grouped_up_fwd_reference(
    x: Tensor, weight: Tensor, groups: ExpertGroups, function: str
) -> tuple[Tensor, Tensor]:
    wide = _product(_gathered(x, groups), weight.mT, groups)
    return wide, (_activated(wide, function) * _weights(groups)).to(x.dtype)


def grouped_activation_bwd_reference(
    dy: Tensor, weight: Tensor, groups: ExpertGroups, function: str, wide: Tensor
) -> tuple[Tensor, Tensor]:
    d_narrow, d_wide = (
        _product(_gathered(dy, groups), weight, groups).float(),
        torch.empty_like(wide),
    )
    apply_activation_reference(
        Activation(function, gated=True), wide, d_wide, d_narrow * _weights(groups)
    )
    return d_wide, _by_entry((d_narrow * _activated(wide, function)).sum(1), groups)


def grouped_scatter_matmul_reference(
    rows: Tensor, weight: Tensor, groups: ExpertGroups, out: Tensor
) -> None:
    out.copy_(_by_entry(_product(rows, weight, groups), groups))


def grouped_weight_gradient_reference(
    dy: Tensor, x: Tensor, groups: ExpertGroups, gather_x: bool, total: Tensor | None, out: Tensor
) -> None:
    dy, x = (dy, _gathered(x, groups)) if gather_x else (_gathered(dy, groups), x)
    for expert, run in enumerate(_runs(groups)):
        share = dy[run].T.float() @ x[run].float()
        out[expert] = share if total is None else share + total[expert]
