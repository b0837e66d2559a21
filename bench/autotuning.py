"""Compiles the candidates of a peer's `triton.autotune` in parallel.

fla has over two hundred, and Triton compiles one at a time, which would take most of a benchmark's
minutes. All of them are still timed.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from triton import Config
from triton.runtime.autotuner import Autotuner

from domino_triton.kernels.builds import ParallelBuilds
from domino_triton.scheduler.capturing import no_garbage_collection


@contextmanager
def parallel_autotuning() -> Iterator[None]:
    prune_configs = Autotuner.prune_configs

    def prune_and_compile(tuner: Any, arguments: dict[str, Any]) -> list[Config]:
        configs = prune_configs(tuner, arguments)
        not_launching = arguments | {"warmup": True}
        with no_garbage_collection(), ParallelBuilds() as builds:
            builds.ignore_errors = True  # The tuner meets each error again, and judges it.
            for config in configs:
                tuner.fn.run(*tuner.nargs.values(), **not_launching, **config.all_kwargs())
        return configs

    with patch.object(Autotuner, "prune_configs", prune_and_compile):
        yield
