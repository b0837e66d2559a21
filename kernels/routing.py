"""Chooses each row's experts, and sorts those choices by expert. No count ever leaves the device.

Every tp rank routes every row. So the router's matmul is part of this kernel, which has one tile and is not tuned: the
ranks get the same bits, and make the same choices.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import cards
from .launch import Kernel, compiling_only
from .operands import load_tile, operand, store_tile

MAX_EXPERTS = 512


class Routing(NamedTuple):
    logits: Tensor  # fp32 [rows, experts]
    experts: Tensor  # int16 [rows, k], the likeliest first
    weights: Tensor  # fp32 [rows, k]
    usage: Tensor  # fp32 [2, experts], over the real rows: the summed probabilities, and how often each was chosen


class ExpertGroups(NamedTuple):
    """A row's k choices are its entries, numbered row * k + choice. Sorted by expert, they are the grouped rows."""

    order: Tensor  # [rows * k]: each grouped row's entry
    edges: Tensor  # int32 [experts + 1]: where each expert's grouped rows begin
    weights: Tensor  # fp32 [rows, k]

    @classmethod
    def of(cls, choice: Routing) -> "ExpertGroups":
        experts, order = choice.experts.flatten().sort(stable=True)
        every = torch.arange(choice.logits.shape[1] + 1, dtype=experts.dtype, device=experts.device)
        return cls(order.int(), torch.searchsorted(experts, every, out_int32=True), choice.weights)

    @classmethod
    def one(cls, weights: Tensor) -> "ExpertGroups":
        """A single expert that takes every row."""
        every = torch.arange(len(weights) + 1, dtype=torch.int32, device=weights.device)
        return cls(every[:-1], every[:: len(weights)].contiguous(), weights)

    @property
    def k(self) -> int:
        return self.weights.shape[1]


@Kernel
@triton.jit
def _router_fwd_kernel(
    x: tl.tuple,
    router: tl.tuple,
    real: tl.tensor,
    logits: tl.tuple,
    experts: tl.tensor,
    weights: tl.tensor,
    usage: tl.tensor,
    E: tl.constexpr,
    TOP: tl.constexpr,
    NORMALISED: tl.constexpr,
    BM: tl.constexpr,
    BE: tl.constexpr,
    BK: tl.constexpr,
    BT: tl.constexpr,
) -> None:
    m, every, places = tl.program_id(0) * BM, tl.arange(0, BE)[None, :], tl.arange(0, BT)[None, :]
    rows, z = m + tl.arange(0, BM)[:, None], tl.zeros((BM, BE), tl.float32)
    for k in range(0, x[2], BK):
        z = tl.dot(
            load_tile(x, m, k, BM, BK, False),
            load_tile(router, 0, k, BE, BK, False).T,
            z,
            input_precision="ieee",
        )
    store_tile(logits, m, 0, z, False)
    z = tl.where(every < E, z, -float("inf"))
    p = tl.exp(z - tl.max(z, 1, keep_dims=True))
    p /= tl.sum(p, 1, keep_dims=True)
    counted, own = (
        tl.load(real + rows, rows < x[1], 0) != 0,
        usage + tl.program_id(0) * 2 * E + every,
    )
    tl.store(own, tl.sum(tl.where(counted, p, 0.0), 0, keep_dims=True), every < E)

    left = tl.where(every < E, p, -1.0)  # One that is taken falls to -1 too.
    chosen, shares = tl.zeros((BM, BT), tl.int32), tl.zeros((BM, BT), tl.float32)
    for place in range(TOP):
        best = tl.max(left, 1, keep_dims=True)
        expert = tl.min(
            tl.where(left == best, every, E - 1), 1, keep_dims=True
        )  # NaN too gives a real expert.
        share = tl.sum(
            tl.where(every == expert, p, 0.0), 1, keep_dims=True
        )  # Not `best`, which hides a NaN.
        chosen, shares = (
            tl.where(places == place, expert, chosen),
            tl.where(places == place, share, shares),
        )
        left = tl.where(every == expert, -1.0, left)
    tl.store(
        own + E, tl.sum(tl.where(counted & (left < 0), 1.0, 0.0), 0, keep_dims=True), every < E
    )
    if NORMALISED:
        shares /= tl.sum(shares, 1, keep_dims=True)
    inside = (rows < x[1]) & (places < TOP)
    tl.store(experts + rows * TOP + places, chosen, inside)
    tl.store(weights + rows * TOP + places, shares, inside)


def router_fwd(x: Tensor, router: Tensor, real: Tensor, k: int, normalised: bool) -> Routing:
    """The k likeliest under softmax(x router'). With `normalised`, their weights add up to 1."""
    rows, count = len(x), len(router)
    wide = max(cards.next_power_of_2(count), 16)
    block = 16 if x.itemsize == 4 or wide > 128 else 32
    programs = cards.ceil_div(rows, block)
    shapes = (rows, count), (rows, k), (programs, 2, count)
    logits, weights, usage = (x.new_empty(shape, dtype=torch.float32) for shape in shapes)
    experts = x.new_empty(rows, k, dtype=torch.int16)
    _router_fwd_kernel[(programs,)](
        *(
            operand(x, [], False),
            operand(router, [], False),
            real,
            operand(logits, [], False),
            experts,
            weights,
            usage,
        ),
        *(
            count,
            k,
            normalised,
            block,
            wide,
            16 if x.itemsize == 4 else min(8192 // wide, 64),
            cards.next_power_of_2(k),
        ),
        num_warps=4 if wide <= 128 else 8,
    )
    if compiling_only():  # Others use them as indices.
        experts.zero_()
    return Routing(logits, experts, weights, usage.sum(0))


def router_fwd_reference(
    x: Tensor, router: Tensor, real: Tensor, k: int, normalised: bool
) -> Routing:
    p = (logits := x.float() @ router.float().T).softmax(1)
    weights, experts = p.topk(k)
    taken = torch.zeros_like(p).scatter_(1, experts, 1.0)
    usage = torch.stack([p, taken]).where(real[:, None], 0).sum(1)
    return Routing(
        logits,
        experts.short(),
        weights / weights.sum(1, keepdim=True) if normalised else weights,
        usage,
    )


def logit_gradient(
    choice: Routing, normalised: bool, d_weights: Tensor, d_probabilities: Tensor | None
) -> Tensor:
    """From the gradients of the chosen weights, and of all probabilities. Being small, it has no kernel."""
    p, index = choice.logits.softmax(1), choice.experts.long()
    if normalised:
        d_weights = (d_weights - (d_weights * choice.weights).sum(1, True)) / p.gather(
            1, index
        ).sum(1, True)
    d_p = torch.zeros_like(p).scatter_(1, index, d_weights)
    d_p = (d_p if d_probabilities is None else d_p.add_(d_probabilities)).mul_(p)
    return d_p.addcmul_(p, d_p.sum(1, True), value=-1)
