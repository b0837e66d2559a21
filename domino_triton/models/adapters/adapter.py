"""A LoRA adapter on a model: which weights it reaches, and how it is put on, merged and removed."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...nn.experts import Experts
from ...nn.lora import LoRA, Target
from ...nn.mlp_and_experts import MLPAndExperts
from ...nn.projection import Projecting
from ...planning.sublayer import Sublayer
from ...sharding.factory import ParameterFactory, fill_random
from ...sharding.full_tensors import placements
from ...sharding.placement import Placement
from ...sharding.record import placement_of
from ...sharding.sharded_tensor import copy_of_parameter, own_boxes, set_placement, store_tp_shard
from ..attached import NotAttachedError, SavedModules, attached_modules, with_names
from ..decoder import Decoder
from ..multimodal import name_in_base
from ..weight_files import STACKED
from .lora_settings import LoraSettings, ends_with, lies_in
from .trainable_tokens import TrainableTokens

# In the name of a frozen tensor whose trainable copy has taken its own name.
ORIGINAL = ".original_module"
# peft lists every name that a score head has in some model of transformers.
OTHER_SCORE_HEADS = {"classifier", "pre_classifier"}

ProjectionKey = tuple[Projecting, str]  # a sublayer, and a key of its `projections`


class ParameterUse(NamedTuple):
    """Where a parameter is used. A tied one has two uses."""

    sublayer: Sublayer
    attribute: str
    parameter: Tensor
    modules: list[str]  # transformers' names for the modules that it is a part of


class Adapter(nn.Module):
    """An adapter that is on a model. Making one changes the model, unless it raises.

    The trainable parameters are registered on the sublayers, where the plans read them.

    State:
        settings     With the defaults that depend on the model filled in.
        projections  Each LoRA, by the projection that it stands in for.
        tokens       The rows of `trainable_token_indices`.
        copied       The uses of the model's own parameters that `modules_to_save` names. Each now
                     has a trainable copy.
        originals    The frozen parameters that those copies replaced. They are this module's only
                     parameters.
        attached     The user's own modules that `modules_to_save` names.
        trained      Every trainable parameter, with its original or None.
    """

    def __init__(self, decoder: Decoder, settings: LoraSettings) -> None:
        super().__init__()
        settings = _with_defaults(decoder, settings)
        targets = _targets(decoder, settings)
        self.copied = _uses_to_copy(decoder, settings)
        self.tokens = TrainableTokens(decoder, settings)
        self.attached = SavedModules(decoder, settings)
        if settings.all_linear:  # peft's files have the names, and inference engines expect them.
            names = {_last_part(target.module) for each in targets.values() for target in each}
            settings = settings.model_copy(update={"target_modules": sorted(names)})
        self.settings = settings

        # What `undo` restores.
        self._tied_names = decoder.tied_names
        self._was_trainable = {each: each.requires_grad for each in decoder.module.parameters()}
        self._placements = {use.parameter: _placement(use.parameter) for use in self.copied}

        decoder.module.requires_grad_(False)
        self.originals = nn.ParameterList(self._placements)
        self.trained: dict[Tensor, Tensor | None] = {}
        self._make_copies(decoder)

        factory = ParameterFactory(decoder.ranks, torch.float32)
        self.projections: dict[ProjectionKey, LoRA] = {}
        for (sublayer, key), own_targets in targets.items():
            lora = LoRA(sublayer.projections[key], own_targets, settings.lora_dropout, factory)
            sublayer.projections[key] = lora
            self.projections[sublayer, key] = lora
            self.trained |= dict.fromkeys(lora.factors)
        self.trained |= dict.fromkeys(self.tokens.attach(factory))
        self.trained |= dict.fromkeys(self.attached.attach())

    def initialise(self, seed: int) -> None:
        """Fills the new parameters from peft's distributions, the same at any tp."""
        self.tokens.initialise()
        how = self.settings.init_lora_weights
        for lora in self.projections.values():
            a, *bs = lora.factors
            for box in own_boxes(a, _placement(a)):
                rank, inputs = box.shape
                if how == "gaussian":
                    fill_random(box, seed, 1 / rank, normal=True)
                else:
                    fill_random(box, seed, inputs**-0.5, normal=False)
            for b in bs:
                for box in own_boxes(b, _placement(b)):
                    if how is False:
                        fill_random(box, seed, box.shape[1] ** -0.5, normal=False)
                    else:
                        box.values.zero_()

    @torch.no_grad()
    def merge(self, decoder: Decoder) -> None:
        """Leaves the model with plain weights, which compute what it and the adapter did."""
        for lora in self.projections.values():
            store_tp_shard(lora.weight, lora.merged())
        self._remove_projections()
        self.tokens.merge(decoder)

    def merged_weights(self, decoder: Decoder) -> Iterator[tuple[Tensor, Placement]]:
        """Yields this rank's shards as `merge` would leave them. The model does not change."""
        loras = {lora.weight: lora for lora in self.projections.values()}
        added = {parameter for parameter, original in self.trained.items() if original is None}
        used = {each for sublayer in decoder.sublayers for each in sublayer.own_parameters()}
        for parameter, placement in placements(decoder.module).items():
            if parameter in loras:
                yield loras[parameter].merged(), placement
            elif parameter in used and parameter not in added:
                yield from self.tokens.merged(parameter, placement)

    def undo(self, decoder: Decoder) -> None:
        """Leaves the model as it was before this adapter was made."""
        self._remove_projections()
        self.tokens.remove()
        for use in self.copied:
            setattr(use.sublayer, use.attribute, use.parameter)
            set_placement(use.parameter, self._placements[use.parameter])
        for parameter, trainable in self._was_trainable.items():
            parameter.requires_grad_(trainable)
        decoder.tied_names = self._tied_names

    def _make_copies(self, decoder: Decoder) -> None:
        """Puts a trainable copy in the place of each parameter that `modules_to_save` names.

        As in peft, a tied embedding and head each get their own, unless `ensure_weight_tying`.
        """
        copies: dict[Tensor, nn.Parameter] = {}
        for sublayer, attribute, original, modules in self.copied:
            if not (self.settings.ensure_weight_tying and original in copies):
                copy = copy_of_parameter(original, _placement_in(original, modules))
                copies[original] = copy
                self.trained[copy] = original
            setattr(sublayer, attribute, copies[original])

        # A tied original may still be in use at its other end, and then has that end's name.
        still_used = {use.parameter: use.modules for use in _uses(decoder)}
        for original in copies:
            set_aside = [module + ORIGINAL for module in _modules_of(original)]
            set_placement(original, _placement_in(original, still_used.get(original) or set_aside))
        if decoder.head.weight is not decoder.embedding.weight:
            decoder.tied_names = {}

    def _remove_projections(self) -> None:
        for (sublayer, key), lora in self.projections.items():
            sublayer.projections[key] = lora.remove()


