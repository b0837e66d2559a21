"""Reads CSV files and spreadsheets: a record a row, under a header that may have titles above."""

import csv
import datetime
import re
import warnings
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any, NamedTuple

from ..fields import field_name
from ..limits import call_in_child
from .files import RECORD_LIMIT, DataRecord, check_record_size, check_text, open_text
from .splits import is_held_out

TITLE_ROWS = 20  # so many may stand above a header, or make up a sheet of notes
# Lines in one record, or blank lines one after another. A whole sheet of Excel's has as many.
LINE_LIMIT = 2**20
WORKBOOK_BYTES = 2**31  # of memory, for one workbook's cells
DELIMITERS = ",;\t|"
NO_DELIMITER = "\x1f"  # ASCII's unit separator

_TOTAL = re.compile(r"\s*(grand |sub ?)?totals?:?\s*", re.IGNORECASE)
_FIGURE = re.compile(r"[-+\d\s.,%]*")

Sheet = list[tuple[int, list[str]]]  # the rows that are not blank: each one's number and cells


class TableRow(NamedTuple):
    cells: list[str]
    where: str


def read_csv(path: Path, columns: Collection[str]) -> Iterator[DataRecord]:
    csv.field_size_limit(RECORD_LIMIT)
    with open_text(path) as file:
        first_lines = file.read(2**16).splitlines()[: 2 * TITLE_ROWS]
        delimiter, padded = _csv_dialect(first_lines, columns)
    with open_text(path) as file:
        rows = _csv_rows(_numbered_lines(file, path), path, delimiter, padded)
        yield from _records(rows, columns)


def read_workbook(path: Path, columns: Collection[str]) -> Iterator[DataRecord]:
    """Yields the records of all sheets, but for a short one of notes beside the others."""
    try:
        # A small file can describe billions of cells.
        sheets = call_in_child(_read_sheets, path, WORKBOOK_BYTES)
    except MemoryError:
        raise ValueError(
            f"{path} takes over {WORKBOOK_BYTES >> 30} GiB to open; save its table as CSV"
        ) from None
    tables = [name for name, sheet in sheets.items() if _has_header(sheet, columns)]
    held_out = [name for name in tables if is_held_out(name)] if len(tables) > 1 else []
    if held_out:
        raise ValueError(
            f"{path} has the sheet {held_out[0]!r}, which may be held out; "
            "save it as a file of its own"
        )
    for name, sheet in sheets.items():
        if name in tables or not tables or not _is_notes(sheet):
            rows = (TableRow(cells, f"{path}, sheet {name!r}, row {n}") for n, cells in sheet)
            yield from _records(rows, columns)
        elif sheet:
            warnings.warn(
                f"{path}: left out the sheet {name!r}, which has notes and no table",
                stacklevel=1,
            )


# From rows to records


def _records(rows: Iterable[TableRow], columns: Collection[str]) -> Iterator[DataRecord]:
    """Yields a table's records, without its titles, blank rows, repeated headers and totals."""
    rows = (row for row in rows if _filled(row.cells))
    top = list(islice(rows, TITLE_ROWS + 1))
    if not top:
        return
    titles = _count_titles(top, columns)
    header = top[titles]
    names = [cell.strip() for cell in header.cells]
    known = _known_columns(names, columns)
    repeated = [name for name in known if known.count(name) > 1]
    if repeated:
        raise ValueError(f"{header.where}: two columns are named {repeated[0]!r}")
    if titles:
        warnings.warn(
            f"{header.where}: left out {titles} row(s) of titles above this header",
            stacklevel=1,
        )

    rows = chain(top[titles + 1 :], rows)
    following = next(rows, None)
    while following is not None:
        cells, where = following
        following = next(rows, None)
        if _filled(cells[len(names) :]) or any(names[len(cells) :]):
            raise ValueError(
                f"{where}: the row has {len(cells)} cell(s) and the header {len(names)}; "
                "a cell that holds the delimiter or a new line needs quotes"
            )
        # With more known columns, a row of totals has no completion, and is left out for that.
        if following is None and len(known) == 1 and _is_total(cells):
            warnings.warn(f"{where}: left out this row of totals", stacklevel=1)
        elif cells != header.cells:
            fields = {name: cell for name, cell in zip(names, cells, strict=False) if name}
            yield DataRecord(fields, where, sum(map(len, cells)))


def _count_titles(top: list[TableRow], columns: Collection[str]) -> int:
    """Returns how many of a table's first rows stand above its header.

    A title may be a column's name too, so the header is the first of the widest rows that have one.
    """
    widths = [len(_filled(row.cells)) if _known_columns(row.cells, columns) else 0 for row in top]
    index = widths.index(max(widths))
    header = top[index].cells
    if widths[index] and all(_is_title(row.cells, header, columns) for row in top[:index]):
        return index
    raise ValueError(
        f"{top[0].where}: the table needs a header that names its columns, such as 'text', or "
        f"'prompt' and 'completion'; it begins with {','.join(top[0].cells)[:80]!r}. "
        "--text-column takes any one named column as plain text"
    )


def _known_columns(cells: Iterable[str], columns: Collection[str]) -> list[str]:
    """Returns those of `columns` that the cells name."""
    names = (field_name(cell) for cell in cells if len(cell) < 256)
    return [name for name in names if name in columns]


