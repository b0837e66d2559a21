"""A trainer's `checkpoint-N` folders. Each appears, is replaced and goes as a whole, whenever the process is killed."""

import json
import os
import re
import shutil
from pathlib import Path

from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, sort_checkpoints

from ..models.hub import ADAPTER, TOKENIZER_FILES, WEIGHTS, tokenizer_file_names
from ..models.replacing import recover_for_reading, replacing, sync_to_disk
from .progress import PROGRESS, TRAINER_STATE

NAME = re.compile(rf"{PREFIX_CHECKPOINT_DIR}-(\d+)")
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


def is_whole(folder: Path) -> bool:
    """A checkpoint with no progress.json was written in place, and its state last, so a kill may have cut that off."""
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
    """Those in `root`. A new one is written in `staging`, and an old one is moved there to be removed."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.staging = root / f".{PREFIX_CHECKPOINT_DIR}-staging"

    def clear_staging(self) -> None:
        shutil.rmtree(
            self.staging, ignore_errors=True
        )  # On NFS, a file that is still open keeps its folder.

    def latest(self) -> Path:
        steps = {
            int(path.name.rpartition("-")[2]): path
            for path in self.root.glob("*")
            if NAME.fullmatch(path.name)
        }
        for step in sorted(steps, reverse=True):
            recover_for_reading(steps[step])
            if is_whole(steps[step]):
                return steps[step]
        raise ValueError(
            f"{self.root} holds no finished checkpoint; leave out resume_from_checkpoint to start anew"
        )

    def publish(self, name: str) -> None:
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
        whole = [path for path in by_age if NAME.fullmatch(path.name) and is_whole(path)]
        kept = {newest, Path(best or newest).name}
        others = [path for path in whole if path.name not in kept]
        for path in others[: max(len(whole) - limit, 0)]:
            self.staging.mkdir(exist_ok=True)
            os.rename(path, self.staging / path.name)
