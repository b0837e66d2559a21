"""NCCL's watchdog does not see a graph replay, so a replay gets a deadline of its own."""

import os
import sys
import threading
import time
from collections import deque
from typing import NoReturn, Protocol

import torch
import torch.distributed as dist

from ..scheduler.capturing import EVENT_QUERIES


class Queryable(Protocol):
    """A CUDA event, or anything else that says whether it has been reached."""

    def query(self) -> bool: ...


def use_in_this_thread(device: torch.device) -> None:
    """Selects a new thread's card. Otherwise every rank would open a context on card 0."""
    if device.type == "cuda":
        torch.cuda.set_device(device)


class Deadline:
    """Ends the process if an event is not reached in time, as a stuck collective cannot be stopped.

    A thread polls the `pending` events in order until `close`. Each has `seconds` from when it
    becomes the oldest.
    """

    def __init__(self, seconds: float, device: torch.device) -> None:
        self.seconds = seconds
        self.device = device
        self.pending: deque[tuple[Queryable, str]] = deque()
        self.closed = threading.Event()
        self.thread = threading.Thread(target=self._poll, name="replay deadline", daemon=True)
        self.thread.start()

    def watch(self, event: Queryable, what: str) -> None:
        """`what` names the work before the event, for the error message."""
        self.pending.append((event, what))

    def close(self) -> None:
        self.closed.set()
        if threading.current_thread() is not self.thread:
            self.thread.join()

    def _poll(self) -> None:
        use_in_this_thread(self.device)
        waiting_since = time.monotonic()
        while not self.closed.wait(min(self.seconds / 10, 1.0)):
            if not self.pending:
                waiting_since = time.monotonic()
            while self.pending and self._oldest_is_reached():
                self.pending.popleft()
                waiting_since = time.monotonic()
            if self.pending and time.monotonic() - waiting_since > self.seconds:
                self._end_process()

    def _oldest_is_reached(self) -> bool:
        event, _ = self.pending[0]
        with EVENT_QUERIES:
            return event.query()

    def _end_process(self) -> NoReturn:
        _, what = self.pending[0]
        rank = dist.get_rank() if dist.is_initialized() else 0
        message = f"rank {rank} waited {self.seconds:g} s for {what}; a peer has died or stalled"
        print(f"error: {message}", file=sys.stderr, flush=True)
        os._exit(1)
