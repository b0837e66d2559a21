"""Takes the doctor's checks in order, each with a deadline, since what it looks for is often a hang."""

import os
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NoReturn

import torch

from ...cluster.start import choose_device, init
from ...messages import EXPECTED
from ...scheduler.collectives import host_group, lost_a_peer
from ...scheduler.hazards import Hazard
from ...sharding.ranks import ranks_of
from . import trials
from .machines import Machines, software
from .report import Finding, scrubbed, show

_NETWORK = "set NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME to an interface that all hosts share"
_FIXES = {
    "ranks": f"see that every rank has started, and reaches MASTER_ADDR; {_NETWORK}",
    "collectives": f"NCCL_DEBUG=INFO shows what NCCL chose; {_NETWORK}, or try NCCL_P2P_DISABLE=1",
    "gradients": "Triton needs a C compiler and Python's headers; if it has them, "
    + trials.REPORT_IT,
    "capture": "mend the settings named above, try NCCL_GRAPH_REGISTER=0, or train with --no-graph",
}


class Visit:
    def __init__(self, timeout: float) -> None:
        self.timeout, self.rank = timeout, int(os.environ.get("RANK", 0))
        self.hazards: list[Hazard] = []

    def _give_up(self, topic: str, cause: str, of_a_peer: bool) -> NoReturn:
        """Of a peer's failure only the first rank speaks, unless the ranks never met."""
        if self.rank == 0 or topic == "ranks" or not of_a_peer:
            fault = Hazard(
                f"on rank {self.rank}, {cause}", _FIXES.get(topic, trials.REPORT_IT), fatal=True
            )
            show(topic, Finding([], [fault]))
        time.sleep(
            1
        )  # A launcher ends the other ranks with this one, and they may have more to say.
        os._exit(1)

    @contextmanager
    def checking(self, topic: str) -> Iterator[None]:
        alarm = threading.Timer(
            self.timeout, self._give_up, (topic, f"it had not ended after {self.timeout:g} s", True)
        )
        alarm.daemon = True
        alarm.start()
        try:
            yield
        except Exception as error:
            kind = "" if isinstance(error, EXPECTED) else f"{type(error).__name__}: "
            self._give_up(topic, kind + scrubbed(str(error))[:400], lost_a_peer(error))
        finally:
            alarm.cancel()

    def check(self, topic: str, find: Callable[[], Finding]) -> None:
        with self.checking(topic):
            finding = find()
        self.hazards += finding.hazards
        if self.rank == 0:
            show(topic, finding)

    def verdict(self) -> Finding:
        failures = sum(hazard.fatal for hazard in self.hazards)
        counts = f"{failures} failure(s), {len(self.hazards) - failures} warning(s)"
        return Finding([f"{'FAILED' if failures else 'passed'}: {counts}"])


def own_ranks(device: str | None) -> int:
    """How many to start where there is no launcher."""
    return torch.cuda.device_count() if choose_device(device, 1, False) == "cuda" else 2


def examine(tp: int, device: str, share_gpu: bool, timeout: float) -> int:
    warnings.simplefilter("ignore")  # The report has ours, and others' hold paths.
    visit = Visit(timeout)
    visit.check("versions", lambda: Finding([software()]))
    with visit.checking("ranks"):
        ranks = ranks_of(init(tp, device=device, share_gpu=share_gpu, timeout=2 * timeout))
        machines = Machines(ranks, host_group(2 * timeout))
    visit.check("ranks", machines.layout)
    visit.check("cards", machines.kinds_of_card)
    visit.check("links", machines.links)
    visit.check("settings", machines.settings)
    visit.check("collectives", partial(trials.collectives, machines))
    visit.check("gradients", partial(trials.gradients, machines))
    visit.check(
        "capture", partial(trials.capture, machines, 2 * timeout)
    )  # Last: a failure here may spoil the card.
    visit.check("result", visit.verdict)
    return int(any(hazard.fatal for hazard in visit.hazards))
