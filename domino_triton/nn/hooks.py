"""Runs a model whose layers have hooks as several programs, and calls the hooks between them.

    no hooks           | embedding, layer 0, layer 1, layer 2, head |
    layer 1 has some   | embedding, layer 0 | hooks | layer 1 | hooks | layer 2, head |

Each program is one node of autograd's graph, and what lies between them is plain torch. A hooked
module is called as any other is, with a `forward` that runs its program, so torch calls the hooks.

The ranks of a tp group need equal rows, and their hooks may draw different random numbers. So the
first rank's count: its tensors are broadcast on their way out of the hooks, in both passes.
"""

import copy
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..planning.call import Inputs
from ..planning.program import Programs
from ..scheduler.collectives import Collectives
from ..sharding.consistency import HOOK_DIGESTS
from .autograd import Outputs
from .ends import STREAM_DTYPES, StackInput, StackOutput
from .engine import Engine, EngineResults
from .engine_parts import EnginePart


class HookPoint(NamedTuple):
    """A module that can have hooks, and the engine's sublayers start..stop that it stands for."""

    name: str
    module: nn.Module
    start: int
    stop: int


def hooks_digest(hooked: Sequence[HookPoint]) -> int:
    """A number for the ranks to compare, which is 0 only if no module has hooks."""
    if not hooked:
        return 0
    starts = tuple(point.start for point in hooked)
    return 1 + hash(starts) % (HOOK_DIGESTS - 1)  # Integers hash alike in every process.


class Hooks:
    """The modules of one model or stack that can have hooks, and the parts that run between them.

    State:
        parts    A cache, which goes when the engine forgets its programs.
        agreed   The digests of the hooks that a call has found on all ranks alike.
    """

    def __init__(self, engine: Engine, points: Sequence[HookPoint]) -> None:
        self.engine = engine
        self.points = points
        self.parts: dict[Hashable, EnginePart] = {}
        self.agreed: set[int] = set()
        self._programs: Programs = engine.programs

    def __deepcopy__(self, memo: dict[int, Any]) -> "Hooks":
        return Hooks(copy.deepcopy(self.engine, memo), copy.deepcopy(self.points, memo))

    def find(self) -> list[HookPoint]:
        """Returns the modules that have hooks now. It is all that a call without any pays for."""
        if self._programs is not self.engine.programs:
            self._programs = self.engine.programs
            self.parts = {}
        return [point for point in self.points if _has_hooks(point.module)]

    def part(self, key: Hashable, make: Callable[[], EnginePart]) -> EnginePart:
        if key not in self.parts:
            self.parts[key] = make()
        return self.parts[key]

    def graph_state(self) -> list[list[int]]:
        """The ids of all the hooks. A graphed step is captured anew when they change."""
        return [list(table) for point in self.find() for table in _tables(point.module)]


def _tables(module: nn.Module) -> tuple[dict[int, Any], ...]:
    return (
        module._forward_pre_hooks,
        module._forward_hooks,
        module._backward_pre_hooks,
        module._backward_hooks,
    )


def _has_hooks(module: nn.Module) -> bool:
    """Is `any(_tables(module))`, which every call asks of every layer, without the tuple."""
    forward = module._forward_pre_hooks or module._forward_hooks
    return bool(forward or module._backward_pre_hooks or module._backward_hooks)


