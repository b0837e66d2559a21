"""A weight's casts to fp8, which are made again only when it has changed.

So a step's micro-batches share them, and a frozen weight is cast once.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ..graphs.trial import in_trial
from ..kernels.fp8 import Fp8Layouts, Fp8Tensor
from ..planning.setup import Setup
from ..planning.weight_cache import WeightCache, renewed_outside
from ..scheduler.capturing import capturing, graphed_call, keep_with_graph, on_replay
from ..scheduler.plan import MAIN, Op
from ..sharding.record import owner_of
from ..sharding.sharded_tensor import ShardedTensor, local_of, stamp

# Turns the casts of a weight, as one matrix, into the views that its products take.
Arrange = Callable[[Fp8Layouts], Fp8Layouts]


@dataclass
class _Casts:
    """One parameter's casts. Their memory is allocated once, since graphs hold its address."""

    by_rows: Fp8Tensor | None = None
    transposed: Fp8Tensor | None = None
    of_state: Hashable = None  # the parameter's, when they were made
    has_transpose: bool = False  # whether that was made then too
    captured_in: object = None  # the graphed step's call, if they were made only in its graph


class _CastWeight(WeightCache):
    """The op's function."""

    def __init__(self, setup: Setup, parameter: Tensor, casts: _Casts, arrange: Arrange) -> None:
        self.quantize = setup.kernels.fp8_quantize
        self.with_transpose = setup.call.differentiable
        self.parameter = parameter
        self.casts = casts
        self.arrange = arrange

    def __call__(self, weight: Tensor) -> Fp8Layouts:
        if weight.is_meta:  # Each count of a model's memory must see them made.
            self.casts.by_rows = None
            self.casts.transposed = None
        if renewed_outside():
            layouts = self._in_replayed_pass()
        elif capturing():
            layouts = self._in_capture(weight)
        else:
            layouts = self._launched(weight)
        return self.arrange(layouts)

    def is_current(self) -> bool:
        parameter = self.parameter
        counts_writes = isinstance(parameter, ShardedTensor) and not parameter.shard.in_graph
        return counts_writes and self._were_made(None)

    def make(self) -> None:
        matrix = local_of(self.parameter).flatten(0, -2)
        self.quantize(matrix, True, self.with_transpose, None, self._layouts)

    def note_made(self) -> None:
        self.casts.of_state = self._state()
        self.casts.has_transpose = self.with_transpose
        self.casts.captured_in = graphed_call() if capturing() else None

    def addresses(self) -> Hashable:
        tensors = [local_of(self.parameter), *(each.values for each in self._layouts if each)]
        return tuple([(tensor.data_ptr(), tensor.dtype) for tensor in tensors])

    @property
    def _layouts(self) -> Fp8Layouts:
        return self.casts.by_rows, self.casts.transposed if self.with_transpose else None

    @property
    def _has_memory(self) -> bool:
        return self._layouts[1 if self.with_transpose else 0] is not None

    def _state(self) -> Hashable:
        parameter = self.parameter
        weight = local_of(parameter)
        is_aliased = isinstance(parameter, ShardedTensor) and parameter.shard.is_aliased
        if is_aliased or parameter.is_inference() or weight.is_inference():
            return object()  # Its writes are not all counted, so no state equals this one.
        return stamp(parameter), weight._version, weight.data_ptr()

    def _were_made(self, captured_in: object) -> bool:
        casts = self.casts
        is_enough = casts.has_transpose or not self.with_transpose
        return is_enough and casts.captured_in is captured_in and casts.of_state == self._state()

    def _renew(self) -> None:
        casts = self.casts
        rows, columns = local_of(self.parameter).flatten(0, -2).shape
        device = self.parameter.device
        with torch.inference_mode(False):
            casts.by_rows = casts.by_rows or Fp8Tensor.empty(rows, columns, device)
            if self.with_transpose:
                casts.transposed = casts.transposed or Fp8Tensor.empty(columns, rows, device)
        self.make()
        self.note_made()

    def _temporary(self, weight: Tensor) -> Fp8Layouts:
        return self.quantize(weight.flatten(0, -2), True, self.with_transpose)

    def _launched(self, weight: Tensor) -> Fp8Layouts:
        if weight.is_meta or not self.is_current():
            if in_trial():
                return self._temporary(weight)
            self._renew()
        return self._layouts

    def _in_replayed_pass(self) -> Fp8Layouts:
        """The casts are made before each replay, unless the pass itself gathers the weight."""
        owner = owner_of(self.parameter)
        if owner is not None and owner.stale:
            self.make()
        return self._layouts

    def _in_capture(self, weight: Tensor) -> Fp8Layouts:
        """A graphed step casts a trained weight once itself, and looks at a frozen one before."""
        if in_trial() or graphed_call() is None or not self._has_memory:
            return self._temporary(weight)
        if not self.parameter.requires_grad and self.is_current():
            on_replay(lambda: None if self.is_current() else self._renew())
        elif not self._were_made(graphed_call()):
            self.make()
            self.note_made()
            keep_with_graph(self.casts)
        return self._layouts


class Fp8Weight:
    """Makes the op that casts one projection's weight.

    State:
        kept  The casts of each parameter that has been the weight. An adapter's may stand in.
    """

    def __init__(self) -> None:
        self.kept = WeakIdKeyDictionary()

    def __deepcopy__(self, memo: dict[int, Any]) -> "Fp8Weight":
        return Fp8Weight()

    def buffers(self, setup: Setup, weight: Tensor) -> tuple[str, str]:
        """Names the buffers with the weight cast by rows, [out, in], and as its transpose."""
        name = setup.names[weight]
        return f"fp8 {name}", f"fp8 transposed {name}"

    def op(self, setup: Setup, weight: Tensor, arrange: Arrange = lambda layouts: layouts) -> Op:
        def cast(values: Tensor) -> Fp8Layouts:
            quantize = setup.kernels.fp8_quantize
            return arrange(quantize(values.flatten(0, -2), True, setup.call.differentiable))

        run: Callable[[Tensor], Fp8Layouts] = cast
        if not setup.call.shard_weights:  # That would keep casts of the whole model.
            parameter = setup.stand_ins.get(weight, weight)
            run = _CastWeight(setup, parameter, self.kept.setdefault(parameter, _Casts()), arrange)
        name = f"{setup.names[weight]} cast"
        return Op(name, None, MAIN, run, [setup.stored(weight)], self.buffers(setup, weight))
