"""Chooses a plan by timing a few layers like the model's own on the real tp group. Rank 0 decides for all."""

import gc
import math
import os
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..graphs.step import WARM_UP, Graphed
from ..kernels import cards
from ..planning.call import Call
from ..planning.overlap import BLOCKING, Overlap
from ..planning.rows import Rows
from ..planning.sublayer import Sublayer
from ..progress import show_progress
from ..scheduler.capturing import capturing
from ..scheduler.collectives import Collectives, backend_of
from ..sharding.ranks import Ranks
from .cache import Neighbours, bucket, choices_for
from .memory import short_of_memory
from .search import Search
from .suites import tunes
from .timing import elapsed_ms

MEASURE_MS = 150.0
CHUNK_VALUES = 2**23  # rows x hidden, from which a chunk's matmuls should outlast their launches


@dataclass(frozen=True, kw_only=True)
class TrialLayers:
    """`build(ranks, dtype, recompute)` makes a `dt.nn.Stack` to time, and `shapes` tell it from others in the cache."""

    shapes: Sequence[Mapping[str, Any]]
    precision: str | None
    build: Callable[[Ranks, torch.dtype, str | None], Any]


class Rehearsal:
    """A stack of its own with made-up rows, so no weight, gradient or random state of the model's is touched."""

    def __init__(self, ranks: Ranks, trial: TrialLayers, call: Call, rows: Rows) -> None:
        self.tp, self.device, self.graphed = ranks.tp, ranks.device, call.graphed
        self.stack = trial.build(replace(ranks, dp=Collectives(None)), call.dtype, call.recompute)
        self.stack.graphs = self.stack.engine.checked = (
            False  # The real calls check what is chosen.
        )
        # One for all candidates. torch would come round to a lane's, and their graphs would free its cuBLAS workspace.
        self.stream = torch.cuda.Stream(self.device) if self.device.type == "cuda" else None
        positions = rows.position.view(-1, rows.sequence or rows.size)
        generator, self.positions = (
            torch.Generator(self.device).manual_seed(0),
            None if rows.plain else positions,
        )
        self.x = torch.randn(
            *positions.shape,
            self.stack.hidden,
            generator=generator,
            dtype=call.dtype,
            device=self.device,
        )

    def _step(self) -> Tensor:
        # Not `self.stack(...)`: a graphed step would take the stack for one of its own modules.
        y = self.stack.forward(
            x := self.x.detach().requires_grad_(), None, self.positions, dropout_key=0
        )
        return torch.autograd.grad(y, [x, *self.stack.parameters()], self.x)[0][0, 0, 0]

    def _slowest(self, step: Callable[[], Tensor], repeats: int) -> float:
        ms = torch.tensor(elapsed_ms(step, repeats, self.device), device=self.device)
        return self.tp.all_reduce(ms, dist.ReduceOp.MAX).item()

    def measure(self, overlap: Overlap) -> float:
        """Milliseconds on the slowest rank, in a graph if the real step will be, once the clocks have settled."""
        self.stack.overlap = overlap
        (graph := Graphed(self._step, self.stack.ranks.timeout)).stream = self.stream
        step = graph if self.graphed else self._step
        for _ in range(WARM_UP + 1):
            step()
        repeats = min(math.ceil(MEASURE_MS / self._slowest(step, 1)), 30)
        self._slowest(step, repeats)
        ms = self._slowest(step, repeats)
        graph.release()
        show_progress(f"{ms:8.2f} ms  {overlap}, {overlap.kernels} kernels")
        return ms


def default_overlap(ranks: Ranks, recompute: str | None, tokens: int, hidden: int) -> Overlap:
    """At tp=1 there is nothing to hide, and chunks serve only to recompute a large batch a part at a time."""
    if ranks.tp.size > 1:
        return Overlap()
    parts = bucket(tokens) * hidden // CHUNK_VALUES if recompute == "sublayers" else 1
    return replace(BLOCKING, chunks=min(max(parts, 1), 4))


