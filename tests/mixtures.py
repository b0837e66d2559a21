"""Mixtures of experts in plain torch, in which every expert takes every row."""

import torch
import torch.nn.functional as F

from domino_triton.kernels.gating import Gating


def plain_routing(logits, rule, selection_bias=None):
    """Returns the weights and the experts, each [rows, top_k]."""
    scores = logits.sigmoid() if rule.score == "sigmoid" else logits.softmax(1)
    ranked = scores.detach() + (0 if selection_bias is None else selection_bias)
    if rule.groups > 1:
        in_order = ranked.view(len(logits), rule.groups, -1).sort(descending=True).values
        worth = in_order[..., 0] + (in_order[..., 1] if rule.score == "sigmoid" else 0)
        is_open = worth >= worth.sort(descending=True).values[:, rule.top_groups - 1, None]
        ranked = ranked - 1000 * ~is_open.repeat_interleave(in_order.shape[2], 1)
    chosen = ranked.argsort(descending=True)[:, : rule.top_k]
    weights = scores.gather(1, chosen)
    return rule.scale * (weights / weights.sum(1, True) if rule.normalised else weights), chosen


def plain_gating(pre, function, gating):
    gate, up = pre.unflatten(-1, (-1, 2)).unbind(-1) if gating.interleaved else pre.chunk(2, -1)
    if gating.clamp is None:
        return function(gate) * up
    alpha, limit = gating.clamp
    gate = gate.clamp(max=limit)
    return gate * torch.sigmoid(alpha * gate) * (1 + up.clamp(-limit, limit))


def plain_mixture(weights, x, rule, gating, linear=F.linear):
    """A stack of one `Experts` with SiLU. `linear` stands for the experts' matmuls."""
    w = {name.removeprefix("layers.0."): each for name, each in weights.items()}
    h = F.rms_norm(x, x.shape[-1:], w["norm.weight"], 1e-5).flatten(0, -2)
    logits = F.linear(h, w["router.weight"], w.get("router.bias"))
    shares, chosen = plain_routing(logits, rule, w.get("router.e_score_correction_bias"))
    shares = torch.zeros_like(logits).scatter(1, chosen, shares)
    shares = shares * w.get("router.per_expert_scale", 1)

    def gate_up(bank, ending, dim):
        if f"{bank}.gate.{ending}" not in w:
            return w.get(f"{bank}.gate_up.{ending}")
        return torch.cat([w[f"{bank}.gate.{ending}"], w[f"{bank}.up.{ending}"]], dim)

    y = torch.zeros_like(h)
    biases = gate_up("experts", "bias", 1)
    for n, matrix in enumerate(gate_up("experts", "weight", 1)):
        pre = linear(h, matrix) + (0 if biases is None else biases[n])
        activation = plain_gating(pre, F.silu, gating) * shares[:, n, None]
        y = y + linear(activation, w["experts.down.weight"][n])
    if biases is not None:
        y = y + shares @ w["experts.down.bias"]
    if "shared.down.weight" in w:
        activation = plain_gating(linear(h, gate_up("shared", "weight", 0)), F.silu, Gating("silu"))
        y = y + linear(activation, w["shared.down.weight"])
    return x + y.view_as(x)
