"""The results files, and which code a result is of. It imports nothing heavy, so that `make gpu` starts at once."""

import hashlib
import json
import os
import subprocess
from collections.abc import Iterable
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "bench" / "results"


def commit() -> str:
    """BENCH_COMMIT names it for a copy that has no history. Results that are not yet committed change no code."""

    def git(*arguments: str) -> str:
        return subprocess.run(
            ["git", *arguments], capture_output=True, text=True, cwd=ROOT
        ).stdout.strip()

    if given := os.environ.get("BENCH_COMMIT"):
        return given
    if not (ROOT / ".git").exists():
        return "unknown"
    return git("describe", "--always") + "-dirty" * bool(
        git("status", "--porcelain", "--", ".", ":!bench/results")
    )


def code_of(patterns: Iterable[str]) -> str:
    """A hash of the files that a result depends on. Unlike a commit, it outlasts changes to anything else."""
    digest = hashlib.sha256()
    for path in sorted({path for pattern in patterns for path in ROOT.glob(pattern)}):
        digest.update(f"{path.relative_to(ROOT)}\0".encode() + path.read_bytes())
    return digest.hexdigest()[:12]


def read(path: Path) -> dict[str, Any]:
    return json.loads(path.read_bytes()) if path.exists() else {}


def write(path: Path, contents: dict[str, Any]) -> None:
    """Whole or not at all, since a deadline may end the process at any moment."""
    path.parent.mkdir(parents=True, exist_ok=True)
    (partial := path.with_name(f".{path.name}")).write_text(json.dumps(contents, indent=2) + "\n")
    os.replace(partial, path)
