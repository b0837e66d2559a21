"""Errors in a batch's values, found on the device so that a step need not wait for the host."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..scheduler.graphs import capturing

HOLES = "attention_mask has padding between real tokens in sequence {}; pad on the left or the right only"


def flag(values: Tensor, bad: Tensor) -> Tensor:
    """0 if nothing is bad; otherwise a positive code for one of the bad values."""
    return ((2 * values.abs().clamp(max=2**60) + (values < 0) + 1) * bad).max()


class Faults:
    """On a GPU, a training step's fault is raised by the next call, on every rank alike.

    The first call, and calls that record no gradients, raise at once.
    """

    def __init__(self, messages: Sequence[str], device: torch.device) -> None:
        self.messages, self.on_gpu, self.used = messages, device.type == "cuda", False
        self.flags = torch.zeros(len(messages), dtype=torch.int64, device=device)
        self.seen = torch.zeros_like(self.flags, device="cpu", pin_memory=True) if self.on_gpu else self.flags
        self.copied: torch.cuda.Event | None = None

    def record(self, flags: Tensor) -> None:
        torch.maximum(self.flags, flags, out=self.flags)
        if self.on_gpu:
            self.seen.copy_(self.flags, non_blocking=True)
            self.copied = None if capturing() else torch.cuda.current_stream().record_event()
        if not (self.on_gpu and self.used and torch.is_grad_enabled()):
            self.check()
        self.used = True

    def pending(self) -> bool:
        return bool(self.seen.any())

    def check(self) -> None:
        if capturing():
            return
        if self.copied is not None and not self.copied.query():
            self.copied.synchronize()  # Only if the host is a whole step ahead, so the device never runs dry.
        for message, code in zip(self.messages, self.seen.tolist(), strict=True):
            if code:
                self.flags.zero_()
                self.seen.zero_()
                raise ValueError(message.format((code - 1) // 2 * (1 if code % 2 else -1)))
