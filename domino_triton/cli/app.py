"""The commands and their flags. Heavy imports wait until a command runs.

The exit status is:

    0        Success.
    1        An error, such as a refused value or file. Also a `verify` or `doctor` that failed.
    2        A command line that does not parse.
    128 + N  Signal N stopped the run, or killed a rank.
"""

import os
import sys
import warnings
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, Literal

import typer

from .. import __version__
from ..cluster.slurm import join_step
from ..messages import EXPECTED, one_line, plain_warnings, print_error
from ..run.settings import FIELDS, Settings
from .flags import with_settings
from .launch import launch, preload

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

# Those of train's settings that `data` takes too.
DATA_SETTINGS = (
    "model",
    "revision",
    "token",
    "set",
    "tokenizer",
    "chat_template",
    "template_date",
    "data",
    "data_weights",
    "text_column",
    "eval_data",
    "objective",
    "seq",
    "lora",
    "device",
)
# Those that `fit` takes.
FIT_SETTINGS = (
    *DATA_SETTINGS[:-1],
    "quantize",
    "tp",
    "dp",
    "batch",
    "micro_batch",
    "optimizer",
    "dtype",
    "precision",
    "recompute",
    "offload",
    "shard_weights",
    "partial_sums",
    "whole_experts",
    "chunks",
    "graph",
    "card_memory",
    "host_memory",
)
LIST_FLAGS = ("--data", "--data-weights", "--eval-data")

Dtype = Literal["float32", "bfloat16", "float16"]
TpFlag = Annotated[
    int | None,
    typer.Option(min=1, help="Tensor-parallel ranks. By default 2, or all of the launcher's."),
]
ChunksFlag = Annotated[
    int | None,
    typer.Option(min=1, help="Pins the plan to this many chunks. By default it is tuned."),
]
LayersFlag = Annotated[int | None, typer.Option(min=1, help="Keep only the model's first layers.")]
BatchFlag = Annotated[int, typer.Option(min=1, help="Sequences.")]
SeqFlag = Annotated[int, typer.Option(min=2, help="Tokens in a sequence, up to the model's limit.")]
SetFlag = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="NAME=VALUE", help="Override a field of the model's config."),
]
OffloadFlag = Annotated[
    Literal["off", "activations"],
    typer.Option(help="Whether saved activations wait in the host's memory."),
]
PartialSumsFlag = Annotated[Literal["exact", "fp8"], typer.Option(help="As in train.")]
QuantizeFlag = Annotated[Literal["nf4"] | None, typer.Option(help="Keep the layers in 4 bits.")]
DeviceFlag = Annotated[
    Literal["cpu", "cuda"] | None,
    typer.Option(help="By default cuda where there is a GPU."),
]
ShareGpuFlag = Annotated[
    bool,
    typer.Option("--share-gpu", help="Let ranks share a card where there are too few."),
]


def _start_early(module: str, ranks: int) -> None:
    """Joins any job of srun's. Without a launcher, it has the ranks' imports begin now."""
    join_step()
    if ranks > 1 and "RANK" not in os.environ:
        preload(f"domino_triton.{module}", "transformers.models.auto.configuration_auto")


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"domino-triton {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option(
            "--version",
            callback=_print_version,
            is_eager=True,
            help="Print the version.",
        ),
    ] = False,
) -> None:
    """Tensor-parallel training that hides its collectives."""


@app.command()
@with_settings(FIELDS)
def train(settings: Settings) -> None:
    """Train or fine-tune a model. With no flags, a tiny byte-level one on Python's own source."""
    ranks = 1 if settings.dry_run else (settings.tp or 1) * (settings.dp or 1)
    _start_early("run.loop", ranks)
    from ..cluster.rendezvous import several_hosts
    from ..run import across_hosts, job, loop, trackers
    from ..run.dry_run import dry_run
    from ..run.machine import machine_for
    from ..run.sources import RunSources

    # Under a launcher every rank comes this way, and would say the same.
    is_first = os.environ.get("RANK", "0") == "0"
    machine = machine_for(settings)
    if settings.dry_run:
        description = dry_run(RunSources(settings), machine)
        if is_first:
            print(description)
        return

    trackers.check_trackers(settings, connect=is_first)
    prepare = across_hosts.prepare_together if several_hosts() else job.prepare
    with nullcontext() if is_first else warnings.catch_warnings(action="ignore"):
        prepared = prepare(settings, machine)
    if prepared.finished:
        if is_first:
            advice = "to go on, give more --steps or --epochs"
            print(one_line(f"{settings.out} has finished, at step {prepared.steps}; {advice}"))
        return
    if prepared.layout.ranks > ranks:  # The split has been chosen only now.
        _start_early("run.loop", prepared.layout.ranks)
    raise typer.Exit(launch(loop.train, [prepared], prepared.layout.ranks))


@app.command()
@with_settings(FIT_SETTINGS)
def fit(
    settings: Settings,
    cards: Annotated[
        int | None,
        typer.Option(min=1, max=2**16, help="How many there are. By default, this machine's."),
    ] = None,
    link: Annotated[
        str | None,
        typer.Option(help="Between a host's cards: a preset's name, such as pcie, or a file."),
    ] = None,
    tflops: Annotated[
        float | None,
        typer.Option(min=1, max=10**6, help="What a card's matmuls reach, for the times."),
    ] = None,
    show: Annotated[int, typer.Option(min=1, help="Layouts to list.")] = 5,
) -> None:
    """List the layouts that fit some cards, fastest first, and print the command for the best."""
    from .fit import show_layouts

    raise typer.Exit(show_layouts(settings, cards, link, tflops, show))


