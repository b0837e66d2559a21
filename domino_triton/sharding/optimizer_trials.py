"""Finds out what an optimizer does with a parameter, by letting it step a small one."""

import copy
import warnings
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils import _pytree as pytree

from ..scheduler.collectives import Collectives
from .layout import Layout
from .placement import Piece, Placement
from .ranks import Ranks
from .shard import Shard
from .sharded_tensor import ShardedTensor
from .stepping import IN_TRIAL, STEPPING

# Known to be element-wise, and to have fused kernels in torch.
FUSED = (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD)
STEPS = 3
# Each trial's size, and its tolerance as a part of the update's norm. Some optimizers factor the
# state only of a large matrix, and others round that to 8 bits.
TRIALS = ((8, 1e-3), (256, 0.05))

Group = dict[str, Any]
# Makes an optimizer of one parameter.
MakeOptimizer = Callable[[Tensor], Optimizer]


def can_be_copied(optimizer: Optimizer) -> bool:
    """Whether it reaches its parameters only through its groups. A copy would else step them."""
    lists = [group["params"] for group in optimizer.param_groups]
    values = [
        value
        for name, value in vars(optimizer).items()
        if name not in ("param_groups", "state") and not any(value is each for each in lists)
    ]
    keys = [key for value in values if isinstance(value, dict | set) for key in value]
    leaves = pytree.tree_leaves([values, keys])
    return not any(isinstance(leaf, Optimizer | nn.Module | nn.Parameter) for leaf in leaves)


def distinct(groups: Iterable[Group]) -> list[Group]:
    """One group for each kind of step. Groups that differ only in their rates are of one kind."""
    same = ("params", "param_names", "lr", "initial_lr")
    kinds = {repr([pair for pair in each.items() if pair[0] not in same]): each for each in groups}
    return list(kinds.values())


def like(optimizer: Optimizer, group: Group, parameter: Tensor) -> Optimizer:
    """Returns one of the same class, with that group's settings and no state or hooks."""
    twin = object.__new__(type(optimizer))
    for name, value in vars(optimizer).items():
        if name.startswith("_optimizer_") and name.endswith("_hooks"):
            value = OrderedDict()
        elif any(value is each["params"] for each in optimizer.param_groups):
            value = [parameter]
        elif isinstance(value, dict | list | set):
            value = copy.copy(value)
        vars(twin)[name] = value
    vars(twin).pop("step", None)  # A scheduler puts one there, which steps the original.
    twin.state = defaultdict(dict)
    twin.param_groups = [group | {"params": [parameter]}]
    return twin


def is_element_wise(make: MakeOptimizer, device: torch.device) -> bool:
    """Whether a matrix gets the same update whole as in two flat parts, stepped apart."""

    def update(start: Tensor, *gradients: Tensor) -> Tensor:
        parameter = start.clone()
        _step(make(parameter), parameter, [each.clone() for each in gradients])
        return (parameter - start).flatten()

    for size, tolerance in TRIALS:
        scales = torch.logspace(-1, 1, size * size, device=device)  # So that the parts differ.
        values = _random((1 + STEPS, size * size), device) * scales
        try:
            whole = update(*values.view(-1, size, size))
            parts = torch.cat([update(*part) for part in values.chunk(2, dim=1)])
        except Exception:
            return False
        if not (parts - whole).norm() <= tolerance * whole.norm():
            return False
    return True


def uses_only_element_wise_operators(make: MakeOptimizer, device: torch.device) -> bool:
    """Whether it steps a sharded tensor with no gather, no reduction and no kernel of its own."""
    shape = torch.Size([256, 256])
    pieces = tuple(Piece(name, 128, 0, 128, (0,)) for name in "ab")
    alone = Collectives(None)
    layout = Layout(Placement(pieces), shape, Ranks(alone, alone, device))
    parameter, *gradients = tensors = [
        ShardedTensor(Shard(values, layout)) for values in _random((1 + STEPS, *shape), device)
    ]
    for tensor in tensors:
        torch._C._set_throw_on_mutable_data_ptr(tensor)  # A kernel would get a null pointer.
    try:
        _step(make(parameter), parameter, gradients)
    except Exception:
        return False
    return True


def _random(shape: tuple[int, ...], device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randn(shape, generator=generator, device="cpu").to(device)


def _step(optimizer: Optimizer, parameter: Tensor, gradients: list[Any]) -> None:
    (group,) = optimizer.param_groups
    if isinstance(group.get("lr"), float | int | Tensor):
        group["lr"] = 0.01  # A warm-up starts at zero.
    step = getattr(type(optimizer).step, "__wrapped__", type(optimizer).step)  # without the hooks
    IN_TRIAL.add(optimizer)
    token = STEPPING.set(optimizer)
    try:
        with warnings.catch_warnings(action="ignore"):
            for gradient in gradients:
                parameter.grad = gradient
                step(optimizer)
    finally:
        STEPPING.reset(token)
