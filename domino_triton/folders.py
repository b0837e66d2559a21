"""Where things that can be made again are kept."""

import os
from pathlib import Path


def cache_folder() -> Path:
    if chosen := os.environ.get("DOMINO_TRITON_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "domino-triton"
