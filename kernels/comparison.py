"""Compares one call of a kernel with its reference, on random values in the call's own layouts.

The values are random because real ones may be all zeros, or so ill-conditioned that a sound kernel
looks wrong.
"""

import dataclasses
import inspect
import math
from collections.abc import Callable, Iterator
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from .delta_heads import Carry, DeltaHeads, DeltaWeights
from .fp8 import Amax, Fp8Tensor
from .grouped_reference import expert_columns, own_rows
from .heads import HeadLayout, Span, kv_gradient_sums, made_up_gradient, row_statistics
from .randomness import Dropout
from .rotary import HeadNorm
from .routing import ExpertGroups, Routing, route_logits
from .suite import REFERENCE_KERNELS, KernelSuite

# As fractions of a row's largest value, by a type's bytes. fp32's allows for a reference that the
# user has set to TF32, and fp8's for one step of rounding.
TOLERANCES = {4: 2**-7, 2: 2**-5, 1: 2**-2.5}
# DeltaNet's tolerances are so many times those, since its kernels each round the last one's result.
ROUNDED_IN_SERIES = 4
VALUES_AT_A_TIME = 2**25  # so that fp32 copies of a batch's logits never exist whole
ON_LOGITS = ("cross_entropy_fwd", "cross_entropy_bwd")
# The arguments that are a product's second factor. They are scaled down, so that it is near 1.
SECOND_FACTORS = ("b", "weight", "router")


