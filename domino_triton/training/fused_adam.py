"""Steps torch's Adam or AdamW with our kernel.

The settings and the state stay the torch optimizer's own.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..graphs.small import SmallGraph
from ..kernels import adam
from ..scheduler.capturing import keep_with_graph
from ..sharding.masters import Slice

MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")
WEIGHT_TYPES = (torch.float32, torch.bfloat16, torch.float16)


def on_gpu(tensor: Tensor) -> bool:
    return tensor.is_cuda


def takes_over(optimizer: Optimizer, slices: Iterable[Slice], skipped: Tensor) -> bool:
    """Whether our kernel makes this step, as it does wherever torch's fused kernel would.

    A subclass or a hook may do more in its step, and so keeps it.
    """
    plain = type(optimizer) in (torch.optim.Adam, torch.optim.AdamW)
    hooked = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    fused = all(group.get("fused") for group in optimizer.param_groups)
    if not plain or hooked or not fused or not on_gpu(skipped):
        return False
    return all(own.weight.dtype in WEIGHT_TYPES for own in slices)


def _settings(group: dict[str, Any]) -> adam.AdamSettings:
    rate = group["lr"]
    beta, square_beta = group["betas"]
    return adam.AdamSettings(
        rate=rate if isinstance(rate, Tensor) and on_gpu(rate) else float(rate),
        betas=(float(beta), float(square_beta)),
        eps=float(group["eps"]),
        decay=float(group["weight_decay"]),
        decoupled=group["decoupled_weight_decay"],
        amsgrad=group["amsgrad"],
        maximize=group["maximize"],
    )


def _check_state(name: str, value: Tensor, master: Tensor) -> None:
    """Refuses state that the kernel, which gets only its address, would misread."""
    shape = () if name == "step" else master.shape
    alignment = 4 if name == "step" else 16
    fits = (value.shape, value.dtype, value.device) == (shape, torch.float32, master.device)
    if not fits or value.data_ptr() % alignment:
        raise ValueError(
            f"the optimizer's {name} does not fit its master; load a state of this model and layout"
        )


def moments_of(group: Mapping[str, Any]) -> tuple[str, ...]:
    return MOMENTS if group.get("amsgrad") else MOMENTS[:2]


def entry_of(
    master: Tensor,
    gradient: Tensor,
    weight: Tensor,
    state: Mapping[str, Any],
    group: Mapping[str, Any],
) -> adam.Entry:
    """The addresses that the kernel needs for one run of values."""
    for name in "step", *moments_of(group):
        _check_state(name, state[name], master)
    return adam.Entry(
        size=len(master),
        master=master.data_ptr(),
        gradient=gradient.data_ptr(),
        weight=weight.data_ptr(),
        step=state["step"].data_ptr(),
        mean=state[MOMENTS[0]].data_ptr(),
        square=state[MOMENTS[1]].data_ptr(),
        max_square=state[MOMENTS[2]].data_ptr() if group["amsgrad"] else 0,
    )


def _table_cache() -> Callable[..., adam.Table]:
    return lru_cache(4)(adam.Table)


class FusedAdam:
    """Steps an optimizer's masters, in one launch for each parameter group and type of weight."""

    def __init__(self, counting: SmallGraph[None]) -> None:
        self.counting = counting
        # For each launch, a cache of its last few tables of addresses. So a capture finds its own
        # even if a step with other frozen parameters came between.
        self.tables: dict[Any, Callable[..., adam.Table]] = defaultdict(_table_cache)

    def step(
        self,
        optimizer: Optimizer,
        slices: Mapping[Tensor, Slice],
        skipped: Tensor,
        divisor: Tensor,
    ) -> None:
        """Steps the masters that have a `.grad`, and writes their weights.

        `slices` are by master. `skipped` and `divisor` are scalars on the device.
        """
        entries = defaultdict(list)
        states = []
        for number, group in enumerate(optimizer.param_groups):
            for master in group["params"]:
                if master.grad is None:
                    continue
                own = slices[master]
                state = optimizer.state[master]
                if not state:
                    state["step"] = master.new_zeros(())
                    state |= {name: torch.zeros_like(master) for name in moments_of(group)}
                entry = entry_of(master, own.gradient, own.weight, state, group)
                entries[number, own.weight.dtype].append(entry)
                states.append(state)
        self.count_steps(states, skipped)
        for (number, dtype), found in entries.items():
            self.launch(number, found, dtype, optimizer.param_groups[number], skipped, divisor)

    def count_steps(self, states: Sequence[Mapping[str, Any]], skipped: Tensor) -> None:
        steps = [state["step"] for state in states]

        def count() -> None:
            torch._foreach_add_(steps, [(~skipped).float()] * len(steps))

        if steps:
            self.counting.run(count, key=tuple([each.data_ptr() for each in [skipped, *steps]]))

    def launch(
        self,
        number: int,
        entries: Sequence[adam.Entry],
        weight_dtype: torch.dtype,
        group: dict[str, Any],
        skipped: Tensor,
        divisor: Tensor,
    ) -> None:
        """Launches the kernel. `number` tells a step's launches for one type of weight apart."""
        table = self.tables[number, weight_dtype](tuple(entries), weight_dtype, skipped.device)
        adam.step(table, _settings(group), skipped, divisor)
        keep_with_graph(table)
