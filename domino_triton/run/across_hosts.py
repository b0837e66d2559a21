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
from typing import Any

from ..cluster.rendezvous import Rendezvous, join_rendezvous
from ..cluster.slurm import started_by_srun
from ..messages import EXPECTED
from .job import Job, prepare
from .run_folder import RunFolder
from .settings import Settings

SEEN_WITHIN = 5.0  # seconds, for a new file to show on another host
PARTING = 30.0  # seconds that a rank with an error waits to tell the others


def _everyone(
    rendezvous: Rendezvous, topic: str, work: Callable[[], Any], timeout: float
) -> list[Any]:
    """Every rank's result. An error on any rank is raised on all."""
    try:
        result = work()
    except EXPECTED as error:
        with suppress(ConnectionError):
            rendezvous.exchange(
                topic, [f"on {socket.gethostname()}: {error}", None], min(PARTING, timeout)
            )
        raise
    failures, results = zip(*rendezvous.exchange(topic, [None, result], timeout), strict=True)
    if failure := next(filter(None, failures), None):
        raise ValueError(failure)
    return list(results)


def _sees(path: Path) -> bool:
    deadline = time.monotonic() + SEEN_WITHIN
    while not path.exists() and time.monotonic() < deadline:
        for folder in reversed(path.parents[:3]):
            with suppress(OSError):
                os.scandir(
                    folder
                ).close()  # Opening a folder makes NFS forget what it remembers of it.
        time.sleep(0.1)
    return path.exists()


def _require_one_folder(rendezvous: Rendezvous, settings: Settings) -> None:
    folder = RunFolder(settings.out)
    mark = folder.path.absolute() / f".domino-triton-{secrets.token_hex(8)}"

    def leave_mark() -> str:
        if rendezvous.rank == 0:
            folder.check(settings)
            folder.path.mkdir(parents=True, exist_ok=True)
            mark.touch()
        return mark.name

    def look() -> list[str] | None:
        return None if _sees(mark.with_name(name)) else [socket.gethostname(), str(mark.parent)]

    try:
        name = _everyone(rendezvous, "start", leave_mark, settings.timeout)[0]
        blind = next(
            filter(None, _everyone(rendezvous, "look at --out", look, settings.timeout)), None
        )
    finally:
        with suppress(OSError):
            mark.unlink()
    if blind:
        apart = (
            "; for a run in each task, put `env -u SLURM_STEP_NUM_TASKS` after srun"
            * started_by_srun()
        )
        raise ValueError(
            f"--out is not shared: {blind[1]} on {blind[0]} is not the first rank's folder, so no checkpoint could be "
            f"saved; use a folder that all hosts share{apart}"
        )


def _facts(job: Job) -> dict[str, Any]:
    """What would hang the ranks, or spoil the run in silence, if they differed in it."""
    flags = {
        name: getattr(job.settings, name)
        for name in ("batch", "seed", "lr", "lora", "save_every", "eval_every")
    }
    flags |= {
        "data": job.data.fingerprint,
        "eval_data": job.eval_data and job.eval_data.fingerprint,
    }
    return (
        flags
        | {name: value for name, value in asdict(job.layout).items() if name != "micro_batches"}
        | {"steps": job.steps}
    )


def prepare_together(settings: Settings) -> Job:
    rendezvous, jobs = join_rendezvous(settings.timeout), list[Job]()
    _require_one_folder(rendezvous, settings)
    today = _everyone(
        rendezvous, "tell the date", datetime.date.today().isoformat, settings.timeout
    )[0]

    def read() -> dict[str, Any]:
        jobs.append(prepare(settings, datetime.date.fromisoformat(today)))
        return _facts(jobs[0])

    first, *others = _everyone(rendezvous, "read the model and the data", read, settings.timeout)
    for rank, facts in enumerate(others, 1):
        if name := next((name for name in first if facts[name] != first[name]), None):
            raise ValueError(
                f"--{name.replace('_', '-')} comes out differently on rank {rank} than on rank 0; "
                "give every host the same flags, files and tokenizer"
            )
    return jobs[0]
