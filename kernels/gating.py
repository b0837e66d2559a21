"""The gated activation of experts, for the grouped kernels and in torch.

Shapes:
    W    the activation's width
    pre  the pre-activation, [rows, 2W]: the gates and then the up projections, or interleaved
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .activations import FUNCTIONS, value_and_slope


class Gating(NamedTuple):
    """function(gate) * up.

    With `clamp`, which is (alpha, limit), it is gpt-oss's function(alpha * gate) / alpha * (up + 1)
    of a gate that is at most the limit, and an up that is at most that far from zero.
    """

    function: str  # one of `FUNCTIONS`
    interleaved: bool = False  # whether each gate's column is followed by its up's
    clamp: tuple[float, float] | None = None


@triton.jit
def gated_with_slopes(
    gate: tl.tensor,
    up: tl.tensor,
    FUNCTION: tl.constexpr,
    ALPHA: tl.constexpr,  # None without a clamp, as is the next
    LIMIT: tl.constexpr,
    FAST_TANH: tl.constexpr,
) -> tl.tuple:
    """The fp32 activation, and its derivatives by the gate and by the up projection."""
    if LIMIT is None:
        value, slope = value_and_slope(gate, FUNCTION, FAST_TANH)
        return value * up, slope * up, value
    else:
        # A minimum or a maximum would hide a NaN.
        gate_clamped = gate > LIMIT
        up_clamped = tl.abs(up) > LIMIT
        scaled_gate = ALPHA * tl.where(gate_clamped, LIMIT, gate)
        value, slope = value_and_slope(scaled_gate, FUNCTION, FAST_TANH)
        value *= 1 / ALPHA
        factor = tl.where(up_clamped, tl.where(up > 0, LIMIT, -LIMIT), up) + 1
        by_gate = tl.where(gate_clamped, 0.0, slope * factor)
        return value * factor, by_gate, tl.where(up_clamped, 0.0, value)


@triton.jit
def alternate_columns(tile: tl.tensor) -> tl.tuple:
    """The even columns of a tile, and its odd ones."""
    return tl.split(tl.reshape(tile, (tile.shape[0], tile.shape[1] // 2, 2)))


@triton.jit
def _pair_offsets(
    rows: tl.tensor,
    row_mask: tl.tensor,
    first: tl.tensor,
    W: tl.constexpr,
    WIDTH: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> tl.tuple:
    """Where WIDTH gates lie in `pre`, and their mask. Interleaved, their ups are among them."""
    EACH: tl.constexpr = 2 if INTERLEAVED else 1
    columns = EACH * first + tl.arange(0, EACH * WIDTH)[None, :]
    return rows.to(tl.int64)[:, None] * (2 * W) + columns, row_mask[:, None] & (columns < EACH * W)


@triton.jit
def load_pair(
    pre: tl.tensor,
    rows: tl.tensor,
    row_mask: tl.tensor,
    first: tl.tensor,
    W: tl.constexpr,
    WIDTH: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> tl.tuple:
    """The gates and the ups of WIDTH columns from `first` on, each fp32 [len(rows), WIDTH]."""
    offsets, mask = _pair_offsets(rows, row_mask, first, W, WIDTH, INTERLEAVED)
    loaded = tl.load(pre + offsets, mask, 0.0).to(tl.float32)
    if INTERLEAVED:
        return alternate_columns(loaded)
    else:
        return loaded, tl.load(pre + offsets + W, mask, 0.0).to(tl.float32)


@triton.jit
def store_pair(
    pre: tl.tensor,
    rows: tl.tensor,
    row_mask: tl.tensor,
    first: tl.tensor,
    gate: tl.tensor,
    up: tl.tensor,
    W: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> None:
    """Stores what `load_pair` loads."""
    offsets, mask = _pair_offsets(rows, row_mask, first, W, gate.shape[1], INTERLEAVED)
    if INTERLEAVED:
        tl.store(pre + offsets, tl.interleave(gate, up), mask)
    else:
        tl.store(pre + offsets, gate, mask)
        tl.store(pre + offsets + W, up, mask)


def gated_reference(pre: Tensor, gating: Gating) -> Tensor:
    """The activation [rows, W] of an fp32 `pre`."""
    function = FUNCTIONS[gating.function]
    gate, up = (pre[:, ::2], pre[:, 1::2]) if gating.interleaved else pre.chunk(2, 1)
    if gating.clamp is None:
        return function(gate) * up
    alpha, limit = gating.clamp
    return function(alpha * gate.clamp(max=limit)) / alpha * (up.clamp(-limit, limit) + 1)


def gated_bwd_reference(pre: Tensor, gating: Gating, d_activation: Tensor) -> Tensor:
    """The gradient of an fp32 `pre`."""
    with torch.enable_grad():
        leaf = pre.detach().requires_grad_()
        (d_pre,) = torch.autograd.grad(gated_reference(leaf, gating), leaf, d_activation)
    return d_pre
