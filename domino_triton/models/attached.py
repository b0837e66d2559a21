"""The modules and parameters that a user attaches to a model, such as a value head.

The engine never runs them: the user's code does. Every save has their tensors under their paths,
as in `value_head.weight` or `layers.3.probe.bias`. In an adapter's file a layer has transformers'
name, so that peft finds a module that is hung on the same layer there.
"""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from ..sharding.full_tensors import placements
from ..sharding.placement import Placement
from ..sharding.record import placement_of
from .adapters.lora_settings import LoraSettings
from .decoder import Decoder
from .family import Family

# peft cannot wrap these, since they have no `forward`.
CONTAINERS = (nn.ModuleDict, nn.ModuleList, nn.ParameterDict, nn.ParameterList)


class NotAttachedError(ValueError):
    """An adapter trains a module or a parameter that the model does not have."""


def attached_tensors(decoder: Decoder) -> dict[Tensor, Placement]:
    """Returns the parameters and persistent buffers that a user has attached."""
    model: Any = decoder.module
    own = model.prenamed_tensors()
    every = placements(model, buffers=True)
    return {tensor: placement for tensor, placement in every.items() if tensor not in own}


def attached_modules(decoder: Decoder) -> dict[str, nn.Module]:
    """Returns those that hold any tensor, by peft's name. Outer ones come before inner ones."""
    tensors = attached_tensors(decoder)
    sublayers = set(decoder.sublayers)
    return {
        name_in_peft(decoder.family, path): module
        for path, module in decoder.module.named_modules()
        if sublayers.isdisjoint(module.modules()) and not tensors.keys().isdisjoint(held_by(module))
    }


def held_by(module: nn.Module) -> set[Tensor]:
    return {*module.parameters(), *module.buffers()}


def name_in_peft(family: Family, path: str) -> str:
    """Returns the name of what is attached at `path`, with transformers' name for any layer."""
    return re.sub(r"^layers\.(\d+)\.", lambda layer: family.layer_prefix.format(layer[1]), path)


class SavedModules:
    """The attached modules that an adapter's `modules_to_save` names, of which there may be none.

    They are trained in place. As in peft, they compute with their original values while the
    adapter is off. Those are in no save, since the script that attaches a module makes them.

    Making one checks the settings, and `attach` then changes the model.
    """

    def __init__(self, decoder: Decoder, settings: LoraSettings) -> None:
        self.modules: dict[str, nn.Module] = {}  # none lies inside another
        for name, module in attached_modules(decoder).items():
            inside_another = any(name.startswith(f"{outer}.") for outer in self.modules)
            if inside_another or not settings.saves(name):
                continue
            if isinstance(module, CONTAINERS):
                raise ValueError(
                    f"modules_to_save reaches {name}, a {type(module).__name__}, "
                    "which peft cannot load; name the modules in it"
                )
            self.modules[name] = module
        attached = attached_tensors(decoder)
        held = set[Tensor]().union(*map(held_by, self.modules.values()))
        self.tensors = [tensor for tensor in attached if tensor in held]
        # For each module: the table that holds a tensor, its key there, and its original value.
        self._originals: dict[nn.Module, list[tuple[dict[str, Any], str, Tensor]]] = {}

    def attach(self) -> list[Tensor]:
        """Copies the original values, and returns the parameters, which it makes trainable."""
        copies = {tensor: tensor.detach().clone() for tensor in self.tensors}
        for module in self.modules.values():
            self._originals[module] = [
                (table, key, copies[tensor])
                for inner in module.modules()
                for table in (inner._parameters, inner._buffers)
                for key, tensor in table.items()
                if tensor in copies
            ]
        return make_trainable(self.tensors)

    @contextmanager
    def switched_off(self) -> Iterator[None]:
        """A context in which each module has its original values for the length of its calls."""
        trained = defaultdict[nn.Module, list[Tensor]](list)

        def put_originals(module: nn.Module, *_: Any) -> None:
            for table, key, original in self._originals[module]:
                trained[module].append(table[key])
                table[key] = original.to(table[key])

        def put_trained(module: nn.Module, *_: Any) -> None:
            tensors = trained.pop(module, [])
            for (table, key, _original), tensor in zip(
                self._originals[module], tensors, strict=False
            ):
                table[key] = tensor

        with ExitStack() as hooks:
            for module in self.modules.values():
                hooks.enter_context(module.register_forward_pre_hook(put_originals))
                hooks.enter_context(module.register_forward_hook(put_trained, always_call=True))
            yield


def make_trainable(tensors: list[Tensor]) -> list[Tensor]:
    """Unfreezes the parameters among them that can have a gradient, and returns those."""
    return [
        tensor.requires_grad_()
        for tensor in tensors
        if isinstance(tensor, nn.Parameter) and tensor.is_floating_point()
    ]


def with_trainable_modules(decoder: Decoder, settings: LoraSettings) -> LoraSettings:
    """Adds to `modules_to_save` each attached module that is trainable and is not there yet."""
    attached = attached_tensors(decoder)
    modules = attached_modules(decoder)
    covered = tensors_in_modules_to_save(decoder, settings)
    added = []
    for name, module in modules.items():
        held = held_by(module) & attached.keys()
        trainable = any(tensor.requires_grad for tensor in held)
        if trainable and covered.isdisjoint(held) and not isinstance(module, CONTAINERS):
            added.append(name.removeprefix(decoder.family.base))
            covered |= held
    if not added:
        return settings
    names = sorted([*(settings.modules_to_save or ()), *added])
    return settings.model_copy(update={"modules_to_save": names})


def tensors_in_modules_to_save(decoder: Decoder, settings: LoraSettings) -> set[Tensor]:
    modules = attached_modules(decoder)
    return set[Tensor]().union(
        *(held_by(modules[name]) for name in filter(settings.saves, modules))
    )


def names_without_paths(decoder: Decoder) -> dict[Tensor, list[str]]:
    """Returns the names of each attached tensor's pieces in a save that leaves the path out.

    Version 1 checkpoints, and the exports that were written with them, have `value_head.weight` as
    `weight`.
    """
    names = {}
    for tensor, placement in attached_tensors(decoder).items():
        own = placement_of(tensor)
        if own is None:
            names[tensor] = [placement.pieces[0].name.rpartition(".")[2]]
        else:
            names[tensor] = [piece.name for piece in own.pieces]
    return names


def with_names(placement: Placement, names: list[str]) -> Placement:
    """Returns the placement with one new name for each piece."""
    pairs = zip(placement.pieces, names, strict=True)
    return replace(placement, pieces=tuple(piece._replace(name=name) for piece, name in pairs))


def tensor_names(placed: dict[Tensor, Placement]) -> list[str]:
    """Returns the names of the full tensors, in order."""
    pieces = itertools.chain.from_iterable(placement.pieces for placement in placed.values())
    return list(dict.fromkeys(piece.name for piece in pieces))
