"""Writes a Hugging Face folder that transformers 4 and 5 both read."""

import itertools
import warnings
from collections.abc import Collection, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from .configs import PUBLISHED_TYPE
from .family import Family
from .files.hub import WEIGHTS
from .files.kimi_tokenizer import is_kimis
from .files.model_folder import Origin, replace_model
from .layer_lists import with_published_heads
from .multimodal import (
    WHOLE_CONFIG,
    WholeModel,
    is_in_tower,
    whole_model_of,
    whole_settings,
    with_mtp_count,
)
from .quantized import expanded_settings, is_nested_config
from .readings import has_rope_by_layer
from .weight_files import as_stored, as_stored_in_whole

FILE_BYTES = 5 * 10**9
# In transformers 4, Phi-3's `rope_scaling` has three keys. Most of the others stand outside it.
_NOT_IN_PHI3_SCALING = (
    "rope_type",
    "rope_theta",
    "partial_rotary_factor",
    "original_max_position_embeddings",
)
_ROPE_BY_LAYER_IN_VERSION_4 = ("gemma3_text", "olmo3")


def write_folder(
    folder: Path,
    family: Family,
    config: Any,
    tensors: Iterable[tuple[str, Tensor]],
    origin: Origin,
    meta_tensors: Iterable[tuple[str, Tensor]],
) -> None:
    """Writes an export, with one of `tensors` in memory at a time.

    `meta_tensors` are the same ones in the same order, on the meta device. The text model of a
    checkpoint that also sees images goes back into the whole model, beside the carried tensors.
    """
    own = dict(meta_tensors)
    embedding = own[f"{family.names['embedding']}.weight"]
    settings = _settings(family, config, str(embedding.dtype).removeprefix("torch."))
    if family.vocabulary_head:
        settings["tie_word_embeddings"] = f"{family.names['head']}.weight" not in own

    carried = origin.carried.meta_tensors
    settings = with_mtp_count(settings, carried)
    whole = _whole_to_write(family, config, carried)
    if whole is None:
        publish = partial(as_stored, family)
        carried = {name: tensor for name, tensor in carried.items() if not is_in_tower(name)}
        settings.pop(WHOLE_CONFIG, None)
    else:
        publish = partial(as_stored_in_whole, whole)
        classifier = None if family.vocabulary_head else whole.classifier
        settings = whole_settings(settings, classifier or whole.architecture, bool(classifier))
    stored = dict(publish(own.items()))
    shared_names = stored.keys() & carried.keys()
    if shared_names:
        raise ValueError(
            f"the attached {min(shared_names)} has the name of a tensor that came with the model; "
            "give its module another name"
        )
    stored |= carried
    carried_tensors = ((name, origin.carried.tensor(name)) for name in carried)
    settings = _with_loadable_classes(settings, origin.tokenizer_files)
    settings = _with_published_type(settings, origin.tokenizer_files)

    files = _split_into_files(stored)
    index = None
    if len(files) > 1:
        index = {
            "metadata": {"total_size": sum(tensor.nbytes for tensor in stored.values())},
            "weight_map": {name: file for file, held in files.items() for name in held},
        }
    replace_model(
        folder,
        origin,
        settings=settings,
        files=files,
        tensors=itertools.chain(publish(tensors), carried_tensors),
        index=index,
    )


def _whole_to_write(family: Family, config: Any, carried: Collection[str]) -> WholeModel | None:
    """Returns the whole model that the export is to be, and warns if it will lack a tower."""
    whole = whole_model_of(config)
    has_tower = any(map(is_in_tower, carried))
    if whole is None and not has_tower:  # It is an ordinary text model.
        return None

    written = None
    if whole is None:
        reason = "the model's config does not describe one"
    elif not hasattr(config, WHOLE_CONFIG):
        reason = "an earlier release saved its checkpoint; resume the run for a step to get it back"
    elif not has_tower:
        reason = "the config, files or checkpoint that it came from had none"
        written = None if whole.has_text_class else whole
    elif not family.vocabulary_head and whole.classifier is None:
        reason = f"transformers' {whole.architecture} has no counterpart with a score head"
    else:
        return whole
    warnings.warn(
        f"the export is a {(written or family).architecture} with no vision tower, since {reason}",
        stacklevel=1,
    )
    return written


