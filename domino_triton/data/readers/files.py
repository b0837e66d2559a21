"""Data files: what kind each is, its text however it was saved, and the records that it yields."""

import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

KINDS = {
    **dict.fromkeys((".txt", ".text", ".md", ".rst", ".py"), "text"),
    **dict.fromkeys((".json", ".jsonl", ".ndjson", ".jsonlines", ".jl"), "json"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    **dict.fromkeys((".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"), "workbook"),
    **dict.fromkeys((".arrow", ".feather"), "arrow"),
    **dict.fromkeys((".bin", ".idx"), "indexed"),
    ".parquet": "parquet",
}
# These may well hold data, so a folder that has one is refused too.
UNREADABLE = (
    ".pkl",
    ".pickle",
    ".pt",
    ".npy",
    ".npz",
    ".zip",
    ".tar",
    ".tgz",
    ".7z",
    ".lz4",
    ".pdf",
    ".docx",
)
ENCODING_BYTES = 2**24  # A file's encoding is judged by its first so many bytes.
RECORD_LIMIT = 2**24  # characters in a record, or in one stretch of white space

_COMPRESSION_OR_SHARD = re.compile(r"(\.(gz|bz2|xz|zst|zstd|\d+)|-\d+-of-\d+)+$")
_PZSTD_MAGIC = b"P*M\x18"  # pzstd's first frame, which xopen does not know
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")
# What Windows-1252 would read as garbage.
_NOT_WESTERN = re.compile(
    rb"""
    \xc3[\x80-\xbf] | \xe2\x80                      # UTF-8's accents and quotes, in a damaged file
    | [\xb0-\xff]{4}                                # a word in another script
    | [a-z][\x82\x88-\x8f] | [a-z][\xc0-\xd6][a-z]  # accents and quotes of DOS and the old Mac
    """,
    re.VERBOSE,
)
# A file that was cut by size begins in the middle of a record, so the second line counts too.
_BEGINS_AS_JSON = re.compile(r'\s*(\[\s*)?\{\s*"|.*\}\s*\n\{\s*"')


class DataFile(NamedTuple):
    path: Path
    kind: str  # one of the values of `KINDS`


class Passage(NamedTuple):
    """A stretch of a text file. The file is one document, however long it is."""

    text: str
    first: bool
    last: bool


class DataRecord(NamedTuple):
    """A record as it comes out of a file."""

    value: Any  # a `Passage`, or whatever the file holds, which should be a dict
    where: str  # the file and the line, for messages
    size: int  # roughly, in characters
    columnar: bool = False  # A table fills in nulls for the keys that other rows have.


def check_record_size(characters: int, where: str) -> None:
    if characters > RECORD_LIMIT:
        raise ValueError(
            f"{where}: the record is over the limit of {RECORD_LIMIT:,} characters; split it"
        )


def check_blank_size(characters: int, where: str) -> None:
    if characters > RECORD_LIMIT:
        raise ValueError(
            f"{where}: the white space here is over the limit of {RECORD_LIMIT:,} characters; "
            "remove it"
        )


def suffix_of(path: Path) -> str:
    """Returns the suffix that tells the format: of a.JSONL.gz or a.jsonl-01-of-08, ".jsonl"."""
    return Path(_COMPRESSION_OR_SHARD.sub("", path.name.lower())).suffix


def kind_of(path: Path) -> str | None:
    """Returns a file's kind by its name, or "json" if the name says nothing and it begins so."""
    suffix = suffix_of(path)
    if suffix in UNREADABLE:
        raise ValueError(
            f"{path} is a {suffix} file, which cannot be read; move it away, or save it as text, "
            "JSON, CSV, a spreadsheet, Parquet or Arrow"
        )
    if suffix == ".txt" and _begins_as_json(path):
        raise ValueError(
            f"{path} begins as JSON; name it .jsonl to train on its records, "
            "or .text to train on it as it is"
        )
    if suffix in KINDS:
        return KINDS[suffix]
    return "json" if _begins_as_json(path) else None


def _begins_as_json(path: Path) -> bool:
    with open_text(path) as file:
        return bool(_BEGINS_AS_JSON.match(file.read(2**16)))


def indexed_file(path: Path, suffix: str) -> Path:
    """Returns the .bin or the .idx of an indexed data set, in whichever case its suffix is."""
    stem = path.with_suffix("") if path.suffix.lower() in (".bin", ".idx") else path
    options = [stem.with_name(stem.name + ending) for ending in (suffix, suffix.upper())]
    return next((option for option in options if option.is_file()), options[0])


def _encoding_of(head: bytes) -> str:
    """Guesses a Unicode encoding, or Windows-1252 where nothing else is likelier.

    Any other encoding is left to fail as UTF-8, so that the error names its line.
    """
    import chardet

    guesses = chardet.detect_all(
        head,
        ignore_threshold=True,
        max_bytes=len(head) + 1,
        encoding_era=chardet.EncodingEra.MODERN_WEB,
    )
    best = str(guesses[0]["encoding"])
    if best.lower().startswith(("utf-8", "utf-16", "utf-32")):
        return best
    threshold = guesses[0]["confidence"] - 0.01
    likely = [guess["encoding"] for guess in guesses if guess["confidence"] > threshold]
    if "Windows-1252" in likely and not _NOT_WESTERN.search(head):
        return "cp1252"
    return "utf-8"


@contextmanager
def _open_bytes(path: Path) -> Iterator[IO[bytes]]:
    """Opens a file and undoes its compression.

    xopen gets a descriptor, so that it goes by the content and not by the name: a browser unpacks
    a download and keeps its name.
    """
    from xopen import xopen

    with open(os.open(path, os.O_RDONLY), "rb") as raw:
        compression = "zst" if raw.peek(4).startswith(_PZSTD_MAGIC) else None
        try:
            with xopen(raw, "rb", threads=0, format=compression) as stream:
                yield stream
        except Exception as error:  # Each decompressor has errors of its own.
            from_the_reader = type(error) in (ValueError, MemoryError) or isinstance(error, Warning)
            if from_the_reader:
                raise
            raise ValueError(f"{path} is cut short or damaged: {error}") from None


@contextmanager
def open_text(path: Path) -> Iterator[IO[str]]:
    """Opens a file as text, undoing its compression, its encoding, a BOM and CRLF.

    Bytes that are not text are left for `check_text` to find.
    """
    if path.exists() and not path.is_file():
        raise ValueError(
            f"{path} is not a plain file, and it is read more than once; save it to one"
        )
    with _open_bytes(path) as stream:
        encoding = _encoding_of(stream.read(ENCODING_BYTES))
    with _open_bytes(path) as stream:
        yield io.TextIOWrapper(stream, encoding, errors="surrogateescape")


def check_text(text: str, path: Path, line: int) -> str:
    """Refuses what `open_text` could not decode. `line` is where the text begins."""
    match = _NOT_TEXT.search(text)
    if match is None:
        return text
    line += text.count("\n", 0, match.start())
    if match[0] == "\0":
        cause = "this is a NUL character"
    else:
        cause = "this is not UTF-8, UTF-16 or Windows-1252"
    raise ValueError(f"{path}, line {line}: {cause}; save the file as UTF-8 text")


def read_text(path: Path, limit: int = 2**24) -> str:
    """Reads the whole of a small file, such as settings or a template."""
    with open_text(path) as file:
        text = check_text(file.read(limit + 1), path, 1)
    if len(text) > limit:
        raise ValueError(f"{path} is over the limit of {limit:,} characters")
    return text
