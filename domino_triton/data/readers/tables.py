"""Records from CSV files and spreadsheets: a record a row, under a header that may have titles above it."""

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
from ..limits import in_a_child
from .files import check_text, open_text
from .record import RECORD_LIMIT, Record, check_size
from .splits import is_held_out

TITLE_ROWS = 20  # that may stand above a header, or make up a sheet of notes
LINE_LIMIT = (
    2**20
)  # of one record, or blank one after another; a whole sheet of Excel's has as many
WORKBOOK_BYTES = 2**31  # of memory, for one workbook's cells
DELIMITERS = ",;\t|"
NO_DELIMITER = "\x1f"  # ASCII's unit separator
_TOTAL = re.compile(r"\s*(grand |sub ?)?totals?:?\s*", re.IGNORECASE)
_FIGURE = re.compile(r"[-+\d\s.,%]*")


class Row(NamedTuple):
    cells: list[str]
    where: str


def _known(cells: Iterable[str], columns: Collection[str]) -> list[str]:
    """Those of the cells that name a column that is read."""
    names = (field_name(cell) for cell in cells if len(cell) < 256)
    return [name for name in names if name in columns]


def _filled(cells: list[str]) -> list[str]:
    return [cell for cell in cells if cell.strip()]


def _is_title(cells: list[str], header: list[str], columns: Collection[str]) -> bool:
    """Whether a row above `header` is surely no record. In a file with no header, a record may have the cell "text"."""
    filled = _filled(cells)
    if (
        filled[0].startswith("```") or len(_known(cells, columns)) > 1
    ):  # Such a fence also ends the file.
        return False
    if len(filled) < max(len(_filled(header)), 2) or len(_known(header, columns)) > 1:
        return True
    return filled[0].startswith("#") or filled[0].rstrip().endswith(":")


def _no_header(where: str, cells: list[str]) -> ValueError:
    return ValueError(
        f"{where}: the table needs a header that names its columns, such as 'text', or 'prompt' and 'completion'; it "
        f"begins with {','.join(cells)[:80]!r}. --text-column takes any one named column as plain text"
    )


def _is_total(cells: list[str]) -> bool:
    label, *figures = _filled(cells)
    return bool(figures and _TOTAL.fullmatch(label)) and all(map(_FIGURE.fullmatch, figures))


def _records(rows: Iterable[Row], columns: Collection[str]) -> Iterator[Record]:
    """The records of a table, without its titles, blank rows, repeated headers and last row of totals."""
    rows = (row for row in rows if _filled(row.cells))
    top = list(islice(rows, TITLE_ROWS + 1))
    if not top:
        return
    # A title may be a column's name too, so the header is the widest row that has one, and the first such.
    widths = [len(_filled(row.cells)) if _known(row.cells, columns) else 0 for row in top]
    above = widths.index(max(widths))
    if not widths[above] or not all(
        _is_title(row.cells, top[above].cells, columns) for row in top[:above]
    ):
        raise _no_header(top[0].where, top[0].cells)
    header = top[above]
    names = [cell.strip() for cell in header.cells]
    known = _known(names, columns)
    if twice := [name for name in known if known.count(name) > 1]:
        raise ValueError(f"{header.where}: two columns are named {twice[0]!r}")
    if above:
        warnings.warn(
            f"{header.where}: left out {above} row(s) of titles above this header", stacklevel=1
        )

    rows = chain(top[above + 1 :], rows)
    row = next(rows, None)
    while row is not None:
        cells, where = row
        row = next(rows, None)
        if _filled(cells[len(names) :]) or any(names[len(cells) :]):
            raise ValueError(
                f"{where}: the row has {len(cells)} cell(s) and the header {len(names)}; "
                "a cell that holds the delimiter or a new line needs quotes"
            )
        if (
            row is None and len(known) == 1 and _is_total(cells)
        ):  # With more columns, it has no completion.
            warnings.warn(f"{where}: left out this row of totals", stacklevel=1)
        elif cells != header.cells:
            fields = {name: cell for name, cell in zip(names, cells, strict=False) if name}
            yield Record(fields, where, sum(map(len, cells)))


def _lines(file: IO[str], path: Path) -> Iterator[tuple[int, str]]:
    number, blank_lines, blank_size = 0, 0, 0
    while line := file.readline(RECORD_LIMIT + 2):
        number += 1
        if len(line) > RECORD_LIMIT:
            check_size(len(line) - 1, f"{path}, line {number}")
        if line.strip(DELIMITERS + " \n"):
            blank_lines = blank_size = 0
        else:
            blank_lines += 1
            blank_size += len(line)
        if blank_lines > LINE_LIMIT or blank_size > 4 * RECORD_LIMIT:
            raise ValueError(
                f"{path}, line {number}: the blank rows up to here are over the limit; remove them"
            )
        yield number, check_text(line, path, number).removeprefix("\ufeff")


