"""Reads and writes safetensors files with little of them in memory, and with checksums.

The files that we write have this metadata:

    domino_triton_header   the CRC-32 of the rest of the header
    domino_triton_tensors  the CRC-32 of each tensor, in the header's order
    domino_triton_export   one CRC-32 for all the files that were written together
    domino_triton_record   what else was written with them; see `ExportRecord`

A tool that rewrites a file may copy this metadata. It does not copy the spaces that end our
header, and a file without them is not checked.
"""

import json
import math
import struct
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ...sharding.ranks import Ranks

MAPPED_VALUES = 2**22  # How many values a reader may touch before it closes its files.

FORMAT_VERSION = 1
VERSION_KEY = "domino_triton_version"
# In a config: its checksum as it was written, which an edit leaves alone.
CONFIG_KEY = "domino_triton_config"
_HEADER_KEY = "domino_triton_header"
_TENSORS_KEY = "domino_triton_tensors"
_EXPORT_KEY = "domino_triton_export"
_RECORD_KEY = "domino_triton_record"

# A header is this opening, the eight digits of its checksum, and the rest.
_OPENING = b'{"__metadata__":{"%s":"' % _HEADER_KEY.encode()
_CHECKED_FROM = len(_OPENING) + 8
_PADDING = 72  # spaces, and up to seven more to align the data
_BLOCK_BYTES = 2**20
_DTYPE_NAMES = MappingProxyType(
    {
        torch.float64: "F64",
        torch.float32: "F32",
        torch.bfloat16: "BF16",
        torch.float16: "F16",
        torch.complex64: "C64",
        torch.int64: "I64",
        torch.int32: "I32",
        torch.int16: "I16",
        torch.int8: "I8",
        torch.uint8: "U8",
        torch.bool: "BOOL",
        torch.float8_e4m3fn: "F8_E4M3",
        torch.float8_e5m2: "F8_E5M2",
        torch.float8_e8m0fnu: "F8_E8M0",
    }
)
_DTYPES = MappingProxyType({name: dtype for dtype, name in _DTYPE_NAMES.items()})

# A file's tensors in their order. Only their shapes and types are read.
MetaTensors = Mapping[str, Tensor]
# A block of a tensor: for each dimension, a slice with a start and a stop.
Index = tuple[slice, ...]


# Reading.


def open_safetensors(path: Path) -> Any:
    try:
        return safe_open(path, "pt")
    except SafetensorError as error:
        raise ValueError(f"{path} is damaged or is not a safetensors file: {error}") from None


class TensorReader:
    """Reads slices of the tensors in any number of files.

    A page of an open file counts as this process's memory once it is read. So all files are closed
    whenever the tensors that have been touched add up to `MAPPED_VALUES`.
    """

    def __init__(self) -> None:
        self._open_files: dict[Path, Any] = {}
        self._touched_values = 0

    def contents(self, path: Path) -> dict[str, "LazyTensor"]:
        file = self._file(path)
        names = file.keys()
        tensors = {}
        for name in names:
            stored = file.get_slice(name)
            tensors[name] = LazyTensor(self, path, name, stored.get_shape(), stored.get_dtype())
        return tensors

    def read(self, path: Path, name: str, index: Any) -> Tensor:
        if self._touched_values > MAPPED_VALUES:
            self._open_files = {}
            self._touched_values = 0
        file = self._file(path)
        stored = file.get_slice(name)
        shape = stored.get_shape()
        self._touched_values += math.prod(shape)
        return stored[index] if shape else file.get_tensor(name)

    def _file(self, path: Path) -> Any:
        if path not in self._open_files:
            self._open_files[path] = open_safetensors(path)
        return self._open_files[path]


