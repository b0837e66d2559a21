"""Skipping a non-finite step, and fp16's loss scale, both without asking the host."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..scheduler.capturing import on_replay
from ..sharding.stepping import parameters_of

GROWTH_INTERVAL = 2000


class LossScale:
    """fp16's loss scale, which halves after a skipped step and doubles after 2000 good ones.

    It counts as 1 until a loss has been scaled, which sets `used`.
    """

    def __init__(self, device: torch.device) -> None:
        self.value = torch.full((), 65536.0, device=device)
        self.good_steps = torch.zeros((), dtype=torch.int32, device=device)
        self.tensors = (self.value, self.good_steps)  # what a checkpoint keeps
        self.used = False

    def update(self, skipped: Tensor) -> None:
        if self.used:
            torch._amp_update_scale_(
                self.value,
                self.good_steps,
                found_inf=skipped.float(),
                scale_growth_factor=2.0,
                scale_backoff_factor=0.5,
                growth_interval=GROWTH_INTERVAL,
            )


class SkipNotice:
    """Warns of skipped steps: at once on a CPU, and on a GPU once the count reaches the host."""

    def __init__(self, device: torch.device) -> None:
        on_gpu = device.type == "cuda"
        self.count = torch.zeros((), dtype=torch.int64, device=device)
        self.seen = torch.zeros((), dtype=torch.int64, device="cpu", pin_memory=on_gpu)
        self.told = 0

    def add(self, skipped: Tensor) -> None:
        self.count.add_(skipped)
        self.seen.copy_(self.count, non_blocking=True)

    def tell(self) -> None:
        on_replay(self.tell)
        seen = int(self.seen)
        if seen > self.told:
            self.told = seen
            warnings.warn(
                f"skipped an optimizer step whose gradient was not finite ({seen} so far)",
                stacklevel=1,
            )


def step_unless(skipped: Tensor, optimizer: Optimizer, divisor: Tensor, has_state: bool) -> bool:
    """Steps a torch optimizer on its gradients / `divisor`, unless the scalar `skipped` is true.

    On a GPU the step is launched either way, and undone on the device. State that a skipped first
    step would create could not be undone, so until the optimizer `has_state`, this asks the host.
    Returns whether it has now.
    """
    ask_host = not (skipped.is_cuda and has_state)
    if ask_host and skipped:
        return has_state
    gradients = [p.grad for p in parameters_of(optimizer) if p.grad is not None]
    if not gradients:
        return True
    if skipped.is_cuda and all(group.get("fused") for group in optimizer.param_groups):
        _step_fused(optimizer, skipped, divisor)
        return True
    torch._foreach_div_(gradients, divisor)
    if ask_host:
        optimizer.step()
    else:
        with _undone_if(skipped, optimizer):
            optimizer.step()
    return True


def _step_fused(optimizer: Any, skipped: Tensor, divisor: Tensor) -> None:
    """torch's fused optimizers divide and skip by themselves, told as its GradScaler tells them."""
    optimizer.grad_scale = divisor
    optimizer.found_inf = skipped.float()
    optimizer.step()


@contextmanager
def _undone_if(skipped: Tensor, optimizer: Optimizer) -> Iterator[None]:
    tensors = parameters_of(optimizer)
    for state in optimizer.state.values():
        tensors += [value for value in state.values() if isinstance(value, Tensor)]
    before = [tensor.clone() for tensor in tensors]
    yield
    for tensor, old in zip(tensors, before, strict=True):
        torch.where(skipped.to(tensor.device), old, tensor, out=tensor)
