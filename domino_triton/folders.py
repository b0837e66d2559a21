"""Where things that can be made again are kept, and what is said when a disk is full."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def cache_folder() -> Path:
    chosen = os.environ.get("DOMINO_TRITON_CACHE")
    if chosen:
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "domino-triton"


@contextmanager
def writing(path: Path, way_out: str = "free some space") -> Iterator[None]:
    """Names `path` in the error of a full disk, which a write to an open file does not do."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise OSError(f"cannot write {path}: {error.strerror}; {way_out}") from None