def check_attached_names(family: Family, names: Collection[str]) -> None:
    """Refuses a name that transformers would complete, with the base's prefix, to another."""
    for name in names:
        if family.base + name in names:
            raise ValueError(
                f"transformers would load the attached {name} into {family.base}{name}; "
                "give its module another name"
            )


def _split_into_files(tensors: Mapping[str, Tensor]) -> dict[str, dict[str, Tensor]]:
    groups: list[dict[str, Tensor]] = [{}]
    size = 0
    for name, tensor in tensors.items():
        if groups[-1] and size + tensor.nbytes > FILE_BYTES:
            groups.append({})
            size = 0
        groups[-1][name] = tensor
        size += tensor.nbytes
    if len(groups) == 1:
        return {WEIGHTS[0]: groups[0]}
    return {
        f"model-{number:05}-of-{len(groups):05}.safetensors": group
        for number, group in enumerate(groups, 1)
    }


def _settings(family: Family, config: Any, dtype: str) -> dict[str, Any]:
    settings = expanded_settings(config.to_dict())
    settings |= {
        "architectures": [family.architecture],
        "dtype": dtype,
        "torch_dtype": dtype,
    }
    settings.pop("_name_or_path", None)
    if settings.get("rope_parameters"):
        settings |= _rope_for_version_4(settings["rope_parameters"], config.model_type)
    if config.model_type in ("qwen3_moe", "qwen3_vl_moe_text"):  # Version 5 has another name.
        settings["num_experts"] = config.num_experts
    return with_published_heads(settings) if family.per_layer else settings


def _with_published_type(settings: dict[str, Any], files: Mapping[str, bytes]) -> dict[str, Any]:
    """Gives Kimi K2 its own `model_type` again, by which servers choose the ids of tool calls.

    Only the folder's code knows that type. So it is for an export that has the code for its
    config, and that needs code for its tokenizer in any case.
    """
    others = {name: value for name, value in settings.items() if name != PUBLISHED_TYPE}
    has_code = "AutoConfig" in (settings.get("auto_map") or {}) and is_kimis(files)
    if PUBLISHED_TYPE in settings and has_code:
        return others | {"model_type": settings[PUBLISHED_TYPE]}
    return others


def _rope_for_version_4(rope: dict[str, Any], model_type: str) -> dict[str, Any]:
    """Returns the rope as transformers 4 spells it, which would else take its default theta."""
    settings = {}
    if has_rope_by_layer(rope):
        if model_type not in _ROPE_BY_LAYER_IN_VERSION_4:
            return {}  # Version 5 would take its `rope_scaling` for all of `rope_parameters`.
        if model_type == "gemma3_text":
            settings["rope_local_base_freq"] = rope["sliding_attention"]["rope_theta"]
        rope = rope["full_attention"]
    for name in "rope_theta", "partial_rotary_factor":
        if name in rope:
            settings[name] = rope[name]

    is_multimodal = any(name.startswith("mrope_") for name in rope)
    if rope.get("rope_type", "default") == "default" and not is_multimodal:
        settings["rope_scaling"] = None
    elif model_type == "phi3":
        kept = {name: value for name, value in rope.items() if name not in _NOT_IN_PHI3_SCALING}
        settings["rope_scaling"] = kept | {"type": "longrope"}
    else:
        settings["rope_scaling"] = rope
    return settings


def _with_loadable_classes(settings: dict[str, Any], files: Mapping[str, bytes]) -> dict[str, Any]:
    """Drops from each `auto_map` the code that the export lacks, as after `from_transformers`."""

    def is_missing(name: Any) -> bool:
        is_local = isinstance(name, str) and "--" not in name
        return is_local and f"{name.partition('.')[0]}.py" not in files

    kept = dict(settings)
    for key, value in settings.items():
        if key == "auto_map" and isinstance(value, dict):
            kept[key] = {auto: name for auto, name in value.items() if not is_missing(name)}
        elif is_nested_config(key, value):
            kept[key] = _with_loadable_classes(value, files)
    return kept
