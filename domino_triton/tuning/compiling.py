"""Compiles all of a program's kernels at once, before its first call."""

import time
from concurrent.futures import as_completed, wait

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
    """Every tile that the tuner has yet to time is among them."""
    # Python 3.11 can fail if a collection inside `ast.parse` lets another thread parse too (cpython#106905).
    with no_garbage_collection(), ParallelBuilds() as builds:
        ask_for_kernels(program, sources)
        began, futures = time.perf_counter(), builds.futures
        if not wait(futures, QUIET_SECONDS).not_done:
            return
        console = Console(stderr=True)
        hidden = not (is_first_rank() and console.is_terminal)
        done = as_completed(futures)
        for _ in track(
            done, "compiling kernels", len(futures), console=console, transient=True, disable=hidden
        ):
            pass
    show_progress(
        f"compiled {len(futures)} kernel(s) in {time.perf_counter() - began:.0f} s; later runs skip this"
    )
