"""Chooses the kernels' tiles. Each rank times its own, with no collective, into scratch buffers."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..kernels import attention, fp8_matmul, grouped_tiles, matmul
from ..kernels.attention_reference import sdpa_bwd, sdpa_fwd, suits_sdpa
from ..kernels.attention_tiles import AttentionTiles, default_tiles, tile_candidates
from ..kernels.epilogues import (
    PLAIN,
    Accumulate,
    Activate,
    Bias,
    Epilogue,
    LowRank,
    Rotate,
    bias_of,
    limit_of,
)
from ..kernels.fp8 import Amax, Fp8Tensor, values_of
from ..kernels.fused_epilogue import Tile, rotates_in_tile
from ..kernels.grouped_gradient import grouped_fp8_weight_gradient
from ..kernels.heads import HeadLayout, Span, made_up_gradient, row_statistics
from ..kernels.launch import compiling_only
from ..kernels.limits import MatmulLimit
from ..kernels.matmul_reference import matmul_cublas
from ..kernels.randomness import Dropout
from ..kernels.signatures import MatmulFn
from ..planning.cache import bucket, choices_for
from ..progress import show_progress
from ..scheduler.capturing import capturing
from .timing import Timed, race


class TileProblem(NamedTuple):
    """What a tile is chosen for. Those that differ only in `rows` and `details` can share one."""

    what: str  # the kernel, as the user sees it
    rows: int
    widths: tuple[int, ...]
    kind: tuple[Any, ...]  # all else that selects the build
    details: tuple[Any, ...] = ()


def _matmul_problem(
    what: str,
    shape: tuple[int, int, int],
    sums_over_rows: bool,
    kind: tuple[Any, ...],
) -> TileProblem:
    """The problem for a product of shape (M, N, K). A weight's gradient `sums_over_rows`."""
    M, N, K = shape
    rows = K if sums_over_rows else M
    other = M if sums_over_rows else K
    return TileProblem(what, rows, (bucket(N), bucket(other)), (sums_over_rows, *kind))


def _epilogue_kind(out: Tensor, epilogue: Epilogue) -> tuple[Any, ...]:
    """What about an epilogue changes the kernel."""
    if isinstance(epilogue, Bias | Accumulate) and epilogue.limit is not None:
        return "limited", *_epilogue_kind(out, replace(epilogue, limit=None))
    if isinstance(epilogue, Accumulate):
        return out.dtype, epilogue.total is None, epilogue.total is out
    name = type(epilogue).__name__
    if epilogue.low_rank:
        name += " with a low rank"
    if isinstance(epilogue, Rotate):
        head = (epilogue.heads.size, epilogue.pairs, epilogue.angles.interleaved)
        return name, head, epilogue.norm is None, epilogue.bias is None
    return name, getattr(epilogue, "activation", None), bias_of(epilogue) is None


def _launch_options(
    tiles: list[Tile],
    out: Tensor,
    epilogue: Epilogue,
    fp8: bool,
) -> dict[str, dict[str, Any]]:
    """A matmul launcher's keywords for each candidate, by its name. The default is the first.

    A rotation is timed both in the tile and in a launch of its own.
    """
    options: dict[str, dict[str, Any]] = {}
    for tile in tiles:
        if not isinstance(epilogue, Rotate):
            options[str(tile)] = {"tile": tile}
            continue
        if rotates_in_tile(out, epilogue, tile, fp8):
            options[str(tile)] = {"tile": tile}
        options[f"{tile}, then rotary"] = {"tile": tile, "fuse_rotary": False}
    return options


def _argument_kind(argument: Any) -> Any:
    """What about a further argument of a grouped matmul changes the kernel."""
    if isinstance(argument, LowRank):
        return f"rank {argument.a.shape[1]}"
    return argument.dtype if isinstance(argument, Tensor) else argument


def _scratch(tensor: Tensor) -> Tensor:
    """Zeros in the tensor's layout."""
    return tensor.new_empty_strided(tensor.shape, tensor.stride()).zero_()


