"""Finds a user's own parameters beside ours, which every rank holds whole, and makes them equal."""

import zlib
from collections.abc import Collection, Iterable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from ..scheduler.collectives import Collectives, emulating
from .meetings import exchange
from .own_gradients import OwnGradients
from .ranks import Ranks
from .record import placement_of
from .stepping import parameters_of

# How far a parameter has been taken care of.
NEW = 0
EQUAL_OVER_TP = 1
ADOPTED = 2

# A user's modules whose parameters are not yet adopted, each with what adopts them.
_WAITING: "WeakKeyDictionary[nn.Module, OwnParameters]" = WeakKeyDictionary()
# Those that have left any parameter at `EQUAL_OVER_TP`, in order.
_HALF_DONE: "WeakKeyDictionary[OwnParameters, None]" = WeakKeyDictionary()


def is_our_module(module: nn.Module) -> bool:
    return type(module).__module__.startswith("domino_triton.")


def own_parameters(ranks: Ranks) -> "OwnParameters":
    if ranks.own is None:
        ranks.own = OwnParameters(ranks)
    return ranks.own


class OwnParameters:
    """Those on one mesh. They start as the first rank's, and `gradients` then watches them.

    They are found on a model, in a module that holds our layers, and in an optimizer that has
    parameters of ours. All ranks find the same ones in the same order.

    A replica may make a call alone unless it trains. Such a call makes them equal only over tp, and
    they are adopted when their own module next runs with gradients, as a probe on a frozen model.

    State:
        stages  Each parameter's stage.
    """

    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks
        self.gradients = OwnGradients(ranks)
        self.stages = WeakIdKeyDictionary()

    def leave(self, parameters: Iterable[Tensor]) -> None:
        """Says that something else sees to these."""
        for parameter in parameters:
            if type(parameter) is nn.Parameter:
                self.stages[parameter] = ADOPTED

    def before_call(self, module: nn.Module, parameters: Iterable[Tensor], training: bool) -> None:
        """Sees to these parameters of a module, and to those of `ranks.holders`."""
        holders = self.ranks.holders
        parents = [holder for holder in holders if isinstance(holder, nn.Module)]
        found: list[Tensor] = [p for parent in parents for p in parent.parameters()]
        for holder in list(holders):
            if not isinstance(holder, nn.Module):
                found += parameters_of(holder)
            if training or isinstance(holder, nn.Module):
                del holders[holder]
        new = self._behind([*parameters, *found], ADOPTED if training else EQUAL_OVER_TP)
        if new and training:
            self.adopt(new)
        elif new:
            self.make_equal(new, self.ranks.tp)
            for parameter in new:
                self.stages[parameter] = EQUAL_OVER_TP
            _HALF_DONE[self] = None
            self._wait_for([module, *parents], set(new))

    def _wait_for(self, roots: Iterable[nn.Module], parameters: set[Tensor]) -> None:
        for module in dict.fromkeys(each for root in roots for each in root.modules()):
            holds_one = not parameters.isdisjoint(module.parameters(recurse=False))
            if holds_one and not is_our_module(module) and module not in _WAITING:
                _WAITING[module] = self
                module.register_forward_pre_hook(_before_waiting_module)

    def _behind(self, parameters: Iterable[Tensor], stage: int) -> list[Tensor]:
        if self.ranks.tp.size * self.ranks.dp.size == 1:
            return []
        return [
            parameter
            for parameter in dict.fromkeys(parameters)
            if type(parameter) is nn.Parameter
            and self.stages.get(parameter, NEW) < stage
            and not (parameter.is_meta or placement_of(parameter))
        ]

    def adopt(self, parameters: Iterable[Tensor]) -> bool:
        """Makes any new ones equal on all ranks, and returns whether a trainable one changed."""
        new = self._behind(parameters, ADOPTED)
        changed = [self.make_equal(new, peers) for peers in (self.ranks.tp, self.ranks.dp)]
        for parameter in new:
            self.stages[parameter] = ADOPTED
            if parameter.is_floating_point():
                self.gradients.watch(parameter)
        return any(changed)

    def make_equal(self, parameters: Collection[Tensor], peers: Collectives) -> bool:
        """Gives them the first peer's values, and returns whether that changed any that train."""
        if peers.size == 1 or emulating() or not parameters:
            return False
        device = self.ranks.device
        digest = zlib.crc32(repr([(each.shape, each.dtype) for each in parameters]).encode())
        what = f"sharing {len(parameters)} parameters of your own (#{digest:x})"
        exchange(peers, what, None, self.ranks.timeout)
        changed = False
        with torch.inference_mode(False):
            for parameter in parameters:
                own = parameter.data
                first = own.to(device, copy=True, memory_format=torch.contiguous_format)
                first = peers.broadcast(first).to(own.device)
                changed = changed or (parameter.requires_grad and not torch.equal(first, own))
                own.copy_(first)
        return peers.any(changed, device)


def _before_waiting_module(module: nn.Module, arguments: Any) -> None:
    if torch.compiler.is_compiling() or not torch.is_grad_enabled() or module not in _WAITING:
        return
    parameters = list(module.parameters(recurse=False))
    if any(each.requires_grad for each in parameters):
        _WAITING.pop(module).adopt(parameters)


def half_adopted(parameters: Collection[Tensor]) -> list[OwnParameters]:
    """Those that have made some of these equal over tp, and no more."""
    return [
        own
        for own in _HALF_DONE
        if any(own.stages.get(parameter) == EQUAL_OVER_TP for parameter in parameters)
    ]
