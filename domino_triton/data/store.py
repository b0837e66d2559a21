"""Tokens in the cache folder: made once, by one process, and taken only if they were written to the end."""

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

from ..folders import cache_folder, writing

FORMAT_VERSION = 2
# A document's onset is the place of its first learnt token, or one of these.
PLAIN, NOTHING = -1, 2**31 - 1
Summary = dict[str, Any]
_ELSEWHERE = "set DOMINO_TRITON_CACHE to a folder that can be written and has room"


@dataclass
class Batch:
    tokens: list[np.ndarray] = field(default_factory=list)
    count: int = 0
    ends: list[int] = field(default_factory=list)  # of the documents that end in this batch, with their onsets
    onsets: list[int] = field(default_factory=list)
    stops: set[int] = field(default_factory=set)
    notes: dict[str, tuple[int, str]] = field(default_factory=dict)  # how often, and where first

    def add(self, ids: np.ndarray, onset: int, last: bool) -> None:
        self.tokens.append(ids)
        self.count += len(ids)
        if last:
            self.ends.append(self.count)
            self.onsets.append(onset)

    def note(self, notes: Iterable[str], where: str, times: int = 1) -> None:
        for note in notes:
            count, first = self.notes.get(note, (0, where))
            self.notes[note] = count + times, first


def write_batches(batches: Iterable[Batch], entry: Path) -> Summary:
    """The checksum is of the tokens alone; "layout" is that of where documents end and how they are packed."""
    total, checksum, layout = Batch(), 0, [0, 0]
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
            checksum, layout = zlib.crc32(data, checksum), [zlib.crc32(ends, layout[0]), zlib.crc32(kinds, layout[1])]
            total.count += batch.count
            total.stops |= batch.stops
            for note, (times, where) in batch.notes.items():
                total.note([note], where, times)
    notes = [note.format(count=f"{times:,}", where=where) for note, (times, where) in sorted(total.notes.items())]
    return {"checksum": checksum, "layout": layout, "tokens": total.count, "stops": sorted(total.stops), "notes": notes}


def _finished(entry: Path) -> Summary | None:
    """If the entry was written to the end, and its files are still whole."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        summary = json.loads((entry / "summary.json").read_bytes())
        if all((entry / name).stat().st_size == size for name, size in summary["sizes"].items()):
            return summary
    return None


def cached(files: Sequence[Path], settings: object, make: Callable[[Path], Summary]) -> tuple[Path, Summary]:
    """The entry for these files as they are now, and what `make` said of it."""
    stats = [(str(file.resolve()), file.stat()) for file in files]
    key = FORMAT_VERSION, settings, [(name, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for name, s in stats]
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
            entry.mkdir()
            try:
                summary = {"version": FORMAT_VERSION, **make(entry)}
                summary["sizes"] = {path.name: path.stat().st_size for path in entry.iterdir()}
                (entry / "summary.json").write_text(json.dumps(summary))
            except BaseException:
                shutil.rmtree(entry)
                raise
    return entry, summary