def link_key(tp: Collectives) -> list[object]:
    """What sets the cost of the group's collectives."""
    assert tp.group is not None
    per_node = int(os.environ.get("LOCAL_WORLD_SIZE", dist.get_world_size()))
    nodes = len({rank // per_node for rank in dist.get_process_group_ranks(tp.group)})
    settings = [
        os.environ.get(f"NCCL_{name}")
        for name in ("ALGO", "PROTO", "NVLS_ENABLE", "P2P_DISABLE", "MAX_CTAS")
    ]
    return [tp.size, nodes, backend_of(tp.group, "cuda"), getattr(tp.group, "link", None), settings]


def choose_overlap(
    ranks: Ranks, trial: TrialLayers | None, call: Call, rows: Rows
) -> Overlap | None:
    """None if there is nothing to time."""
    tp, dtype, recompute = ranks.tp, call.dtype, call.recompute
    if tp.size == 1 or trial is None or not tunes(ranks):
        return None
    search = Search(cards.of(ranks.device), ranks.capped, sharded_only=recompute is not None)
    space = search.space()
    names, choices = [repr(plan) for plan in space], choices_for(ranks.device)
    shapes = list(trial.shapes), bucket(rows.size), bucket(rows.sequence or rows.size), rows.plain
    key = "plan", link_key(tp), shapes, dtype, trial.precision, recompute, call.graphed
    known = choices.get(key, names) if tp.rank == 0 else None
    if (
        number := int(
            tp.broadcast(torch.tensor(names.index(known) if known else -1, device=ranks.device))
        )
    ) >= 0:
        return space[number]

    began = time.perf_counter()
    show_progress(f"plans and tiles for {rows.size} tokens at tp={tp.size}; later runs skip this")
    with torch.autocast(
        ranks.device.type, enabled=False
    ):  # Every rank sees the same times, and so the same best.
        best, times = search.run(Rehearsal(ranks, trial, call, rows).measure)
    gc.collect()  # The rehearsal's weights, a GiB for a 70B model, lie in reference cycles.
    torch.cuda.empty_cache()
    if tp.rank == 0:
        choices.put(key, repr(best), {repr(plan): ms for plan, ms in times.items()})
    show_progress(f"chose {best}, {best.kernels} kernels, in {time.perf_counter() - began:.0f} s")
    return best


class TunedPlans:
    """One module's choices so far."""

    def __init__(
        self, ranks: Ranks, trial: TrialLayers | None, sublayers: Sequence[Sublayer]
    ) -> None:
        self.ranks, self.trial, self.sublayers, self.hidden = (
            ranks,
            trial,
            sublayers,
            sublayers[-1].hidden,
        )
        self.chosen: dict[Any, Overlap] = {}  # for graphed steps
        self.neighbours = Neighbours[Overlap]()
        self.short: dict[tuple[int, torch.dtype], bool] = {}

    def planned(self, call: Call, rows: Rows, captured: bool) -> Call:
        """The call with its plan, which regathers if keeping every sublayer's input might not fit the card.

        `captured` says that calls like it come to be replayed, though they are in no graphed step.
        """
        if call.recompute is None and call.differentiable and self._short_of_memory(call):
            call = replace(call, recompute="regather")
        return replace(call, overlap=self.overlap_for(call, rows, captured))

    def _short_of_memory(self, call: Call) -> bool:
        size, ranks = (bucket(call.size), call.dtype), self.ranks
        if size not in self.short and ranks.tp.size > 1 and tunes(ranks) and not capturing():
            self.short[size] = short_of_memory(ranks, self.sublayers, call, size[0])
            if self.short[size]:
                show_progress(f"memory is short for {call.size} tokens, so the plan regathers")
        return self.short.get(size, False)

    def overlap_for(self, call: Call, rows: Rows, captured: bool) -> Overlap:
        """A graphed step gets a plan for its own shape. Any other call borrows one of a similar size, if there is one.

        What runs in a graph never takes what was chosen for eager launches, which may be no overlap at all. An eager
        call with no plan of its own takes a graphed step's, since it only stands in for one or looks at it.
        """
        shape = bucket(call.size), bucket(rows.sequence or call.size), call.dtype, call.recompute
        kind = call.dtype, call.recompute, captured or call.graphed
        borrowed = self.neighbours.nearest(kind, call.size)
        if known := (None if call.graphed else borrowed) or self.chosen.get(shape):
            return known
        default = default_overlap(self.ranks, call.recompute, call.size, self.hidden)
        if capturing() or not torch.is_grad_enabled():
            return borrowed or default
        if best := choose_overlap(self.ranks, self.trial, replace(call, graphed=kind[-1]), rows):
            self.neighbours.add(kind, call.size, best)
        if best and call.graphed:
            self.chosen[shape] = best
        return best or default
