"""Stand-ins for CUDA's streams and graphs, so that the host's side of them is tested without a GPU."""

from contextlib import contextmanager, nullcontext

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from domino_triton.scheduler.collectives import Collectives
from tests.pretend_pool import Memory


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
        self.calls, self.undo, self.outside, self.pool = [], [], [], None

    def kept(self, tree):
        return self.pool.addresses(tree, self.outside) if self.pool else tree

    def capture_begin(self, pool=None, **options):
        self.pool, self.random = pool, torch.get_rng_state()
        self.recording.append(self.__enter__())

    def capture_end(self):
        self.recording.pop().__exit__(None, None, None)
        torch.set_rng_state(self.random)
        while self.undo:
            tensor, before = self.undo.pop()
            if not self.pool or tensor.untyped_storage().data_ptr() not in self.pool.blocks:
                tensor.data.copy_(before)

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        named = dict(zip((a.name for a in function._schema.arguments), args, strict=False)) | (kwargs or {})
        written = [named.get(a.name) for a in function._schema.arguments if a.alias_info and a.alias_info.is_write]
        self.undo += [(self.kept(t), t.clone()) for t in pytree.tree_leaves(written) if isinstance(t, torch.Tensor)]
        result = function(*args, **(kwargs or {}))
        view = function.is_view or torch.Tag.inplace_view in function.tags
        if function.namespace == "aten" and not view:
            if self.pool and function is not torch.ops.aten.lift_fresh.default:
                result = self.pool.allocate(result, (args, kwargs))
            self.calls.append((function, *self.kept((args, kwargs or {}, result))))
        return result

    @torch.no_grad()
    def replay(self):
        assert all(storage() is not None for storage in self.outside), "a graph touches memory that has been freed"
        for function, args, kwargs, result in self.calls:
            for old, new in zip(pytree.tree_leaves(result), pytree.tree_leaves(function(*args, **kwargs)), strict=True):
                if isinstance(old, torch.Tensor) and old is not new:
                    old.data.copy_(new)

    def reset(self):
        self.calls = None


def install(monkeypatch):
    """Returns the caller's stream."""
    streams, recording = [Stream()], []

    @contextmanager
    def capture(graph, *arguments, **options):
        graph.capture_begin()
        try:
            yield
        finally:
            graph.capture_end()

    def recorded(real):
        def collective(*arguments):
            with _disable_current_modes():
                result = real(*arguments)
                for graph in recording:
                    graph.calls.append((real, *graph.kept((arguments, {}, result))))
            return result

        return collective

    for name in "transfer", "broadcast":
        monkeypatch.setattr(Collectives, name, recorded(getattr(Collectives, name)))
    fakes = {"Stream": Stream, "graph": capture, "stream": nullcontext, "synchronize": lambda: None}
    fakes |= {"CUDAGraph": type("Graph", (Graph,), {"recording": recording}), "graph_pool_handle": Memory}
    fakes |= {"empty_cache": lambda: None}
    fakes |= {"current_stream": lambda *device: streams[-1], "set_stream": streams.append}
    fakes |= {"is_initialized": lambda: True, "is_current_stream_capturing": lambda: bool(recording)}
    for name, fake in fakes.items():
        monkeypatch.setattr(torch.cuda, name, fake)
    for name in "range_push", "range_pop":
        monkeypatch.setattr(torch.cuda.nvtx, name, lambda *label: None)
    return streams[0]