def _map_nested(function: Callable[[Any], Any], value: Any) -> Any:
    """Maps through tuples, lists and dataclasses. The function sees each value after its parts."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {name: _map_nested(function, part) for name, part in vars(value).items()}
        value = dataclasses.replace(value, **fields)
    elif isinstance(value, tuple | list):
        parts = [_map_nested(function, part) for part in value]
        is_named_tuple = hasattr(value, "_fields")
        value = type(value)(*parts) if is_named_tuple else type(value)(parts)
    return function(value)


class _FloatLayout:
    """Stands for a tensor of floats, without its memory."""

    def __init__(self, tensor: Tensor) -> None:
        self.shape = tensor.shape
        self.strides = tensor.stride()
        self.dtype = tensor.dtype
        self.offset = tensor.data_ptr() % 16 // tensor.itemsize  # It selects the build.

    def random(self, generator: torch.Generator) -> Tensor:
        """A tensor of this layout, with values from the normal distribution."""
        dimensions = zip(self.shape, self.strides, strict=True)
        extent = 1 + sum((size - 1) * stride for size, stride in dimensions)
        memory = torch.randn(
            self.offset + max(extent, 0),
            generator=generator,
            dtype=torch.bfloat16 if self.dtype.itemsize == 1 else self.dtype,
            device=generator.device,
        )
        return memory.to(self.dtype).as_strided(self.shape, self.strides, self.offset)


class KernelExample:
    """A call of a kernel without its floats, and so without their memory.

    State:
        arguments  By name, with a layout for each tensor of floats. Indices and masks are kept,
                   since they must be valid.
        keywords   The arguments that the call gave by name.
        layouts    One for each tensor. One that the call has twice, as in a sum that is added to
                   in place, stays one.
    """

    def __init__(self, name: str, positional: tuple[Any, ...], named: dict[str, Any]) -> None:
        layouts: dict[int, _FloatLayout] = {}

        def without_floats(value: Any) -> Any:
            if not (isinstance(value, Tensor) and value.is_floating_point()):
                return value
            self.device = value.device
            return layouts.setdefault(id(value), _FloatLayout(value))

        signature = inspect.signature(getattr(REFERENCE_KERNELS, name))
        given = signature.bind(*positional, **named).arguments
        if "attention_" in name:  # The rest, which may be SDPA's, is made again.
            given = {key: given.get(key) for key in ("packed", "heads", "span", "dropout", "sinks")}
        if name.startswith("deltanet"):  # Likewise. `_run_deltanet` has an eps of its own.
            given = {key: given[key] for key in ("projected", "weights", "carry", "start", "heads")}
        self.name = name
        self.arguments = {key: _map_nested(without_floats, value) for key, value in given.items()}
        self.keywords = set(named)
        self.layouts = list(layouts.values())

    def describe(self, round_size: Callable[[int], int] = int) -> str:
        """The type and shape of each tensor of floats."""
        described = []
        for layout in self.layouts:
            dtype = str(layout.dtype).removeprefix("torch.")
            described.append(f"{dtype} {[round_size(size) for size in layout.shape]}")
        return ", ".join(described)

    def error(self, suite: KernelSuite) -> float:
        """The kernel's largest difference from its reference, over what rounding explains."""
        # fp8 inputs count as 16-bit: both sides get the same rounded values.
        input_bytes = max(min(layout.dtype.itemsize for layout in self.layouts), 2)
        errors = []
        with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
            ours = _matrices(self._results(suite))
            reference = _matrices(self._results(REFERENCE_KERNELS))
            for (got, result_bytes), (want, _) in zip(ours, reference, strict=True):
                errors.append(_difference(got, want) / TOLERANCES[min(input_bytes, result_bytes)])
        return max(errors) / (ROUNDED_IN_SERIES if self.name.startswith("deltanet") else 1)

    def _random_arguments(self) -> dict[str, Any]:
        """The arguments with random floats, which are the same each time."""
        generator = torch.Generator(self.device).manual_seed(0)
        tensors = {layout: layout.random(generator) for layout in self.layouts}

        def fill(value: Any) -> Any:
            if isinstance(value, _FloatLayout):
                return tensors[value]
            if isinstance(value, Amax):  # Quantizing reads it, and a matmul raises it.
                return _constant_amax(value, 8.0 if self.name == "fp8_quantize" else 0.0)
            if isinstance(value, Fp8Tensor):
                value.scales.sign_().add_(3).div_(4)  # 0.5 or 1
            if isinstance(value, HeadNorm) and value.squares is not None and value.widths:
                value.squares.abs_().add_(1).mul_(value.widths[0])
            return value

        arguments = {key: _map_nested(fill, value) for key, value in self.arguments.items()}
        first = next(iter(arguments.values()))
        for key in arguments.keys() & SECOND_FACTORS:
            second = arguments[key]
            if isinstance(second, Fp8Tensor):
                second.scales.div_(math.sqrt(first.values.shape[1]))
            else:
                second.div_(math.sqrt(first.shape[1]))
        return arguments

    def _results(self, suite: KernelSuite) -> list[Any]:
        """What the suite's kernel returns, and its arguments, which it may have written."""
        arguments = self._random_arguments()
        if self.name.startswith("attention"):
            return _run_attention(suite, self.name == "attention_bwd", **arguments)
        if self.name.startswith("chunk_attention"):
            return _run_chunk_attention(suite, self.name == "chunk_attention_bwd", **arguments)
        if self.name.startswith("deltanet"):
            return _run_deltanet(suite, self.name == "deltanet_bwd", **arguments)
        if self.name == "decode_attention":
            _scale_scores(arguments["packed"], arguments["heads"], both_sides=False)
        if self.name == "grouped_fp8_weight_gradient":
            _clear_padding(arguments["groups"], arguments["dy"], arguments["x"])
        if self.name == "draw_tokens":
            arguments["floors"].clamp_(max=0)  # So every row has tokens to draw from.
        kernel = getattr(suite, self.name)
        if suite is REFERENCE_KERNELS and self.name in ON_LOGITS:
            result = _run_by_rows(kernel, arguments)
        else:
            positional = [value for key, value in arguments.items() if key not in self.keywords]
            named = {key: arguments[key] for key in self.keywords}
            result = kernel(*positional, **named)
        return [_comparable(self.name, result, arguments), *arguments.values()]


def _constant_amax(like: Amax, value: float) -> Amax:
    bits = torch.tensor(value, device="cpu").view(torch.int32).item()
    rows, columns = (None if side is None else torch.full_like(side, bits) for side in like)
    return Amax(rows, columns)


