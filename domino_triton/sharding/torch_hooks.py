"""Notices the modules and the optimizers that hold our layers, through torch's global hooks."""

import functools
from collections.abc import Callable, Iterator
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.graph import increment_version
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from ..scheduler.capturing import on_replay
from . import dispatch  # noqa: F401  It gives sharded tensors their operators.
from .own_parameters import AVERAGING
from .ranks import Ranks, ranks_in
from .record import masters_of, record_of
from .sharded_tensor import ShardedTensor, sharded_like
from .stepping import STEPPING

# Each optimizer's `state` at its last step. A load replaces that object.
_STATES = WeakKeyDictionary[Optimizer, Any]()


@functools.cache
def watch_torch() -> None:
    """Registers the hooks, once in a process."""
    register_module_module_registration_hook(_on_child)
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)


def _on_child(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if child is None or type(parent).__module__.startswith("domino_triton."):
        return
    ranks = ranks_in(child)
    if ranks is None:
        return
    if isinstance(parent, DistributedDataParallel):  # It has sent nothing yet.
        _refuse_ddp(parent, ranks)
    elif ranks.tp.size * ranks.dp.size > 1:
        ranks.own.expect(parent)
        is_called = type(parent).forward is not nn.Module.forward
        if is_called and _before_parent not in parent._forward_pre_hooks.values():
            parent.register_forward_pre_hook(_before_parent)


def _refuse_ddp(wrapper: DistributedDataParallel, ranks: Ranks) -> None:
    if ranks.tp.size == 1:
        return
    ddp_ranks = set(dist.get_process_group_ranks(wrapper.process_group))
    tp_ranks = set(dist.get_process_group_ranks(ranks.tp.group))
    if len(ddp_ranks & tp_ranks) > 1:
        raise ValueError(
            f"DistributedDataParallel over ranks {sorted(ddp_ranks)} would take this model's "
            f"tp={ranks.tp.size} ranks for replicas. The model averages its own "
            "gradients over dp, so leave it unwrapped; with accelerate, do not pass it to "
            "prepare(), and in place of transformers' Trainer use dt.Trainer"
        )


def _before_parent(parent: nn.Module, arguments: Any) -> None:
    """Adopts a user's parameters before the layers that come ahead of ours have used them."""
    ranks = None if torch.compiler.is_compiling() else ranks_in(parent)
    if ranks is not None:
        ranks.own.adopt(_beside_ours(parent), parent.training and torch.is_grad_enabled())


def _beside_ours(module: nn.Module) -> Iterator[Tensor]:
    yield from module.parameters(recurse=False)
    for child in module.children():
        if not isinstance(getattr(child, "ranks", None), Ranks):
            yield from _beside_ours(child)


def _before_step(optimizer: Optimizer, arguments: Any, keywords: Any) -> Any:
    if torch.compiler.is_compiling():
        return None
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    ours = [parameter for parameter in parameters if type(parameter) is ShardedTensor]
    masters = masters_of(parameters[0]) if parameters else None
    if masters is not None and masters.optimizer() is optimizer:
        return None
    if ours:
        if len(ours) < len(parameters):
            _adopt_late(optimizer, parameters, ours[0].shard.layout.ranks)
        if _STATES.get(optimizer) is not optimizer.state:
            _STATES[optimizer] = optimizer.state
            _shard_loaded_state(optimizer, ours)
        _note_step([parameter for parameter in ours if parameter.grad is not None])
    for own in list(AVERAGING):
        own.before_step(parameters)
    if not ours:
        return None
    STEPPING.set(optimizer)
    itself, *rest = arguments
    closures = {name: _outside_the_step(value) for name, value in keywords.items()}
    return (itself, *map(_outside_the_step, rest)), closures


def _after_step(optimizer: Optimizer, arguments: Any, keywords: Any) -> None:
    if not torch.compiler.is_compiling():
        STEPPING.set(None)


def _outside_the_step(argument: Any) -> Any:
    """Wraps a closure, since what that does with parameters is not the optimizer's update."""
    if not callable(argument):
        return argument
    function: Callable[..., Any] = argument

    @functools.wraps(function)
    def closure(*args: Any, **kwargs: Any) -> Any:
        optimizer = STEPPING.get()
        STEPPING.set(None)
        result = function(*args, **kwargs)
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
