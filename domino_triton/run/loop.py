"""The loop that each rank of `domino-triton train` runs."""

import shlex
import time
import warnings
from concurrent.futures import Future
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from ..cluster.start import init
from ..graphs.step import WARM_UP, Graphed
from ..messages import one_line
from ..scheduler.collectives import host_group, lost_a_peer, refuse_emulation
from ..sharding.ranks import ranks_of
from ..training.checkpoint import load_checkpoint, save_checkpoint
from ..tuning.suites import describe_kernels
from .estimate import checkpoint_bytes, out_of_memory_advice
from .job import Job, types_in_words
from .journal import Journal
from .overlap_check import check_overlap
from .ownership import is_run
from .resuming import DATA_RULES
from .run_folder import RunFolder
from .stopping import Stopping
from .worker import Worker


class Loop:
    def __init__(self, job: Job) -> None:
        self.job, self.folder, settings = job, RunFolder(job.settings.out), job.settings
        self.doing = "the other ranks to start"
        self.stopped = 0  # the signal that all ranks have agreed to stop for
        self.saving: Future[Path] | None = None
        self.step = Graphed(lambda *inputs: self.worker.step(*inputs), settings.timeout, None)

    def run(self) -> int:
        """Returns the exit status."""
        settings, layout, start = self.job.settings, self.job.layout, self.job.start
        refuse_emulation("train")
        ranks = ranks_of(
            init(
                layout.tp,
                device=layout.device,
                share_gpu=settings.share_gpu,
                timeout=settings.timeout,
            )
        )
        self.peers = self.step.peers = host_group(settings.timeout)
        self.first = dist.get_rank() == 0
        with ExitStack() as held:
            self._claim_folder(held)
            self.worker = worker = Worker(self.job, ranks)
            if settings.resume and self.folder.last_checkpoint():
                place = load_checkpoint(self.folder.checkpoints, worker.model, worker.optimizer)
                worker.steps_done = place["step"]
                worker.samples_seen = (
                    place["samples"] if place.get("data_rules") == DATA_RULES else start.samples
                )
            self.saved_step = worker.steps_done
            self.stopping = Stopping(checkpoint_bytes(worker.model))
            if self.first and (doubt := self.stopping.cut_short()):
                warnings.warn(doubt, stacklevel=1)
            self._agree_to_stop()  # Every rank has now looked at the folder as it was.
            with Journal(self.job, ranks.device, worker.steps_done, self.first) as self.journal:
                self._train()
            return self._leave()

    def _claim_folder(self, held: ExitStack) -> None:
        """The first rank takes the lock, and looks again, since the data may have taken hours."""
        refusal: list[str | None] = [None]
        try:
            if self.first:
                held.enter_context(self.folder.held())
                self.folder.check(self.job.settings)
        except (OSError, ValueError) as error:
            refusal = [str(error)]
        if self.peers is not None:
            dist.broadcast_object_list(refusal, 0, self.peers)
        if refusal[0]:
            raise ValueError(refusal[0])

    def _train(self) -> None:
        self.replacing = self.first and self.job.settings.overwrite and is_run(self.folder.path)
        if not self.replacing:
            self.journal.begin()
        self._introduce()
        self._take_steps()
        if self.job.layout.device == "cuda":
            self.journal.say(
                f"memory   the first rank's tensors peaked at {torch.cuda.max_memory_allocated() / 2**30:.2f} GiB"
            )
        self.step.release()  # Its memory is of more use to the evaluation and the export.
        if self.worker.steps_done > self.saved_step:
            self._save()
        if self.saving is not None:
            self.saving.result()
        if self.job.eval_data and not self.stopped:
            self._evaluate()

    def _leave(self) -> int:
        say, done = self.journal.say, self.worker.steps_done
        if self.stopped:
            if self.stopping.time_is_short():
                say("the job's time is nearly up")
            go_on = f"go on with --resume --out {shlex.quote(str(self.folder.path))}"
            say(
                f"stopped after step {done} and saved; {go_on}"
                if done
                else "stopped before the first step"
            )
            return 128 + self.stopped
        self.doing = "the export"
        self.worker.model.save_pretrained(self.folder.model)
        if self.first:
            self.folder.plot_loss(one_line(self.job.settings.model))
        say(f"the {'adapter' if self.job.settings.lora else 'model'} is in {self.folder.model}")
        return 0

    def _introduce(self) -> None:
        job, ranks, say = self.job, self.worker.ranks, self.journal.say
        device = torch.cuda.get_device_name(ranks.device) if job.layout.device == "cuda" else "cpu"
        sharing = ", sharing the card" if ranks.shared_gpu else ""
        layout, data = job.layout, job.data
        types = types_in_words(layout.dtype, layout.precision)
        say(
            f"device   {device}, {types}, tp={layout.tp} dp={layout.dp} over {dist.get_backend()}{sharing}"
        )
        say(f"model    {job.settings.model}")
        if job.settings.lora:
            learning = self.worker.model.num_parameters(only_trainable=True)
            where = " on attention" * self.worker.model.decoder.has_experts
            if job.trained_tokens:
                where += f", with {len(job.trained_tokens)} of the template's tokens"
            say(
                f"adapter  LoRA of rank {job.settings.lora}, {learning:,} parameters{where}; the rest is frozen"
            )
        if self.worker.model.decoder.has_experts:
            balancing = (
                f"x {self.worker.balancing:g}"
                if self.worker.balancing
                else "off; see --router-aux-loss-coef"
            )
            say(f"experts  {job.config.num_experts_per_tok} a token, balancing loss {balancing}")
        say(f"data     {data.tokens:,} tokens in {data.documents:,} document(s)")
        say(f"rows     {job.census.rows:,} in an epoch, {job.census.fill:.1%} filled")
        for line in self.worker.samples.describe(job.settings.data):
            say(f"mix      {line}")
        say(f"batch    {job.settings.batch} x {layout.seq} tokens, {job.steps:,} step(s)")
        if job.start.moved:
            say(
                f"resume   after step {job.start.step}; older rules made other rows of this data, so the run goes on "
                f"under today's from the same share of its epoch, with {job.start.samples / job.census.rows:.2f} done"
            )
        elif job.settings.resume:
            done = self.worker.steps_done
            say(
                f"resume   after step {done}"
                if done
                else "resume   no checkpoint yet, so from the start"
            )

    def _describe_plan(self) -> None:
        program, ranks, say = self.worker.model.program, self.worker.ranks, self.journal.say
        assert program is not None
        eager = "not captured: " + (
            "CUDA graphs need a GPU" if ranks.device.type != "cuda" else "--no-graph"
        )
        say(f"kernels  {describe_kernels(program.setup.overlap, ranks)}")
        say(
            f"plan     {program.setup.overlap if ranks.tp.size > 1 else 'tp=1, so no tensor-parallel collectives'}"
        )
        say(
            f"step     {f'captured in a CUDA graph after {WARM_UP} eager steps' if self._captures() else eager}"
        )

    def _captures(self) -> bool:
        return self.job.settings.graph and self.job.layout.device == "cuda"

    def _take_steps(self) -> None:
        job, settings, worker, journal = self.job, self.job.settings, self.worker, self.journal
        step, first = self.step if self._captures() else worker.step, worker.steps_done + 1
        for number in range(first, job.steps + 1):
            self.doing = f"the other ranks to begin step {number}"
            self.stopping.step_begins()
            if self._agree_to_stop():
                return
            self.doing, inputs = f"the collectives of step {number}", worker.next_inputs()
            tokens = worker.next_tokens() if self.first else 0
            rate = worker.advance()
            journal.add(number, rate, tokens, results := step(*inputs))
            if number == first:
                self._after_first_step(results)
            if number < job.steps and _due(number, settings.eval_every):
                self._evaluate()
            if number < job.steps and _due(number, settings.save_every):
                self._save()
            if (
                number == first + WARM_UP - 1
                and settings.overlap_check
                and dist.get_world_size() > 1
            ):
                self.doing, out = (
                    "the overlap check",
                    self.folder.path / "overlap" if self.first else None,
                )
                journal.flush()
                check_overlap(
                    worker,
                    self.step if self._captures() else None,
                    self.peers,
                    inputs,
                    out,
                    journal.say,
                )
                journal.restart_clock()

    def _after_first_step(self, results: torch.Tensor) -> None:
        if self.replacing:
            results.cpu()  # They are sums over all ranks, so every rank has now made the step.
            self.journal.begin()
        self._describe_plan()

    def _evaluate(self) -> None:
        self.doing = f"the evaluation after step {self.worker.steps_done}"
        if (loss := self.worker.evaluate(self._agree_to_stop)) is not None:
            self.journal.add_evaluation(self.worker.steps_done, loss)

    def _agree_to_stop(self) -> int:
        """A signal to any rank stops all of them after the same step."""
        seen = torch.tensor(self.stopping.vote())
        if self.peers is not None:
            dist.all_reduce(seen, dist.ReduceOp.MAX, self.peers)
        if self.saving is not None and self.saving.done():
            self.saving.result()  # A failed save ends the run now, not at the next one.
        self.stopped = int(seen)
        return self.stopped

    def _save(self) -> None:
        worker, self.doing = self.worker, f"the checkpoint of step {self.worker.steps_done}"
        self.journal.flush()
        options: dict[str, Any] = {
            "extra": worker.place(),
            "keep": self.job.settings.keep,
            "background": True,
        }
        if self.saving is not None:
            self.saving.result()
        began = time.monotonic()
        self.saving = save_checkpoint(
            self.folder.checkpoints, worker.model, worker.optimizer, **options
        )
        self.saving.add_done_callback(
            lambda _: setattr(self.stopping, "save_seconds", time.monotonic() - began)
        )
        self.saved_step = worker.steps_done


def _due(step: int, every: int | None) -> bool:
    return every is not None and step % every == 0


def train(job: Job) -> int:
    loop = Loop(job)
    try:
        return loop.run()
    except (RuntimeError, MemoryError) as error:
        text = str(error)
        if (
            isinstance(error, torch.OutOfMemoryError | MemoryError)
            or "can't allocate memory" in text
        ):
            raise MemoryError(out_of_memory_advice(job.layout, job.settings.recompute)) from None
        if lost_a_peer(error):
            rank, reason = (
                dist.get_rank() if dist.is_initialized() else "?",
                text.splitlines()[0].rpartition("] ")[2],
            )
            raise ConnectionError(
                f"rank {rank} was waiting for {loop.doing}, and a peer has died or stalled ({reason[:80]})"
            ) from None
        raise
