"""Builds a model with pretrained or fresh weights."""

import copy
import functools
import os
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil
import torch

from ..nn.nf4_config import Nf4Config
from ..nn.options import EngineOptions
from ..scheduler.collectives import Collectives
from ..sharding.factory import initialise
from ..sharding.full_tensors import load_slices, placements
from ..sharding.nf4_shard import nf4_shard_of
from ..sharding.ranks import Mesh, ranks_of
from ..sharding.sharded_tensor import local_of
from .attached import NotAttachedError
from .bnb_files import config_for_stored, nf4_settings
from .configs import is_preset, load_config
from .files.carried import CarriedTensors
from .files.hub import (
    ADAPTER,
    CONFIG,
    TOKENIZER_FILES,
    WEIGHTS,
    fetch,
    is_local,
    read_json,
    read_tokenizer_files,
)
from .heads import HEADS, check_same_head, choose_head, model_class
from .load_options import LoadOptions
from .meta_model import meta_model
from .model import Model
from .multimodal import MTP, declares_mtp, split_tensors, text_name
from .quantized import SETTING, asks_to_dequantize, refuse_quantized_model
from .weight_files import StoredWeights


def from_config(
    config: Any,
    mesh: Mesh,
    *,
    seed: int = 0,
    dtype: torch.dtype | str | None = None,
    **keywords: Any,
) -> Model:
    """Builds a model with fresh weights, which depend on `seed` and not on tp.

    `config` is a transformers config or a preset's name. The keywords are as in `from_pretrained`.
    """
    options, keywords = EngineOptions.split(keywords)
    loading = LoadOptions.of(dtype, keywords, pretrained=False)
    config = load_config(config, **loading.overrides)
    choose_head(config, loading.overrides)
    model = model_class(config)(config, ranks_of(mesh), loading.apply_to(config), options)
    _check_memory(model)
    for parameter in model.parameters():
        initialise(parameter, seed)
    return model


def from_pretrained(
    name: str | os.PathLike[str],
    mesh: Mesh,
    *,
    dtype: torch.dtype | str | None = None,
    revision: str | None = None,
    token: str | bool | None = None,
    **keywords: Any,
) -> Model:
    """Loads a model from a folder or the hub, in training mode. A rank reads only its own slices.

    The keywords are:
    - `overlap`, `recompute`, `precision`, `graphs`, `share_prompts` and the other `EngineOptions`.
    - `quantization_config`, a `BitsAndBytesConfig` for nf4 or its dict.
    - transformers' own for the type, the attention and the hub.
    - `num_labels`, for a score head. If the files have none, torch's generator seeds a new one.
    - Overrides of the config. A smaller `num_hidden_layers` keeps the first layers.

    An adapter in the same folder is applied. Of a model that also sees images, this loads the text
    model, and keeps the rest for exports. Weights that are stored in fp8 or mxfp4 are expanded,
    and those in bitsandbytes' nf4 stay so.
    """
    if is_preset(name):
        raise ValueError(f"{name!r} is a preset and has no weights; use from_config")
    ranks = ranks_of(mesh)
    expands = asks_to_dequantize(keywords.get(SETTING))
    if expands:
        del keywords[SETTING]
    options, keywords = EngineOptions.split(keywords)
    loading = LoadOptions.of(dtype, keywords, pretrained=True)
    find = functools.partial(fetch, name, revision=revision, token=token, **loading.hub)
    folder = find(files=[ADAPTER[0]])
    has_adapter = (folder / ADAPTER[0]).is_file()
    if has_adapter and not is_local(name):
        _refuse_adapter_of_another_base(os.fspath(name), folder)
    config = load_config(folder, **loading.overrides)
    stored_class = model_class(config)
    choose_head(config, loading.overrides)
    # What we lack is refused here, before any weight is downloaded.
    in_folder = None if expands else nf4_settings(folder)
    asked = options.quantization_config
    if in_folder is not None:
        in_folder = _as_loaded(in_folder, loading, options)
        options = replace(options, quantization_config=asked or in_folder)
    family = meta_model(config, ranks.tp.size, precision=options.precision).decoder.family

    folder = find(files=[*WEIGHTS, *TOKENIZER_FILES, *ADAPTER])
    cut = "num_hidden_layers" in keywords or "n_layer" in keywords
    stored = StoredWeights.of(folder, family, config, cut)
    if config.tie_word_embeddings and stored.has_own_head(ranks.tp, ranks.device):
        config.tie_word_embeddings = False  # as in transformers
    if in_folder is not None:
        quantization = config_for_stored(in_folder, asked, stored.in_nf4())
        options = replace(options, quantization_config=quantization)
    # With no dtype given, an nf4 model takes its compute type if the files have that one too.
    computes_as_stored = options.compute_dtype(torch.float32) == stored.dtype
    default = stored.dtype if computes_as_stored else torch.float32
    dtype = loading.apply_to(config, stored.dtype, default)
    model = model_class(config)(config, ranks, dtype, options)
    new_head = type(model) is not stored_class and stored.head is None
    stored.load_into(model.decoder, without_head=new_head)
    if new_head:
        initialise(model.decoder.head.weight, ranks.common_seed())

    source = model.decoder.source
    source.take_files(read_tokenizer_files(folder), config)
    source.carried = CarriedTensors.copy_of(stored.carried, ranks)
    source.revision = revision
    source.base_folders = frozenset({folder.resolve()})
    config.name_or_path = os.fspath(name)
    if has_adapter:
        _load_adapter_beside(model, folder)
    return model


