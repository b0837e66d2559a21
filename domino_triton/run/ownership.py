"""Which files in a folder a run wrote. Nothing else is ever deleted or written over."""

import shutil
import tomllib
from contextlib import suppress
from pathlib import Path

from safetensors import SafetensorError, safe_open

from ..folders import cache_folder
from ..models.export import VERSION_KEY
from ..models.hub import ADAPTER, COMPANIONS, WEIGHTS, companion_names, is_companion
from ..scheduler.report import FILES as OVERLAP_FILES
from ..training.manifest import Manifest, remove_save, saves_in, strangers_in
from .settings import SAVED

NAMES = (SAVED, "metrics.jsonl", "checkpoints", "model", "overlap", "tensorboard", "loss.png")
# A run writes out every setting. A file of that name written by hand has not all of these.
_ALWAYS_SAVED = {"version", "model", "batch", "weight_decay", "recompute", "graph", "keep", "share_gpu", "timeout"}


def is_run(folder: Path) -> bool:
    with suppress(OSError, ValueError), (folder / SAVED).open(encoding="utf-8-sig") as file:
        return tomllib.loads(file.read()).keys() >= _ALWAYS_SAVED
    return False


def is_no_data(path: Path) -> bool:
    """What may lie inside a folder of data: a run's own files, a model or an adapter, and the cache folder."""
    if path.name in NAMES and is_run(path.parent):
        return True
    model = (path / "config.json").is_file() and any((path / name).is_file() for name in WEIGHTS[:2])
    return (
        model
        or all((path / name).is_file() for name in ADAPTER)
        or (path.is_dir() and path.resolve() == cache_folder().resolve())
    )


def taken(folder: Path) -> list[Path]:
    """The names that a run uses, and at which something lies."""
    paths = (folder / name for name in NAMES)
    return [path for path in paths if (any(path.iterdir()) if path.is_dir() else path.exists() or path.is_symlink())]


def _export_files(model: Path, companions: tuple[str, ...] = COMPANIONS) -> list[Path]:
    return [model / name for name in companion_names(model, ("config.json", *WEIGHTS, *ADAPTER, *companions))]


def _is_export(file: Path) -> bool:
    with suppress(SafetensorError, OSError), safe_open(file, "pt") as weights:
        return VERSION_KEY in (weights.metadata() or {})
    return False


def _saved_by_a_run(save: Path) -> bool:
    with suppress(OSError, ValueError):  # One that is damaged has only its files' names to go by.
        return isinstance(extra := Manifest.read(save).state["extra"], dict) and "samples" in extra
    return True


def in_the_way(run: Path, replacing: bool) -> list[Path]:
    """What someone else has put in a run's folder, and the run would write over or take for its own."""
    model = _export_files(run / "model")
    weights = [path for path in model if path.suffix == ".safetensors"]
    found = [] if weights and all(map(_is_export, weights)) else model
    found += [run / name for name in ("model", "checkpoints") if (run / name).is_file()]
    for save in saves_in(run / "checkpoints") if replacing else ():
        found += strangers_in(save) if _saved_by_a_run(save) else [save]
    return found


def remove_run(run: Path) -> None:
    """All but its settings, so that a kill on the way leaves a folder which `--overwrite` still takes."""
    companions: tuple[str, ...] = COMPANIONS
    with suppress(OSError, ValueError):  # A checkpoint lists those that the export got.
        companions = tuple(name for name in Manifest.read(run / "checkpoints").files if is_companion(name))
    # The weights go last, since it is by them that the rest is known.
    model = sorted(_export_files(run / "model", companions), key=lambda path: path.suffix == ".safetensors")
    logs = [*(run / "overlap" / name for name in OVERLAP_FILES), *run.glob("tensorboard/events.out.tfevents.*")]
    for path in run / "loss.png", *model, *logs, run / "metrics.jsonl":
        with suppress(FileNotFoundError, NotADirectoryError):
            path.unlink()
    for save in saves_in(run / "checkpoints"):
        remove_save(save)
    for leftover in *run.glob("checkpoints/.save-*"), *run.glob("model/.writing-*"):
        shutil.rmtree(leftover)
    for name in "model/additional_chat_templates", "model", "checkpoints", "overlap", "tensorboard":
        with suppress(OSError):  # It stays if it is a link, or holds someone else's files.
            (run / name).rmdir()
