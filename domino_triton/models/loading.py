"""Builds a model with pretrained or fresh weights."""

import copy
import functools
import os
import re
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ..planning.overlap import Overlap
from ..scheduler.collectives import Collectives
from ..sharding.factory import initialise
from ..sharding.full_tensors import load_slices, placements
from ..sharding.ranks import Mesh, ranks_of
from .causal_lm import CausalLM
from .checksums import CONFIG_KEY, verify_weights
from .configs import is_preset, load_config
from .families import family_of
from .hub import (
    ADAPTER,
    CONFIG,
    TOKENIZER_FILES,
    WEIGHTS,
    fetch,
    is_local,
    read_json,
    read_tokenizer_files,
    shards,
)
from .limits import check_memory
from .load_options import LoadOptions
from .meta_model import meta_model
from .multimodal import is_text_model, text_name, text_tensors
from .stored import as_in_memory
from .tensor_files import Files

COMPARED_VALUES = 2**22  # at a time


def from_config(
    config: Any,
    mesh: Mesh,
    *,
    seed: int = 0,
    dtype: torch.dtype | str | None = None,
    overlap: Overlap | None = None,
    recompute: str | None = None,
    precision: str | None = None,
    graphs: bool = True,
    **overrides: Any,
) -> CausalLM:
    """A model with fresh weights, the same at any tp, from a transformers config or a preset's name."""
    options = LoadOptions.of(dtype, overrides, pretrained=False)
    config = load_config(config, **options.overrides)
    model = CausalLM(
        config, ranks_of(mesh), options.apply_to(config), overlap, recompute, precision, graphs
    )
    check_memory(model)
    for parameter in model.parameters():
        initialise(parameter, seed)
    return model


def weight_files(folder: Path) -> list[Path]:
    if (folder / WEIGHTS[0]).is_file():
        return [folder / WEIGHTS[0]]
    if not (folder / WEIGHTS[1]).is_file():
        raise FileNotFoundError(
            f"{folder} has no {WEIGHTS[0]}; pickled weights (.bin, .pt) are never loaded"
        )
    files = [folder / name for name in shards(folder)]
    for file in files:
        if not file.is_file():
            raise FileNotFoundError(f"{file} is listed in {WEIGHTS[1]}, but is not there")
    return files


def _text_of(config: Any, tensors: dict[str, Any]) -> dict[str, Any]:
    if not is_text_model(config):
        return tensors
    if len(text := text_tensors(tensors)) < len(tensors):
        warnings.warn(
            "only the text model of this checkpoint is loaded, and an export has only that",
            stacklevel=1,
        )
    return text