def _rows(
    lines: Iterable[tuple[int, str]], path: Path, delimiter: str, padded: bool
) -> Iterator[Row]:
    """A CSV file's rows. Spaces before an opening quote are skipped; other spaces are text, unless it is `padded`."""
    taken: list[str] = []  # the lines of the row that is being read
    where, size = str(path), 0

    def take() -> Iterator[str]:
        nonlocal where, size
        for number, line in lines:
            if not taken:
                if not line.strip(delimiter + " \n"):
                    continue
                where, size = f"{path}, line {number}", 0
            size += len(line)
            check_size(size - 1, where)
            if len(taken) == LINE_LIMIT:
                raise ValueError(
                    f"{where}: the record is over the limit of {LINE_LIMIT:,} lines; is a quote open?"
                )
            taken.append(line)
            yield line

    try:
        for cells in csv.reader(take(), delimiter=delimiter, skipinitialspace=True, strict=True):
            if not padded:
                spaced = next(csv.reader(taken, delimiter=delimiter))
                if [cell.lstrip(" ") for cell in spaced] == [cell.lstrip(" ") for cell in cells]:
                    cells = spaced
            yield Row(cells, where)
            taken.clear()
    except csv.Error as error:
        raise ValueError(f"{where}: not valid CSV ({error})") from None


def _dialect(lines: Iterable[str], columns: Collection[str]) -> tuple[str, bool]:
    """The delimiter in the header among a file's first lines, and whether a space follows it.

    A table of one column has none, and what would be one stands unquoted in its cells.
    """
    for line in lines:
        if _known(re.split(f'[{DELIMITERS}"]', line), columns):
            with suppress(csv.Error):  # There is one cell, which may also be a title.
                dialect = csv.Sniffer().sniff(line, DELIMITERS)
                return dialect.delimiter, dialect.skipinitialspace
    return NO_DELIMITER, False


def read_csv(path: Path, columns: Collection[str]) -> Iterator[Record]:
    csv.field_size_limit(RECORD_LIMIT)
    with open_text(path) as file:
        delimiter, padded = _dialect(file.read(2**16).splitlines()[: 2 * TITLE_ROWS], columns)
    with open_text(path) as file:
        yield from _records(_rows(_lines(file, path), path, delimiter, padded), columns)


def _cell_text(value: Any) -> str:
    """A cell as a spreadsheet writes it to CSV in its general format. Dates are ISO's."""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, float):
        return f"{value:.15g}"
    if isinstance(value, datetime.datetime):
        return value.isoformat(" ")
    return str(value).replace("\r\n", "\n")


def _sheets(path: Path) -> dict[str, list[tuple[int, list[str]]]]:
    """Each sheet's rows that are not blank, with their numbers."""
    from python_calamine import CalamineError, CalamineWorkbook

    sheets = {}
    try:
        with path.open("rb") as file, CalamineWorkbook.from_filelike(file) as workbook:
            for name in workbook.sheet_names:
                sheet = workbook.get_sheet_by_name(name)
                rows = enumerate(sheet.to_python(), sheet.start[0] + 1 if sheet.start else 1)
                sheets[name] = [
                    (number, list(map(_cell_text, row))) for number, row in rows if set(row) != {""}
                ]
    except CalamineError as error:
        raise ValueError(f"{path} is not a sound spreadsheet: {error}") from None
    return sheets


def read_workbook(path: Path, columns: Collection[str]) -> Iterator[Record]:
    """The records of all sheets, but for a short one of notes beside the others."""
    try:
        sheets = in_a_child(
            _sheets, path, WORKBOOK_BYTES
        )  # A small file can describe billions of cells.
    except MemoryError:
        raise ValueError(
            f"{path} takes over {WORKBOOK_BYTES >> 30} GiB to open; save its table as CSV"
        ) from None
    tables = [
        name
        for name, rows in sheets.items()
        if any(_known(row, columns) for _, row in rows[: TITLE_ROWS + 1])
    ]
    if len(tables) > 1 and (held_out := [name for name in tables if is_held_out(name)]):
        raise ValueError(
            f"{path} has the sheet {held_out[0]!r}, which may be held out; save it as a file of its own"
        )
    for name, rows in sheets.items():
        is_notes = len(rows) <= TITLE_ROWS and all(len(_filled(cells)) <= 1 for _, cells in rows)
        if name in tables or not tables or not is_notes:
            yield from _records(
                (Row(cells, f"{path}, sheet {name!r}, row {n}") for n, cells in rows), columns
            )
        elif rows:
            warnings.warn(
                f"{path}: left out the sheet {name!r}, which has notes and no table", stacklevel=1
            )
