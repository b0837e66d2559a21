"""Balancing a model's experts: by transformers' auxiliary loss, or by the selection bias."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..nn.balance import move_selection_biases
from ..planning.rows import Rows, pad_rows
from .decoder import Decoder
from .peft_methods import adapter_of


def usage_without_bias(
    usage: Tensor,
    router_logits: Sequence[Sequence[Tensor]],
    rows: Rows,
    top_k: int,
) -> Tensor:
    """Returns the usage that transformers and TRL take their loss from.

    They count each token's largest logits, whatever a bias or the groups have made it choose.
    `router_logits` has each layer's chunks.
    """
    counts = []
    for chunks in router_logits:
        logits = torch.cat(list(chunks)).detach()
        copies = pad_rows(rows.copies, len(logits))
        choices = torch.zeros_like(logits).scatter_(1, logits.topk(top_k).indices, 1.0)
        counts.append((choices * copies[:, None]).sum(0))
    return torch.stack([usage[:, 0], torch.stack(counts)], 1)


def selection_biases(decoder: Decoder) -> list[Tensor]:
    return [each.selection_bias for each in decoder.experts if each.selection_bias is not None]


def check_bias_update(decoder: Decoder, rate: Any, name: str, has_adapter: bool = False) -> None:
    """Refuses a rate, or a model whose biases cannot be updated. `name` is what asks for it."""
    if isinstance(rate, bool) or not (isinstance(rate, int | float) and 0 < rate < math.inf):
        raise ValueError(f"{name} needs a positive rate, and has {rate!r:.40}")
    if not selection_biases(decoder):
        raise ValueError(
            f"{name} needs routers with a selection bias (e_score_correction_bias), "
            f"and this {decoder.config.model_type} has none"
        )
    if has_adapter or adapter_of(decoder) is not None:
        raise ValueError(
            f"{name} changes the routers' selection bias, which a LoRA adapter cannot carry; "
            "leave it out, or train the whole model"
        )


def update_selection_bias(decoder: Decoder, counts: Tensor, rate: float) -> None:
    check_bias_update(decoder, rate, "update_selection_bias")
    move_selection_biases(decoder.experts, counts, rate, decoder.ranks)
