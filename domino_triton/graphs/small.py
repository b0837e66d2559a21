"""Small graphs: the dozens of tiny kernels before and after a pass, as one launch."""

import copy
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from ..planning.packed import copy_tensors
from ..scheduler.capturing import bound_for_a_graph
from ..sharding.ranks import Ranks
from .capture import capture_graph

GRAPHS_KEPT = 4
T = TypeVar("T")


class SmallGraph(Generic[T]):
    """Calls a function of device tensors, and replays it once two calls in a row are alike.

    The function has no collective, matmul or gradient, so each rank decides for itself. What it
    returns may be the graph's own memory, which the next call overwrites.

    State:
        allowed    Says whether graphs may be used at present.
        kept       By signature, each graph with its arguments and its result.
        previous   The signature of the latest call that has not raised.
        last_user  The stream of the latest replay.
    """

    def __init__(self, ranks: Ranks, allowed: Callable[[], bool]) -> None:
        self.ranks = ranks
        self.allowed = allowed
        self.kept: dict[Hashable, tuple[torch.cuda.CUDAGraph, list[Tensor | None], T]] = {}
        self.previous: Hashable = None
        self.last_user: torch.cuda.Stream | None = None

    def __deepcopy__(self, memo: dict[int, Any]) -> "SmallGraph[T]":
        return SmallGraph(self.ranks, copy.deepcopy(self.allowed, memo))

    def run(self, function: Callable[..., T], *arguments: Tensor | None, key: Hashable = ()) -> T:
        """`key` must change with whatever else the function reads: a setting, or an address."""
        if bound_for_a_graph():
            return function(*arguments)
        if not self.allowed():
            self.kept.clear()
            return function(*arguments)
        described = [None if each is None else (each.shape, each.dtype) for each in arguments]
        signature = (key, *described)
        if signature not in self.kept and signature != self.previous:
            result = function(*arguments)
            self.previous = signature
            return result
        if signature not in self.kept:
            self._capture(signature, function, arguments)
        self.previous = signature

        stream = torch.cuda.current_stream()
        if self.last_user is not None and self.last_user != stream:
            stream.wait_stream(self.last_user)
        self.last_user = stream
        graph, own, result = self.kept[signature]
        copy_tensors(_given(own), _given(arguments))
        graph.replay()
        return result

    @torch.inference_mode(False)
    @torch.no_grad()
    def _capture(
        self,
        signature: Hashable,
        function: Callable[..., T],
        arguments: Sequence[Tensor | None],
    ) -> None:
        if len(self.kept) >= GRAPHS_KEPT:
            del self.kept[next(iter(self.kept))]
        device = self.ranks.device
        own = [
            None if each is None else torch.empty(each.shape, dtype=each.dtype, device=device)
            for each in arguments
        ]
        origin, _ = self.ranks.lanes.graph_streams
        with capture_graph(origin, None) as graph:
            result = function(*own)
        self.kept[signature] = (graph, own, result)


def _given(tensors: Sequence[Tensor | None]) -> list[Tensor]:
    return [each for each in tensors if each is not None]
