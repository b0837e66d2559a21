"""Reads safetensors files with little of them in memory."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

MAPPED_VALUES = 2**22


class Files:
    """A page of an open file counts as this process's memory once it is read, so they are closed every so often."""

    def __init__(self) -> None:
        self.open: dict[Path, Any] = {}
        self.touched = 0

    def _file(self, path: Path) -> Any:
        if path not in self.open:
            try:
                self.open[path] = safe_open(path, "pt")
            except SafetensorError as error:
                raise ValueError(
                    f"{path} is damaged or is not a safetensors file: {error}"
                ) from None
        return self.open[path]

    def contents(self, path: Path) -> dict[str, "Unread"]:
        file = self._file(path)
        return {
            name: Unread(self, path, name, file.get_slice(name).get_shape())
            for name in file.keys()  # noqa: SIM118
        }

    def read(self, path: Path, name: str, index: Any) -> Tensor:
        if self.touched > MAPPED_VALUES:
            self.open, self.touched = {}, 0
        whole = self._file(path).get_slice(name)
        self.touched += math.prod(shape := whole.get_shape())
        return whole[index] if shape else self._file(path).get_tensor(name)


@dataclass(frozen=True)
class Unread:
    """Reads like a safetensors slice."""

    files: Files
    path: Path
    name: str
    shape: list[int]

    def get_shape(self) -> list[int]:
        return self.shape

    def stored_names(self) -> list[str]:
        return [self.name]

    def __getitem__(self, index: Any) -> Tensor:
        return self.files.read(self.path, self.name, index)