def from_transformers(
    loaded: Any,
    mesh: Mesh,
    *,
    dtype: torch.dtype | None = None,
    **options: Any,
) -> Model:
    """Copies a transformers model, with its type, its mode and its frozen parameters.

    Every rank gets the first rank's weights. `options` are those of `EngineOptions`.
    """
    engine_options = EngineOptions(**options)
    ranks = ranks_of(mesh)
    config = _config_of(loaded)
    tensors = loaded.state_dict()
    for name, tensor in tensors.items():
        if tensor.is_meta:
            raise ValueError(
                f"{name} is on the meta device, and has no values; use dt.from_pretrained"
            )
    tensors, carried = split_tensors(config, tensors)
    has_mtp = any(name.startswith(MTP) for name in carried)
    if declares_mtp(config, from_files=bool(loaded.name_or_path)) and not has_mtp:
        warnings.warn(
            "transformers leaves out a checkpoint's multi-token prediction, so an export of this "
            "model lacks it; dt.from_pretrained keeps it",
            stacklevel=2,
        )
    if options.get("recompute") is None and loaded.is_gradient_checkpointing:
        engine_options = replace(engine_options, recompute="sublayers")
    dtype = dtype or loaded.get_input_embeddings().weight.dtype
    model = model_class(config)(config, ranks, dtype, engine_options)

    @functools.lru_cache(1)
    def first_ranks(name: str) -> torch.Tensor:
        own = tensors[name].to(ranks.device, copy=True, memory_format=torch.contiguous_format)
        return ranks.dp.broadcast(ranks.tp.broadcast(own))

    load_slices(
        model,
        {name: tensor.shape for name, tensor in tensors.items()},
        lambda box: first_ranks(box.name)[box.slices],
        f"the {type(loaded).__name__}",
        before=first_ranks,
    )
    _freeze_like(model, loaded)
    model.decoder.source.carried = CarriedTensors.copy_of(carried, ranks)
    config.name_or_path = loaded.name_or_path
    model.generation_config = copy.deepcopy(getattr(loaded, "generation_config", None))
    return model.train(loaded.training)


def load_weights(model: Model, folder: Path) -> None:
    """Loads a folder's weights into a model that exists. Every rank of the tp group calls it."""
    if (folder / CONFIG).is_file():
        check_same_head(model, read_json(folder / CONFIG), folder)
    stored = StoredWeights.of(folder, model.decoder.family, model.config)
    if model.tied_names and stored.has_own_head(model.ranks.tp, model.ranks.device):
        raise ValueError(
            f"{folder} has a head unlike its embedding, which this model ties; "
            "make it with tie_word_embeddings=False"
        )
    stored.load_into(model.decoder)
    if stored.carried:
        model.decoder.source.carried = CarriedTensors.copy_of(stored.carried, model.ranks)


def load_carried(model: Model, folder: Path) -> None:
    """Takes only a folder's vision tower and the like, for exports. A whole tp group calls it."""
    stored = StoredWeights.of(folder, model.decoder.family, model.config)
    model.decoder.source.carried = CarriedTensors.copy_of(stored.carried, model.ranks)


