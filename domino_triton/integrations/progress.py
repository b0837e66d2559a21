"""`progress.json` in a trainer's checkpoint: its place in the epoch, and a checksum that covers trainer_state.json."""

import json
import os
import random
import zlib
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ..training.manifest import decode, encode

FORMAT_VERSION = 1
PROGRESS = "progress.json"
TRAINER_STATE = "trainer_state.json"


def host_random_state() -> dict[str, Any]:
    """Of Python's and NumPy's generators, in a form that a checkpoint holds."""
    kind, keys, *rest = np.random.get_state()
    return {"python": random.getstate(), "numpy": (kind, np.asarray(keys).tolist(), *rest)}


def set_host_random_state(state: Mapping[str, Any]) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])


def _checksum(folder: Path, contents: Any) -> int:
    return zlib.crc32((folder / TRAINER_STATE).read_bytes() + json.dumps(contents).encode())


@dataclass(frozen=True, kw_only=True)
class Progress:
    random: dict[str, Any] | None = None  # the first rank's generators when the epoch began
    epoch_is_over: bool = False  # The data has run out, and the trainer has seen that.

    def write(self, folder: Path) -> None:
        contents = encode(asdict(self))
        sealed = {
            "version": FORMAT_VERSION,
            "crc32": _checksum(folder, contents),
            "contents": contents,
        }
        (folder / PROGRESS).write_text(json.dumps(sealed))

    @classmethod
    def read(cls, checkpoint: str | os.PathLike[str]) -> "Progress":
        """A checkpoint need not have the file."""
        folder = Path(checkpoint)
        if not (folder / PROGRESS).exists():
            return cls()
        try:
            sealed = json.loads((folder / PROGRESS).read_bytes())
            version = sealed["version"]
            sound = version != FORMAT_VERSION or sealed["crc32"] == _checksum(
                folder, sealed["contents"]
            )
        except (ValueError, KeyError, TypeError):
            sound = False
        if not sound:
            raise ValueError(
                f"{TRAINER_STATE} or {PROGRESS} in {folder} is damaged; resume from an earlier checkpoint, "
                f"or remove {PROGRESS} if you have edited the state yourself"
            )
        if version != FORMAT_VERSION:
            raise ValueError(
                f"{folder} has format version {version}, and this release reads {FORMAT_VERSION}; upgrade"
            )
        return cls(**decode(sealed["contents"]))
