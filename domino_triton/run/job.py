"""Everything about a run that can be settled, and refused, before any rank starts."""

import datetime
import math
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..cluster.slurm import started_by_srun
from ..cluster.start import choose_device
from ..data.packing import PackingStats, longest_example, pack
from ..data.readers.listing import is_on_hub
from ..data.stop_tokens import has_new_stop, tokens_to_train
from ..data.tokens.corpus import Corpus
from ..models.adapters.lora_settings import LoraSettings
from ..models.balancing import check_bias_update
from ..models.configs import is_preset
from ..models.meta_model import meta_model
from .resuming import DataPosition, check_same_run, position_in, trained_tokens_in
from .run_folder import RunFolder
from .settings import Settings, flag_of
from .sources import RunSources, require_language_model

DEMO_STEPS = 100  # with no --data
DEFAULT_SEQ = {"cuda": 1024, "cpu": 128}  # unless an example needs more
SEQ_MULTIPLE = 128


@dataclass(frozen=True)
class Layout:
    """The settings that size a rank's work. Their defaults depend on the machine or the model."""

    tp: int
    dp: int
    device: str
    dtype: str
    seq: int
    micro_batch: int  # sequences in one forward pass of a replica
    micro_batches: int  # forward passes in a step
    precision: str | None = None
    optimizer: str = "adamw"
    shard_weights: bool = False
    whole_experts: bool = False


@dataclass(frozen=True)
class Job:
    """A run that is ready to start. Every rank gets a copy."""

    settings: Settings
    layout: Layout
    config: Any
    weights: Path | None  # None for a preset, and for a run that has a checkpoint
    tower: Path | None  # the model's folder, if the run's checkpoint lacks its vision tower
    tokenizer_files: dict[str, bytes]  # as they will be exported
    data: Corpus
    eval_data: Corpus | None
    packing: PackingStats  # of `data`
    trained_tokens: list[int]  # those whose embeddings an adapter trains
    new_stop: bool  # whether one of them ends replies, and the model does not stop at it yet
    start: DataPosition
    steps: int  # in the whole run
    last_sample: float  # where --epochs ends the run; otherwise infinite
    finished: bool  # A resumed run has nothing left to do.


def prepare(settings: Settings, today: datetime.date | None = None) -> Job:
    """Checks the folder, the model and the data. `today` is for hosts that must agree on it."""
    if settings.data and settings.steps is None and settings.epochs is None:
        settings = replace(settings, epochs=1.0)
    folder = RunFolder(settings.out)
    folder.refuse_if_locked()
    folder.check(settings)
    checkpoint = folder.last_checkpoint() if settings.resume else None
    saved_tokens = trained_tokens_in(checkpoint) if checkpoint else None

    sources = RunSources(settings, today, adds_stops=saved_tokens != [])
    if checkpoint:
        sources.untie_like(checkpoint)
        check_same_run(checkpoint, settings, sources.config)
    layout = lay_out(sources)

    data = sources.data
    packing = PackingStats.of(pack(data, layout.seq, None))
    packing.check("--data")
    if sources.eval_data:
        PackingStats.of(pack(sources.eval_data, layout.seq, None)).check("--eval-data")
    start = DataPosition()
    if checkpoint:
        start = position_in(checkpoint, data, layout.seq, packing.samples, folder)
    steps, last_sample = _run_length(settings, packing.samples, start)

    own_stops = sources.own_stops  # Read before `files_for_export` adds the data's to the config.
    new_stop = has_new_stop(data.stops, data.control_tokens, own_stops)
    trained_tokens = saved_tokens
    if trained_tokens is None:
        trained_tokens = tokens_to_train(data.control_tokens, own_stops, new_stop, steps)

    tokenizer_files = sources.files_for_export(data.stops)
    weights = None if checkpoint else sources.weights()
    has_evaluation = sources.eval_data is not None
    return Job(
        settings=_settings_to_save(sources, layout, steps),
        layout=layout,
        tokenizer_files=tokenizer_files,
        config=sources.config,
        weights=weights,
        tower=sources.tower_for(checkpoint) if checkpoint else None,
        data=data,
        eval_data=sources.eval_data,
        packing=packing,
        trained_tokens=trained_tokens,
        new_stop=new_stop,
        start=start,
        steps=steps,
        last_sample=last_sample,
        finished=start.step == steps and folder.finished(steps, evaluated=has_evaluation),
    )


def lay_out(sources: RunSources) -> Layout:
    settings = sources.settings
    require_language_model(settings.model, sources.config)
    tp, dp = split_ranks(settings.tp, settings.dp)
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
        shard_weights=settings.shard_weights,
        whole_experts=settings.whole_experts,
    )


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
            f"--seq {seq} is more than this model's {positions} positions; use --seq <= {positions}"
        )
    if seq:
        return seq

    seq = DEFAULT_SEQ[device]
    corpora = {
        "--data": sources.data if sources.settings.data else None,
        "--eval-data": sources.eval_data,
    }
    for flag, corpus in corpora.items():
        longest = longest_example(corpus) if corpus else 0
        if longest > positions:
            raise ValueError(
                f"an example in {flag} has {longest:,} tokens, and this model has {positions:,} "
                f"positions; shorten it, or give --seq {positions} to cut the examples that are "
                "longer"
            )
        seq = max(seq, math.ceil(longest / SEQ_MULTIPLE) * SEQ_MULTIPLE)
    return min(seq, positions)


def types_in_words(dtype: str, precision: str | None) -> str:
    if precision is None or (dtype == "bfloat16" and precision == "bf16"):
        return dtype
    return f"{dtype} with {precision} matmuls"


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


def _settings_to_save(sources: RunSources, layout: Layout, steps: int) -> Settings:
    """Fills in the defaults that a resumed run must keep, and names that hold from any folder."""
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
        tp=layout.tp,
        seq=layout.seq,
        steps=steps if settings.epochs is None else None,
        lr=_default_lr(settings) if settings.lr is None else settings.lr,
        warmup=steps // 10 if settings.warmup is None else settings.warmup,
    )


def _default_lr(settings: Settings) -> float:
    if is_preset(settings.model):
        return 3e-3 if settings.model == "tiny" else 3e-4
    return 2e-4 if settings.lora else 5e-5


def _absolute_if_local(name: str) -> str:
    """Resolves a file or a folder. A hub name or a preset stays as it is."""
    if is_preset(name):
        return name
    path = Path(name).expanduser()
    return str(path.resolve()) if path.exists() else name


def _absolute_data_name(name: str) -> str:
    return name if is_on_hub(name) else os.path.abspath(os.path.expanduser(name))
