"""grouped.py's interface in torch, an expert at a time, with the same shapes.

It reads the groups' sizes on the host.
"""

from itertools import pairwise

import torch
from torch import Tensor

from .activations import Activation, apply_activation_reference
from .routing import ExpertGroups


def _expert_rows(groups: ExpertGroups) -> list[slice]:
    """Each expert's grouped rows."""
    return [slice(begin, end) for begin, end in pairwise(groups.edges.tolist())]


def _gather(rows: Tensor, groups: ExpertGroups) -> Tensor:
    """The batch's rows [T, N] as grouped rows [G, N]."""
    return rows[groups.order // groups.k]


def _scatter(rows: Tensor, groups: ExpertGroups) -> Tensor:
    """Grouped rows [G, ...] as [T, TOP_K, ...]."""
    return rows[groups.order.argsort()].unflatten(0, groups.weights.shape)


def _grouped_product(rows: Tensor, weight: Tensor, groups: ExpertGroups) -> Tensor:
    """Grouped rows [G, K] times weight [E, K, N]."""
    experts = zip(_expert_rows(groups), weight, strict=True)
    return torch.cat([rows[own] @ matrix for own, matrix in experts])


def _activate(pre: Tensor, function: str) -> Tensor:
    """The fp32 [G, W] activation, before the routing weights."""
    activation = pre.new_empty(len(pre), pre.shape[1] // 2, dtype=torch.float32)
    apply_activation_reference(Activation(function, gated=True), pre, activation)
    return activation


def _routing_weights(groups: ExpertGroups) -> Tensor:
    """Each grouped row's weight, as [G, 1]."""
    return groups.weights.view(-1, 1)[groups.order]


def grouped_up_fwd_reference(
    x: Tensor,
    weight: Tensor,
    groups: ExpertGroups,
    function: str,
) -> tuple[Tensor, Tensor]:
    pre = _grouped_product(_gather(x, groups), weight.mT, groups)
    activation = _activate(pre, function) * _routing_weights(groups)
    return pre, activation.to(x.dtype)


def grouped_activation_bwd_reference(
    dy: Tensor,
    weight: Tensor,
    groups: ExpertGroups,
    function: str,
    pre: Tensor,
) -> tuple[Tensor, Tensor]:
    d_activation = _grouped_product(_gather(dy, groups), weight, groups).float()
    d_pre = torch.empty_like(pre)
    gated = Activation(function, gated=True)
    apply_activation_reference(gated, pre, d_pre, d_activation * _routing_weights(groups))
    d_weights = (d_activation * _activate(pre, function)).sum(1)
    return d_pre, _scatter(d_weights, groups)


def grouped_scatter_matmul_reference(
    rows: Tensor,
    weight: Tensor,
    groups: ExpertGroups,
    out: Tensor,
) -> None:
    out.copy_(_scatter(_grouped_product(rows, weight, groups), groups))


def grouped_weight_gradient_reference(
    dy: Tensor,
    x: Tensor,
    groups: ExpertGroups,
    gather_x: bool,
    total: Tensor | None,
    out: Tensor,
) -> None:
    if gather_x:
        x = _gather(x, groups)
    else:
        dy = _gather(dy, groups)
    for expert, own in enumerate(_expert_rows(groups)):
        product = dy[own].T.float() @ x[own].float()
        out[expert] = product if total is None else product + total[expert]
