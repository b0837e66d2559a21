"""What the first rank shows and records of a run."""

import time
import warnings
from contextlib import ExitStack
from typing import Any

import torch
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from torch import Tensor

from ..messages import one_line
from ..profiling.nvml import Sampler, with_energy_per_token
from .job import Job
from .run_folder import RunFolder
from .trackers import Log, start_trackers

BALANCE = ("aux_loss", "expert_load", "idle_experts")


def _now(device: torch.device) -> float | torch.cuda.Event:
    if device.type != "cuda":
        return time.perf_counter()
    return torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))


class Journal(ExitStack):
    """A step's numbers are read once the next step is under way, so that the device never waits for the host."""

    def __init__(self, job: Job, device: torch.device, done: int, active: bool) -> None:
        super().__init__()
        self.job, self.device, self.active, self.folder = (
            job,
            device,
            active,
            RunFolder(job.settings.out),
        )
        self.done = done
        self.pending: tuple[int, float, int, Tensor, Any, Any] | None = None
        self.trackers: dict[str, Log] = {}
        if not active:
            return
        self.console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
        columns = (
            BarColumn(),
            MofNCompleteColumn(),
            TextColumn("{task.description}"),
            TimeRemainingColumn(),
        )
        self.bar = self.enter_context(
            Progress(*columns, console=self.console, disable=not self.console.is_terminal)
        )
        self.task = self.bar.add_task("", total=job.steps, completed=done)
        self.sampler = self.enter_context(Sampler(device, window=1.0, period=0.25))
        self.restart_clock()

    def begin(self) -> None:
        """Makes the folder this run's. Until then nothing is written there."""
        if self.active:
            self.folder.begin(self.job.settings, self.done)
            self.trackers = start_trackers(
                self.folder.path, self.job.settings, self.done, self.enter_context
            )

    def _track(self, step: int, numbers: dict[str, float]) -> None:
        """A tracker that fails costs the run nothing: metrics.jsonl has the same numbers."""
        for name, log in list(self.trackers.items()):
            try:
                log(step, numbers)
            except Exception as error:  # Each client has errors of its own.
                del self.trackers[name]
                warnings.warn(
                    f"--{name} failed at step {step}, and gets no more numbers: {error}",
                    stacklevel=1,
                )

    def say(self, text: str) -> None:
        if self.active:
            self.console.print(one_line(text))

    def restart_clock(self) -> None:
        self.clock = _now(self.device)

    def add(self, step: int, lr: float, tokens: int, results: Tensor) -> None:
        """`results` holds the gradient norm, whether the step was skipped, the loss, and with experts `BALANCE`."""
        if self.active:
            copy = results.to("cpu", non_blocking=True)
            began, self.clock = self.clock, _now(results.device)
            self.flush()
            self.pending = step, lr, tokens, copy, began, self.clock

    def add_evaluation(self, step: int, loss: float) -> None:
        if self.pending is not None:
            self.flush(eval_loss=loss)
        elif self.active:  # A save has had the step's line written.
            self.folder.amend(step, {"eval_loss": loss})
            self._track(step, {"eval_loss": loss})
        self.say(f"step {step}  held-out loss {loss:.4f}")
        self.restart_clock()

    def flush(self, **more: float) -> None:
        if self.pending is None:
            return
        (step, lr, tokens, results, began, ended), self.pending = self.pending, None
        if isinstance(ended, torch.cuda.Event):
            ended.synchronize()
        seconds = ended - began if isinstance(ended, float) else began.elapsed_time(ended) / 1e3
        layout = self.job.layout
        norm, skipped, loss, *balance = results.tolist()
        speed = tokens / seconds
        numbers = {
            "loss": loss,
            "grad_norm": norm,
            "lr": lr,
            "tokens": tokens,
            "tokens_per_s": speed,
            **more,
        }
        numbers |= zip(BALANCE, balance, strict=False)
        nvml = with_energy_per_token(self.sampler.latest, speed / (layout.tp * layout.dp))
        extra = ({"skipped": True} if skipped else {}) | (
            {"nvml": nvml} if layout.device == "cuda" else {}
        )
        self.folder.append({"step": step, **numbers, **extra})
        self._track(
            step, numbers | {f"nvml/{name}": v for name, v in nvml.items() if isinstance(v, float)}
        )
        summary = f"loss {loss:.4f}  {speed:,.0f} tokens/s"
        if balance:
            summary += f"  busiest expert {numbers['expert_load']:.1f}x the mean"
        self.bar.update(self.task, completed=step, description=summary)
        if not self.console.is_terminal and (
            step % max(self.job.steps // 10, 1) == 0 or step in (1, self.job.steps)
        ):
            self.say(f"step {step}/{self.job.steps}  {summary}")
