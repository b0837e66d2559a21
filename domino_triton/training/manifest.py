"""A checkpoint's folder: checkpoint.json, which says where every block of every tensor lies, and safetensors files.

Nothing in it is pickled, and every file has a checksum.
"""

import json
import re
import shutil
import zlib
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from ..models.hub import is_tokenizer_file, tokenizer_file_names
from ..sharding.placement import slices_at

FORMAT_VERSION = 1
MANIFEST = "checkpoint.json"
_CONTAINERS: dict[str, Any] = {
    "tuple": tuple,
    "dict": dict,
    "Counter": lambda pairs: Counter(dict(pairs)),
}


def encode(value: Any) -> Any:
    """As JSON that keeps tuples, and dicts with keys of any type."""
    if isinstance(value, Tensor):
        return value.tolist()
    if isinstance(value, dict):
        return {
            "Counter" if isinstance(value, Counter) else "dict": [
                [encode(k), encode(v)] for k, v in value.items()
            ]
        }
    if isinstance(value, tuple | list):
        return (
            {"tuple": list(map(encode, value))}
            if isinstance(value, tuple)
            else list(map(encode, value))
        )
    if value is None or isinstance(value, str | int | float):
        return value
    raise TypeError(
        f"a {type(value).__name__} cannot go into a checkpoint; use numbers, strings, lists and dicts"
    )


def decode(value: Any) -> Any:
    if isinstance(value, dict):
        ((kind, items),) = value.items()
        return _CONTAINERS[kind](decode(items))
    return list(map(decode, value)) if isinstance(value, list) else value


def checksum(path: Path) -> int:
    total = 0
    with path.open("rb") as file:
        while block := file.read(2**20):
            total = zlib.crc32(block, total)
    return total


def _seal(contents: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(contents, sort_keys=True).encode())


def block_key(name: str, offsets: Iterable[int]) -> str:
    return f"{name}@{','.join(map(str, offsets))}"


def saves_in(root: Path) -> list[Path]:
    """The finished ones, oldest first."""
    found = [path for path in root.glob("save-*") if re.fullmatch(r"save-\d+", path.name)]
    return sorted(found, key=lambda path: int(path.name[5:]))


def strangers_in(save: Path) -> list[Path]:
    """What no save writes. A link or a file by a save's name is itself a stranger."""
    if save.is_symlink() or not save.is_dir():
        return [save]
    try:
        names = list(Manifest.read(save).files)
    except (OSError, ValueError):  # A damaged save has only its files' names to go by.
        names = tokenizer_file_names(save)
    written = {save / name for name in (MANIFEST, *names)}
    folders = {path.parent for path in written}
    others = (
        path
        for folder in folders
        for path in folder.glob("*")
        if path not in written and path not in folders
    )
    return sorted(
        path for path in others if not re.fullmatch(r"rank-\d+\.safetensors|\.nfs\w+", path.name)
    )


def remove_save(save: Path) -> None:
    shutil.rmtree(
        save.rename(save.with_name(f".{save.name}"))
    )  # Renamed first, so that a kill leaves no half save.


@dataclass(frozen=True)
class Manifest:
    folder: Path
    tensors: dict[str, dict[str, Any]]  # shape, dtype, and blocks of file, offsets and sizes
    files: dict[str, int]  # checksums
    state: dict[str, Any]  # everything that is not a tensor

    def to_bytes(self) -> bytes:
        contents = {
            "version": FORMAT_VERSION,
            "tensors": self.tensors,
            "files": self.files,
            "state": encode(self.state),
        }
        return json.dumps(contents | {"crc32": _seal(contents)}).encode()

    @classmethod
    def read(cls, path: Path) -> "Manifest":
        """Of one save, or of the newest in a folder of them."""
        if not (path / MANIFEST).is_file():
            if not (saves := saves_in(path)):
                raise FileNotFoundError(f"{path} holds no checkpoint")
            path = saves[-1]
        try:
            contents = json.loads((path / MANIFEST).read_bytes())
            version = contents["version"]
            sound = version != FORMAT_VERSION or contents.pop("crc32") == _seal(contents)
        except (OSError, ValueError, KeyError, TypeError):
            sound = False
        if not sound:
            raise ValueError(_damaged(path, MANIFEST))
        if version != FORMAT_VERSION:
            raise ValueError(
                f"{path} has format version {version}, and this release reads {FORMAT_VERSION}; upgrade"
            )
        return cls(path, contents["tensors"], contents["files"], decode(contents["state"]))

    def verify(self, share: int = 0, shares: int = 1) -> None:
        for name in sorted(self.files)[share::shares]:
            path = self.folder / name
            inside = path.name == name or is_tokenizer_file(name)
            if not inside or not path.is_file() or checksum(path) != self.files[name]:
                raise ValueError(_damaged(self.folder, name))

    def tokenizer_files(self) -> dict[str, bytes]:
        """The tokenizer files, templates and remote code that were saved with the model."""
        return {
            name: (self.folder / name).read_bytes()
            for name in self.files
            if is_tokenizer_file(name)
        }

    def dtype(self, name: str) -> torch.dtype:
        return getattr(torch, self.tensors[name]["dtype"])

    def whole(self, name: str) -> Tensor:
        whole = torch.empty(self.tensors[name]["shape"], dtype=self.dtype(name), device="cpu")
        for block in self.tensors[name]["blocks"]:
            index = slices_at(block["offsets"], block["sizes"])
            with safe_open(self.folder / block["file"], "pt") as file:
                whole[index] = file.get_tensor(block_key(name, block["offsets"]))
        return whole


def _damaged(folder: Path, file: str) -> str:
    earlier = (
        f"; remove {folder} to go back to the save before it"
        if saves_in(folder.parent)[:1] not in ([], [folder])
        else ""
    )
    return f"{folder / file} is missing or damaged{earlier}"
