"""The loop that each rank of `domino-triton train` runs."""

import signal
from concurrent.futures import Future
from pathlib import Path

import torch
import torch.distributed as dist

from ..nn.ranks import init, ranks_of
from ..scheduler.collectives import host_group, refuse_emulation
from ..scheduler.graphs import WARM_UP, Graphed
from ..scheduler.measure import measure_overlap
from ..tuning.suites import describe_kernels
from .checkpoint import load_checkpoint, save_checkpoint
from .estimate import out_of_memory_advice
from .job import Job
from .journal import Journal
from .run_folder import RunFolder
from .trainer import Trainer


class Loop:
    def __init__(self, job: Job) -> None:
        self.job, self.folder, settings = job, RunFolder(job.settings.out), job.settings
        self.doing, self.signal = "the other ranks to start", 0
        self.saving: Future[Path] | None = None
        self.step = Graphed(lambda *inputs: self.trainer.step(*inputs), settings.timeout, None)

    def run(self) -> int:
        """Returns the exit status."""
        settings, layout = self.job.settings, self.job.layout
        refuse_emulation("train")
        ranks = ranks_of(init(layout.tp, device=layout.device, share_gpu=settings.share_gpu, timeout=settings.timeout))
        self.peers = self.step.peers = host_group(settings.timeout)
        self.trainer = trainer = Trainer(self.job, ranks)
        if settings.resume and self.folder.last_checkpoint():
            place = load_checkpoint(self.folder.checkpoints, trainer.model, trainer.optimizer)
            trainer.steps_done, trainer.samples_seen = place["step"], place["samples"]
        for number in signal.SIGINT, signal.SIGTERM:
            signal.signal(number, lambda number, frame: setattr(self, "signal", number))
        self._agree_to_stop()  # Every rank has now looked at the folder as it was.
        if first := dist.get_rank() == 0:
            self.folder.begin(settings, trainer.steps_done)
        with Journal(self.job, ranks.device, trainer.steps_done, first) as self.journal:
            self._introduce()
            stopped = self._take_steps()
            self._save().result()
        if stopped:
            self.journal.say(
                f"stopped after step {trainer.steps_done} and saved; go on with --resume --out {self.folder.path}"
            )
            return 128 + stopped
        self.doing = "the export"
        trainer.model.save_pretrained(self.folder.path / "model")
        if first:
            self.folder.plot_loss(settings.model)
        self.journal.say(f"the model is in {self.folder.path / 'model'}")
        return 0

    def _introduce(self) -> None:
        job, ranks, say = self.job, self.trainer.ranks, self.journal.say
        device = torch.cuda.get_device_name(ranks.device) if job.layout.device == "cuda" else "cpu"
        sharing = ", sharing the card" if ranks.shared_gpu else ""
        layout, data = job.layout, job.data
        say(f"device   {device}, {layout.dtype}, tp={layout.tp} dp={layout.dp} over {dist.get_backend()}{sharing}")
        say(f"model    {job.settings.model}")
        say(f"data     {data.tokens:,} tokens in {data.documents:,} document(s)")
        say(f"batch    {job.settings.batch} x {layout.seq} tokens")
        if job.settings.resume:
            done = self.trainer.steps_done
            say(f"resume   after step {done}" if done else "resume   no checkpoint yet, so from the start")

    def _describe_plan(self) -> None:
        program, ranks, say = self.trainer.model.program, self.trainer.ranks, self.journal.say
        assert program is not None
        eager = "not captured: " + ("CUDA graphs need a GPU" if ranks.device.type != "cuda" else "--no-graph")
        say(f"kernels  {describe_kernels(program.setup.overlap, ranks)}")
        say(f"plan     {program.setup.overlap if ranks.tp.size > 1 else 'tp=1, so no tensor-parallel collectives'}")
        say(f"step     {f'captured in a CUDA graph after {WARM_UP} eager steps' if self._captures() else eager}")

    def _captures(self) -> bool:
        return self.job.settings.graph and self.job.layout.device == "cuda"

    def _take_steps(self) -> int:
        """Returns the signal that ended them early, or 0."""
        settings, trainer, journal = self.job.settings, self.trainer, self.journal
        step, first = self.step if self._captures() else trainer.step, trainer.steps_done + 1
        for number in range(first, settings.steps + 1):
            self.doing = f"the other ranks to begin step {number}"
            if stopped := self._agree_to_stop():
                return stopped
            self.doing, inputs = f"the collectives of step {number}", trainer.next_inputs()
            rate = trainer.advance()
            journal.add(number, rate, step(*inputs))
            if number == first:
                self._describe_plan()
            if self.job.eval_data and (number == settings.steps or _due(number, settings.eval_every)):
                self.doing, loss = f"the evaluation after step {number}", trainer.evaluate()
                journal.flush(eval_loss=loss)
                journal.say(f"step {number}  held-out loss {loss:.4f}")
                journal.restart_clock()
            if _due(number, settings.save_every) and number < settings.steps:
                self._save()
            if number == first + WARM_UP - 1 and dist.get_world_size() > 1:
                self._check_overlap(*inputs)
        return 0

    def _agree_to_stop(self) -> int:
        """A signal to any rank stops all of them after the same step."""
        seen = torch.tensor(self.signal)
        if self.peers is not None:
            dist.all_reduce(seen, dist.ReduceOp.MAX, self.peers)
        if self.saving is not None and self.saving.done():
            self.saving.result()  # A failed save ends the run now, not at the next one.
        return int(seen)

    def _save(self) -> Future[Path]:
        trainer, self.doing = self.trainer, f"the checkpoint of step {self.trainer.steps_done}"
        self.journal.flush()
        options = {"extra": trainer.place(), "keep": self.job.settings.keep, "background": True}
        self.saving = save_checkpoint(self.folder.checkpoints, trainer.model, trainer.optimizer, **options)  # type: ignore[arg-type]
        return self.saving

    def _check_overlap(self, batches: torch.Tensor, key: torch.Tensor) -> None:
        """On passes whose gradients are thrown away, and before the step's own graph takes its memory."""
        self.doing = "the overlap check"
        self.journal.flush()
        probe = Graphed(self.trainer.gradients, self.job.settings.timeout, self.peers)
        probe.stream = self.step.stream
        report = measure_overlap(probe if self._captures() else self.trainer.gradients, batches[:1], key)
        probe.release()
        self.trainer.optimizer.zero_grad()
        if self.journal.active:
            report.save(self.folder.path / "overlap")
            self.journal.say(
                f"overlap  {report.hidden_fraction:.0%} of {report.collective_ms:.1f} ms of collectives hidden"
            )
            if self.job.layout.device == "cuda":
                self.journal.say(f"NVML     {report.nvml['check']}")
            if cause := report.likely_cause():
                cause = "the ranks take turns on one card" if self.trainer.ranks.shared_gpu else cause
                self.journal.say(f"warning: little is hidden: {cause}")
        self.journal.restart_clock()


def _due(step: int, every: int | None) -> bool:
    return every is not None and step % every == 0


def train(job: Job) -> int:
    loop = Loop(job)
    try:
        return loop.run()
    except (RuntimeError, MemoryError) as error:
        text = str(error)
        if isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in text:
            raise MemoryError(out_of_memory_advice(job.layout, job.settings.recompute)) from None
        if isinstance(error, dist.DistError) or "gloo" in text.lower():
            rank, reason = dist.get_rank() if dist.is_initialized() else "?", text.splitlines()[0].rpartition("] ")[2]
            raise ConnectionError(
                f"rank {rank} was waiting for {loop.doing}, and a peer has died or stalled ({reason[:80]})"
            ) from None
        raise
