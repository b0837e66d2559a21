"""What kind of data a file holds, and its text however it was saved."""

import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, NamedTuple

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
_WRAPPING = re.compile(
    r"(\.(gz|bz2|xz|zst|zstd|\d+)|-\d+-of-\d+)+$"
)  # compression, and a shard's number
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")
# What Windows-1252 would read as garbage.
_NOT_WESTERN = re.compile(
    rb"""\xc3[\x80-\xbf] | \xe2\x80                      # UTF-8's accents and quotes, in a file that is damaged
    | [\xb0-\xff]{4}                                    # a word in another script
    | [a-z][\x82\x88-\x8f] | [a-z][\xc0-\xd6][a-z]      # the accents and quotes of DOS and the old Macintosh""",
    re.VERBOSE,
)
# A file that was cut by size begins in the middle of a record, so the second line counts too.
_BEGINS_AS_JSON = re.compile(r'\s*(\[\s*)?\{\s*"|.*\}\s*\n\{\s*"')


class DataFile(NamedTuple):
    path: Path
    kind: str


def suffix_of(path: Path) -> str:
    return Path(_WRAPPING.sub("", path.name.lower())).suffix


def _begins_as_json(path: Path) -> bool:
    with open_text(path) as file:
        return bool(_BEGINS_AS_JSON.match(file.read(2**16)))


def kind_of(path: Path) -> str | None:
    """A file's kind by its name, or JSON if the name says nothing and the file begins so."""
    suffix = suffix_of(path)
    if suffix in UNREADABLE:
        raise ValueError(
            f"{path} is a {suffix} file, which cannot be read; move it away, or save it as text, JSON, CSV, a "
            "spreadsheet, Parquet or Arrow"
        )
    if suffix == ".txt" and _begins_as_json(path):
        raise ValueError(
            f"{path} begins as JSON; name it .jsonl to learn its records, or .text to learn it as it is"
        )
    if suffix in KINDS:
        return KINDS[suffix]
    return "json" if _begins_as_json(path) else None


def partner(path: Path, suffix: str) -> Path:
    """The other half of an indexed data set, in whichever case its extension is."""
    stem = path.with_suffix("") if path.suffix.lower() in (".bin", ".idx") else path
    options = [stem.with_name(stem.name + ending) for ending in (suffix, suffix.upper())]
    return next((option for option in options if option.is_file()), options[0])


def _encoding_of(head: bytes) -> str:
    """Unicode, or Windows-1252 where nothing else is likelier. Any other is left to fail as UTF-8, at its line."""
    import chardet

    guesses = chardet.detect_all(
        head,
        ignore_threshold=True,
        max_bytes=len(head) + 1,
        encoding_era=chardet.EncodingEra.MODERN_WEB,
    )
    best = guesses[0]
    if str(best["encoding"]).lower().startswith(("utf-8", "utf-16", "utf-32")):
        return str(best["encoding"])
    likely = [
        guess["encoding"] for guess in guesses if guess["confidence"] > best["confidence"] - 0.01
    ]
    return "cp1252" if "Windows-1252" in likely and not _NOT_WESTERN.search(head) else "utf-8"


@contextmanager
def _open_bytes(path: Path) -> Iterator[IO[bytes]]:
    """Opens by descriptor, so that xopen goes by the content: a browser unpacks a download and keeps its name."""
    from xopen import xopen

    with open(os.open(path, os.O_RDONLY), "rb") as raw:
        known = (
            "zst" if raw.peek(4).startswith(b"P*M\x18") else None
        )  # pzstd's first frame, which xopen does not know
        try:
            with xopen(raw, "rb", threads=0, format=known) as stream:
                yield stream
        except Exception as error:  # Each decompressor has errors of its own.
            if type(error) in (ValueError, MemoryError) or isinstance(
                error, Warning
            ):  # These are the reader's.
                raise
            raise ValueError(f"{path} is cut short or damaged: {error}") from None


@contextmanager
def open_text(path: Path) -> Iterator[IO[str]]:
    """Undoes compression, the encoding, a BOM and CRLF. Bytes that are not text are left for `check_text`."""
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
    if match := _NOT_TEXT.search(text):
        line += text.count("\n", 0, match.start())
        cause = (
            "this is a NUL character"
            if match[0] == "\0"
            else "this is not UTF-8, UTF-16 or Windows-1252"
        )
        raise ValueError(f"{path}, line {line}: {cause}; save the file as UTF-8 text")
    return text


def read_text(path: Path, limit: int = 2**24) -> str:
    """The whole of a small file, such as settings or a template."""
    with open_text(path) as file:
        text = check_text(file.read(limit + 1), path, 1)
    if len(text) > limit:
        raise ValueError(f"{path} is over the limit of {limit:,} characters")
    return text
