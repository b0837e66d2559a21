"""Builds a model with pretrained or fresh weights."""

import os
import re
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from ..planning.overlap import Overlap
from ..sharding.maker import initialise
from ..sharding.ranks import Mesh, ranks_of
from ..sharding.whole import load_slices
from .causal_lm import CausalLM
from .configs import is_preset, load_config, read_json
from .hub import COMPANIONS, WEIGHTS, fetch, read_companions


def from_config(
    config: Any,
    mesh: Mesh,
    *,
    seed: int = 0,
    dtype: torch.dtype = torch.float32,
    overlap: Overlap | None = None,
    recompute: str | None = None,
    **overrides: Any,
) -> CausalLM:
    """A model with fresh weights, the same at any tp, from a transformers config or a preset's name."""
    model = CausalLM(load_config(config, **overrides), ranks_of(mesh), dtype, overlap, recompute)
    for parameter in model.parameters():
        initialise(parameter, seed)
    return model


def weight_files(folder: Path) -> list[Path]:
    single, index = folder / WEIGHTS[0], folder / WEIGHTS[1]
    if not single.is_file() and not index.is_file():
        raise FileNotFoundError(f"{folder} has no {WEIGHTS[0]}; pickled weights (.bin, .pt) are never loaded")
    files = (
        [single]
        if single.is_file()
        else [folder / n for n in sorted(set(read_json(index).get("weight_map", {}).values()))]
    )
    for file in files:
        if not file.is_file():
            raise FileNotFoundError(f"{file} is listed in {WEIGHTS[1]}, but is not there")
    return files


def _load_weights(model: CausalLM, folder: Path, cut: bool) -> None:
    """`cut` lets the files hold layers beyond the model's last."""
    family, slices = model.family, {}
    layer = re.compile(re.escape(family.layer).replace(r"\{\}", r"(\d+)"))
    with ExitStack() as stack:
        for path in weight_files(folder):
            try:
                file = stack.enter_context(safe_open(path, "pt"))
            except SafetensorError as error:
                raise ValueError(f"{path} is damaged or is not a safetensors file: {error}") from None
            for stored in file.keys():  # noqa: SIM118
                name = stored if stored.startswith((family.base, family.names["head"])) else family.base + stored
                beyond = cut and (match := layer.match(name)) and int(match[1]) >= len(model.layers)
                if not beyond and not name.endswith(family.ignored):
                    slices[name] = file.get_slice(stored)
        for alias, name in model.tied_names.items():
            if alias in slices and not torch.equal(slices.setdefault(name, slices[alias])[:8], slices[alias][:8]):
                raise ValueError(
                    f"{folder} has a head unlike its embedding, yet ties them; pass tie_word_embeddings=False"
                )
        shapes = {name: part.get_shape() for name, part in slices.items()}
        load_slices(model, shapes, lambda box: slices[box.name][box.slices], str(folder))


def from_pretrained(
    name: str | os.PathLike[str],
    mesh: Mesh,
    *,
    dtype: torch.dtype = torch.float32,
    overlap: Overlap | None = None,
    recompute: str | None = None,
    revision: str | None = None,
    token: str | bool | None = None,
    **overrides: Any,
) -> CausalLM:
    """A model from a folder or the hub, in training mode. A rank reads only its own slices of the safetensors files.

    `revision` and `token` are the hub's. Other keywords override the config; a smaller `num_hidden_layers` keeps the
    first layers.
    """
    if is_preset(name):
        raise ValueError(f"{name!r} is a preset and has no weights; use from_config")
    config = load_config(fetch(name, [], revision=revision, token=token), **overrides)
    model = CausalLM(config, ranks_of(mesh), dtype, overlap, recompute)
    folder = fetch(name, [*WEIGHTS, *COMPANIONS], revision=revision, token=token)
    _load_weights(model, folder, cut=not overrides.keys().isdisjoint(("num_hidden_layers", "n_layer")))
    model.companions = read_companions(folder)
    return model
