"""Errors in a batch, or in how the ranks use it, found on the device so that a step need not wait for the host.

A fault is one int64, its kind above a value to report. 0 is none, and of several the largest counts.
"""

from collections.abc import Callable, Mapping
from enum import IntEnum

import torch
from torch import Tensor

from ..scheduler.capturing import capturing

VALUE_BITS = 56
MIDDLE = 2 ** (VALUE_BITS - 1)
LARGEST = MIDDLE - 1
Messages = Mapping["ErrorKind", Callable[[int], str]]


class ErrorKind(IntEnum):
    HOLES = 1
    POSITION = 2
    DOCUMENTS = 3
    LABEL = 4
    TOKEN = 5
    UNLIKE_BATCHES = 6
    OUT_OF_STEP = 7

    @property
    def code(self) -> int:
        """Add the value to it."""
        return (self << VALUE_BITS) + MIDDLE


def refuse(fault: int, messages: Messages) -> None:
    if fault:
        kind = ErrorKind(fault >> VALUE_BITS)
        raise ValueError(messages[kind](fault - kind.code))


class DeviceErrors:
    """On a GPU, a training step's fault is raised by the next call, on every rank alike. The first call waits."""

    def __init__(self, messages: Messages, device: torch.device) -> None:
        self.messages, self.on_gpu, self.used = messages, device.type == "cuda", False
        self.fault = torch.zeros((), dtype=torch.int64, device=device)
        self.none = torch.zeros_like(self.fault)
        self.seen = (
            torch.zeros_like(self.fault, device="cpu", pin_memory=True)
            if self.on_gpu
            else self.fault
        )
        self.copied: torch.cuda.Event | None = None

    def record(self, fault: Tensor, wait: bool) -> None:
        torch.maximum(self.fault, fault, out=self.fault)
        if self.on_gpu:
            self.seen.copy_(self.fault, non_blocking=True)
            self.copied = None if capturing() else torch.cuda.current_stream().record_event()
        if wait or not (self.on_gpu and self.used):
            self.check()
        self.used = True

    def pending(self) -> bool:
        return bool(self.seen)

    def check(self) -> None:
        if capturing():
            return
        if self.copied is not None and not self.copied.query():
            self.copied.synchronize()  # Only if the host is a whole step ahead, so the device never runs dry.
        if fault := int(self.seen):
            self.fault.zero_()
            self.seen.zero_()
            refuse(fault, self.messages)
