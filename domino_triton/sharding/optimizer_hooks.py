"""What happens around the step of any torch optimizer that has parameters of ours."""

import functools
import traceback
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.optim import Optimizer

from ..progress import show_progress
from ..scheduler.capturing import on_replay
from .optimizer_trials import (
    FUSED,
    IN_TRIAL,
    can_be_copied,
    is_element_wise,
    like,
    uses_only_element_wise_operators,
)
from .own_parameters import AVERAGING
from .ranks import Ranks
from .record import masters_of, record_of
from .sharded_tensor import ShardedTensor, sharded_like
from .stand_ins import LocalStandIns, StandIns, WholeStandIns
from .stepping import STEPPING


@dataclass
class _Known:
    """What we know of an optimizer that has stepped parameters of ours.

    kind       The stand-ins that it needs, if any.
    state      Its `state` at its last step. A load replaces that object.
    stand_ins  Those of the step that is under way.
    depth      How many of its `step` methods are running.
    """

    kind: type[StandIns] | None
    state: Any = None
    stand_ins: StandIns | None = None
    depth: int = 0

    def finish(self) -> None:
        if self.stand_ins is not None:
            self.stand_ins.finish()
            self.stand_ins = None


_KNOWN = WeakKeyDictionary[Optimizer, _Known]()


def before_step(optimizer: Optimizer, arguments: Any, keywords: Any) -> Any:
    if torch.compiler.is_compiling() or optimizer in IN_TRIAL:
        return None
    known = _KNOWN.get(optimizer)
    if known is not None and known.depth and _is_nested(optimizer):
        known.depth += 1  # It has called its base class's step.
        return None
    if known is not None:
        known.finish()  # The last step may have raised.
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    masters = masters_of(parameters[0]) if parameters else None
    if masters is not None and masters.optimizer() is optimizer:
        return None
    ours = [parameter for parameter in parameters if type(parameter) is ShardedTensor]
    if 0 < len(ours) < len(parameters):
        _adopt_late(optimizer, parameters, ours[0].shard.layout.ranks)
    for own in list(AVERAGING):
        own.before_step(parameters)
    if not ours:
        return None

    if known is None:
        known = _KNOWN[optimizer] = _Known(_stand_ins_for(optimizer, ours[0].device))
    _note_step([parameter for parameter in ours if parameter.grad is not None])
    itself, *rest = arguments
    if known.kind is not None:
        known.stand_ins = known.kind(optimizer, any(map(callable, [*rest, *keywords.values()])))
    elif known.state is not optimizer.state:
        known.state = optimizer.state
        _shard_loaded_state(optimizer, ours)
    known.depth = 1
    STEPPING.set(optimizer)
    outside = functools.partial(_outside_the_step, known)
    return (itself, *map(outside, rest)), {name: outside(each) for name, each in keywords.items()}


def after_step(optimizer: Optimizer, arguments: Any, keywords: Any) -> None:
    known = None if torch.compiler.is_compiling() else _KNOWN.get(optimizer)
    if known is not None:
        known.depth -= 1
        if not known.depth:
            STEPPING.set(None)
            known.finish()


def _is_nested(optimizer: Optimizer) -> bool:
    """Whether its last step is still running, and has not raised."""
    frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name == "step")
    return any(frame.f_locals.get("self") is optimizer for frame in frames)


def _stand_ins_for(optimizer: Optimizer, device: torch.device) -> type[StandIns] | None:
    make = functools.partial(like, optimizer)
    if type(optimizer) in FUSED or not can_be_copied(optimizer):
        return None
    if uses_only_element_wise_operators(make, device):
        return None
    if is_element_wise(make, device):
        return LocalStandIns
    name = type(optimizer).__name__
    show_progress(f"{name} is not element-wise, so every rank steps the whole, unsharded tensors")
    return WholeStandIns


def _outside_the_step(known: _Known, argument: Any) -> Any:
    """Wraps a closure, since what that does with parameters is not the optimizer's update."""
    if not callable(argument):
        return argument

    def closure(*args: Any, **kwargs: Any) -> Any:
        optimizer = STEPPING.get()
        STEPPING.set(None)
        if known.stand_ins is not None:
            known.stand_ins.take_out()
        result = argument(*args, **kwargs)
        if known.stand_ins is not None:
            known.stand_ins.put_in()
        STEPPING.set(optimizer)
        return result

    return closure


def _adopt_late(optimizer: Optimizer, parameters: list[Tensor], ranks: Ranks) -> None:
    """Sees to parameters that the optimizer has got since the forward pass."""
    if ranks.own.adopt(parameters):
        raise ValueError(
            f"parameters of your own in this {type(optimizer).__name__} differed between the ranks "
            "in the forward pass, so the gradients are wrong; make the optimizer before that pass"
        )


def _shard_loaded_state(optimizer: Optimizer, parameters: list[ShardedTensor]) -> None:
    """State comes from a file whole, and would have each step gather the gradients."""
    for parameter in parameters:
        state = optimizer.state.get(parameter, {})
        for key, value in state.items():
            whole = type(value) is Tensor and value.shape == parameter.shape
            if whole and not parameter.shard.layout.is_whole:
                state[key] = sharded_like(value, parameter)


def _note_step(stepped: list[ShardedTensor]) -> None:
    for parameter in stepped:
        record_of(parameter).stepped = True
    # A fused or replayed step leaves no trace by which a late backward pass could be refused.
    increment_version(stepped)
    on_replay(functools.partial(increment_version, stepped))
