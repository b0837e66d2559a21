"""What both kinds of graph share: whether a capture is possible, how it runs, and shutting down."""

import atexit
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache, wraps
from typing import Any, Protocol

import torch
import torch.distributed as dist

from ..planning.sublayer import Sublayer
from ..scheduler.capturing import keep_blas_workspace, keep_blas_workspaces_of_a_step, undisturbed
from ..scheduler.collectives import backend_of
from ..scheduler.hazards import caching_allocator, in_settings
from ..sharding.ranks import Ranks


def capture_obstacle(ranks: Ranks, sublayers: Iterable[Sublayer]) -> str | None:
    """Why these sublayers' passes cannot be captured unasked on a GPU, or None if they can."""
    for sublayer in sublayers:
        if not sublayer.capturable:
            return f"a replay would skip the Python of dt.nn.{type(sublayer).__name__}"
    if ranks.pp.size > 1:
        return "this is a pipeline's stage"
    if ranks.tp.size > 1 and backend_of(ranks.tp.group, "cuda") == "gloo":
        return "gloo's collectives cannot be captured"
    if not caching_allocator():
        return (
            "under the allocator's backend:cudaMallocAsync, graphs cannot share memory; "
            "leave that setting out"
        )
    for hazard in in_settings(ranks.tp.nccl):
        if hazard.fatal:
            return str(hazard)
    return None


def prepare_stream(stream: torch.cuda.Stream, *, with_autograd: bool) -> None:
    """Orders a graph's stream after the caller's, and gives it cuBLAS workspaces that last.

    `with_autograd` is for a stream that autograd's own thread will use too.
    """
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        if with_autograd:
            keep_blas_workspaces_of_a_step()
        else:
            keep_blas_workspace()


@contextmanager
def capture_graph(stream: torch.cuda.Stream, pool: Any) -> Iterator[torch.cuda.CUDAGraph]:
    """Captures the block on `stream`, with memory from torch's `pool` handle or a new pool.

    Unlike `torch.cuda.graph`, it neither waits for the device nor empties the allocator's cache,
    which a pass that is cut into several graphs would pay for at each of them.
    """
    graph = torch.cuda.CUDAGraph()
    with undisturbed(), torch.cuda.stream(stream):
        # thread_local: NCCL's watchdog, ours and NVML's sampler go on making calls meanwhile.
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            yield graph
        finally:
            graph.capture_end()


class GraphOwner(Protocol):
    """A `Graphed` step, or a module's `Replays`."""

    def release(self) -> None:
        """Frees its graphs and their memory."""


def release_before_shutdown(owner: GraphOwner) -> None:
    """Has `owner.release()` called before a process group shuts down, and at exit.

    NCCL cannot shut down while a graph holds its kernels. This does not keep the owner alive.
    """
    _graph_owners().add(owner)


@cache
def _graph_owners() -> weakref.WeakSet[GraphOwner]:
    """The owners to release. torch has no hook for that, so the first call wraps two functions.

    `destroy_process_group` ends some communicators itself. `shutdown` is reached even by a program
    that imported that function by name before we came.
    """
    owners = weakref.WeakSet[GraphOwner]()

    def release_all() -> None:
        for owner in list(owners):
            owner.release()

    def releasing_first(shut_down: Callable[..., None]) -> Callable[..., None]:
        @wraps(shut_down)
        def wrapped(*args: Any, **kwargs: Any) -> None:
            release_all()
            shut_down(*args, **kwargs)

        return wrapped

    for namespace, name in [(dist, "destroy_process_group"), (dist.ProcessGroup, "shutdown")]:
        setattr(namespace, name, releasing_first(getattr(namespace, name)))
    atexit.register(release_all)
    return owners
