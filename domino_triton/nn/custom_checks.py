"""Tries a user's module on a few rows, to find what would give wrong gradients in a plan."""

from collections.abc import Mapping
from enum import Enum

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.func import functional_call

from ..kernels.suite import REFERENCE_KERNELS
from ..sharding.full_tensors import gather_full
from ..sharding.ranks import Ranks
from ..sharding.record import placement_of
from ..sharding.sharded_tensor import local_shape
from .linear import without_collectives

TRIAL_ROWS = 7
SOME_ROWS = (5, 0, 3)
TOLERANCE = 1e-2  # enough for TF32


class Rule(Enum):
    """What a module must do. The first one that it breaks is reported."""

    RETURNS_PARTIAL = "must return exactly what its RowParallelLinear returns, and call it once"
    NOT_RANDOM = "must draw no random numbers; use Custom's residual_dropout"
    ROW_WISE = "must treat each row alone"
    OWNS_PARAMETERS = "must hold every tensor that it trains as one of its parameters"
    SAME_AT_ANY_TP = (
        "must give the same result at any tp: "
        "no norm, softmax or split over column-parallel features"
    )


def check_contract(module: nn.Module, hidden: int, ranks: Ranks) -> None:
    """Raises the same error on every tp rank if the module breaks a `Rule` on any."""
    with torch.inference_mode(False), torch.autocast(ranks.device.type, enabled=False):
        broken = _broken_rules(module, hidden, ranks)
    flags = torch.tensor([rule in broken for rule in Rule], dtype=torch.int32, device=ranks.device)
    ranks.tp.all_reduce(flags, dist.ReduceOp.MAX)
    for rule, flag in zip(Rule, flags.tolist(), strict=True):
        if flag:
            raise ValueError(
                f"a module inside dt.nn.Custom {rule.value}, and {type(module).__name__} does not"
            )


def _broken_rules(module: nn.Module, hidden: int, ranks: Ranks) -> set[Rule]:
    """Returns the rules that the module breaks on this rank. Every tp rank calls it."""
    device = ranks.device
    shards, full = _stand_ins(module, ranks)
    generator = torch.Generator(device).manual_seed(0)
    x = torch.randn(TRIAL_ROWS, hidden, generator=generator, dtype=torch.float32, device=device)
    broken = set()

    with without_collectives(REFERENCE_KERNELS) as partials:
        random_state = _random_state(device)
        with torch.enable_grad():
            out = functional_call(module, shards, x.clone())
        if not torch.equal(random_state, _random_state(device)):
            broken.add(Rule.NOT_RANDOM)

        returned = len(partials) == 1 and partials[0].is_unchanged(out) and out.shape == x.shape
        total = ranks.tp.all_reduce(out.detach().clone() if returned else torch.zeros_like(x))
        if not returned:
            return broken | {Rule.RETURNS_PARTIAL}

        # No stand-in requires a gradient, so any leaf is a tensor from outside.
        if _has_leaves(out):
            broken.add(Rule.OWNS_PARAMETERS)
        some = torch.tensor(SOME_ROWS, device=device)
        if not _gives(module, shards, x[some], out[some]):
            broken.add(Rule.ROW_WISE)
        if not _gives(module, full, x.clone(), total):
            broken.add(Rule.SAME_AT_ANY_TP)
    return broken


def _gives(module: nn.Module, tensors: Mapping[str, Tensor], x: Tensor, want: Tensor) -> bool:
    try:
        got = functional_call(module, dict(tensors), x)
        return got.shape == want.shape and bool((got - want).norm() <= TOLERANCE * want.norm())
    except (RuntimeError, ValueError):
        return False


def _has_leaves(out: Tensor) -> bool:
    """Whether autograd's graph leads from `out` to any tensor that would get a gradient."""
    seen = set()
    pending = [out.grad_fn]
    while pending:
        node = pending.pop()
        if node is None or node in seen:
            continue
        if hasattr(node, "variable"):
            return True
        seen.add(node)
        pending.extend(following for following, _ in node.next_functions)
    return False


def _stand_ins(module: nn.Module, ranks: Ranks) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Returns random fp32 parameters by name: this rank's shards, and the full tensors.

    The real ones may be zeros, which would hide every broken rule.
    """
    device = ranks.device
    shards = {}
    full = {}
    for number, (name, parameter) in enumerate(module.named_parameters()):
        placement = placement_of(parameter)
        cut = placement is not None and not placement.replicated
        seed = number * 1000 + (ranks.tp.rank if cut else 0)
        generator = torch.Generator(device).manual_seed(seed)
        shape = local_shape(parameter)
        values = torch.randn(shape, generator=generator, dtype=torch.float32, device=device)
        values = values * shape[-1] ** -0.5 if parameter.ndim > 1 else values.abs()
        shards[name] = values
        full[name] = values
        if placement is not None and cut:
            ((_, full[name]),) = gather_full(values, placement, ranks.tp)
    for name, buffer in module.named_buffers():
        dtype = torch.float32 if buffer.is_floating_point() else buffer.dtype
        shards[name] = buffer.to(dtype, copy=True)
        full[name] = shards[name]
    return shards, full


def _random_state(device: torch.device) -> Tensor:
    states = [torch.get_rng_state()]
    if device.type == "cuda":
        states.append(torch.cuda.get_rng_state(device))
    return torch.cat(states)