def _scratch_results(out: Tensor, epilogue: Epilogue) -> tuple[Tensor, Epilogue]:
    """An `out` and an epilogue like these, which write only to scratch buffers."""
    scratch_out = _scratch(out)
    if isinstance(epilogue, Activate):
        return scratch_out, replace(epilogue, pre=_scratch(epilogue.pre))
    if isinstance(epilogue, Rotate) and epilogue.norm is not None:
        norm = epilogue.norm._replace(raw=_scratch(epilogue.norm.raw))
        return scratch_out, replace(epilogue, norm=norm)
    if isinstance(epilogue, Accumulate) and epilogue.total is out:
        return scratch_out, replace(epilogue, total=scratch_out)
    return scratch_out, epilogue


def _with_all_rows(a: Tensor, epilogue: Epilogue) -> Epilogue:
    """Lifts any limit for timing, since the first call's may leave next to nothing."""
    if not isinstance(epilogue, Bias | Accumulate) or epilogue.limit is None:
        return epilogue
    rows, summed = epilogue.limit
    all_rows = torch.full_like(rows, a.shape[1 if summed else 0])
    return replace(epilogue, limit=MatmulLimit(all_rows, summed))


def _scratch_amax(amax: Amax | None) -> Amax | None:
    if amax is None:
        return None
    rows, columns = (None if side is None else _scratch(side) for side in amax)
    return Amax(rows, columns)


