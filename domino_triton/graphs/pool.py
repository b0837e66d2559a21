"""Memory that graphs of many sizes share, because only one of them needs it at a time."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..planning.host_memory import HostMemory, Slabs
from ..scheduler.lanes import Lanes
from ..scheduler.plan import SECOND, Op, Plan
from .capture import capture_graph, prepare_stream


def borrowed(tensor: Tensor) -> Tensor:
    """A view that does not keep its memory: the next capture may get that once `tensor` is gone.

    torch has no public way to make such a tensor; its own CUDA graph trees use this one.
    """
    storage = tensor.untyped_storage()
    unowned = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(),
        tensor.device,
        storage.nbytes(),
    )
    return tensor.new_empty(0).set_(unowned, tensor.storage_offset(), tensor.shape, tensor.stride())


class Pool:
    """A private pool of torch's allocator, in which each lane starts with one large block.

    Captures of any size cut their buffers from those blocks. Left alone, the allocator would make
    a block for each buffer, and a larger capture could use none of them.

    Phases:
        new       It holds no memory.
        prepared  The first `prepare` has taken the blocks, and `anchor` keeps them. That graph is
                  never replayed, but a pool lasts only as long as one of its graphs.
        released  The memory goes once its recordings, which the caller owns, are released too.

    State:
        block_bytes  The size of each lane's block.
        host         The memory for offloaded activations, which each capture fills from its start.
        origin       The stream on which captures begin.
        stream       The caller's lane inside a capture.
        last_user    The stream that last copied in or out of the pool, or replayed in it.
    """

    def __init__(
        self,
        lanes: Lanes,
        block_bytes: Mapping[str, int],
        slabs: Slabs,
        handle: Any = None,
    ) -> None:
        self.host = HostMemory(slabs)
        self.lanes = lanes
        self.block_bytes = block_bytes
        self.handle = handle or torch.cuda.graph_pool_handle()
        self.origin, self.stream = lanes.graph_streams
        self.last_user = torch.cuda.current_stream(lanes.device)
        self.anchor: torch.cuda.CUDAGraph | None = None
        self._allocator_settings = ""

    def prepare(self) -> None:
        """Call it before a recording's captures. The first call takes the memory."""
        prepare_stream(self.stream, with_autograd=False)
        prepare_stream(self.lanes.streams[SECOND], with_autograd=False)
        torch.cuda.synchronize()
        self.host.used = 0
        settings = torch.cuda.memory._snapshot()["allocator_settings"]
        self._allocator_settings = settings["PYTORCH_CUDA_ALLOC_CONF"]
        if self.anchor is None:
            self.anchor = self._take_blocks()

    @contextmanager
    def capturing(self) -> Iterator[torch.cuda.CUDAGraph]:
        """Captures the block into a new graph, whose memory is the pool's."""
        with (
            torch.inference_mode(False),
            torch.no_grad(),
            _splitting_any_block(self._allocator_settings),
            capture_graph(self.origin, self.handle) as graph,
            self._forked(),
        ):
            torch.zeros((), device=self.lanes.device)  # torch warns of a graph with no kernel.
            yield graph

    def wait_for_last_user(self) -> None:
        """Call it before the current stream touches the pool, which another may have used last."""
        stream = torch.cuda.current_stream(self.lanes.device)
        if stream != self.last_user:
            stream.wait_stream(self.last_user)
            self.last_user = stream

    def release(self) -> None:
        if self.anchor is not None:
            self.anchor.reset()
        self.host.release()

    def _take_blocks(self) -> torch.cuda.CUDAGraph:
        plan = Plan()
        for lane, size in self.block_bytes.items():
            allocate = partial(torch.empty, size, dtype=torch.uint8, device=self.lanes.device)
            plan.add([Op("reserve", None, lane, allocate, writes=[lane])])
        with self.capturing() as anchor:
            self.lanes.run(plan.schedule(keep=self.block_bytes), {})
        return anchor

    @contextmanager
    def _forked(self) -> Iterator[None]:
        """Leaves `origin`, whose cuBLAS workspace is freed with any graph that began on it."""
        self.stream.wait_stream(self.origin)
        try:
            with torch.cuda.stream(self.stream):
                yield
        finally:
            self.origin.wait_stream(self.stream)


@contextmanager
def _splitting_any_block(settings: str) -> Iterator[None]:
    """Lifts any max_split_size_mb, under which no buffer would be cut from a large block."""
    if "max_split_size_mb" not in settings:
        yield
        return
    lifted = re.sub(r"max_split_size_mb\s*:\s*\d+", f"max_split_size_mb:{2**30}", settings)
    torch._C._accelerator_setAllocatorSettings(lifted)
    try:
        yield
    finally:
        torch._C._accelerator_setAllocatorSettings(settings)
