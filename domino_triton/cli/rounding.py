"""Row-wise fp8 in plain torch, on a transformers model: the error that the recipe itself makes."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

FP8 = torch.float8_e4m3fn
FP8_MAX = torch.finfo(FP8).max


def round_to_fp8(model: Any) -> Any:
    """Has every linear layer but the head and an adapter's round its operands. Works in place."""
    from transformers.pytorch_utils import Conv1D

    head = model.get_output_embeddings()
    for name, layer in model.named_modules():
        if isinstance(layer, nn.Linear | Conv1D) and layer is not head and "lora_" not in name:
            layer.forward = partial(_forward, layer)  # type: ignore[method-assign]
    return model


def _forward(layer: Any, x: Tensor) -> Tensor:
    weight = layer.weight.T if isinstance(layer, nn.Linear) else layer.weight
    y = _RoundedLinear.apply(x.flatten(0, -2), weight).unflatten(0, x.shape[:-1])
    return y if layer.bias is None else y + layer.bias


class _RoundedLinear(torch.autograd.Function):
    """Multiplies `x`, [tokens, in], by `weight`, [in, out], with all three matmuls in fp8."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _matmul(x, weight)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor]:
        x, weight = ctx.saved_tensors
        return _matmul(dy, weight.T), _matmul(x.T, dy)


def _matmul(a: Tensor, b: Tensor) -> Tensor:
    return (_rounded(a, 1) @ _rounded(b, 0)).to(a.dtype)


def _rounded(x: Tensor, dim: int) -> Tensor:
    """Rounds to fp8, with a power of two as the scale along `dim`, and returns fp32."""
    amax = x.abs().amax(dim, keepdim=True).float().clamp(min=1e-30)
    scale = (FP8_MAX / amax).log2().floor().exp2()
    return (x * scale).clamp(-FP8_MAX, FP8_MAX).to(FP8).float() / scale
