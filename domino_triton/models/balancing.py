"""Balancing a model's experts: by transformers' auxiliary loss, or by the selection bias."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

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
        real = pad_rows(rows.real, len(logits)).float()
        choices = torch.zeros_like(logits).scatter_(1, logits.topk(top_k).indices, 1.0)
        counts.append((choices * real[:, None]).sum(0))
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
            f"{name} changes the routers' selection bias, which a LoRA adapter does not store; "
            "leave it out, or train the whole model"
        )


@torch.no_grad()
def update_selection_bias(decoder: Decoder, counts: Tensor, rate: float) -> None:
    """Sums the counts over dp, and moves each layer's bias by them. It does not wait for the host.

    Only their order about the mean matters, so they may be sums over dp already.
    """
    check_bias_update(decoder, rate, "update_selection_bias")
    shape = [len(decoder.experts), decoder.experts[0].experts]
    if not isinstance(counts, Tensor) or list(counts.shape) != shape:
        given = list(counts.shape) if isinstance(counts, Tensor) else type(counts).__name__
        raise ValueError(f"counts is {given}; it must be {shape}, like an output's expert_counts")
    ranks = decoder.ranks
    # fp64 keeps a large step's sums exact. The NaN of a refused batch leaves the biases alone.
    total = ranks.dp.all_reduce(counts.to(ranks.device, torch.float64, copy=True)).nan_to_num(0)
    for experts, own in zip(decoder.experts, total, strict=True):
        experts.update_selection_bias(own, rate)
