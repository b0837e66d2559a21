"""How evenly the experts are used.

A usage is [layers, 2, experts]: each expert's summed probabilities, and its count of choices.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..planning.sublayer import check_positive
from ..sharding.ranks import Ranks
from .experts import Experts


def expert_usage(layers: Sequence[Sequence[Tensor]]) -> Tensor:
    """Returns the usage, given each layer's chunks of [2, experts]."""
    chunks = torch.stack([chunk for layer in layers for chunk in layer])
    return chunks.unflatten(0, (len(layers), -1)).sum(1)


def balancing_loss(usage: Tensor) -> Tensor:
    """Returns the auxiliary loss, which is top_k where all experts are used alike.

    As in transformers, the layers are pooled first.
    """
    probabilities, counts = usage.sum(0)
    rows = probabilities.detach().sum().clamp(min=1)  # A row's probabilities add up to 1.
    return (probabilities / rows * (counts.detach() / rows)).sum() * len(counts)


def load_imbalance(counts: Tensor) -> Tensor:
    """Returns two measures of the counts of choices, which are [layers, experts].

    The first is a layer's largest count over its mean count, averaged over the layers. The second
    is the fraction of counts that are 0.
    """
    busiest = counts.amax(1) / counts.mean(1).clamp(min=1e-9)
    return torch.stack([busiest.mean(), (counts == 0).float().mean()])


@torch.no_grad()
def move_selection_biases(
    layers: Sequence[Experts], counts: Any, rate: float, ranks: Ranks
) -> None:
    """Lowers the bias of each expert that was chosen more than the mean, and raises the others'.

    `counts` is [layers, experts], and is summed over dp. Only its order about the mean matters, so
    it may be such a sum already. Nothing waits for the host.
    """
    check_positive(rate=rate)
    if all(layer.selection_bias is None for layer in layers):
        raise ValueError("update_selection_bias needs Experts with selection_bias=True")
    shape = [len(layers), layers[0].experts]
    if not isinstance(counts, Tensor) or list(counts.shape) != shape:
        given = list(counts.shape) if isinstance(counts, Tensor) else type(counts).__name__
        raise ValueError(f"counts is {given}; it must be {shape}, like a call's expert counts")
    # fp64 keeps a large step's sums exact. The NaN of a refused batch leaves the biases alone.
    total = ranks.dp.all_reduce(counts.to(ranks.device, torch.float64, copy=True)).nan_to_num(0)
    directions = (total.sum(1, keepdim=True) - total * shape[1]).sign().float()
    for layer, direction in zip(layers, directions, strict=True):
        if layer.selection_bias is not None:
            layer.selection_bias.add_(direction, alpha=rate)
