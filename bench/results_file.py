"""The results files, and which code a result is of.

It imports nothing heavy, so that `make gpu` starts at once.
"""

import hashlib
import json
import os
import subprocess
from collections.abc import Iterable
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "bench" / "results"
SIMULATED = "Simulated card"  # the name of the card of tests/softcard


def _git(*arguments: str) -> str:
    done = subprocess.run(["git", *arguments], capture_output=True, text=True, cwd=ROOT)
    return done.stdout.strip()


def commit() -> str:
    """Names the checked-out commit. BENCH_COMMIT names it for a copy that has no history."""
    given = os.environ.get("BENCH_COMMIT")
    if given:
        return given
    if not (ROOT / ".git").exists():
        return "unknown"
    name = _git("describe", "--always")
    # Results that are not yet committed change no code.
    changed = _git("status", "--porcelain", "--", ".", ":!bench/results")
    return f"{name}-dirty" if changed else name


def code_of(patterns: Iterable[str]) -> str:
    """Hashes the files that a result depends on. Unlike a commit, this outlasts other changes."""
    digest = hashlib.sha256()
    for path in sorted({path for pattern in patterns for path in ROOT.glob(pattern)}):
        digest.update(f"{path.relative_to(ROOT)}\0".encode() + path.read_bytes())
    return digest.hexdigest()[:12]


def check_folder(folder: Path, card: str) -> None:
    """Keeps what ran on the simulated card out of the folder that the docs' tables come from."""
    if card == SIMULATED and folder.resolve() == RESULTS.resolve():
        raise SystemExit(
            "the simulated card measures nothing, so it may not write to bench/results; "
            "give another --out, or run `python -m bench.rehearse`"
        )


def read(path: Path) -> dict[str, Any]:
    return json.loads(path.read_bytes()) if path.exists() else {}


def missing_keys(folder: Path, keys: Iterable[str]) -> list[str]:
    """Returns the keys that no results file in the folder has in its headline."""
    held = {key for path in folder.glob("[!.]*.json") for key in read(path).get("headline", {})}
    return [key for key in keys if key not in held]


def write(path: Path, contents: dict[str, Any]) -> None:
    """Writes the file whole or not at all, since a deadline may end the process at any moment."""
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_name(f".{path.name}")
    unfinished.write_text(json.dumps(contents, indent=2) + "\n")
    os.replace(unfinished, path)
