"""Memory that graphs of many sizes share, because only one of them needs it at a time."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from ..scheduler.capturing import keep_blas_workspace, undisturbed
from ..scheduler.lanes import Lanes
from ..scheduler.plan import SECOND, Op, Plan


def borrowed(tensor: Tensor) -> Tensor:
    """The same memory, which the allocator may hand to the next capture once `tensor` is gone.

    torch has no public way to make such a tensor; its own CUDA graph trees use this one.
    """
    storage = tensor.untyped_storage()
    unowned = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), tensor.device, storage.nbytes()
    )
    return tensor.new_empty(0).set_(unowned, tensor.storage_offset(), tensor.shape, tensor.stride())


@contextmanager
def _splitting_any_block(settings: str) -> Iterator[None]:
    """If the allocator's settings have a max_split_size_mb, no buffer would be cut from a pool's large blocks."""
    if "max_split_size_mb" not in settings:
        yield
        return
    others = re.sub(r"max_split_size_mb\s*:\s*\d+", f"max_split_size_mb:{2**30}", settings)
    torch._C._accelerator_setAllocatorSettings(others)
    try:
        yield
    finally:
        torch._C._accelerator_setAllocatorSettings(settings)


class Pool:
    """Each lane starts with one block of its `slabs` bytes, from which captures of any size cut their buffers.

    Left alone, the allocator would make a block for each buffer, and a larger capture could use none of those.
    """

    def __init__(self, lanes: Lanes, slabs: Mapping[str, int]) -> None:
        self.lanes, self.slabs = lanes, slabs
        self.handle, (self.origin, self.stream) = (
            torch.cuda.graph_pool_handle(),
            lanes.graph_streams,
        )
        self.user = torch.cuda.current_stream(lanes.device)
        self.allocator_settings = ""
        self.anchor: torch.cuda.CUDAGraph | None = None

    def prepare(self) -> None:
        """Before a capture. The first call takes the memory."""
        for stream in self.stream, self.lanes.streams[SECOND]:
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                keep_blas_workspace()
        torch.cuda.synchronize()
        self.allocator_settings = torch.cuda.memory._snapshot()["allocator_settings"][
            "PYTORCH_CUDA_ALLOC_CONF"
        ]
        if self.anchor is None:
            reserve, plan = (
                partial(torch.empty, dtype=torch.uint8, device=self.lanes.device),
                Plan(),
            )
            plan.add(
                Op("reserve", None, lane, partial(reserve, n), writes=[lane])
                for lane, n in self.slabs.items()
            )
            with (
                self.capturing() as anchor
            ):  # It is never replayed. A pool lasts as long as one of its graphs.
                self.lanes.run(plan.schedule(self.slabs), {})
            self.anchor = anchor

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
        with (
            torch.inference_mode(False),
            torch.no_grad(),
            undisturbed(),
            _splitting_any_block(self.allocator_settings),
            torch.cuda.stream(self.origin),
        ):
            graph.capture_begin(self.handle, capture_error_mode="thread_local")
            try:
                with self._forked():
                    torch.zeros(
                        (), device=self.lanes.device
                    )  # torch warns of a graph with no kernel.
                    yield graph
            finally:
                graph.capture_end()

    def enter(self) -> None:
        """Before the caller's stream touches it: the last user may have been another stream."""
        if (stream := torch.cuda.current_stream(self.lanes.device)) != self.user:
            stream.wait_stream(self.user)
            self.user = stream

    def release(self) -> None:
        if self.anchor is not None:
            self.anchor.reset()
