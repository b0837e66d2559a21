"""NCCL's watchdog does not see a graph replay, so a replay gets a deadline of its own."""

import os
import sys
import threading
import time
from collections import deque
from typing import Protocol

import torch
import torch.distributed as dist

from ..scheduler.capturing import EVENT_QUERIES


class Marker(Protocol):
    def query(self) -> bool: ...


def use_in_this_thread(device: torch.device) -> None:
    """A new thread starts on card 0, and its first CUDA call would open a context there for every rank."""
    if device.type == "cuda":
        torch.cuda.set_device(device)


def _reached(event: Marker) -> bool:
    with EVENT_QUERIES:
        return event.query()


class Deadline:
    """Ends the process if a watched event is not reached in time: a stuck collective cannot be interrupted."""

    def __init__(self, seconds: float, device: torch.device) -> None:
        self.seconds, self.device = seconds, device
        self.pending: deque[tuple[Marker, str]] = deque()
        self.closed = threading.Event()
        self.thread = threading.Thread(target=self._watch, name="replay deadline", daemon=True)
        self.thread.start()

    def watch(self, event: Marker, what: str) -> None:
        self.pending.append((event, what))

    def close(self) -> None:
        self.closed.set()
        if threading.current_thread() is not self.thread:
            self.thread.join()

    def _watch(self) -> None:
        use_in_this_thread(self.device)
        since = time.monotonic()
        while not self.closed.wait(min(self.seconds / 10, 1.0)):
            if not self.pending:
                since = time.monotonic()
            while self.pending and _reached(self.pending[0][0]):
                self.pending.popleft()
                since = time.monotonic()
            if self.pending and time.monotonic() - since > self.seconds:
                rank = dist.get_rank() if dist.is_initialized() else 0
                message = f"rank {rank} waited {self.seconds:g} s for {self.pending[0][1]}; a peer has died or stalled"
                print(f"error: {message}", file=sys.stderr, flush=True)
                os._exit(1)
