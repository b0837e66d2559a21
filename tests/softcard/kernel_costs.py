"""The arithmetic and the bytes of one launch of a Triton kernel, from its arguments.

A formula takes the launch's arguments by their names in the kernel, with a host view for each
tensor or descriptor. It is called when the work runs, so it sees a replay's own masks and groups.
Arithmetic is that of the sizes given: the padding of a tile and its masked scores are left out.

A kernel with a `tl.dot` needs a formula in `ARITHMETIC`, and one that follows addresses in memory
an entry in `TABLE_SIZES`. An argument counts whole, unless `PARTS` says otherwise.
"""

from functools import partial
from types import SimpleNamespace

import torch

from tests.softcard.aten_costs import bytes_of
from tests.softcard.host_views import BelowTorch, view_of
from tests.softcard.tally import Cost


def _matrix(operand):
    """An operand's tensor. Without TMA it comes first in a tuple, before its sizes."""
    return operand[0] if isinstance(operand, tuple) else operand


def _product(operand, multiplications, low_rank=0):
    """A product of this operand's type, and any term that is in 16 bits even beside fp8."""
    if _matrix(operand).itemsize == 1:
        return Cost(flops=2 * low_rank, fp8_flops=2 * multiplications)
    return Cost(flops=2 * (multiplications + low_rank))


def _require(valid, what):
    if not valid:
        raise RuntimeError(f"softcard cannot count a kernel whose {what} were never computed")


# Matmuls.


def _limit(limit, rows):
    _require(limit is None or 0 <= int(limit) <= rows, "limits")
    return rows if limit is None else int(limit)


def _limited_sizes(given):
    limits = [getattr(given, name, None) for name in ("row_limit", "depth_limit")]
    return _limit(limits[0], given.M), _limit(limits[1], given.K)


def _matmul(given):
    paired = given.EPILOGUE == "activate" and given.aux_up is not None
    M, K = _limited_sizes(given)
    outputs = M * given.N * (2 if paired else 1)
    rank = 0 if given.low_a is None else _matrix(given.low_a).numel() // given.M
    return _product(given.a, outputs * K, outputs * rank)


def _router(given):
    low_rank = 0 if given.low_a is None else _matrix(given.low_a).numel()
    return _product(given.x, _matrix(given.x).numel() * given.E, low_rank * given.E)


def _grouped_rows(given):
    _require(given.edges[0] >= 0 and (given.edges.diff() >= 0).all(), "experts' groups")
    return int(given.edges[-1] - given.edges[0])


def _grouped_matmul(given):
    outputs = _grouped_rows(given) * given.MATRICES * given.N
    return _product(given.a, outputs * given.K, outputs * given.R)


def _grouped_weight_gradient(given):
    return _product(given.dy, _grouped_rows(given) * given.M * given.N)


# Attention. A pair is a query and a key that it sees.


def _pairs_of_queries(given):
    start = given.start[given.begin : given.end]
    keys = torch.arange(given.begin + 1, given.end + 1) - start
    _require(start.min() >= 0 and keys.min() > 0, "attention ranges")
    if given.prompts is not None:
        first, end = given.prompts
        keys += (end - first)[given.begin : given.end]
    return int(keys.sum())


def _pairs_of_keys(given):
    stop = given.stop[given.begin : given.end]
    keys = torch.arange(given.begin, given.end)
    _require((stop > keys).all(), "attention ranges")
    queries = stop.clamp(max=given.reach) - keys.clamp(min=given.first_query or 0)
    return int(queries.clamp(min=0).sum())


def _attention(given, pairs, key_products, value_products):
    columns = key_products * (given.D + given.TAIL) + value_products * given.DV
    return Cost(flops=2 * pairs * given.H * columns)


def _attention_fwd(given):
    return _attention(given, _pairs_of_queries(given), key_products=1, value_products=1)


def _attention_bwd_dq(given):
    return _attention(given, _pairs_of_queries(given), key_products=2, value_products=1)


def _attention_bwd_dkdv(given):
    key_products, value_products = {"both": (2, 2), "keys": (2, 1), "values": (1, 1)}[given.WANTED]
    return _attention(given, _pairs_of_keys(given), key_products, value_products)


def _decode_attention(given):
    first, end = given.visible.reshape(-1, 2).T
    return _attention(given, int((end - first).sum()), key_products=1, value_products=1)


# The delta rule.


def _delta(given, by_rows, by_state, inverting=0):
    """So many products of B x B x D, of B x D x D and of B x B x B, for each head and block."""
    heads, blocks = given.gates.shape[:2]
    B = given.B
    D = given.D
    each = by_rows * B * B * D + by_state * B * D * D + inverting * B**3
    return Cost(flops=2 * heads * blocks * each)


def _delta_solve(given):
    rounds = given.B.bit_length() - 2
    return _delta(given, by_rows=1, by_state=0, inverting=2 * rounds)


ARITHMETIC = {
    "_matmul_kernel": _matmul,
    "_fp8_matmul_kernel": _matmul,
    "_router_fwd_kernel": _router,
    "_grouped_matmul_kernel": _grouped_matmul,
    "_grouped_weight_gradient_kernel": _grouped_weight_gradient,
    "_grouped_fp8_weight_gradient_kernel": _grouped_weight_gradient,
    "attention_fwd_kernel": _attention_fwd,
    "attention_bwd_dq_kernel": _attention_bwd_dq,
    "attention_bwd_dkdv_kernel": _attention_bwd_dkdv,
    "_decode_attention_kernel": _decode_attention,
    "delta_solve_kernel": _delta_solve,
    "delta_scan_kernel": partial(_delta, by_rows=1, by_state=2),
    "delta_output_kernel": partial(_delta, by_rows=2, by_state=1),
    "delta_output_bwd_kernel": partial(_delta, by_rows=2, by_state=0),
    "delta_scan_bwd_kernel": partial(_delta, by_rows=1, by_state=3),
    "delta_inputs_bwd_kernel": partial(_delta, by_rows=9, by_state=3),
}


