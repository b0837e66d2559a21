"""Finds out by trial whether an optimizer can step a flat shard of a parameter by itself."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

SIZE = 8
STEPS = 3
TOLERANCE = 1e-3  # of the update's norm

# Makes an optimizer from parameter groups.
MakeOptimizer = Callable[[list[dict[str, Any]]], Optimizer]


def refuse_unless_element_wise(
    make: MakeOptimizer,
    settings: dict[str, Any],
    device: torch.device,
) -> None:
    """Steps a small matrix whole, and in two flat parts that each have their own optimizer.

    `settings` are a parameter group's.
    """
    generator = torch.Generator().manual_seed(0)
    values = torch.randn(1 + STEPS, SIZE * SIZE, generator=generator, device="cpu").to(device)
    values = values * torch.logspace(-1, 1, SIZE * SIZE, device=device)  # So that the parts differ.

    def update(start_and_gradients: Tensor, optimizer: Optimizer | None = None) -> Tensor:
        start, *gradients = start_and_gradients
        optimizer = optimizer or make([settings | {"params": [start.clone()]}])
        (group,) = optimizer.param_groups
        (parameter,) = group["params"]
        if isinstance(group.get("lr"), float | int):
            group["lr"] = 0.01
        for gradient in gradients:
            parameter.grad = gradient.clone()
            optimizer.step()
        return (parameter.detach() - start).flatten()

    matrices = values.view(-1, SIZE, SIZE)
    first = make([settings | {"params": [matrices[0].clone()]}])  # A bad option is raised here.
    refusal = ValueError(
        f"{type(first).__name__} is not element-wise, so it cannot step a flat shard of a "
        "parameter; for Muon, use dt.Muon"
    )
    try:
        with warnings.catch_warnings(action="ignore"):
            whole = update(matrices, first)
            parts = torch.cat([update(part) for part in values.chunk(2, dim=1)])
    except Exception as error:
        raise refusal from error
    if not (parts - whole).norm() <= TOLERANCE * whole.norm():
        raise refusal
