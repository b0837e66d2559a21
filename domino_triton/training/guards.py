"""Skipping a non-finite step, and fp16's loss scale, both without asking the host."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..scheduler.capturing import on_replay

GROWTH_INTERVAL = 2000


class LossScale:
    """Halves after a skipped step, and doubles after 2000 good ones. It is 1 until a loss is scaled."""

    def __init__(self, device: torch.device) -> None:
        self.value = torch.full((), 65536.0, device=device)
        self.good_steps = torch.zeros((), dtype=torch.int32, device=device)
        self.tensors, self.used = (self.value, self.good_steps), False

    def update(self, skipped: Tensor) -> None:
        if self.used:
            torch._amp_update_scale_(
                self.value, self.good_steps, skipped.float(), 2.0, 0.5, GROWTH_INTERVAL
            )


class SkipNotice:
    """Warns of skipped steps: at once on a CPU, and on a GPU when a later step finds the count has arrived."""

    def __init__(self, device: torch.device) -> None:
        self.count = torch.zeros((), dtype=torch.int64, device=device)
        self.seen, self.told = (
            torch.zeros((), dtype=torch.int64, device="cpu", pin_memory=device.type == "cuda"),
            0,
        )

    def add(self, skipped: Tensor) -> None:
        self.seen.copy_(self.count.add_(skipped), non_blocking=True)
        self._tell()
        on_replay(self._tell)

    def _tell(self) -> None:
        if (seen := int(self.seen)) > self.told:
            self.told = seen
            warnings.warn(
                f"skipped an optimizer step whose gradient was not finite ({seen} so far)",
                stacklevel=1,
            )


@contextmanager
def _undone_if(skipped: Tensor, optimizer: Optimizer) -> Iterator[None]:
    tensors = [p for group in optimizer.param_groups for p in group["params"]]
    tensors += [
        value
        for state in optimizer.state.values()
        for value in state.values()
        if isinstance(value, Tensor)
    ]
    before = [tensor.clone() for tensor in tensors]
    yield
    for tensor, old in zip(tensors, before, strict=True):
        torch.where(skipped.to(tensor.device), old, tensor, out=tensor)


def has_state(optimizer: Optimizer) -> bool:
    """State that a skipped first step would create could not be undone, so until then a step asks the host."""
    return bool(optimizer.state or vars(optimizer).get("has_stepped"))


def step_unless(skipped: Tensor, optimizer: Optimizer, divisor: Tensor) -> None:
    """Steps on the gradients / divisor."""
    gradients = [
        p.grad for group in optimizer.param_groups for p in group["params"] if p.grad is not None
    ]
    ask_host = not (skipped.is_cuda and has_state(optimizer))
    if ask_host and skipped:
        return
    vars(optimizer)["has_stepped"] = True
    if not gradients:
        return
    if skipped.is_cuda and all(group.get("fused") for group in optimizer.param_groups):
        vars(optimizer).update(
            grad_scale=divisor, found_inf=skipped.float()
        )  # as torch's GradScaler does
        optimizer.step()
        return
    torch._foreach_div_(gradients, divisor)
    if ask_host:
        optimizer.step()
    else:
        with _undone_if(skipped, optimizer):
            optimizer.step()
