"""What happens around the step of any torch optimizer that has parameters of ours."""

import functools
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
    can_be_copied,
    distinct,
    is_element_wise,
    like,
    uses_only_element_wise_operators,
)
from .own_gradients import AVERAGING
from .own_parameters import OwnParameters, half_adopted, own_parameters
from .record import masters_of, record_of
from .sharded_tensor import ShardedTensor, sharded_if_whole
from .stand_ins import LocalStandIns, StandIns, WholeStandIns
from .stepping import IN_TRIAL, STEPPING, parameters_of, steps_running


@dataclass
class _Known:
    """What we know of an optimizer that has stepped parameters of ours.

    kind       The stand-ins that it needs, if any.
    state      Its `state` at its last step. A load replaces that object.
    stand_ins  Those of the step that is under way.
    depth      How many of its `step` methods are running.

    `was_interrupted` says that a step raised with the stand-ins in its groups.
    """

    kind: type[StandIns] | None
    state: Any = None
    stand_ins: StandIns | None = None
    depth: int = 0
    was_interrupted: bool = False

    def interrupted(self) -> None:
        self.depth = 0
        self.was_interrupted = self.stand_ins is not None
        self.finish()

    def finish(self) -> None:
        STEPPING.set(None)
        if self.stand_ins is not None:
            self.stand_ins.finish()
            self.stand_ins = None


HOOK = -1  # the key of ours among an optimizer's hooks, which torch numbers from 0
_KNOWN = WeakKeyDictionary[Optimizer, _Known]()


def before_step(optimizer: Optimizer, arguments: Any, keywords: Any) -> None:
    """torch's global hook. It runs before the optimizer's own, which may read the gradients."""
    if torch.compiler.is_compiling() or optimizer in IN_TRIAL:
        return
    known = _KNOWN.get(optimizer)
    if known is not None and known.depth:
        if steps_running(optimizer) > 1:
            return
        known.interrupted()
    if known is not None and known.was_interrupted:
        known.was_interrupted = False
        raise RuntimeError(
            f"the last step of this {type(optimizer).__name__} was interrupted, and its "
            "zero_grad() may have missed gradients since; call that again, and go on"
        )
    parameters = parameters_of(optimizer)
    masters = masters_of(parameters[0]) if parameters else None
    if masters is not None and masters.optimizer() is optimizer:
        return
    ours = [parameter for parameter in parameters if type(parameter) is ShardedTensor]
    if len(ours) < len(parameters):
        beside = [own_parameters(ours[0].shard.layout.ranks)] if ours else half_adopted(parameters)
        for own in beside:
            _adopt_late(optimizer, parameters, own)
        for gradients in list(AVERAGING):
            gradients.before_step(parameters)
    if not ours:
        return

    if known is None:
        _KNOWN[optimizer] = _Known(_stand_ins_for(optimizer, ours[0].device))
        optimizer.register_state_dict_pre_hook(end_interrupted_step)
    # Ours are the innermost, so that the user's own hooks see the parameters.
    hooks: Any
    for hooks, hook, last in (
        (optimizer._optimizer_step_pre_hooks, _enter_step, True),
        (optimizer._optimizer_step_post_hooks, _leave_step, False),
    ):
        hooks[HOOK] = hook
        hooks.move_to_end(HOOK, last)


def _enter_step(optimizer: Optimizer, arguments: Any, keywords: Any) -> Any:
    if torch.compiler.is_compiling():
        return None
    known = _KNOWN[optimizer]
    if known.depth:
        known.depth += 1  # It has called its base class's step.
        return None
    ours = [each for each in parameters_of(optimizer) if type(each) is ShardedTensor]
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


def _leave_step(optimizer: Optimizer, arguments: Any, keywords: Any) -> None:
    if not torch.compiler.is_compiling():
        known = _KNOWN[optimizer]
        known.depth -= 1
        if not known.depth:
            known.finish()


def end_interrupted_step(optimizer: Optimizer) -> None:
    """Gives the optimizer its parameters and their state back, if its last step has raised."""
    known = _KNOWN.get(optimizer)
    if known is not None and known.depth and not steps_running(optimizer):
        known.interrupted()


def _stand_ins_for(optimizer: Optimizer, device: torch.device) -> type[StandIns] | None:
    makers = [functools.partial(like, optimizer, each) for each in distinct(optimizer.param_groups)]
    if type(optimizer) in FUSED or not can_be_copied(optimizer):
        return None
    if all(uses_only_element_wise_operators(make, device) for make in makers):
        return None
    if all(is_element_wise(make, device) for make in makers):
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


def _adopt_late(optimizer: Optimizer, parameters: list[Tensor], own: OwnParameters) -> None:
    """Sees to parameters that the optimizer has got since the forward pass."""
    if own.adopt(parameters):
        raise ValueError(
            f"parameters of your own in this {type(optimizer).__name__} differed between the ranks "
            "in the forward pass, so the gradients are wrong; "
            "seed them alike, or give them to the model's optimizer before that pass"
        )


def _shard_loaded_state(optimizer: Optimizer, parameters: list[ShardedTensor]) -> None:
    """State comes from a file whole, and would have each step gather the gradients."""
    for parameter in parameters:
        state = optimizer.state.get(parameter, {})
        for key, value in state.items():
            state[key] = sharded_if_whole(value, parameter)


def _note_step(stepped: list[ShardedTensor]) -> None:
    for parameter in stepped:
        record_of(parameter).stepped = True
    # A fused or replayed step leaves no trace by which a late backward pass could be refused.
    increment_version(stepped)
    on_replay(functools.partial(increment_version, stepped))
