"""Reads and writes safetensors files with little of them in memory."""

import json
import math
import struct
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

MAPPED_VALUES = 2**22
_TYPES = MappingProxyType({torch.float64: "F64", torch.float32: "F32", torch.bfloat16: "BF16", torch.float16: "F16"})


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
                raise ValueError(f"{path} is damaged or is not a safetensors file: {error}") from None
        return self.open[path]

    def contents(self, path: Path) -> dict[str, "Unread"]:
        file = self._file(path)
        return {name: Unread(self, path, name, file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118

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

    def __getitem__(self, index: Any) -> Tensor:
        return self.files.read(self.path, self.name, index)


def write_as_they_come(
    path: Path, outline: Mapping[str, Tensor], tensors: Iterable[tuple[str, Tensor]], metadata: Mapping[str, str]
) -> None:
    """`outline` has the same tensors in the same order, without values. safetensors' own writer wants all at once."""
    header, end = dict[str, Any](__metadata__=metadata), 0
    for name, like in outline.items():
        header[name] = {
            "dtype": _TYPES[like.dtype],
            "shape": like.shape,
            "data_offsets": [end, end := end + like.nbytes],
        }
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for (name, like), (given, tensor) in zip(outline.items(), tensors, strict=False):
            assert (given, tensor.shape, tensor.dtype) == (name, like.shape, like.dtype)
            file.write(tensor.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
