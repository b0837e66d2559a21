"""Tries a user's module on a few rows, to find what would make chunking or cutting it give wrong gradients."""

from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.func import functional_call

from ..kernels.suite import REFERENCE_KERNELS
from ..sharding.full_tensors import gather_full
from ..sharding.ranks import Ranks
from ..sharding.record import placement_of
from .linear import without_collectives

BREACHES = (
    "must return exactly what its RowParallelLinear returns, and call it once",
    "must draw no random numbers; use Custom's residual_dropout",
    "must treat each row alone",
    "must hold every tensor that it trains as one of its parameters",
    "must give the same result at any tp: no norm, softmax or split over column-parallel features",
)


def _differs(a: Tensor, b: Tensor) -> bool:
    return a.shape != b.shape or not (a - b).norm() <= 1e-2 * b.norm()  # Wide enough for TF32.


def _leaves(out: Tensor) -> Iterator[Tensor]:
    seen, pending = set(), [out.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending.extend(following for following, _ in node.next_functions)
            if hasattr(node, "variable"):
                yield node.variable


def _stand_ins(module: nn.Module, ranks: Ranks) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Random fp32 parameters, cut and whole: the real ones may be zeros, which would hide every breach."""
    own, whole = {}, {}
    for number, (name, parameter) in enumerate(module.named_parameters()):
        placement = placement_of(parameter)
        cut = placement is not None and not placement.replicated
        generator = torch.Generator(ranks.device).manual_seed(number * 1000 + cut * ranks.tp.rank)
        values = torch.randn(
            parameter.shape, generator=generator, dtype=torch.float32, device=ranks.device
        )
        own[name] = whole[name] = (
            values * parameter.shape[-1] ** -0.5 if parameter.ndim > 1 else values.abs()
        )
        if placement is not None and cut:
            ((_, whole[name]),) = gather_full(placement.boxes(own[name]), ranks.tp)
    for name, buffer in module.named_buffers():
        own[name] = whole[name] = buffer.to(
            torch.float32 if buffer.is_floating_point() else buffer.dtype, copy=True
        )
    return own, whole


def _random_state(device: torch.device) -> Tensor:
    return torch.cat(
        [
            torch.get_rng_state(),
            *([torch.cuda.get_rng_state(device)] if device.type == "cuda" else []),
        ]
    )


def check_contract(module: nn.Module, hidden: int, ranks: Ranks) -> None:
    """Every tp rank raises the same error."""
    device = ranks.device
    with (
        torch.inference_mode(False),
        torch.autocast(device.type, enabled=False),
        without_collectives(REFERENCE_KERNELS) as made,
    ):
        own, whole = _stand_ins(module, ranks)
        x = torch.randn(
            7,
            hidden,
            generator=torch.Generator(device).manual_seed(0),
            dtype=torch.float32,
            device=device,
        )
        state = _random_state(device)
        with torch.enable_grad():
            out = functional_call(module, own, x.clone())
        returned = (
            len(made) == 1
            and out is made[0][0]
            and out._version == made[0][1]
            and out.shape == x.shape
        )
        breaches = [
            not returned,
            not torch.equal(state, _random_state(device)),
            False,
            False,
            False,
        ]
        total = ranks.tp.all_reduce(out.detach().clone() if returned else torch.zeros_like(x))
        if returned:
            some = torch.tensor([5, 0, 3], device=device)
            breaches[3] = any(True for _ in _leaves(out))
            for number, weights, rows, want in (
                (2, own, x[some], out[some]),
                (4, whole, x.clone(), total),
            ):
                try:
                    breaches[number] = _differs(functional_call(module, weights, rows), want)
                except (RuntimeError, ValueError):
                    breaches[number] = True
    found = ranks.tp.all_reduce(
        torch.tensor(breaches, dtype=torch.int32, device=device), dist.ReduceOp.MAX
    )
    for breached, rule in zip(found.tolist(), BREACHES, strict=True):
        if breached:
            raise ValueError(
                f"a module inside dt.nn.Custom {rule}, and {type(module).__name__} does not"
            )
