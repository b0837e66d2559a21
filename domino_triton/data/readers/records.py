"""Reads a file a record at a time: text, JSON, Parquet and Arrow here, and tables in tables.py."""

import json
import re
import warnings
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from .files import (
    RECORD_LIMIT,
    DataFile,
    DataRecord,
    Passage,
    check_blank_size,
    check_record_size,
    check_text,
    open_text,
)
from .tables import read_csv, read_workbook

BLOCK = 2**16  # characters that are read from a text file at once
# At least so many characters of a JSON file are in memory ahead of a record's start.
WINDOW = RECORD_LIMIT
ARROW_ROWS = 64  # rows that become Python objects at once
# The keys under which exports put their records.
WRAPPERS = ("data", "records", "rows", "examples", "instances", "items")

_DECODER = json.JSONDecoder()
_GAP = re.compile(r"[\s\ufeff,]*")  # Files joined with `cat` have BOMs inside.


def read_records(
    file: DataFile,
    columns: Collection[str],
    alone: bool = True,
) -> Iterator[DataRecord]:
    """Yields a file's records. `columns` are the fields that will be read.

    An empty file gets a warning, unless it is `alone`: then the caller refuses it.
    """
    if file.kind == "text":
        records = _read_passages(file.path)
    elif file.kind == "json":
        records = _unwrap(_read_json(file.path), columns)
    elif file.kind == "csv":
        records = read_csv(file.path, columns)
    elif file.kind == "workbook":
        records = read_workbook(file.path, columns)
    else:
        records = _read_arrow(file)
    first = next(records, None)
    if first is not None:
        yield first
        yield from records
    elif not alone:
        warnings.warn(f"{file.path} is empty", stacklevel=1)


def _read_passages(path: Path) -> Iterator[DataRecord]:
    """Reads a text file in passages. Blank lines at either end are dropped."""
    unsent = ""
    line = 1  # where `unsent` begins
    first = True
    blank = 0  # characters in the latest run of blank blocks
    with open_text(path) as file:
        while block := file.read(BLOCK):
            blank = blank + len(block) if block.isspace() else 0
            block_line = line if blank else line + unsent.count("\n")
            unsent += check_text(block, path, block_line)
            check_blank_size(blank, f"{path}, line {line}")
            if blank:
                continue
            blank_lines = re.match(r"\s*\n", unsent) if first else None
            if blank_lines:
                unsent = unsent[blank_lines.end() :]
                line += blank_lines[0].count("\n")
            end = _passage_end(unsent)
            if len(block) == BLOCK and end:
                yield DataRecord(Passage(unsent[:end], first, False), f"{path}, line {line}", end)
                line += unsent.count("\n", 0, end)
                unsent = unsent[end:]
                first = False
        if unsent.strip() or not first:
            passage = Passage(unsent.rstrip(), first, True)
            yield DataRecord(passage, f"{path}, line {line}", len(unsent))


def _passage_end(text: str) -> int:
    """Returns where to cut the text: before white space, as tokenizers do. 0 waits for more."""
    words = text.rstrip()
    gap = words.rfind("\n")
    if gap <= 0:
        gap = max(words.rfind(" "), 0)
    end = len(words[:gap].rstrip())
    if not end and len(words) > 4 * BLOCK:
        return len(words) // 2
    return end


