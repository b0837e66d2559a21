"""What the first rank shows and records of a run."""

import time
import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from torch import Tensor

from ..messages import one_line
from ..profiling.nvml import Sampler, with_energy_per_token
from .job import Job
from .previews import Preview
from .run_folder import Metrics, RunFolder
from .trackers import Log, start_trackers

Timestamp = Any  # a CUDA event on a GPU, and otherwise the host's seconds


class PendingStep(NamedTuple):
    """A step that has been launched, and whose numbers have not been read."""

    number: int
    lr: float
    tokens: int
    results: Tensor  # on its way to the host
    names: Sequence[str]  # of those after the optimizer's two
    began: Timestamp
    ended: Timestamp


class Journal(ExitStack):
    """Sends a run's numbers to the terminal, metrics.jsonl and the trackers.

    Every rank has one, and only the first rank's is `active`; the others do nothing. An active
    one is in one of three states:

    1. New. It can `say` things, and has not touched the run's folder.
    2. Begun, by `begin`. The folder is this run's, and the `trackers` are open.
    3. Closed, by the end of its `with` block. The progress bar, NVML's sampler and the trackers
       have ended. It can still `say` things.

    State:
        pending   The latest step. Its numbers are read once the next step is under way, so that
                  the device never waits for the host. `flush` reads them sooner.
        clock     When the step that is under way began.
        trackers  Those that have not failed, by name.
    """

    def __init__(self, job: Job, device: torch.device, steps_done: int, active: bool) -> None:
        super().__init__()
        self.job = job
        self.device = device
        self.active = active
        self.folder = RunFolder(job.settings.out)
        self.start_step = steps_done
        self.pending: PendingStep | None = None
        self.trackers: dict[str, Log] = {}
        if not active:
            return
        self.console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
        bar = Progress(
            BarColumn(),
            MofNCompleteColumn(),
            TextColumn("{task.description}"),
            TimeRemainingColumn(),
            console=self.console,
            disable=not self.console.is_terminal,
        )
        self.bar = self.enter_context(bar)
        self.task = self.bar.add_task("", total=job.steps, completed=steps_done)
        self.sampler = self.enter_context(Sampler(device, window=1.0, period=0.25))
        self.restart_clock()

    def begin(self) -> None:
        """Makes the folder this run's. Until then nothing is written there."""
        if self.active:
            settings = self.job.settings
            self.folder.begin(settings, self.start_step)
            self.trackers = start_trackers(self.folder.path, settings, self.start_step, self)

    def say(self, text: str) -> None:
        if self.active:
            self.console.print(one_line(text))

    def restart_clock(self) -> None:
        self.clock = _now(self.device)

    def add_step(
        self, number: int, lr: float, tokens: int, results: Tensor, names: Sequence[str]
    ) -> None:
        """Takes the `results` of `Worker.step`, and records the step before it."""
        if not self.active:
            return
        on_host = results.to("cpu", non_blocking=True)
        began = self.clock
        self.restart_clock()
        self.flush()
        self.pending = PendingStep(number, lr, tokens, on_host, names, began, self.clock)

    def add_evaluation(
        self,
        step: int,
        means: dict[str, float],
        previews: list[Preview] | str,
    ) -> None:
        """Takes the held-out means, and the previews or why there are none.

        Trackers get no text, since they would render it as markup.
        """
        numbers = {f"eval_{name}": value for name, value in means.items()}
        texts = {"samples": previews} if previews and isinstance(previews, list) else {}
        if self.pending is not None:
            self.flush(numbers, texts)
        elif self.active:  # A save has had the step's line written.
            self.folder.amend(step, numbers | texts)
            self._track(step, numbers)
        self.say(f"step {step}  held-out {_in_words(means)}")
        if isinstance(previews, str):
            self.say(f"  no samples: {previews}; --samples 0 skips the attempt")
        for preview in texts.get("samples", ()):  # Quoted, so that none can pass for a label.
            self.say(f"  prompt {preview['prompt']!r}")
            self.say(f"  reply  {preview['reply']!r}")
        self.restart_clock()

    def flush(self, more: Metrics | None = None, texts: Metrics | None = None) -> None:
        """Waits for the pending step and records it, with `more` numbers and any `texts`."""
        step = self.pending
        if step is None:
            return
        self.pending = None
        speed = step.tokens / _wait_and_time(step)
        grad_norm, skipped, *results = step.results.tolist()
        numbers = {
            **dict(zip(step.names, results, strict=True)),
            "grad_norm": grad_norm,
            "lr": step.lr,
            "tokens": step.tokens,
            "tokens_per_s": speed,
            **(more or {}),
        }
        layout = self.job.layout
        nvml = with_energy_per_token(self.sampler.latest, speed / (layout.tp * layout.dp))

        line: dict[str, Any] = {"step": step.number, **numbers, **(texts or {})}
        if skipped:
            line["skipped"] = True
        if layout.device == "cuda":
            line["nvml"] = nvml
        self.folder.append(line)
        readings = {f"nvml/{name}": each for name, each in nvml.items() if isinstance(each, float)}
        self._track(step.number, numbers | readings)
        self._show(step.number, numbers)

    def _track(self, step: int, numbers: dict[str, float]) -> None:
        # A tracker that fails costs the run nothing: metrics.jsonl has the same numbers.
        for name, log in list(self.trackers.items()):
            try:
                log(step, numbers)
            except Exception as error:  # Each client has errors of its own.
                del self.trackers[name]
                warnings.warn(
                    f"--{name} failed at step {step}, and gets no more numbers: {error}",
                    stacklevel=1,
                )

    def _show(self, step: int, numbers: dict[str, float]) -> None:
        """Moves the progress bar. Where there is no terminal, about ten steps get a line."""
        summary = f"{_in_words(numbers)}  {numbers['tokens_per_s']:,.0f} tokens/s"
        if "expert_load" in numbers:
            summary += f"  busiest expert {numbers['expert_load']:.1f}x the mean"
        self.bar.update(self.task, completed=step, description=summary)
        steps = self.job.steps
        gets_a_line = step in (1, steps) or step % max(steps // 10, 1) == 0
        if gets_a_line and not self.console.is_terminal:
            self.say(f"step {step}/{steps}  {summary}")


def _in_words(numbers: dict[str, float]) -> str:
    words = f"loss {numbers['loss']:.4f}"
    if "accuracy" in numbers:
        words += f"  accuracy {numbers['accuracy']:.0%}  margin {numbers['margin']:.3f}"
    return words


def _now(device: torch.device) -> Timestamp:
    if device.type != "cuda":
        return time.perf_counter()
    return torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))


def _wait_and_time(step: PendingStep) -> float:
    """Returns the seconds that a step took, once it has ended and its results are on the host."""
    if isinstance(step.ended, float):
        return step.ended - step.began
    step.ended.synchronize()
    return step.began.elapsed_time(step.ended) / 1e3
