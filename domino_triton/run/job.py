"""Everything about a run that can be settled, and refused, before any rank starts."""

import datetime
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..cluster.slurm import started_by_srun
from ..cluster.start import choose_device
from ..data.packing import PackingStats, Samples, longest_example, pack
from ..data.pairs import PairSamples, PairStats, pair_up
from ..data.readers.listing import is_on_hub
from ..data.stop_tokens import has_new_stop, tokens_to_train
from ..data.tokens.corpus import Corpus
from ..models.adapters.lora_settings import LoraSettings
from ..models.balancing import check_bias_update
from ..models.configs import is_preset
from ..models.meta_model import meta_model
from ..nn.nf4_config import Nf4Config
from ..training.manifest import Manifest
from ..training.nf4_entries import nf4_in
from .estimate import Estimator
from .fitting import choose
from .layout import QLORA, Layout
from .machine import Machine
from .reference import ReferenceScores, checksum_of_weights
from .resuming import DataPosition, check_same_run, position_in, trained_tokens_in
from .run_folder import RunFolder
from .search import Search, splits_of
from .settings import Settings, flag_of
from .sources import RunSources, require_language_model

DEMO_STEPS = 100  # with no --data
DEFAULT_SEQ = {"cuda": 1024, "cpu": 128}  # unless an example needs more
SEQ_MULTIPLE = 128
DEFAULT_BETA = 0.1
# By objective, for a pretrained model: with all weights, and with an adapter.
DEFAULT_LR = {"sft": (5e-5, 2e-4), "dpo": (1e-6, 1e-5), "reward": (1e-5, 1e-4)}
NO_PARTIAL_SUMS = (
    "--partial-sums fp8 is for what tp ranks send each other, and tp is 1; "
    "give a larger --tp, or --partial-sums exact"
)


@dataclass(frozen=True)
class Job:
    """A run that is ready to start. Every rank gets a copy."""

    settings: Settings
    layout: Layout
    fit: list[str]  # the lines that say how the layout fits the cards
    config: Any
    adapter: dict[str, Any] | None  # the fields of a `LoraConfig`
    weights: Path | None  # None for a preset, and where a checkpoint has all that is needed
    tower: Path | None  # the model's folder, if the run's checkpoint lacks its vision tower
    tokenizer_files: dict[str, bytes]  # as they will be exported
    data: Corpus
    eval_data: Corpus | None
    packing: PackingStats | PairStats  # of `data`
    reference: ReferenceScores | None  # for DPO without an adapter
    pad_token_id: int | None  # for a reward model
    trained_tokens: list[int]  # those whose embeddings an adapter trains
    new_stop: bool  # whether one of them ends replies, and the model does not stop at it yet
    start: DataPosition
    steps: int  # in the whole run
    last_sample: float  # where --epochs ends the run; otherwise infinite
    finished: bool  # A resumed run has nothing left to do.

    @property
    def end(self) -> float:
        """The count of samples that the run will have seen."""
        steps_left = self.steps - self.start.step
        return min(self.start.samples + steps_left * self.settings.batch, self.last_sample)


def samples_of(
    corpus: Corpus,
    seq: int,
    seed: int | None = None,
    trained_on: Corpus | None = None,
) -> Samples:
    """Returns packed sequences or pairs, whichever the corpus was made for."""
    if corpus.objective == "sft":
        return pack(corpus, seq, seed)
    return pair_up(corpus, seq, seed, trained_on)


def stats_of(samples: Samples) -> PackingStats | PairStats:
    return PairStats.of(samples) if isinstance(samples, PairSamples) else PackingStats.of(samples)


