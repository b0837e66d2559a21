"""Compares one call of a kernel with its twin, on made-up values in the call's own shapes and strides.

Made-up values, because real ones may be all zeros or so ill-conditioned that a sound kernel looks wrong.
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

from .fp8 import Amax, Fp8Tensor
from .heads import HeadLayout, Span, row_statistics
from .randomness import Dropout
from .rotary import HeadNorm
from .suite import REFERENCE_KERNELS, KernelSuite

# Of a row's largest value. fp32's allows for a twin that the user has set to TF32, and fp8's for one step of rounding.
TOLERANCES = {4: 2**-7, 2: 2**-5, 1: 2**-2.5}
VALUES_AT_A_TIME = 2**25  # so that fp32 copies of a batch's logits never exist whole
BY_ROWS = ("cross_entropy_fwd", "cross_entropy_bwd")
SECOND_FACTORS = (
    "b",
    "weight",
    "router",
)  # of a product; scaled down, so that its result is near 1


def _mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """Through tuples and dataclasses. The function sees each value after its parts."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = dataclasses.replace(
            value, **{name: _mapped(function, part) for name, part in vars(value).items()}
        )
    elif isinstance(value, tuple | list):
        parts = [_mapped(function, part) for part in value]
        value = type(value)(*parts) if hasattr(value, "_fields") else type(value)(parts)
    return function(value)


class _Shape:
    """Stands for a tensor of floats. One that a call has twice, as in a sum that is added to in place, stays one."""

    def __init__(self, tensor: Tensor) -> None:
        self.shape, self.strides, self.dtype = tensor.shape, tensor.stride(), tensor.dtype
        self.offset = tensor.data_ptr() % 16 // tensor.itemsize  # It selects the build.


class KernelExample:
    """A call without its floats, and so without their memory. Indices and masks are kept, since they must be valid."""

    def __init__(self, name: str, positional: tuple[Any, ...], named: dict[str, Any]) -> None:
        shapes: dict[int, _Shape] = {}

        def outlined(value: Any) -> Any:
            if not (isinstance(value, Tensor) and value.is_floating_point()):
                return value
            self.device = value.device
            return shapes.setdefault(id(value), _Shape(value))

        given = (
            inspect.signature(getattr(REFERENCE_KERNELS, name)).bind(*positional, **named).arguments
        )
        if name.startswith("attention"):  # The rest, which may be SDPA's, is made again.
            given = {key: given.get(key) for key in ("packed", "heads", "span", "dropout")}
        self.name, self.by_name = name, set(named)
        self.arguments = {key: _mapped(outlined, value) for key, value in given.items()}
        self.shapes = list(shapes.values())

    def describe(self, size: Callable[[int], int] = int) -> str:
        return ", ".join(
            f"{str(each.dtype)[6:]} {[size(n) for n in each.shape]}" for each in self.shapes
        )

    def _made_up(self) -> dict[str, Any]:
        """The same values each time."""
        generator = torch.Generator(self.device).manual_seed(0)
        tensors = {shape: _normal(shape, generator) for shape in self.shapes}

        def filled(value: Any) -> Any:
            if isinstance(value, _Shape):
                return tensors[value]
            if isinstance(value, Amax):  # A cast reads them, and a matmul raises them.
                start = (
                    torch.tensor(8.0 if self.name == "fp8_quantize" else 0.0, device="cpu")
                    .view(torch.int32)
                    .item()
                )
                return Amax(
                    *(None if side is None else torch.full_like(side, start) for side in value)
                )
            if isinstance(value, Fp8Tensor):
                value.scales.sign_().add_(3).div_(4)  # 0.5 or 1
            if isinstance(value, HeadNorm) and value.squares is not None and value.widths:
                value.squares.abs_().add_(1).mul_(value.widths[0])
            return value

        arguments = {key: _mapped(filled, value) for key, value in self.arguments.items()}
        first = next(iter(arguments.values()))
        for factor in (arguments[key] for key in SECOND_FACTORS if key in arguments):
            depth = (first.values if isinstance(first, Fp8Tensor) else first).shape[1]
            (factor.scales if isinstance(factor, Fp8Tensor) else factor).div_(math.sqrt(depth))
        return arguments

    def _results(self, suite: KernelSuite) -> list[Any]:
        arguments = self._made_up()
        if self.name.startswith("attention"):
            return _attention(suite, self.name == "attention_bwd", **arguments)
        run = getattr(suite, self.name)
        if suite is REFERENCE_KERNELS and self.name in BY_ROWS:
            result = _by_rows(run, arguments)
        else:
            positional = [value for key, value in arguments.items() if key not in self.by_name]
            result = run(*positional, **{key: arguments[key] for key in self.by_name})
        return [_comparable(self.name, result), *arguments.values()]

    def error(self, suite: KernelSuite) -> float:
        """The largest difference between the suite's kernel and its twin, as a multiple of what rounding explains."""
        with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
            pairs = zip(
                _matrices(self._results(suite)),
                _matrices(self._results(REFERENCE_KERNELS)),
                strict=True,
            )
            inputs = max(min(each.dtype.itemsize for each in self.shapes), 2)
            return max(
                _difference(got, want) / TOLERANCES[min(inputs, size)]
                for (got, size), (want, _) in pairs
            )


