"""Tile shapes: a rank's own affair, timed with no collective and into scratch buffers."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..kernels import attention, attention_tiles, fp8_matmul, grouped, matmul
from ..kernels.attention_reference import sdpa_bwd, sdpa_fwd, suits_sdpa
from ..kernels.attention_tiles import Tiles, default_tiles
from ..kernels.epilogues import PLAIN, Accumulate, Activate, Epilogue, matmul_cublas
from ..kernels.fp8 import Amax, Fp8Tensor
from ..kernels.heads import HeadLayout, Span, row_statistics
from ..kernels.launch import compiling_only
from ..kernels.randomness import Dropout
from ..kernels.routing import ExpertGroups
from ..progress import show_progress
from ..scheduler.capturing import capturing
from .cache import bucket, choices_for
from .timing import Call, race


class Task(NamedTuple):
    """What a choice is made for. Tasks that differ only in their rows and particulars can share one."""

    what: str
    rows: int
    widths: tuple[int, ...]
    kind: tuple[Any, ...]
    particulars: tuple[Any, ...] = ()


def _product(what: str, M: int, N: int, K: int, over_rows: bool, *kind: Any) -> Task:
    """A weight's gradient sums `over_rows`."""
    rows, other = (K, M) if over_rows else (M, K)
    return Task(what, rows, (bucket(N), bucket(other)), (over_rows, *kind))


def _scratch(tensor: Tensor) -> Tensor:
    return torch.empty_strided(
        tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device
    ).zero_()


def _variant(out: Tensor, epilogue: Epilogue) -> tuple[Any, ...]:
    """What about an epilogue changes the kernel."""
    if isinstance(epilogue, Accumulate):
        return out.dtype, epilogue.total is None, epilogue.total is out
    kind = type(epilogue).__name__ + (" with a low rank" if epilogue.low_rank else "")
    return kind, getattr(epilogue, "activation", None), getattr(epilogue, "bias", None) is None


def _harmless(out: Tensor, epilogue: Epilogue) -> tuple[Tensor, Epilogue]:
    """The same results, into scratch buffers."""
    spare = _scratch(out)
    if isinstance(epilogue, Activate):
        return spare, replace(epilogue, pre=_scratch(epilogue.pre))
    return spare, Accumulate(spare) if isinstance(
        epilogue, Accumulate
    ) and epilogue.total is out else epilogue


