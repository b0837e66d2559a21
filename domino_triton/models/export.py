"""Writes a Hugging Face folder that transformers 4 and 5 both read."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from .family import Family
from .hub import WEIGHTS
from .model_folder import Origin, replace_model
from .readings import has_rope_by_layer
from .stored import as_stored

FILE_BYTES = 5 * 10**9


def _rope_for_version_4(rope: dict[str, Any], model_type: str) -> dict[str, Any]:
    """It ignores `rope_parameters`, and would take its own default theta."""
    settings = {}
    if has_rope_by_layer(rope):
        rope, local = rope["full_attention"], rope["sliding_attention"]["rope_theta"]
        settings = {"rope_local_base_freq": local} if model_type == "gemma3_text" else {}
    scaling = None if rope.get("rope_type", "default") == "default" else rope
    if (
        scaling and model_type == "phi3"
    ):  # It refuses any but three keys, and has a place outside for most others.
        outside = (
            "rope_type",
            "rope_theta",
            "partial_rotary_factor",
            "original_max_position_embeddings",
        )
        scaling = {name: value for name, value in rope.items() if name not in outside} | {
            "type": "longrope"
        }
    shared = {name: rope[name] for name in ("rope_theta", "partial_rotary_factor") if name in rope}
    return settings | shared | {"rope_scaling": scaling}


def _settings(family: Family, config: Any, dtype: str) -> dict[str, Any]:
    settings = config.to_dict() | {
        "architectures": [family.architecture],
        "dtype": dtype,
        "torch_dtype": dtype,
    }
    settings.pop("_name_or_path", None)
    if rope := settings.get("rope_parameters"):
        settings |= _rope_for_version_4(rope, config.model_type)
    if config.model_type == "qwen3_moe":  # Version 5 stores it under another name.
        settings["num_experts"] = config.num_experts
    return settings


def _loadable(auto_map: dict[str, Any], tokenizer_files: Mapping[str, bytes]) -> dict[str, Any]:
    """Without the classes whose modules the export lacks, as that of a model from `from_transformers` does."""
    return {
        auto: name
        for auto, name in auto_map.items()
        if not isinstance(name, str)
        or "--" in name
        or f"{name.partition('.')[0]}.py" in tokenizer_files
    }


def _in_files(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    held, size = dict[str, Tensor](), 0
    for name, tensor in tensors:
        if held and size + tensor.nbytes > FILE_BYTES:
            yield held
            held, size = {}, 0
        held[name], size = tensor, size + tensor.nbytes
    yield held


def write_folder(
    folder: Path,
    family: Family,
    config: Any,
    tensors: Iterable[tuple[str, Tensor]],
    origin: Origin,
    outline: Iterable[tuple[str, Tensor]],
) -> None:
    """Writes an export, with one tensor in memory at a time. `outline` has the same ones, on the meta device."""
    contents = list(_in_files(as_stored(family, outline)))
    every = {name: tensor for held in contents for name, tensor in held.items()}
    settings = _settings(
        family, config, str(next(iter(every.values())).dtype).removeprefix("torch.")
    )
    if family.vocabulary_head:
        settings["tie_word_embeddings"] = f"{family.names['head']}.weight" not in every
    if isinstance(settings.get("auto_map"), dict):
        settings["auto_map"] = _loadable(settings["auto_map"], origin.tokenizer_files)
    files = {WEIGHTS[0]: contents[0]}
    index = None
    if len(contents) > 1:
        files = {
            f"model-{n:05}-of-{len(contents):05}.safetensors": held
            for n, held in enumerate(contents, 1)
        }
        index = {
            "metadata": {"total_size": sum(tensor.nbytes for tensor in every.values())},
            "weight_map": {name: file for file, held in files.items() for name in held},
        }
    replace_model(
        folder,
        origin,
        settings=settings,
        files=files,
        tensors=as_stored(family, tensors),
        index=index,
    )
