"""Tokens, made once, kept in the cache folder and memory-mapped."""

import warnings
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from .examples import COLUMNS, with_columns
from .files import DataFile, partner
from .indexed import open_indexed, scan
from .listing import Skip, find_files
from .readers import Record, read_records
from .store import PLAIN, Summary, cached, write_batches
from .tokenizer import Files, is_tokenizer, load_tokenizer
from .tokens import Encoder, in_batches
from .workers import in_parallel


@dataclass
class Corpus:
    """Holds only paths, so that it can be handed to other processes."""

    parts: list[Path]  # folders in the cache, and .idx files
    fingerprint: int  # of the tokens, wherever the files lie
    stops: list[int] = field(default_factory=list)  # the tokens that end what the model learns to write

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
        return {"parts": self.parts, "fingerprint": self.fingerprint, "stops": self.stops}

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

    def onsets(self) -> np.ndarray:
        """For each document, the place of its first learnt token; PLAIN for text, which may run across rows."""
        return np.concatenate(
            [
                np.fromfile(part / "onsets", "<i4") if part.is_dir() else np.full(len(bounds) - 1, PLAIN, np.int32)
                for part, (_, bounds) in zip(self.parts, self.arrays, strict=True)
            ]
        )

    def document(self, number: int) -> np.ndarray:
        part = int(np.searchsorted(self._firsts, number, "right")) - 1
        (tokens, bounds), number = self.arrays[part], number - self._firsts[part]
        return tokens[bounds[number] : bounds[number + 1]]


def _write_tokens(
    files: Sequence[DataFile], tokenizer_files: Files, vocabulary: int, column: str | None, entry: Path
) -> Summary:
    tokenizer = load_tokenizer(tokenizer_files) if is_tokenizer(tokenizer_files) else None
    encoder, guessed = Encoder(tokenizer, vocabulary), dict[str, Path]()

    def records() -> Iterator[tuple[Record, str | None]]:
        for file in files:
            for record, own in with_columns(
                read_records(file, [column] if column else COLUMNS, len(files) == 1), column
            ):
                if own and not column:
                    guessed.setdefault(own, file.path)
                yield record, own

    try:
        summary = write_batches(in_parallel(encoder, in_batches(records(), lambda each: each[0].size)), entry)
    except RecursionError:  # on its way to a worker
        raise ValueError(f"a record of {files[0].path}, or of a file after it, is nested too deeply") from None
    summary["notes"] += [f"took the column {name!r} of {path} as plain text" for name, path in guessed.items()]
    return summary | {"stops": list(dict.fromkeys(summary["stops"] + encoder.closing))}


def assemble(
    files: Sequence[DataFile],
    tokenizer_files: Files,
    vocabulary: int,
    settings: object,
    write: Callable[[Sequence[DataFile], Path], Summary],
) -> list[tuple[Path, Summary]]:
    """A corpus's parts. `write` tokenizes into a cache entry, and `settings` is whatever else its result depends on."""

    def make(entry: Path) -> Summary:
        if (summary := write(texts, entry))["tokens"] < 2:
            raise ValueError(f"{texts[0].path} holds no text to train on")
        return summary

    found = []
    if texts := [file for file in files if file.kind != "indexed"]:
        tokenizer = [(name, zlib.crc32(data)) for name, data in sorted(tokenizer_files.items())]
        key = settings, vocabulary, tokenizer, [file.kind for file in texts]
        found.append(cached([file.path for file in texts], key, make))
    for index in (file.path for file in files if file.kind == "indexed"):
        open_indexed(index)
        found.append((index, cached([index, partner(index, ".bin")], vocabulary, partial(_scan, index, vocabulary))[1]))
    return found


def _scan(index: Path, vocabulary: int, entry: Path) -> Summary:
    """The entry only records that the check was made."""
    return {"checksum": scan(index, vocabulary)}


def prepare_corpus(
    names: Sequence[str],
    tokenizer_files: Files,
    vocabulary: int,
    *,
    column: str | None = None,
    skip: Skip = lambda path: False,
    held_out: bool = False,
) -> Corpus:
    """Reads and checks everything, so that a bad record stops the run before it starts."""
    files = find_files(names, skip, held_out)
    if column and all(file.kind in ("text", "indexed") for file in files) and not held_out:
        raise ValueError(f"--text-column {column} needs a file of records, and {files[0].path} has no columns")

    def write(texts: Sequence[DataFile], entry: Path) -> Summary:
        return _write_tokens(texts, tokenizer_files, vocabulary, column, entry)

    parts, summaries = zip(*assemble(files, tokenizer_files, vocabulary, column, write), strict=True)
    for note in summaries[0].get("notes", ()):
        warnings.warn(note, stacklevel=1)
    fingerprint = zlib.crc32(repr([(each["checksum"], each.get("layout")) for each in summaries]).encode())
    return Corpus(list(parts), fingerprint, summaries[0].get("stops", []))
