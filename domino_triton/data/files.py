"""Finds data files, and opens text however it was saved."""

import gzip
import io
import json
import re
import sysconfig
import warnings
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

KINDS = {
    **dict.fromkeys((".txt", ".text", ".md", ".rst", ".py"), "text"),
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "json"),
    **dict.fromkeys((".bin", ".idx"), "indexed"),
    ".parquet": "parquet",
}
REFUSED = (".csv", ".tsv", ".xlsx", ".pkl", ".pickle", ".pt", ".npy", ".npz", ".arrow", ".zip", ".tar", ".zst", ".pdf")
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def kind_of(path: Path) -> str:
    if _suffix(path) in REFUSED:
        raise ValueError(
            f"{path} is a {_suffix(path)} file; data is text, JSON, JSON Lines, Parquet, or .bin with .idx"
        )
    return KINDS.get(_suffix(path), "text")


def partner(path: Path, suffix: str) -> Path:
    """The other half of an indexed data set, in whichever case its extension is."""
    stem = path.with_suffix("") if _suffix(path) in (".bin", ".idx") else path
    options = [stem.with_name(stem.name + ending) for ending in (suffix, suffix.upper())]
    return next((option for option in options if option.is_file()), options[0])


def _in_folder(folder: Path) -> list[Path]:
    visible = [
        p for p in folder.rglob("*") if p.is_file() and not any(n[0] == "." for n in p.relative_to(folder).parts)
    ]
    if not (known := sorted((path for path in visible if _suffix(path) in KINDS), key=lambda p: str(p).lower())):
        raise ValueError(f"{folder} holds no {', '.join(KINDS)} file")
    if others := sorted(set(visible) - set(known)):
        warnings.warn(
            f"left out {len(others)} file(s) of other kinds in {folder}, such as {others[0].name}", stacklevel=1
        )
    return known


def find_files(names: Sequence[str]) -> list[Path]:
    """With no names, the Python standard library's own source files. An indexed data set appears as its .idx."""
    if not names:
        return sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    found: list[Path] = []
    for path in (Path(name).expanduser() for name in names):
        if not path.exists() and not partner(path, ".idx").is_file():
            raise FileNotFoundError(f"data file {path} does not exist")
        found += _in_folder(path) if path.is_dir() else [path if path.exists() else partner(path, ".idx")]
    indexed = dict.fromkeys(partner(path, ".idx") for path in found if kind_of(path) == "indexed")
    return [*(path for path in found if kind_of(path) != "indexed"), *indexed]


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Undoes gzip, a BOM, UTF-16 or UTF-32, and CRLF. Bytes that are not text are left for `check_text` to name."""
    with path.open("rb") as raw:
        stream = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
        try:
            encoding = json.detect_encoding(stream.peek(4)[:4])
            yield io.TextIOWrapper(stream, encoding, errors="surrogateescape")
        except (EOFError, zlib.error, gzip.BadGzipFile, UnicodeDecodeError) as error:
            raise ValueError(f"{path} is cut short or damaged: {error}") from None


def check_text(text: str, path: Path, line: int) -> str:
    """`line` is where the text begins."""
    if match := _NOT_TEXT.search(text):
        line += text.count("\n", 0, match.start())
        raise ValueError(f"{path}, line {line}: this is not UTF-8 or UTF-16 text; save the file as UTF-8")
    return text
