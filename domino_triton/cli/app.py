"""The commands and their flags. Heavy imports wait until a command runs."""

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

OF_THE_DATA = (
    *("model", "revision", "token", "tokenizer", "chat_template", "template_date"),
    *("data", "data_weights", "text_column", "eval_data", "seq", "lora", "device"),
)
LISTS = ("--data", "--data-weights", "--eval-data")
Dtype = Literal["float32", "bfloat16", "float16"]
Tp = Annotated[
    int | None,
    typer.Option(min=1, help="Tensor-parallel ranks. By default 2, or all of the launcher's."),
]
Chunks = Annotated[
    int | None,
    typer.Option(min=1, help="Pins the plan to this many chunks. By default it is tuned."),
]
Layers = Annotated[int | None, typer.Option(min=1, help="Keep only the model's first layers.")]
Batch = Annotated[int, typer.Option(min=1, help="Sequences.")]
Seq = Annotated[int, typer.Option(min=2, help="Tokens in a sequence, up to the model's limit.")]
Device = Annotated[
    Literal["cpu", "cuda"] | None, typer.Option(help="By default cuda where there is a GPU.")
]
ShareGpu = Annotated[
    bool, typer.Option("--share-gpu", help="Let ranks share a card where there are too few.")
]


def _start_early(module: str, ranks: int) -> None:
    join_step()
    if ranks > 1 and "RANK" not in os.environ:
        preload(f"domino_triton.{module}", "transformers.models.auto.configuration_auto")


def _version(wanted: bool) -> None:
    if wanted:
        print(f"domino-triton {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Tensor-parallel training that hides its collectives."""


@app.command()
@with_settings(FIELDS)
def train(settings: Settings) -> None:
    """Train or fine-tune a model. With no flags, a tiny byte-level one on Python's own source."""
    _start_early("run.loop", 1 if settings.dry_run else (settings.tp or 1) * (settings.dp or 1))
    from ..cluster.rendezvous import several_hosts
    from ..run import across_hosts, estimate, job, loop, sources, trackers

    first = (
        os.environ.get("RANK", "0") == "0"
    )  # Under a launcher every rank comes this way, and would say the same.
    if settings.dry_run:
        named = sources.Sources(settings)
        layout = job.lay_out(named)
        tokens = (
            named.data.control_tokens
            if settings.lora and settings.data and not settings.seq
            else []
        )
        shown = estimate.describe(
            named.config, layout, settings.recompute, settings.adapter, tokens
        )
        if first:
            print(shown)
        return
    trackers.check_trackers(settings, connect=first)
    with nullcontext() if first else warnings.catch_warnings(action="ignore"):
        prepared = (across_hosts.prepare_together if several_hosts() else job.prepare)(settings)
    if prepared.finished:
        if first:
            advice = "to go on, give more --steps or --epochs"
            print(one_line(f"{settings.out} has finished, at step {prepared.steps}; {advice}"))
        return
    raise typer.Exit(launch(loop.train, [prepared], prepared.layout.tp * prepared.layout.dp))


@app.command()
@with_settings(OF_THE_DATA)
def data(
    settings: Settings, show: Annotated[int, typer.Option(min=0, help="Documents to show.")] = 2
) -> None:
    """Count what train would learn of the data, and show examples with the learnt part marked."""
    from .data import show_data

    show_data(settings, show)


@app.command()
def overlap(
    model: Annotated[
        str, typer.Option(help="A preset, a folder or a hub name. Only its shapes are used.")
    ] = "tiny",
    tp: Tp = None,
    chunks: Chunks = None,
    link: Annotated[
        str | None, typer.Option(help="Emulate a link: a preset's name or a fitted file.")
    ] = None,
    layers: Layers = None,
    batch: Batch = 8,
    seq: Seq = 256,
    device: Device = None,
    share_gpu: ShareGpu = False,
    out: Annotated[
        Path, typer.Option(help="Gets overlap.json, timeline.png and trace.json.")
    ] = Path("overlap"),
) -> None:
    """Measure and draw how much communication a forward and backward pass hides."""
    _start_early("cli.overlap", tp or 2)
    from .overlap import show_overlap
    from .trial import Trial

    raise typer.Exit(
        show_overlap(Trial.of(model, tp, chunks, layers, batch, seq), link, device, share_gpu, out)
    )


@app.command()
def verify(
    model: Annotated[str, typer.Argument(help="A hub name, a folder or a preset.")],
    tp: Tp = None,
    chunks: Chunks = None,
    layers: Layers = None,
    batch: Batch = 2,
    seq: Seq = 64,
    dtype: Annotated[
        Dtype, typer.Option(help="Of our model. The reference is always fp32.")
    ] = "float32",
    recompute: Annotated[
        Literal["off", "regather", "sublayers"], typer.Option(help="As in train.")
    ] = "off",
    precision: Annotated[
        Literal["auto", "bf16", "fp8"], typer.Option(help="As in train.")
    ] = "auto",
    device: Device = None,
    share_gpu: ShareGpu = False,
) -> None:
    """Compare our loss and gradients with transformers'. Exits with 1 if they differ."""
    _start_early("cli.verify", tp or 2)
    from ..run.job import local_device
    from .trial import Trial
    from .verify import compare

    trial = Trial.of(model, tp, chunks, layers, batch, seq, precision)
    raise typer.Exit(
        launch(
            compare,
            [trial, dtype, recompute, local_device(device, trial.tp, share_gpu), share_gpu],
            trial.tp,
        )
    )


@app.command()
def doctor(
    tp: Annotated[
        int | None,
        typer.Option(
            min=1,
            help="Tensor-parallel ranks. By default all: the launcher's, or one for each GPU.",
        ),
    ] = None,
    device: Device = None,
    share_gpu: ShareGpu = False,
    timeout: Annotated[
        int, typer.Option(min=1, max=86400, help="Seconds before a check counts as hung.")
    ] = 120,
) -> None:
    """Check these machines, and print a report fit to paste into a bug. Start it as you would train."""
    _start_early("cli.doctor.visit", tp or 2)
    from ..run.job import local_device, split_ranks
    from .doctor.visit import examine, own_ranks

    tp = split_ranks(tp if "RANK" in os.environ else tp or own_ranks(device), None)[0]
    raise typer.Exit(
        launch(examine, [tp, local_device(device, tp, share_gpu), share_gpu, timeout], tp)
    )


@app.command()
def export(
    run: Annotated[Path, typer.Argument(help="A run's folder, or a checkpoint.")],
    folder: Annotated[
        Path, typer.Argument(help="A new or empty folder, or an export of that checkpoint.")
    ],
    dtype: Annotated[Dtype, typer.Option(help="Of the weights written.")] = "float32",
) -> None:
    """Turn the newest checkpoint into a folder that transformers loads, with any adapter merged in."""
    import torch

    from ..training.unpack import export_checkpoint

    print(one_line(f"wrote {folder} from {export_checkpoint(run, folder, getattr(torch, dtype))}"))


def spread_paths(arguments: list[str]) -> list[str]:
    """`--data a b` as `--data a --data b`, so that a shell's wildcards work."""
    spread, flag = list[str](), None
    for argument in arguments:
        if argument.startswith("-"):
            flag = name if (name := argument.partition("=")[0]) in LISTS else None
        elif flag and spread[-1] != flag:
            spread.append(flag)
        spread.append(argument)
    return spread


def main() -> None:
    plain_warnings()
    try:
        app(spread_paths(sys.argv[1:]), "domino-triton")
    except EXPECTED as error:
        print_error(error)
        sys.exit(1)