def _filled(cells: list[str]) -> list[str]:
    return [cell for cell in cells if cell.strip()]


def _is_title(cells: list[str], header: list[str], columns: Collection[str]) -> bool:
    """Whether a row above `header` is surely no record.

    In a file with no header, what looks like one may be a record that has the cell "text".
    """
    filled = _filled(cells)
    if filled[0].startswith("```"):  # Such a fence also ends the file.
        return False
    if len(_known_columns(cells, columns)) > 1:
        return False
    if len(filled) < max(len(_filled(header)), 2) or len(_known_columns(header, columns)) > 1:
        return True
    return filled[0].startswith("#") or filled[0].rstrip().endswith(":")


def _is_total(cells: list[str]) -> bool:
    label, *figures = _filled(cells)
    return bool(figures and _TOTAL.fullmatch(label)) and all(map(_FIGURE.fullmatch, figures))


# CSV


def _csv_dialect(lines: Iterable[str], columns: Collection[str]) -> tuple[str, bool]:
    """Returns the header's delimiter, and whether a space follows it.

    A table of one column has no delimiter, and what would be one stands unquoted in its cells.
    """
    for line in lines:
        if _known_columns(re.split(f'[{DELIMITERS}"]', line), columns):
            with suppress(csv.Error):  # There is one cell, which may also be a title.
                dialect = csv.Sniffer().sniff(line, DELIMITERS)
                return dialect.delimiter, dialect.skipinitialspace
    return NO_DELIMITER, False


def _numbered_lines(file: IO[str], path: Path) -> Iterator[tuple[int, str]]:
    number = 0
    blank_lines = 0
    blank_size = 0
    while line := file.readline(RECORD_LIMIT + 2):
        number += 1
        if len(line) > RECORD_LIMIT:
            check_record_size(len(line) - 1, f"{path}, line {number}")
        if line.strip(DELIMITERS + " \n"):
            blank_lines = 0
            blank_size = 0
        else:
            blank_lines += 1
            blank_size += len(line)
        if blank_lines > LINE_LIMIT or blank_size > 4 * RECORD_LIMIT:
            raise ValueError(
                f"{path}, line {number}: the blank rows up to here are over the limit; remove them"
            )
        yield number, check_text(line, path, number).removeprefix("\ufeff")


def _csv_rows(
    lines: Iterable[tuple[int, str]],
    path: Path,
    delimiter: str,
    padded: bool,
) -> Iterator[TableRow]:
    """Parses a CSV file's rows.

    Spaces before an opening quote are skipped. Other spaces are text, unless the file is `padded`.
    """
    # These describe the row that is being read.
    row_lines: list[str] = []
    where = str(path)
    size = 0

    def feed() -> Iterator[str]:
        nonlocal where, size
        for number, line in lines:
            if not row_lines:
                if not line.strip(delimiter + " \n"):
                    continue
                where = f"{path}, line {number}"
                size = 0
            size += len(line)
            check_record_size(size - 1, where)
            if len(row_lines) == LINE_LIMIT:
                raise ValueError(
                    f"{where}: the record is over the limit of {LINE_LIMIT:,} lines; "
                    "is a quote open?"
                )
            row_lines.append(line)
            yield line

    try:
        for cells in csv.reader(feed(), delimiter=delimiter, skipinitialspace=True, strict=True):
            if not padded:
                spaced = next(csv.reader(row_lines, delimiter=delimiter))
                if [cell.lstrip(" ") for cell in spaced] == [cell.lstrip(" ") for cell in cells]:
                    cells = spaced
            yield TableRow(cells, where)
            row_lines.clear()
    except csv.Error as error:
        raise ValueError(f"{where}: not valid CSV ({error})") from None


# Spreadsheets


def _read_sheets(path: Path) -> dict[str, Sheet]:
    from python_calamine import CalamineError, CalamineWorkbook

    sheets = {}
    try:
        with path.open("rb") as file, CalamineWorkbook.from_filelike(file) as workbook:
            for name in workbook.sheet_names:
                sheet = workbook.get_sheet_by_name(name)
                first_number = sheet.start[0] + 1 if sheet.start else 1
                sheets[name] = [
                    (number, list(map(_cell_text, row)))
                    for number, row in enumerate(sheet.to_python(), first_number)
                    if set(row) != {""}
                ]
    except CalamineError as error:
        raise ValueError(f"{path} is not a sound spreadsheet: {error}") from None
    return sheets


def _cell_text(value: Any) -> str:
    """Spells a cell as a spreadsheet writes it to CSV in its general format. Dates are ISO's."""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, float):
        return f"{value:.15g}"
    if isinstance(value, datetime.datetime):
        return value.isoformat(" ")
    return str(value).replace("\r\n", "\n")


def _has_header(sheet: Sheet, columns: Collection[str]) -> bool:
    return any(_known_columns(cells, columns) for _, cells in sheet[: TITLE_ROWS + 1])


def _is_notes(sheet: Sheet) -> bool:
    return len(sheet) <= TITLE_ROWS and all(len(_filled(cells)) <= 1 for _, cells in sheet)
