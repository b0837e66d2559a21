"""Tokens, made once, kept in the cache folder and memory-mapped."""

import hashlib
import json
import os
import shutil
import zlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import numpy as np
from filelock import FileLock

from ..folders import cache_folder
from .examples import to_example
from .files import find_files, kind_of, partner
from .indexed import open_indexed, scan
from .readers import read_records
from .tokens import load_tokenizer, tokenize

FORMAT_VERSION = 1


@dataclass
class Corpus:
    """Holds only paths, so that it can be handed to other processes."""

    parts: list[Path]  # folders in the cache, and .idx files
    fingerprint: int  # of the tokens, wherever the files lie

    @cached_property
    def arrays(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """Each part's tokens and document bounds."""
        return [
            (np.memmap(part / "tokens", "<i4", "r"), np.memmap(part / "bounds", "<i8", "r"))
            if part.is_dir()
            else open_indexed(part)
            for part in self.parts
        ]

    def __getstate__(self) -> dict[str, object]:
        return {"parts": self.parts, "fingerprint": self.fingerprint}

    @property
    def tokens(self) -> int:
        return sum(len(tokens) for tokens, _ in self.arrays)

    @cached_property
    def _firsts(self) -> np.ndarray:
        return np.cumsum([0, *(len(bounds) - 1 for _, bounds in self.arrays)])

    @property
    def documents(self) -> int:
        return int(self._firsts[-1])

    def lengths(self) -> np.ndarray:
        return np.concatenate([np.diff(bounds) for _, bounds in self.arrays])

    def document(self, number: int) -> np.ndarray:
        part = int(np.searchsorted(self._firsts, number, "right")) - 1
        (tokens, bounds), number = self.arrays[part], number - self._firsts[part]
        return tokens[bounds[number] : bounds[number + 1]]


def _cached(files: Sequence[Path], settings: object, make: Callable[[Path], int]) -> tuple[Path, int]:
    """The entry for these files as they are now, and its checksum. Of several processes, one makes it."""
    stats = [(str(file.resolve()), file.stat()) for file in files]
    key = FORMAT_VERSION, settings, [(name, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for name, s in stats]
    entry = cache_folder() / "tokens" / hashlib.sha256(repr(key).encode()).hexdigest()[:32]
    with suppress(OSError):
        entry.parent.mkdir(parents=True, exist_ok=True)
    if (checksum := _finished(entry)) is not None:
        return entry, checksum
    if not os.access(entry.parent, os.W_OK):
        raise OSError(f"cannot keep tokens in {entry.parent}; set DOMINO_TRITON_CACHE to a folder that can be written")
    with FileLock(entry.with_suffix(".lock")):
        if (checksum := _finished(entry)) is None:
            shutil.rmtree(entry, ignore_errors=True)
            entry.mkdir()
            try:
                checksum = make(entry)
            except BaseException:
                shutil.rmtree(entry)
                raise
            sizes = {path.name: path.stat().st_size for path in entry.iterdir()}
            (entry / "summary.json").write_text(
                json.dumps({"version": FORMAT_VERSION, "checksum": checksum, "sizes": sizes})
            )
    return entry, checksum


def _finished(entry: Path) -> int | None:
    """The entry's checksum, if it was written to the end and its files are still whole."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        summary = json.loads((entry / "summary.json").read_bytes())
        if all((entry / name).stat().st_size == size for name, size in summary["sizes"].items()):
            return summary["checksum"]
    return None


def _write_tokens(files: Sequence[Path], tokenizer_files: Mapping[str, bytes], vocabulary: int, entry: Path) -> int:
    tokenizer, count, checksum = load_tokenizer(tokenizer_files), 0, 0
    examples = (to_example(record, tokenizer) for file in files for record in read_records(file, len(files) == 1))
    with (entry / "tokens").open("wb") as tokens, (entry / "bounds").open("wb") as bounds:
        bounds.write(bytes(8))
        for ids, ends in tokenize(examples, tokenizer, vocabulary):
            tokens.write(data := ids.astype("<i4").tobytes())
            count, checksum = count + len(ids), zlib.crc32(data, checksum)
            if ends:
                bounds.write(count.to_bytes(8, "little"))
    if count < 2:
        raise ValueError(f"{files[0]} holds no text to train on")
    return checksum


def _scan(index: Path, vocabulary: int, entry: Path) -> int:
    """The entry only records that the check was made."""
    return scan(index, vocabulary)


def prepare_corpus(names: Sequence[str], tokenizer_files: Mapping[str, bytes], vocabulary: int) -> Corpus:
    """Reads and checks everything, so that a bad record stops the run before it starts."""
    files, found = find_files(names), []
    if texts := [file for file in files if kind_of(file) != "indexed"]:
        settings = vocabulary, [(name, zlib.crc32(data)) for name, data in sorted(tokenizer_files.items())]
        found.append(_cached(texts, settings, partial(_write_tokens, texts, tokenizer_files, vocabulary)))
    for index in (file for file in files if kind_of(file) == "indexed"):
        open_indexed(index)
        _, checksum = _cached([index, partner(index, ".bin")], vocabulary, partial(_scan, index, vocabulary))
        found.append((index, checksum))
    return Corpus([part for part, _ in found], zlib.crc32(repr([checksum for _, checksum in found]).encode()))
