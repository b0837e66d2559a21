"""Tokens in the cache folder: made once, by one process, for one user, and taken only if their checksums hold."""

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

FORMAT_VERSION = 3
# A document's onset is the place of its first learnt token, or one of these.
PLAIN, NOTHING = -1, 2**31 - 1
Summary = dict[str, Any]
SUMMARY = "summary.json"
_ELSEWHERE = "set DOMINO_TRITON_CACHE to a folder that can be written and has room"


@dataclass
class Batch:
    tokens: list[np.ndarray] = field(default_factory=list)
    count: int = 0
    ends: list[int] = field(
        default_factory=list
    )  # of the documents that end in this batch, with their onsets
    onsets: list[int] = field(default_factory=list)
    stops: set[int] = field(default_factory=set)
    control: set[int] = field(default_factory=set)  # the template's tokens that the examples have
    left_out: dict[str, tuple[int, str]] = field(
        default_factory=dict
    )  # by reason: how many records, and where first

    def add(self, ids: np.ndarray, onset: int, last: bool) -> None:
        self.tokens.append(ids)
        self.count += len(ids)
        if last:
            self.ends.append(self.count)
            self.onsets.append(onset)

    def note(self, why: str, where: str, times: int = 1) -> None:
        count, first = self.left_out.get(why, (0, where))
        self.left_out[why] = count + times, first


def write_batches(batches: Iterable[Batch], entry: Path) -> Summary:
    """The checksum is of the tokens alone; "layout" is that of where documents end and how they are packed."""
    total, of_tokens, layout = Batch(), 0, [0, 0]
    with (
        (entry / "tokens").open("wb") as tokens,
        (entry / "bounds").open("wb") as bounds,
        (entry / "onsets").open("wb") as onsets,
    ):
        bounds.write(bytes(8))
        for batch in batches:
            tokens.write(data := b"".join(ids.astype("<i4").tobytes() for ids in batch.tokens))
            bounds.write(ends := (np.array(batch.ends, "<i8") + total.count).tobytes())
            onsets.write(kinds := np.array(batch.onsets, "<i4").tobytes())
            of_tokens, layout = (
                zlib.crc32(data, of_tokens),
                [zlib.crc32(ends, layout[0]), zlib.crc32(kinds, layout[1])],
            )
            total.count += batch.count
            total.stops |= batch.stops
            total.control |= batch.control
            for why, (times, where) in batch.left_out.items():
                total.note(why, where, times)
    return {
        "checksum": of_tokens,
        "layout": layout,
        "tokens": total.count,
        "stops": sorted(total.stops),
        "control": sorted(total.control),
        "notes": [
            f"left out {n:,} record(s) {why}, first at {where}"
            for why, (n, where) in total.left_out.items()
        ],
    }


def _checksums(entry: Path, summary: Summary) -> dict[str, int]:
    files = {path.name: checksum(path) for path in entry.iterdir() if path.name != SUMMARY}
    return files | {SUMMARY: zlib.crc32(json.dumps(summary, sort_keys=True).encode())}


def _finished(entry: Path) -> Summary | None:
    """An entry's summary, if it was written to the end and nothing in it has changed since."""
    with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
        summary = json.loads((entry / SUMMARY).read_bytes())
        if summary.pop("files") == _checksums(entry, summary):
            return summary
    return None


def _keep_private(entries: Path) -> None:
    """Tokens are the data itself, so only their owner may read them. That goes for all the entries that are ours."""
    for entry in entries.iterdir():
        with suppress(OSError):
            if (
                entry.is_dir()
                and entry.stat().st_uid == os.getuid()
                and entry.stat().st_mode & 0o077
            ):
                entry.chmod(0o700)


def cached(
    files: Sequence[Path], settings: object, make: Callable[[Path], Summary]
) -> tuple[Path, Summary]:
    """The entry for these files as they are now, and what `make` said of it."""
    stats = [(str(file.resolve()), file.stat()) for file in files]
    key = (
        FORMAT_VERSION,
        os.getuid(),
        settings,
        [(name, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for name, s in stats],
    )
    entry = cache_folder() / "tokens" / hashlib.sha256(repr(key).encode()).hexdigest()[:32]
    with suppress(OSError):
        entry.parent.mkdir(parents=True, exist_ok=True)
    if summary := _finished(entry):
        return entry, summary
    if not os.access(entry.parent, os.W_OK):
        raise OSError(f"cannot keep tokens in {entry.parent}; {_ELSEWHERE}")
    with writing(entry, _ELSEWHERE), FileLock(entry.with_suffix(".lock")):
        if not (summary := _finished(entry)):
            shutil.rmtree(entry, ignore_errors=True)
            entry.mkdir(0o700)
            _keep_private(entry.parent)
            try:
                summary = {"version": FORMAT_VERSION, **make(entry)}
                (entry / SUMMARY).write_text(
                    json.dumps(summary | {"files": _checksums(entry, summary)})
                )
                for path in entry.iterdir():
                    path.chmod(0o600)
            except BaseException:
                shutil.rmtree(entry)
                raise
    return entry, summary