def all_linear_config(
    decoder: Decoder,
    config: dict[str, Any],
    tokens: Sequence[int] = (),
) -> dict[str, Any]:
    """Returns the fields of a `LoraConfig`, with all the targets that this model can have.

    The rows of `tokens` are trained too, in both the embedding and the head. Where those are tied,
    so are the rows.
    """
    config = config | {"target_modules": _adaptable_names(decoder)}
    if tokens:
        modules = [_last_part(decoder.family.names[role]) for role in decoder.vocabulary_ends]
        config["trainable_token_indices"] = {module: sorted(set(tokens)) for module in modules}
    return config


def own_modules(decoder: Decoder) -> list[str]:
    """Returns transformers' names for the modules of the model that have parameters."""
    return [module for use in _uses(decoder) for module in use.modules]


# transformers' names for our parameters.


def _placement(parameter: Tensor) -> Placement:
    placement = placement_of(parameter)
    assert placement is not None
    return placement


def _last_part(module: str) -> str:
    return module.rpartition(".")[2]


def _modules_of(parameter: Tensor) -> list[str]:
    modules = (piece.name.rpartition(".")[0] for piece in _placement(parameter).pieces)
    return list(dict.fromkeys(modules))


def _placement_in(parameter: Tensor, modules: list[str]) -> Placement:
    """Returns the parameter's placement, with a new name for each of its modules."""
    new_names = dict(zip(_modules_of(parameter), modules, strict=True))
    placement = _placement(parameter)
    names = []
    for piece in placement.pieces:
        module, _, ending = piece.name.rpartition(".")
        names.append(f"{new_names[module]}.{ending}")
    return with_names(placement, names)


def _uses(decoder: Decoder) -> Iterator[ParameterUse]:
    for sublayer in decoder.sublayers:
        for attribute, parameter in sublayer.named_parameters(recurse=False):
            if placement_of(parameter) is None:  # A user has attached it.
                continue
            if sublayer is decoder.head and attribute == "weight":
                modules = [decoder.family.names["head"]]
            else:
                modules = _modules_of(parameter)
            yield ParameterUse(sublayer, attribute, parameter, modules)


# What the settings mean for this model.


def _with_defaults(decoder: Decoder, settings: LoraSettings) -> LoraSettings:
    """Fills in what peft takes from the model: the default targets, and a score head to train."""
    family = decoder.family
    if settings.task_type not in (None, family.task_type):
        advice = "with" if settings.task_type == "SEQ_CLS" else "without"
        raise ValueError(
            f"the adapter has task_type={settings.task_type!r}, and this model's is "
            f"{family.task_type!r}; load a model {advice} num_labels"
        )
    changes: dict[str, Any] = {}
    if settings.target_modules is None:
        changes["target_modules"] = list(family.lora_targets)
    # Even without a task, peft's "all-linear" trains a score head, by putting an adapter on it.
    if family.task_type == "SEQ_CLS" and (settings.task_type or settings.all_linear):
        absent = OTHER_SCORE_HEADS - set(map(_last_part, attached_modules(decoder)))
        saved = set(settings.modules_to_save or ()) - absent
        changes["modules_to_save"] = sorted({*saved, family.names["head"]})
    return settings.model_copy(update=changes)


