"""What a capture must not do. A failed one spoils its process, so each case runs in a rank."""

import os

import pytest
import torch
import triton
import triton.language as tl

from tests.ranks import on_ranks
from tests.softcard import cublas, work
from tests.softcard.refusals import captured, ones, refused

pytestmark = pytest.mark.softcard

# Each is sound outside a capture. The words are those of its refusal inside one.
HOST_WAITS = {
    "stream": (
        lambda x: torch.cuda.current_stream().synchronize(),
        "a wait for a stream that is capturing",
    ),
    "device": (lambda x: torch.cuda.synchronize(), "a wait for the device in a capture"),
    "event": (
        lambda x: torch.cuda.current_stream().record_event().synchronize(),
        "an event of a capture",
    ),
    "value": (lambda x: x[0].item(), "a value read"),
    "size": (lambda x: x.nonzero(), "capturing (nonzero)"),
    "mask": (lambda x: x[x > 0], "a wait for a stream that is capturing"),
}


def test_a_replay_does_the_captured_work_on_the_values_of_the_moment():
    x = ones(4)
    before = work.counts.copy()
    graph = captured(lambda: x.add_(x * 2))
    assert x.tolist() == [1] * 4
    graph.replay()
    graph.replay()
    assert x.tolist() == [9] * 4
    counted = work.counts - before
    assert (counted["captured"], counted["replay"]) == (2, 2)


@pytest.mark.parametrize("name", HOST_WAITS)
@on_ranks(1)
def test_a_wait_by_the_host(name):
    wait, words = HOST_WAITS[name]
    x = ones(4)
    before = work.waits()
    wait(x)
    assert work.waits() > before
    with refused(words):
        captured(lambda: wait(x))


@on_ranks(1)
def test_a_copy_from_pageable_memory():
    x = ones(4)
    pinned = torch.zeros(4).pin_memory()
    graph = captured(lambda: x.copy_(pinned, non_blocking=True))
    pinned.fill_(5)
    graph.replay()
    assert x.tolist() == [5] * 4
    with refused("unless the CPU tensor is pinned"):
        captured(lambda: x.copy_(torch.zeros(4), non_blocking=True))


@on_ranks(1)
def test_a_stream_that_is_not_joined():
    def fork(joins):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            x.add_(1)
        if joins:
            torch.cuda.current_stream().wait_stream(side)

    x = ones(4)
    side = torch.cuda.Stream()
    captured(lambda: fork(joins=True)).replay()
    assert x.tolist() == [2] * 4
    with refused("a stream not joined"):
        captured(lambda: fork(joins=False))


@on_ranks(1)
def test_a_wait_for_work_outside_the_capture():
    def add_after(event):
        torch.cuda.current_stream().wait_event(event)
        x.add_(1)

    x = ones(4)
    captured(lambda: add_after(torch.cuda.current_stream().record_event())).replay()
    assert x.tolist() == [2] * 4
    outside = torch.cuda.current_stream().record_event()
    with refused("a capture waits for work outside it"):
        captured(lambda: add_after(outside))


@on_ranks(1)
def test_a_replay_on_freed_memory():
    # This gets a segment of its own.
    inputs = [torch.empty(2**24, dtype=torch.uint8, device="cuda")[:4].fill_(3)]
    out = ones(4)
    graph = captured(lambda: out.copy_(inputs[0]))
    graph.replay()
    assert out.tolist() == [3] * 4
    inputs.clear()
    torch.cuda.empty_cache()
    with refused("a graph touches memory that has been freed: copy_ (test_captures.py"):
        graph.replay()


@pytest.mark.parametrize("then", ["reused", "freed"])
@on_ranks(1)
def test_a_replay_after_cublas_workspaces_are_cleared(then):
    os.environ["TORCH_CUBLAS_WORKSPACE_CACHE"] = "1"
    x, out = ones(2, 4, 4)
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    torch.cuda.set_stream(stream)
    before = torch.cuda.memory_allocated()
    torch.mm(x, x, out=out)
    workspace_bytes = torch.cuda.memory_allocated() - before
    assert workspace_bytes >= cublas.SCRIBBLED_BYTES
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        torch.mm(x, x, out=out)

    def is_spoilt_by_a_replay():
        bystander = torch.empty(workspace_bytes, dtype=torch.uint8, device="cuda")[:64].zero_()
        graph.replay()
        return bystander.any()

    assert not is_spoilt_by_a_replay()
    torch.cuda.empty_cache()
    torch._C._cuda_clearCublasWorkspaces()
    if then == "reused":
        assert is_spoilt_by_a_replay()
    else:
        torch.cuda.empty_cache()
        with refused("a graph touches memory that has been freed: mm"):
            graph.replay()


def _store(out, VALUE: tl.constexpr):
    tl.store(out, VALUE)


@on_ranks(1)
def test_an_old_driver_loads_no_kernel_in_a_capture():
    x = ones(1)
    store = triton.jit(_store)[(1,)]
    os.environ["SOFTCARD_DRIVER"] = "12030"
    captured(lambda: store(x, 2)).replay()
    assert x.item() == 2
    os.environ["SOFTCARD_DRIVER"] = "12020"
    store(x, 3)
    captured(lambda: store(x, 3))
    with refused("a kernel loaded in a capture"):
        captured(lambda: store(x, 4))
