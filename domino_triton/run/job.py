"""Everything about a run that can be settled, and refused, before any rank starts."""

import math
import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..data.census import Census
from ..data.corpus import Corpus
from ..data.packing import Samples
from ..models.configs import config_from_settings, is_preset
from ..models.lora_settings import LoraSettings
from ..models.outline import outline
from ..sharding.start import choose_device
from ..slurm import started_by_srun
from ..training.manifest import Manifest
from .run_folder import RunFolder
from .settings import Settings
from .sources import DATA_RULES, Sources

STEPS = 100
# Endings of the names in a config that do not bear on what an exported model's weights compute.
_INCIDENTAL = re.compile(
    r"(token_id|dtype|_path|architectures|_version|use_cache|pdrop|dropout|initializer_range|router_logits|loss_coef)$"
)


@dataclass(frozen=True)
class Layout:
    """The settings whose defaults depend on the machine or the model."""

    tp: int
    dp: int
    device: str
    dtype: str
    seq: int
    micro_batch: int
    micro_batches: int
    precision: str | None = None


def types_in_words(dtype: str, precision: str | None) -> str:
    return (
        dtype
        if precision is None or (dtype, precision) == ("bfloat16", "bf16")
        else f"{dtype} with {precision} matmuls"
    )


@dataclass(frozen=True)
class Job:
    settings: Settings
    layout: Layout
    config: Any
    weights: Path | None
    companions: dict[str, bytes]
    data: Corpus
    eval_data: Corpus | None
    data_rules: int
    census: Census
    steps: int
    last_sample: float  # where --epochs ends the run; otherwise infinite
    finished: bool  # A resumed run has nothing left to do.