def _scale_scores(packed: Tensor, heads: HeadLayout, both_sides: bool = True) -> None:
    """Brings the scores near 1 at any scale. `both_sides` says that `packed` has the keys too."""
    typical_score = heads.scale * math.sqrt(heads.size)
    packed.div_(max(typical_score ** (0.5 if both_sides else 1.0), 1.0))


def _run_attention(
    suite: KernelSuite,
    backward: bool,
    packed: Tensor,
    heads: HeadLayout,
    span: Span,
    dropout: Dropout | None,
    sinks: Tensor | None,
) -> list[Tensor | None]:
    """The span's output or gradients, as if no rows followed it."""
    span = span._replace(reach=span.end)
    _scale_scores(packed, heads)
    lse = row_statistics(packed, heads)
    delta = row_statistics(packed, heads)
    forward = suite.attention_fwd(packed, lse, heads, span, dropout, sinks)
    if not backward:
        return [forward[0]]
    d_out = made_up_gradient(packed, heads).flip(0)
    terms = None if sinks is None else lse.new_empty(span.rows, heads.queries)
    arguments = (packed, lse, forward, d_out, delta, heads, span, dropout, sinks, terms)
    d_packed = suite.attention_bwd(*arguments)
    # A rank may have one head, and one term may be near zero. So they are measured together.
    return [d_packed, None if terms is None else terms.flatten()]


def _run_chunk_attention(
    suite: KernelSuite,
    backward: bool,
    packed: Tensor,
    heads: HeadLayout,
    span: Span,
    dropout: Dropout | None,
    sinks: Tensor | None,
) -> list[Tensor | None]:
    """The span's output or gradients, as if at most one span like it came before."""
    _scale_scores(packed, heads)
    earlier = min(span.begin, span.rows)
    span = span.cropped(span.begin - earlier)
    kv = torch.cat([packed[:earlier].flip(0), packed])[:, -heads.kv_width :].contiguous()
    forward = suite.chunk_attention_fwd(packed, kv, heads, span, dropout, sinks)
    if not backward:
        return [forward[0]]
    d_out = made_up_gradient(packed, heads).flip(0)
    sums = kv_gradient_sums(kv, heads)
    terms = None if sinks is None else sums.new_empty(span.rows, heads.queries)
    arguments = (packed, kv, forward, d_out, sums, heads, span, dropout, sinks, terms)
    d_packed = suite.chunk_attention_bwd(*arguments)
    return [d_packed, sums.flatten(1), None if terms is None else terms.flatten()]


def _run_deltanet(
    suite: KernelSuite,
    backward: bool,
    projected: Tensor,
    weights: DeltaWeights,
    carry: Carry,
    start: Tensor,
    heads: DeltaHeads,
) -> list[Any]:
    """The results of one pass, in the form that both sides share."""
    weights.a_log.sub_(4)  # So a state lasts for some blocks.
    carry.state.mul_(0.1)
    carry.rows.index_fill_(1, torch.cat(heads.indices(start.device)[3:]), 0)  # as in a gradient
    # With a small one, the norm of a lone write is the sign of q . k, which rounding may turn.
    eps = 1 / heads.key_size
    arguments = (projected, weights, carry, start, heads, eps)
    out, next_carry, saved = suite.deltanet_fwd(*arguments)
    if not backward:
        return [out, next_carry]
    d_out = projected[:, : heads.output_width].flip(0).contiguous()
    d_projected, d_carry, terms = suite.deltanet_bwd(*arguments, saved, d_out, carry)
    conv, *vectors = [term.sum(0) for term in terms]
    db, da = [d_projected[:, own].flatten() for own in heads.indices(start.device)[4:]]
    # A rank may have one head, and one sum may be near zero. So the vectors are measured together.
    return [d_projected, db, da, d_carry, conv, torch.cat(vectors)]


