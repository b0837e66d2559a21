"""Which files in a folder a run wrote. Nothing else is ever deleted or written over."""

import os
import tomllib
from contextlib import suppress
from pathlib import Path

from ..folders import cache_folder
from ..models.hub import ADAPTER, CONFIG, WEIGHTS, is_tokenizer_file, tokenizer_file_names
from ..models.model_folder import Contents
from ..models.replacing import names_in, replacing
from ..profiling.report import FILES as OVERLAP_FILES
from ..training.manifest import Manifest, saves_in, strangers_in
from .settings import SAVED

HAS_SAVED = ".domino-triton.saved"  # says that the run has had a checkpoint
# The folders of logs, each with the patterns of what its writer puts there.
LOGS = {
    "overlap": OVERLAP_FILES,
    "tensorboard": ("events.out.tfevents.*",),
    "wandb": (
        "run-*",
        "offline-run-*",
        "latest-run",
        "debug*.log",
    ),  # The first covers run-id.txt too.
    "mlflow": ("mlflow.db*", "run-id.txt"),
}
NAMES = (SAVED, "metrics.jsonl", "checkpoints", "model", *LOGS, "loss.png")
# A run writes out every setting. A file of that name written by hand has not all of these.
_ALWAYS_SAVED = {
    "version",
    "model",
    "batch",
    "weight_decay",
    "recompute",
    "graph",
    "keep",
    "share_gpu",
    "timeout",
}


def is_run(folder: Path) -> bool:
    with suppress(OSError, ValueError), (folder / SAVED).open(encoding="utf-8-sig") as file:
        return tomllib.loads(file.read()).keys() >= _ALWAYS_SAVED
    return False


def is_no_data(path: Path) -> bool:
    """What may lie inside a folder of data: a run's own files, a model or an adapter, and the cache folder."""
    if path.name in NAMES and is_run(path.parent):
        return True
    model = (path / "config.json").is_file() and any(
        (path / name).is_file() for name in WEIGHTS[:2]
    )
    return (
        model
        or all((path / name).is_file() for name in ADAPTER)
        or (path.is_dir() and path.resolve() == cache_folder().resolve())
    )


def taken(folder: Path) -> list[Path]:
    """The names that a run uses, and at which something lies."""
    paths = (folder / name for name in NAMES)
    return [
        path
        for path in paths
        if (any(path.iterdir()) if path.is_dir() else path.exists() or path.is_symlink())
    ]


def _saved_by_a_run(save: Path) -> bool:
    with suppress(OSError, ValueError):  # One that is damaged has only its files' names to go by.
        return isinstance(extra := Manifest.read(save).state["extra"], dict) and "samples" in extra
    return True


def in_the_way(run: Path, overwriting: bool) -> list[Path]:
    """What someone else has put in a run's folder, and the run would write over or take for its own."""
    model = run / "model"
    names = tokenizer_file_names(model, (CONFIG, *WEIGHTS, *ADAPTER)) + tokenizer_file_names(model)
    contents = Contents.of(model)
    # An earlier release that was killed in its export may have left the small files without the weights.
    ours = contents.are_ours() or (not contents.weights() and any(model.glob(".writing-*")))
    found = [] if ours else [model / name for name in names]
    found += [run / name for name in ("model", "checkpoints") if (run / name).is_file()]
    for save in saves_in(run / "checkpoints") if overwriting else ():
        found += strangers_in(save) if _saved_by_a_run(save) else [save]
    return found


def _export_names(run: Path) -> list[str]:
    """The files that the run's export put in model/."""
    contents = Contents.of(run / "model")
    if contents.records():
        tokenizer_files = list(contents.recorded_tokenizer_files())
    else:
        tokenizer_files = tokenizer_file_names(run / "model")
        with suppress(
            OSError, ValueError
        ):  # An earlier release's export got those that its checkpoint lists.
            tokenizer_files = list(
                filter(is_tokenizer_file, Manifest.read(run / "checkpoints").files)
            )
    return [CONFIG, *contents.model, *contents.adapter, *tokenizer_files]


def replace_run(run: Path, files: dict[str, bytes]) -> None:
    """Removes all that the run wrote and writes the first `files` of a new one, as one step."""
    paths = [
        path
        for name, patterns in LOGS.items()
        for pattern in patterns
        for path in (run / name).glob(pattern)
    ]
    paths += [
        *saves_in(run / "checkpoints"),
        *run.glob("checkpoints/.save-*"),
        *run.glob("model/.writing-*"),
    ]
    with replacing(run) as replacement:
        replacement.outdated.update(
            ("loss.png", HAS_SAVED), (f"model/{name}" for name in _export_names(run))
        )
        for path in paths:
            name = path.relative_to(run).as_posix()
            replacement.outdated.update([name], (f"{name}/{inner}" for inner in names_in(path)))
        for name, data in files.items():
            replacement.write(name, data)
    emptied = [
        Path(top)
        for path in paths
        if not path.is_symlink()
        for top, _, _ in os.walk(path, topdown=False)
    ]
    for folder in *emptied, *(run / name for name in ("model", "checkpoints", *LOGS)):
        with suppress(OSError):  # It stays if it is a link, or holds someone else's files.
            folder.rmdir()
