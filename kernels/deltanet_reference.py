"""deltanet.py's interface in torch, with the shapes of delta_heads.py and gradients by autograd.

Further shapes:
    N, B  the blocks of rows, and the rows in each
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .activations import FUNCTIONS
from .delta_heads import L2_EPS, Carry, DeltaHeads, DeltaWeights

BLOCK = 64


def _short_conv(x: Tensor, weight: Tensor, start: Tensor) -> Tensor:
    """The causal convolution [S, C] of x [W - 1 + S, C], within each document."""
    taps = weight.shape[-1]
    rows = len(start)
    earlier = torch.arange(rows, device=x.device) - start
    out = x[taps - 1 :] * weight[:, 0, -1]
    for tap in range(taps - 1):
        seen = (earlier >= taps - 1 - tap)[:, None]
        out = out + x[tap : tap + rows].where(seen, 0) * weight[:, 0, tap]
    return out


def _in_blocks(x: Tensor, block: int) -> Tensor:
    """[S, HV, size] as [N, HV, B, size], filled up with zeros."""
    padded = F.pad(x, (0, 0, 0, 0, 0, -len(x) % block))
    return padded.unflatten(0, (-1, block)).transpose(1, 2)


def _delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    start: Tensor,
    state: Tensor,
) -> tuple[Tensor, Tensor]:
    """The output [S, HV, V] and the last state, a block at a time as delta_rule.py describes.

    q and k are [S, HV, K], and the log of the decay g and the write strength beta [S, HV, 1].
    """
    rows = len(q)
    block = min(BLOCK, rows)
    q, k, v, g, beta = (_in_blocks(x, block) for x in (q, k, v, g, beta))
    index = torch.arange(len(q) * block, device=q.device)
    start = start[index.clamp(max=rows - 1)].view(-1, 1, block, 1)
    index = index.view(-1, 1, block, 1)

    total = g.cumsum(2)
    earlier = (index.mT < index) & (index.mT >= start)
    # The diagonal is a constant. Its two gradients would cancel, and swamp a strong decay's.
    identity = torch.eye(block, dtype=q.dtype, device=q.device)
    decay = (total - total.mT).where(earlier, -torch.inf).exp() + identity  # [N, HV, B, B]
    decay_in = total.exp().where(start < index[:, :, :1], 0)
    decay_out = decay[:, :, -1:].mT
    lower = (beta * decay * (k @ k.mT)).tril(-1)
    inverse = torch.linalg.solve_triangular(lower, identity, upper=False, unitriangular=True)

    states = []
    writes = []
    by_block = zip(k, v, inverse * beta.mT, decay_in, decay_out, strict=True)
    for keys, values, solve, into, out_of in by_block:
        states.append(state)
        writes.append(solve @ (values - into * (keys @ state.mT)))
        state = into[:, -1:] * state + (out_of * writes[-1]).mT @ keys
    out = decay_in * (q @ torch.stack(states).mT) + (decay * (q @ k.mT)) @ torch.stack(writes)
    return out.transpose(1, 2).flatten(0, 1)[:rows], state


def _unit_length(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + L2_EPS)


def deltanet_fwd_reference(
    projected: Tensor,
    weights: DeltaWeights,
    carry: Carry,
    start: Tensor,
    heads: DeltaHeads,
    eps: float,
) -> tuple[Tensor, Carry, Any]:
    exact = carry.state.dtype
    conv, a_log, dt_bias, gain = (weight.to(exact) for weight in weights)
    earlier = heads.conv_size - 1
    all_rows = torch.cat([carry.rows, projected])
    *qkv, z, b, a = (
        all_rows.index_select(1, own).to(exact) for own in heads.indices(projected.device)
    )

    mixed = FUNCTIONS[heads.activation](_short_conv(torch.cat(qkv, 1), conv, start))
    q, k, v = mixed.split([part.shape[1] for part in qkv], 1)
    q, k = (
        _unit_length(x.unflatten(1, (-1, heads.key_size))).repeat_interleave(heads.group, 1)
        for x in (q, k)
    )
    v = v.unflatten(1, (-1, heads.value_size))
    g = -a_log.exp() * F.softplus(a[earlier:] + dt_bias)
    beta = b[earlier:].sigmoid()

    q = q * heads.key_size**-0.5
    out, state = _delta_rule(q, k, v, g[..., None], beta[..., None], start, carry.state)
    normed = out * torch.rsqrt(out.square().mean(-1, keepdim=True) + eps) * gain
    gated = normed.flatten(1) * F.silu(z[earlier:])
    return gated.to(projected.dtype), Carry(state, all_rows[-earlier:].clone()), None


def deltanet_bwd_reference(
    projected: Tensor,
    weights: DeltaWeights,
    carry: Carry,
    start: Tensor,
    heads: DeltaHeads,
    eps: float,
    saved: Any,
    d_out: Tensor,
    d_carry: Carry,
) -> tuple[Tensor, Carry, DeltaWeights]:
    exact_weights = [weight.to(carry.state.dtype) for weight in weights]
    leaves = [each.detach().requires_grad_() for each in (projected, *carry, *exact_weights)]
    with torch.enable_grad():
        out, next_carry, _ = deltanet_fwd_reference(
            leaves[0],
            DeltaWeights(*leaves[3:]),
            Carry(*leaves[1:3]),
            start,
            heads,
            eps,
        )
    gradients = torch.autograd.grad([out, *next_carry], leaves, [d_out, *d_carry])
    d_projected, d_state, d_rows, *d_weights = gradients
    terms = DeltaWeights(*[gradient.reshape(1, -1) for gradient in d_weights])
    return d_projected, Carry(d_state, d_rows.clone()), terms
