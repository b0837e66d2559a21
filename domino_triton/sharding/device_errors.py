"""Errors in a batch, or in how the ranks use it, found on the device so that a step need not wait.

An error code is one int64: its kind, above a value to report. 0 means no error, and of several
codes the largest counts.
"""

from collections.abc import Callable, Mapping
from enum import IntEnum

import torch
from torch import Tensor

from ..scheduler.capturing import capturing

VALUE_BITS = 56
MIDDLE = 2 ** (VALUE_BITS - 1)  # added to a value, so that it may be negative
LARGEST = MIDDLE - 1


class ErrorKind(IntEnum):
    HOLES = 1
    POSITION = 2
    DOCUMENTS = 3
    TOKEN_TYPE = 4
    LABEL = 5
    TOKEN = 6
    MEDIA = 7
    UNLIKE_BATCHES = 8
    OUT_OF_STEP = 9

    @property
    def code(self) -> int:
        """The error code of this kind with the value 0. Add the value to it."""
        return (self << VALUE_BITS) + MIDDLE


# For each kind, the function that words its value.
Messages = Mapping[ErrorKind, Callable[[int], str]]


def refuse(code: int, messages: Messages) -> None:
    """Raises the error that a code stands for, unless it is 0."""
    if code:
        kind = ErrorKind(code >> VALUE_BITS)
        raise ValueError(messages[kind](code - kind.code))


class DeviceErrors:
    """Keeps the worst error code on the device until the host can look at it for free.

    `record` folds a code into `worst`, and starts a copy of that to `seen`, in pinned memory.
    `check` raises what has arrived there. So on a GPU a training step's error is raised by the next
    call, on every rank alike. Only the first `record` waits. A CPU raises every error at once.
    """

    def __init__(self, messages: Messages, device: torch.device) -> None:
        self.messages = messages
        self.on_gpu = device.type == "cuda"
        self.used = False
        self.worst = torch.zeros((), dtype=torch.int64, device=device)
        self.none = torch.zeros_like(self.worst)  # a code to pass where there is no error
        self.seen = self.worst
        if self.on_gpu:
            self.seen = torch.zeros_like(self.worst, device="cpu", pin_memory=True)
        self.copied: torch.cuda.Event | None = None

    def record(self, code: Tensor, wait: bool) -> None:
        torch.maximum(self.worst, code, out=self.worst)
        if self.on_gpu:
            self.seen.copy_(self.worst, non_blocking=True)
            self.copied = None if capturing() else torch.cuda.current_stream().record_event()
        if wait or not self.on_gpu or not self.used:
            self.check()
        self.used = True

    def pending(self) -> bool:
        """Whether an error has reached the host, and has yet to be raised."""
        return bool(self.seen)

    def check(self) -> None:
        if capturing():
            return
        # It waits only if the host is a whole step ahead, so the device never runs dry.
        if self.copied is not None and not self.copied.query():
            self.copied.synchronize()
        code = int(self.seen)
        if code:
            self.worst.zero_()
            self.seen.zero_()
            refuse(code, self.messages)
