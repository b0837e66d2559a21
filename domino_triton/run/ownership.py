"""Which files in a folder a run wrote. Nothing else is ever deleted or written over."""

import os
import tomllib
from contextlib import suppress
from pathlib import Path

from ..folders import cache_folder
from ..models.files.hub import ADAPTER, CONFIG, WEIGHTS, is_tokenizer_file, tokenizer_file_names
from ..models.files.model_folder import FolderContents
from ..models.files.replacing import names_in, replacing
from ..profiling.report import FILES as OVERLAP_FILES
from ..training.manifest import Manifest, foreign_files_in, saves_in
from .settings import SETTINGS_FILE

HAS_SAVED = ".domino-triton.saved"  # This file says that the run has had a checkpoint.
# The folders of logs, each with the patterns of what its writer puts there.
LOGS = {
    "overlap": OVERLAP_FILES,
    "tensorboard": ("events.out.tfevents.*",),
    "wandb": ("run-*", "offline-run-*", "latest-run", "debug*.log"),  # run-* has run-id.txt too.
    "mlflow": ("mlflow.db*", "run-id.txt"),
}
RUN_FILES = (SETTINGS_FILE, "metrics.jsonl", "checkpoints", "model", *LOGS, "loss.png")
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
    with suppress(OSError, ValueError):
        settings = tomllib.loads((folder / SETTINGS_FILE).read_text(encoding="utf-8-sig"))
        return settings.keys() >= _ALWAYS_SAVED
    return False


def is_no_data(path: Path) -> bool:
    """Whether a path inside a folder of data is a run's file, a model, an adapter or the cache."""
    if path.name in RUN_FILES and is_run(path.parent):
        return True
    if (path / CONFIG).is_file() and any((path / name).is_file() for name in WEIGHTS[:2]):
        return True
    if all((path / name).is_file() for name in ADAPTER):
        return True
    return path.is_dir() and path.resolve() == cache_folder().resolve()


def occupied_paths(folder: Path) -> list[Path]:
    """Returns the paths that a run uses, and at which something lies already."""
    return [folder / name for name in RUN_FILES if _is_occupied(folder / name)]


def _is_occupied(path: Path) -> bool:
    if path.is_dir():
        return any(path.iterdir())
    return path.exists() or path.is_symlink()


def foreign_files(run: Path, overwriting: bool) -> list[Path]:
    """Returns what others have put into a run's folder, and the run would replace or adopt."""
    found = []
    model = run / "model"
    if not _is_our_export(model):
        names = tokenizer_file_names(model, (CONFIG, *WEIGHTS, *ADAPTER))
        names += tokenizer_file_names(model)
        found += [model / name for name in names]
    found += [run / name for name in ("model", "checkpoints") if (run / name).is_file()]
    if overwriting:
        for save in saves_in(run / "checkpoints"):
            found += foreign_files_in(save) if _saved_by_a_run(save) else [save]
    return found


def _is_our_export(model: Path) -> bool:
    contents = FolderContents.of(model)
    if contents.are_ours():
        return True
    # An earlier release that was killed in its export may have left only the small files.
    return not contents.weights() and any(model.glob(".writing-*"))


def _saved_by_a_run(save: Path) -> bool:
    try:
        extra = Manifest.read(save).state["extra"]
    except (OSError, ValueError):  # A damaged one has only its files' names to go by.
        return True
    return isinstance(extra, dict) and "samples" in extra


def _exported_names(run: Path) -> list[str]:
    """Returns the files that the run's export put into model/."""
    contents = FolderContents.of(run / "model")
    if contents.records():
        tokenizer_files = list(contents.recorded_tokenizer_files())
    else:
        tokenizer_files = tokenizer_file_names(run / "model")
        # An earlier release's export got those that its checkpoint lists.
        with suppress(OSError, ValueError):
            listed = Manifest.read(run / "checkpoints").files
            tokenizer_files = [name for name in listed if is_tokenizer_file(name)]
    return [CONFIG, *contents.model, *contents.adapter, *tokenizer_files]


def replace_run(run: Path, files: dict[str, bytes]) -> None:
    """Removes all that the run wrote and writes the first `files` of a new one, as one step."""
    old: list[Path] = []  # files and folders that go whole
    for name, patterns in LOGS.items():
        for pattern in patterns:
            old += (run / name).glob(pattern)
    old += saves_in(run / "checkpoints")
    old += run.glob("checkpoints/.save-*")
    old += run.glob("model/.writing-*")

    with replacing(run) as replacement:
        replacement.outdated.update(["loss.png", HAS_SAVED])
        replacement.outdated.update(f"model/{name}" for name in _exported_names(run))
        for path in old:
            name = path.relative_to(run).as_posix()
            replacement.outdated.add(name)
            replacement.outdated.update(f"{name}/{inner}" for inner in names_in(path))
        for name, data in files.items():
            replacement.write(name, data)

    emptied = []
    for path in old:
        if not path.is_symlink():
            emptied += [Path(folder) for folder, _, _ in os.walk(path, topdown=False)]
    emptied += [run / name for name in ("model", "checkpoints", *LOGS)]
    for folder in emptied:
        with suppress(OSError):  # It stays if it is a link, or holds someone else's files.
            folder.rmdir()
