"""Everything about a run that can be settled, and refused, before any rank starts."""

import datetime
import math
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..cluster.slurm import started_by_srun
from ..cluster.start import choose_device
from ..data.census import Census, longest_example
from ..data.mixture import pack
from ..data.readers.hub_sets import is_on_hub
from ..data.tokens.corpus import Corpus
from ..models.configs import is_preset
from ..models.lora_settings import LoraSettings
from ..models.meta_model import meta_model
from .resuming import Position, check_same_run, position_in, trained_tokens
from .run_folder import RunFolder
from .settings import Settings
from .sources import Sources

DEMO_STEPS = 100  # with no --data
SEQ = {"cuda": 1024, "cpu": 128}  # unless an example needs more
SEQ_UNIT = 128
STEPS_FOR_EOS = (
    6  # In a shorter run, one step at the tokens' rate has the model write its EOS everywhere.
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
    tokenizer_files: dict[str, bytes]
    data: Corpus
    eval_data: Corpus | None
    census: Census
    trained_tokens: list[int]  # whose rows an adapter trains
    new_stop: bool  # whether one of them ends replies, and the model does not stop at it yet
    start: Position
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


def sequence_length(sources: Sources, device: str) -> int:
    """--seq, or by default a length that cuts no example. That reads the data, if the user has named any."""
    seq, positions = sources.settings.seq, sources.config.max_position_embeddings
    if seq and seq > positions:
        raise ValueError(
            f"--seq {seq} is more than this model's {positions} positions; use --seq <= {positions}"
        )
    if seq:
        return seq
    seq = SEQ[device]
    for flag, corpus in (
        ("--data", sources.settings.data and sources.data),
        ("--eval-data", sources.eval_data),
    ):
        longest = longest_example(corpus) if corpus else 0
        if longest > positions:
            raise ValueError(
                f"an example in {flag} has {longest:,} tokens, and this model has {positions:,} positions; "
                f"shorten it, or give --seq {positions} to cut the examples that are longer"
            )
        seq = max(seq, math.ceil(longest / SEQ_UNIT) * SEQ_UNIT)
    return min(seq, positions)


def lay_out(sources: Sources) -> Layout:
    settings, config = sources.settings, sources.config
    tp, dp = split_ranks(settings.tp, settings.dp)
    precision = None if settings.precision == "auto" else settings.precision
    model = meta_model(config, tp, precision=precision)  # Refuses one that cannot be cut or run so.
    if settings.router_aux_loss_coef and not model.decoder.has_experts:
        raise ValueError(
            f"--router-aux-loss-coef needs a model with experts, and {settings.model} has none"
        )
    if settings.adapter:
        LoraSettings.of(settings.adapter, "--lora")
    if settings.dry_run:  # It plans for a machine that need not be this one.
        device: str = settings.device or "cuda"
    else:
        device = local_device(settings.device, tp * dp, settings.share_gpu)
    own = -(-settings.batch // dp)
    micro = min(settings.micro_batch or own, own)
    dtype = settings.dtype or ("bfloat16" if device == "cuda" or precision == "bf16" else "float32")
    if precision == "bf16" and dtype != "bfloat16":
        raise ValueError(
            f"--precision bf16 contradicts --dtype {dtype}; give --dtype bfloat16, or --precision auto"
        )
    return Layout(
        tp, dp, device, dtype, sequence_length(sources, device), micro, -(-own // micro), precision
    )


def _absolute(name: str) -> str:
    """So that a run resumes from any folder. Hub names and presets stay as they are."""
    return (
        str(path.resolve())
        if not is_preset(name) and (path := Path(name).expanduser()).exists()
        else name
    )


def _length(settings: Settings, rows: int, start: Position) -> tuple[int, float]:
    """The last step, and the number of samples at which the data ends."""
    if settings.epochs is None:
        steps = settings.steps or DEMO_STEPS
        if steps < start.step:
            raise ValueError(
                f"--steps {steps} is before step {start.step}, which {settings.out} has reached"
            )
        return steps, math.inf
    last = max(round(settings.epochs * rows), 1)
    if last < start.samples and not start.moved:
        raise ValueError(
            f"--epochs {settings.epochs:g} is less than the {start.samples / rows:.3g} that {settings.out} has made"
        )
    return start.step + -(-max(last - start.samples, 0) // settings.batch), last


def _settled(sources: Sources, layout: Layout, steps: int) -> Settings:
    """As they are saved: with the defaults that a resumed run must keep, and names that hold from any folder."""
    settings = sources.settings
    rate = (
        (3e-3 if settings.model == "tiny" else 3e-4)
        if is_preset(settings.model)
        else 2e-4
        if settings.lora
        else 5e-5
    )

    def lasting(names: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(
            name if is_on_hub(name) else os.path.abspath(os.path.expanduser(name)) for name in names
        )

    return replace(
        settings,
        model=_absolute(settings.model),
        tokenizer=settings.tokenizer and _absolute(settings.tokenizer),
        chat_template=settings.chat_template and _absolute(settings.chat_template),
        template_date=sources.template_date.isoformat() if sources.template_date else None,
        data=lasting(sources.data_names),
        eval_data=lasting(sources.eval_names),
        tp=layout.tp,
        seq=layout.seq,
        steps=steps if settings.epochs is None else None,
        lr=rate if settings.lr is None else settings.lr,
        warmup=steps // 10 if settings.warmup is None else settings.warmup,
    )


def prepare(settings: Settings, today: datetime.date | None = None) -> Job:
    """`today` is for hosts that must agree on the date."""
    if settings.data and settings.steps is None and settings.epochs is None:
        settings = replace(settings, epochs=1.0)
    folder = RunFolder(settings.out)
    folder.refuse_if_held()
    folder.check(settings)
    manifest = folder.last_checkpoint() if settings.resume else None
    sources = Sources(settings, today, teaches_stops=not manifest or bool(trained_tokens(manifest)))
    if manifest:
        check_same_run(manifest, settings, sources.config)
    layout = lay_out(sources)
    census = Census.of(pack(sources.data, layout.seq, None))
    census.check("--data")
    if sources.eval_data:
        Census.of(pack(sources.eval_data, layout.seq, None)).check("--eval-data")
    start = (
        position_in(manifest, sources.data, layout.seq, census.rows, folder)
        if manifest
        else Position()
    )
    steps, last_sample = _length(settings, census.rows, start)
    new_stop = sources.has_new_stop()  # before `files_for_export` adds it to the config
    tokens = sources.data.control_tokens
    if new_stop and steps >= STEPS_FOR_EOS:
        tokens = sorted({*tokens, *sources.own_stops[:1]})
    return Job(
        settings=_settled(sources, layout, steps),
        layout=layout,
        tokenizer_files=sources.files_for_export(sources.data.stops),
        config=sources.config,
        weights=None if manifest else sources.weights(),
        data=sources.data,
        eval_data=sources.eval_data,
        census=census,
        trained_tokens=trained_tokens(manifest) if manifest else tokens,
        new_stop=new_stop,
        start=start,
        steps=steps,
        last_sample=last_sample,
        finished=start.step == steps
        and folder.finished(steps, evaluated=sources.eval_data is not None),
    )