def _read_json(path: Path) -> Iterator[DataRecord]:
    """Reads JSON values that stand one after another, or in arrays.

    Python's decoder is asked for one at a time. The streaming libraries refuse NaN, or do not say
    where a value began.
    """
    text = ""  # a window on the file
    start = 0  # of what is unread in it
    line = 1
    blank = 0  # characters since the last value
    in_array = False
    file_ended = False
    with open_text(path) as file:
        while start < len(text) or not file_ended:
            if not file_ended and len(text) - start <= WINDOW:
                more = file.read(WINDOW + 1)
                text = check_text(text[start:] + more, path, line)
                start = 0
                file_ended = not more
                continue
            where = f"{path}, line {line}"
            gap = _GAP.match(text, start)
            if gap and gap.end() > start:
                end = gap.end()
                blank += end - start
                check_blank_size(blank, where)
            elif text[start] == ("]" if in_array else "["):
                end = start + 1
                in_array = not in_array
            else:
                value, end = _decode(text, start, where)
                blank = 0
                yield DataRecord(value, where, end - start)
            line += text.count("\n", start, end)
            start = end
    if in_array:
        raise ValueError(f"{path}, line {line}: the array is not closed, so the file is cut short")


def _decode(text: str, start: int, where: str) -> tuple[Any, int]:
    """Returns the JSON value at `start`, and its end."""
    try:
        value, end = _DECODER.raw_decode(text, start)
    except RecursionError:
        raise ValueError(f"{where}: the record is nested too deeply") from None
    except json.JSONDecodeError as error:
        reached = len(text) if error.msg.startswith("Unterminated") else error.pos
        check_record_size(reached - start, where)
        raise ValueError(f"{where}: not valid JSON ({error.msg.removesuffix(' at')})") from None
    except ValueError as error:  # an integer of thousands of digits
        raise ValueError(f"{where}: not valid JSON ({error})") from None
    check_record_size(end - start, where)
    return value, end


def _unwrap(records: Iterator[DataRecord], columns: Collection[str]) -> Iterator[DataRecord]:
    """Replaces an object such as {"version": "1.0", "data": [...]} by the records inside it."""
    for record in records:
        key = _wrapper_key(record.value, columns)
        if key is None:
            yield record
            continue
        inner = record.value[key]
        for index, value in enumerate(inner):
            yield DataRecord(value, f"{record.where}, {key}[{index}]", record.size // len(inner))


def _wrapper_key(value: Any, columns: Collection[str]) -> str | None:
    if not isinstance(value, dict) or not value.keys().isdisjoint(columns):
        return None
    lists_of_objects = [
        key
        for key, field in value.items()
        if field and isinstance(field, list) and type(field[0]) is dict
    ]
    if len(lists_of_objects) == 1 and lists_of_objects[0] in WRAPPERS:
        return lists_of_objects[0]
    return None


def _read_arrow(file: DataFile) -> Iterator[DataRecord]:
    import pyarrow

    read_batches = _parquet_batches if file.kind == "parquet" else _arrow_batches
    number = 0
    try:
        for batch in read_batches(file.path):
            size = batch.nbytes // max(len(batch), 1)
            for row in batch.to_pylist(maps_as_pydicts="lossy"):
                number += 1
                yield DataRecord(row, f"{file.path}, row {number}", size, columnar=True)
    except (pyarrow.ArrowException, OSError) as error:
        raise ValueError(f"{file.path} is not a sound {file.kind.title()} file: {error}") from None


def _parquet_batches(path: Path) -> Iterator[Any]:
    import pyarrow.parquet

    parquet = pyarrow.parquet.ParquetFile(path)
    # Records that are too large are refused before they are unpacked.
    for index in range(parquet.num_row_groups):
        group = parquet.metadata.row_group(index)
        check_record_size(group.total_byte_size // max(4 * group.num_rows, 1), str(path))
    yield from parquet.iter_batches(ARROW_ROWS)


def _arrow_batches(path: Path) -> Iterator[Any]:
    import pyarrow.ipc

    with pyarrow.memory_map(str(path)) as source:
        if source.read_at(6, 0) == b"ARROW1":  # Feather's form; `save_to_disk` writes a stream.
            reader = pyarrow.ipc.open_file(source)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = pyarrow.ipc.open_stream(source)
        for batch in batches:
            batch.validate(full=True)
            for start in range(0, len(batch), ARROW_ROWS):
                yield batch.slice(start, ARROW_ROWS)
