"""Launches DeltaNet's kernels on one chunk. The reference is in deltanet_reference.py.

    forward    short_conv.py; then solve, scan and output of delta_rule.py
    backward   the scan again; output, scan and inputs of delta_rule_bwd.py; then short_conv.py

The scan is repeated because its results are half again as large as all that is kept in between.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .delta_blocks import GATES, Blocks
from .delta_heads import Carry, DeltaHeads, DeltaWeights
from .delta_rule import delta_output_kernel, delta_scan_kernel, delta_solve_kernel
from .delta_rule_bwd import (
    delta_inputs_bwd_kernel,
    delta_output_bwd_kernel,
    delta_scan_bwd_kernel,
)
from .operands import aligned_rows, pointer_operand
from .short_conv import short_conv_bwd, short_conv_fwd, taps_of


class _Saved(NamedTuple):
    """What the backward pass reads of the forward pass, under the kernels' names."""

    qkv: Tensor
    gates: Tensor
    inverses: Tensor
    reads: Tensor


def _scan(
    blocks: Blocks,
    saved: _Saved,
    start: Tensor,
    first_state: Tensor,
    last_state: Tensor,
) -> tuple[Tensor, Tensor]:
    """Returns the state before each block, and the rows' writes."""
    tile = blocks.tiles.scan
    states = blocks.empty(blocks.heads.value_heads, rows=blocks.D)
    writes = blocks.empty(blocks.heads.value_heads)
    delta_scan_kernel[blocks.scan_grid(tile)](
        saved.qkv,
        saved.gates,
        saved.inverses,
        start,
        first_state,
        last_state,
        states,
        writes,
        blocks.N,
        *blocks.sizes(tile),
        **blocks.options(tile),
    )
    return states, writes


def deltanet_fwd(
    projected: Tensor,
    weights: DeltaWeights,
    carry: Carry,
    start: Tensor,
    heads: DeltaHeads,
    eps: float,
) -> tuple[Tensor, Carry, Any]:
    blocks = Blocks.of(projected, heads)
    tiles = blocks.tiles
    HV = heads.value_heads
    z_columns, b_columns, a_columns = heads.columns[3:]
    saved = _Saved(
        qkv=short_conv_fwd(blocks, projected, carry, start, taps_of(weights.conv)),
        gates=blocks.empty(HV, GATES, tiles.block, fp32=True),
        inverses=blocks.empty(HV, columns=tiles.block),
        reads=blocks.empty(HV),
    )
    delta_solve_kernel[(HV * blocks.N,)](
        saved.qkv,
        pointer_operand(projected),
        b_columns,
        a_columns,
        weights.a_log,
        weights.dt_bias,
        start,
        saved.gates,
        saved.inverses,
        blocks.rows,
        *blocks.sizes(tiles.solve),
        **blocks.options(tiles.solve),
    )

    next_carry = Carry.empty(heads, projected.dtype, projected.device)
    earlier = len(carry.rows)
    next_carry.rows.copy_(torch.cat([carry.rows, projected[-earlier:]])[-earlier:])
    states, writes = _scan(blocks, saved, start, carry.state, next_carry.state)

    out = projected.new_empty(blocks.rows, heads.output_width)
    delta_output_kernel[(HV * blocks.N,)](
        saved.qkv,
        saved.gates,
        states,
        writes,
        pointer_operand(projected),
        z_columns,
        weights.norm,
        float(eps),
        saved.reads,
        pointer_operand(out),
        *blocks.sizes(tiles.output),
        **blocks.options(tiles.output),
    )
    return out, next_carry, saved


def deltanet_bwd(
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
    blocks = Blocks.of(projected, heads)
    tiles = blocks.tiles
    HV = heads.value_heads
    z_columns, b_columns, a_columns = heads.columns[3:]
    d_projected = aligned_rows(projected, heads.width)
    d_earlier = Carry.empty(heads, projected.dtype, projected.device)

    d_reads = blocks.empty(HV)
    d_writes = blocks.empty(HV)
    gain_sums = blocks.empty(HV, 1, heads.value_size, fp32=True)
    delta_output_bwd_kernel[(HV * blocks.N,)](
        saved.qkv,
        saved.gates,
        saved.reads,
        pointer_operand(projected),
        z_columns,
        weights.norm,
        float(eps),
        pointer_operand(d_out),
        pointer_operand(d_projected),
        d_reads,
        d_writes,
        gain_sums,
        *blocks.sizes(tiles.output_bwd),
        **blocks.options(tiles.output_bwd),
    )

    d_states = blocks.empty(HV, rows=blocks.D)
    d_qkv = blocks.empty(3 * HV)
    delta_scan_bwd_kernel[blocks.scan_grid(tiles.scan_bwd)](
        saved.qkv,
        saved.gates,
        saved.inverses,
        start,
        d_reads,
        d_writes,
        d_carry.state,
        d_earlier.state,
        d_states,
        d_qkv[2 * HV :],
        blocks.N,
        *blocks.sizes(tiles.scan_bwd),
        **blocks.options(tiles.scan_bwd),
    )
    del d_writes

    states, writes = _scan(blocks, saved, start, carry.state, torch.empty_like(carry.state))
    gate_sums = gain_sums.new_empty(2, blocks.N, HV)
    delta_inputs_bwd_kernel[(HV * blocks.N,)](
        saved.qkv,
        saved.gates,
        states,
        writes,
        d_reads,
        d_states,
        pointer_operand(projected),
        b_columns,
        a_columns,
        weights.a_log,
        weights.dt_bias,
        d_qkv,
        pointer_operand(d_projected),
        gate_sums,
        blocks.rows,
        *blocks.sizes(tiles.inputs_bwd),
        **blocks.options(tiles.inputs_bwd),
    )
    del states, writes, d_reads, d_states

    conv_sums = short_conv_bwd(
        blocks,
        projected,
        carry,
        start,
        taps_of(weights.conv),
        d_qkv,
        d_carry.rows,
        d_projected,
        d_earlier.rows.zero_(),
    )
    terms = DeltaWeights(conv_sums, gate_sums[0], gate_sums[1], gain_sums.flatten(0, 2))
    return d_projected, d_earlier, terms
