"""Muon's options, and its parameter groups, each of which is either Muon's or AdamW's."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..sharding.full_tensors import placements
from .matrices import holds_matrices, layer_matrices

Group = dict[str, Any]

ADAMW_PREFIX = "adamw_"
SHARED = ("lr", "weight_decay")
MUON_ONLY = ("momentum", "nesterov", "ns_coefficients", "eps", "ns_steps", "adjust_lr_fn")
MAX_NS_STEPS = 99  # as in torch
# What the learning rate is multiplied by, for a matrix that transformers stores [rows, columns].
LR_SCALES: dict[str | None, Callable[[int, int], float]] = {
    None: lambda rows, columns: math.sqrt(max(1, rows / columns)),
    "original": lambda rows, columns: math.sqrt(max(1, rows / columns)),
    "match_rms_adamw": lambda rows, columns: 0.2 * math.sqrt(max(rows, columns)),
    "spectral_unclamped": lambda rows, columns: math.sqrt(rows / columns),
}


def split_groups(
    model: nn.Module,
    params: Iterable[Any] | None,
    muon: Mapping[str, Any],
    adamw: Mapping[str, Any],
) -> list[Group]:
    """Returns groups that have "use_muon" and all their settings. The mappings are the defaults.

    A given group that does not say "use_muon" becomes two: the layers' matrices, and the rest.
    """
    if params is None:
        params = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if isinstance(params, Tensor | set):
        raise TypeError(f"params is a {type(params).__name__}; give a list of parameters or groups")
    given = list(params)
    if given and not isinstance(given[0], dict):
        given = [{"params": given}]

    in_layers = layer_matrices(model)
    groups = []
    for group in given:
        members = [group["params"]] if isinstance(group["params"], Tensor) else group["params"]
        chosen = group.get("use_muon")
        halves: dict[bool, list[Any]] = {True: [], False: []}
        for member in members:
            parameter = member[1] if isinstance(member, tuple) else member  # with its name
            if chosen and not holds_matrices(parameter):
                raise ValueError(_not_a_matrix(model, parameter))
            halves[parameter in in_layers if chosen is None else bool(chosen)].append(member)

        if halves[True]:
            groups.append(_muon_settings(group, muon) | {"params": halves[True]})
        if halves[False]:
            groups.append(_adamw_settings(group, adamw) | {"params": halves[False]})
    return groups


def _not_a_matrix(model: nn.Module, parameter: Tensor) -> str:
    placement = placements(model).get(parameter)
    name = placement.pieces[0].name if placement else "a tensor"
    return f'{name} has {parameter.ndim} dimension(s), and a "use_muon" group takes only matrices'


def _muon_settings(group: Group, defaults: Mapping[str, Any]) -> Group:
    own = {key: value for key, value in group.items() if not key.startswith(ADAMW_PREFIX)}
    settings = {**defaults, **own, "use_muon": True}
    for name in *SHARED, "momentum", "eps":
        value = settings[name]
        if (isinstance(value, Tensor) and value.numel() != 1) or not 0 <= value < math.inf:
            raise ValueError(f"{name}={value} is not a number of at least 0")
    steps = settings["ns_steps"]
    if not (isinstance(steps, int) and 0 <= steps <= MAX_NS_STEPS):
        raise ValueError(f"ns_steps={steps!r} is not a whole number from 0 to {MAX_NS_STEPS}")
    if len(settings["ns_coefficients"]) != 3:
        raise ValueError(f"ns_coefficients={settings['ns_coefficients']} is not three numbers")
    if settings["adjust_lr_fn"] not in LR_SCALES:
        raise ValueError(
            f"adjust_lr_fn={settings['adjust_lr_fn']!r} is not one of "
            f"{', '.join(map(repr, LR_SCALES))}"
        )
    return settings


def _adamw_settings(group: Group, defaults: Mapping[str, Any]) -> Group:
    """In a group that is all AdamW's by "use_muon", "eps" is AdamW's too."""
    left_out = MUON_ONLY if group.get("use_muon") is None else ()
    settings = dict(defaults)
    for key, value in group.items():
        if key not in left_out and not key.startswith(ADAMW_PREFIX):
            settings[key] = value
    for key, value in group.items():
        if key.startswith(ADAMW_PREFIX):
            settings[key.removeprefix(ADAMW_PREFIX)] = value

    # torch checks these, and knows what other settings its release has.
    checked = {key: settings[key] for key in (*SHARED, "betas", "eps")}
    others = torch.optim.AdamW([{"params": []}], **checked).defaults
    return others | settings | {"use_muon": False}
