"""The loop that each rank of `domino-triton train` runs."""

import json
import shlex
import time
import warnings
from concurrent.futures import Future
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..cluster.start import init
from ..data.pairs import PairStats
from ..graphs.step import WARM_UP, Graphed
from ..messages import one_line
from ..nn.experts import NARROW
from ..scheduler.collectives import lost_a_peer, refuse_emulation
from ..sharding.all_ranks import HostPeers, host_peers, run_on_first
from ..sharding.ranks import ranks_of
from ..training.checkpoint import load_checkpoint, save_checkpoint
from ..tuning.suites import describe_kernels
from .estimate import checkpoint_bytes, out_of_memory_advice
from .job import Job
from .journal import Journal
from .layout import types_in_words
from .overlap_check import check_overlap
from .ownership import is_run
from .pair_worker import PairWorker
from .previews import Previews
from .resuming import DATA_RULES
from .run_folder import RunFolder
from .stopping import Stopping
from .worker import Worker

REPORT_SECONDS = 30


def train(job: Job) -> int:
    """Runs a job on this rank, and returns the exit status."""
    loop = Loop(job)
    try:
        return loop.run()
    except (RuntimeError, MemoryError) as error:
        out_of_memory = isinstance(error, torch.OutOfMemoryError | MemoryError)
        if out_of_memory or "can't allocate memory" in str(error):
            raise MemoryError(out_of_memory_advice(job.layout)) from None
        if lost_a_peer(error):
            rank = dist.get_rank() if dist.is_initialized() else "?"
            reason = str(error).splitlines()[0].rpartition("] ")[2]
            raise ConnectionError(
                f"rank {rank} was waiting for {loop.waiting_for}, "
                f"and a peer has died or stalled ({reason[:80]})"
            ) from None
        raise


