"""Rotary embedding, after an optional RMSNorm of each head, in place on the queries and keys of packed rows."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import cards
from .heads import Heads

ROWS = 16


class HeadNorm(NamedTuple):
    query_weight: Tensor
    key_weight: Tensor
    eps: float
    raw: Tensor  # [rows, (heads + kv_heads) * size]: the forward pass leaves the norm's input here


def turns(position: Tensor, frequencies: Tensor) -> Tensor:
    """fp32 [rows, size]: the cosines, then the sines."""
    angles = position[:, None].float() * frequencies
    return torch.cat([angles.cos(), angles.sin()], 1)


@triton.jit(do_not_specialize=["count", "heads"])
def _rotate(
    packed: tl.tensor,
    table: tl.tensor,
    query_weight: tl.tensor,
    key_weight: tl.tensor,
    raw: tl.tensor,
    sums: tl.tensor,
    eps: tl.tensor,
    count: tl.tensor,
    heads: tl.tensor,
    stride: tl.tensor,
    HALF: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    BACKWARD: tl.constexpr,
    TURNED: tl.constexpr,
) -> None:
    block, head = tl.program_id(0) // TURNED, tl.program_id(0) % TURNED
    rows, columns = (block * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None], tl.arange(0, BLOCK)[None, :]
    inside = (rows < count) & (columns < HALF)
    at = packed + rows * stride + head * 2 * HALF + columns
    x, y = tl.load(at, inside, 0.0).to(tl.float32), tl.load(at + HALF, inside, 0.0).to(tl.float32)
    angle = table + rows * 2 * HALF + columns
    cos, sin = tl.load(angle, inside, 0.0), tl.load(angle + HALF, inside, 0.0)
    if BACKWARD:
        x, y = x * cos + y * sin, y * cos - x * sin
    if raw is not None:
        weight = (query_weight if head < heads else key_weight) + columns
        wx = tl.load(weight, columns < HALF, 0.0).to(tl.float32)
        wy = tl.load(weight + HALF, columns < HALF, 0.0).to(tl.float32)
        kept = raw + (rows * TURNED + head) * 2 * HALF + columns
        if BACKWARD:
            u, v = tl.load(kept, inside, 0.0).to(tl.float32), tl.load(kept + HALF, inside, 0.0).to(tl.float32)
        else:
            u, v = x, y
            tl.store(kept, u, inside)
            tl.store(kept + HALF, v, inside)
        shrink = tl.rsqrt(tl.sum(u * u + v * v, 1, keep_dims=True) / (2 * HALF) + eps)
        u, v = u * shrink, v * shrink
        if BACKWARD:
            own = sums + (head * tl.cdiv(count, ROWS) + block).to(tl.int64) * 2 * HALF + columns
            tl.store(own, tl.sum(x * u, 0, keep_dims=True), columns < HALF)
            tl.store(own + HALF, tl.sum(y * v, 0, keep_dims=True), columns < HALF)
            x, y = x * wx, y * wy
            along = tl.sum(x * u + y * v, 1, keep_dims=True) / (2 * HALF)
            x, y = (x - u * along) * shrink, (y - v * along) * shrink
        else:
            x, y = u * wx, v * wy
    if not BACKWARD:
        x, y = x * cos - y * sin, y * cos + x * sin
    tl.debug_barrier()  # In place: a thread that shares an element with another must have read it first.
    tl.store(at, x, inside)
    tl.store(at + HALF, y, inside)


def rotate(
    packed: Tensor, table: Tensor, heads: Heads, norm: HeadNorm | None = None, backward: bool = False
) -> tuple[Tensor, Tensor] | None:
    """Backward with a norm, returns two fp32 [any, size] matrices whose column sums are its weights' gradients."""
    turned, blocks, half = heads.queries + heads.kv_count, cards.blocks(len(packed), ROWS), heads.size // 2
    sums = packed.new_empty(turned, blocks, heads.size, dtype=torch.float32) if norm and backward else None
    query_weight, key_weight, eps, raw = norm or (None, None, 0.0, None)
    _rotate[(blocks * turned,)](
        *(packed, table, query_weight, key_weight, raw, sums, eps, len(packed), heads.queries, packed.stride(0)),
        *(half, cards.power_of_two(half), ROWS, backward, turned),
    )
    return None if sums is None else (sums[: heads.queries].flatten(0, 1), sums[heads.queries :].flatten(0, 1))


def rotate_twin(
    packed: Tensor, table: Tensor, heads: Heads, norm: HeadNorm | None = None, backward: bool = False
) -> tuple[Tensor, Tensor] | None:
    turned = heads.view(packed)[:, : heads.queries + heads.kv_count]
    cos, sin = table[:, None].chunk(2, -1)

    def turn(rows: Tensor, sin: Tensor) -> Tensor:
        x, y = rows.float().chunk(2, -1)
        return torch.cat([x * cos - y * sin, y * cos + x * sin], -1)

    if norm is None:
        turned.copy_(turn(turned, -sin if backward else sin))
        return None
    weight = torch.cat([norm.query_weight.expand(heads.queries, -1), norm.key_weight.expand(heads.kv_count, -1)])
    if not backward:
        heads.view(norm.raw).copy_(turned)
    raw = heads.view(norm.raw).float()
    shrink = torch.rsqrt(raw.square().mean(-1, keepdim=True) + norm.eps)
    unit = raw * shrink
    if not backward:
        turned.copy_(turn(unit * weight, sin))
        return None
    gradient = turn(turned, -sin)
    scaled, sums = gradient * weight, (gradient * unit).sum(0)
    turned.copy_((scaled - unit * (scaled * unit).mean(-1, keepdim=True)) * shrink)
    return sums[: heads.queries], sums[heads.queries :]