def split_ranks(tp: int | None, dp: int | None) -> tuple[int, int]:
    if "RANK" not in os.environ:
        return tp or 1, dp or 1
    world = int(os.environ["WORLD_SIZE"])
    tp = tp or max(world // (dp or 1), 1)
    if tp * (dp := dp or max(world // tp, 1)) != world:
        raise ValueError(
            f"tp={tp} times dp={dp} is not the {world} ranks that {'srun' if started_by_srun() else 'torchrun'} started"
        )
    return tp, dp


def local_device(device: str | None, ranks: int, share_gpu: bool) -> str:
    return choose_device(device, int(os.environ.get("LOCAL_WORLD_SIZE", ranks)), share_gpu)


def sequence_length(seq: int | None, config: Any, device: str) -> int:
    positions = config.max_position_embeddings
    if (seq := seq or min(positions, 1024 if device == "cuda" else 128)) > positions:
        raise ValueError(f"--seq {seq} is more than this model's {positions} positions; use --seq <= {positions}")
    return seq


def lay_out(settings: Settings, config: Any) -> Layout:
    tp, dp = split_ranks(settings.tp, settings.dp)
    precision = None if settings.precision == "auto" else settings.precision
    model = outline(config, tp, precision=precision)  # Refuses one that cannot be cut or run so.
    if settings.router_aux_loss_coef and not model.has_experts:
        raise ValueError(f"--router-aux-loss-coef needs a model with experts, and {settings.model} has none")
    if settings.adapter:
        LoraSettings.of(settings.adapter, "--lora")
    if settings.dry_run:  # It plans for a machine that need not be this one.
        device: str = settings.device or "cuda"
    else:
        device = local_device(settings.device, tp * dp, settings.share_gpu)
    seq, own = sequence_length(settings.seq, config, device), -(-settings.batch // dp)
    micro = min(settings.micro_batch or own, own)
    dtype = settings.dtype or ("bfloat16" if device == "cuda" or precision == "bf16" else "float32")
    if precision == "bf16" and dtype != "bfloat16":
        raise ValueError(f"--precision bf16 contradicts --dtype {dtype}; give --dtype bfloat16, or --precision auto")
    return Layout(tp, dp, device, dtype, seq, micro, -(-own // micro), precision)


def _absolute(name: str) -> str:
    """So that a run resumes from any folder. Hub names and presets stay as they are."""
    return str(path.resolve()) if not is_preset(name) and (path := Path(name).expanduser()).exists() else name


def _check_same_model(manifest: Manifest, config: Any, lora: int | None) -> None:
    if (rank := (manifest.state.get("adapter") or {}).get("r")) != lora:
        had = f"--lora {rank}" if rank else "no --lora"
        raise ValueError(f"{manifest.folder} is of a run with {had}, and a resumed run keeps that; start a new run")
    saved, now = config_from_settings(manifest.state["config"]).to_dict(), config.to_dict()
    for name in sorted(saved.keys() & now.keys(), key=lambda name: (name != "model_type", name)):
        if saved[name] != now[name] and not _INCIDENTAL.search(name):
            difference = f"{name} is {saved[name]!r} there, and {now[name]!r} here"
            raise ValueError(f"--model differs from that of {manifest.folder}: {difference}; start a new run")


def _check_same_rows(manifest: Manifest, **now: int) -> None:
    for name, value in now.items():
        if manifest.state["extra"][name] != value:
            what = "--data, or its tokenizer or chat template," if name == "data" else f"--{name}"
            raise ValueError(f"{what} differs from that of {manifest.folder}, so its place in the data means nothing")


def _length(settings: Settings, rows: int, manifest: Manifest | None) -> tuple[int, float]:
    """The last step, and the number of samples at which the data ends."""
    step, samples = (manifest.state["extra"][name] for name in ("step", "samples")) if manifest else (0, 0)
    if settings.epochs is None:
        if (steps := settings.steps or STEPS) < step and manifest:
            raise ValueError(f"--steps {steps} is before step {step}, which {manifest.folder} has reached")
        return steps, math.inf
    if (last := max(round(settings.epochs * rows), 1)) < samples and manifest:
        raise ValueError(
            f"--epochs {settings.epochs:g} is less than the {samples / rows:.3g} that {manifest.folder} has made"
        )
    return step + -(-(last - samples) // settings.batch), last


def _settled(settings: Settings, layout: Layout, steps: int) -> Settings:
    """As they are saved: with the defaults that a resumed run must keep, and paths that hold from any folder."""
    rate = (
        (3e-3 if settings.model == "tiny" else 3e-4) if is_preset(settings.model) else 2e-4 if settings.lora else 5e-5
    )
    return replace(
        settings,
        model=_absolute(settings.model),
        tokenizer=settings.tokenizer and _absolute(settings.tokenizer),
        chat_template=settings.chat_template and _absolute(settings.chat_template),
        data=tuple(os.path.abspath(os.path.expanduser(name)) for name in settings.data),
        eval_data=tuple(os.path.abspath(os.path.expanduser(name)) for name in settings.eval_data),
        tp=layout.tp,
        seq=layout.seq,
        steps=steps if settings.epochs is None else None,
        lr=rate if settings.lr is None else settings.lr,
        warmup=steps // 10 if settings.warmup is None else settings.warmup,
    )


def prepare(settings: Settings) -> Job:
    folder, sources = RunFolder(settings.out), Sources(settings)
    folder.refuse_if_held()
    folder.check(settings)
    manifest = folder.last_checkpoint() if settings.resume else None
    layout, rules = lay_out(settings, sources.config), DATA_RULES
    if manifest:
        _check_same_model(manifest, sources.config, settings.lora)
        _check_same_rows(manifest, seed=settings.seed, seq=layout.seq)
        rules = manifest.state["extra"].get("data_rules", 1)
    data = sources.corpus(rules=rules)
    if manifest:
        _check_same_rows(manifest, data=data.fingerprint)
    (census := Census.of(Samples(data, layout.seq, None))).check("--data")
    if held_out := sources.corpus(held_out=True, rules=rules) if settings.eval_data else None:
        Census.of(Samples(held_out, layout.seq, None)).check("--eval-data")
    steps, last_sample = _length(settings, census.rows, manifest)
    at_end = manifest is not None and manifest.state["extra"]["step"] == steps
    return Job(
        settings=_settled(settings, layout, steps),
        layout=layout,
        companions=sources.companions(data.stops),
        config=sources.config,
        weights=None if manifest else sources.weights(),
        data=data,
        eval_data=held_out,
        data_rules=rules,
        census=census,
        steps=steps,
        last_sample=last_sample,
        finished=at_end and folder.finished(steps, evaluated=held_out is not None),
    )