class Loop:
    """Takes one rank through a run. All ranks go through these phases together:

    1. Start. The ranks join, the first locks the run's folder, and each loads any checkpoint.
       Before that, DPO scores its pairs with the model as it starts.
    2. Steps. Before each, the ranks agree on whether to stop. Evaluations, saves and the overlap
       check come between steps.
    3. End. A last save; then, unless the run was stopped, an evaluation and the export.

    State:
        waiting_for   What this rank would be waiting for, to be named if a peer is lost.
        stop_signal   The signal that all ranks have agreed to stop for, or 0.
        saved_step    The step of the latest checkpoint.
        pending_save  That checkpoint, which a thread may still be writing.
        overwriting   Whether this rank replaces an old run, once the new one has made a step.

    The `worker` owns the model and the position in the data, and the `journal` all that is shown
    and recorded. Only the first rank writes to the folder, but for checkpoints and the export.
    """

    # These exist from the start phase on.
    peers: HostPeers
    worker: Worker
    step: Graphed  # `worker.step`, captured
    previews: Previews
    stopping: Stopping
    journal: Journal

    def __init__(self, job: Job) -> None:
        self.job = job
        self.folder = RunFolder(job.settings.out)
        self.captures = job.layout.captures_steps and job.layout.device == "cuda"
        self.waiting_for = "the other ranks to start"
        self.stop_signal = 0
        self.saved_step = 0
        self.pending_save: Future[Path] | None = None
        self.overwriting = False

    @property
    def is_first(self) -> bool:
        return self.peers.rank == 0

    def run(self) -> int:
        """Returns the exit status: 0, or 128 plus the signal that stopped the run."""
        settings = self.job.settings
        refuse_emulation("train")
        mesh = init(
            self.job.layout.tp,
            device=self.job.layout.device,
            share_gpu=settings.share_gpu,
            timeout=settings.timeout,
        )
        ranks = ranks_of(mesh)
        self.peers = host_peers(settings.timeout)
        with ExitStack() as lock:
            run_on_first(self.peers, lambda: self._claim_folder(lock))
            self.worker = (PairWorker if self.job.layout.has_pairs else Worker)(self.job, ranks)
            self._score_reference()
            self.previews = Previews(self.worker, self.peers)
            self.step = Graphed(self.worker.step, settings.timeout, self.peers.group)
            if settings.resume and self.folder.last_checkpoint():
                self._resume()
            self._watch_for_signals()
            self._agree_to_stop()  # Every rank has now looked at the folder as it was.
            self.journal = Journal(self.job, ranks.device, self.worker.steps_done, self.is_first)
            with self.journal:
                self._train()
            if self.stop_signal:
                self._say_how_to_resume()
                return 128 + self.stop_signal
            self._export()
            return 0

    def _claim_folder(self, lock: ExitStack) -> None:
        """Locks the folder and checks it again, since reading the data may have taken hours."""
        lock.enter_context(self.folder.locked_for_run())
        self.folder.check(self.job.settings)

    def _score_reference(self) -> None:
        due = 0.0

        def report(done: int, total: int) -> None:
            nonlocal due
            if self.is_first and time.monotonic() >= due:
                print(
                    f"start    DPO's reference has scored {done:,} of {total:,} pairs", flush=True
                )
                due = time.monotonic() + REPORT_SECONDS

        if isinstance(self.worker, PairWorker):
            self.waiting_for = "the reference's scores"
            self.worker.score_reference(report)

    def _resume(self) -> None:
        worker = self.worker
        saved = load_checkpoint(self.folder.checkpoints, worker.model, worker.optimizer)
        worker.steps_done = saved["step"]
        if saved.get("data_rules") == DATA_RULES:
            worker.samples_seen = saved["samples"]
        else:
            worker.samples_seen = self.job.start.samples
        self.saved_step = worker.steps_done

    def _watch_for_signals(self) -> None:
        self.stopping = Stopping(checkpoint_bytes(self.worker.model, self.job.layout.optimizer))
        warning = self.stopping.torchrun_warning() if self.is_first else None
        if warning:
            warnings.warn(warning, stacklevel=1)

    def _train(self) -> None:
        job = self.job
        self.overwriting = self.is_first and job.settings.overwrite and is_run(self.folder.path)
        if not self.overwriting:
            self.journal.begin()
        self._describe_job()
        self._take_steps()
        if job.layout.device == "cuda":
            peak = torch.cuda.max_memory_allocated() / 2**30
            self.journal.say(f"memory   the first rank's tensors peaked at {peak:.2f} GiB")
        self.step.release()  # Its memory is of more use to the evaluation and the export.
        if self.worker.steps_done > self.saved_step:
            self._save()
        self._wait_for_save()
        if job.eval_data and not self.stop_signal:
            self._evaluate()

    def _take_steps(self) -> None:
        settings = self.job.settings
        worker = self.worker
        step = self.step if self.captures else worker.step
        first = worker.steps_done + 1
        last = self.job.steps
        last_eager = first + WARM_UP - 1
        for number in range(first, last + 1):
            self.waiting_for = f"the other ranks to begin step {number}"
            self.stopping.step_begins()
            if self._agree_to_stop():
                return

            self.waiting_for = f"the collectives of step {number}"
            inputs = worker.next_inputs()
            tokens = worker.next_tokens() if self.is_first else 0
            lr = worker.advance()
            results = step(*inputs)
            self.journal.add_step(number, lr, tokens, results, worker.metrics)

            if number == first:
                self._after_first_step(results)
            if number < last and _is_due(number, settings.eval_every):
                self._evaluate()
            if number < last and _is_due(number, settings.save_every):
                self._save()
            if number == last_eager and settings.overlap_check and self.peers.size > 1:
                self._check_overlap(inputs)

    def _agree_to_stop(self) -> int:
        """Returns `stop_signal`. A signal to any rank stops all of them after the same step."""
        vote = torch.tensor(self.stopping.vote())
        if self.peers.group is not None:
            dist.all_reduce(vote, dist.ReduceOp.MAX, self.peers.group)
        if self.pending_save is not None and self.pending_save.done():
            self.pending_save.result()  # A failed save ends the run now, not at the next one.
        self.stop_signal = int(vote)
        return self.stop_signal

    def _after_first_step(self, results: Tensor) -> None:
        if self.overwriting:
            results.cpu()  # They are sums over all ranks, so every rank has now made the step.
            self.journal.begin()
        self._describe_plan()

    def _evaluate(self) -> None:
        step = self.worker.steps_done
        self.waiting_for = f"the evaluation after step {step}"
        means = self.worker.evaluate(self._agree_to_stop)
        if means is not None:
            self.journal.add_evaluation(step, means, self.previews.write())

    def _save(self) -> None:
        worker = self.worker
        self.waiting_for = f"the checkpoint of step {worker.steps_done}"
        self.journal.flush()
        self._wait_for_save()
        began = time.monotonic()

        def note_duration(save: Future[Path]) -> None:
            self.stopping.save_seconds = time.monotonic() - began

        self.pending_save = save_checkpoint(
            self.folder.checkpoints,
            worker.model,
            worker.optimizer,
            extra=worker.data_state(),
            keep=self.job.settings.keep,
            background=True,
        )
        self.pending_save.add_done_callback(note_duration)
        self.saved_step = worker.steps_done

    def _wait_for_save(self) -> None:
        if self.pending_save is not None:
            self.pending_save.result()

    def _check_overlap(self, inputs: tuple[Any, Any]) -> None:
        self.waiting_for = "the overlap check"
        self.journal.flush()
        check_overlap(
            self.worker,
            step=self.step if self.captures else None,
            peers=self.peers,
            inputs=inputs,
            out=self.folder.path / "overlap" if self.is_first else None,
            say=self.journal.say,
        )
        self.journal.restart_clock()

    def _export(self) -> None:
        settings = self.job.settings
        self.waiting_for = "the export"
        self.worker.model.save_pretrained(self.folder.model)
        if self.is_first:
            self.folder.plot_loss(one_line(settings.model))
        self.journal.say(f"the {'adapter' if settings.lora else 'model'} is in {self.folder.model}")
        if settings.lora and settings.objective == "reward":
            self.journal.say(
                f"load its base with num_labels=1 and pad_token_id={self.job.pad_token_id}; "
                "`domino-triton export` writes the merged model with them"
            )
        if settings.lora and settings.set:
            self.journal.say(
                "an adapter has no config, so load its base with the fields of --set; "
                "`domino-triton export` writes the merged model with them"
            )

    # What the run says of itself

    def _describe_job(self) -> None:
        job = self.job
        layout = job.layout
        say = self.journal.say
        self._describe_device()
        for line in job.fit:
            say(f"layout   {line}")
        self._describe_model()
        if isinstance(job.packing, PairStats):
            say(f"data     {job.data.tokens:,} tokens in {job.packing.pairs:,} pair(s)")
            say(f"pairs    {job.packing.samples:,} in an epoch")
        else:
            say(f"data     {job.data.tokens:,} tokens in {job.data.documents:,} document(s)")
            say(f"rows     {job.packing.samples:,} in an epoch, {job.packing.fill:.1%} filled")
        for line in self.worker.samples.describe(job.settings.data):
            say(f"mix      {line}")
        say(f"batch    {layout.batch_in_words(job.settings.batch)}, {job.steps:,} step(s)")
        if job.start.converted:
            epochs = job.start.samples / job.packing.samples
            say(
                f"resume   after step {job.start.step}; older rules made other sequences of this "
                "data, so the run goes on under today's from the same share of its epoch, "
                f"with {epochs:.2f} done"
            )
        elif job.settings.resume and self.worker.steps_done:
            say(f"resume   after step {self.worker.steps_done}")
        elif job.settings.resume:
            say("resume   no checkpoint yet, so from the start")

    def _describe_device(self) -> None:
        layout = self.job.layout
        ranks = self.worker.ranks
        device = torch.cuda.get_device_name(ranks.device) if layout.device == "cuda" else "cpu"
        types = types_in_words(layout.dtype, layout.precision, layout.quantize)
        split = f"tp={layout.tp} dp={layout.dp} over {dist.get_backend()}"
        sharing = ", sharing the card" if ranks.shared_gpu else ""
        self.journal.say(f"device   {device}, {types}, {split}{sharing}")

    def _describe_model(self) -> None:
        job = self.job
        model = self.worker.model
        say = self.journal.say
        say(f"model    {job.settings.model}")
        if job.settings.objective == "dpo":
            say(f"loss     DPO with beta {job.settings.beta:g}, against the model as it started")
        elif job.settings.objective == "reward":
            say("loss     Bradley-Terry, on a score head")
        if job.settings.set:
            fields = (f"{name}={json.dumps(value)}" for name, value in job.settings.set.items())
            say(f"config   {', '.join(fields)}")
        if job.adapter:
            trained = f"{model.num_parameters(only_trainable=True):,} parameters"
            began_without_experts = job.adapter.get("target_parameters") == []
            if model.decoder.has_experts and began_without_experts:
                trained += " outside the experts"
            if job.trained_tokens:
                trained += f", with {len(job.trained_tokens)} of the template's tokens"
            say(f"adapter  LoRA of rank {job.settings.lora}, {trained}; the rest is frozen")
        if model.decoder.has_experts:
            coef = self.worker.aux_loss_coef
            balancing = f"x {coef:g}" if coef else "off; see --router-aux-loss-coef"
            if job.settings.objective == "reward":
                balancing = "off"
            experts = model.decoder.experts[0]
            say(f"experts  {experts.top_k} a token, balancing loss {balancing}")
            if experts.has_narrow_slices(self.worker.ranks.tp.size):
                say(f"         slices are under {NARROW} columns; --whole-experts may be faster")
        if job.settings.selection_bias_rate:
            say(f"routers  the selection bias moves by {job.settings.selection_bias_rate:g} a step")

    def _describe_plan(self) -> None:
        program = self.worker.model.program
        ranks = self.worker.ranks
        say = self.journal.say
        assert program is not None
        say(f"kernels  {describe_kernels(program.setup.overlap, ranks)}")
        if ranks.tp.size > 1:
            say(f"plan     {program.setup.overlap}")
        else:
            say("plan     tp=1, so no tensor-parallel collectives")
        if self.captures:
            say(f"step     captured in a CUDA graph after {WARM_UP} eager steps")
        elif ranks.device.type == "cuda" and self.job.layout.graph:
            say("step     its passes are replayed from CUDA graphs, where their sizes recur")
        elif ranks.device.type == "cuda":
            say("step     not captured: --no-graph")
        else:
            say("step     not captured: CUDA graphs need a GPU")

    def _say_how_to_resume(self) -> None:
        say = self.journal.say
        if self.stopping.time_is_short():
            say("the job's time is nearly up")
        step = self.worker.steps_done
        if step:
            out = shlex.quote(str(self.folder.path))
            say(f"stopped after step {step} and saved; go on with --resume --out {out}")
        else:
            say("stopped before the first step")


def _is_due(step: int, every: int | None) -> bool:
    return every is not None and step % every == 0
