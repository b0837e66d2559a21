"""The backward pass of delta_rule.py, whose names and shapes these are.

With dM as the gradient of the state after a block:

    output   dO and dz from the norm's gradient;  dU = (decay * Q K')' dO
    scan     dV = T' (dU + decay_out K dM')
             dM = decay_in[-1] dM + (decay_in dO)' Q - (decay_in dV)' K
    inputs   all else, from dO U' and dV U', which are the gradients of the two triangles

No kernel adds to what another program writes, so the bits repeat. A triangle's transpose is
multiplied anew: on sm_90, a product that is transposed into another has been miscompiled by the
tools of Triton 3.4 to 3.7.0 (flash-linear-attention's issue 640).
"""

import triton
import triton.language as tl

from .activations import sigmoid, value_and_slope
from .delta_blocks import (
    DECAY_IN,
    DECAY_OUT,
    FIRST,
    block_decay,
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


@Kernel
@triton.jit(do_not_specialize=["HK"])
def delta_output_bwd_kernel(
    qkv: tl.tensor,
    gates: tl.tensor,
    reads: tl.tensor,
    projected: tl.tuple,
    z_columns: tl.tuple,
    gain: tl.tensor,
    eps: tl.tensor,
    d_out: tl.tuple,  # [S, HV V]
    d_projected: tl.tuple,  # z's columns are written
    d_reads: tl.tensor,  # [HV, N, B, D], written: dO
    d_writes: tl.tensor,  # likewise: dU, as far as it comes from the block's own rows
    gain_sums: tl.tensor,  # fp32 [HV, N, V], written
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
    queries = matrix(qkv, head // G, block, N, B * D)
    keys = matrix(qkv, HK + head // G, block, N, B * D)
    own_reads = matrix(reads, head, block, N, B * D)
    z_column = head_column(z_columns, head, G, V)
    z_head = one_head(projected, z_column, V)
    d_out_head = one_head(d_out, head * V, V)

    # The norm's two sums over each row, and the scores' transpose.
    scores = tl.zeros((B, B), tl.float32)
    squares = tl.zeros((B,), tl.float32)
    dots = tl.zeros((B,), tl.float32)
    for column in range(0, D, PART):
        k = tl.load(keys + column + tile(B, PART, D))
        scores = dot(k, tl.load(queries + column + tile(B, PART, D)).T, scores)
        columns = column + tl.arange(0, PART)
        o = tl.load(own_reads + column + tile(B, PART, D)).to(tl.float32)
        z = load_tile(z_head, block * B, column, B, PART, False).to(tl.float32)
        dy = load_tile(d_out_head, block * B, column, B, PART, False).to(tl.float32)
        w = tl.load(gain + columns, columns < V, 0.0).to(tl.float32)[None, :]
        squares += tl.sum(o * o, 1)
        dots += tl.sum(o * w * dy * z * sigmoid(z, False), 1)
    scores *= load_decay(gates_of(gates, head, block, N, B), B)
    scores = tl.where(lag(B) <= 0, scores, 0.0).to(qkv.dtype.element_ty)
    rstd = tl.rsqrt(squares / V + eps)[:, None]
    mean_dot = dots[:, None] * rstd / V

    for column in range(0, D, PART):
        columns = column + tl.arange(0, PART)
        normed = tl.load(own_reads + column + tile(B, PART, D)).to(tl.float32) * rstd
        z = load_tile(z_head, block * B, column, B, PART, False).to(tl.float32)
        dy = load_tile(d_out_head, block * B, column, B, PART, False).to(tl.float32)
        w = tl.load(gain + columns, columns < V, 0.0).to(tl.float32)[None, :]
        gate, slope = value_and_slope(z, "silu", False)
        dz = dy * normed * w * slope
        store_tile(one_head(d_projected, z_column, V), block * B, column, dz, False)
        own_sums = matrix(gain_sums, head, block, N, V)
        tl.store(own_sums + columns, tl.sum(dy * gate * normed, 0), columns < V)

        do = ((dy * gate * w - normed * mean_dot) * rstd).to(scores.dtype)
        offsets = column + tile(B, PART, D)
        tl.store(matrix(d_reads, head, block, N, B * D) + offsets, do)
        tl.store(matrix(d_writes, head, block, N, B * D) + offsets, dot(scores, do))


@Kernel
@triton.jit(do_not_specialize=["N", "HK"])
def delta_scan_bwd_kernel(
    qkv: tl.tensor,
    gates: tl.tensor,
    inverses: tl.tensor,
    start: tl.tensor,
    d_reads: tl.tensor,
    d_writes: tl.tensor,
    d_last_state: tl.tensor,  # fp32 [HV, V, K]
    d_first_state: tl.tensor,  # likewise, written
    d_states: tl.tensor,  # [HV, N, D, D], written: dM after each block
    d_values: tl.tensor,  # [HV, N, B, D], written: dV
    N: tl.tensor,
    HK: tl.tensor,
    G: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    B: tl.constexpr,
    D: tl.constexpr,
    PART: tl.constexpr,
) -> None:
    """A program takes PART rows of one head's dM back through the blocks before `high`, to `low`.

    Block `high` belongs to the program after it, and is run here only for the dM that it leaves.
    """
    head, part, carried, in_head = state_part(K, V, D, PART)
    low, high = segment_ends(start, N, B)
    d_state = tl.load(d_last_state + carried, in_head & (high == N), 0.0)

    last = tl.minimum(high, N - 1)
    for step in range(last + 1 - tl.maximum(low, 0)):
        block = last - step
        own_gates = gates_of(gates, head, block, N, B)
        kept = block_decay(own_gates, B)
        own_columns = part + tile(B, PART, D)
        q = tl.load(matrix(qkv, head // G, block, N, B * D) + tile(B, D, D))
        k = tl.load(matrix(qkv, HK + head // G, block, N, B * D) + tile(B, D, D))
        inverse = tl.load(matrix(inverses, head, block, N, B * B) + tile(B, B, B))
        do = tl.load(matrix(d_reads, head, block, N, B * D) + own_columns)
        du = tl.load(matrix(d_writes, head, block, N, B * D) + own_columns)
        own_states = matrix(d_states, head, block, N, D * D) + part * D
        tl.store(own_states + tile(PART, D, D), d_state.to(k.dtype), block < high)

        dv = dot(du.T + dot(d_state, k.T) * load_gate(own_gates, DECAY_OUT, B)[None, :], inverse)
        own_values = matrix(d_values, head, block, N, B * D)
        tl.store(own_values + own_columns, dv.to(k.dtype).T, block < high)
        decay_in = load_gate(own_gates, DECAY_IN, B)[None, :]
        d_state = dot(do.T * decay_in, q, d_state * kept)
        d_state = dot(-dv * decay_in, k, d_state)

    tl.store(d_first_state + carried, d_state, in_head & (low < 0) & (high >= 0))


@triton.jit
def _times_state(
    rows: tl.tensor,
    state: tl.tensor,
    B: tl.constexpr,
    D: tl.constexpr,
    PART: tl.constexpr,
) -> tl.tensor:
    """The fp32 product of a [B, D] matrix and PART columns of a [D, D] one, from pointers."""
    return dot(tl.load(rows + tile(B, D, D)), tl.load(state + tile(D, PART, D)))


@triton.jit
def _dots_by_row(a: tl.tensor, b: tl.tensor, R: tl.constexpr, D: tl.constexpr) -> tl.tensor:
    """Each row of a times that row of b, as fp32 [R], from pointers to two [R, D] matrices."""
    return tl.sum(tl.load(a + tile(R, D, D)).to(tl.float32) * tl.load(b + tile(R, D, D)), 1)


@Kernel
@triton.jit(do_not_specialize=["S", "HK"])
def delta_inputs_bwd_kernel(
    qkv: tl.tensor,
    gates: tl.tensor,
    states: tl.tensor,
    writes: tl.tensor,
    d_reads: tl.tensor,
    d_states: tl.tensor,
    projected: tl.tuple,
    b_columns: tl.tuple,
    a_columns: tl.tuple,
    a_log: tl.tensor,
    dt_bias: tl.tensor,
    d_qkv: tl.tensor,  # [3 HV, N, B, D]: each value head's dQ and dK are written, before its dV
    d_projected: tl.tuple,  # b's and a's columns are written
    gate_sums: tl.tensor,  # fp32 [2, N, HV], written: the terms of a_log's and dt_bias's gradients
    S: tl.tensor,
    HK: tl.tensor,
    G: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    B: tl.constexpr,
    D: tl.constexpr,
    PART: tl.constexpr,
) -> None:
    """A program takes one block of one value head.

    A row's decay acts on whatever passes from before the row to it or beyond. Only such terms are
    summed for its gradient. With the diagonal among them, rounding would swamp a strong decay's.
    """
    HV = HK * G
    head, block, N = head_and_block(HV)
    dtype = qkv.dtype.element_ty
    index = tl.arange(0, B)
    own_gates = gates_of(gates, head, block, N, B)
    queries = matrix(qkv, head // G, block, N, B * D)
    keys = matrix(qkv, HK + head // G, block, N, B * D)
    own_writes = matrix(writes, head, block, N, B * D)
    own_d_reads = matrix(d_reads, head, block, N, B * D)
    d_values = matrix(d_qkv, 2 * HV + head, block, N, B * D)
    state = matrix(states, head, block, N, D * D)
    d_state = matrix(d_states, head, block, N, D * D)
    decay_in = load_gate(own_gates, DECAY_IN, B)[:, None]
    below = lag(B) > 0

    # 1. The triangle of the scores, and dQ.
    d_scores = row_dots(own_d_reads, own_writes, B, D, PART) * load_decay(own_gates, B)
    crossing = tl.where(below, d_scores * row_dots(queries, keys, B, D, PART), 0.0)
    d_log_decay = tl.sum(crossing, 1) - tl.sum(crossing, 0)
    d_scores = tl.where(lag(B) >= 0, d_scores, 0.0).to(dtype)
    for column in range(0, D, PART):
        offsets = column + tile(B, PART, D)
        dq = _times_state(own_d_reads, state + column, B, D, PART) * decay_in
        d_log_decay += tl.sum(dq * tl.load(queries + offsets), 1)
        dq = dot(d_scores, tl.load(keys + offsets), dq)
        tl.store(matrix(d_qkv, head, block, N, B * D) + offsets, dq)

    # 2. The triangle of the keys' overlaps with its transpose, and that of the scores' transpose.
    d_overlaps = tl.where(below, row_dots(d_values, own_writes, B, D, PART), 0.0)
    d_overlaps = tl.where(lag(B) < 0, row_dots(own_writes, d_values, B, D, PART), d_overlaps)
    d_overlaps *= -load_decay(own_gates, B)
    crossing = tl.where(below, d_overlaps * row_dots(keys, keys, B, D, PART), 0.0)
    d_log_beta = tl.sum(crossing, 1)
    d_log_decay += d_log_beta - tl.sum(crossing, 0)
    d_overlaps = d_overlaps.to(dtype)
    d_scores = row_dots(own_writes, own_d_reads, B, D, PART) * load_decay(own_gates, B)
    d_scores = tl.where(below, 0.0, d_scores).to(dtype)

    # 3. dK. The keys read the state before the block, and write to the one after it.
    leaving = tl.zeros((B,), tl.float32)  # from each row to the rows after the block
    for column in range(0, D, PART):
        offsets = column + tile(B, PART, D)
        k = tl.load(keys + offsets)
        dk = _times_state(d_values, state + column, B, D, PART) * -decay_in
        recalled = tl.sum(dk * k, 1)
        d_log_decay += recalled
        d_log_beta += recalled
        writing = _times_state(own_writes, d_state + column, B, D, PART)
        writing *= load_gate(own_gates, DECAY_OUT, B)[:, None]
        leaving += tl.sum(writing * k, 1)
        dk = dot(d_overlaps, k, dot(d_scores, tl.load(queries + offsets), dk + writing))
        tl.store(matrix(d_qkv, HV + head, block, N, B * D) + offsets, dk)

    values = matrix(qkv, 2 * HK + head, block, N, B * D)
    d_log_beta += _dots_by_row(values, d_values, B, D)
    passing = tl.zeros((PART,), tl.float32)  # from the rows before the block to those after it
    for row in range(0, D, PART):
        passing += _dots_by_row(state + row * D, d_state + row * D, PART, D)

    # 4. The gates. A document's first row has no state to decay.
    rows = block * B + index
    first = load_gate(own_gates, FIRST, B).to(tl.int32)
    terms = tl.where(sees(first), d_log_decay[:, None], 0.0)
    terms += tl.where(lag(B) < 0, leaving[:, None], 0.0)
    dg = tl.sum(terms, 0) + tl.sum(passing) * block_decay(own_gates, B)
    dg = tl.where((rows < S) & (first < index), dg, 0.0)

    a_column = head_column(a_columns, head, G, 1)
    b_column = head_column(b_columns, head, G, 1)
    row_ptrs = projected[0] + rows.to(tl.int64) * projected[3]
    beta = sigmoid(tl.load(row_ptrs + b_column, rows < S, 0.0).to(tl.float32), False)
    a = tl.load(row_ptrs + a_column, rows < S, 0.0)
    a = a.to(tl.float32) + tl.load(dt_bias + head).to(tl.float32)
    d_softplus = -dg * tl.exp(tl.load(a_log + head).to(tl.float32))
    da = d_softplus * sigmoid(a, False)
    row_ptrs = d_projected[0] + rows.to(tl.int64) * d_projected[3]
    tl.store(row_ptrs + a_column, da, rows < S)
    tl.store(row_ptrs + b_column, d_log_beta * (1 - beta), rows < S)
    tl.store(gate_sums + block * HV + head, tl.sum(d_softplus * softplus(a)))
    tl.store(gate_sums + (N + block) * HV + head, tl.sum(da))
