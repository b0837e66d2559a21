"""Memory that graphs of many sizes share, because only one of them needs it at a time."""

import gc
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from .lanes import Lanes
from .plan import SECOND, Op, Plan


def borrowed(tensor: Tensor) -> Tensor:
    """The same memory, which the allocator may hand to the next capture once `tensor` is gone.

    torch has no public way to make such a tensor; its own CUDA graph trees use this one.
    """
    storage = tensor.untyped_storage()
    unowned = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), tensor.device, storage.nbytes())
    return tensor.new_empty(0).set_(unowned, tensor.storage_offset(), tensor.shape, tensor.stride())


@contextmanager
def _no_collection() -> Iterator[None]:
    """Garbage may hold a graph, and destroying one would spoil the capture."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


class Pool:
    """Each lane starts with one block of its `slabs` bytes, from which captures of any size cut their buffers.

    Left alone, the allocator would make a block for each buffer, and a larger capture could use none of those.
    """

    def __init__(self, lanes: Lanes, slabs: Mapping[str, int]) -> None:
        self.lanes, self.slabs = lanes, slabs
        self.handle, (self.origin, self.stream) = torch.cuda.graph_pool_handle(), lanes.graph_streams
        self.user = torch.cuda.current_stream(lanes.device)
        reserve, plan = partial(torch.empty, dtype=torch.uint8, device=lanes.device), Plan()
        plan.add(Op("reserve", None, lane, partial(reserve, size), writes=[lane]) for lane, size in slabs.items())
        with self.capturing() as self.anchor:  # It is never replayed. A pool lasts as long as one of its graphs.
            lanes.run(plan.schedule(slabs), {})

    def warm_up(self) -> None:
        """cuBLAS keeps a workspace for each thread and stream. One made in a capture would lie in the pool for ever."""
        for stream in self.stream, self.lanes.streams[SECOND]:
            with torch.cuda.stream(stream):
                square = torch.zeros(16, 16, device=self.lanes.device)
                torch.addmm(square[0], square, square @ square)  # With a bias it is cuBLASLt, which may have its own.

    @contextmanager
    def _forked(self) -> Iterator[None]:
        """Nothing runs on the stream that began a capture: freeing any such graph frees that stream's workspace."""
        self.stream.wait_stream(self.origin)
        try:
            with torch.cuda.stream(self.stream):
                yield
        finally:
            self.origin.wait_stream(self.stream)

    @contextmanager
    def capturing(self) -> Iterator[torch.cuda.CUDAGraph]:
        """Not `torch.cuda.graph`, which waits for the device and empties the allocator's cache every time."""
        graph = torch.cuda.CUDAGraph()
        with torch.inference_mode(False), torch.no_grad(), torch.cuda.stream(self.origin), _no_collection():
            graph.capture_begin(self.handle, capture_error_mode="thread_local")
            try:
                with self._forked():
                    torch.zeros((), device=self.lanes.device)  # torch warns of a graph with no kernel.
                    yield graph
            finally:
                graph.capture_end()

    def enter(self) -> None:
        """Before the caller's stream touches it: the last user may have been another stream."""
        if (stream := torch.cuda.current_stream(self.lanes.device)) != self.user:
            stream.wait_stream(self.user)
            self.user = stream

    def release(self) -> None:
        self.anchor.reset()
