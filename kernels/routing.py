"""Chooses each row's experts, and sorts those choices by expert. No count ever leaves the device.

Every tp rank routes every row. So the router's matmul is part of this kernel, which has one tile
and is not tuned: the ranks get the same bits, and make the same choices.

Shapes:
    T, H      the batch's rows, and the hidden size
    E, TOP_K  the experts, and how many each row chooses. BE and BT are those rounded up to a
              power of two.
    BM, BK    a program's rows, and its step along H
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import cards
from .launch import Kernel, compiling_only
from .operands import load_tile, pointer_operand, store_tile

MAX_EXPERTS = 512


class Routing(NamedTuple):
    """What a router has decided for a batch."""

    logits: Tensor  # fp32 [T, E]
    experts: Tensor  # int16 [T, TOP_K], the likeliest first
    weights: Tensor  # fp32 [T, TOP_K]
    # fp32 [2, E], over the real rows: the summed probabilities, and how often each was chosen
    usage: Tensor


class ExpertGroups(NamedTuple):
    """The rows' choices, sorted by expert. In that order they are the grouped rows.

    A row's j-th choice has the number row * TOP_K + j.
    """

    order: Tensor  # int32 [T * TOP_K]: each grouped row's choice
    edges: Tensor  # int32 [E + 1]: where each expert's grouped rows begin
    weights: Tensor  # fp32 [T, TOP_K]

    @classmethod
    def of(cls, routing: Routing) -> "ExpertGroups":
        experts, order = routing.experts.flatten().sort(stable=True)
        E = routing.logits.shape[1]
        every_expert = torch.arange(E + 1, dtype=experts.dtype, device=experts.device)
        order = order.int()
        edges = torch.searchsorted(experts, every_expert, out_int32=True)
        return cls(order, edges, routing.weights)

    @classmethod
    def one(cls, weights: Tensor) -> "ExpertGroups":
        """A single expert that takes every row, with these [T, 1] weights."""
        T = len(weights)
        numbers = torch.arange(T + 1, dtype=torch.int32, device=weights.device)
        return cls(order=numbers[:-1], edges=numbers[::T].contiguous(), weights=weights)

    @property
    def k(self) -> int:
        return self.weights.shape[1]


@Kernel
@triton.jit
def _router_fwd_kernel(
    x: tl.tuple,  # [T, H]
    router: tl.tuple,  # [E, H]
    real: tl.tensor,  # bool [T]
    logits: tl.tuple,  # fp32 [T, E], written, as are the next three
    experts: tl.tensor,  # int16 [T, TOP_K]
    weights: tl.tensor,  # fp32 [T, TOP_K]
    usage: tl.tensor,  # fp32 [programs, 2, E]
    E: tl.constexpr,
    TOP_K: tl.constexpr,
    NORMALISED: tl.constexpr,
    BM: tl.constexpr,
    BE: tl.constexpr,
    BK: tl.constexpr,
    BT: tl.constexpr,
) -> None:
    """A program takes BM rows through the matmul, the softmax and the top k."""
    _, T, H, _ = x
    m = tl.program_id(0) * BM
    expert_ids = tl.arange(0, BE)[None, :]
    choice_ids = tl.arange(0, BT)[None, :]
    rows = m + tl.arange(0, BM)[:, None]

    z = tl.zeros((BM, BE), tl.float32)
    for k in range(0, H, BK):
        x_tile = load_tile(x, m, k, BM, BK, False)
        router_tile = load_tile(router, 0, k, BE, BK, False)
        z = tl.dot(x_tile, router_tile.T, z, input_precision="ieee")
    store_tile(logits, m, 0, z, False)

    z = tl.where(expert_ids < E, z, -float("inf"))
    p = tl.exp(z - tl.max(z, 1, keep_dims=True))
    p /= tl.sum(p, 1, keep_dims=True)
    is_real = tl.load(real + rows, rows < T, 0) != 0
    usage_ptrs = usage + tl.program_id(0) * 2 * E + expert_ids
    tl.store(usage_ptrs, tl.sum(tl.where(is_real, p, 0.0), 0, keep_dims=True), expert_ids < E)

    remaining = tl.where(expert_ids < E, p, -1.0)  # An expert that is taken falls to -1 too.
    top_experts = tl.zeros((BM, BT), tl.int32)
    top_weights = tl.zeros((BM, BT), tl.float32)
    for choice in range(TOP_K):
        best = tl.max(remaining, 1, keep_dims=True)
        # A row of NaN too gets a real expert. Its weight is read from p, since `best` hides a NaN.
        expert = tl.min(tl.where(remaining == best, expert_ids, E - 1), 1, keep_dims=True)
        weight = tl.sum(tl.where(expert_ids == expert, p, 0.0), 1, keep_dims=True)
        top_experts = tl.where(choice_ids == choice, expert, top_experts)
        top_weights = tl.where(choice_ids == choice, weight, top_weights)
        remaining = tl.where(expert_ids == expert, -1.0, remaining)
    count_ptrs = usage_ptrs + E
    taken = tl.where(is_real & (remaining < 0), 1.0, 0.0)
    tl.store(count_ptrs, tl.sum(taken, 0, keep_dims=True), expert_ids < E)

    if NORMALISED:
        top_weights /= tl.sum(top_weights, 1, keep_dims=True)
    mask = (rows < T) & (choice_ids < TOP_K)
    tl.store(experts + rows * TOP_K + choice_ids, top_experts, mask)
    tl.store(weights + rows * TOP_K + choice_ids, top_weights, mask)


def router_fwd(x: Tensor, router: Tensor, real: Tensor, k: int, normalised: bool) -> Routing:
    """Each row's k likeliest experts under softmax(x [T, H] @ router [E, H].T)."""
    T = len(x)
    E = len(router)
    padded_experts = max(cards.next_power_of_2(E), 16)
    fp32 = x.itemsize == 4
    block_rows = 16 if fp32 or padded_experts > 128 else 32
    block_depth = 16 if fp32 else min(8192 // padded_experts, 64)
    programs = cards.ceil_div(T, block_rows)

    logits = x.new_empty(T, E, dtype=torch.float32)
    weights = x.new_empty(T, k, dtype=torch.float32)
    usage = x.new_empty(programs, 2, E, dtype=torch.float32)
    experts = x.new_empty(T, k, dtype=torch.int16)
    _router_fwd_kernel[(programs,)](
        pointer_operand(x),
        pointer_operand(router),
        real,
        pointer_operand(logits),
        experts,
        weights,
        usage,
        E,
        k,
        normalised,
        block_rows,
        padded_experts,
        block_depth,
        cards.next_power_of_2(k),
        num_warps=4 if padded_experts <= 128 else 8,
    )
    if compiling_only():  # Nothing has written them, and others use them as indices.
        experts.zero_()
    return Routing(logits, experts, weights, usage.sum(0))


def router_fwd_reference(
    x: Tensor,
    router: Tensor,
    real: Tensor,
    k: int,
    normalised: bool,
) -> Routing:
    logits = x.float() @ router.float().T
    p = logits.softmax(1)
    weights, experts = p.topk(k)
    taken = torch.zeros_like(p).scatter_(1, experts, 1.0)
    usage = torch.stack([p, taken]).where(real[:, None], 0).sum(1)
    if normalised:
        weights = weights / weights.sum(1, keepdim=True)
    return Routing(logits, experts.short(), weights, usage)


def logit_gradient(
    routing: Routing,
    normalised: bool,
    d_weights: Tensor,
    d_probabilities: Tensor | None,
) -> Tensor:
    """The fp32 [T, E] gradient of the router's logits. Being small, it has no kernel.

    `d_weights` is [T, TOP_K]. `d_probabilities` is that of the whole softmax, and broadcasts to it.
    """
    p = routing.logits.softmax(1)
    index = routing.experts.long()
    if normalised:
        d_weights = d_weights - (d_weights * routing.weights).sum(1, keepdim=True)
        d_weights /= p.gather(1, index).sum(1, keepdim=True)
    d_p = torch.zeros_like(p).scatter_(1, index, d_weights)
    if d_probabilities is not None:
        d_p.add_(d_probabilities)
    d_p.mul_(p)
    return d_p.addcmul_(p, d_p.sum(1, keepdim=True), value=-1)
