"""Prepares a run on each of several hosts, and sees that they have prepared the same one."""

import datetime
import os
import secrets
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

from ..cluster.rendezvous import join_rendezvous
from ..cluster.slurm import started_by_srun
from ..messages import EXPECTED
from ..sharding.all_ranks import run_on_all
from .job import Job, prepare
from .machine import Machine
from .run_folder import RunFolder
from .settings import Settings, flag_of

T = TypeVar("T")

SEEN_WITHIN = 5.0  # seconds, for a new file to show on another host


def prepare_together(settings: Settings, machine: Machine | None = None) -> Job:
    """Does what `prepare` does, on every rank. An error on any of them is raised on all."""
    _require_shared_folder(settings)
    today = _on_all_ranks("tell the date", datetime.date.today().isoformat, settings)[0]
    job = None

    def prepare_here() -> dict[str, Any]:
        nonlocal job
        job = prepare(settings, machine, datetime.date.fromisoformat(today))
        return _what_must_agree(job)

    first, *others = _on_all_ranks("read the model and the data", prepare_here, settings)
    for rank, other in enumerate(others, 1):
        for name in first:
            if other[name] != first[name]:
                raise ValueError(
                    f"{flag_of(name)} comes out differently on rank {rank} than on rank 0; "
                    "give every host the same flags, files and tokenizer"
                )
    assert job is not None
    return job


def _on_all_ranks(topic: str, work: Callable[[], T], settings: Settings) -> list[T]:
    """Returns every rank's result. The topic ends "was waiting for the other ranks to"."""
    peers = join_rendezvous(settings.timeout).peers(topic, settings.timeout)
    return run_on_all(peers, work, prefix=f"on {socket.gethostname()}: ", errors=EXPECTED)


def _what_must_agree(job: Job) -> dict[str, Any]:
    """Returns what would hang the ranks, or spoil the run in silence, if they differed in it."""
    names = (
        "batch",
        "seed",
        "lr",
        "beta",
        "lora",
        "set",
        "save_every",
        "eval_every",
        "samples",
        "sample_tokens",
    )
    layout = asdict(job.layout)
    del layout["micro_batches"]  # It follows from the others, and has no flag to name.
    layout["quantize"] = job.layout.quantize is not None
    return {
        **{name: getattr(job.settings, name) for name in names},
        "data": job.data.fingerprint,
        "eval_data": job.eval_data.fingerprint if job.eval_data else None,
        **layout,
        "steps": job.steps,
    }


def _require_shared_folder(settings: Settings) -> None:
    """Has the first rank put a file into --out, which every other rank must then see."""
    is_first = join_rendezvous(settings.timeout).rank == 0
    folder = RunFolder(settings.out)
    probe = folder.path.absolute() / f".domino-triton-{secrets.token_hex(8)}"

    def write_probe() -> str:
        if is_first:
            folder.check(settings)
            folder.path.mkdir(parents=True, exist_ok=True)
            probe.touch()
        return probe.name

    def where_it_is_missing(name: str) -> str | None:
        if _appears(probe.with_name(name)):
            return None
        return f"{probe.parent} on {socket.gethostname()}"

    try:
        name = _on_all_ranks("start", write_probe, settings)[0]
        answers = _on_all_ranks("look at --out", lambda: where_it_is_missing(name), settings)
    finally:
        with suppress(OSError):
            probe.unlink()
    missing = [where for where in answers if where]
    if missing:
        advice = "use a folder that all hosts share"
        if started_by_srun():
            advice += "; for a run in each task, put `env -u SLURM_STEP_NUM_TASKS` after srun"
        raise ValueError(
            f"--out is not shared: {missing[0]} is not the first rank's folder, "
            f"so no checkpoint could be saved; {advice}"
        )


def _appears(path: Path) -> bool:
    deadline = time.monotonic() + SEEN_WITHIN
    while not path.exists() and time.monotonic() < deadline:
        # Opening a folder makes NFS forget what it remembers of it.
        for folder in reversed(path.parents[:3]):
            with suppress(OSError):
                os.scandir(folder).close()
        time.sleep(0.1)
    return path.exists()
