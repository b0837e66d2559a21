"""Where things that can be made again are kept, and what is said when a disk is full."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def cache_folder() -> Path:
    if chosen := os.environ.get("DOMINO_TRITON_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "domino-triton"


@contextmanager
def writing(path: Path, way_out: str = "free some space") -> Iterator[None]:
    """A write to an open file fails without saying which file, so this names the place."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise OSError(f"cannot write {path}: {error.strerror}; {way_out}") from None
