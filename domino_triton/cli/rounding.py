"""Row-wise fp8 in plain torch, on a transformers model: the error that the recipe itself makes."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .same_experts import routers_of

FP8 = torch.float8_e4m3fn
FP8_MAX = torch.finfo(FP8).max


def round_to_fp8(model: Any) -> Any:
    """Has the layers' matmuls round their operands, in place.

    That leaves out the head, an adapter, the routers and the gate of a shared expert.
    """
    from transformers.pytorch_utils import Conv1D

    exact = {model.get_output_embeddings()}
    exact.update(layer for router in routers_of(model) for layer in router.modules())
    for name, layer in model.named_modules():
        if layer in exact or "lora_" in name or name.endswith("shared_expert_gate"):
            continue
        if isinstance(layer, nn.Linear | Conv1D):
            layer.forward = partial(_forward, layer)  # type: ignore[method-assign]
        elif type(layer).__name__.endswith("Experts"):
            layer.forward = partial(_experts_forward, layer)
    return model


def _forward(layer: Any, x: Tensor) -> Tensor:
    weight = layer.weight.T if isinstance(layer, nn.Linear) else layer.weight
    y = _RoundedLinear.apply(x.flatten(0, -2), weight).unflatten(0, x.shape[:-1])
    return y if layer.bias is None else y + layer.bias


def _experts_forward(experts: Any, x: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
    """`x` is [tokens, hidden], and the others [tokens, top_k].

    As in our kernels, a choice's weight multiplies the activation before that is rounded.
    """
    y = torch.zeros_like(x)
    for expert in choices.unique().tolist():
        tokens, columns = torch.where(choices == expert)
        weight = weights[tokens, columns, None]
        matrices = (experts.gate_up_proj[expert], experts.down_proj[expert])
        gate_up, down = (each if experts.is_transposed else each.T for each in matrices)
        pre_activation = _RoundedLinear.apply(x[tokens], gate_up)
        if experts.has_bias:
            pre_activation = pre_activation + experts.gate_up_proj_bias[expert]
        activation = (experts._apply_gate(pre_activation) * weight).to(x.dtype)
        output = _RoundedLinear.apply(activation, down)
        if experts.has_bias:
            output = output + weight * experts.down_proj_bias[expert]
        y = y.index_add(0, tokens, output.to(x.dtype))
    return y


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
