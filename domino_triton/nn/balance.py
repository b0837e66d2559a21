"""How evenly the experts are used.

A usage is [layers, 2, experts]: each expert's summed probabilities, and its count of choices.
"""

from collections.abc import Sequence

import torch
from torch import Tensor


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
