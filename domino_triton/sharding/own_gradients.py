"""Makes the gradients of a user's own parameters the same on all ranks, when a backward pass ends.

They are averaged over dp. In a tp group the first rank's count, since dropout may differ there.
"""

from collections.abc import Iterable, Mapping
from functools import partial, reduce
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
from torch import Tensor

from ..scheduler.collectives import Collectives
from .meetings import exchange
from .ranks import Ranks
from .record import peers_of
from .shard import Shard
from .sharded_tensor import ShardedTensor, layout_of, local_of

# Those that watch any parameter, in order, so that whichever optimizer steps can ask them all.
AVERAGING: "WeakKeyDictionary[OwnGradients, None]" = WeakKeyDictionary()


class OwnGradients:
    """Those on one mesh.

    Inside `no_sync()` they wait, each as a `ShardedTensor`, so that a read has them averaged.

    State:
        numbered  The parameters, by a number that is the same on all ranks.
        averaged  For each of them, the tensor that its gradient was last averaged in.
        touched   The numbers of those with a gradient that is yet to be averaged.
        unsynced  How many `no_sync()` blocks are open.

    `kept_back` says that a backward pass has run in one, so that some replica may have `touched`.
    """

    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks
        self.numbered = WeakValueDictionary[int, Tensor]()
        self.averaged = WeakValueDictionary[int, Tensor]()
        self.count = 0
        self.touched: set[int] = set()
        self.unsynced = 0
        self.kept_back = False
        self._queued_in = -1  # the backward pass at whose end they will be averaged

    def watch(self, parameter: Tensor) -> None:
        number = self.count
        self.count += 1
        AVERAGING[self] = None
        self.numbered[number] = parameter
        trainable = parameter.requires_grad  # torch hooks only such a one, and it may be thawed.
        parameter.requires_grad_(True)
        parameter.register_hook(partial(self._before_adding, number))
        parameter.register_post_accumulate_grad_hook(partial(self._after_adding, number))
        parameter.requires_grad_(trainable)

    def _is_over_dp(self, parameter: Tensor) -> bool:
        return peers_of(parameter, self.ranks.dp) is self.ranks.dp

    def _before_adding(self, number: int, gradient: Tensor) -> None:
        """Autograd's own read of a waiting gradient must not have it averaged."""
        parameter = self.numbered[number]
        if number in self.touched and isinstance(parameter.grad, ShardedTensor):
            parameter.grad = parameter.grad.local

    def _after_adding(self, number: int, parameter: Tensor) -> None:
        if not self._is_over_dp(parameter):
            return
        self.touched.add(number)
        if not self.unsynced:
            self.average_after_backward()
        elif type(parameter.grad) is Tensor and not parameter.grad.is_sparse:
            layout = layout_of(parameter, self.ranks)
            waiting = Shard(parameter.grad, layout, catch_up=self.average_unsent)
            parameter.grad = ShardedTensor(waiting)

    def average_after_backward(self) -> None:
        """Our layers call it too, so that a replica takes part even if it used none of these."""
        running = torch._C._current_graph_task_id()
        if self.count and self.unsynced:
            self.kept_back = True
        elif self.count and running != self._queued_in:
            self._queued_in = running
            torch.autograd.Variable._execution_engine.queue_callback(self._average)

    def average_unsent(self) -> None:
        """Averages what `no_sync()` has kept back."""
        if self.touched or self.kept_back:
            self._average()

    def before_step(self, parameters: Iterable[Tensor]) -> None:
        """Averages what an optimizer is about to use, even if the user has put it in `.grad`."""
        stepped = set(parameters)
        found = {n: p for n, p in self.numbered.items() if p in stepped and self._is_over_dp(p)}
        if found:
            self.touched.update(n for n, p in found.items() if p.grad is not self.averaged.get(n))
            self._average()

    def _average(self) -> None:
        touched = self.touched
        self.touched = set()
        self.kept_back = False
        self.averaged.update(self.average(self.numbered, touched, self.ranks.dp))

    @torch.no_grad()
    def average(
        self,
        numbered: Mapping[int, Tensor],
        touched: Iterable[int],
        peers: Collectives,
    ) -> dict[int, Tensor]:
        """Averages the gradients that any peer has `touched`, all together, and returns them."""
        ranks = self.ranks
        own = [n for n in touched if n in numbered and numbered[n].grad is not None]
        what = "the average of your own parameters' gradients"
        numbers = sorted(set[int]().union(*exchange(peers, what, own, ranks.timeout)))
        parameters = [numbered[number] for number in numbers]
        if not parameters:
            return {}
        dtype = reduce(torch.promote_types, [each.dtype for each in parameters], torch.float32)
        terms = [
            torch.zeros_like(p) if p.grad is None else local_of(p.grad).to_dense()
            for p in parameters
        ]
        flat = torch.cat([term.flatten().to(ranks.device, dtype) for term in terms])
        ranks.tp.broadcast(peers.all_reduce(flat).div_(peers.size))
        parts = flat.split([each.numel() for each in parameters])
        for parameter, term, part in zip(parameters, terms, parts, strict=True):
            term.copy_(part.view(term.shape))
            sparse = parameter.grad is not None and parameter.grad.is_sparse
            parameter.grad = term.to_sparse(1) if sparse else term
        return dict(zip(numbers, terms, strict=True))
