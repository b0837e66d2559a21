"""How evenly the experts are used. A usage is [layers, 2, experts]: summed probabilities, and counts of choices."""

from collections.abc import Sequence

import torch
from torch import Tensor


def expert_usage(layers: Sequence[Sequence[Tensor]]) -> Tensor:
    """From each layer's chunks."""
    return (
        torch.stack([chunk for layer in layers for chunk in layer])
        .unflatten(0, (len(layers), -1))
        .sum(1)
    )


def balancing_loss(usage: Tensor) -> Tensor:
    """As in transformers, the layers are pooled first. It is top_k where all experts are used alike."""
    probabilities, counts = usage.sum(0)
    rows = probabilities.detach().sum().clamp(min=1)  # A row's probabilities add up to 1.
    return (probabilities / rows * (counts.detach() / rows)).sum() * len(counts)


def load_imbalance(counts: Tensor) -> Tensor:
    """From [layers, experts]: the layers' mean of their largest count over their mean; and the share that are 0."""
    busiest = counts.amax(1) / counts.mean(1).clamp(min=1e-9)
    return torch.stack([busiest.mean(), (counts == 0).float().mean()])