class HookedCall:
    """One call with hooks, on its way through the sublayers.

    State:
        done          The number of sublayers that have run.
        x             The residual stream after them, [rows, hidden]. None before the embedding.
        side_outputs  Theirs.
    """

    def __init__(
        self,
        hooks: Hooks,
        hooked: Sequence[HookPoint],
        inputs: Inputs,
        error: Tensor | None,
        label_count: Tensor | None = None,
    ) -> None:
        engine = hooks.engine
        self.hooks = hooks
        self.hooked = hooked
        self.engine = engine
        self.tp = engine.ranks.tp
        self.sublayers = list(engine.sublayers.values())

        digest = hooks_digest(hooked)
        self.call, self.error, self.label_count = engine.prepare(inputs, error, label_count, digest)
        if digest not in hooks.agreed:
            # It waits, because the collectives of ranks with other hooks would not match.
            engine.errors.check()
            hooks.agreed.add(digest)
        engine.make_room()

        if inputs.dropout_key is None and any(each.drops() for each in self.sublayers):
            seed = torch.randint(2**62, (1,), device=engine.ranks.device)  # as `Inputs.key` draws
            inputs = replace(inputs, dropout_key=self.tp.broadcast(seed))
        self.inputs = replace(inputs, error=self.error, label_count=self.label_count)
        self.done = 1 if isinstance(self.sublayers[0], StackInput) else 0
        self.x = inputs.x
        self.side_outputs: Outputs = []

    def run(self) -> EngineResults:
        """Returns what `Engine.run` does."""
        for point in self.hooked:
            if self.done < point.start:
                outputs, side_outputs = self._run_sublayers(self.done, point.start, self.x)
                self.x = self.leave_part(outputs[0])
                self.side_outputs += side_outputs
            self.x = self.call_module(point)
            self.done = point.stop

        if isinstance(self.sublayers[self.done], StackOutput):
            assert self.x is not None
            outputs = [(self.x,)]
        else:
            outputs, side_outputs = self._run_sublayers(self.done, len(self.sublayers), self.x)
            self.side_outputs += side_outputs
        return EngineResults(outputs, self.side_outputs, self.error, self.label_count)

    def call_module(self, point: HookPoint) -> Tensor:
        """Calls a layer on `x` as [batch, sequence, hidden], and returns its result as rows."""
        assert self.x is not None
        rows = self.inputs.rows
        given = rows.put_back([self.x])
        positions = rows.batch.position.clone()
        side_outputs: list[Outputs] = []  # of each run, since a hook may call `forward` again

        def forward(hidden_states: Tensor, **keywords: Any) -> Tensor:
            if keywords.pop("position_ids", positions) is not positions or keywords:
                raise ValueError(
                    f"a hook on {point.name} may replace its hidden states, but no other argument; "
                    "give position_ids and attention_mask to the model"
                )
            if point.module._forward_pre_hooks:
                hidden_states = self.from_hooks(point, hidden_states, given.shape)
            outputs, beside = self._run_sublayers(point.start, point.stop, rows.take(hidden_states))
            side_outputs.append(beside)
            return rows.put_back([self.leave_part(outputs[0])])

        result = call_with(point.module, forward, given, position_ids=positions)
        self.side_outputs += side_outputs[0]
        return rows.take(self.from_hooks(point, result, given.shape))

    def leave_part(self, chunks: Sequence[Tensor]) -> Tensor:
        """Joins a part's result into [rows, hidden]. It will get the first tp rank's gradient."""
        for chunk in chunks:
            if self.tp.size > 1 and chunk.requires_grad:
                chunk.register_hook(partial(first_ranks, self.tp))
        return torch.cat(list(chunks))

    def from_hooks(self, point: HookPoint, value: Any, shape: tuple[int, ...]) -> Tensor:
        """Checks the hidden states that hooks have left, and returns the first tp rank's."""
        device = self.engine.ranks.device
        if not isinstance(value, Tensor):
            found = f"a {type(value).__name__}"
        elif (value.shape, value.device) != (shape, device) or value.dtype not in STREAM_DTYPES:
            found = f"{value.dtype} {list(value.shape)} on {value.device}"
        else:
            return value if self.tp.size == 1 else _FirstRanksValue.apply(self.tp, value)
        raise ValueError(
            f"a hook on {point.name} gave {found}; the hidden states must stay one tensor, "
            f"{list(shape)} in fp32, bf16 or fp16 on {device}"
        )

    def _run_sublayers(self, start: int, stop: int, x: Tensor | None) -> tuple[Outputs, Outputs]:
        part = self.hooks.part((start, stop), partial(EnginePart.between, self.engine, start, stop))
        inputs = replace(self.inputs, x=x)
        if stop < len(self.sublayers):
            inputs = replace(inputs, objective=None)
        results = part.run_as_part(self.call, inputs)
        self.engine.program = part.program
        return results


def call_with(module: nn.Module, forward: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Any:
    """Calls a module with its hooks, and with this `forward` for the length of the call."""
    attributes = vars(module)
    before = attributes.get("forward")
    attributes["forward"] = forward
    try:
        return module(*args, **kwargs)
    finally:
        del attributes["forward"]
        if before is not None:
            attributes["forward"] = before


def first_ranks(tp: Collectives, tensor: Any) -> Any:
    """Returns a copy of the first tp rank's tensor. None, for no gradient, stays None."""
    if tensor is None:
        return None
    return tp.broadcast(tensor.clone(memory_format=torch.contiguous_format))


class _FirstRanksValue(torch.autograd.Function):
    """Every rank takes the first one's value, and hands the gradient on to its own hooks."""

    @staticmethod
    def forward(ctx: Any, tp: Collectives, x: Tensor) -> Tensor:
        return first_ranks(tp, x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor]:
        return None, gradient
