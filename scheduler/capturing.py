"""What a capture needs of the rest of the process.

That is quiet threads, cuBLAS workspaces that last, and a list of what a replay redoes on the host.
"""

import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .collectives import backend_of, is_nccl2
from .hazards import caching_allocator

# Held during a capture, and by our own threads while they query an event. HIP lets no thread do
# that beside a capture.
EVENT_QUERIES = threading.RLock()


def capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def _drain_watchdogs() -> None:
    """Waits for NCCL's watchdog threads, which query each collective's event until it is done.

    torch 2.16's back end has no way to wait for that.
    """
    torch.cuda.synchronize()
    for group in dist.distributed_c10d._world.pg_map:
        if backend_of(group, "cuda") == "nccl" and not is_nccl2(group):
            group._wait_for_pending_works()


@contextmanager
def no_garbage_collection() -> Iterator[None]:
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()


@contextmanager
def undisturbed() -> Iterator[None]:
    """Keeps other threads from querying events during a capture.

    It also stops the garbage collector, since destroying a graph would spoil the capture.
    """
    if torch.version.hip:
        _drain_watchdogs()
    with no_garbage_collection(), EVENT_QUERIES:
        yield


@cache
def _workspace_pool(device: int) -> Any:
    return torch.cuda.MemPool()


def keep_blas_workspace() -> None:
    """Gives this thread and stream their cuBLAS workspace, in memory that nothing else will get.

    A graph holds the workspace's address, but torch frees workspaces behind its back: all of them
    when torch.compile records a graph, and a stream's when any graph captured on it goes. So call
    this before a stream that graphs use runs a matmul. From torch 2.16 on, each matmul has a
    workspace of its own, which lies in the graph's pool.
    """
    bias = torch.empty(16, device="cuda")
    square, out = torch.empty(2, 16, 16, device="cuda")
    pool = _workspace_pool(torch.cuda.current_device()) if caching_allocator() else None
    in_pool = torch.cuda.use_mem_pool(pool) if pool else nullcontext()
    with in_pool, torch.autocast("cuda", enabled=False):
        torch.mm(square, square, out=out)
        # With a bias it is cuBLASLt, which may have a workspace of its own.
        torch.addmm(bias, square, square, out=out)


def keep_blas_workspaces_of_a_step() -> None:
    """Calls `keep_blas_workspace` on this thread and on autograd's.

    That thread runs a backward pass on the stream of its forward pass.
    """

    def on_autograds_thread(gradient: Tensor) -> None:
        keep_blas_workspace()

    keep_blas_workspace()
    with torch.inference_mode(False), torch.enable_grad():
        leaf = torch.empty((), device="cuda", requires_grad=True)
        leaf.register_hook(on_autograds_thread)
        leaf.backward(leaf.detach())


# Set inside a graphed step. During its capture, the list collects what each replay must redo on the
# host.
_EFFECTS: ContextVar[list[Callable[[], None]] | None] = ContextVar("effects", default=None)


def inside_graphed_step() -> bool:
    return _EFFECTS.get() is not None


def bound_for_a_graph() -> bool:
    """Whether this work is being captured, or is in a graphed step's warm-up and soon will be."""
    return inside_graphed_step() or capturing()


def on_replay(effect: Callable[[], None]) -> None:
    """During a capture, has `effect` called on the host before every replay. Else does nothing."""
    effects = _EFFECTS.get()
    if effects is not None and capturing():
        effects.append(effect)


def keep_with_graph(value: object) -> None:
    """During a capture, keeps `value` alive for as long as the graph, which reads its memory."""
    on_replay(lambda kept=value: None)  # type: ignore[misc]


def graphed_call() -> object:
    """The same object throughout one call of a graphed step, and None outside any."""
    return _EFFECTS.get()


@contextmanager
def collecting_effects() -> Iterator[list[Callable[[], None]]]:
    """Marks the block as a graphed step, and yields the list that `on_replay` fills."""
    effects: list[Callable[[], None]] = []
    token = _EFFECTS.set(effects)
    try:
        yield effects
    finally:
        _EFFECTS.reset(token)
