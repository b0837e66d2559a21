"""Runs `make gpu`'s benchmarks at full size on a simulated H100 that computes no values.

It shows what needs no GPU to go wrong: memory, shapes, captures, the peers' interfaces, and
missing figures. It measures nothing. The exit status is 1 if an entry fails or lacks a key.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bench.entries import BENCHMARKS, WARM_UPS
from bench.results_file import ROOT, missing_keys, read
from tests import softcard

H100_MIB = 81559
CONTEXT_MIB = 1024  # what CUDA's context and the loaded kernels take of a real card


def card_environment(folder: Path, tune: bool) -> dict[str, str]:
    """Returns the environment of a rehearsal, whose choices and kernels stay out of real caches."""
    paths = filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])
    return softcard.environment(
        PYTHONPATH=os.pathsep.join(paths),
        PYTHONUNBUFFERED=1,
        PYTHONHASHSEED=0,  # as in `make gpu`
        HF_HUB_OFFLINE=1,  # The hub's kernels are binaries, which this card cannot run.
        CUTE_DSL_ARCH="sm_90a",  # CuTe's kernels then compile, though this card cannot launch them.
        LIGER_KERNEL_IMPL_ROPE="nvidia-triton",  # At large shapes Liger would choose CuTe's.
        SOFTCARD_VALUES=0,
        SOFTCARD_REHEARSAL=1,
        SOFTCARD_MIB=H100_MIB - CONTEXT_MIB,
        DOMINO_TRITON_CACHE=folder / "choices",
        DOMINO_TRITON_CHECK=0,
        DOMINO_TRITON_TUNE=int(tune),
        TORCHINDUCTOR_CACHE_DIR=softcard.BUILT / "inductor",
        # torch.compile's kernels then go through Triton's own compiler and launcher, as ours do.
        TORCHINDUCTOR_COMPILE_THREADS=1,
        TORCHINDUCTOR_USE_STATIC_CUDA_LAUNCHER=0,
        MALLOC_MMAP_THRESHOLD_=131072,  # Or a long capture leaves GiB of holes in the heap.
    )


def failed_arms(results: dict[str, Any]) -> Iterator[str]:
    """Yields each optional arm that did not run, with its error."""
    for name, value in results.items():
        if isinstance(value, dict) and "failed" in value:
            yield f"{name}: {value['failed']}"
        elif isinstance(value, dict):
            yield from failed_arms(value)


def rehearse(entry: str, keys: tuple[str, ...], tune: bool) -> tuple[str | None, list[str]]:
    """Returns what went wrong, if anything did, and the optional arms that did not run."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        command = [sys.executable, *f"bench/{entry}".split(), "--out", name]
        status = subprocess.call(command, cwd=ROOT, env=card_environment(folder, tune))
        files = [read(path) for path in folder.glob("*.json")]
        missing = missing_keys(folder, keys)
    arms = [arm for results in files for arm in failed_arms(results)]
    if status:
        return f"exit status {status}", arms
    if missing:
        return f"it wrote no {' and no '.join(missing)}", arms
    return None, arms


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument(
        "words",
        nargs="*",
        help="run only the entries that contain one of these, such as 'parts fp8'",
    )
    options.add_argument(
        "--tune",
        action="store_true",
        help="run the tuner's candidates too; they all tie, so the blocking plan then wins",
    )
    given = options.parse_args()
    keys = dict.fromkeys(WARM_UPS, ()) | BENCHMARKS
    entries = [each for each in keys if any(word in each for word in given.words or [""])]
    if not entries:
        raise SystemExit(f"no entry of bench/entries.py contains any of {given.words}")

    lines = []
    failed = False
    for entry in entries:
        print(f"\n== {entry}", flush=True)
        began = time.monotonic()
        fault, arms = rehearse(entry, keys[entry], given.tune)
        outcome = f"FAILED ({fault})" if fault else "ran"
        lines.append(f"{outcome} in {time.monotonic() - began:.0f} s: {entry}")
        lines += [f"    without the optional arm {arm}" for arm in arms]
        failed |= fault is not None
    print("", *lines, sep="\n")
    sys.exit(failed)


if __name__ == "__main__":
    main()
