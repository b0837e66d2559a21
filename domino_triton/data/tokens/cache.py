"""Tokens in the cache folder.

An entry is made once, by one process and for one user, and is read only if its checksums hold. It
is a folder of these files:

    tokens        [tokens], int32: all documents end to end, with ~id for a token without a loss.
    bounds        [documents + 1], int64: where each document begins, and the count of tokens.
    onsets        [documents], int32: each document's loss start.
    pairs         [pairs], `PAIR`: only for preference pairs, each of which is two documents.
    summary.json  Written last. It has the checksums, and what the encoder has noted.

A document's loss start is the position of its first trained token, or PLAIN_TEXT or NO_LOSS.
"""

import hashlib
import json
import os
import shutil
import zlib
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from ...folders import cache_folder, writing
from ...training.manifest import checksum

FORMAT_VERSION = 6
PLAIN_TEXT = -1  # The document is all trained on, and may run across samples.
NO_LOSS = 2**31 - 1  # The document has no trained token.
SUMMARY = "summary.json"
_USE_ANOTHER_FOLDER = "set DOMINO_TRITON_CACHE to a folder that can be written and has room"

# A hash of the prompt, a reward's margin, and the first position at which the sides differ.
PAIR = np.dtype([("prompt", "<u8"), ("margin", "<f4"), ("difference", "<i4")])

Summary = dict[str, Any]


@dataclass
class EncodedBatch:
    """The tokens of some records. Its first and last documents may reach into other batches."""

    tokens: list[np.ndarray] = field(default_factory=list)
    count: int = 0  # of tokens
    ends: list[int] = field(default_factory=list)  # of the documents that end in this batch
    loss_starts: list[int] = field(default_factory=list)  # of the same documents
    stops: set[int] = field(default_factory=set)  # the tokens that end replies
    control: set[int] = field(default_factory=set)  # the template's tokens that the examples have
    pairs: list[tuple[int, float, int]] = field(default_factory=list)  # as in `PAIR`
    # By their words, with {} for a count: to how many records they apply, and where the first is.
    notes: dict[str, tuple[int, str]] = field(default_factory=dict)

    def add(self, ids: np.ndarray, loss_start: int, ends_document: bool = True) -> None:
        self.tokens.append(ids)
        self.count += len(ids)
        if ends_document:
            self.ends.append(self.count)
            self.loss_starts.append(loss_start)

    def skip(self, why: str, where: str) -> None:
        self.note(f"left out {{}} record(s) {why}", where)

    def note(self, words: str, where: str, records: int = 1) -> None:
        count, first = self.notes.get(words, (0, where))
        self.notes[words] = (count + records, first)


def write_batches(batches: Iterable[EncodedBatch], entry: Path) -> Summary:
    """Writes an entry's arrays, and returns its summary.

    There "checksum" covers the tokens alone, and "layout" where documents end and how they pack.
    """
    total = EncodedBatch()
    tokens_crc = 0
    bounds_crc = 0
    loss_starts_crc = 0
    margins_crc = 0
    with (
        (entry / "tokens").open("wb") as tokens_file,
        (entry / "bounds").open("wb") as bounds_file,
        (entry / "onsets").open("wb") as loss_starts_file,
    ):
        bounds_file.write(bytes(8))
        for batch in batches:
            tokens = b"".join(ids.astype("<i4").tobytes() for ids in batch.tokens)
            bounds = (np.array(batch.ends, "<i8") + total.count).tobytes()
            loss_starts = np.array(batch.loss_starts, "<i4").tobytes()
            tokens_file.write(tokens)
            bounds_file.write(bounds)
            loss_starts_file.write(loss_starts)
            tokens_crc = zlib.crc32(tokens, tokens_crc)
            bounds_crc = zlib.crc32(bounds, bounds_crc)
            loss_starts_crc = zlib.crc32(loss_starts, loss_starts_crc)
            if batch.pairs:
                pairs = np.array(batch.pairs, PAIR)
                with (entry / "pairs").open("ab") as pairs_file:
                    pairs_file.write(pairs.tobytes())
                margins_crc = zlib.crc32(pairs["margin"].tobytes(), margins_crc)

            total.count += batch.count
            total.stops |= batch.stops
            total.control |= batch.control
            for words, (records, where) in batch.notes.items():
                total.note(words, where, records)
    notes = [
        f"{words.replace('{}', f'{records:,}', 1)}, first at {where}"
        for words, (records, where) in total.notes.items()
    ]
    layout = [bounds_crc, loss_starts_crc]
    if (entry / "pairs").exists():
        layout.append(margins_crc)
    return {
        "checksum": tokens_crc,
        "layout": layout,
        "tokens": total.count,
        "stops": sorted(total.stops),
        "control": sorted(total.control),
        "notes": notes,
    }


def cached(
    files: Sequence[Path],
    settings: object,
    make: Callable[[Path], Summary],
) -> tuple[Path, Summary]:
    """Returns the entry for these files as they are now, and its summary.

    If there is no sound one, `make` fills its folder and returns the summary.
    """
    entry = _entry_path(files, settings)
    with suppress(OSError):
        entry.parent.mkdir(parents=True, exist_ok=True)
    summary = _read_summary(entry)
    if summary:
        return entry, summary
    if not os.access(entry.parent, os.W_OK):
        raise OSError(f"cannot keep tokens in {entry.parent}; {_USE_ANOTHER_FOLDER}")
    with writing(entry, _USE_ANOTHER_FOLDER), FileLock(entry.with_suffix(".lock")):
        # Another process may have made it while this one waited for the lock.
        return entry, _read_summary(entry) or _make_entry(entry, make)


def _entry_path(files: Sequence[Path], settings: object) -> Path:
    versions = []
    for file in files:
        stat = file.stat()
        versions.append((str(file.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
    key = (FORMAT_VERSION, os.getuid(), settings, versions)
    return cache_folder() / "tokens" / hashlib.sha256(repr(key).encode()).hexdigest()[:32]


def _make_entry(entry: Path, make: Callable[[Path], Summary]) -> Summary:
    shutil.rmtree(entry, ignore_errors=True)
    entry.mkdir(0o700)
    _keep_private(entry.parent)
    try:
        summary = {"version": FORMAT_VERSION, **make(entry)}
        (entry / SUMMARY).write_text(json.dumps(summary | {"files": _checksums(entry, summary)}))
        for path in entry.iterdir():
            path.chmod(0o600)
    except BaseException:
        shutil.rmtree(entry)
        raise
    return summary


def _read_summary(entry: Path) -> Summary | None:
    """Returns an entry's summary, if it was written to the end and nothing in it has changed."""
    with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
        summary = json.loads((entry / SUMMARY).read_bytes())
        if summary.pop("files") == _checksums(entry, summary):
            return summary
    return None


def _checksums(entry: Path, summary: Summary) -> dict[str, int]:
    files = {path.name: checksum(path) for path in entry.iterdir() if path.name != SUMMARY}
    return files | {SUMMARY: zlib.crc32(json.dumps(summary, sort_keys=True).encode())}


def _keep_private(entries: Path) -> None:
    """Lets only their owner read any of this user's entries, since tokens are the data itself."""
    for entry in entries.iterdir():
        with suppress(OSError):
            stat = entry.stat()
            if entry.is_dir() and stat.st_uid == os.getuid() and stat.st_mode & 0o077:
                entry.chmod(0o700)