class TileTuner:
    """`held` is how many SMs a collective beside the kernels takes, if any. `vendor` admits cuBLAS and cuDNN.

    One that `borrows` takes what was chosen for a similar number of rows, if there is such a choice.
    """

    def __init__(
        self, device: torch.device, sms: int | None, held: int, vendor: bool, borrows: bool = False
    ) -> None:
        self.device, self.sms, self.held, self.vendor, self.borrows = (
            device,
            sms,
            held,
            vendor,
            borrows,
        )
        self.timed: dict[Any, Any] = {}
        self.provisional: dict[Any, Any] = {}

    @property
    def chosen(self) -> dict[Any, Any]:
        """By exact shape. A pass that only compiles times nothing, so its choices serve no other."""
        return self.provisional if compiling_only() else self.timed

    def _choose(self, task: Task, names: list[str], calls: Callable[[], Mapping[str, Call]]) -> str:
        """The first name is the default."""
        choices, kind = (
            choices_for(self.device),
            repr([task.what, task.widths, task.kind, self.held, self.vendor]),
        )
        if self.borrows and (borrowed := choices.neighbours.nearest(kind, task.rows)):
            return borrowed if borrowed in names else names[0]
        key = (
            task.what,
            bucket(task.rows),
            task.widths,
            task.kind,
            task.particulars,
            self.held,
            names,
        )
        if known := choices.get(key, names) or (len(names) == 1 and names[0]):
            return choices.neighbours.add(kind, task.rows, known)
        if compiling_only():
            for call in calls().values():
                call()
        if capturing() or compiling_only():
            return names[0]
        show_progress(f"{task.what} {'x'.join(map(str, (task.rows, *task.widths)))}", passing=True)
        times = race(candidates := calls(), self.device)
        if self.held:
            times = {
                name: (ms + times[name]) / 2
                for name, ms in race(candidates, self.device, self.held).items()
            }
        choices.put(key, best := min(times, key=times.__getitem__), times)
        return choices.neighbours.add(kind, task.rows, best)

    def multiply(self, a: Tensor, b: Tensor, out: Tensor, epilogue: Epilogue = PLAIN) -> Tensor:
        exact = a.shape, a.stride(), b.shape, b.stride(), a.dtype, _variant(out, epilogue)
        if exact not in self.chosen:
            self.chosen[exact] = self._choose_matmul(a, b, out, epilogue)
        return self.chosen[exact](a, b, out, epilogue)

    def _choose_matmul(
        self, a: Tensor, b: Tensor, out: Tensor, epilogue: Epilogue
    ) -> Callable[..., Tensor]:
        tiles = matmul.tiles_for(a, b, out, epilogue)
        ways: dict[str, Callable[..., Tensor]] = {
            str(t): partial(matmul.matmul, tile=t, sms=self.sms) for t in tiles
        }
        ways |= {"cuBLAS": matmul_cublas} if self.vendor else {}

        def calls() -> dict[str, Call]:
            results = _harmless(out, epilogue)
            return {name: partial(way, a, b, *results) for name, way in ways.items()}

        kind = b.stride(1) == 1, a.dtype, _variant(out, epilogue), self.sms
        task = _product("matmul", len(a), b.shape[1], len(b), a.stride(1) != 1, *kind)
        return ways[self._choose(task, list(ways), calls)]

    def multiply_fp8(
        self,
        a: Fp8Tensor,
        b: Fp8Tensor,
        out: Tensor,
        epilogue: Epilogue = PLAIN,
        amax: Amax | None = None,
        fast_sum: bool = False,
    ) -> Tensor:
        shape = len(a.values), len(b.values), b.values.shape[1]
        variant = out.dtype, _variant(out, epilogue), amax and amax.columns is None, fast_sum
        if (exact := ("fp8", shape, out.stride(), variant)) not in self.chosen:
            tiles = {
                str(tile): tile for tile in fp8_matmul.tiles_for(shape[2], out, epilogue, fast_sum)
            }

            def calls() -> dict[str, Call]:
                spare = amax and Amax(*(None if each is None else _scratch(each) for each in amax))
                given = a, b, *_harmless(out, epilogue), spare
                return {
                    name: partial(fp8_matmul.matmul, *given, tile, self.sms, fast_sum)
                    for name, tile in tiles.items()
                }

            task = _product(
                "fp8 matmul", *shape, isinstance(epilogue, Accumulate), variant, self.sms
            )
            self.chosen[exact] = tiles[self._choose(task, list(tiles), calls)]
        return fp8_matmul.matmul(a, b, out, epilogue, amax, self.chosen[exact], self.sms, fast_sum)

    def grouped(
        self, kernel: Callable[..., Any], a: Tensor, b: Tensor, groups: ExpertGroups, *rest: Any
    ) -> Any:
        """One of grouped.py's kernels. It is timed on the groups that the first call has."""
        experts, kinds = (
            len(groups.edges) - 1,
            [each.dtype if isinstance(each, Tensor) else each for each in rest],
        )
        exact = kernel, a.shape, b.shape, b.stride(), a.dtype, experts, groups.k, *kinds
        if exact not in self.chosen:
            tiles = {str(tile): tile for tile in grouped.tiles(a, b)}

            def calls() -> dict[str, Call]:
                scratch = cache(_scratch)  # A sum that is added to in place stays one tensor.
                given = (
                    a,
                    b,
                    groups,
                    *(scratch(each) if isinstance(each, Tensor) else each for each in rest),
                )
                return {
                    name: partial(kernel, *given, tile=tile, sms=self.sms)
                    for name, tile in tiles.items()
                }

            rows, widths = len(groups.order) // experts + 1, (experts, a.shape[1], *b.shape[1:])
            task = Task(
                f"experts {kernel.__name__}",
                rows,
                widths,
                (b.stride(-1) == 1, a.dtype, kinds, self.sms),
            )
            self.chosen[exact] = tiles[self._choose(task, list(tiles), calls)]
        return kernel(a, b, groups, *rest, tile=self.chosen[exact], sms=self.sms)

    def attention_tiles(
        self, packed: Tensor, heads: HeadLayout, span: Span, dropout: Dropout | None
    ) -> Tiles | None:
        # cuDNN's backward pass adds atomically, so its bits vary from run to run.
        sdpa = (
            self.vendor
            and suits_sdpa(heads, span, dropout)
            and not torch.are_deterministic_algorithms_enabled()
        )
        widths, kind = (
            (heads.queries, heads.kv_count, heads.size),
            (packed.dtype, dropout is None, heads.cap is None),
        )
        if (
            task := Task("attention", span.rows, widths, kind, (bucket(span.sequence), sdpa))
        ) not in self.chosen:
            own = span._replace(reach=span.end)
            self.chosen[task] = self._choose_attention(task, packed, heads, own, dropout, sdpa)
        return self.chosen[task]

    def _choose_attention(
        self,
        task: Task,
        packed: Tensor,
        heads: HeadLayout,
        span: Span,
        dropout: Dropout | None,
        sdpa: bool,
    ) -> Tiles | None:
        lse, delta = row_statistics(packed, heads), row_statistics(packed, heads)
        # Laid out as the real one will be: torch reuses a cuDNN backward plan whatever the gradient's strides.
        # Other streams may be writing the later rows.
        d_out = packed[: span.end, : heads.queries * heads.size].contiguous()

        def run(shapes: Tiles | None) -> None:
            if shapes is None:
                sdpa_bwd(sdpa_fwd(packed, heads, span), d_out, heads, span)
            else:
                forward = attention.attention_fwd(packed, lse, heads, span, dropout, shapes)
                attention.attention_bwd(
                    packed, lse, forward, d_out, delta, heads, span, dropout, shapes
                )

        def best_of(what: str, options: Mapping[str, Tiles | None]) -> Tiles | None:
            calls = {name: partial(run, shapes) for name, shapes in options.items()}
            return options[
                self._choose(task._replace(what=f"attention {what}"), list(options), lambda: calls)
            ]

        best = default_tiles(packed, heads, dropout)
        for kernel, shapes in zip(
            best._fields, attention_tiles.tiles(packed, heads, dropout), strict=True
        ):
            best = (
                best_of(kernel, {str(shape): best._replace(**{kernel: shape}) for shape in shapes})
                or best
            )
        return best_of("library", {"Triton": best, "SDPA": None} if sdpa else {"Triton": best})
