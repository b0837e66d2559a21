"""Turns a model's dropout off, for a while or for good."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from ..nn.attention import Attention
from ..nn.latent_attention import LatentAttention
from .model import Model


@contextmanager
def without_dropout(model: nn.Module) -> Iterator[None]:
    """Unlike `eval()` and then `train()`, it leaves each module in the mode that it had."""
    training = [module for module in model.modules() if module.training]
    try:
        for module in training:
            module.training = False
        yield
    finally:
        for module in training:
            module.training = True


def disable_dropout(model: Model) -> None:
    """Sets every probability to 0, as TRL does. The config keeps its own."""
    for sublayer in model.decoder.sublayers:
        sublayer.residual_dropout = 0.0
        if isinstance(sublayer, Attention | LatentAttention):
            sublayer.dropout = 0.0
    if model.adapter is not None:
        for lora in model.adapter.projections.values():
            lora.dropout = 0.0
    model.engine.forget_programs()
