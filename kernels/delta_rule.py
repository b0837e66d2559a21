"""The forward pass of the gated delta rule, a block of rows at a time, with its gates and its norm.

Token by token, a head's state M [V, K] decays, gains a write u k', and is read by the query:

    M = alpha M;    u = beta (v - M k);    M += u k';    o = M q

Within a block each write depends on those before it. That is a triangular system, so with the
rows as matrices, M as the state before the block, and the gates of delta_blocks.py:

    solve    T = inverse(I + beta (decay * K K', below the diagonal)) beta
    scan     U = T (V - decay_in K M')
             M = decay_in[-1] M + (decay_out U)' K
    output   O = decay_in Q M' + (decay * Q K') U,  and then RMSNorm(O) * silu(z)

Only the scan goes from block to block. It holds M and U transposed, so that each of its products
takes the last one's result from registers.

The shapes are those of delta_heads.py and delta_blocks.py, and:
    qkv   [2 HK + HV, N, B, D]: short_conv.py's result
    PART  how many of a head's D columns a kernel takes at a time
"""

import triton
import triton.language as tl

from .activations import sigmoid
from .delta_blocks import (
    DECAY_IN,
    DECAY_OUT,
    FIRST,
    LOG_DECAY,
    block_decay,
    decay_between,
    dot,
    gates_of,
    head_and_block,
    head_column,
    lag,
    load_decay,
    load_gate,
    matrix,
    one_head,
    row_dots,
    sees,
    segment_ends,
    softplus,
    state_part,
    tile,
)
from .launch import Kernel
from .operands import load_tile, store_tile


@triton.jit
def _invert(lower: tl.tensor) -> tl.tensor:
    """The inverse of I + lower [B, B], on the matrix units. Only what is below the diagonal counts.

    Each round joins pairs of inverted diagonal blocks X and Y, whose corner is -Y lower X. Unlike a
    sum of powers, no term can grow: with keys of unit length every entry is within [-1, 1].
    """
    B: tl.constexpr = lower.shape[0]
    rows = tl.arange(0, B)[:, None]
    columns = tl.arange(0, B)[None, :]
    # Two rows first share a diagonal block when its size passes this.
    distance = tl.where(rows > columns, rows ^ columns, 0)
    inverse = tl.where(distance == 1, -lower, (rows == columns).to(lower.dtype))
    for level in tl.static_range(1, B.value.bit_length() - 1):
        is_corner = distance >> level == 1
        corners = dot(dot(inverse, tl.where(is_corner, lower, 0.0)), inverse)
        inverse -= corners.to(lower.dtype)
    return inverse


