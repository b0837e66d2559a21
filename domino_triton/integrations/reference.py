"""The fixed policy that DPO compares with, made of the model that learns."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ..models.adapter import Adapter
from ..models.model import Model
from .wrapped import Wrapped, autocast_dtype


def _changes_nothing(model: Model, adapter: Adapter) -> bool:
    """As a new adapter does."""
    model.finish_pending()
    moved = [b.any() for lora in adapter.projections.values() for b in lora.factors[1:]]
    moved += [
        (copy != original).any()
        for copy, original in adapter.trained.items()
        if original is not None
    ]
    moved += adapter.tokens.moved()
    return not model.ranks.tp.all_reduce(torch.stack(moved).sum())


class Reference(Wrapped):
    """The model as it is now, after it has gone on to learn. It keeps a copy of only the trainable parameters.

    With `base`, or where the adapter changes nothing yet, it is the model with that switched off, and needs no copy.
    Nor does one that is used only before the first step.
    """

    def __init__(self, module: Model, args: Any, *, base: bool = False, copy: bool = True) -> None:
        super().__init__(module, autocast_dtype(args))
        self.base = base or (
            module.adapter is not None and _changes_nothing(module, module.adapter)
        )
        module.finish_pending()
        copied = module.parameters() if copy and not self.base else ()
        self.copies = {p: p.detach().clone() for p in copied if p.requires_grad}

    @contextmanager
    def _copies_in_place(self) -> Iterator[None]:
        self.module.finish_pending()  # Else the call would gather the newest weights into the copies.
        live = {parameter: parameter.data for parameter in self.copies}
        try:
            for parameter, copy in self.copies.items():
                parameter.data = copy
            yield
        finally:
            for parameter, values in live.items():
                parameter.data = values

    def __call__(self, *positional: Any, **inputs: Any) -> Any:
        training = self.module.training
        try:
            self.module.eval()
            with (
                torch.no_grad(),
                self.module.disable_adapter() if self.base else self._copies_in_place(),
            ):
                return super().__call__(*positional, **inputs)
        finally:
            self.module.train(training)
