"""Steps torch's Adam or AdamW with our kernel. The settings and the state stay the torch optimizer's own."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..kernels import adam
from ..scheduler.capturing import keep_with_graph
from ..sharding.shards import Slice

MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")
WEIGHTS = (torch.float32, torch.bfloat16, torch.float16)


def on_gpu(tensor: Tensor) -> bool:
    return tensor.is_cuda


def takes_over(optimizer: Optimizer, slices: Iterable[Slice], skipped: Tensor) -> bool:
    """Wherever torch's own fused kernel would run. A subclass or a hook may do more in its step, and keeps it."""
    plain = type(optimizer) in (torch.optim.Adam, torch.optim.AdamW)
    hooked = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    fused = all(group.get("fused") for group in optimizer.param_groups)
    return (
        plain
        and fused
        and not hooked
        and on_gpu(skipped)
        and all(own.parameter.dtype in WEIGHTS for own in slices)
    )


def _settings(group: dict[str, Any]) -> adam.AdamSettings:
    rate, (beta, square_beta) = group["lr"], group["betas"]
    return adam.AdamSettings(
        rate=rate if isinstance(rate, Tensor) and on_gpu(rate) else float(rate),
        betas=(float(beta), float(square_beta)),
        eps=float(group["eps"]),
        decay=float(group["weight_decay"]),
        decoupled=group["decoupled_weight_decay"],
        amsgrad=group["amsgrad"],
        maximize=group["maximize"],
    )


def _entry(own: Slice, state: dict[str, Any], amsgrad: bool) -> adam.Entry:
    if not state:
        state["step"] = own.master.new_zeros(())
        state.update({name: torch.zeros_like(own.master) for name in MOMENTS[: 2 + amsgrad]})
    for name in "step", *MOMENTS[: 2 + amsgrad]:  # The kernel has only their addresses.
        value, (shape, unit) = state[name], ((), 4) if name == "step" else (own.master.shape, 16)
        like = (value.shape, value.dtype, value.device) == (shape, torch.float32, own.master.device)
        if not like or value.data_ptr() % unit:
            raise ValueError(
                f"the optimizer's {name} does not fit its master; load a state of this model and layout"
            )
    return adam.Entry(
        size=len(own.master),
        master=own.master.data_ptr(),
        gradient=own.gradient.data_ptr(),
        weight=own.parameter.data_ptr() + own.start * own.parameter.itemsize,
        step=state["step"].data_ptr(),
        mean=state[MOMENTS[0]].data_ptr(),
        square=state[MOMENTS[1]].data_ptr(),
        peak=state[MOMENTS[2]].data_ptr() if amsgrad else 0,
    )


class FusedAdam:
    """One launch for each parameter group and type of weight."""

    def __init__(self) -> None:
        # The last few of each, so that a capture finds its own though a step with other frozen parameters came between.
        self.tables: dict[Any, Callable[..., adam.Table]] = defaultdict(
            lambda: lru_cache(4)(adam.Table)
        )

    def step(
        self, optimizer: Optimizer, slices: Mapping[Tensor, Slice], skipped: Tensor, divisor: Tensor
    ) -> None:
        """`slices` are by master. Those that are stepped also get their weights, and their gradients are cleared."""
        entries, counts = defaultdict(list), []
        for number, group in enumerate(optimizer.param_groups):
            for master in (master for master in group["params"] if master.grad is not None):
                own, state = slices[master], optimizer.state[master]
                entries[number, own.parameter.dtype].append(_entry(own, state, group["amsgrad"]))
                counts.append(state["step"])
        vars(optimizer)["has_stepped"] = True
        if counts:
            torch._foreach_add_(counts, [(~skipped).float()] * len(counts))
        for (number, dtype), found in entries.items():
            table = self.tables[number, dtype](tuple(found), dtype, skipped.device)
            adam.step(table, _settings(optimizer.param_groups[number]), skipped, divisor)
            keep_with_graph(table)
