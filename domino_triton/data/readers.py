"""Reads files a record at a time, so that memory does not grow with them."""

import json
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from .files import check_text, kind_of, open_text

BLOCK = 2**16  # characters
RECORD_LIMIT = 2**24
_GAP = re.compile(r"[\s\ufeff]*")  # Files joined with `cat` have BOMs inside.


class Passage(NamedTuple):
    """A stretch of a text file, which is one document however long it is."""

    text: str
    first: bool
    last: bool


class Record(NamedTuple):
    value: Any
    where: str


def check_size(characters: int, where: str) -> None:
    if characters > RECORD_LIMIT:
        raise ValueError(f"{where}: the record is over the limit of {RECORD_LIMIT:,} characters; split it")


def _text(path: Path) -> Iterator[Record]:
    """Cuts before white space, where tokenizers cut too. Blank lines at either end are dropped."""
    with open_text(path) as file:
        rest, line, first = "", 1, True
        while block := file.read(BLOCK):
            rest += check_text(block, path, line + rest.count("\n"))
            if first and (blank := re.match(r"\s*\n", rest)):
                rest, line = rest[blank.end() :], line + blank[0].count("\n")
            words = rest.rstrip()
            cut = len(words[: max(words.rfind("\n"), 0) or max(words.rfind(" "), 0)].rstrip())
            cut = cut or (len(rest) // 2 if len(rest) > 4 * BLOCK else 0)
            if len(block) == BLOCK and cut:
                yield Record(Passage(rest[:cut], first, False), f"{path}, line {line}")
                rest, line, first = rest[cut:], line + rest.count("\n", 0, cut), False
        if rest.strip() or not first:
            yield Record(Passage(rest.rstrip(), first, True), f"{path}, line {line}")


class _JsonStream:
    """Values one after another, or inside one array."""

    def __init__(self, file: Any, path: Path) -> None:
        self.file, self.path, self.text, self.at, self.line = file, path, "", 0, 1

    def _more(self) -> bool:
        block = self.file.read(max(BLOCK, len(self.text) - self.at))
        self.text, self.at = self.text[self.at :], 0
        self.text += check_text(block, self.path, self.line + self.text.count("\n"))
        return bool(block)

    def _advance(self, to: int) -> None:
        self.line, self.at = self.line + self.text.count("\n", self.at, to), to

    def peek(self) -> str:
        """The next character that is not white space; empty at the end."""
        while True:
            gap = _GAP.match(self.text, self.at)
            self._advance(gap.end() if gap else self.at)
            if self.at < len(self.text) or not self._more():
                return self.text[self.at : self.at + 1]

    def take(self, character: str) -> bool:
        found = self.peek() == character
        self.at += found
        return found

    def value(self) -> Record:
        self.peek()
        where = f"{self.path}, line {self.line}"
        while True:
            try:
                value, end = json.JSONDecoder().raw_decode(self.text, self.at)
            except RecursionError:
                raise ValueError(f"{where}: the record is nested too deeply") from None
            except json.JSONDecodeError as error:
                value, end = None, len(self.text)
                unfinished = error.msg.startswith("Unterminated") or error.pos > end - 10
                if end - self.at <= RECORD_LIMIT:
                    if unfinished and self._more():
                        continue
                    raise ValueError(f"{where}: not valid JSON ({error.msg.removesuffix(' at')})") from None
            check_size(end - self.at, where)
            self._advance(end)
            return Record(value, where)


def _json(path: Path) -> Iterator[Record]:
    with open_text(path) as file:
        stream = _JsonStream(file, path)
        while stream.peek():
            if not stream.take("["):
                yield stream.value()
                stream.take(",")
                continue
            while not stream.take("]"):
                if not stream.peek():
                    raise ValueError(f"{path}, line {stream.line}: the array is not closed, so the file is cut short")
                yield stream.value()
                stream.take(",")


def _parquet(path: Path) -> Iterator[Record]:
    try:
        import pyarrow.parquet
    except ImportError:
        raise ValueError(f"{path} needs pyarrow; install this package's [parquet] extra") from None
    try:
        batches = pyarrow.parquet.ParquetFile(path).iter_batches(64)
        for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
            yield Record(row, f"{path}, row {number}")
    except (pyarrow.ArrowException, OSError) as error:
        raise ValueError(f"{path} is not a sound Parquet file: {error}") from None


def read_records(path: Path, alone: bool = True) -> Iterator[Record]:
    """Among other files, an empty one would pass unnoticed, so it gets a warning."""
    records = {"text": _text, "json": _json, "parquet": _parquet}[kind_of(path)](path)
    if (first := next(records, None)) is not None:
        yield first
        yield from records
    elif not alone:
        warnings.warn(f"{path} is empty", stacklevel=1)
