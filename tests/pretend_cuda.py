"""Stand-ins for CUDA's streams and graphs, so that the host's side of them is tested without a GPU."""

from contextlib import contextmanager, nullcontext

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from domino_triton.scheduler.collectives import Collectives


class Stream:
    """Knows the names of the work that has finished before whatever it runs next."""

    device = torch.device("cpu")

    def __init__(self, *arguments):
        self.done = set()

    def record_event(self):
        (event := Stream()).done = set(self.done)
        return event

    def wait_event(self, other):
        self.done |= other.done

    wait_stream = wait_event

    def query(self):
        return True

    synchronize = query


class Graph(TorchDispatchMode):
    """Like a CUDA graph, it changes nothing while it records, and replays into the very same tensors with no Python."""

    def __init__(self):
        super().__init__()
        self.calls, self.undo = [], []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        named = dict(zip((a.name for a in function._schema.arguments), args, strict=False)) | (kwargs or {})
        written = [named.get(a.name) for a in function._schema.arguments if a.alias_info and a.alias_info.is_write]
        self.undo += [(t, t.clone()) for t in pytree.tree_leaves(written) if isinstance(t, torch.Tensor)]
        result = function(*args, **(kwargs or {}))
        view = function.is_view or torch.Tag.inplace_view in function.tags
        if function.namespace == "aten" and not view:
            self.calls.append((function, args, kwargs or {}, result))
        return result

    @torch.no_grad()
    def replay(self):
        for function, args, kwargs, result in self.calls:
            for old, new in zip(pytree.tree_leaves(result), pytree.tree_leaves(function(*args, **kwargs)), strict=True):
                if isinstance(old, torch.Tensor) and old is not new:
                    old.data.copy_(new)

    def reset(self):
        self.calls.clear()


def install(monkeypatch):
    """Returns the caller's stream."""
    streams, recording = [Stream()], []

    @contextmanager
    def capture(graph, *arguments, **options):
        recording.append(graph)
        with torch.random.fork_rng([]), graph:
            yield
        for tensor, before in reversed(recording.pop().undo):
            tensor.data.copy_(before)

    def recorded(real):
        def collective(*arguments):
            with _disable_current_modes():
                result = real(*arguments)
            for graph in recording:
                graph.calls.append((real, arguments, {}, result))
            return result

        return collective

    for name in "transfer", "broadcast":
        monkeypatch.setattr(Collectives, name, recorded(getattr(Collectives, name)))
    fakes = {"Stream": Stream, "CUDAGraph": Graph, "graph": capture, "stream": nullcontext, "synchronize": lambda: None}
    fakes |= {"current_stream": lambda *device: streams[-1], "set_stream": streams.append}
    fakes |= {"is_initialized": lambda: True, "is_current_stream_capturing": lambda: bool(recording)}
    for name, fake in fakes.items():
        monkeypatch.setattr(torch.cuda, name, fake)
    for name in "range_push", "range_pop":
        monkeypatch.setattr(torch.cuda.nvtx, name, lambda *label: None)
    return streams[0]