@dataclass(frozen=True)
class _Stored:
    """A folder's tensors, unread."""

    folder: Path
    slices: dict[str, Any]  # by their names in transformers' model
    used: set[str]  # their names in the files

    @classmethod
    def of(cls, folder: Path, config: Any, cut: bool = False) -> "_Stored":
        """`cut` leaves out the layers beyond the config's last."""
        family = family_of(config)
        files = Files()
        layer = re.compile(re.escape(family.layer).replace(r"\{\}", r"(\d+)"))
        stored = {
            name: part
            for path in weight_files(folder)
            for name, part in files.contents(path).items()
        }
        slices = {}
        used = set()
        for name, part in as_in_memory(family, _text_of(config, stored), str(folder)).items():
            name = (
                name if name.startswith((family.base, family.names["head"])) else family.base + name
            )
            match = layer.match(name)
            beyond = cut and match is not None and int(match[1]) >= config.num_hidden_layers
            if not beyond and not name.endswith(family.ignored):
                slices[name] = part
                used.update(part.stored_names())
        return cls(folder, slices, used)

    def first_dtype(self) -> torch.dtype:
        part = next(iter(self.slices.values()), None)
        return torch.float32 if part is None else part[(slice(0, 1),) * len(part.get_shape())].dtype

    def has_own_head(self, config: Any, tp: Collectives, device: torch.device) -> bool:
        """Whether both a head and an embedding are stored, and differ anywhere. The tp ranks share the rows."""
        names = family_of(config).names
        head = self.slices.get(f"{names['head']}.weight")
        embedding = self.slices.get(f"{names['embedding']}.weight")
        if head is None or embedding is None:
            return False
        shape = head.get_shape()
        if shape != embedding.get_shape() or len(shape) != 2:
            return True
        step = max(COMPARED_VALUES // max(shape[1], 1), 1)
        blocks = [slice(start, min(start + step, shape[0])) for start in range(0, shape[0], step)]
        same = all(torch.equal(head[rows], embedding[rows]) for rows in blocks[tp.rank :: tp.size])
        return tp.any(not same, device)

    def load_into(self, model: CausalLM) -> None:
        config = self.folder / CONFIG
        stamp = read_json(config).get(CONFIG_KEY) if config.is_file() else None
        verify_weights(weight_files(self.folder), model.ranks, config, stamp, self.used)
        slices = dict(self.slices)
        for alias, name in model.tied_names.items():
            if alias in slices:
                slices.setdefault(name, slices[alias])
        shapes = {name: part.get_shape() for name, part in slices.items()}
        load_slices(model, shapes, lambda box: slices[box.name][box.slices], str(self.folder))


def load_weights(model: CausalLM, folder: Path) -> None:
    """Loads a folder's weights into a model that exists already. Every rank of the tp group calls it."""
    stored = _Stored.of(folder, model.config)
    if model.tied_names and stored.has_own_head(model.config, model.ranks.tp, model.ranks.device):
        raise ValueError(
            f"{folder} has a head unlike its embedding, which this model ties; make it with tie_word_embeddings=False"
        )
    stored.load_into(model)


def plain_weights(
    name: str, config: Any, *, revision: str | None = None, token: str | bool | None = None
) -> Path:
    """The folder of a model's weights, for a caller that must get the very model that `config` describes."""
    folder = fetch(name, [*WEIGHTS, ADAPTER[0]], revision=revision, token=token)
    if (folder / ADAPTER[0]).is_file():
        raise ValueError(
            f"{name} holds an adapter beside its model; move the adapter's two files away to train the model alone, or "
            "merge it first, with dt.from_pretrained(...).merge_and_unload().save_pretrained(...)"
        )
    with warnings.catch_warnings(action="ignore"):  # They come when the weights are loaded.
        stored = _Stored.of(folder, config)
    if config.tie_word_embeddings and stored.has_own_head(
        config, Collectives(None), torch.device("cpu")
    ):
        raise ValueError(
            f"{name} has a head unlike its embedding, yet ties them; set tie_word_embeddings to false in its {CONFIG}"
        )
    return folder


def _refuse_adapter_of_another_base(name: str, folder: Path) -> None:
    """On the hub, transformers passes over the weights that lie beside an adapter, and takes those that it names."""
    base = read_json(folder / ADAPTER[0]).get("base_model_name_or_path")
    if base != name:
        raise ValueError(
            f"{name} holds an adapter for {base!r}; load that model, and call load_adapter({name!r})"
        )


def from_pretrained(
    name: str | os.PathLike[str],
    mesh: Mesh,
    *,
    dtype: torch.dtype | str | None = None,
    overlap: Overlap | None = None,
    recompute: str | None = None,
    precision: str | None = None,
    graphs: bool = True,
    revision: str | None = None,
    token: str | bool | None = None,
    **overrides: Any,
) -> CausalLM:
    """A model from a folder or the hub, in training mode. A rank reads only its own slices of the safetensors files.

    transformers' keywords for the type, the attention and the hub mean what they mean there. Other keywords override
    the config; a smaller `num_hidden_layers` keeps the first layers. An adapter in the same folder is applied.
    """
    if is_preset(name):
        raise ValueError(f"{name!r} is a preset and has no weights; use from_config")
    ranks = ranks_of(mesh)
    options = LoadOptions.of(dtype, overrides, pretrained=True)
    find = functools.partial(fetch, name, revision=revision, token=token, **options.hub)
    folder = find(files=[ADAPTER[0]])
    has_adapter = (folder / ADAPTER[0]).is_file()
    if has_adapter and not is_local(name):
        _refuse_adapter_of_another_base(os.fspath(name), folder)
    config = load_config(folder, **options.overrides)
    meta_model(
        config, ranks.tp.size, precision=precision
    )  # What we lack is refused before any weight is downloaded.

    folder = find(files=[*WEIGHTS, *TOKENIZER_FILES, *ADAPTER])
    stored = _Stored.of(
        folder, config, cut=not overrides.keys().isdisjoint(("num_hidden_layers", "n_layer"))
    )
    if config.tie_word_embeddings and stored.has_own_head(config, ranks.tp, ranks.device):
        config.tie_word_embeddings = False  # as in transformers
    dtype = options.apply_to(config, stored.first_dtype)
    model = CausalLM(config, ranks, dtype, overlap, recompute, precision, graphs)
    stored.load_into(model)
    model.take_tokenizer_files(read_tokenizer_files(folder))
    model.revision = revision
    model.base_folders = frozenset({folder.resolve()})
    model.config.name_or_path = os.fspath(name)
    if has_adapter:
        model.load_adapter(folder)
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
    if (
        not hasattr(loaded, "get_output_embeddings")
        or (head := loaded.get_output_embeddings()) is None
    ):
        raise TypeError(
            f"a {type(loaded).__name__} is not a transformers model with a language-model head"
        )
    tensors, ranks = loaded.state_dict(), ranks_of(mesh)
    if empty := [name for name, tensor in tensors.items() if tensor.is_meta]:
        raise ValueError(
            f"{empty[0]} is on the meta device, and has no values; use dt.from_pretrained"
        )
    config = load_config(
        loaded.config, tie_word_embeddings=head.weight is loaded.get_input_embeddings().weight
    )
    tensors = _text_of(config, tensors)
    if recompute is None and loaded.is_gradient_checkpointing:
        recompute = "sublayers"
    model = CausalLM(config, ranks, dtype or loaded.dtype, overlap, recompute, precision, graphs)

    @functools.lru_cache(
        1
    )  # Every rank holds a part of each tensor, and asks for them in one order.
    def whole(name: str) -> torch.Tensor:
        own = tensors[name].to(ranks.device, copy=True, memory_format=torch.contiguous_format)
        return ranks.dp.broadcast(ranks.tp.broadcast(own))

    learns = {
        text_name(name): p.requires_grad
        for name, p in loaded.named_parameters(remove_duplicate=False)
    }
    shapes = {name: tensor.shape for name, tensor in tensors.items()}
    load_slices(
        model, shapes, lambda box: whole(box.name)[box.slices], f"the {type(loaded).__name__}"
    )
    for parameter, placement in placements(model).items():
        flags = {piece.name: learns[piece.name] for piece in placement.pieces}
        if len(set(flags.values())) > 1:
            raise ValueError(
                f"{' and '.join(flags)} are one parameter here; freeze all of them or none"
            )
        parameter.requires_grad_(all(flags.values()))
    model.config.name_or_path, model.generation_config = (
        loaded.name_or_path,
        copy.deepcopy(loaded.generation_config),
    )
    return model.train(loaded.training)