# The parts of arguments that a launch touches: for each name, an index of that size.


def _attention_parts(query_rows, key_rows):
    parts = dict.fromkeys(["queries", "query_tails", "d_out"], slice(query_rows))
    parts |= dict.fromkeys(["keys", "key_tail", "values"], slice(key_rows))
    return parts | dict.fromkeys(["lse", "delta"], (..., slice(query_rows)))


def _parts_of_queries(given):
    first_keys = given.start if given.prompts is None else given.prompts[0]
    first_key = int(first_keys[given.begin : given.end].min())
    return _attention_parts(given.end - given.begin, given.end - first_key)


def _parts_of_keys(given):
    last_query = min(int(given.stop[given.begin : given.end].max()), given.reach)
    return _attention_parts(
        last_query - (given.first_query or given.begin), given.end - given.begin
    )


def _delta_parts(given, key_tensors, values=False, gate=False):
    """It takes so many of the queries and keys, perhaps the values, and z or else b and a."""
    value_heads = given.HK * given.G
    columns = (..., slice(value_heads * (given.V if gate else 2)))
    heads = key_tensors * given.HK + (value_heads if values else 0)
    return {"qkv": slice(heads), "projected": columns, "d_projected": columns}


def _matmul_parts(given):
    M, K = _limited_sizes(given)
    if (M, K) == (given.M, given.K):
        return {}
    rows = slice(M if K else 0)
    depth = slice(K if M else 0)
    return {
        "a": (depth, rows) if given.A_TRANSPOSED else (rows, depth),
        "b": (..., depth) if given.B_TRANSPOSED else depth,
        "out": rows,
        "aux": rows,
    }


def _logits_parts(given):
    rows = slice(_limit(given.limit, len(given.logits)))
    return {"logits": rows, "teacher_logits": rows}


PARTS = {
    "_matmul_kernel": _matmul_parts,
    "_cross_entropy_fwd_kernel": _logits_parts,
    "_cross_entropy_bwd_kernel": _logits_parts,
    "_kl_fwd_kernel": _logits_parts,
    "_kl_bwd_kernel": _logits_parts,
    "delta_solve_kernel": partial(_delta_parts, key_tensors=1),
    "delta_scan_kernel": partial(_delta_parts, key_tensors=1, values=True),
    "delta_output_kernel": partial(_delta_parts, key_tensors=2, gate=True),
    "delta_output_bwd_kernel": partial(_delta_parts, key_tensors=2, gate=True),
    "delta_scan_bwd_kernel": partial(_delta_parts, key_tensors=2),
    "delta_inputs_bwd_kernel": partial(_delta_parts, key_tensors=2, values=True),
    "attention_fwd_kernel": _parts_of_queries,
    "attention_bwd_dq_kernel": _parts_of_queries,
    "attention_bwd_dkdv_kernel": _parts_of_keys,
    "_apply_rotary_kernel": lambda given: {
        "packed": (..., slice((given.QK + given.KV) * 2 * given.HALF))
    },
    "_scatter_rows_kernel": lambda given: {"table": slice(len(given.ids))},
    "_emulated_collective_kernel": lambda given: {
        "out": slice(given.out_blocks * given.BLOCK),
        "source": slice(given.out_blocks * given.BLOCK),
    },
}
# The column of the argument `rows` that has the size of each tensor whose address is in that row.
TABLE_SIZES = {"_adam_kernel": 1, "_muon_momentum_kernel": 1, "_muon_update_kernel": 1}


def on_host(value):
    """An argument with host views for its tensors, which a graph may keep."""
    if isinstance(value, tuple):
        return tuple(map(on_host, value))
    tensor = getattr(value, "base", value)  # of a descriptor
    return view_of(tensor) if isinstance(tensor, torch.Tensor) else getattr(value, "value", value)


def _cost(name, accesses, given, leaves):
    with BelowTorch():
        cost = ARITHMETIC[name](given) if name in ARITHMETIC else Cost()
        parts = PARTS[name](given) if name in PARTS else {}
        moved = 0
        for number in [*accesses.read, *accesses.written]:
            argument, value = leaves[number]
            if isinstance(value, torch.Tensor):
                moved += bytes_of(value[parts[argument]] if argument in parts else value)
        if accesses.stored_bytes:
            moved += accesses.stored_bytes * int(given.rows[:, TABLE_SIZES[name]].sum())
    return cost._replace(bytes=moved)


def of_kernel(kernel, named, leaves):
    """Returns a function that gives the cost of a `SimulatedKernel`'s launch.

    `named` are its arguments, and `leaves` the name and the value for each parameter of its IR.
    """
    if kernel.multiplies and kernel.name not in ARITHMETIC:
        raise NotImplementedError(
            f"softcard cannot count the tl.dot of {kernel.name}; add it to kernel_costs.ARITHMETIC"
        )
    if kernel.accesses.stored_bytes and kernel.name not in TABLE_SIZES:
        raise NotImplementedError(
            f"softcard cannot count the bytes of {kernel.name}; add it to kernel_costs.TABLE_SIZES"
        )
    with BelowTorch():
        given = SimpleNamespace(**{name: on_host(value) for name, value in named.items()})
        leaves = [(name, on_host(value)) for name, value in leaves]
    return partial(_cost, kernel.name, kernel.accesses, given, leaves)
