"""Reads files a record at a time."""

import csv
import json
import re
import warnings
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import chain, count, islice
from pathlib import Path
from typing import Any, NamedTuple

from .files import DataFile, check_text, open_text

BLOCK = 2**16  # characters
RECORD_LIMIT = 2**24
DOCUMENT_LIMIT = 2**31  # of JSON that is not a record a line, and so is held whole
TITLE_LINES = 10  # that a spreadsheet may have above its header
_DECODER = json.JSONDecoder()
_GAP = re.compile(r"[\s\ufeff,]*")  # Files joined with `cat` have BOMs inside.


class Passage(NamedTuple):
    """A stretch of a text file, which is one document however long it is."""

    text: str
    first: bool
    last: bool


class Record(NamedTuple):
    value: Any
    where: str
    size: int  # about, in characters
    columnar: bool = False  # A table fills in nulls for the keys that other rows have.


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
                yield Record(Passage(rest[:cut], first, False), f"{path}, line {line}", cut)
                rest, line, first = rest[cut:], line + rest.count("\n", 0, cut), False
        if rest.strip() or not first:
            yield Record(Passage(rest.rstrip(), first, True), f"{path}, line {line}", len(rest))


class _Unfinished(ValueError):
    """The text ended inside a value."""


def _values(text: str, path: Path, line: int) -> Iterator[Record]:
    """JSON values one after another, or inside arrays. `line` is where the text begins."""
    decode, at, counted, in_array = _DECODER.raw_decode, 0, 0, False
    while (at := gap.end() if (gap := _GAP.match(text, at)) else at) < len(text):
        line, counted = line + text.count("\n", counted, at), at
        if text[at] == ("]" if in_array else "["):
            at, in_array = at + 1, not in_array
            continue
        where = f"{path}, line {line}"
        try:
            value, at = decode(text, at)
        except RecursionError:
            raise ValueError(f"{where}: the record is nested too deeply") from None
        except json.JSONDecodeError as error:
            kind = _Unfinished if error.pos == len(text) else ValueError
            raise kind(f"{where}: not valid JSON ({error.msg.removesuffix(' at')})") from None
        check_size(at - counted, where)
        yield Record(value, where, at - counted)
    if in_array:
        line += text.count("\n", counted)
        raise ValueError(f"{path}, line {line}: the array is not closed, so the file is cut short")


def _json(path: Path) -> Iterator[Record]:
    """A line at a time, until an array or a record goes on past its line; from there on, whole."""
    with open_text(path) as file:
        for line in count(1):
            if not (text := check_text(file.readline(RECORD_LIMIT + 2), path, line)):
                return
            if not text.lstrip().startswith("["):
                check_size(len(text) - 1, f"{path}, line {line}")
                with suppress(_Unfinished):
                    yield from list(_values(text, path, line))
                    continue
            text += check_text(file.read(DOCUMENT_LIMIT), path, line + text.count("\n"))
            if len(text) > DOCUMENT_LIMIT:
                raise ValueError(f"{path} is JSON of over {DOCUMENT_LIMIT:,} characters; save it as a record a line")
            yield from _values(text, path, line)


def _header(lines: list[str], known: Collection[str], delimiters: str) -> tuple[int, str]:
    """Its place and its delimiter: the first line that names a known column under titles, or else the first line."""
    filled = []
    for number, line in enumerate(lines):
        cuts = {mark: [cell.strip() for cell in next(csv.reader([line], delimiter=mark), [])] for mark in delimiters}
        mark = max(cuts, key=lambda mark: (any(c in known or c.lower() in known for c in cuts[mark]), len(cuts[mark])))
        if any(cell in known or cell.lower() in known for cell in cuts[mark]):
            return number, mark
        filled += [(number, mark)] if any(cuts[mark]) else []
        if sum(map(bool, cuts[mark])) > 1 and not line.startswith("#"):
            break
    return filled[0] if filled else (0, delimiters[0])


def _csv(path: Path, known: Collection[str]) -> Iterator[Record]:
    csv.field_size_limit(RECORD_LIMIT)
    with open_text(path) as file:
        lines = (check_text(line, path, number) for number, line in enumerate(file, 1))
        top, where = list(islice(lines, TITLE_LINES)), str(path)
        try:
            above, mark = _header(top, known, "\t,;|" if ".tsv" in path.name.lower() else ",;\t|")
            rows = csv.reader(chain(top[above:], lines), delimiter=mark, strict=True)
            header = next(rows, [])
            names = [name.lower() if name.lower() in known else name for name in map(str.strip, header)]
            if twice := [name for name in known if names.count(name) > 1]:
                raise ValueError(f"{path}, line {above + 1}: two columns are named {twice[0]!r}")
            where = f"{path}, line {above + rows.line_num + 1}"
            for row in rows:
                if any(map(str.strip, row)) and row != header:
                    if any(row[len(names) :]) or any(names[len(row) :]):
                        cells = f"the row has {len(row)} cell(s) and the header {len(names)}"
                        raise ValueError(f"{where}: {cells}; a cell that holds {mark!r} or a new line needs quotes")
                    yield Record({k: v for k, v in zip(names, row, strict=False) if k}, where, sum(map(len, row)))
                where = f"{path}, line {above + rows.line_num + 1}"
        except csv.Error as error:
            raise ValueError(f"{where}: not valid CSV ({error})") from None


def _batches(file: DataFile) -> Iterator[Any]:
    import pyarrow.ipc
    import pyarrow.parquet

    if file.kind == "parquet":
        yield from pyarrow.parquet.ParquetFile(file.path).iter_batches(64)
        return
    with pyarrow.memory_map(str(file.path)) as source:
        if source.read_at(6, 0) == b"ARROW1":  # Feather's form; `save_to_disk` writes a stream.
            reader = pyarrow.ipc.open_file(source)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = pyarrow.ipc.open_stream(source)
        for batch in batches:
            batch.validate(full=True)
            yield from (batch.slice(at, 64) for at in range(0, len(batch), 64))


def _table(file: DataFile) -> Iterator[Record]:
    import pyarrow

    numbers = count(1)
    try:
        for batch in _batches(file):
            size = batch.nbytes // max(len(batch), 1)
            for row in batch.to_pylist(maps_as_pydicts="lossy"):
                yield Record(row, f"{file.path}, row {next(numbers)}", size, columnar=True)
    except (pyarrow.ArrowException, OSError) as error:
        raise ValueError(f"{file.path} is not a sound {file.kind.title()} file: {error}") from None


def read_records(file: DataFile, columns: Collection[str] = (), alone: bool = True) -> Iterator[Record]:
    """`columns` are those by which a header is known. Among other files an empty one gets a warning."""
    if file.kind == "text":
        records = _text(file.path)
    elif file.kind == "json":
        records = _json(file.path)
    else:
        records = _csv(file.path, columns) if file.kind == "csv" else _table(file)
    if (first := next(records, None)) is not None:
        yield first
        yield from records
    elif not alone:
        warnings.warn(f"{file.path} is empty", stacklevel=1)
