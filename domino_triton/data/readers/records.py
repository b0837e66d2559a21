"""Reads files a record at a time."""

import json
import re
import warnings
from collections.abc import Collection, Iterator
from itertools import count
from pathlib import Path
from typing import Any

from .files import DataFile, check_text, open_text
from .record import RECORD_LIMIT, Passage, Record, check_blank, check_size
from .tables import read_csv, read_workbook

BLOCK = 2**16  # characters of a text file
WINDOW = RECORD_LIMIT  # characters of a JSON file that are in memory ahead of a record's start, at the least
WRAPPERS = (
    "data",
    "records",
    "rows",
    "examples",
    "instances",
    "items",
)  # keys under which exports put their records
_DECODER = json.JSONDecoder()
_GAP = re.compile(r"[\s\ufeff,]*")  # Files joined with `cat` have BOMs inside.


def _text(path: Path) -> Iterator[Record]:
    """Cuts before white space, where tokenizers cut too. Blank lines at either end are dropped."""
    with open_text(path) as file:
        rest, line, first, blank = "", 1, True, 0
        while block := file.read(BLOCK):
            blank = blank + len(block) if block.isspace() else 0
            rest += check_text(block, path, line + (0 if blank else rest.count("\n")))
            check_blank(blank, f"{path}, line {line}")
            if blank:
                continue
            if first and (opening := re.match(r"\s*\n", rest)):
                rest, line = rest[opening.end() :], line + opening[0].count("\n")
            words = rest.rstrip()
            cut = len(words[: max(words.rfind("\n"), 0) or max(words.rfind(" "), 0)].rstrip())
            cut = cut or (len(words) // 2 if len(words) > 4 * BLOCK else 0)
            if len(block) == BLOCK and cut:
                yield Record(Passage(rest[:cut], first, False), f"{path}, line {line}", cut)
                rest, line, first = rest[cut:], line + rest.count("\n", 0, cut), False
        if rest.strip() or not first:
            yield Record(Passage(rest.rstrip(), first, True), f"{path}, line {line}", len(rest))


def _decoded(text: str, start: int, where: str) -> tuple[Any, int]:
    """The JSON value at `start`, and its end."""
    try:
        value, end = _DECODER.raw_decode(text, start)
    except RecursionError:
        raise ValueError(f"{where}: the record is nested too deeply") from None
    except json.JSONDecodeError as error:
        check_size(
            (len(text) if error.msg.startswith("Unterminated") else error.pos) - start, where
        )
        raise ValueError(f"{where}: not valid JSON ({error.msg.removesuffix(' at')})") from None
    except ValueError as error:  # an integer of thousands of digits
        raise ValueError(f"{where}: not valid JSON ({error})") from None
    check_size(end - start, where)
    return value, end


def _json(path: Path) -> Iterator[Record]:
    """Values one after another, or in arrays.

    Python's decoder is asked for one at a time. The streaming libraries refuse NaN, or do not say where a value began.
    """
    text, at, line, in_array, ended = "", 0, 1, False, False
    with open_text(path) as file:
        blank = 0
        while at < len(text) or not ended:
            if not ended and len(text) - at <= WINDOW:
                more = file.read(WINDOW + 1)
                text, at, ended = check_text(text[at:] + more, path, line), 0, not more
                continue
            where = f"{path}, line {line}"
            gap = _GAP.match(text, at)
            if gap and gap.end() > at:
                end = gap.end()
                blank += end - at
                check_blank(blank, where)
            elif text[at] == ("]" if in_array else "["):
                end, in_array = at + 1, not in_array
            else:
                value, end = _decoded(text, at, where)
                blank = 0
                yield Record(value, where, end - at)
            line += text.count("\n", at, end)
            at = end
    if in_array:
        raise ValueError(f"{path}, line {line}: the array is not closed, so the file is cut short")


def _unwrapped(records: Iterator[Record], columns: Collection[str]) -> Iterator[Record]:
    """Of an object such as {"version": "1.0", "data": [...]}, the records inside."""
    for record in records:
        fields = (
            record.value
            if isinstance(record.value, dict) and record.value.keys().isdisjoint(columns)
            else {}
        )
        lists = [
            key
            for key, value in fields.items()
            if value and isinstance(value, list) and type(value[0]) is dict
        ]
        if len(lists) != 1 or lists[0] not in WRAPPERS:
            yield record
            continue
        inner = fields[lists[0]]
        for number, value in enumerate(inner):
            yield Record(value, f"{record.where}, {lists[0]}[{number}]", record.size // len(inner))


def _batches(file: DataFile) -> Iterator[Any]:
    import pyarrow.ipc
    import pyarrow.parquet

    if file.kind == "parquet":
        parquet = pyarrow.parquet.ParquetFile(file.path)
        for group in map(parquet.metadata.row_group, range(parquet.num_row_groups)):
            check_size(
                group.total_byte_size // max(4 * group.num_rows, 1), str(file.path)
            )  # before it is unpacked
        yield from parquet.iter_batches(64)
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


def _arrow(file: DataFile) -> Iterator[Record]:
    import pyarrow

    numbers = count(1)
    try:
        for batch in _batches(file):
            size = batch.nbytes // max(len(batch), 1)
            for row in batch.to_pylist(maps_as_pydicts="lossy"):
                yield Record(row, f"{file.path}, row {next(numbers)}", size, columnar=True)
    except (pyarrow.ArrowException, OSError) as error:
        raise ValueError(f"{file.path} is not a sound {file.kind.title()} file: {error}") from None


def read_records(file: DataFile, columns: Collection[str], alone: bool = True) -> Iterator[Record]:
    """A file's records. `columns` are the fields that are read. Among other files an empty one gets a warning."""
    if file.kind == "text":
        records = _text(file.path)
    elif file.kind == "json":
        records = _unwrapped(_json(file.path), columns)
    elif file.kind == "csv":
        records = read_csv(file.path, columns)
    elif file.kind == "workbook":
        records = read_workbook(file.path, columns)
    else:
        records = _arrow(file)
    first = next(records, None)
    if first is not None:
        yield first
        yield from records
    elif not alone:
        warnings.warn(f"{file.path} is empty", stacklevel=1)
