"""A trainer's `checkpoint-N` folders, and the `progress.json` in each.

A folder appears, is replaced and goes as a whole, whenever the process is killed.
"""

import json
import os
import random
import re
import shutil
import zlib
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, sort_checkpoints

from ..models.files.hub import ADAPTER, TOKENIZER_FILES, WEIGHTS, tokenizer_file_names
from ..models.files.replacing import recover_for_reading, replacing, sync_to_disk
from ..training.manifest import decode, encode

FORMAT_VERSION = 1  # of progress.json
PROGRESS = "progress.json"
TRAINER_STATE = "trainer_state.json"
FOLDER_NAME = re.compile(rf"{PREFIX_CHECKPOINT_DIR}-(\d+)")
# What our trainer or the stock one writes, and a new checkpoint of that step may lack.
FILES = (
    *WEIGHTS,
    *ADAPTER,
    *TOKENIZER_FILES,
    "config.json",
    "optimizer.pt",
    "scheduler.pt",
    "scaler.pt",
    "rng_state*.pth",
)


def host_random_state() -> dict[str, Any]:
    """Returns the state of Python's and NumPy's generators, in a form that a checkpoint holds."""
    kind, keys, *rest = np.random.get_state()
    return {"python": random.getstate(), "numpy": (kind, np.asarray(keys).tolist(), *rest)}


def set_host_random_state(state: Mapping[str, Any]) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])


def _checksum(folder: Path, contents: Any) -> int:
    return zlib.crc32((folder / TRAINER_STATE).read_bytes() + json.dumps(contents).encode())


@dataclass(frozen=True, kw_only=True)
class Progress:
    """What it takes to resume within an epoch. Its file's checksum covers trainer_state.json."""

    random: dict[str, Any] | None = None  # the first rank's generators when the epoch began
    epoch_is_over: bool = False  # The data has run out, and the trainer has seen that.

    def write(self, folder: Path) -> None:
        contents = encode(asdict(self))
        stored = {
            "version": FORMAT_VERSION,
            "crc32": _checksum(folder, contents),
            "contents": contents,
        }
        (folder / PROGRESS).write_text(json.dumps(stored))

    @classmethod
    def read(cls, checkpoint: str | os.PathLike[str]) -> "Progress":
        """Reads and checks the file. A checkpoint need not have one."""
        folder = Path(checkpoint)
        if not (folder / PROGRESS).exists():
            return cls()
        try:
            stored = json.loads((folder / PROGRESS).read_bytes())
            version = stored["version"]
            known = version == FORMAT_VERSION
            damaged = known and stored["crc32"] != _checksum(folder, stored["contents"])
        except (ValueError, KeyError, TypeError):
            damaged = True
        if damaged:
            raise ValueError(
                f"{TRAINER_STATE} or {PROGRESS} in {folder} is damaged; resume from an earlier "
                f"checkpoint, or remove {PROGRESS} if you have edited the state yourself",
            )
        if not known:
            raise ValueError(
                f"{folder} has format version {version}, and this release reads {FORMAT_VERSION}; "
                "upgrade",
            )
        return cls(**decode(stored["contents"]))


def is_whole(folder: Path) -> bool:
    """Whether a checkpoint was finished.

    One with no progress.json was written in place, with its state last, so a kill may have cut that
    file short.
    """
    if (folder / PROGRESS).exists():
        return (folder / TRAINER_STATE).exists()
    try:
        json.loads((folder / TRAINER_STATE).read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return False
    return True


def _files_in(folder: Path) -> list[Path]:
    return [path for path in folder.rglob("*") if path.is_file()]


class CheckpointFolders:
    """The checkpoints in `root`.

    A new one is written in `staging`, and an old one is moved there to be removed.
    """

    def __init__(self, root: Path) -> None:
        self.root = root
        self.staging = root / f".{PREFIX_CHECKPOINT_DIR}-staging"

    def clear_staging(self) -> None:
        # On NFS, a file that is still open keeps its folder.
        shutil.rmtree(self.staging, ignore_errors=True)

    def latest(self) -> Path:
        by_step = {
            int(path.name.rpartition("-")[2]): path
            for path in self.root.glob("*")
            if FOLDER_NAME.fullmatch(path.name)
        }
        for step in sorted(by_step, reverse=True):
            recover_for_reading(by_step[step])
            if is_whole(by_step[step]):
                return by_step[step]
        raise ValueError(
            f"{self.root} holds no finished checkpoint; "
            "leave out resume_from_checkpoint to start anew",
        )

    def publish(self, name: str) -> None:
        """Moves a checkpoint from `staging` to `root`, over any other of that name."""
        new = self.staging / name
        target = self.root / name
        if not target.exists():
            for path in new, *new.rglob("*"):
                sync_to_disk(path)
            os.rename(new, target)
            sync_to_disk(self.root)
            return
        with replacing(target) as replacement:
            saves = [path for save in target.glob("save-*") for path in _files_in(save)]
            replacement.outdated.update(path.relative_to(target).as_posix() for path in saves)
            replacement.outdated.update(tokenizer_file_names(target, FILES))
            for path in list(new.iterdir()):
                shutil.move(path, replacement.staging)

    def rotate(self, limit: int | None, newest: str, best: str | None) -> None:
        """Removes the oldest whole checkpoints beyond `limit`, but never the newest or the best."""
        if limit is None or limit <= 0:
            return
        by_age = map(Path, sort_checkpoints(str(self.root), use_mtime=True))
        whole = [path for path in by_age if FOLDER_NAME.fullmatch(path.name) and is_whole(path)]
        kept = {newest, Path(best or newest).name}
        others = [path for path in whole if path.name not in kept]
        for path in others[: max(len(whole) - limit, 0)]:
            self.staging.mkdir(exist_ok=True)
            os.rename(path, self.staging / path.name)