@dataclass(frozen=True)
class LazyTensor:
    """A stored tensor that is read when it is indexed, like a safetensors slice."""

    reader: TensorReader
    path: Path
    name: str
    shape: list[int]
    dtype_name: str  # as safetensors spells it

    @property
    def dtype(self) -> torch.dtype:
        if self.dtype_name not in _DTYPES:
            raise ValueError(
                f"{self.name} is {self.dtype_name} in {self.path}, a type that is not supported"
            )
        return _DTYPES[self.dtype_name]

    def get_shape(self) -> list[int]:
        return self.shape

    def stored_names(self) -> list[str]:
        return [self.name]

    def __getitem__(self, index: Any) -> Tensor:
        return self.reader.read(self.path, self.name, index)

    def read_into(self, index: Index, out: Tensor) -> None:
        out.copy_(self[index])


# Writing.


@dataclass(frozen=True, kw_only=True)
class ExportRecord:
    """What was written together with the weights."""

    config: str  # the config's `CONFIG_KEY`
    files: dict[str, str] = field(default_factory=dict)  # the checksums of the small files, by name
    checkpoint: str | None = None  # the checksum of the manifest that `export` read


def crc32(data: Any) -> str:
    return f"{zlib.crc32(data):08x}"


def bytes_of(tensor: Tensor) -> memoryview:
    """Returns a tensor's bytes. They are its own memory, if it is contiguous and on the host."""
    return tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data


def write_weights(
    files: Mapping[Path, MetaTensors],
    tensors: Iterator[tuple[str, Tensor]],
    record: ExportRecord,
) -> None:
    """Writes the tensors as they come, one at a time. safetensors' own writer wants all at once."""
    blank = crc32(b"")
    checksums: dict[Path, list[str]] = {path: [] for path in files}
    for path, expected in files.items():
        with path.open("wb") as file:
            file.write(_header(expected, [blank] * len(expected), blank, record))
            for (name, meta), (given, tensor) in zip(expected.items(), tensors, strict=False):
                assert (given, tensor.shape, tensor.dtype) == (name, meta.shape, meta.dtype)
                data = bytes_of(tensor)
                file.write(data)
                checksums[path].append(crc32(data))

    export = crc32(json.dumps(list(checksums.values())).encode())
    for path, expected in files.items():
        with path.open("r+b") as file:
            file.write(_header(expected, checksums[path], export, record))


def _header(tensors: MetaTensors, checksums: list[str], export: str, record: ExportRecord) -> bytes:
    """Returns a file's header. Its length is the same for any checksums, so they can come later."""
    metadata = {
        _HEADER_KEY: crc32(b""),
        "format": "pt",
        VERSION_KEY: str(FORMAT_VERSION),
        _EXPORT_KEY: export,
        _RECORD_KEY: json.dumps(asdict(record), sort_keys=True),
        _TENSORS_KEY: " ".join(checksums),
    }
    entries: dict[str, Any] = {"__metadata__": metadata}
    start = 0
    for name, tensor in tensors.items():
        if tensor.dtype not in _DTYPE_NAMES:
            raise ValueError(f"{name} is {tensor.dtype}, which an export cannot hold")
        entries[name] = {
            "dtype": _DTYPE_NAMES[tensor.dtype],
            "shape": tensor.shape,
            "data_offsets": [start, start + tensor.nbytes],
        }
        start += tensor.nbytes
    text = json.dumps(entries, separators=(",", ":")).encode()
    spaces = _PADDING + -len(text) % 8
    header = _with_checksum(text[_CHECKED_FROM:] + b" " * spaces)
    return struct.pack("<Q", len(header)) + header


def _with_checksum(rest: bytes) -> bytes:
    return _OPENING + crc32(rest).encode() + rest


# Checking.


def written_by_us(path: Path) -> bool:
    """Whether any release of ours wrote this weights file."""
    return VERSION_KEY in _metadata(path)


def record_in(path: Path) -> ExportRecord | None:
    """Returns the file's record, or None for a file of another tool or of an earlier release."""
    with suppress(KeyError, ValueError, TypeError):
        record = ExportRecord(**json.loads(_metadata(path)[_RECORD_KEY]))
        return record if isinstance(record.files, dict) else None
    return None


