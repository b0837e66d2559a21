"""Gated DeltaNet as its definition has it: a token at a time, and each document alone."""

import torch
import torch.nn.functional as F


def unit(x):
    return x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt()


def recurrence(q, k, v, z, b, a, conv, a_log, dt_bias, gain, eps, activation=F.silu):
    """One document's output. q and k are [tokens, key heads, size], v and z by value head."""
    x = torch.cat([each.flatten(1) for each in (q, k, v)], 1).T
    x = activation(F.conv1d(F.pad(x, (conv.shape[-1] - 1, 0)), conv, groups=len(conv))).T
    parts = x.split([each[0].numel() for each in (q, k, v)], 1)
    q, k, v = (part.reshape(like.shape) for part, like in zip(parts, (q, k, v), strict=True))
    group = v.shape[1] // k.shape[1]
    q = unit(q).repeat_interleave(group, 1)[..., None] * q.shape[-1] ** -0.5
    k = unit(k).repeat_interleave(group, 1)[..., None]
    alpha = torch.exp(-a_log.exp() * F.softplus(a + dt_bias))[..., None, None]
    beta = b.sigmoid()[..., None, None]

    memory = v.new_zeros(*v.shape[1:], k.shape[2])
    results = []
    for query, key, value, kept, strength in zip(q, k, v[..., None], alpha, beta, strict=True):
        memory = memory * kept
        memory = torch.baddbmm(memory, strength * (value - memory @ key), key.mT)
        results.append(memory @ query)
    out = torch.stack(results)[..., 0]
    return (F.rms_norm(out, gain.shape, gain, eps) * F.silu(z)).flatten(1)


def parts_of(projected, key_heads, group, key_size, value_size, grouped):
    """q, k, v, z, b and a, from Qwen3.5's order of columns or from Qwen3-Next's."""
    widths = [key_size, key_size, group * value_size, group * value_size, group, group]
    if grouped:
        qkvz, ba = projected.split([key_heads * sum(widths[:4]), key_heads * 2 * group], 1)
        parts = qkvz.unflatten(1, (key_heads, -1)).split(widths[:4], 2)
        parts += ba.unflatten(1, (key_heads, -1)).split(widths[4:], 2)
    else:
        parts = projected.split([key_heads * width for width in widths], 1)
    shapes = [(-1, key_size)] * 2 + [(-1, value_size)] * 2 + [(-1,)] * 2
    return [part.reshape(len(part), *shape) for part, shape in zip(parts, shapes, strict=True)]
