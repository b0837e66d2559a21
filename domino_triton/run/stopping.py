"""When a run must stop, so that its save ends before the scheduler kills it."""

import os
import signal
import time
from collections import deque
from itertools import pairwise
from typing import Any

from ..cluster.slurm import end_time, under_torchrun
from ..processes import STOP_SIGNALS

SPARE_SECONDS = 30.0
SAVE_RATE = 1e9  # bytes a second, for the whole job, until a save has been timed
SHUTDOWN_TIMEOUT = "TORCH_ELASTIC_SHUTDOWN_TIMEOUT"


class Stopping:
    """One rank's reasons to stop. Constructing it takes over the stop signals.

    State:
        caught        The last stop signal that this process has had, or 0.
        end_time      When SLURM ends the job; None if there is no such time to stop for.
        step_starts   When the last few steps began.
        save_seconds  How long a save takes: a guess, until the loop has timed one.
    """

    def __init__(self, checkpoint_bytes: int) -> None:
        self.caught = 0
        self.end_time = end_time()
        self.step_starts: deque[float] = deque(maxlen=4)
        self.save_seconds = checkpoint_bytes / SAVE_RATE
        if self.time_is_short():  # Stopping now would get nothing done, however often the job ran.
            self.end_time = None
        for number in STOP_SIGNALS:
            signal.signal(number, self._catch)

    def _catch(self, number: int, frame: Any) -> None:
        self.caught = number

    def step_begins(self) -> None:
        self.step_starts.append(time.time())

    def time_is_short(self) -> bool:
        """Whether two steps and two saves no longer fit. A save may wait for the one before it."""
        if self.end_time is None:
            return False
        durations = [later - earlier for earlier, later in pairwise(self.step_starts)]
        # The first step also compiles and tunes, so the shortest of several counts.
        step_seconds = min(durations) if len(durations) > 1 else 0
        needed = SPARE_SECONDS + 2 * (step_seconds + self.save_seconds)
        return time.time() + needed > self.end_time

    def vote(self) -> int:
        """Returns the signal to stop for, or 0. The end of the job's time counts as SIGTERM."""
        if self.caught:
            return self.caught
        return int(signal.SIGTERM) if self.time_is_short() else 0

    def torchrun_warning(self) -> str | None:
        """Returns a warning if torchrun would kill a save that SIGTERM has started."""
        if not under_torchrun():
            return None
        allowed = float(os.environ.get(SHUTDOWN_TIMEOUT, 30))
        if self.save_seconds < allowed:
            return None
        return (
            f"torchrun kills its workers {allowed:g} s after SIGTERM, and a save may take "
            f"{self.save_seconds:.0f} s; set {SHUTDOWN_TIMEOUT}={2 * self.save_seconds:.0f} "
            "(torch 2.13 and later), or start with bare srun"
        )