def _metadata(path: Path) -> dict[str, str]:
    with suppress(SafetensorError, OSError), safe_open(path, "pt") as file:
        return file.metadata() or {}
    return {}


class _Span(NamedTuple):
    """A tensor's bytes in its file."""

    path: Path
    name: str
    start: int
    size: int
    checksum: str

    def is_sound(self) -> bool:
        total = 0
        with self.path.open("rb") as file:
            file.seek(self.start)
            for done in range(0, self.size, _BLOCK_BYTES):
                total = zlib.crc32(file.read(min(_BLOCK_BYTES, self.size - done)), total)
        return f"{total:08x}" == self.checksum


def verify_weights(
    paths: Sequence[Path],
    ranks: Ranks,
    config: Path,
    stamp: Any,
    wanted: set[str] | None = None,
) -> None:
    """Refuses weights that are damaged, or that were not written together or with this config.

    Every rank of the tp group calls it, and reads its own part of the bytes. `stamp` is the
    config's `CONFIG_KEY`, and `wanted` names the tensors that will be used.
    """
    spans = _spans_of_one_export(paths, config, stamp)
    if wanted is not None:
        spans = [span for span in spans if span.name in wanted]
    if not spans:
        return

    readers = ranks.tp.size
    bytes_by_rank = [0] * readers
    damaged = -1
    for number, span in enumerate(spans):
        reader = bytes_by_rank.index(min(bytes_by_rank))
        bytes_by_rank[reader] += span.size
        if reader == ranks.tp.rank and damaged < 0 and not span.is_sound():
            damaged = number
    own = torch.tensor(damaged, device=ranks.device)
    damaged = int(ranks.tp.all_reduce(own, dist.ReduceOp.MAX))
    if damaged >= 0:
        raise _damaged(spans[damaged].path, spans[damaged].name)


def _spans_of_one_export(paths: Sequence[Path], config: Path, stamp: Any) -> list[_Span]:
    """Checks the headers, and returns the tensors that have a checksum."""
    spans = []
    exports: dict[str, Path] = {}
    for path in paths:
        checked = _checked_header(path)
        if checked is None:
            continue
        entries, data_start = checked
        metadata = entries.pop("__metadata__")
        exports.setdefault(metadata[_EXPORT_KEY], path)
        if stamp is not None and stamp != json.loads(metadata[_RECORD_KEY])["config"]:
            raise ValueError(
                f"{config} was written with other weights than {path.name}; copy or export the "
                f"whole folder again, or if you mean to pair them, delete {CONFIG_KEY} from it"
            )
        checksums = metadata[_TENSORS_KEY].split()
        for (name, entry), checksum in zip(entries.items(), checksums, strict=True):
            start, end = entry["data_offsets"]
            spans.append(_Span(path, name, data_start + start, end - start, checksum))
    if len(exports) > 1:
        first, second, *_ = exports.values()
        raise ValueError(
            f"{first} and {second.name} are of different exports; "
            "copy or export the whole folder again"
        )
    return spans


def _checked_header(path: Path) -> tuple[dict[str, Any], int] | None:
    """Returns a valid file's header and where its data begins, if the file is as we wrote it."""
    with path.open("rb") as file:
        (length,) = struct.unpack("<Q", file.read(8))
        header = file.read(length)
    spaces = len(header) - len(header.rstrip(b" "))
    if not _PADDING <= spaces < _PADDING + 8 or b"domino_triton" not in header:
        return None
    if header != _with_checksum(header[_CHECKED_FROM:]):
        raise _damaged(path, "its header")
    return json.loads(header), 8 + length


def _damaged(path: Path, part: str) -> ValueError:
    return ValueError(
        f"{path} is damaged: {part} does not match its checksum; copy or export it again"
    )