def plain_weights(
    name: str,
    config: Any,
    *,
    revision: str | None = None,
    token: str | bool | None = None,
) -> Path:
    """Returns the folder of a model's weights, unless it holds an adapter too.

    It unties `config` where `from_pretrained` would, so that the two agree.
    """
    folder = fetch(name, [*WEIGHTS, ADAPTER[0]], revision=revision, token=token)
    if (folder / ADAPTER[0]).is_file():
        raise ValueError(
            f"{name} holds an adapter beside its model; move the adapter's two files away to train "
            "the model alone, or merge it first, with "
            "dt.from_pretrained(...).merge_and_unload().save_pretrained(...)"
        )
    with warnings.catch_warnings(action="ignore"):  # They come when the weights are loaded.
        stored = StoredWeights.of(folder, model_class(config).family_of(config), config)
    if config.tie_word_embeddings and stored.has_own_head(Collectives(None), torch.device("cpu")):
        config.tie_word_embeddings = False
    return folder


def _as_loaded(in_folder: Nf4Config, loading: LoadOptions, options: EngineOptions) -> Nf4Config:
    """A 16-bit type that the caller names comes before the compute type in a checkpoint."""
    if options.precision == "bf16" or loading.dtype in (torch.bfloat16, torch.float16):
        return replace(in_folder, compute_dtype=torch.float32)
    return in_folder


def _check_memory(model: Model) -> None:
    """Refuses weights that the host cannot hold.

    It would lend the addresses for them, and then kill the process that fills them.
    """
    needed = 0
    for parameter in model.parameters():
        quantized = nf4_shard_of(parameter)
        if parameter.is_cpu:
            needed += (quantized.memory if quantized else local_of(parameter)).nbytes
    memory = psutil.virtual_memory().total + psutil.swap_memory().total
    if needed > memory:
        raise MemoryError(
            f"this rank's weights need {needed / 2**30:,.0f} GiB, and the machine has "
            f"{memory / 2**30:,.0f}; check the config's sizes, or use a larger tp on more machines"
        )


def _load_adapter_beside(model: Model, folder: Path) -> None:
    try:
        model.load_adapter(folder)
    except NotAttachedError as error:
        raise ValueError(
            f"{error}. For that, move the adapter's two files out of {folder}, "
            "and call load_adapter on them afterwards"
        ) from None


def _refuse_adapter_of_another_base(name: str, folder: Path) -> None:
    """Refuses an adapter on the hub that names another base, which transformers would load."""
    base = read_json(folder / ADAPTER[0]).get("base_model_name_or_path")
    if base != name:
        raise ValueError(
            f"{name} holds an adapter for {base!r}; "
            f"load that model, and call load_adapter({name!r})"
        )


def _config_of(loaded: Any) -> Any:
    """Returns the config of a model in memory, with its head and its tying as they really are."""
    if getattr(loaded, "peft_config", None):
        raise ValueError(
            "the model has a peft adapter; pass its base, "
            "and then call add_adapter or load_adapter on the result"
        )
    if isinstance(loaded, torch.nn.Module):
        refuse_quantized_model(loaded)
    classes = [kind.__name__ for kind in type(loaded).__mro__]
    for ending, head in HEADS.items():
        if hasattr(loaded, "config") and any(name.endswith(ending) for name in classes):
            config = load_config(loaded.config)
            head.choose(config)
            return config
    lm_head = loaded.get_output_embeddings() if hasattr(loaded, "get_output_embeddings") else None
    if lm_head is None:
        raise TypeError(
            f"a {type(loaded).__name__} is not a transformers model with a language-model head "
            "or a score head"
        )
    config = load_config(loaded.config)
    config.tie_word_embeddings = lm_head.weight is loaded.get_input_embeddings().weight
    if config.architectures:  # They are those of its files, which may have had another head.
        config.architectures = [n for n in config.architectures if not n.endswith(tuple(HEADS))]
    return config


def _freeze_like(model: Model, loaded: Any) -> None:
    trainable = {
        text_name(name): parameter.requires_grad
        for name, parameter in loaded.named_parameters(remove_duplicate=False)
    }
    for parameter, placement in placements(model).items():
        flags = {piece.name: trainable[piece.name] for piece in placement.pieces}
        if len(set(flags.values())) > 1:
            raise ValueError(
                f"{' and '.join(flags)} are one parameter here; freeze all of them or none"
            )
        parameter.requires_grad_(all(flags.values()) and not nf4_shard_of(parameter))
