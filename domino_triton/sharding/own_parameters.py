"""A user's own parameters beside ours, which every rank holds whole.

They start as the first rank's, and their gradients are averaged over dp when a backward pass ends.
"""

import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import partial, reduce
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from ..scheduler.collectives import Collectives, emulating
from .meetings import exchange
from .record import peers_of, placement_of

# How far a parameter has been taken care of.
NEW = 0
EQUAL_OVER_TP = 1
ADOPTED = 2

# Those that have adopted any, in order, so that whichever optimizer steps can ask them all.
AVERAGING: "WeakKeyDictionary[OwnParameters, None]" = WeakKeyDictionary()


class OwnParameters:
    """Those on one mesh.

    They are found on a model, in a module that holds our layers, and in an optimizer that has
    parameters of ours. All ranks find the same ones in the same order.

    State:
        expected  Such modules and optimizers, until the next training call looks into them.
        stages    Each parameter's stage.
        numbered  The adopted ones, by a number that is the same on all replicas.
        averaged  For each of them, the tensor that its gradient was last averaged in.
        touched   The numbers of those with a gradient that is yet to be averaged.
        unsynced  How many `no_sync()` blocks are open.
    """

    def __init__(
        self,
        tp: Collectives,
        dp: Collectives,
        device: torch.device,
        timeout: float,
    ) -> None:
        self.tp = tp
        self.dp = dp
        self.device = device
        self.timeout = timeout
        self.expected: dict[nn.Module | Optimizer, None] = {}
        self.stages = WeakIdKeyDictionary()
        self.numbered = WeakValueDictionary[int, Tensor]()
        self.averaged = WeakValueDictionary[int, Tensor]()
        self.count = 0
        self.touched: set[int] = set()
        self.unsynced = 0
        self._queued_in = -1  # the backward pass at whose end they will be averaged

    def expect(self, holder: nn.Module | Optimizer) -> None:
        if self.tp.size * self.dp.size > 1 and self.device.type != "meta":
            self.expected[holder] = None

    def leave(self, parameters: Iterable[Tensor]) -> None:
        """Says that something else sees to these."""
        for parameter in parameters:
            if type(parameter) is nn.Parameter:
                self.stages[parameter] = ADOPTED

    def adopt_expected(self, others: Iterable[Tensor], training: bool) -> None:
        found = [p for holder in self.expected for p in _parameters_in(holder)]
        self.adopt([*others, *found], training)
        if training:
            self.expected.clear()

    def adopt(self, parameters: Iterable[Tensor], training: bool = True) -> bool:
        """Makes any new ones equal on all ranks, and returns whether a trainable one changed.

        Unless `training`, this replica may be alone, and only its tp group takes part.
        """
        stage = ADOPTED if training else EQUAL_OVER_TP
        new = [
            parameter
            for parameter in dict.fromkeys(parameters)
            if type(parameter) is nn.Parameter
            and self.stages.get(parameter, NEW) < stage
            and not (parameter.is_meta or placement_of(parameter))
        ]
        if not new or self.tp.size * self.dp.size == 1:
            return False
        changed = self.make_equal(new, self.tp)
        if training:
            changed |= self.make_equal(new, self.dp)
        for parameter in new:
            self.stages[parameter] = stage
            if training and self.dp.size > 1 and parameter.is_floating_point():
                self._watch(parameter)
        return changed

    def make_equal(self, parameters: Collection[Tensor], peers: Collectives) -> bool:
        """Gives them the first peer's values, and returns whether that changed any that train."""
        if peers.size == 1 or emulating() or not parameters:
            return False
        shapes = repr([(each.shape, each.dtype) for each in parameters])
        what = (
            f"sharing {len(parameters)} parameters of your own (#{zlib.crc32(shapes.encode()):x})"
        )
        exchange(peers, what, None, self.timeout)
        changed = False
        with torch.inference_mode(False):
            for parameter in parameters:
                own = parameter.data
                first = own.to(self.device, copy=True, memory_format=torch.contiguous_format)
                first = peers.broadcast(first).to(own.device)
                changed = changed or (parameter.requires_grad and not torch.equal(first, own))
                own.copy_(first)
        return peers.any(changed, self.device)

    def _watch(self, parameter: Tensor) -> None:
        number = self.count
        self.count += 1
        AVERAGING[self] = None
        self.numbered[number] = parameter
        trainable = parameter.requires_grad  # torch hooks only such a one, and it may be thawed.
        parameter.requires_grad_(True)
        parameter.register_post_accumulate_grad_hook(partial(self._on_gradient, number))
        parameter.requires_grad_(trainable)

    def _is_over_dp(self, parameter: Tensor) -> bool:
        return peers_of(parameter, self.dp) is self.dp

    def _on_gradient(self, number: int, parameter: Tensor) -> None:
        if self._is_over_dp(parameter):
            self.touched.add(number)
            self.average_after_backward()

    def average_after_backward(self) -> None:
        """Our layers call it too, so that a replica takes part even if it used none of these."""
        running = torch._C._current_graph_task_id()
        if self.count and not self.unsynced and running != self._queued_in:
            self._queued_in = running
            torch.autograd.Variable._execution_engine.queue_callback(self._average)

    def average_unsent(self) -> None:
        """Averages what `no_sync()` has kept back."""
        if self.touched:
            self._average()

    def before_step(self, parameters: Iterable[Tensor]) -> None:
        """Averages what an optimizer is about to use, even if the user has put it in `.grad`."""
        stepped = set(parameters)
        numbers = [n for n, p in self.numbered.items() if p in stepped and self._is_over_dp(p)]
        if numbers:
            self.touched.update(
                n for n in numbers if self.numbered[n].grad is not self.averaged.get(n)
            )
            self._average()

    def _average(self) -> None:
        touched = self.touched
        self.touched = set()
        self.averaged.update(self.average(self.numbered, touched, self.dp))

    @torch.no_grad()
    def average(
        self,
        numbered: Mapping[int, Tensor],
        touched: Iterable[int],
        peers: Collectives,
    ) -> dict[int, Tensor]:
        """Averages each gradient that any peer has `touched` in one collective, and returns it."""
        own = [number for number in touched if _has_gradient(numbered.get(number))]
        what = "the average of your own parameters' gradients"
        numbers = sorted(set[int]().union(*exchange(peers, what, own, self.timeout)))
        parameters = [numbered[number] for number in numbers]
        if not parameters:
            return {}
        dtype = reduce(torch.promote_types, [each.dtype for each in parameters], torch.float32)
        terms = [torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p in parameters]
        flat = torch.cat([term.flatten().to(self.device, dtype) for term in terms])
        peers.all_reduce(flat).div_(peers.size)
        parts = flat.split([each.numel() for each in parameters])
        for parameter, term, part in zip(parameters, terms, parts, strict=True):
            term.copy_(part.view(term.shape))
            sparse = parameter.grad is not None and parameter.grad.is_sparse
            parameter.grad = term.to_sparse(1) if sparse else term
        return dict(zip(numbers, terms, strict=True))


def _has_gradient(parameter: Tensor | None) -> bool:
    return parameter is not None and parameter.grad is not None


def _parameters_in(holder: nn.Module | Optimizer) -> Iterator[Tensor]:
    if isinstance(holder, nn.Module):
        return holder.parameters()
    return (parameter for group in holder.param_groups for parameter in group["params"])
