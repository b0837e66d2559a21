"""Remembers, in stamps.json, the kernels with which each architecture's build test last passed.

Those tests take minutes, so they run only after a change. Commit the file with it; delete the file
to force them.
"""

import fcntl
import hashlib
import json
from functools import cache
from pathlib import Path

import triton

from tests.command import ROOT

STAMPS = Path(__file__).with_name("stamps.json")
SOURCES = ["kernels/*.py", "scheduler/emulated.py"]
SOURCES += ["tests/kernels/build.py", "tests/kernels/targets.py", "tests/kernels/test_build.py"]


def hash_of_sources(root):
    digest = hashlib.sha256(triton.__version__.encode())
    for pattern in SOURCES:
        for path in sorted(root.glob(pattern)):
            digest.update(path.name.encode() + b"\0" + path.read_bytes())
    return digest.hexdigest()[:16]


@cache
def _current():
    """The hash when the tests are collected, so that an edit during a build is not stamped."""
    return hash_of_sources(ROOT)


def is_current(architecture):
    current = _current()
    return STAMPS.exists() and json.loads(STAMPS.read_text() or "{}").get(architecture) == current


def record(architecture):
    with open(STAMPS, "a+") as file:
        fcntl.flock(file, fcntl.LOCK_EX)  # Tests for two architectures may end at once.
        file.seek(0)
        stamps = json.loads(file.read() or "{}") | {architecture: _current()}
        file.truncate(0)
        file.write(json.dumps(stamps, indent=2, sort_keys=True) + "\n")
