"""Notices the wrappers and optimizers that would take our shards for whole tensors.

It uses torch's global hooks.
"""

import functools
import re
import warnings
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.autograd.graph import increment_version
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ..scheduler.capturing import on_replay
from .ranks import ranks_in
from .record import find_record, is_cut

# Optimizers whose update of one value depends on others: on a row, a norm or the whole matrix.
NOT_ELEMENT_WISE = re.compile(
    "Ada[fF]actor|LBFGS|Muon|La(mb|rs)(?![a-z])|LAMB(?!DA)|LARS"
    "|Shampoo|SOAP|Novo[gG]rad|GaLore|APOLLO"
)

# Each completes a sentence that begins with the optimizer's name.
SECOND_OPTIMIZER = (
    "cannot step parameters whose gradients a ShardedOptimizer holds; use only one of them"
)
UNSENT_GRADIENTS = (
    "steps on gradients that no_sync() has kept from being averaged, so the replicas drift apart; "
    "make the last backward pass outside it"
)
SEES_A_SHARD = (
    "is not element-wise and sees only this rank's shard of a weight, so its result depends on tp"
)


def is_element_wise(kind: type) -> bool:
    """Whether an optimizer class is element-wise, as far as its name and its bases' names tell."""
    return not any(NOT_ELEMENT_WISE.search(base.__name__) for base in kind.__mro__)


def _refuse_ddp(wrapper: nn.Module, name: str, module: nn.Module | None) -> None:
    """Refuses DDP over a tp group. DDP registers its module before it sends anything."""
    if not isinstance(wrapper, DistributedDataParallel) or module is None:
        return
    ranks = ranks_in(module)
    if ranks is None or ranks.tp.size == 1:
        return
    ddp_ranks = set(dist.get_process_group_ranks(wrapper.process_group))
    tp_ranks = set(dist.get_process_group_ranks(ranks.tp.group))
    if len(ddp_ranks & tp_ranks) > 1:
        raise ValueError(
            f"DistributedDataParallel over ranks {sorted(ddp_ranks)} would overwrite this model's "
            f"tp={ranks.tp.size} shards with the first rank's. The model averages its own "
            "gradients over dp, so leave it unwrapped; with accelerate, do not pass it to "
            "prepare(), and in place of transformers' Trainer use dt.Trainer"
        )


def _before_step(optimizer: Optimizer, arguments: Any, keywords: Any) -> None:
    """Warns of a step that would go wrong, and marks the parameters that it changes."""
    if torch.compiler.is_compiling():
        return
    stepped = []
    problem = None
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            record = find_record(parameter)
            if record is None:
                continue
            if record.owner:
                if record.owner.planned and record.owner.optimizer() is not optimizer:
                    problem = SECOND_OPTIMIZER
            elif parameter.grad is not None:
                stepped.append(parameter)
                record.stepped = True
                if record.unsent:
                    problem = UNSENT_GRADIENTS
    if not is_element_wise(type(optimizer)) and any(map(is_cut, stepped)):
        problem = SEES_A_SHARD
    if problem:
        warnings.warn(f"{type(optimizer).__name__} {problem}", stacklevel=3)
    if stepped:
        # A fused or replayed step leaves no trace by which a late backward pass could be refused.
        increment_version(stepped)
        on_replay(functools.partial(increment_version, stepped))


@functools.cache
def watch_torch() -> None:
    """Registers the hooks, once in a process."""
    register_module_module_registration_hook(_refuse_ddp)
    register_optimizer_step_pre_hook(_before_step)