def prepare(
    settings: Settings,
    machine: Machine | None = None,
    today: datetime.date | None = None,
) -> Job:
    """Checks the folder, the model and the data, and fits the job to any `machine`.

    `today` is for hosts that must agree on it.
    """
    if settings.data and settings.steps is None and settings.epochs is None:
        settings = replace(settings, epochs=1.0)
    folder = RunFolder(settings.out)
    folder.refuse_if_locked()
    folder.check(settings)
    checkpoint = folder.last_checkpoint() if settings.resume else None
    saved_tokens = trained_tokens_in(checkpoint) if checkpoint else None

    sources = RunSources(settings, today, adds_stops=saved_tokens != [], checkpoint=checkpoint)
    if checkpoint:
        sources.untie_like(checkpoint)
        check_same_run(checkpoint, settings, sources.config)
    given = lay_out(sources, machine)
    # A resumed run may have nothing left to do, and then need not fit.
    layout, fit = _fitted(sources, given, None if checkpoint else machine, [])

    data = sources.data
    packing = stats_of(samples_of(data, layout.seq))
    packing.check("--data")
    if sources.eval_data:
        stats_of(samples_of(sources.eval_data, layout.seq, trained_on=data)).check("--eval-data")
    start = DataPosition()
    if checkpoint:
        start = position_in(checkpoint, data, layout.seq, packing.samples, folder)
    steps, last_sample = _run_length(settings, packing.samples, start)

    own_stops = sources.own_stops  # Read before `files_for_export` adds the data's to the config.
    new_stop = has_new_stop(data.stops, data.control_tokens, own_stops)
    trained_tokens = saved_tokens
    if trained_tokens is None:
        trained_tokens = tokens_to_train(data.control_tokens, own_stops, new_stop, steps)

    has_evaluation = sources.eval_data is not None
    finished = start.step == steps and folder.finished(steps, evaluated=has_evaluation)
    if (checkpoint or (settings.lora and trained_tokens)) and not finished:
        layout, fit = _fitted(sources, given, machine, trained_tokens)

    is_reward = settings.objective == "reward"
    tokenizer_files = sources.files_for_export([] if is_reward else data.stops)
    weights = None if checkpoint else sources.weights()
    job = Job(
        settings=_settings_to_save(sources, layout, steps, _chooses_split(settings, machine)),
        layout=layout,
        fit=fit,
        tokenizer_files=tokenizer_files,
        config=sources.config,
        adapter=sources.adapter,
        weights=weights,
        tower=sources.tower_for(checkpoint) if checkpoint else None,
        data=data,
        eval_data=sources.eval_data,
        packing=packing,
        reference=None,
        pad_token_id=sources.pad_token_id if is_reward else None,
        trained_tokens=trained_tokens,
        new_stop=new_stop,
        start=start,
        steps=steps,
        last_sample=last_sample,
        finished=finished,
    )
    if settings.objective == "dpo" and not settings.lora and not finished:
        return _with_reference(job, sources, checkpoint)
    return job


def _with_reference(job: Job, sources: RunSources, checkpoint: Manifest | None) -> Job:
    """Gives a DPO job the scores that it has so far, and the first weights if it needs more."""
    if checkpoint is None:
        return replace(job, reference=ReferenceScores(checksum_of_weights(job.weights), {}))
    reference = ReferenceScores.from_state(checkpoint.state["extra"]["reference"])
    samples = pair_up(job.data, job.layout.seq, job.settings.seed)
    missing = reference.missing(samples, job.start.samples, job.end)
    if job.eval_data:
        held_out = pair_up(job.eval_data, job.layout.seq, None, job.data)
        missing += reference.missing(held_out, 0, math.inf)
    if not missing:
        return replace(job, reference=reference)
    need = f"DPO needs the model as the run began with it, for {len(missing):,} more pair(s)"
    try:
        weights = sources.weights()
    except FileNotFoundError as error:
        raise FileNotFoundError(f"{need}: {error}") from None
    if checksum_of_weights(weights) != reference.weights:
        raise ValueError(
            f"{need}, and {job.settings.model} has other weights now; "
            "give the first ones with --model or --revision"
        )
    return replace(job, reference=reference, weights=weights)


def _fitted(
    sources: RunSources,
    given: Layout,
    machine: Machine | None,
    trained_tokens: Sequence[int],
) -> tuple[Layout, list[str]]:
    """Returns the layout to run and what to say of it, or refuses a job that cannot fit."""
    if machine is None:
        return given, []
    choice = choose(search_for(sources, given, machine, trained_tokens))
    if not choice.can_run:
        raise MemoryError(f"the job {'; '.join(choice.lines)}")
    return choice.layout, choice.lines


def search_for(
    sources: RunSources,
    given: Layout,
    machine: Machine,
    trained_tokens: Sequence[int],
) -> Search:
    """Returns the search among the layouts that the run's flags and its launcher leave open."""
    settings = sources.settings
    splits = [(given.tp, given.dp)]
    if _chooses_split(settings, machine):
        counts = [machine.cards]
        if "RANK" not in os.environ:  # Then it starts as many ranks as it wants.
            counts += [2**power for power in range((machine.cards - 1).bit_length())]
        splits = [
            each for cards in sorted(counts) for each in splits_of(cards, machine.cards_a_host)
        ]
        splits = [(tp, dp) for tp, dp in splits if tp > 1 or not given.partial_sums]
    estimator = Estimator(sources.config, sources.adapter, trained_tokens)
    estimator.lasting(given)  # It refuses what no layout could run.
    return Search(
        settings=settings,
        given=given,
        machine=machine,
        splits=splits,
        estimator=estimator,
    )


def _chooses_split(settings: Settings, machine: Machine | None) -> bool:
    return machine is not None and not (settings.tp or settings.dp or settings.share_gpu)


