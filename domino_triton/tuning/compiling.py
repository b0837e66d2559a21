"""Compiles all of a program's kernels at once, before its first call."""

import time
from collections.abc import Sequence
from concurrent.futures import Future, as_completed, wait
from typing import Any

from rich.console import Console
from rich.progress import track

from ..graphs.trial import ask_for_kernels
from ..kernels.builds import ParallelBuilds
from ..planning.passes import Buffers
from ..planning.program import Program
from ..progress import is_first_rank, show_progress
from ..scheduler.capturing import no_garbage_collection

QUIET_SECONDS = 2.0  # Reading the kernels from Triton's cache takes less.


def compile_ahead(program: Program, sources: Buffers) -> None:
    """Compiles the program's kernels in parallel, with every tile that is yet to be timed."""
    # Python 3.11 can fail if a collection inside `ast.parse` lets another thread parse too
    # (cpython#106905).
    with no_garbage_collection(), ParallelBuilds() as builds:
        ask_for_kernels(program, sources)
        began = time.perf_counter()
        futures = builds.futures
        if not wait(futures, QUIET_SECONDS).not_done:
            return
        _wait_with_progress_bar(futures)
    seconds = time.perf_counter() - began
    show_progress(f"compiled {len(futures)} kernel(s) in {seconds:.0f} s; later runs skip this")


def _wait_with_progress_bar(futures: Sequence[Future[Any]]) -> None:
    console = Console(stderr=True)
    finished = track(
        as_completed(futures),
        description="compiling kernels",
        total=len(futures),
        console=console,
        transient=True,
        disable=not (is_first_rank() and console.is_terminal),
    )
    for _ in finished:
        pass
