"""Everything about a run that can be settled, and refused, before any rank starts."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..data.corpus import Corpus, prepare_corpus
from ..data.tokens import byte_tokenizer_files
from ..models.configs import is_preset, load_config
from ..models.hub import COMPANIONS, WEIGHTS, fetch, read_companions
from ..models.loading import weight_files
from ..models.outline import outline
from ..nn.ranks import choose_device
from .run_folder import RunFolder
from .settings import Settings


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


@dataclass(frozen=True)
class Job:
    settings: Settings
    layout: Layout
    config: Any
    weights: Path | None
    companions: dict[str, bytes]
    data: Corpus
    eval_data: Corpus | None


def split_ranks(tp: int | None, dp: int | None) -> tuple[int, int]:
    if "RANK" not in os.environ:
        return tp or 1, dp or 1
    world = int(os.environ["WORLD_SIZE"])
    tp = tp or max(world // (dp or 1), 1)
    if tp * (dp := dp or max(world // tp, 1)) != world:
        raise ValueError(f"tp={tp} times dp={dp} is not the {world} ranks that torchrun started")
    return tp, dp


def local_device(device: str | None, ranks: int, share_gpu: bool) -> str:
    return choose_device(device, int(os.environ.get("LOCAL_WORLD_SIZE", ranks)), share_gpu)


def lay_out(settings: Settings, config: Any) -> Layout:
    tp, dp = split_ranks(settings.tp, settings.dp)
    outline(config, tp)  # Refuses a model that cannot be cut so.
    if settings.dry_run:  # It plans for a machine that need not be this one.
        device = settings.device or "cuda"
    else:
        device = local_device(settings.device, tp * dp, settings.share_gpu)
    positions = config.max_position_embeddings
    if (seq := settings.seq or min(positions, 1024 if device == "cuda" else 128)) > positions:
        raise ValueError(f"--seq {seq} is more than this model's {positions} positions; use --seq <= {positions}")
    own = -(-settings.batch // dp)
    micro = min(settings.micro_batch or own, own)
    dtype = settings.dtype or ("bfloat16" if device == "cuda" else "float32")
    return Layout(tp, dp, device, dtype, seq, micro, -(-own // micro))


def _absolute(name: str) -> str:
    """So that a run resumes from any folder. Hub names and presets stay as they are."""
    return str(path.resolve()) if not is_preset(name) and (path := Path(name).expanduser()).exists() else name


def prepare(settings: Settings) -> Job:
    folder, preset = RunFolder(settings.out), is_preset(settings.model)
    folder.check(settings)
    manifest = folder.last_checkpoint() if settings.resume else None
    config = load_config(settings.model)
    layout = lay_out(settings, config)
    source = settings.tokenizer or (None if preset else settings.model)
    companions = read_companions(fetch(source, list(COMPANIONS))) if source else byte_tokenizer_files()
    data = prepare_corpus(settings.data, companions, config.vocab_size)
    held_out = prepare_corpus(settings.eval_data, companions, config.vocab_size) if settings.eval_data else None
    weights = None if preset or manifest else fetch(settings.model, list(WEIGHTS))
    if weights:
        weight_files(weights)
    if manifest:
        place = manifest.state["extra"]
        for name, now in ("seed", settings.seed), ("seq", layout.seq), ("data", data.fingerprint):
            if place[name] != now:
                raise ValueError(
                    f"--{name} differs from that of {manifest.folder}, so its place in the data means nothing"
                )
        if place["step"] > settings.steps:
            raise ValueError(
                f"--steps {settings.steps} is before step {place['step']}, which {manifest.folder} has reached"
            )
    rate = (3e-3 if settings.model == "tiny" else 3e-4) if preset else 5e-5
    settled = replace(
        settings,
        model=_absolute(settings.model),
        tokenizer=settings.tokenizer and _absolute(settings.tokenizer),
        data=tuple(os.path.abspath(os.path.expanduser(name)) for name in settings.data),
        eval_data=tuple(os.path.abspath(os.path.expanduser(name)) for name in settings.eval_data),
        tp=layout.tp,
        seq=layout.seq,
        lr=rate if settings.lr is None else settings.lr,
        warmup=settings.steps // 10 if settings.warmup is None else settings.warmup,
    )
    return Job(settled, layout, config, weights, companions, data, held_out)