def _normal(like: _Shape, generator: torch.Generator) -> Tensor:
    extent = 1 + sum(
        (size - 1) * stride for size, stride in zip(like.shape, like.strides, strict=True)
    )
    drawn = torch.bfloat16 if like.dtype.itemsize == 1 else like.dtype
    memory = torch.randn(
        like.offset + max(extent, 0), generator=generator, dtype=drawn, device=generator.device
    )
    return memory.to(like.dtype).as_strided(like.shape, like.strides, like.offset)


def _attention(
    suite: KernelSuite,
    backward: bool,
    packed: Tensor,
    heads: HeadLayout,
    span: Span,
    dropout: Dropout | None,
) -> list[Tensor]:
    span = span._replace(reach=span.end)
    packed.mul_(
        min((heads.scale * math.sqrt(heads.size)) ** -0.5, 1.0)
    )  # So scores are near 1 at any scale.
    lse, delta = row_statistics(packed, heads), row_statistics(packed, heads)
    forward = suite.attention_fwd(packed, lse, heads, span, dropout)
    if not backward:
        return [forward[0]]
    d_out = packed[:, : heads.queries * heads.size].flip(0).contiguous()
    return [suite.attention_bwd(packed, lse, forward, d_out, delta, heads, span, dropout)]


def _by_rows(twin: Callable[..., Tensor | None], arguments: dict[str, Any]) -> Tensor | None:
    rows, width = arguments["logits"].shape
    step = max(VALUES_AT_A_TIME // width, 1)
    results = []
    for first in range(0, rows, step):
        some = pytree.tree_map_only(Tensor, itemgetter(slice(first, first + step)), arguments)
        results.append(twin(**some))
    return None if results[0] is None else torch.cat(results, 1)  # type: ignore[arg-type]


def _comparable(name: str, result: Any) -> Any:
    """Kernels leave some sums in parts, and a router may take either of two experts that tie."""
    if name == "add_norm_bwd":
        return [result[0], *(sums.sum(-2) for sums in result[1:] if sums is not None)]
    if name == "apply_rotary" and result:
        return [sums.sum(0) for sums in result]
    if name == "router_fwd":
        return [
            result.logits,
            result.weights,
            result.logits.gather(1, result.experts.long()),
            result.usage[0],
        ]
    return result


def _matrices(results: list[Any]) -> Iterator[tuple[Tensor, int]]:
    """Each with the bytes of the type that it was rounded to."""
    for value in results:
        if isinstance(value, Fp8Tensor):
            yield value.widened(), 1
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
    """The largest in any row, over that row's largest value plus the matrix's typical one. NaN counts as infinite."""
    typical = (
        torch.linalg.vector_norm(want, dtype=torch.promote_types(want.dtype, torch.float32))
        / want.numel() ** 0.5
    )
    step, worst = max(VALUES_AT_A_TIME // want.shape[1], 1), []
    for ours, theirs in zip(got.split(step), want.split(step), strict=True):
        scale = theirs.abs().amax(1) + typical + 1e-30
        worst.append(((ours.float() - theirs).abs_().amax(1) / scale).max())
    return torch.stack(worst).max().nan_to_num(math.inf).item()
