"""A LoRA adapter on a language model: which weights it reaches, and putting it on and taking it off."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..nn.experts import Experts
from ..nn.lora import LoRA, Target
from ..nn.projection import Projecting
from ..planning.sublayer import Sublayer
from ..sharding.factory import ParameterFactory, fill_random
from ..sharding.full_tensors import placements
from ..sharding.placement import Placement
from ..sharding.record import placement_of, set_placement
from .decoder import Decoder
from .family import Family
from .lora_settings import LoraSettings
from .multimodal import name_in_base
from .stored import FUSED
from .trainable_tokens import TrainableTokens

ORIGINAL = (
    ".original_module"  # in the name of a frozen tensor whose trainable copy has taken its name
)
# peft lists every name that a score head has in some model of transformers.
OTHER_SCORE_HEADS = {"classifier", "pre_classifier"}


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


def _slots(decoder: Decoder) -> Iterator[Slot]:
    for sublayer in decoder.sublayers:
        for name, parameter in sublayer.named_parameters(recurse=False):
            is_head = sublayer is decoder.head and name == "weight"
            yield Slot(
                sublayer,
                name,
                parameter,
                [decoder.family.names["head"]] if is_head else _modules_of(parameter),
            )


def _saved_slots(decoder: Decoder, settings: LoraSettings) -> list[Slot]:
    slots = list(_slots(decoder))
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


def _adaptable(decoder: Decoder) -> dict[tuple[Projecting, str], list[str]]:
    """The projections that can have an adapter, with their modules.

    In a model with experts, peft takes the names of a dense MLP's matrices to mean theirs too. So
    no sublayer can have one whose role is that of experts in any layer.
    """
    sublayers = [pair for layer in decoder.layers for pair in layer.items()]
    excluded = {role for role, sublayer in sublayers if isinstance(sublayer, Experts)}
    return {
        (sublayer, key): _modules_of(projection.weight)
        for role, sublayer in sublayers
        if isinstance(sublayer, Projecting) and role not in excluded
        for key, projection in sublayer.projections.items()
    }


def _adaptable_names(decoder: Decoder) -> list[str]:
    return sorted(
        {
            module.rpartition(".")[2]
            for modules in _adaptable(decoder).values()
            for module in modules
        }
    )


def all_linear_config(
    decoder: Decoder, config: dict[str, Any], tokens: Sequence[int] = ()
) -> dict[str, Any]:
    """The fields of a `LoraConfig`, with all the targets that this model can have.

    The rows of `tokens` are trained too, in both the embedding and the head. Where those are tied, so are the rows.
    """
    config = config | {"target_modules": _adaptable_names(decoder)}
    if tokens:
        modules = [
            decoder.family.names[role].rpartition(".")[2] for role in decoder.vocabulary_ends
        ]
        config["trainable_token_indices"] = {module: sorted(set(tokens)) for module in modules}
    return config


def _refuse_experts(decoder: Decoder, settings: LoraSettings) -> None:
    """By any name that peft knows them by."""
    names = *FUSED, "gate_proj", "up_proj", *decoder.family.per_expert
    inner = {sublayer for layer in decoder.layers for sublayer in layer.values()}
    excluded = inner - {sublayer for sublayer, _ in _adaptable(decoder)}
    for slot in _slots(decoder):
        if slot.sublayer in excluded and slot.parameter.ndim > 1:
            modules = list(slot.modules)
            if slot.parameter.ndim > 2:
                modules += [f"{modules[0]}{place}.{name}" for place in ("", ".0") for name in names]
            if any(settings.selects(module, linear=True) for module in modules):
                raise ValueError(
                    f"target_modules={settings.target_modules!r:.80} reaches {slot.modules[0]}, but in a model with "
                    f"experts LoRA goes only on attention; use target_modules={_adaptable_names(decoder)}"
                )


def _targets(
    decoder: Decoder, settings: LoraSettings
) -> dict[tuple[Projecting, str], list[Target]]:
    """Those of each projection that has any."""
    linear, numbers, named = (
        _adaptable(decoder),
        itertools.count(),
        partial(name_in_base, decoder.config),
    )
    matrices = {module for modules in linear.values() for module in modules}
    if decoder.has_experts:
        _refuse_experts(decoder, settings)
    for slot in _slots(decoder):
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
        known = ", ".join(_adaptable_names(decoder))
        raise ValueError(
            f"target_modules={settings.target_modules!r:.80} leaves no module; this model has {known}"
        )
    return {projection: targets for projection, targets in found.items() if targets}


def _for_model(settings: LoraSettings, family: Family) -> LoraSettings:
    """Fills in what peft takes from the model: the default targets, and a score head to train."""
    if settings.task_type not in (None, family.task_type):
        advice = "with" if settings.task_type == "SEQ_CLS" else "without"
        raise ValueError(
            f"the adapter has task_type={settings.task_type!r}, and this model's is "
            f"{family.task_type!r}; load a model {advice} num_labels"
        )
    changes: dict[str, Any] = {}
    if settings.target_modules is None:
        changes["target_modules"] = list(family.lora_targets)
    if settings.task_type == "SEQ_CLS":
        saved = set(settings.modules_to_save or ()) - OTHER_SCORE_HEADS
        changes["modules_to_save"] = sorted({*saved, family.names["head"]})
    return settings.model_copy(update=changes)


class Adapter(nn.Module):
    """The trainable parameters are the sublayers'. Its own are the frozen originals of `modules_to_save`.

    Making one changes the model, unless it raises.
    """

    def __init__(self, decoder: Decoder, settings: LoraSettings) -> None:
        super().__init__()
        settings = _for_model(settings, decoder.family)
        targets, self.saved = _targets(decoder, settings), _saved_slots(decoder, settings)
        self.tokens = TrainableTokens(decoder, settings)
        if settings.all_linear:  # peft's files have the names, and inference engines expect them.
            names = {target.module.rpartition(".")[2] for own in targets.values() for target in own}
            settings = settings.model_copy(update={"target_modules": sorted(names)})
        self.settings, ranks = settings, decoder.ranks
        # What `undo` restores.
        self.tied_names, self.learning = (
            decoder.tied_names,
            {p: p.requires_grad for p in decoder.module.parameters()},
        )
        self.placements = {slot.parameter: _placement(slot.parameter) for slot in self.saved}
        decoder.module.requires_grad_(False)
        self.originals = nn.ParameterList(self.placements)
        self.trained: dict[Tensor, Tensor | None] = {}  # each with its original
        self._copy_saved(decoder)
        factory = ParameterFactory(ranks.tp.rank, ranks.tp.size, ranks.device, torch.float32)
        self.projections: dict[tuple[Projecting, str], LoRA] = {}
        for (sublayer, key), own in targets.items():
            lora = LoRA(sublayer.projections[key], own, settings.lora_dropout, factory)
            sublayer.projections[key] = self.projections[sublayer, key] = lora
            self.trained |= dict.fromkeys(lora.factors)
        self.trained |= dict.fromkeys(self.tokens.attach(factory))

    def _copy_saved(self, decoder: Decoder) -> None:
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
        users = {slot.parameter: slot.modules for slot in _slots(decoder)}
        for original in copies:
            own = _modules_of(original)
            names = users.get(original) or [module + ORIGINAL for module in own]
            set_placement(
                original, _called(_placement(original), dict(zip(own, names, strict=True)))
            )
        if decoder.head.weight is not decoder.embedding.weight:
            decoder.tied_names = {}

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
    def merge(self, decoder: Decoder) -> None:
        """Leaves the model with plain weights, which compute what it and the adapter did."""
        for lora in self.projections.values():
            lora.weight.copy_(lora.merged())
        self._remove_projections()
        self.tokens.merge(decoder)

    def merged_weights(self, decoder: Decoder) -> Iterator[tuple[Tensor, Placement]]:
        """This rank's shards as `merge` would leave them, one at a time. The model does not change."""
        loras = {lora.weight: lora for lora in self.projections.values()}
        added = {parameter for parameter, original in self.trained.items() if original is None}
        used = {
            parameter for sublayer in decoder.sublayers for parameter in sublayer.own_parameters()
        }
        for parameter, placement in placements(decoder.module).items():
            if parameter in loras:
                yield loras[parameter].merged(), placement
            elif parameter in used and parameter not in added:
                yield from self.tokens.merged(parameter, placement)

    def undo(self, decoder: Decoder) -> None:
        """Leaves the model as it was before."""
        self._remove_projections()
        self.tokens.remove()
        for sublayer, name, original, _ in self.saved:
            setattr(sublayer, name, original)
            set_placement(original, self.placements[original])
        for parameter, learns in self.learning.items():
            parameter.requires_grad_(learns)
        decoder.tied_names = self.tied_names
