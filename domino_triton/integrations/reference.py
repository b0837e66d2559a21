"""The reference policy of DPO, KTO, GRPO and RLOO, without a second model."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ..models.adapters.adapter import Adapter
from ..models.model import Model
from ..models.modes import without_dropout
from ..nn.experts import Experts
from ..sharding.sharded_tensor import tp_shard
from .arguments import autocast_dtype
from .wrapped import Wrapped


class Reference(Wrapped):
    """The model as it is now, for use after it has been trained further.

    State:
        base    It is the model with the adapter switched off. That is so if asked for, or if the
                adapter changes nothing yet.
        copies  Otherwise, a copy of each trainable parameter. With `copy=False` there are none,
                for a reference that is used only before the first step.
        biases  Likewise a copy of each router's selection bias, which training may move too.
    """

    def __init__(self, module: Model, args: Any, *, base: bool = False, copy: bool = True) -> None:
        super().__init__(module, autocast_dtype(args))
        adapter = module.adapter
        self.base = base or (adapter is not None and _changes_nothing(module, adapter))
        module.finish_pending()
        copied = module.parameters() if copy and not self.base else ()
        self.copies = {each: each.detach().clone() for each in copied if each.requires_grad}
        self.biases = self._copy_biases() if self.copies else {}

    def __call__(self, *positional: Any, **inputs: Any) -> Any:
        old_weights = self.module.disable_adapter() if self.base else self._copies_swapped_in()
        with without_dropout(self.module), torch.no_grad(), old_weights:
            return super().__call__(*positional, **inputs)

    def _copy_biases(self) -> dict[Experts, Tensor]:
        """Returns them by sublayer, since a move to a device replaces a buffer."""
        return {
            experts: experts.selection_bias.clone()
            for experts in self.module.decoder.experts
            if experts.selection_bias is not None
        }

    @contextmanager
    def _copies_swapped_in(self) -> Iterator[None]:
        self.module.finish_pending()
        live = {parameter: parameter.data for parameter in self.copies}
        live_biases = self._copy_biases() if self.biases else {}
        try:
            for parameter, copy in self.copies.items():
                parameter.data = copy
            _put_biases(self.biases)
            yield
        finally:
            _put_biases(live_biases)
            for parameter, values in live.items():
                parameter.data = values


def _put_biases(biases: dict[Experts, Tensor]) -> None:
    """Writes through `data`, since a backward pass that is still to come would refuse a change."""
    for experts, values in biases.items():
        assert experts.selection_bias is not None
        experts.selection_bias.data.copy_(values)


def _changes_nothing(model: Model, adapter: Adapter) -> bool:
    """Whether the model computes the same with the adapter as without, as with a new one."""
    model.finish_pending()
    moved = [tp_shard(b).any() for lora in adapter.projections.values() for b in lora.factors[1:]]
    for copy, original in adapter.trained.items():
        if original is not None:
            moved.append((tp_shard(copy) != tp_shard(original)).any())
    moved += adapter.tokens.moved()
    return not model.ranks.tp.all_reduce(torch.stack(moved).sum())


def settings_of(model: Any) -> list[Any]:
    """Returns what a model's log-probabilities depend on, beside its weights."""
    found = [model.config.to_json_string(use_diff=False)]
    if isinstance(model, Model | Wrapped):
        adapter = model.adapter
        found += [model.precision, None if adapter is None else adapter.settings.model_dump_json()]
        if model.is_loaded_in_4bit:
            found.append(model.engine.options.quantization_config.compute_dtype)
    if isinstance(model, Reference):
        found.append(model.base)
    return found
