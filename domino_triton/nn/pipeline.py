"""What a stack and a language model share: a row of sublayers, and the programs that run it."""

from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..scheduler.graphs import capturing, on_replay
from ..scheduler.measure import blocking_requested
from ..tuning.cache import bucket as size_class
from ..tuning.suites import choose_suites
from .buckets import BUCKET_BYTES, Bucket, fill_buckets
from .faults import Faults
from .ledger import Ledger
from .overlap import Overlap
from .placement import is_replicated
from .plans import RECOMPUTE, Planner
from .program import Program, Run
from .ranks import Ranks
from .rows import Rows, cut_chunks, pad_rows, to_device
from .site import KEY, Setup
from .sublayer import Sublayer
from .vocabulary import TARGETS

PROGRAMS_KEPT = 32


class Pipeline(nn.Module):
    outputs: Sequence[tuple[str, str]]  # see Program

    def __init__(self, ranks: Ranks, overlap: Overlap | None, recompute: str | None, faults: Sequence[str]) -> None:
        super().__init__()
        if not (overlap is None or isinstance(overlap, Overlap)):
            raise TypeError(f"overlap={overlap!r} is not a dt.Overlap; None leaves the plan to the tuner")
        if overlap and overlap.ctas and overlap.ctas not in ranks.capped:
            raise ValueError(
                f"ctas={overlap.ctas} is not available; it is 8 or 16, and needs NCCL with tp > 1 from dt.init"
            )
        self.ranks, self.overlap = ranks, overlap
        self.recompute = None if recompute in (False, "off") else recompute
        if self.recompute not in RECOMPUTE:
            raise ValueError(f"recompute={recompute!r} is not 'off', 'regather' or 'sublayers'")
        self.faults = Faults(faults, ranks.device)
        self.sublayers: Mapping[str, Sublayer] = {}
        self.sync = True
        self.sharded_buckets: Sequence[Bucket] = ()  # A ShardedOptimizer sets these two.
        self.overlap_reduce = True
        self.program: Program | None = None  # of the latest call; print it to read the plan
        self._programs: OrderedDict[Any, Program] = OrderedDict()
        self._tuned: dict[Any, Overlap] = {}
        self.register_state_dict_pre_hook(lambda module, prefix, keep_vars: module.settle())

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Gradients stay on this dp rank until a backward pass outside the block."""
        before, self.sync = self.sync, False
        try:
            yield
        finally:
            self.sync = before

    def settle(self) -> None:
        self.gather_weights()
        self.faults.check()

    def gather_weights(self) -> None:
        for bucket in reversed(self.sharded_buckets):
            if bucket.stale:
                bucket.gather()

    def graph_state(self) -> tuple[Any, ...]:
        return self.sync, self.overlap, self.recompute, self.faults.pending()

    def gradient_order(self) -> list[Tensor]:
        """Parameters as their gradients become ready: the replicated ones last, after their sum over tp."""
        first_use = dict.fromkeys(p for sublayer in self.sublayers.values() for p in sublayer.parameters())
        return [p for late in (False, True) for p in reversed(first_use) if is_replicated(p) == late]

    def run(
        self, rows: Rows, inputs: Mapping[str, Tensor], x: Tensor | None, key: Tensor | int | None, first_row: Any
    ) -> list[tuple[Tensor, ...]]:
        """Each output as its chunks. `inputs` have a value a row; `x` is the one that may want a gradient."""
        parameters = list(self.parameters())
        self.program = program = self._program(rows, parameters, x, TARGETS in inputs)
        setup = program.setup
        buffers: dict[str, Any] = {name: pad_rows(values, setup.rows, -100) for name, values in inputs.items()}
        buffers |= {name: p for p in parameters if (name := setup.stored(p))}
        if x is not None:
            x = pad_rows(x, setup.rows)
            buffers["input"] = x.detach()
        if any(sublayer.drops() for sublayer in self.sublayers.values()):
            buffers[KEY] = self._dropout_key(key, self.ranks.dp.rank * rows.tokens if first_row is None else first_row)
        for sublayer in self.sublayers.values():
            sublayer.prepare(rows, setup, buffers)
        stale = tuple(bucket for bucket in self.sharded_buckets if bucket.stale)
        on_replay(partial(_mark_gathered, stale) if stale else self.gather_weights)
        outputs, count = Run.apply(program, buffers, stale, lambda: self.sync, x, *parameters), len(setup.chunks)
        return [outputs[at : at + count] for at in range(0, len(outputs), count)]

    def _dropout_key(self, seed: Tensor | int | None, first_row: Tensor | int) -> Tensor:
        device = self.ranks.device
        if seed is None:
            seed = self.ranks.tp.broadcast(torch.randint(2**62, (1,), device=device))
        parts = (
            to_device(v, device) if isinstance(v, Tensor) else torch.full((), v, device=device)
            for v in (seed, first_row)
        )
        return torch.stack([part.long().reshape(()) for part in parts])

    def _program(self, rows: Rows, parameters: list[nn.Parameter], x: Tensor | None, labelled: bool) -> Program:
        device, stored = self.ranks.device, parameters[0].dtype
        if parameters[0].device != device:
            raise ValueError(f"the parameters are on {parameters[0].device}, but the mesh is on {device}")
        dtype = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else stored
        overlap = self._overlap(rows, dtype)
        training = frozenset(name for name, sublayer in self.sublayers.items() if sublayer.training)
        input_gradient = torch.is_grad_enabled() and x is not None and x.requires_grad
        trainable = tuple(p.requires_grad and torch.is_grad_enabled() for p in parameters)
        residual = stored if x is None else x.dtype
        batch = rows.batch, rows.sequence, rows.plain, labelled, dtype, residual, input_gradient
        weights = stored, training, trainable, tuple(map(id, parameters)), tuple(self.sharded_buckets)
        lanes = self.ranks.blocking_lanes if blocking_requested() else self.ranks.lanes
        key = batch, weights, overlap, self.recompute, lanes
        if key not in self._programs:
            tp = self.ranks.capped[overlap.ctas] if overlap.ctas else self.ranks.tp
            setup = Setup(
                *(overlap, cut_chunks(rows.tokens, tp.size, overlap), rows.sequence, rows.plain, labelled, training),
                *(dtype, residual, tp, self.ranks.data_lane, *choose_suites(overlap, self.ranks)),
                {p: name for name, p in self.named_parameters()},
            )
            ledger = partial(self._ledger, setup) if input_gradient or any(trainable) else None
            planner = Planner(setup, self.sublayers, self.recompute)
            self._programs[key] = Program(planner, lanes, self.outputs, ledger, input_gradient)
            if len(self._programs) > PROGRAMS_KEPT:
                self._programs.popitem(last=False)
        self._programs.move_to_end(key)
        return self._programs[key]

    def _overlap(self, rows: Rows, dtype: torch.dtype) -> Overlap:
        from ..tuning.plans import choose_overlap, default_overlap  # The tuner builds stacks of its own.

        if self.overlap is not None:
            return self.overlap
        key = size_class(rows.tokens), size_class(rows.sequence), dtype, self.recompute
        if key not in self._tuned:
            if capturing() or not torch.is_grad_enabled():
                return default_overlap(self.ranks)
            self._tuned[key] = choose_overlap(self.ranks, list(self.sublayers.values()), rows, dtype, self.recompute)
        return self._tuned[key]

    def _ledger(self, setup: Setup, sync: bool) -> Ledger:
        buckets, dp = list(self.sharded_buckets), self.ranks.dp
        if sync and dp.size > 1:
            taken = {p for bucket in buckets for p in bucket.parameters}
            rest = [p for p in self.gradient_order() if p.requires_grad and p not in taken]
            buckets += [Bucket(group, dp) for group in fill_buckets(rest, is_replicated, BUCKET_BYTES)]
        return Ledger(setup, list(self.sublayers.values()), buckets, sync, self.overlap_reduce)


def _mark_gathered(buckets: Sequence[Bucket]) -> None:
    for bucket in buckets:
        bucket.stale = False
