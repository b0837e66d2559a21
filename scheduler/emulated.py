"""A torch.distributed back end on which one GPU plays one rank of many.

Its times are modelled, and its results are meaningless. A collective holds the link's SMs for the
link's time and writes its output once, with this rank's own data. It has no rank skew, none of
NCCL's staging traffic and none of its clusters.
"""

from functools import cache
from typing import Any

import torch
import torch.distributed as dist
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import globaltimer
from triton.language.extra.hip import memrealtime

from .links import Link

# int32s. Three blocks take 48 registers in each of 1024 threads, so no matmul or attention fits
# beside them.
BLOCK = 16384
LAUNCH_NS = 2500  # what a kernel that does nothing takes in a stream


@triton.jit
def _nanoseconds() -> tl.tensor:
    # AMD's counter ticks at 100 MHz.
    return 10 * memrealtime() if tl.target_info.is_hip() else globaltimer()


@triton.jit
def _block_pointers(base: tl.tensor, index: tl.tensor, words: tl.tensor) -> tl.tensor:
    return base + tl.cast(index, tl.int64) * words.shape[0] + words


@triton.jit(do_not_specialize=["out_blocks", "source_blocks", "nanoseconds"])
def _emulated_collective_kernel(
    out: tl.tensor,  # int32 [out_blocks, BLOCK]
    source: tl.tensor,  # int32 [source_blocks, BLOCK]
    out_blocks: tl.tensor,
    source_blocks: tl.tensor,
    nanoseconds: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Fills `out` with copies of the source, three blocks at a time, and waits out the time."""
    began = _nanoseconds()
    words = tl.arange(0, BLOCK)
    for i in range(3 * tl.program_id(0), out_blocks, 3 * tl.num_programs(0)):
        j = tl.minimum(i + 1, out_blocks - 1)
        k = tl.minimum(i + 2, out_blocks - 1)
        first = tl.load(_block_pointers(source, i % source_blocks, words), volatile=True)
        second = tl.load(_block_pointers(source, j % source_blocks, words), volatile=True)
        third = tl.load(_block_pointers(source, k % source_blocks, words), volatile=True)
        tl.debug_barrier()  # Keeps all three in registers.
        tl.store(_block_pointers(out, i, words), first)
        tl.store(_block_pointers(out, j, words), second)
        tl.store(_block_pointers(out, k, words), third)
    while _nanoseconds() - began < nanoseconds:
        pass


@cache
def _warp_size() -> int:
    return triton.runtime.driver.active.get_current_target().warp_size


def _copy_and_hold(
    sms: int,
    seconds: float,
    out: Tensor,
    source: Tensor,
    out_blocks: int,
    source_blocks: int,
) -> None:
    nanoseconds = max(int(seconds * 1e9) - LAUNCH_NS, 0)
    _emulated_collective_kernel[(sms,)](
        out,
        source,
        out_blocks,
        source_blocks,
        nanoseconds,
        BLOCK,
        num_warps=1024 // _warp_size(),
        enable_fp_fusion=True,  # It has no floats to fuse, but Triton 3.9 warns unless it is told.
    )


def hold_sms(sms: int, seconds: float, device: torch.device) -> None:
    """Occupies SMs on the current stream as a collective would."""
    nothing = torch.empty(4, dtype=torch.int32, device=device)
    _copy_and_hold(sms, seconds, nothing, nothing, out_blocks=0, source_blocks=1)


def _emulate_collective(link: Link, kind: str, out: Tensor, source: Tensor, rank: int) -> None:
    seconds = link.seconds(kind, max(out.nbytes, source.nbytes))
    out = out.view(-1)
    source = source.reshape(-1)
    if kind == "reduce_scatter":
        source = source[rank * len(out) : (rank + 1) * len(out)]
    timed = out.is_cuda and link.sms > 0
    if kind == "all_to_all":  # Either side may be the longer one, or empty.
        common = min(len(out), len(source))
        out[common:].zero_()
        out = out[:common]
        source = source[:common]
    if timed and source.nbytes and source.nbytes % (4 * BLOCK) == 0:
        out = out.view(torch.int32)
        source = source.view(torch.int32)
        _copy_and_hold(link.sms, seconds, out, source, len(out) // BLOCK, len(source) // BLOCK)
        return
    if kind != "all_reduce" and len(source):
        # The clone is for a gather, whose source may lie inside its output.
        out.view(-1, len(source)).copy_(source.clone())
    if timed:
        hold_sms(link.sms, seconds, out.device)


class _Work(dist.Work):
    """A collective's handle. An asynchronous one keeps its tensors until it is waited for."""

    def __init__(
        self,
        done: torch.cuda.Event | None = None,
        tensors: tuple[Tensor, ...] = (),
    ) -> None:
        super().__init__()
        self.done = done
        self.tensors = tensors

    def wait(self, timeout: Any = None) -> bool:
        if self.done is not None:
            torch.cuda.current_stream().wait_event(self.done)
        self.tensors = ()
        return True


class EmulatedGroup(dist.ProcessGroup):
    """A process group whose collectives take the time that its `link` gives them.

    Like NCCL's, it runs a blocking call on the current stream, and an asynchronous one on a stream
    of its own.
    """

    def __init__(self, rank: int, size: int, link: Link) -> None:
        super().__init__(rank, size)  # type: ignore[call-arg]
        self.link = link
        self.label = ""
        self.stream = torch.cuda.Stream(priority=-2) if torch.cuda.is_available() else None

    def _run(self, kind: str, outs: list[Tensor], sources: list[Tensor], options: Any) -> _Work:
        asynchronous = outs[0].is_cuda and getattr(options, "asyncOp", True)
        stream = self.stream if asynchronous else None
        if stream is not None:
            stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream), torch.no_grad():
            for out, source in zip(outs, sources, strict=True):
                _emulate_collective(self.link, kind, out, source, self.rank())
            if not asynchronous:
                return _Work()
            return _Work(torch.cuda.current_stream().record_event(), (*outs, *sources))

    def allreduce(self, tensors: Any, opts: Any = None) -> _Work:  # type: ignore[override]
        return self._run("all_reduce", tensors, tensors, opts)

    def all_gather_single(self, out: Tensor, source: Tensor, opts: Any = None) -> _Work:
        return self._run("all_gather", [out], [source], opts)

    def reduce_scatter_single(self, out: Tensor, source: Tensor, opts: Any = None) -> _Work:
        return self._run("reduce_scatter", [out], [source], opts)

    def all_to_all_single(
        self,
        out: Tensor,
        source: Tensor,
        out_sizes: list[int],
        source_sizes: list[int],
        opts: Any = None,
    ) -> _Work:
        return self._run("all_to_all", [out], [source], opts)

    def all_gather_single_coalesced(
        self,
        outs: list[Tensor],
        sources: list[Tensor],
        opts: Any = None,
    ) -> _Work:
        return self._run("all_gather", outs, sources, opts)

    def reduce_scatter_single_coalesced(
        self,
        outs: list[Tensor],
        sources: list[Tensor],
        opts: Any = None,
    ) -> _Work:
        return self._run("reduce_scatter", outs, sources, opts)

    # Their names before torch 2.13.
    _allgather_base: Any = all_gather_single
    _reduce_scatter_base: Any = reduce_scatter_single
    allgather_into_tensor_coalesced: Any = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced: Any = reduce_scatter_single_coalesced
    alltoall_base: Any = all_to_all_single
    allreduce_coalesced = allreduce

    def allgather(self, outs: Any, sources: Any, opts: Any = None) -> _Work:
        for parts, source in zip(outs, sources, strict=True):
            full = source.new_empty(len(parts), *source.shape)
            self.all_gather_single(full, source).wait()
            torch._foreach_copy_(parts, full.unbind())
        return _Work()

    def broadcast(self, *arguments: Any, **options: Any) -> _Work:
        return _Work()

    barrier = broadcast

    def getBackendName(self) -> str:
        return "emulated"

    def _set_group_name(self, name: Any) -> None:
        self.label = name
        super()._set_group_name(name)

    @property
    def group_name(self) -> Any:
        return self.label


def emulate(world_size: int, link: Link) -> None:
    """Makes this process rank 0 of `world_size`.

    Each group starts on `link`, and its own `link` can be set later.
    """
    dist.Backend.register_backend(
        "emulated",
        lambda store, rank, size, timeout: EmulatedGroup(rank, size, link),
        devices=["cpu", "cuda"],
    )
    dist.init_process_group("emulated", rank=0, world_size=world_size, store=dist.HashStore())
