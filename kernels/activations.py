"""Activation functions and their gradients: for matmul epilogues, and as a pass after cuBLAS.

Shapes:
    T    rows
    N    the activation's width
    pre  the pre-activation: [T, N], or if gated [T, 2N], the gates and then the up projections
"""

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
    """One of `FUNCTIONS`. A gated one gives function(gate) * up."""

    function: str
    gated: bool = False


def takes_fast_tanh(tensor: Tensor) -> bool:
    """Whether NVIDIA's tanh instruction will do. Its 11 bits are enough for 16-bit results."""
    return tensor.itemsize == 2 and cards.of(tensor.device).ptx


@triton.jit
def sigmoid(x: tl.tensor, FAST_TANH: tl.constexpr) -> tl.tensor:
    if FAST_TANH:
        half_tanh = tl.inline_asm_elementwise(
            "tanh.approx.f32 $0, $1;",
            constraints="=f,f",
            args=[0.5 * x],
            dtype=tl.float32,
            is_pure=True,
            pack=1,
        )
        y = 0.5 + 0.5 * half_tanh
    else:
        y = 1 / (1 + tl.exp(tl.minimum(-x, 80.0)))
    return y


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """An accurate tanh. A soft cap would multiply the error of the hardware's."""
    return 2 * sigmoid(2 * x, False) - 1


@triton.jit
def value_and_slope(x: tl.tensor, FUNCTION: tl.constexpr, FAST_TANH: tl.constexpr) -> tl.tuple:
    """The function of fp32 x, and its derivative. The compiler drops whichever is not used.

    Each function is x * factor(x).
    """
    if FUNCTION == "gelu_tanh":
        factor = sigmoid(x * (1.5957691216 + 0.0713548163 * x * x), FAST_TANH)
        slope = factor + x * factor * (1 - factor) * (1.5957691216 + 0.2140644488 * x * x)
    elif FUNCTION == "gelu":
        factor = 0.5 + 0.5 * tl.erf(x * 0.7071067812)
        slope = factor + x * 0.3989422804 * tl.exp(-0.5 * x * x)
    elif FUNCTION == "silu":
        factor = sigmoid(x, FAST_TANH)
        slope = factor + x * factor * (1 - factor)
    elif FUNCTION == "relu2":
        factor = tl.maximum(x, 0.0)
        slope = 2 * factor
    else:
        factor = tl.where(x > 0, 1.0, 0.0)
        slope = factor
    return x * factor, slope


@Kernel
@triton.jit
def _apply_activation_kernel(
    pre: tl.tensor,  # [T, N] or [T, 2N]
    d_activation: tl.tensor,  # [T, N], or None in the forward pass
    out: tl.tensor,  # forward [T, N]; backward, like `pre`
    N: tl.tensor,
    FUNCTION: tl.constexpr,
    GATED: tl.constexpr,  # 0 or 1
    FAST_TANH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program takes BLOCK columns of one row."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = columns < N
    offsets = row * N + columns
    pre_offsets = row * N * (1 + GATED) + columns

    x = tl.load(pre + pre_offsets, mask, 0.0).to(tl.float32)
    value, slope = value_and_slope(x, FUNCTION, FAST_TANH)
    up = tl.load(pre + pre_offsets + N, mask, 0.0).to(tl.float32) if GATED else 1.0
    if d_activation is None:
        tl.store(out + offsets, value * up, mask)
    else:
        gradient = tl.load(d_activation + offsets, mask, 0.0).to(tl.float32)
        tl.store(out + pre_offsets, gradient * up * slope, mask)
        if GATED:
            tl.store(out + pre_offsets + N, gradient * value, mask)


def apply_activation(
    activation: Activation,
    pre: Tensor,
    out: Tensor,
    d_activation: Tensor | None = None,
) -> None:
    """out [T, N] = activation(pre). With `d_activation` [T, N], `out` is the gradient of `pre`."""
    N = pre.shape[1] // 2 if activation.gated else pre.shape[1]
    block = 1024
    grid = (len(pre), cards.ceil_div(N, block))
    _apply_activation_kernel[grid](
        pre,
        d_activation,
        out,
        N,
        activation.function,
        int(activation.gated),
        takes_fast_tanh(pre),
        block,
    )


def apply_activation_reference(
    activation: Activation,
    pre: Tensor,
    out: Tensor,
    d_activation: Tensor | None = None,
) -> None:
    function = FUNCTIONS[activation.function]
    x = pre.float()
    up = None
    if activation.gated:
        x, up = x.chunk(2, 1)
    if d_activation is None:
        out.copy_(function(x) if up is None else function(x) * up)
        return

    with torch.enable_grad():
        x = x.detach().requires_grad_()
        value = function(x)
    if up is None:
        (d_x,) = torch.autograd.grad(value, x, d_activation.float())
        out.copy_(d_x)
    else:
        (d_x,) = torch.autograd.grad(value, x, d_activation.float() * up)
        out.copy_(torch.cat([d_x, d_activation * value], 1))
