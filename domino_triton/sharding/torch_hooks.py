"""Notices the modules and the optimizers that hold our layers, through torch's global hooks."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import (
    register_optimizer_step_pre_hook,
)

from . import dispatch  # noqa: F401  It gives sharded tensors their operators.
from .optimizer_hooks import before_step
from .own_parameters import is_our_module, own_parameters
from .ranks import Ranks, ranks_in


@functools.cache
def watch_torch() -> None:
    """Registers the hooks, once in a process."""
    register_module_module_registration_hook(_on_child)
    register_optimizer_step_pre_hook(before_step)


def _on_child(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if child is None or is_our_module(parent):
        return
    ranks = ranks_in(child)
    if ranks is None:
        return
    if isinstance(parent, DistributedDataParallel):  # It has sent nothing yet.
        _refuse_ddp(parent, ranks)
    elif ranks.tp.size * ranks.dp.size > 1:
        ranks.note_holder(parent)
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
        training = parent.training and torch.is_grad_enabled()
        own_parameters(ranks).before_call(parent, _beside_ours(parent), training)


def _beside_ours(module: nn.Module) -> Iterator[Tensor]:
    yield from module.parameters(recurse=False)
    for child in module.children():
        if not isinstance(getattr(child, "ranks", None), Ranks):
            yield from _beside_ours(child)
