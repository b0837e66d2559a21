"""A LoRA adapter on a language model: which weights it reaches, and putting it on and taking it off."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..nn.attention import Attention
from ..nn.experts import Experts
from ..nn.lora import LoRA, Target
from ..nn.mlp import MLP
from ..nn.parallel_block import ParallelBlock
from ..planning.sublayer import Sublayer
from ..sharding.factory import ParameterFactory, fill_random
from ..sharding.full_tensors import placements
from ..sharding.placement import Placement
from ..sharding.record import placement_of, set_placement
from .conventions import LikeTransformers
from .lora_settings import LoraSettings
from .multimodal import name_in_base
from .stored import FUSED
from .trainable_tokens import TrainableTokens

ORIGINAL = (
    ".original_module"  # in the name of a frozen tensor whose trainable copy has taken its name
)


class Slot(NamedTuple):
    """Where a parameter is used. A tied one has two."""

    sublayer: Sublayer
    name: str
    parameter: Tensor
    modules: list[str]  # as transformers calls those that it is a part of


def _placement(parameter: Tensor) -> Placement:
    placement = placement_of(parameter)
    assert placement is not None
    return placement


def _modules_of(parameter: Tensor) -> list[str]:
    return list(
        dict.fromkeys(piece.name.rpartition(".")[0] for piece in _placement(parameter).pieces)
    )


def _called(placement: Placement, modules: dict[str, str]) -> Placement:
    """With some of its modules under other names."""
    parts = (piece.name.rpartition(".") for piece in placement.pieces)
    names = (f"{modules.get(module, module)}.{ending}" for module, _, ending in parts)
    return replace(
        placement,
        pieces=tuple(p._replace(name=n) for p, n in zip(placement.pieces, names, strict=True)),
    )


def _slots(model: LikeTransformers) -> Iterator[Slot]:
    for sublayer in model.sublayers.values():
        for name, parameter in sublayer.named_parameters(recurse=False):
            is_head = sublayer is model.head and name == "weight"
            yield Slot(
                sublayer,
                name,
                parameter,
                [model.family.names["head"]] if is_head else _modules_of(parameter),
            )


def _saved_slots(model: LikeTransformers, settings: LoraSettings) -> list[Slot]:
    slots = list(_slots(model))
    for name in settings.modules_to_save or ():
        if not any(f".{name}." in f".{module}." for slot in slots for module in slot.modules):
            raise ValueError(f"modules_to_save has {name!r}, which is no module of this model")
    saved = [slot for slot in slots if any(map(settings.saves, slot.modules))]
    for slot in saved:
        if not all(map(settings.saves, slot.modules)):
            raise ValueError(
                f"{' and '.join(slot.modules)} are one weight here; put all or none in modules_to_save"
            )
    copied = {slot.parameter for slot in saved}
    return (
        [slot for slot in slots if slot.parameter in copied]
        if settings.ensure_weight_tying
        else saved
    )


def _adaptable(model: LikeTransformers) -> dict[tuple[ParallelBlock, str], list[str]]:
    """The projections that can have an adapter, with their modules.

    Where a model has experts, peft takes the names of an MLP's matrices to mean theirs too. So only attention can.
    """
    kind = Attention if model.has_experts else ParallelBlock
    sandwiches: list[ParallelBlock] = [
        sublayer for sublayer in model.sublayers.values() if isinstance(sublayer, kind)
    ]
    return {
        (each, key): _modules_of(p.weight)
        for each in sandwiches
        for key, p in each.projections.items()
    }


def _adaptable_names(model: LikeTransformers) -> list[str]:
    return sorted(
        {module.rpartition(".")[2] for modules in _adaptable(model).values() for module in modules}
    )


def all_linear_config(
    model: LikeTransformers, config: dict[str, Any], tokens: Sequence[int] = ()
) -> dict[str, Any]:
    """The fields of a `LoraConfig`, with all the targets that this model can have.

    The rows of `tokens` are trained too, in both the embedding and the head. Where those are tied, so are the rows.
    """
    config = config | {"target_modules": _adaptable_names(model)}
    if tokens:
        modules = [model.family.names[role].rpartition(".")[2] for role in ("embedding", "head")]
        config["trainable_token_indices"] = {module: sorted(set(tokens)) for module in modules}
    return config


def _refuse_experts(model: LikeTransformers, settings: LoraSettings) -> None:
    """By any name that peft knows them by."""
    names = *FUSED, "gate_proj", "up_proj", *model.family.per_expert
    for slot in _slots(model):
        if isinstance(slot.sublayer, Experts | MLP) and slot.parameter.ndim > 1:
            modules = list(slot.modules)
            if slot.parameter.ndim > 2:
                modules += [f"{modules[0]}{place}.{name}" for place in ("", ".0") for name in names]
            if any(settings.selects(module, linear=True) for module in modules):
                raise ValueError(
                    f"target_modules={settings.target_modules!r:.80} reaches {slot.modules[0]}, but in a model with "
                    f"experts LoRA goes only on attention; use target_modules={_adaptable_names(model)}"
                )


def _targets(
    model: LikeTransformers, settings: LoraSettings
) -> dict[tuple[ParallelBlock, str], list[Target]]:
    """Those of each projection that has any."""
    linear, numbers, named = (
        _adaptable(model),
        itertools.count(),
        partial(name_in_base, model.config),
    )
    matrices = {module for modules in linear.values() for module in modules}
    if model.has_experts:
        _refuse_experts(model, settings)
    for slot in _slots(model):
        for module in slot.modules:
            if module not in matrices and settings.selects(named(module), linear=False):
                raise ValueError(
                    f"target_modules has {module}, which is not supported; LoRA goes on the layers' matrices, "
                    "and modules_to_save trains any other module whole"
                )

    def target(module: str) -> Target:
        rank, scale = settings.rank_of(named(module)), settings.scale_of(named(module))
        return Target(module=module, rank=rank, scale=scale, number=next(numbers))

    found = {
        projection: [
            target(module) for module in modules if settings.selects(named(module), linear=True)
        ]
        for projection, modules in linear.items()
    }
    if not any(found.values()):
        known = ", ".join(_adaptable_names(model))
        raise ValueError(
            f"target_modules={settings.target_modules!r:.80} leaves no module; this model has {known}"
        )
    return {projection: targets for projection, targets in found.items() if targets}


class Adapter(nn.Module):
    """The trainable parameters are the sublayers'. Its own are the frozen originals of `modules_to_save`.

    Making one changes the model, unless it raises.
    """

    def __init__(self, model: LikeTransformers, settings: LoraSettings) -> None:
        super().__init__()
        if settings.target_modules is None:
            settings = settings.model_copy(
                update={"target_modules": list(model.family.lora_targets)}
            )
        targets, self.saved = _targets(model, settings), _saved_slots(model, settings)
        self.tokens = TrainableTokens(model, settings)
        if settings.all_linear:  # peft's files have the names, and inference engines expect them.
            names = {target.module.rpartition(".")[2] for own in targets.values() for target in own}
            settings = settings.model_copy(update={"target_modules": sorted(names)})
        self.settings, ranks = settings, model.ranks
        # What `undo` restores.
        self.tied_names, self.learning = (
            model.tied_names,
            {p: p.requires_grad for p in model.parameters()},
        )
        self.placements = {slot.parameter: _placement(slot.parameter) for slot in self.saved}
        model.requires_grad_(False)
        self.originals = nn.ParameterList(self.placements)
        self.trained: dict[Tensor, Tensor | None] = {}  # each with its original
        self._copy_saved(model)
        factory = ParameterFactory(ranks.tp.rank, ranks.tp.size, ranks.device, torch.float32)
        self.projections: dict[tuple[ParallelBlock, str], LoRA] = {}
        for (sublayer, key), own in targets.items():
            lora = LoRA(sublayer.projections[key], own, settings.lora_dropout, factory)
            sublayer.projections[key] = self.projections[sublayer, key] = lora
            self.trained |= dict.fromkeys(lora.factors)
        self.trained |= dict.fromkeys(self.tokens.attach(factory))

    def _copy_saved(self, model: LikeTransformers) -> None:
        """As in peft, a tied embedding and head each get a copy of their own, unless `ensure_weight_tying`."""
        copies: dict[Tensor, nn.Parameter] = {}
        for sublayer, name, original, modules in self.saved:
            if not (self.settings.ensure_weight_tying and original in copies):
                copies[original] = copy = nn.Parameter(original.detach().clone())
                set_placement(
                    copy,
                    _called(
                        _placement(original), dict(zip(_modules_of(original), modules, strict=True))
                    ),
                )
                self.trained[copy] = original
            setattr(sublayer, name, copies[original])
        users = {slot.parameter: slot.modules for slot in _slots(model)}
        for original in copies:
            own = _modules_of(original)
            names = users.get(original) or [module + ORIGINAL for module in own]
            set_placement(
                original, _called(_placement(original), dict(zip(own, names, strict=True)))
            )
        if model.head.weight is not model.embedding.weight:
            model.tied_names = {}

    def initialise(self, seed: int) -> None:
        """From the distributions that peft draws from, and the same at any tp."""
        self.tokens.initialise()
        how = self.settings.init_lora_weights
        for lora in self.projections.values():
            a, *bs = lora.factors
            for box in _placement(a).boxes(a.detach()):
                rank, inputs = box.shape
                fill_random(
                    box,
                    seed,
                    1 / rank if how == "gaussian" else inputs**-0.5,
                    normal=how == "gaussian",
                )
            for box in (box for b in bs for box in _placement(b).boxes(b.detach())):
                fill_random(
                    box, seed, box.shape[1] ** -0.5, normal=False
                ) if how is False else box.values.zero_()

    def _remove_projections(self) -> None:
        for (sublayer, key), lora in self.projections.items():
            sublayer.projections[key] = lora.remove()

    @torch.no_grad()
    def merge(self, model: LikeTransformers) -> None:
        """Leaves the model with plain weights, which compute what it and the adapter did."""
        for lora in self.projections.values():
            lora.weight.copy_(lora.merged())
        self._remove_projections()
        self.tokens.merge(model)

    def merged_weights(self, model: LikeTransformers) -> Iterator[tuple[Tensor, Placement]]:
        """This rank's shards as `merge` would leave them, one at a time. The model does not change."""
        loras = {lora.weight: lora for lora in self.projections.values()}
        added = {parameter for parameter, original in self.trained.items() if original is None}
        used = {
            parameter
            for sublayer in model.sublayers.values()
            for parameter in sublayer.own_parameters()
        }
        for parameter, placement in placements(model).items():
            if parameter in loras:
                yield loras[parameter].merged(), placement
            elif parameter in used and parameter not in added:
                yield from self.tokens.merged(parameter, placement)

    def undo(self, model: LikeTransformers) -> None:
        """Leaves the model as it was before."""
        self._remove_projections()
        self.tokens.remove()
        for sublayer, name, original, _ in self.saved:
            setattr(sublayer, name, original)
            set_placement(original, self.placements[original])
        for parameter, learns in self.learning.items():
            parameter.requires_grad_(learns)
        model.tied_names = self.tied_names
