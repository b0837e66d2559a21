"""When a run must stop so that its save ends before the scheduler kills it."""

import os
import signal
import time
from collections import deque
from itertools import pairwise

from ..cluster.slurm import end_time, under_torchrun
from ..processes import STOP_SIGNALS

SPARE = 30.0  # seconds
SAVE_RATE = 1e9  # bytes a second, for the whole job, until a save has been timed
PATIENCE = "TORCH_ELASTIC_SHUTDOWN_TIMEOUT"


class Stopping:
    def __init__(self, checkpoint_bytes: int) -> None:
        self.save_seconds, self.end, self.caught = checkpoint_bytes / SAVE_RATE, end_time(), 0
        self.steps: deque[float] = deque(maxlen=4)  # when the last few began
        if self.time_is_short():  # Stopping now would get nothing done, however often the job ran.
            self.end = None
        for number in STOP_SIGNALS:
            signal.signal(number, lambda number, frame: setattr(self, "caught", number))

    def step_begins(self) -> None:
        self.steps.append(time.time())

    def time_is_short(self) -> bool:
        """The first step also compiles and tunes, so the shortest counts. A save may wait for the one before it."""
        step = min(b - a for a, b in pairwise(self.steps)) if len(self.steps) > 2 else 0
        return (
            self.end is not None and time.time() + SPARE + 2 * (step + self.save_seconds) > self.end
        )

    def vote(self) -> int:
        """The signal to stop for, or 0."""
        return self.caught or signal.SIGTERM * self.time_is_short()

    def cut_short(self) -> str | None:
        """Why a save after SIGTERM may not end."""
        if not under_torchrun() or self.save_seconds < (
            seconds := float(os.environ.get(PATIENCE, 30))
        ):
            return None
        return (
            f"torchrun kills its workers {seconds:g} s after SIGTERM, and a save may take {self.save_seconds:.0f} s; "
            f"set {PATIENCE}={2 * self.save_seconds:.0f} (torch 2.13 and later), or start with bare srun"
        )
