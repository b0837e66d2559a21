"""A run's measurement of its own overlap. It is a diagnosis, so no fault in it ends the run."""

from collections.abc import Callable
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

from ..graphs.step import Graphed
from ..models.replacing import replacing
from ..profiling.measure import measure_overlap
from ..profiling.report import Report
from ..scheduler.collectives import lost_a_peer
from .worker import Worker

GRACE = (
    60.0  # seconds that a rank whose check has failed waits for the others to come out of theirs
)


def _describe(report: Report, worker: Worker, say: Callable[[str], None]) -> None:
    if not report.available:
        say(f"overlap  {report.nvml['check']}")
        return
    say(
        f"overlap  {report.hidden_fraction:.0%} of {report.collective_ms:.1f} ms of collectives hidden"
    )
    if worker.ranks.device.type == "cuda":
        say(f"NVML     {report.nvml['check']}")
    if cause := report.likely_cause():
        say(
            f"warning: little is hidden: {'the ranks take turns on one card' if worker.ranks.shared_gpu else cause}"
        )


def _measure(worker: Worker, step: Graphed | None, batches: Tensor, key: Tensor) -> Report:
    def gradients(batches: Tensor, key: Tensor) -> Tensor:
        worker.optimizer.zero_grad()
        return worker.gradients(batches, key)

    if step is None:
        return measure_overlap(gradients, batches[:1], key)
    probe = Graphed(gradients, step.timeout, step.peers)
    probe.stream = step.stream
    try:
        return measure_overlap(probe, batches[:1], key)
    finally:
        probe.release()


def _meet(peers: dist.ProcessGroup | None, failure: Exception | None) -> None:
    """A rank that failed alone has left the others inside a collective. Only that cannot be survived."""
    rendezvous = dist.all_reduce(torch.zeros(1, device="cpu"), group=peers, async_op=True)
    try:
        rendezvous.wait(timedelta(seconds=GRACE)) if failure else rendezvous.wait()
    except RuntimeError as error:
        raise failure or error from None


def check_overlap(
    worker: Worker,
    step: Graphed | None,
    peers: dist.ProcessGroup | None,
    inputs: tuple[Tensor, Tensor],
    out: Path | None,
    say: Callable[[str], None],
) -> None:
    """On one micro-batch, whose gradients are thrown away. Call it before `step` is captured and takes its memory."""
    report, failure = None, None
    try:
        report = _measure(worker, step, *inputs)
    except Exception as error:
        if lost_a_peer(error):
            raise
        failure = error.with_traceback(None)  # Its frames hold activations.
    worker.optimizer.zero_grad()
    _meet(peers, failure)
    try:
        if report:
            _describe(report, worker, say)
        if report and out:
            with replacing(out) as replacement:
                report.save(replacement.staging)
    except Exception as error:
        failure = error
    if failure:
        say(
            f"overlap  not available: {type(failure).__name__}: {failure}; --no-overlap-check skips the attempt"
        )
