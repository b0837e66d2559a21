"""Activation functions and their gradients: for matmul epilogues, and as a pass of their own after cuBLAS."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from . import cards
from .launch import Kernel

FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "gelu": F.gelu,
    "silu": F.silu,
    "relu": F.relu,
    "relu2": lambda x: F.relu(x).square(),
}


class Activation(NamedTuple):
    """A gated one takes [rows, 2 * width], gates first, and gives function(gate) * value."""

    function: str
    gated: bool = False


def approximate(tensor: Tensor) -> bool:
    """NVIDIA's tanh instruction is good to 11 bits, which is enough for 16-bit results."""
    return tensor.itemsize == 2 and cards.of(tensor.device).ptx


@triton.jit
def _sigmoid(x: tl.tensor, FAST: tl.constexpr) -> tl.tensor:
    if FAST:
        y = 0.5 + 0.5 * tl.inline_asm_elementwise(
            "tanh.approx.f32 $0, $1;", "=f,f", [0.5 * x], tl.float32, True, 1
        )
    else:
        y = 1 / (1 + tl.exp(tl.minimum(-x, 80.0)))
    return y


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """Not the hardware's, whose error a soft cap would multiply."""
    return 2 * _sigmoid(2 * x, False) - 1


@triton.jit
def value_and_slope(x: tl.tensor, FUNCTION: tl.constexpr, FAST: tl.constexpr) -> tl.tuple:
    """Each function is x * gate(x). The compiler drops whichever result is not used."""
    if FUNCTION == "gelu_tanh":
        gate = _sigmoid(x * (1.5957691216 + 0.0713548163 * x * x), FAST)
        slope = gate + x * gate * (1 - gate) * (1.5957691216 + 0.2140644488 * x * x)
    elif FUNCTION == "gelu":
        gate = 0.5 + 0.5 * tl.erf(x * 0.7071067812)
        slope = gate + x * 0.3989422804 * tl.exp(-0.5 * x * x)
    elif FUNCTION == "silu":
        gate = _sigmoid(x, FAST)
        slope = gate + x * gate * (1 - gate)
    elif FUNCTION == "relu2":
        gate = tl.maximum(x, 0.0)
        slope = 2 * gate
    else:
        gate = tl.where(x > 0, 1.0, 0.0)
        slope = gate
    return x * gate, slope


@Kernel
@triton.jit
def _apply_activation_kernel(
    pre: tl.tensor,
    incoming: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    FUNCTION: tl.constexpr,
    GATED: tl.constexpr,
    FAST: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside, narrow, wide = (
        columns < width,
        row * width + columns,
        row * width * (1 + GATED) + columns,
    )
    value, slope = value_and_slope(tl.load(pre + wide, inside, 0.0).to(tl.float32), FUNCTION, FAST)
    up = tl.load(pre + wide + width, inside, 0.0).to(tl.float32) if GATED else 1.0
    if incoming is None:
        tl.store(out + narrow, value * up, inside)
    else:
        gradient = tl.load(incoming + narrow, inside, 0.0).to(tl.float32)
        tl.store(out + wide, gradient * up * slope, inside)
        if GATED:
            tl.store(out + wide + width, gradient * value, inside)


def apply_activation(
    activation: Activation, pre: Tensor, out: Tensor, incoming: Tensor | None = None
) -> None:
    """out = activation(pre), or with `incoming` the gradient of pre. All are contiguous."""
    width = pre.shape[1] // (1 + activation.gated)
    grid = len(pre), cards.ceil_div(width, 1024)
    _apply_activation_kernel[grid](
        pre,
        incoming,
        out,
        width,
        activation.function,
        int(activation.gated),
        approximate(pre),
        1024,
    )


def apply_activation_reference(
    activation: Activation, pre: Tensor, out: Tensor, incoming: Tensor | None = None
) -> None:
    x, *up = pre.float().chunk(1 + activation.gated, 1)
    function = FUNCTIONS[activation.function]
    if incoming is None:
        out.copy_(function(x) * up[0] if up else function(x))
        return
    with torch.enable_grad():
        value = function(x := x.detach().requires_grad_())
    (gradient,) = torch.autograd.grad(
        value, x, incoming.float() * up[0] if up else incoming.float()
    )
    out.copy_(torch.cat([gradient, incoming * value], 1) if up else gradient)