def lay_out(sources: RunSources, machine: Machine | None = None) -> Layout:
    """Returns the layout that the flags give, in which no open choice saves memory."""
    settings = sources.settings
    if settings.objective != "reward":
        require_language_model(settings.model, sources.config)
    positions = sources.config.max_position_embeddings
    if settings.sample_tokens and settings.sample_tokens >= positions:
        raise ValueError(
            f"--sample-tokens {settings.sample_tokens} leaves no room for a prompt in this model's "
            f"{positions} positions"
        )
    tp, dp = split_ranks(settings.tp, settings.dp)
    most_tp = tp
    if machine is not None and _chooses_split(settings, machine):
        tp, dp = 1, tp * dp
        most_tp = min(machine.cards, machine.cards_a_host)
    partial_sums = None if settings.partial_sums == "exact" else settings.partial_sums
    if partial_sums and most_tp == 1:
        raise ValueError(NO_PARTIAL_SUMS)
    precision = None if settings.precision == "auto" else settings.precision
    # Building it refuses a model that cannot be split, or run in that precision.
    model = meta_model(sources.config, tp, precision=precision)
    for name in "router_aux_loss_coef", "whole_experts":
        if getattr(settings, name) and not model.decoder.has_experts:
            raise ValueError(
                f"{flag_of(name)} needs a model with experts, and {settings.model} has none"
            )
    if settings.whole_experts:  # There may be fewer of them than ranks.
        meta_model(sources.config, tp, whole_experts=True)
    if settings.selection_bias_rate:
        rate = settings.selection_bias_rate
        check_bias_update(model.decoder, rate, "--selection-bias-rate", bool(settings.adapter))
    if settings.adapter:
        LoraSettings.of(settings.adapter, "--lora")

    if settings.dry_run:  # It plans for a machine that need not be this one.
        device: str = settings.device or "cuda"
    else:
        device = local_device(settings.device, tp * dp, settings.share_gpu)
    default_dtype = "bfloat16" if device == "cuda" or precision == "bf16" else "float32"
    dtype = settings.dtype or default_dtype
    if precision == "bf16" and dtype != "bfloat16":
        raise ValueError(
            f"--precision bf16 contradicts --dtype {dtype}; "
            "give --dtype bfloat16, or --precision auto"
        )

    replica_batch = math.ceil(settings.batch / dp)
    micro_batch = min(settings.micro_batch or replica_batch, replica_batch)
    return Layout(
        tp=tp,
        dp=dp,
        device=device,
        dtype=dtype,
        seq=sequence_length(sources, device),
        micro_batch=micro_batch,
        micro_batches=math.ceil(replica_batch / micro_batch),
        precision=precision,
        optimizer=settings.optimizer,
        shard_weights=bool(settings.shard_weights),
        whole_experts=settings.whole_experts,
        recompute="off" if settings.recompute == "auto" else settings.recompute,
        offload="off" if settings.offload == "auto" else settings.offload,
        quantize=_quantization(sources, dtype),
        partial_sums=partial_sums,
        chunks=settings.chunks,
        graph=settings.graph,
        objective=settings.objective,
    )


def _quantization(sources: RunSources, dtype: str) -> Nf4Config | None:
    """Returns how the weights are kept, by --quantize or as the model is stored."""
    settings = sources.settings
    quantize = QLORA if settings.quantize else sources.stored_nf4
    if sources.checkpoint:
        quantize = nf4_in(sources.checkpoint)
        if settings.quantize and quantize is None:
            raise ValueError(
                f"{sources.checkpoint.folder} is of a run with no --quantize, "
                "and a resumed run keeps that; start a new run"
            )
    if quantize is None:
        return None
    subject = "--quantize nf4" if settings.quantize else f"{settings.model}, which is in nf4,"
    if not settings.lora:
        raise ValueError(f"{subject} has frozen layers, so it needs --lora, as in --lora 16")
    if settings.shard_weights:
        raise ValueError(f"{subject} does not work with --shard-weights; use a larger --tp")
    if settings.precision == "fp8":
        raise ValueError(f"{subject} does not work with --precision fp8; drop one of them")
    # As in `from_pretrained`, the files' type of matmuls counts only for a model in fp32.
    in_files = None if settings.quantize or dtype != "float32" else sources.stored_nf4
    return replace(quantize, compute_dtype=(in_files or QLORA).compute_dtype)


