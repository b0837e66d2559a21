"""Row-wise fp8 in plain torch, on a transformers model: the error that the recipe itself makes."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

KIND = torch.float8_e4m3fn


def _rounded(x: Tensor, dim: int) -> Tensor:
    peak = x.abs().amax(dim, keepdim=True).float().clamp(min=1e-30)
    gain = (torch.finfo(KIND).max / peak).log2().floor().exp2()
    return (x * gain).clamp(-torch.finfo(KIND).max, torch.finfo(KIND).max).to(KIND).float() / gain


def _product(a: Tensor, b: Tensor) -> Tensor:
    return (_rounded(a, 1) @ _rounded(b, 0)).to(a.dtype)


class _Multiply(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _product(x, weight)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor]:
        x, weight = ctx.saved_tensors
        return _product(dy, weight.T), _product(x.T, dy)


def _forward(layer: Any, x: Tensor) -> Tensor:
    weight = layer.weight.T if isinstance(layer, nn.Linear) else layer.weight
    y = _Multiply.apply(x.flatten(0, -2), weight).unflatten(0, x.shape[:-1])
    return y if layer.bias is None else y + layer.bias


def round_to_fp8(model: Any) -> Any:
    """In place: every linear layer but the head and an adapter's."""
    from transformers.pytorch_utils import Conv1D

    for name, layer in model.named_modules():
        if (
            isinstance(layer, nn.Linear | Conv1D)
            and layer is not model.get_output_embeddings()
            and "lora_" not in name
        ):
            layer.forward = partial(_forward, layer)  # type: ignore[method-assign]
    return model
