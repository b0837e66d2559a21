"""Compiles kernels once for each host, and many at a time.

The ranks of a host share Triton's cache folder. A rank compiles a kernel while it holds a lock in
that folder, so the others wait and then read the result.
"""

import hashlib
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
import triton
from filelock import FileLock, Timeout

from .cards import ceil_div

MOST_THREADS = 256  # Those beyond the cores only wait.


@contextmanager
def build_lock(name: str, blocking: bool = True) -> Iterator[None]:
    """Holds this host's lock on a name.

    Where the cache folder is read-only, nobody can build, so there is no lock.
    """
    path = Path(triton.knobs.cache.dir, "locks", name)
    with ExitStack() as held:
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
        if os.access(path.parent, os.W_OK):
            held.enter_context(FileLock(path, blocking=blocking))
        yield


def cores_of_this_rank() -> int:
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    cores_each = ceil_div(os.cpu_count() or 1, local_ranks)
    return min(len(os.sched_getaffinity(0)), cores_each)


class ParallelBuilds(triton.AsyncCompileMode):
    """A context in which Triton hands each kernel that it lacks to a thread.

    Leaving it waits for all of them. A thread first waits for one of this rank's cores. If another
    rank is then compiling its kernel, it gives the core to the next thread. So ranks that need the
    same kernels divide them among themselves.
    """

    def __init__(self) -> None:
        device = torch.cuda.current_device()  # A new thread would ask card 0 what to compile for.
        threads = ThreadPoolExecutor(
            MOST_THREADS,
            thread_name_prefix="compile",
            initializer=torch.cuda.set_device,
            initargs=(device,),
        )
        super().__init__(threads)
        self.cores = threading.Semaphore(cores_of_this_rank())

    @property
    def futures(self) -> list[Future[Any]]:
        return list(self.raw_futures)

    def submit(self, key: str, build: Callable[[], Any], *callbacks: Any) -> Any:
        name = hashlib.sha256(key.encode()).hexdigest()[:32]
        return super().submit(key, partial(self._build_once, name, build), *callbacks)

    def _build_once(self, name: str, build: Callable[[], Any]) -> Any:
        with suppress(Timeout), self.cores, build_lock(name, blocking=False):
            return build()
        with build_lock(name):
            return build()

    def __exit__(self, *failure: Any) -> None:
        try:
            super().__exit__(*failure)
        finally:
            self.executor.shutdown()
