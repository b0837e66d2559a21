"""Replays a decoding step from a CUDA graph."""

from collections.abc import Callable

import torch

from ..graphs.pool import Pool
from ..nn.engine import Engine

TIGHT = 1 / 8  # With less of the card free, cached blocks are given back before a capture.


class StepGraph:
    """Runs a step that reads and writes only tensors which stay where they are.

    A graph holds the caches' addresses, so it lasts only until they change. Its memory goes back
    to the device with `release`.

    Phases:
        new       The next step is launched, which compiles, tunes and checks its kernels.
        warm      The next step is captured, and then replayed.
        captured  Steps are replayed, until `reset` makes it new.
    """

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.warm = False
        self.graph: torch.cuda.CUDAGraph | None = None
        self._pool: Pool | None = None
        self._memory: torch.cuda.MemPool | None = None

    def run(self, step: Callable[[], None]) -> None:
        if not self.warm:
            self.warm = True
            step()
            return
        if self.graph is None:
            self.graph = self._capture(step)
        self.graph.replay()

    def reset(self) -> None:
        if self.graph is not None:
            torch.cuda.synchronize()
            self.graph.reset()
        self.graph = None
        self.warm = False

    def release(self) -> None:
        self.reset()
        if self._pool is not None:
            self._pool.release()
        self._pool = None
        self._memory = None

    def _capture(self, step: Callable[[], None]) -> torch.cuda.CUDAGraph:
        # During a capture the allocator cannot free its cache to make room.
        free, total = torch.cuda.mem_get_info()
        if free < TIGHT * total:
            torch.cuda.empty_cache()
        if self._pool is None:
            self._memory = torch.cuda.MemPool()  # Dropping it frees its blocks, and no others.
            self._pool = Pool(self.engine.ranks.lanes, {}, self.engine.slabs, self._memory.id)
            self._pool.prepare()
        with self._pool.capturing() as graph:
            self.graph = graph  # so that `release` finds it after a failure
            step()
        return graph
