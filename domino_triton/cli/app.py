"""The commands and their flags. Heavy imports wait until a command runs."""

import inspect
import os
import sys
import typing
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from .. import __version__
from ..training.settings import Settings, combine, plain_type
from .launch import launch, preload
from .messages import EXPECTED, complain, plain_warnings

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)

Dtype = Literal["float32", "bfloat16", "float16"]
Tp = Annotated[int | None, typer.Option(min=1, help="Tensor-parallel ranks. By default 2, or all of torchrun's.")]
Chunks = Annotated[int | None, typer.Option(min=1, help="Pins the plan to this many chunks. By default it is tuned.")]
Layers = Annotated[int | None, typer.Option(min=1, help="Keep only the model's first layers.")]
Batch = Annotated[int, typer.Option(min=1, help="Sequences.")]
Seq = Annotated[int, typer.Option(min=2, help="Tokens in a sequence, up to the model's limit.")]
Device = Annotated[Literal["cpu", "cuda"] | None, typer.Option(help="By default cuda where there is a GPU.")]
ShareGpu = Annotated[bool, typer.Option("--share-gpu", help="Let ranks share a card where there are too few.")]


def _start_early(module: str, ranks: int) -> None:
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


def train(config: Path | None = None, **flags: Any) -> None:
    """Train or fine-tune a model. With no flags, a tiny byte-level one on Python's own source."""
    given = {name: tuple(v) if isinstance(v, list) else v for name, v in flags.items() if v not in (None, [])}
    settings = combine(given, config)
    _start_early("training.loop", 1 if settings.dry_run else (settings.tp or 1) * (settings.dp or 1))
    from ..models.configs import load_config
    from ..training import estimate, job, journal, loop

    if settings.dry_run:
        model = load_config(settings.model)
        print(estimate.describe(model, job.lay_out(settings, model), settings.recompute))
        return
    if settings.tensorboard:
        journal.require_tensorboard()
    prepared = job.prepare(settings)
    raise typer.Exit(launch(loop.train, [prepared], prepared.layout.tp * prepared.layout.dp))


def _flags_of_settings() -> inspect.Signature:
    """Every flag defaults to None, so that one which was not given yields to the TOML file."""
    options: dict[str, Any] = {
        "config": Annotated[Path | None, typer.Option(help="A TOML file of these settings. Flags win.")]
    }
    for each in fields(Settings):
        kind, text, flag = plain_type(each.name), each.metadata["help"], "--" + each.name.replace("_", "-")
        text += "" if each.default in (None, ()) or kind is bool else f" By default {each.default}."
        names = [f"{flag}/--no-{flag[2:]}" if each.metadata["saved"] else flag] if kind is bool else [flag]
        several = typing.get_origin(kind) is tuple
        option = typer.Option(
            *names, help=text, metavar="PATH..." if several else "|".join(each.metadata["choices"]) or None
        )
        options[each.name] = Annotated[(list[str] if several else kind) | None, option]
    train.__annotations__ = options
    kind = inspect.Parameter.KEYWORD_ONLY
    return inspect.Signature([inspect.Parameter(name, kind, default=None, annotation=a) for name, a in options.items()])


vars(train)["__signature__"] = _flags_of_settings()
app.command()(train)


@app.command()
def overlap(
    model: Annotated[str, typer.Option(help="A preset, a folder or a hub name. Only its shapes are used.")] = "tiny",
    tp: Tp = None,
    chunks: Chunks = None,
    link: Annotated[str | None, typer.Option(help="Emulate a link: a preset's name or a fitted file.")] = None,
    layers: Layers = None,
    batch: Batch = 8,
    seq: Seq = 256,
    device: Device = None,
    share_gpu: ShareGpu = False,
    out: Annotated[Path, typer.Option(help="Gets overlap.json, timeline.png and trace.json.")] = Path("overlap"),
) -> None:
    """Measure and draw how much communication a forward and backward pass hides."""
    _start_early("cli.overlap", tp or 2)
    from .overlap import show_overlap
    from .trial import Trial

    raise typer.Exit(show_overlap(Trial.of(model, tp, chunks, layers, batch, seq), link, device, share_gpu, out))


@app.command()
def verify(
    model: Annotated[str, typer.Argument(help="A hub name, a folder or a preset.")],
    tp: Tp = None,
    chunks: Chunks = None,
    layers: Layers = None,
    batch: Batch = 2,
    seq: Seq = 64,
    dtype: Annotated[Dtype, typer.Option(help="Of our model. The reference is always fp32.")] = "float32",
    recompute: Annotated[Literal["off", "regather", "sublayers"], typer.Option(help="As in train.")] = "off",
    device: Device = None,
    share_gpu: ShareGpu = False,
) -> None:
    """Compare our loss and gradients with transformers'. Exits with 1 if they differ."""
    _start_early("cli.verify", tp or 2)
    from ..training.job import local_device
    from .trial import Trial
    from .verify import compare

    trial = Trial.of(model, tp, chunks, layers, batch, seq)
    raise typer.Exit(
        launch(compare, [trial, dtype, recompute, local_device(device, trial.tp, share_gpu), share_gpu], trial.tp)
    )


@app.command()
def export(
    run: Annotated[Path, typer.Argument(help="A run's folder, or a checkpoint.")],
    folder: Annotated[Path, typer.Argument(help="A new or empty folder.")],
    dtype: Annotated[Dtype, typer.Option(help="Of the weights written.")] = "float32",
) -> None:
    """Turn the newest checkpoint into a folder that transformers loads."""
    if folder.exists() and any(folder.iterdir()):
        raise ValueError(f"{folder} is not empty; export to a new folder")
    import torch

    from ..training.unpack import export_checkpoint

    print(f"wrote {folder} from {export_checkpoint(run, folder, getattr(torch, dtype))}")


def spread_paths(arguments: list[str]) -> list[str]:
    """`--data a b` as `--data a --data b`, so that a shell's wildcards work."""
    spread, flag = list[str](), None
    for argument in arguments:
        if argument.startswith("-"):
            flag = name if (name := argument.partition("=")[0]) in ("--data", "--eval-data") else None
        elif flag and spread[-1] != flag:
            spread.append(flag)
        spread.append(argument)
    return spread


def main() -> None:
    plain_warnings()
    try:
        app(spread_paths(sys.argv[1:]), "domino-triton")
    except EXPECTED as error:
        complain(error)
        sys.exit(1)
