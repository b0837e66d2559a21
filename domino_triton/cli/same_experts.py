"""Makes transformers' routers choose from our logits, so that the two models can be compared."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode


def routers_of(model: nn.Module) -> list[nn.Module]:
    """Returns those of a transformers model, in the layers' order."""
    return [module for module in model.modules() if type(module).__name__.endswith("Router")]


class SameExperts(TorchFunctionMode):
    """Gives each top-k call the result that it would have with our router logits.

    Rounding can send a token at a near tie to another expert, which moves a gradient by far more
    than rounding does. So each router first runs on our logits, and its top-k calls are recorded.
    The rule that chooses, with its groups and its bias, is thus still transformers' own.

    State:
        choices    By layer, the indices of each of its router's top-k calls. They are recorded on
                   the first model, and serve any later one, whose bias may be rounded.
        recording  The layer that is being recorded, or None.
        pending    Those of the current router's choices that it has not yet taken.
        for_loss   Our logits in turn, for the top-k calls of the balancing loss.
    """

    def __init__(self, router_logits: Sequence[Tensor]) -> None:
        self.router_logits = router_logits
        self.choices: dict[int, list[Tensor]] = {}
        self.recording: int | None = None
        self.pending: list[Tensor] = []
        self.for_loss = itertools.cycle(router_logits)

    @contextmanager
    def applied_to(self, model: nn.Module) -> Iterator[None]:
        with ExitStack() as hooks, self:
            for layer, router in enumerate(routers_of(model)):
                hooks.enter_context(router.register_forward_pre_hook(partial(self._begin, layer)))
            yield

    def _begin(self, layer: int, router: nn.Module, inputs: tuple[Any, ...]) -> None:
        if layer not in self.choices:
            self.choices[layer] = []
            self.recording = layer
            with torch.no_grad():
                router.forward(*inputs)
            self.recording = None
        self.pending = list(self.choices[layer])

    def __torch_function__(
        self,
        function: Any,
        types: Any,
        args: Any = (),
        kwargs: Any = None,
    ) -> Any:
        result = function(*args, **kwargs or {})
        if self.recording is not None and function is F.linear:
            return self.router_logits[self.recording]
        if function not in (torch.topk, Tensor.topk):
            return result
        if self.recording is not None:
            self.choices[self.recording].append(result.indices)
            return result
        if self.pending:
            chosen = self.pending.pop(0)
        else:
            chosen = next(self.for_loss).topk(result.indices.shape[-1]).indices
        return args[0].gather(-1, chosen), chosen
