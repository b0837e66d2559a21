"""DeltaNet on one new token a sequence: its convolution, the state's update and the gated norm.

Shapes, beside those of delta_heads.py:
    T       the sequences
    recent  [T, W, width]: each one's last rows of `projected`, the new token's last. Those before
            its start are zeros.
    states  fp32 [T, HV, V, K]
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from . import cards
from .activations import FUNCTIONS, sigmoid, value_and_slope
from .delta_blocks import head_column, softplus
from .delta_heads import L2_EPS, DeltaHeads, DeltaWeights
from .launch import Kernel

_L2_EPS = tl.constexpr(L2_EPS)


@triton.jit
def _convolve(
    rows: tl.tensor,  # [W, width], from the head's first column
    width: tl.tensor,
    taps: tl.tensor,  # [C, W], from its first channel
    SIZE: tl.constexpr,
    D: tl.constexpr,
    W: tl.constexpr,
    FUNCTION: tl.constexpr,
) -> tl.tensor:
    """One head after the convolution and its activation, as fp32 [D] with zeros from SIZE on."""
    index = tl.arange(0, D)
    total = tl.zeros((D,), tl.float32)
    for tap in tl.static_range(W):
        x = tl.load(rows + tap * width + index, index < SIZE, 0.0).to(tl.float32)
        total += x * tl.load(taps + index * W + tap, index < SIZE, 0.0).to(tl.float32)
    return value_and_slope(total, FUNCTION, False)[0]


@Kernel
@triton.jit(do_not_specialize=["HK"])
def _decode_deltanet_kernel(
    recent: tl.tensor,
    conv: tl.tensor,
    a_log: tl.tensor,
    dt_bias: tl.tensor,
    gain: tl.tensor,
    states: tl.tensor,  # updated
    live: tl.tensor,  # bool [T]
    out: tl.tensor,  # [T, HV V], written
    columns: tl.tuple,  # `DeltaHeads.columns`
    width: tl.tensor,
    eps: tl.tensor,
    HK: tl.tensor,
    G: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    W: tl.constexpr,
    DK: tl.constexpr,  # K and V, rounded up to powers of two
    DV: tl.constexpr,
    FUNCTION: tl.constexpr,
) -> None:
    """A program takes one value head of one sequence, and holds its whole state."""
    sequence = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1)
    key_head = head // G
    rows = recent + sequence * W * width
    of_query = rows + head_column(columns[0], key_head, 1, K)
    of_key = rows + head_column(columns[1], key_head, 1, K)
    of_value = rows + head_column(columns[2], head, G, V)
    q = _convolve(of_query, width, conv + key_head * K * W, K, DK, W, FUNCTION)
    k = _convolve(of_key, width, conv + (HK + key_head) * K * W, K, DK, W, FUNCTION)
    v = _convolve(of_value, width, conv + (2 * HK * K + head * V) * W, V, DV, W, FUNCTION)
    q *= tl.rsqrt(tl.sum(q * q) + _L2_EPS) * K**-0.5
    k *= tl.rsqrt(tl.sum(k * k) + _L2_EPS)

    new_row = rows + (W - 1) * width
    b = tl.load(new_row + head_column(columns[4], head, G, 1)).to(tl.float32)
    a = tl.load(new_row + head_column(columns[5], head, G, 1)).to(tl.float32)
    rate = tl.exp(tl.load(a_log + head).to(tl.float32))
    decay = tl.exp(-rate * softplus(a + tl.load(dt_bias + head).to(tl.float32)))

    values = tl.arange(0, DV)
    keys = tl.arange(0, DK)[None, :]
    first_value = (sequence * HK * G + head) * V
    ptrs = states + first_value * K + values[:, None] * K + keys
    mask = (values[:, None] < V) & (keys < K) & (tl.load(live + sequence) != 0)
    state = tl.load(ptrs, mask, 0.0) * decay
    write = sigmoid(b, False) * (v - tl.sum(state * k[None, :], 1))
    state += write[:, None] * k[None, :]
    tl.store(ptrs, state, mask)

    read = tl.sum(state * q[None, :], 1)
    z = tl.load(new_row + head_column(columns[3], head, G, V) + values, values < V, 0.0)
    z = z.to(tl.float32)
    read *= tl.rsqrt(tl.sum(read * read) / V + eps) * tl.load(gain + values, values < V, 0.0)
    tl.store(out + first_value + values, read * z * sigmoid(z, False), values < V)


def decode_deltanet(
    recent: Tensor,
    weights: DeltaWeights,
    states: Tensor,
    live: Tensor,
    heads: DeltaHeads,
    eps: float,
) -> Tensor:
    out = recent.new_empty(len(recent), heads.output_width)
    _decode_deltanet_kernel[len(recent), heads.value_heads](
        recent,
        *weights,
        states,
        live,
        out,
        heads.columns,
        heads.width,
        float(eps),
        heads.key_heads,
        heads.group,
        heads.key_size,
        heads.value_size,
        heads.conv_size,
        cards.next_power_of_2(heads.key_size),
        cards.next_power_of_2(heads.value_size),
        heads.activation,
        num_warps=8,
    )
    return out


def decode_deltanet_reference(
    recent: Tensor,
    weights: DeltaWeights,
    states: Tensor,
    live: Tensor,
    heads: DeltaHeads,
    eps: float,
) -> Tensor:
    conv, a_log, dt_bias, gain = (weight.to(states.dtype) for weight in weights)
    *qkv, z, b, a = (recent[..., own].to(states.dtype) for own in heads.indices(recent.device))
    mixed = FUNCTIONS[heads.activation]((torch.cat(qkv, 2) * conv[:, 0].T).sum(1))
    q, k, v = mixed.split([part.shape[2] for part in qkv], 1)
    q, k = (
        x.unflatten(1, (-1, heads.key_size, 1)).repeat_interleave(heads.group, 1) for x in (q, k)
    )
    q, k = (x * torch.rsqrt(x.square().sum(2, keepdim=True) + L2_EPS) for x in (q, k))
    v = v.unflatten(1, (-1, heads.value_size, 1))

    is_live = live[:, None, None, None]
    decay = torch.exp(-a_log.exp() * F.softplus(a[:, -1] + dt_bias))
    state = states.where(is_live, 0) * decay[..., None, None]
    state += (b[:, -1, :, None, None].sigmoid() * (v - state @ k)) * k.mT
    states.copy_(state.where(is_live, states))

    read = (state @ q)[..., 0] * heads.key_size**-0.5
    normed = read * torch.rsqrt(read.square().mean(2, keepdim=True) + eps) * gain
    return (normed.flatten(1) * F.silu(z[:, -1])).to(recent.dtype)
