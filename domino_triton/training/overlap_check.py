"""A run's measurement of its own overlap. It is a diagnosis, so no fault in it ends the run."""

from collections.abc import Callable
from pathlib import Path

from torch import Tensor

from ..scheduler.collectives import lost_a_peer
from ..scheduler.graphs import Graphed
from ..scheduler.measure import measure_overlap
from ..scheduler.report import Report
from .trainer import Trainer


def _describe(report: Report, trainer: Trainer, say: Callable[[str], None]) -> None:
    if not report.available:
        say(f"overlap  {report.nvml['check']}")
        return
    say(f"overlap  {report.hidden_fraction:.0%} of {report.collective_ms:.1f} ms of collectives hidden")
    if trainer.ranks.device.type == "cuda":
        say(f"NVML     {report.nvml['check']}")
    if cause := report.likely_cause():
        say(f"warning: little is hidden: {'the ranks take turns on one card' if trainer.ranks.shared_gpu else cause}")


def check_overlap(
    trainer: Trainer, step: Graphed | None, inputs: tuple[Tensor, Tensor], out: Path | None, say: Callable[[str], None]
) -> None:
    """On one micro-batch, whose gradients are thrown away. Call it before `step` is captured and takes its memory."""

    def gradients(batches: Tensor, key: Tensor) -> Tensor:
        trainer.optimizer.zero_grad()
        return trainer.gradients(batches, key)

    probe = step and Graphed(gradients, step.timeout, step.peers)
    if step and probe:
        probe.stream = step.stream
    try:
        report = measure_overlap(probe or gradients, inputs[0][:1], inputs[1])
        _describe(report, trainer, say)
        if out:
            report.save(out)
    except Exception as error:
        if lost_a_peer(error):
            raise
        say(f"overlap  not available: {type(error).__name__}: {error}; --no-overlap-check skips the attempt")
    finally:
        if probe:
            probe.release()
        trainer.optimizer.zero_grad()