def _uses_to_copy(decoder: Decoder, settings: LoraSettings) -> list[ParameterUse]:
    modules = [*own_modules(decoder), *attached_modules(decoder)]
    for name in settings.modules_to_save or ():
        if not any(lies_in(module, name) for module in modules):
            raise NotAttachedError(
                f"modules_to_save has {name!r}, which is no module of this model; "
                "if it is one of your own, attach it to the model first"
            )

    uses = list(_uses(decoder))
    named = [use for use in uses if any(map(settings.saves, use.modules))]
    for use in named:
        if not all(map(settings.saves, use.modules)):
            raise ValueError(
                f"{' and '.join(use.modules)} are one weight here; "
                "put all or none in modules_to_save"
            )
    if not settings.ensure_weight_tying:
        return named
    parameters = {use.parameter for use in named}
    return [use for use in uses if use.parameter in parameters]


def _adaptable(decoder: Decoder) -> dict[ProjectionKey, list[str]]:
    """Returns the projections that can have an adapter, with their modules.

    In a model with experts, peft takes the names of a dense MLP's matrices to mean theirs too. So
    no sublayer can have one whose role is that of experts in any layer. peft does not do so
    for Gemma 4, whose MLP stands beside its experts.
    """
    sublayers = [pair for layer in decoder.layers for pair in layer.items()]
    excluded = {role for role, sublayer in sublayers if isinstance(sublayer, Experts)}
    return {
        (sublayer, key): _modules_of(projection.weight)
        for role, sublayer in sublayers
        if isinstance(sublayer, Projecting)
        for key, projection in sublayer.projections.items()
        if role not in excluded or (isinstance(sublayer, MLPAndExperts) and key in ("in", "out"))
    }


def _adaptable_names(decoder: Decoder) -> list[str]:
    modules = itertools.chain.from_iterable(_adaptable(decoder).values())
    return sorted(set(map(_last_part, modules)))


def _targets(decoder: Decoder, settings: LoraSettings) -> dict[ProjectionKey, list[Target]]:
    """Returns the targets of each projection that has any."""
    if decoder.has_experts:
        _refuse_experts(decoder, settings)
    _refuse_other_modules(decoder, settings)

    numbers = itertools.count()
    found: dict[ProjectionKey, list[Target]] = {}
    for projection, modules in _adaptable(decoder).items():
        for module in modules:
            name = name_in_base(decoder.config, module)
            if settings.selects(name, linear=True):
                target = Target(
                    module=module,
                    rank=settings.rank_of(name),
                    scale=settings.scale_of(name),
                    number=next(numbers),
                )
                found.setdefault(projection, []).append(target)
    if not found:
        raise ValueError(
            f"target_modules={settings.target_modules!r:.80} leaves no module; "
            f"this model has {', '.join(_adaptable_names(decoder))}"
        )
    return found


def _refuse_experts(decoder: Decoder, settings: LoraSettings) -> None:
    """Refuses targets that reach the experts, by any name that peft knows them by."""
    names = [*STACKED, "gate_proj", "up_proj", *decoder.family.per_expert]
    adaptable = {sublayer.projections[key].weight for sublayer, key in _adaptable(decoder)}
    excluded = {layer["mlp"] for layer in decoder.layers}
    if settings.all_linear and not decoder.family.per_expert:
        # peft sees no linear layer in a router and stacks that were never published apart.
        excluded = {each for each in excluded if not _is_only_routed(each)}
    for use in _uses(decoder):
        if use.sublayer not in excluded or use.parameter.ndim < 2 or use.parameter in adaptable:
            continue
        modules = list(use.modules)
        if use.parameter.ndim > 2:
            experts = use.modules[0]
            known_as = STACKED[:1] if isinstance(use.sublayer, MLPAndExperts) else names
            modules += [
                f"{parent}.{name}" for parent in (experts, f"{experts}.0") for name in known_as
            ]
        in_base = (name_in_base(decoder.config, module) for module in modules)
        if any(settings.selects(module, linear=True) for module in in_base):
            raise ValueError(
                f"target_modules={settings.target_modules!r:.80} reaches {use.modules[0]}, "
                "but LoRA does not go on experts, their router or what peft takes for them; "
                f"use target_modules={_adaptable_names(decoder)}"
            )


def _is_only_routed(sublayer: Sublayer) -> bool:
    """Whether it is experts with no MLP beside them."""
    return type(sublayer) is Experts and "shared" not in sublayer.widths


def _refuse_other_modules(decoder: Decoder, settings: LoraSettings) -> None:
    """Refuses targets that are not among the layers' matrices."""
    matrices = set(itertools.chain.from_iterable(_adaptable(decoder).values()))
    others = [module for module in own_modules(decoder) if module not in matrices]
    if isinstance(settings.target_modules, list):
        # A name that our matrices have too is taken to mean only those.
        names = _adaptable_names(decoder)
        others += [module for module in attached_modules(decoder) if not ends_with(module, names)]
    for module in others:
        if settings.selects(name_in_base(decoder.config, module), linear=False):
            raise ValueError(
                f"target_modules has {module}, which is not supported; LoRA goes on the layers' "
                "matrices, and modules_to_save trains any other module whole"
            )