def _run_by_rows(reference: Callable[..., Any], arguments: dict[str, Any]) -> Tensor | None:
    """Runs a cross-entropy reference on a few rows at a time."""
    rows, width = arguments["logits"].shape
    step = max(VALUES_AT_A_TIME // width, 1)
    results = []
    for first in range(0, rows, step):
        some_rows = itemgetter(slice(first, first + step))
        given = pytree.tree_map_only(Tensor, some_rows, arguments | {"limit": None})
        if arguments.get("limit") is not None:
            given["limit"] = arguments["limit"] - first
        results.append(reference(**given))
    return None if results[0] is None else torch.cat(results, 1)


def _clear_padding(groups: ExpertGroups, *transposes: Fp8Tensor) -> None:
    """Puts zeros between the experts' columns, as quantizing does."""
    for transposed in transposes:
        values = transposed.values.view(torch.uint8)
        kept = values.clone()
        values.zero_()
        for own in expert_columns(groups):
            values[:, own] = kept[:, own]


def _comparable_routing(routing: Routing, arguments: dict[str, Any]) -> list[Tensor]:
    """The logits, and how far the choices are from those that the reference makes of them.

    A few rows may take the other of two experts or groups that tie.
    """
    selection_bias = arguments.get("selection_bias")
    wanted = route_logits(routing.logits, arguments["real"], arguments["rule"], selection_bias)
    same = (routing.experts == wanted.experts).all(1, keepdim=True)
    unexplained = ((~same).sum() - 1 - len(same) // 1000).clamp(min=0).float()
    weights = (routing.weights / wanted.weights).where(same, 1)
    return [routing.logits, routing.usage[0], 1 + unexplained, weights]


def _comparable(name: str, result: Any, arguments: dict[str, Any]) -> Any:
    """A result in the form that both sides share.

    Kernels leave some sums in parts, and the rows of other ranks' experts unwritten.
    """
    if name == "add_norm_bwd":
        partial_sums = [result.sums, result.branch_sums]
        return [result.residual] + [sums.sum(-2) for sums in partial_sums if sums is not None]
    if name == "apply_rotary" and result:
        return [sums.sum(0) for sums in result]
    if name == "router_fwd":
        return _comparable_routing(result, arguments)
    if name == "grouped_up_fwd":
        return [rows[own_rows(arguments["groups"])] for rows in result]
    if name == "grouped_factor_matmul":
        return result[own_rows(arguments["groups"])]
    if name == "grouped_activation_bwd":
        d_pre, d_weights = result
        return [d_pre[own_rows(arguments["groups"])], d_weights]
    if name == "grouped_fp8_quantize":
        rowwise, transposed = result
        groups = arguments["groups"]
        if transposed is not None:
            values = transposed.values.view(torch.uint8)
            written = torch.cat([values[:, own] for own in expert_columns(groups)], 1)
            transposed = Fp8Tensor(written.view(transposed.values.dtype), transposed.scales)
        return [rowwise and rowwise.rows(own_rows(groups)), transposed]
    return result


def _matrices(results: list[Any]) -> Iterator[tuple[Tensor, int]]:
    """The results' floats as matrices, each with the bytes of the type that it was rounded to."""
    for value in results:
        if isinstance(value, Fp8Tensor):
            if value.values.numel():
                yield value.dequantize().flatten(0, -2), 1
        elif isinstance(value, Amax):
            yield from _matrices([side.view(torch.float32) for side in value if side is not None])
        elif isinstance(value, Tensor):
            if value.is_floating_point() and value.numel():
                yield torch.atleast_2d(value).flatten(0, -2), min(value.itemsize, 4)
        elif dataclasses.is_dataclass(value):
            yield from _matrices(list(vars(value).values()))
        elif isinstance(value, tuple | list):
            yield from _matrices(list(value))


def _difference(got: Tensor, want: Tensor) -> float:
    """The largest difference in any row, over that row's largest value plus the matrix's RMS.

    NaN counts as infinite.
    """
    norm = torch.linalg.vector_norm(want, dtype=torch.promote_types(want.dtype, torch.float32))
    rms = norm / want.numel() ** 0.5
    step = max(VALUES_AT_A_TIME // want.shape[1], 1)
    worst = []
    for got_rows, want_rows in zip(got.split(step), want.split(step), strict=True):
        scale = want_rows.abs().amax(1) + rms + 1e-30
        worst.append(((got_rows.float() - want_rows).abs_().amax(1) / scale).max())
    return torch.stack(worst).max().nan_to_num(math.inf).item()