@app.command()
@with_settings(DATA_SETTINGS)
def data(
    settings: Settings,
    show: Annotated[int, typer.Option(min=0, help="Documents to show.")] = 2,
) -> None:
    """Count what train would use of the data, and show examples with the trained part marked."""
    from .data import show_data

    show_data(settings, show)


@app.command()
def overlap(
    model: Annotated[
        str,
        typer.Option(help="A preset, a folder or a hub name. Only its shapes are used."),
    ] = "tiny",
    tp: TpFlag = None,
    chunks: ChunksFlag = None,
    link: Annotated[
        str | None,
        typer.Option(help="Emulate a link: a preset's name or a fitted file."),
    ] = None,
    layers: LayersFlag = None,
    batch: BatchFlag = 8,
    seq: SeqFlag = 256,
    assignments: SetFlag = None,
    offload: OffloadFlag = "off",
    partial_sums: PartialSumsFlag = "exact",
    quantize: QuantizeFlag = None,
    lora: Annotated[
        int | None,
        typer.Option(min=1, max=2**16, help="Train only a LoRA adapter of this rank."),
    ] = None,
    device: DeviceFlag = None,
    share_gpu: ShareGpuFlag = False,
    out: Annotated[
        Path,
        typer.Option(help="Gets overlap.json, timeline.png and trace.json."),
    ] = Path("overlap"),
) -> None:
    """Measure and draw how much communication a forward and backward pass hides."""
    _start_early("cli.overlap", tp or 2)
    from .overlap import show_overlap
    from .trial import Trial

    trial = Trial.of(
        model,
        tp,
        chunks,
        layers,
        batch,
        seq,
        assignments=assignments or (),
        offload=offload,
        partial_sums=partial_sums,
        quantize=quantize,
    )
    raise typer.Exit(show_overlap(trial, link, device, share_gpu, out, lora))


@app.command()
def verify(
    model: Annotated[str, typer.Argument(help="A hub name, a folder or a preset.")],
    tp: TpFlag = None,
    chunks: ChunksFlag = None,
    layers: LayersFlag = None,
    batch: BatchFlag = 2,
    seq: SeqFlag = 64,
    dtype: Annotated[
        Dtype,
        typer.Option(help="Of our model. The reference is always fp32."),
    ] = "float32",
    recompute: Annotated[
        Literal["off", "regather", "sublayers"],
        typer.Option(help="As in train."),
    ] = "off",
    precision: Annotated[
        Literal["auto", "bf16", "fp8"],
        typer.Option(help="As in train."),
    ] = "auto",
    assignments: SetFlag = None,
    offload: OffloadFlag = "off",
    partial_sums: PartialSumsFlag = "exact",
    quantize: QuantizeFlag = None,
    device: DeviceFlag = None,
    share_gpu: ShareGpuFlag = False,
) -> None:
    """Compare our loss and gradients with transformers'. Exits with 1 if they differ."""
    _start_early("cli.verify", tp or 2)
    from ..run.job import local_device
    from .trial import Trial
    from .verify import compare

    trial = Trial.of(
        model,
        tp,
        chunks,
        layers,
        batch,
        seq,
        precision,
        assignments=assignments or (),
        offload=offload,
        partial_sums=partial_sums,
        quantize=quantize,
    )
    chosen_device = local_device(device, trial.tp, share_gpu)
    status = launch(compare, [trial, dtype, recompute, chosen_device, share_gpu], trial.tp)
    raise typer.Exit(status)


@app.command()
def doctor(
    tp: Annotated[
        int | None,
        typer.Option(
            min=1,
            help="Tensor-parallel ranks. By default all: the launcher's, or one for each GPU.",
        ),
    ] = None,
    device: DeviceFlag = None,
    share_gpu: ShareGpuFlag = False,
    timeout: Annotated[
        int,
        typer.Option(min=1, max=86400, help="Seconds before a check counts as hung."),
    ] = 120,
) -> None:
    """Check these machines, and print a report fit to paste into a bug.

    Start it as you would train.
    """
    _start_early("cli.doctor.checkup", tp or 2)
    from ..run.job import local_device, split_ranks
    from .doctor.checkup import default_ranks, examine

    if tp is None and "RANK" not in os.environ:
        tp = default_ranks(device)
    tp, _ = split_ranks(tp, None)
    chosen_device = local_device(device, tp, share_gpu)
    raise typer.Exit(launch(examine, [tp, chosen_device, share_gpu, timeout], tp))


@app.command()
def export(
    run: Annotated[Path, typer.Argument(help="A run's folder, or a checkpoint.")],
    folder: Annotated[
        Path,
        typer.Argument(help="A new or empty folder, or an export of that checkpoint."),
    ],
    dtype: Annotated[Dtype, typer.Option(help="Of the weights written.")] = "float32",
) -> None:
    """Turn the newest checkpoint into a folder that transformers loads, with any adapter merged."""
    import torch

    from ..training.unpack import export_checkpoint

    checkpoint = export_checkpoint(run, folder, getattr(torch, dtype))
    print(one_line(f"wrote {folder} from {checkpoint}"))


def spread_paths(arguments: list[str]) -> list[str]:
    """Rewrites `--data a b` as `--data a --data b`, so that a shell's wildcards work."""
    rewritten: list[str] = []
    list_flag = None  # the one whose values these are
    for argument in arguments:
        if argument.startswith("-"):
            name = argument.partition("=")[0]
            list_flag = name if name in LIST_FLAGS else None
        elif list_flag and rewritten[-1] != list_flag:
            rewritten.append(list_flag)
        rewritten.append(argument)
    return rewritten


def main() -> None:
    plain_warnings()
    try:
        app(spread_paths(sys.argv[1:]), "domino-triton")
    except EXPECTED as error:
        print_error(error)
        sys.exit(1)
