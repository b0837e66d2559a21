"""A run's measurement of its own overlap. It is a diagnosis, so no error in it ends the run."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import Tensor

from ..graphs.step import Graphed
from ..models.files.replacing import replacing
from ..profiling.measure import measure_overlap
from ..profiling.report import Report
from ..sharding.all_ranks import HostPeers
from .diagnoses import attempt
from .worker import Worker


def check_overlap(
    worker: Worker,
    step: Graphed | None,
    peers: HostPeers,
    inputs: tuple[Any, Any],
    out: Path | None,
    say: Callable[[str], None],
) -> None:
    """Measures one micro-batch, whose gradients are thrown away, and saves the report in `out`.

    Call it before `step` is captured and takes its memory.
    """
    outcome = attempt(lambda: _measure(worker, step, *inputs), peers)
    worker.optimizer.zero_grad()
    report, failure = (None, outcome) if isinstance(outcome, Exception) else (outcome, None)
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
            f"overlap  not available: {type(failure).__name__}: {failure}; "
            "--no-overlap-check skips the attempt"
        )


def _measure(worker: Worker, step: Graphed | None, batches: Any, of_step: Any) -> Report:
    def gradients(*inputs: Any) -> Tensor:
        worker.optimizer.zero_grad()
        results, _ = worker.gradients(*inputs)
        return results

    if step is None:
        return measure_overlap(gradients, batches[:1], of_step)
    probe = Graphed(gradients, step.timeout, step.peers)
    probe.stream = step.stream
    try:
        return measure_overlap(probe, batches[:1], of_step)
    finally:
        probe.release()


def _describe(report: Report, worker: Worker, say: Callable[[str], None]) -> None:
    if not report.available:
        say(f"overlap  {report.nvml['check']}")
        return
    hidden = f"{report.hidden_fraction:.0%} of {report.collective_ms:.1f} ms"
    say(f"overlap  {hidden} of collectives hidden")
    if worker.ranks.device.type == "cuda":
        say(f"NVML     {report.nvml['check']}")
    cause = report.likely_cause()
    if cause:
        if worker.ranks.shared_gpu:
            cause = "the ranks take turns on one card"
        say(f"warning: little is hidden: {cause}")