class TileTuner:
    """Stands in for the kernels that have tiles, and times the candidates at a shape's first call.

    A choice is looked for in `chosen`, then among neighbours if it `borrows`, then in the cache
    folder. Only then is it timed.

    State:
        sms          The matmuls' SM budget, or None.
        held_sms     How many SMs a collective beside the kernels takes, or 0.
        vendor       Whether cuBLAS and cuDNN are candidates.
        borrows      Whether to take what was chosen for a similar number of rows, if anything was.
        timed        The choices, by exact shape.
        provisional  The same for a pass that only compiles. That times nothing, so its choices
                     serve no other.
    """

    def __init__(
        self,
        device: torch.device,
        sms: int | None,
        held_sms: int,
        vendor: bool,
        borrows: bool = False,
    ) -> None:
        self.device = device
        self.sms = sms
        self.held_sms = held_sms
        self.vendor = vendor
        self.borrows = borrows
        self.timed: dict[Any, Any] = {}
        self.provisional: dict[Any, Any] = {}

    @property
    def chosen(self) -> dict[Any, Any]:
        return self.provisional if compiling_only() else self.timed

    def _choose(
        self,
        problem: TileProblem,
        names: list[str],
        make_calls: Callable[[], Mapping[str, Timed]],
    ) -> str:
        """The name of the fastest candidate. The first is the default."""
        choices = choices_for(self.device)
        kind = repr([problem.what, problem.widths, problem.kind, self.held_sms, self.vendor])
        borrowed = choices.neighbours.nearest(kind, problem.rows) if self.borrows else None
        if borrowed:
            return borrowed if borrowed in names else names[0]

        key = (
            problem.what,
            bucket(problem.rows),
            problem.widths,
            problem.kind,
            problem.details,
            self.held_sms,
            names,
        )
        best = names[0] if len(names) == 1 else choices.get(key, names)
        if best is None:
            if compiling_only():
                for call in make_calls().values():
                    call()
            if capturing() or compiling_only():
                return names[0]
            times = self._time(problem, make_calls())
            best = min(times, key=times.__getitem__)
            choices.put(key, best, times)
        return choices.neighbours.add(kind, problem.rows, best)

    def _time(self, problem: TileProblem, calls: Mapping[str, Timed]) -> dict[str, float]:
        """Each call's milliseconds: the mean of those alone and beside a collective, if any."""
        shape = "x".join(str(size) for size in (problem.rows, *problem.widths))
        show_progress(f"{problem.what} {shape}", passing=True)
        alone = race(calls, self.device)
        if not self.held_sms:
            return alone
        beside = race(calls, self.device, self.held_sms)
        return {name: (ms + alone[name]) / 2 for name, ms in beside.items()}

    def matmul(self, a: Tensor, b: Tensor, out: Tensor, epilogue: Epilogue = PLAIN) -> Tensor:
        exact = (a.shape, a.stride(), b.shape, b.stride(), a.dtype, _epilogue_kind(out, epilogue))
        if exact not in self.chosen:
            self.chosen[exact] = self._choose_matmul(a, b, out, epilogue)
        return self.chosen[exact](a, b, out, epilogue)

    def _choose_matmul(self, a: Tensor, b: Tensor, out: Tensor, epilogue: Epilogue) -> MatmulFn:
        tiles = matmul.tiles_for(a, b, out, epilogue)
        kernels: dict[str, MatmulFn] = {
            name: partial(matmul.matmul, sms=self.sms, **options)
            for name, options in _launch_options(tiles, out, epilogue, fp8=False).items()
        }
        if self.vendor and limit_of(epilogue) is None:  # cuBLAS would skip no rows.
            kernels["cuBLAS"] = matmul_cublas

        def make_calls() -> dict[str, Timed]:
            results = _scratch_results(out, _with_all_rows(a, epilogue))
            return {name: partial(kernel, a, b, *results) for name, kernel in kernels.items()}

        problem = _matmul_problem(
            "matmul",
            shape=(len(a), b.shape[1], len(b)),
            sums_over_rows=a.stride(1) != 1,
            kind=(b.stride(1) == 1, a.dtype, _epilogue_kind(out, epilogue), self.sms),
        )
        return kernels[self._choose(problem, list(kernels), make_calls)]

    def fp8_matmul(
        self,
        a: Fp8Tensor,
        b: Fp8Tensor,
        out: Tensor,
        epilogue: Epilogue = PLAIN,
        amax: Amax | None = None,
        fast_sum: bool = False,
    ) -> Tensor:
        N, K = b.values.shape
        shape = (len(a.values), N, K)
        only_row_amax = None if amax is None else amax.columns is None
        kind = (out.dtype, _epilogue_kind(out, epilogue), only_row_amax, fast_sum)
        multiply = partial(fp8_matmul.fp8_matmul, a, b, fast_sum=fast_sum, sms=self.sms)
        exact = ("fp8", shape, out.stride(), kind)
        if exact not in self.chosen:
            tiles = fp8_matmul.tiles_for(K, out, epilogue, fast_sum)
            candidates = _launch_options(tiles, out, epilogue, fp8=True)

            def make_calls() -> dict[str, Timed]:
                scratch_amax = _scratch_amax(amax)
                scratch_out, scratch_epilogue = _scratch_results(out, epilogue)
                return {
                    name: partial(multiply, scratch_out, scratch_epilogue, scratch_amax, **options)
                    for name, options in candidates.items()
                }

            sums_over_rows = isinstance(epilogue, Accumulate)
            problem = _matmul_problem("fp8 matmul", shape, sums_over_rows, (kind, self.sms))
            self.chosen[exact] = candidates[self._choose(problem, list(candidates), make_calls)]
        return multiply(out, epilogue, amax, **self.chosen[exact])

    def grouped_matmul(
        self,
        kernel: Callable[..., Any],
        *positional: Any,
        **named: Any,
    ) -> Any:
        """Runs one of the experts' matmuls. It is timed on the groups that the first call has."""
        if named:
            positional = inspect.signature(kernel).bind(*positional, **named).args
        first, second, groups, *rest = positional
        a = values_of(first)
        b = values_of(second)
        experts = groups.experts
        rest_kinds = [_argument_kind(each) for each in rest]
        exact = (kernel, a.shape, b.shape, b.stride(), a.dtype, experts, groups.k, *rest_kinds)
        multiply = partial(kernel, first, second, groups, sms=self.sms)
        if exact not in self.chosen:
            tiles = _by_name(grouped_tiles.tiles(a, b))

            def make_calls() -> dict[str, Timed]:
                scratch = cache(_scratch)  # A sum that is added to in place stays one tensor.
                given = [scratch(each) if isinstance(each, Tensor) else each for each in rest]
                return {name: partial(multiply, *given, tile=tile) for name, tile in tiles.items()}

            sums_over_columns = kernel is grouped_fp8_weight_gradient
            widths = (len(a), len(b)) if sums_over_columns else (a.shape[1], *b.shape[1:])
            problem = TileProblem(
                what=f"experts {kernel.__name__}",
                rows=len(groups.order) // experts + 1,
                widths=(experts, *widths),
                kind=(b.stride(-1) == 1, a.dtype, rest_kinds, self.sms),
            )
            self.chosen[exact] = tiles[self._choose(problem, list(tiles), make_calls)]
        return multiply(*rest, tile=self.chosen[exact])

    def attention_tiles(
        self,
        packed: Tensor,
        heads: HeadLayout,
        span: Span,
        dropout: Dropout | None,
        sinks: Tensor | None = None,
    ) -> AttentionTiles | None:
        """The tiles for an attention call, or None if SDPA is faster."""
        # cuDNN's backward pass adds atomically, so its bits vary from run to run.
        admits_sdpa = (
            self.vendor
            and suits_sdpa(heads, span, dropout, sinks)
            and not torch.are_deterministic_algorithms_enabled()
        )
        problem = TileProblem(
            what="attention",
            rows=span.rows,
            widths=(heads.queries, heads.kv_count, heads.size),
            kind=(
                packed.dtype,
                dropout is None,
                heads.cap is None,
                sinks is None,
                heads.output_size,
                heads.tail_size,
                span.prompts and ("shared prompts", span.prompts.windowed),
            ),
            details=(bucket(span.sequence), admits_sdpa),
        )
        if problem not in self.chosen:
            alone = span._replace(reach=span.end)
            self.chosen[problem] = self._choose_attention(
                problem,
                packed,
                heads,
                alone,
                dropout,
                sinks,
                admits_sdpa,
            )
        return self.chosen[problem]

    def _choose_attention(
        self,
        problem: TileProblem,
        packed: Tensor,
        heads: HeadLayout,
        span: Span,
        dropout: Dropout | None,
        sinks: Tensor | None,
        admits_sdpa: bool,
    ) -> AttentionTiles | None:
        """Times forward and backward together: each kernel's tile in order, and then SDPA."""
        lse = row_statistics(packed, heads)
        delta = row_statistics(packed, heads)
        # It is laid out as the real one will be, since torch reuses a cuDNN backward plan whatever
        # the gradient's strides. Other streams may be writing the later rows.
        d_out = made_up_gradient(packed[: span.end], heads)
        sink_terms = None if sinks is None else lse.new_empty(span.rows, heads.queries)
        shared = (heads, span, dropout, sinks)

        def run(tiles: AttentionTiles | None) -> None:
            if tiles is None:
                sdpa_bwd(sdpa_fwd(packed, heads, span), d_out, heads, span)
                return
            forward = attention.attention_fwd(packed, lse, *shared, tiles)
            attention.attention_bwd(packed, lse, forward, d_out, delta, *shared, sink_terms, tiles)

        def fastest(what: str, options: Mapping[str, AttentionTiles | None]) -> str:
            calls = {name: partial(run, tiles) for name, tiles in options.items()}
            part = problem._replace(what=f"attention {what}")
            return self._choose(part, list(options), lambda: calls)

        best = default_tiles(packed, heads, dropout)
        by_kernel = tile_candidates(packed, heads, dropout, span.prompts is not None)
        for kernel, candidates in by_kernel._asdict().items():
            options = {str(tile): best._replace(**{kernel: tile}) for tile in candidates}
            best = options[fastest(kernel, options)]
        libraries: dict[str, AttentionTiles | None] = {"Triton": best}
        if admits_sdpa:
            libraries["SDPA"] = None
        return libraries[fastest("library", libraries)]


def _by_name(tiles: list[Tile]) -> dict[str, Tile]:
    return {str(tile): tile for tile in tiles}
