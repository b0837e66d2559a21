"""Builds a model with pretrained or fresh weights."""

import copy
import functools
import os
import re
import warnings
from pathlib import Path
from typing import Any

import torch

from ..planning.overlap import Overlap
from ..sharding.maker import initialise
from ..sharding.ranks import Mesh, ranks_of
from ..sharding.whole import load_slices, placements
from .causal_lm import CausalLM
from .configs import is_preset, load_config, read_json
from .hub import ADAPTER, COMPANIONS, WEIGHTS, fetch, read_companions
from .multimodal import is_text_model, text_name, text_tensors
from .stored import as_in_memory
from .tensor_files import Files


def from_config(
    config: Any,
    mesh: Mesh,
    *,
    seed: int = 0,
    dtype: torch.dtype = torch.float32,
    overlap: Overlap | None = None,
    recompute: str | None = None,
    precision: str | None = None,
    graphs: bool = True,
    **overrides: Any,
) -> CausalLM:
    """A model with fresh weights, the same at any tp, from a transformers config or a preset's name."""
    model = CausalLM(load_config(config, **overrides), ranks_of(mesh), dtype, overlap, recompute, precision, graphs)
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


def _text_of(config: Any, tensors: dict[str, Any]) -> dict[str, Any]:
    if not is_text_model(config):
        return tensors
    if len(text := text_tensors(tensors)) < len(tensors):
        warnings.warn("only the text model of this checkpoint is loaded, and an export has only that", stacklevel=1)
    return text


def load_weights(model: CausalLM, folder: Path, cut: bool = False) -> None:
    """`cut` lets the files hold layers beyond the model's last."""
    family, files, slices = model.family, Files(), {}
    layer = re.compile(re.escape(family.layer).replace(r"\{\}", r"(\d+)"))
    stored = {name: part for path in weight_files(folder) for name, part in files.contents(path).items()}
    for name, part in as_in_memory(family, _text_of(model.config, stored), str(folder)).items():
        name = name if name.startswith((family.base, family.names["head"])) else family.base + name
        beyond = cut and (match := layer.match(name)) and int(match[1]) >= len(model.layers)
        if not beyond and not name.endswith(family.ignored):
            slices[name] = part
    for alias, name in model.tied_names.items():
        if alias in slices and not torch.equal(slices.setdefault(name, slices[alias])[:8], slices[alias][:8]):
            raise ValueError(f"{folder} has a head unlike its embedding, yet ties them; pass tie_word_embeddings=False")
    shapes = {name: part.get_shape() for name, part in slices.items()}
    load_slices(model, shapes, lambda box: slices[box.name][box.slices], str(folder))


def from_pretrained(
    name: str | os.PathLike[str],
    mesh: Mesh,
    *,
    dtype: torch.dtype = torch.float32,
    overlap: Overlap | None = None,
    recompute: str | None = None,
    precision: str | None = None,
    graphs: bool = True,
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
    model = CausalLM(config, ranks_of(mesh), dtype, overlap, recompute, precision, graphs)
    folder = fetch(name, [*WEIGHTS, *COMPANIONS], revision=revision, token=token)
    load_weights(model, folder, cut=not overrides.keys().isdisjoint(("num_hidden_layers", "n_layer")))
    model.companions, model.revision = read_companions(folder), revision
    model.config.name_or_path = os.fspath(name)
    if (folder / ADAPTER[0]).is_file():
        warnings.warn(f"{name} also holds an adapter, which is not applied until you call load_adapter", stacklevel=2)
    return model


def from_transformers(
    loaded: Any,
    mesh: Mesh,
    *,
    dtype: torch.dtype | None = None,
    overlap: Overlap | None = None,
    recompute: str | None = None,
    precision: str | None = None,
    graphs: bool = True,
) -> CausalLM:
    """A copy of a transformers model, with the first rank's weights, and its type, mode and frozen parameters."""
    if getattr(loaded, "peft_config", None):
        raise ValueError(
            "the model has a peft adapter; pass its base, and then call add_adapter or load_adapter on the result"
        )
    if not hasattr(loaded, "get_output_embeddings") or (head := loaded.get_output_embeddings()) is None:
        raise TypeError(f"a {type(loaded).__name__} is not a transformers model with a language-model head")
    tensors, ranks = loaded.state_dict(), ranks_of(mesh)
    if empty := [name for name, tensor in tensors.items() if tensor.is_meta]:
        raise ValueError(f"{empty[0]} is on the meta device, and has no values; use dt.from_pretrained")
    config = load_config(loaded.config, tie_word_embeddings=head.weight is loaded.get_input_embeddings().weight)
    tensors = _text_of(config, tensors)
    if recompute is None and loaded.is_gradient_checkpointing:
        recompute = "sublayers"
    model = CausalLM(config, ranks, dtype or loaded.dtype, overlap, recompute, precision, graphs)

    @functools.lru_cache(1)  # Every rank holds a part of each tensor, and asks for them in one order.
    def whole(name: str) -> torch.Tensor:
        own = tensors[name].to(ranks.device, copy=True, memory_format=torch.contiguous_format)
        return ranks.dp.broadcast(ranks.tp.broadcast(own))

    learns = {text_name(name): p.requires_grad for name, p in loaded.named_parameters(remove_duplicate=False)}
    shapes = {name: tensor.shape for name, tensor in tensors.items()}
    load_slices(model, shapes, lambda box: whole(box.name)[box.slices], f"the {type(loaded).__name__}")
    for parameter, placement in placements(model).items():
        flags = {piece.name: learns[piece.name] for piece in placement.pieces}
        if len(set(flags.values())) > 1:
            raise ValueError(f"{' and '.join(flags)} are one parameter here; freeze all of them or none")
        parameter.requires_grad_(all(flags.values()))
    model.config.name_or_path, model.generation_config = loaded.name_or_path, copy.deepcopy(loaded.generation_config)
    return model.train(loaded.training)
