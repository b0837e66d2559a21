"""Engines for parts of a model, between which hooks get whole tensors."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from torch import nn

from ..planning.call import Call, Inputs
from ..planning.program import Programs
from ..planning.setup import Setup
from ..planning.sublayer import Sublayer
from .autograd import Outputs
from .ends import StackInput, StackOutput
from .engine import Engine
from .structure import Structure


class EnginePart(Engine):
    """Runs some sublayers of the engine `whole` as programs of their own, launched op by op.

    It has its own sublayers and programs. All other state, such as the options, `sync` and the
    adapter's switch, is read from `whole`, which also checks and plans each call.
    """

    def __init__(
        self,
        whole: Engine,
        sublayers: Mapping[str, Sublayer],
        layer_starts: Iterable[int],
        first_number: int,
    ) -> None:
        self.whole = whole
        self.sublayers = dict(sublayers)
        self.layer_starts = sorted(layer_starts)
        self.first_number = first_number
        self.programs = Programs()
        self.program = None
        # With these sublayers alone, so that a part of frozen ones needs no gradient. Their names
        # keep their dots, which `add_module` would refuse.
        self._holder = nn.Module()
        self._holder._modules.update(sublayers)
        self.structure = Structure(self._holder)

    @classmethod
    def between(cls, whole: Engine, start: int, stop: int) -> "EnginePart":
        """The part for sublayers start..stop, with a stack's plain ends where the model is cut."""
        named = list(whole.sublayers.items())
        hidden = named[start][1].hidden
        own = named[start:stop]
        first_number = start
        if start > 0:
            own.insert(0, ("entry", StackInput(hidden)))
            first_number -= 1
        if stop < len(named):
            own.append(("exit", StackOutput(hidden)))
        starts = {0, start - first_number, len(own) - 1}
        starts.update(n - first_number for n in whole.layer_starts if start < n < stop)
        return cls(whole, dict(own), starts, first_number)

    def __getattr__(self, name: str) -> Any:
        if name == "whole":  # It is not there yet while a copy is being made.
            raise AttributeError(name)
        return getattr(self.whole, name)

    @property
    def module(self) -> nn.Module:
        return self._holder

    def run_as_part(self, whole_call: Call, inputs: Inputs) -> tuple[Outputs, Outputs]:
        """Returns its outputs and side outputs, under the plan that the whole call was given."""
        call = replace(
            self.describe(inputs, whole_call.labelled),
            overlap=whole_call.overlap,
            recompute=whole_call.recompute,
            grouped=whole_call.grouped,
        )
        return self.launch(call, inputs)

    def captures(self, call: Call) -> bool:
        """Returns False, since each part would hold one of the few pools until its backward."""
        return False

    def _setup(self, *args: Any, **kwargs: Any) -> Setup:
        self.whole.structure.check(self.whole.module)
        return replace(super()._setup(*args, **kwargs), first_number=self.first_number)
