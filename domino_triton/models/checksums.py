"""Writes safetensors files with checksums in their metadata, and checks them when they are loaded.

| metadata | |
| `domino_triton_header` | the CRC-32 of the rest of the header |
| `domino_triton_tensors` | each tensor's, in the header's order |
| `domino_triton_export` | one of all the files that were written together |
| `domino_triton_record` | what else was written with them; see `Record` |

A tool that rewrites a file may copy this metadata. It does not copy the spaces that end our header, and a file
without them is not checked.
"""

import json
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

from ..sharding.ranks import Ranks

FORMAT_VERSION = 1
VERSION_KEY = "domino_triton_version"
CONFIG_KEY = "domino_triton_config"  # in a config: its checksum as it was written, which an edit leaves alone
_HEADER_KEY = "domino_triton_header"
_TENSORS_KEY = "domino_triton_tensors"
_EXPORT_KEY = "domino_triton_export"
_RECORD_KEY = "domino_triton_record"
_OPENING = b'{"__metadata__":{"%s":"' % _HEADER_KEY.encode()
_PADDING = 72  # spaces, and up to seven more to align the data
_BLOCK = 2**20
_TYPES = MappingProxyType(
    {torch.float64: "F64", torch.float32: "F32", torch.bfloat16: "BF16", torch.float16: "F16"}
)
Outline = Mapping[str, Tensor]  # a file's tensors in their order; their values are not needed


@dataclass(frozen=True, kw_only=True)
class Record:
    """What was written together with the weights."""

    config: str  # the config's `CONFIG_KEY`
    files: dict[str, str] = field(default_factory=dict)  # the checksums of the small files, by name
    checkpoint: str | None = None  # the checksum of the manifest that `export` read


def crc32(data: Any) -> str:
    return f"{zlib.crc32(data):08x}"


def _header(outline: Outline, checksums: list[str], export: str, record: Record) -> bytes:
    """Its length does not depend on the checksums, so it can be written before they are known."""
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
    for name, like in outline.items():
        entries[name] = {
            "dtype": _TYPES[like.dtype],
            "shape": like.shape,
            "data_offsets": [start, start + like.nbytes],
        }
        start += like.nbytes
    text = json.dumps(entries, separators=(",", ":")).encode()
    rest = text[len(_OPENING) + 8 :] + b" " * (_PADDING + -len(text) % 8)
    header = _OPENING + crc32(rest).encode() + rest
    return struct.pack("<Q", len(header)) + header


def write_weights(
    files: Mapping[Path, Outline], tensors: Iterator[tuple[str, Tensor]], record: Record
) -> None:
    """Writes the tensors as they come, one in memory at a time. safetensors' own writer wants all at once."""
    checksums: dict[Path, list[str]] = {path: [] for path in files}
    blank = crc32(b"")
    for path, outline in files.items():
        with path.open("wb") as file:
            file.write(_header(outline, [blank] * len(outline), blank, record))
            for (name, like), (given, tensor) in zip(outline.items(), tensors, strict=False):
                assert (given, tensor.shape, tensor.dtype) == (name, like.shape, like.dtype)
                data = tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data
                file.write(data)
                checksums[path].append(crc32(data))
    export = crc32(json.dumps(list(checksums.values())).encode())
    for path, outline in files.items():
        with path.open("r+b") as file:
            file.write(_header(outline, checksums[path], export, record))


def _metadata(path: Path) -> dict[str, str]:
    with suppress(SafetensorError, OSError), safe_open(path, "pt") as file:
        return file.metadata() or {}
    return {}


def written_by_us(path: Path) -> bool:
    """Whether any release wrote this weights file."""
    return VERSION_KEY in _metadata(path)


def record_in(path: Path) -> Record | None:
    """None for a file of another tool or of an earlier release."""
    with suppress(KeyError, ValueError, TypeError):
        record = Record(**json.loads(_metadata(path)[_RECORD_KEY]))
        return record if isinstance(record.files, dict) else None
    return None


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
            for done in range(0, self.size, _BLOCK):
                total = zlib.crc32(file.read(min(_BLOCK, self.size - done)), total)
        return f"{total:08x}" == self.checksum


def _damaged(path: Path, part: str) -> ValueError:
    return ValueError(
        f"{path} is damaged: {part} does not match its checksum; copy or export it again"
    )


def _checked_header(path: Path) -> tuple[dict[str, Any], int] | None:
    """The header of a valid safetensors file, and where its data begins. None unless the file is as we wrote it."""
    with path.open("rb") as file:
        (length,) = struct.unpack("<Q", file.read(8))
        header = file.read(length)
    spaces = len(header) - len(header.rstrip(b" "))
    if not _PADDING <= spaces < _PADDING + 8 or b"domino_triton" not in header:
        return None
    rest = header[len(_OPENING) + 8 :]
    if header != _OPENING + crc32(rest).encode() + rest:
        raise _damaged(path, "its header")
    return json.loads(header), 8 + length


def verify_weights(
    paths: Sequence[Path], ranks: Ranks, config: Path, stamp: Any, wanted: set[str] | None = None
) -> None:
    """Refuses weights that are damaged, or that were not written together or with this config.

    Every rank of the tp group calls it, and reads its own share of the bytes. `stamp` is the config's `CONFIG_KEY`, and
    `wanted` names the tensors that will be used.
    """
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
                f"{config} was written with other weights than {path.name}; copy or export the whole folder again, "
                f"or if you mean to pair them, delete {CONFIG_KEY} from it"
            )
        for (name, entry), checksum in zip(
            entries.items(), metadata[_TENSORS_KEY].split(), strict=True
        ):
            start, end = entry["data_offsets"]
            if wanted is None or name in wanted:
                spans.append(_Span(path, name, data_start + start, end - start, checksum))
    if len(exports) > 1:
        first, second, *_ = exports.values()
        raise ValueError(
            f"{first} and {second.name} are of different exports; copy or export the whole folder again"
        )
    if not spans:
        return

    loads = [0] * ranks.tp.size
    damaged = -1
    for number, span in enumerate(spans):
        reader = loads.index(min(loads))
        loads[reader] += span.size
        if reader == ranks.tp.rank and damaged < 0 and not span.is_sound():
            damaged = number
    damaged = int(
        ranks.tp.all_reduce(torch.tensor(damaged, device=ranks.device), dist.ReduceOp.MAX)
    )
    if damaged >= 0:
        raise _damaged(spans[damaged].path, spans[damaged].name)
