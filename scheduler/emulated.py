"""A torch.distributed back end on which one GPU plays one rank of many: modelled times, meaningless results.

A collective holds the link's SMs for the link's time and writes its output once, with this rank's own data. It has no
rank skew, none of NCCL's staging traffic and none of its clusters.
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

BLOCK = 16384  # int32s. Three take 48 registers in each of 1024 threads, so no matmul or attention fits beside them.
LAUNCH_NS = 2500  # what a kernel that does nothing takes in a stream


@triton.jit
def _nanoseconds() -> tl.tensor:
    return (
        10 * memrealtime() if tl.target_info.is_hip() else globaltimer()
    )  # AMD's counter ticks at 100 MHz.


@triton.jit(do_not_specialize=["out_blocks", "source_blocks", "nanoseconds"])
def _emulated_collective(
    out: tl.tensor,
    source: tl.tensor,
    out_blocks: tl.tensor,
    source_blocks: tl.tensor,
    nanoseconds: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    began, words = _nanoseconds(), tl.arange(0, BLOCK)
    for index in range(3 * tl.program_id(0), out_blocks, 3 * tl.num_programs(0)):
        i, j, k = (
            index,
            tl.minimum(index + 1, out_blocks - 1),
            tl.minimum(index + 2, out_blocks - 1),
        )
        first = tl.load(
            source + tl.cast(i % source_blocks, tl.int64) * BLOCK + words, volatile=True
        )
        second = tl.load(
            source + tl.cast(j % source_blocks, tl.int64) * BLOCK + words, volatile=True
        )
        third = tl.load(
            source + tl.cast(k % source_blocks, tl.int64) * BLOCK + words, volatile=True
        )
        tl.debug_barrier()  # Keeps all three in registers.
        tl.store(out + tl.cast(i, tl.int64) * BLOCK + words, first)
        tl.store(out + tl.cast(j, tl.int64) * BLOCK + words, second)
        tl.store(out + tl.cast(k, tl.int64) * BLOCK + words, third)
    while _nanoseconds() - began < nanoseconds:
        pass


@cache
def _lanes() -> int:
    return triton.runtime.driver.active.get_current_target().warp_size


def _hold(sms: int, seconds: float, out: Tensor, source: Tensor, blocks: tuple[int, int]) -> None:
    warps = 1024 // _lanes()
    nanoseconds = max(int(seconds * 1e9) - LAUNCH_NS, 0)
    # It has no floats to fuse, but Triton 3.9 warns unless it is told.
    _emulated_collective[(sms,)](
        out, source, *blocks, nanoseconds, BLOCK, num_warps=warps, enable_fp_fusion=True
    )


def hold_sms(sms: int, seconds: float, device: torch.device) -> None:
    """Occupies SMs on the current stream as a collective would."""
    nothing = torch.empty(4, dtype=torch.int32, device=device)
    _hold(sms, seconds, nothing, nothing, (0, 1))


def _move(link: Link, kind: str, out: Tensor, source: Tensor, rank: int) -> None:
    seconds = link.seconds(kind, max(out.nbytes, source.nbytes))
    out, source = out.view(-1), source.reshape(-1)
    if kind == "reduce_scatter":
        source = source[rank * len(out) : (rank + 1) * len(out)]
    timed = out.is_cuda and link.sms > 0
    if timed and source.nbytes and source.nbytes % (4 * BLOCK) == 0:
        out, source = out.view(torch.int32), source.view(torch.int32)
        _hold(link.sms, seconds, out, source, (len(out) // BLOCK, len(source) // BLOCK))
        return
    if kind != "all_reduce":
        out.view(-1, len(source)).copy_(
            source.clone()
        )  # A gather's source may lie inside its output.
    if timed:
        hold_sms(link.sms, seconds, out.device)


class _Work(dist.Work):
    def __init__(
        self, done: torch.cuda.Event | None = None, tensors: tuple[Tensor, ...] = ()
    ) -> None:
        super().__init__()
        self.done, self.tensors = done, tensors

    def wait(self, timeout: Any = None) -> bool:
        if self.done is not None:
            torch.cuda.current_stream().wait_event(self.done)
        self.tensors = ()
        return True


class EmulatedGroup(dist.ProcessGroup):
    """Like NCCL's, it runs a blocking call on the current stream and an asynchronous one on a stream of its own."""

    def __init__(self, rank: int, size: int, link: Link) -> None:
        super().__init__(rank, size)  # type: ignore[call-arg]
        self.link, self.label = link, ""
        self.stream = torch.cuda.Stream(priority=-2) if torch.cuda.is_available() else None

    def _run(self, kind: str, outs: list[Tensor], sources: list[Tensor], options: Any) -> _Work:
        aside = outs[0].is_cuda and getattr(options, "asyncOp", True)
        if aside and self.stream is not None:
            self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream if aside else None), torch.no_grad():
            for out, source in zip(outs, sources, strict=True):
                _move(self.link, kind, out, source, self.rank())
            return (
                _Work(torch.cuda.current_stream().record_event(), (*outs, *sources))
                if aside
                else _Work()
            )

    def allreduce(self, tensors: Any, opts: Any = None) -> _Work:  # type: ignore[override]
        return self._run("all_reduce", tensors, tensors, opts)

    def all_gather_single(self, out: Tensor, source: Tensor, opts: Any = None) -> _Work:
        return self._run("all_gather", [out], [source], opts)

    def reduce_scatter_single(self, out: Tensor, source: Tensor, opts: Any = None) -> _Work:
        return self._run("reduce_scatter", [out], [source], opts)

    def all_gather_single_coalesced(
        self, outs: list[Tensor], sources: list[Tensor], opts: Any = None
    ) -> _Work:
        return self._run("all_gather", outs, sources, opts)

    def reduce_scatter_single_coalesced(
        self, outs: list[Tensor], sources: list[Tensor], opts: Any = None
    ) -> _Work:
        return self._run("reduce_scatter", outs, sources, opts)

    # Their names before torch 2.13.
    _allgather_base, _reduce_scatter_base = all_gather_single, reduce_scatter_single  # type: ignore[assignment]
    allgather_into_tensor_coalesced: Any = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced: Any = reduce_scatter_single_coalesced
    allreduce_coalesced = allreduce

    def allgather(self, outs: Any, sources: Any, opts: Any = None) -> _Work:
        for parts, source in zip(outs, sources, strict=True):
            self.all_gather_single(
                full := source.new_empty(len(parts), *source.shape), source
            ).wait()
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
    """Makes this process rank 0 of `world_size`. Each group starts on `link`, and its `link` can be set later."""
    dist.Backend.register_backend(
        "emulated",
        lambda store, rank, size, timeout: EmulatedGroup(rank, size, link),
        devices=["cpu", "cuda"],
    )
    dist.init_process_group("emulated", rank=0, world_size=world_size, store=dist.HashStore())