def split_ranks(tp: int | None, dp: int | None) -> tuple[int, int]:
    """Returns tp and dp. Under a launcher, one that is not given takes the ranks that are left."""
    if "RANK" not in os.environ:
        return tp or 1, dp or 1
    world = int(os.environ["WORLD_SIZE"])
    tp = tp or max(world // (dp or 1), 1)
    dp = dp or max(world // tp, 1)
    if tp * dp != world:
        launcher = "srun" if started_by_srun() else "torchrun"
        raise ValueError(f"tp={tp} times dp={dp} is not the {world} ranks that {launcher} started")
    return tp, dp


def local_device(device: str | None, ranks: int, share_gpu: bool) -> str:
    """Chooses the device for this host's ranks: the launcher's, or else all `ranks`."""
    return choose_device(device, int(os.environ.get("LOCAL_WORLD_SIZE", ranks)), share_gpu)


def sequence_length(sources: RunSources, device: str) -> int:
    """Returns --seq, or a length that cuts no example. That reads any data the user has named."""
    seq = sources.settings.seq
    positions = sources.config.max_position_embeddings
    if seq and seq > positions:
        raise ValueError(
            f"--seq {seq} is more than this model's {positions} positions; "
            f"use --seq <= {positions}, or extend them with --set max_position_embeddings={seq} "
            "and, for a model that was not trained so long, --set rope_parameters"
        )
    if seq:
        return seq

    seq = DEFAULT_SEQ[device]
    if sources.settings.objective != "sft" and sources.settings.data:
        seq = SEQ_MULTIPLE  # Pairs are not packed, so a greater length would only count as memory.
    corpora = {
        "--data": sources.data if sources.settings.data else None,
        "--eval-data": sources.eval_data,
    }
    for flag, corpus in corpora.items():
        longest = longest_example(corpus) if corpus else 0
        if longest > positions:
            remedy = "leave out" if sources.settings.objective == "reward" else "cut"
            raise ValueError(
                f"an example in {flag} has {longest:,} tokens, and this model has {positions:,} "
                f"positions; shorten it, or give --seq {positions} to {remedy} the examples "
                "that are longer"
            )
        seq = max(seq, math.ceil(longest / SEQ_MULTIPLE) * SEQ_MULTIPLE)
    return min(seq, positions)


def _run_length(settings: Settings, per_epoch: int, start: DataPosition) -> tuple[int, float]:
    """Returns the last step, and the count of samples at which the data ends."""
    if settings.epochs is None:
        steps = settings.steps or DEMO_STEPS
        if steps < start.step:
            raise ValueError(
                f"--steps {steps} is before step {start.step}, which {settings.out} has reached"
            )
        return steps, math.inf
    last_sample = max(round(settings.epochs * per_epoch), 1)
    if last_sample < start.samples and not start.converted:
        raise ValueError(
            f"--epochs {settings.epochs:g} is less than the {start.samples / per_epoch:.3g} that "
            f"{settings.out} has made"
        )
    samples_left = max(last_sample - start.samples, 0)
    return start.step + math.ceil(samples_left / settings.batch), last_sample


def _settings_to_save(
    sources: RunSources,
    layout: Layout,
    steps: int,
    chose_split: bool,
) -> Settings:
    """Fills in the defaults that a resumed run must keep, and names that hold from any folder.

    What was chosen to fit the cards stays open, for a resumed run to choose again.
    """
    settings = sources.settings
    tokenizer = settings.tokenizer
    chat_template = settings.chat_template
    return replace(
        settings,
        model=_absolute_if_local(settings.model),
        tokenizer=_absolute_if_local(tokenizer) if tokenizer else None,
        chat_template=_absolute_if_local(chat_template) if chat_template else None,
        template_date=sources.template_date.isoformat() if sources.template_date else None,
        data=tuple(map(_absolute_data_name, sources.data_names)),
        eval_data=tuple(map(_absolute_data_name, sources.eval_names)),
        tp=None if chose_split else layout.tp,
        seq=layout.seq,
        steps=steps if settings.epochs is None else None,
        lr=_default_lr(settings) if settings.lr is None else settings.lr,
        beta=(settings.beta or DEFAULT_BETA) if settings.objective == "dpo" else None,
        warmup=steps // 10 if settings.warmup is None else settings.warmup,
    )


def _default_lr(settings: Settings) -> float:
    if is_preset(settings.model):
        return 3e-3 if settings.model == "tiny" else 3e-4
    whole, adapter = DEFAULT_LR[settings.objective]
    return adapter if settings.lora else whole


def _absolute_if_local(name: str) -> str:
    """Resolves a file or a folder. A hub name or a preset stays as it is."""
    if is_preset(name):
        return name
    path = Path(name).expanduser()
    return str(path.resolve()) if path.exists() else name


def _absolute_data_name(name: str) -> str:
    return name if is_on_hub(name) else os.path.abspath(os.path.expanduser(name))
