"""Tokens, made once, kept in the cache folder and memory-mapped."""

import warnings
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from ..fields import field_name
from ..readers.files import DataFile, partner
from ..readers.indexed import open_indexed, scan
from ..readers.records import read_records
from ..tokenizer import is_tokenizer, load_tokenizer
from .cache import PLAIN, Summary, cached, write_batches
from .encoder import Encoder, Tokenizing, in_batches
from .examples import COLUMNS
from .workers import in_parallel


@dataclass
class Corpus:
    """Holds only paths, so that it can be handed to other processes."""

    parts: list[Path]  # folders in the cache, and .idx files
    summaries: list[Summary]  # of each part
    sets: list["Corpus"] = field(
        default_factory=list
    )  # where it is a mix: the same parts, by data set
    weights: Sequence[float] = ()

    @classmethod
    def mixed(cls, sets: list["Corpus"], weights: Sequence[float]) -> "Corpus":
        parts = [part for each in sets for part in each.parts]
        return cls(parts, [summary for each in sets for summary in each.summaries], sets, weights)

    @property
    def fingerprint(self) -> int:
        """Of the tokens, where their documents end and how they are mixed, wherever the files lie."""
        if self.sets:
            shares = [round(weight / sum(self.weights), 12) for weight in self.weights]
            return zlib.crc32(repr([[each.fingerprint for each in self.sets], shares]).encode())
        return zlib.crc32(
            repr([(each["checksum"], each.get("layout")) for each in self.summaries]).encode()
        )

    @property
    def stops(self) -> list[int]:
        """The tokens that end what the model learns to write."""
        return list(
            dict.fromkeys(token for each in self.summaries for token in each.get("stops", ()))
        )

    @property
    def control_tokens(self) -> list[int]:
        """The template's own tokens, as far as the examples have them."""
        return sorted({token for each in self.summaries for token in each.get("control", ())})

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
        return {each.name: getattr(self, each.name) for each in fields(self)}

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
                np.fromfile(part / "onsets", "<i4")
                if part.is_dir()
                else np.full(len(bounds) - 1, PLAIN, np.int32)
                for part, (_, bounds) in zip(self.parts, self.arrays, strict=True)
            ]
        )

    def document(self, number: int) -> np.ndarray:
        part = int(np.searchsorted(self._firsts, number, "right")) - 1
        (tokens, bounds), number = self.arrays[part], number - self._firsts[part]
        return tokens[bounds[number] : bounds[number + 1]]


def _write_tokens(files: Sequence[DataFile], how: Tokenizing, entry: Path) -> Summary:
    tokenizer = load_tokenizer(how.tokenizer_files) if is_tokenizer(how.tokenizer_files) else None
    encoder = Encoder(tokenizer, how)
    columns = [field_name(how.column)] if how.column else COLUMNS
    records = (
        record for file in files for record in read_records(file, columns, alone=len(files) == 1)
    )
    try:
        summary = write_batches(
            in_parallel(encoder, in_batches(records, lambda record: record.size)), entry
        )
    except RecursionError:  # on its way to a worker
        raise ValueError(
            f"a record of {files[0].path}, or of a file after it, is nested too deeply"
        ) from None
    if summary["tokens"] < 2:
        raise ValueError(
            "; ".join([f"{files[0].path} holds no text to train on", *summary["notes"]])
        )
    return summary | {"stops": list(dict.fromkeys(summary["stops"] + encoder.closing))}


def _scan(index: Path, vocabulary: int, entry: Path) -> Summary:
    """The entry only records that the check was made."""
    return {"checksum": scan(index, vocabulary)}


def prepare_corpus(files: Sequence[DataFile], how: Tokenizing) -> Corpus:
    """Reads and checks everything, so that a bad record stops the run before it starts."""
    corpus = Corpus([], [])
    if texts := [file for file in files if file.kind != "indexed"]:
        tokenizer = [(name, zlib.crc32(data)) for name, data in sorted(how.tokenizer_files.items())]
        key = how._replace(tokenizer_files={}), tokenizer, [file.kind for file in texts]
        entry, summary = cached(
            [file.path for file in texts], key, partial(_write_tokens, texts, how)
        )
        corpus.parts.append(entry)
        corpus.summaries.append(summary)
        for note in summary["notes"]:
            warnings.warn(note, stacklevel=1)
    for index in (file.path for file in files if file.kind == "indexed"):
        open_indexed(index)
        _, summary = cached(
            [index, partner(index, ".bin")], how.vocabulary, partial(_scan, index, how.vocabulary)
        )
        corpus.parts.append(index)
        corpus.summaries.append(summary)
    return corpus