@Kernel
@triton.jit(do_not_specialize=["S", "HK"])
def delta_solve_kernel(
    qkv: tl.tensor,
    projected: tl.tuple,
    b_columns: tl.tuple,
    a_columns: tl.tuple,
    a_log: tl.tensor,  # [HV]
    dt_bias: tl.tensor,  # [HV]
    start: tl.tensor,  # [S]
    gates: tl.tensor,  # written
    inverses: tl.tensor,  # [HV, N, B, B], written: T
    S: tl.tensor,
    HK: tl.tensor,
    G: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    B: tl.constexpr,
    D: tl.constexpr,
    PART: tl.constexpr,
) -> None:
    """A program takes one block of one value head. Rows past the end leave the state as it is."""
    head, block, N = head_and_block(HK * G)
    index = tl.arange(0, B)
    rows = block * B + index
    row_ptrs = projected[0] + rows.to(tl.int64) * projected[3]
    b = tl.load(row_ptrs + head_column(b_columns, head, G, 1), rows < S, 0.0).to(tl.float32)
    a = tl.load(row_ptrs + head_column(a_columns, head, G, 1), rows < S, 0.0).to(tl.float32)
    rate = tl.exp(tl.load(a_log + head).to(tl.float32))
    g = tl.where(rows < S, -rate * softplus(a + tl.load(dt_bias + head).to(tl.float32)), 0.0)
    beta = tl.where(rows < S, sigmoid(b, False), 0.0)

    first = tl.maximum(tl.load(start + tl.minimum(rows, S - 1)) - block * B, -1)
    log_decay = tl.sum(tl.where(sees(first), g[None, :], 0.0), 1)
    last_log_decay = tl.sum(tl.where(index == B - 1, log_decay, 0.0))
    decay_out = tl.where(index >= tl.max(first), tl.exp(last_log_decay - log_decay), 0.0)
    own_gates = gates_of(gates, head, block, N, B) + index
    tl.store(own_gates + LOG_DECAY * B, log_decay)
    tl.store(own_gates + DECAY_IN * B, tl.where(first < 0, tl.exp(log_decay), 0.0))
    tl.store(own_gates + DECAY_OUT * B, decay_out)
    tl.store(own_gates + FIRST * B, first.to(tl.float32))

    keys = matrix(qkv, HK + head // G, block, N, B * D)
    lower = row_dots(keys, keys, B, D, PART) * decay_between(log_decay, first) * beta[:, None]
    if qkv.dtype.element_ty != tl.float32:
        lower = lower.to(tl.float16)  # The values are small, and it has three bits more than bf16.
    inverse = _invert(lower).to(tl.float32) * beta[None, :]
    tl.store(matrix(inverses, head, block, N, B * B) + tile(B, B, B), inverse)


@Kernel
@triton.jit(do_not_specialize=["N", "HK"])
def delta_scan_kernel(
    qkv: tl.tensor,
    gates: tl.tensor,
    inverses: tl.tensor,
    start: tl.tensor,
    first_state: tl.tensor,  # fp32 [HV, V, K]
    last_state: tl.tensor,  # likewise, written
    states: tl.tensor,  # [HV, N, D, D], written: M before each block
    writes: tl.tensor,  # [HV, N, B, D], written: U
    N: tl.tensor,
    HK: tl.tensor,
    G: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    B: tl.constexpr,
    D: tl.constexpr,
    PART: tl.constexpr,
) -> None:
    """A program takes PART rows of one head's state through the blocks after `low`, up to `high`.

    Block `low` belongs to the program before it, and is run here only for the state that it leaves.
    """
    head, part, carried, in_head = state_part(K, V, D, PART)
    low, high = segment_ends(start, N, B)
    state = tl.load(first_state + carried, in_head & (low < 0), 0.0)

    for block in range(tl.maximum(low, 0), tl.minimum(high + 1, N)):
        own_gates = gates_of(gates, head, block, N, B)
        kept = block_decay(own_gates, B)
        k = tl.load(matrix(qkv, HK + head // G, block, N, B * D) + tile(B, D, D))
        v = tl.load(matrix(qkv, 2 * HK + head, block, N, B * D) + part + tile(B, PART, D))
        inverse = tl.load(matrix(inverses, head, block, N, B * B) + tile(B, B, B))
        own_states = matrix(states, head, block, N, D * D) + part * D
        tl.store(own_states + tile(PART, D, D), state.to(k.dtype), block > low)

        recalled = dot(state, k.T) * load_gate(own_gates, DECAY_IN, B)[None, :]
        u = dot(v.T - recalled, inverse.T)
        own_writes = matrix(writes, head, block, N, B * D) + part
        tl.store(own_writes + tile(B, PART, D), u.to(k.dtype).T, block > low)
        u *= load_gate(own_gates, DECAY_OUT, B)[None, :]
        state = dot(u, k, state * kept)

    tl.store(last_state + carried, state, in_head & (high == N))


@Kernel
@triton.jit(do_not_specialize=["HK"])
def delta_output_kernel(
    qkv: tl.tensor,
    gates: tl.tensor,
    states: tl.tensor,
    writes: tl.tensor,
    projected: tl.tuple,
    z_columns: tl.tuple,
    gain: tl.tensor,  # [V]
    eps: tl.tensor,
    reads: tl.tensor,  # [HV, N, B, D], written: O
    out: tl.tuple,  # [S, HV V], written
    HK: tl.tensor,
    G: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    B: tl.constexpr,
    D: tl.constexpr,
    PART: tl.constexpr,
) -> None:
    """A program takes one block of one value head."""
    head, block, N = head_and_block(HK * G)
    own_gates = gates_of(gates, head, block, N, B)
    queries = matrix(qkv, head // G, block, N, B * D)
    keys = matrix(qkv, HK + head // G, block, N, B * D)
    state = matrix(states, head, block, N, D * D)

    scores = tl.zeros((B, B), tl.float32)
    o = tl.zeros((B, D), tl.float32)
    for column in range(0, D, PART):
        q = tl.load(queries + column + tile(B, PART, D))
        scores = dot(q, tl.load(keys + column + tile(B, PART, D)).T, scores)
        o = dot(q, tl.load(state + column + tile(D, PART, D)).T, o)
    u = tl.load(matrix(writes, head, block, N, B * D) + tile(B, D, D))
    o *= load_gate(own_gates, DECAY_IN, B)[:, None]
    o = dot(tl.where(lag(B) >= 0, scores * load_decay(own_gates, B), 0.0), u, o).to(u.dtype)
    tl.store(matrix(reads, head, block, N, B * D) + tile(B, D, D), o)

    o = o.to(tl.float32)
    columns = tl.arange(0, D)
    z_head = one_head(projected, head_column(z_columns, head, G, V), V)
    z = load_tile(z_head, block * B, 0, B, D, False).to(tl.float32)
    normed = o * tl.rsqrt(tl.sum(o * o, 1) / V + eps)[:, None]
    normed *= tl.load(gain + columns, columns < V, 0.0).to(tl.float32)[None, :]
    store_tile(one_head(out, head * V, V), block * B, 0, normed * z * sigmoid(z, False), False)
