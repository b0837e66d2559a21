"""What kind of data a file holds, and its text however it was saved."""

import bz2
import gzip
import io
import json
import lzma
import re
import warnings
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, TextIO

KINDS = {
    **dict.fromkeys((".txt", ".text", ".md", ".rst", ".py"), "text"),
    **dict.fromkeys((".json", ".jsonl", ".ndjson", ".jsonlines", ".jl"), "json"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    **dict.fromkeys((".arrow", ".feather"), "arrow"),
    **dict.fromkeys((".bin", ".idx"), "indexed"),
    ".parquet": "parquet",
}
REFUSED = (".xlsx", ".xls", ".pkl", ".pickle", ".pt", ".npy", ".npz", ".zip", ".tar", ".tgz", ".7z", ".lz4", ".pdf")
_WRAPPING = re.compile(r"(\.(gz|bz2|xz|zst|zstd|\d+)|-\d+-of-\d+)+$")  # compression, and a shard's number
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")
# A file that was cut by size begins in the middle of a record, so the second line counts too.
_BEGINS_AS_JSON = re.compile(r'\s*(\[\s*)?\{\s*"|.*\}\s*\n\{\s*"')


class DataFile(NamedTuple):
    path: Path
    kind: str


def suffix_of(path: Path) -> str:
    return Path(_WRAPPING.sub("", path.name.lower())).suffix


def begins_as_json(path: Path) -> bool:
    if not path.is_file():  # A pipe can be read only once.
        return False
    with open_text(path) as file:
        return bool(_BEGINS_AS_JSON.match(file.read(2**16)))


def kind_of(path: Path) -> str:
    """By its name, or where that says nothing, by how it begins."""
    if (suffix := suffix_of(path)) in REFUSED:
        raise ValueError(f"{path} is a {suffix} file; data is text, JSON, CSV, Parquet, Arrow, or .bin with .idx")
    if suffix == ".txt" and begins_as_json(path):
        warnings.warn(f"{path} begins as JSON, but is learnt as text; for its records, name it .jsonl", stacklevel=1)
    return KINDS.get(suffix) or ("json" if begins_as_json(path) else "text")


def partner(path: Path, suffix: str) -> Path:
    """The other half of an indexed data set, in whichever case its extension is."""
    stem = path.with_suffix("") if path.suffix.lower() in (".bin", ".idx") else path
    options = [stem.with_name(stem.name + ending) for ending in (suffix, suffix.upper())]
    return next((option for option in options if option.is_file()), options[0])


def _open_zstd(raw: io.BufferedReader) -> io.BufferedReader:
    import pyarrow

    return io.BufferedReader(pyarrow.CompressedInputStream(raw, "zstd"))


_COMPRESSIONS: dict[bytes, Callable[..., Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh\d(1AY&SY|\x17rE8)": bz2.open,
    rb"\xfd7zXZ": lzma.open,
    rb"\x28\xb5\x2f\xfd|P\*M\x18": _open_zstd,
}


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Undoes compression, a BOM, UTF-16 or UTF-32, and CRLF. Bytes that are not text are left for `check_text`."""
    with path.open("rb") as raw:
        try:
            stream = next((undo(raw) for magic, undo in _COMPRESSIONS.items() if re.match(magic, raw.peek(10))), raw)
            yield io.TextIOWrapper(stream, json.detect_encoding(stream.peek(4)[:4]), errors="surrogateescape")
        except (EOFError, OSError, zlib.error, lzma.LZMAError, UnicodeDecodeError) as error:
            raise ValueError(f"{path} is cut short or damaged: {error}") from None


def check_text(text: str, path: Path, line: int) -> str:
    """`line` is where the text begins."""
    if match := _NOT_TEXT.search(text):
        line += text.count("\n", 0, match.start())
        raise ValueError(f"{path}, line {line}: this is not UTF-8 or UTF-16 text; save the file as UTF-8")
    return text
