"""Writes a Hugging Face folder that transformers 4 and 5 both read."""

import json
import os
import tempfile
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from ..folders import writing
from .families import family_of
from .hub import ADAPTER, WEIGHTS
from .readings import has_rope_by_layer
from .stored import as_stored
from .tensor_files import write_as_they_come

FORMAT_VERSION = 1
VERSION_KEY = "domino_triton_version"  # in the metadata of each weights file
FILE_BYTES = 5 * 10**9


def _rope_for_version_4(rope: dict[str, Any], model_type: str) -> dict[str, Any]:
    """It ignores `rope_parameters`, and would take its own default theta."""
    settings = {}
    if has_rope_by_layer(rope):
        rope, local = rope["full_attention"], rope["sliding_attention"]["rope_theta"]
        settings = {"rope_local_base_freq": local} if model_type == "gemma3_text" else {}
    scaling = None if rope.get("rope_type", "default") == "default" else rope
    if scaling and model_type == "phi3":  # It refuses any but three keys, and has a place outside for most others.
        outside = ("rope_type", "rope_theta", "partial_rotary_factor", "original_max_position_embeddings")
        scaling = {name: value for name, value in rope.items() if name not in outside} | {"type": "longrope"}
    shared = {name: rope[name] for name in ("rope_theta", "partial_rotary_factor") if name in rope}
    return settings | shared | {"rope_scaling": scaling}


def _settings(config: Any, dtype: str) -> dict[str, Any]:
    settings = config.to_dict() | {
        "architectures": [family_of(config).architecture],
        "dtype": dtype,
        "torch_dtype": dtype,
    }
    settings.pop("_name_or_path", None)
    if rope := settings.get("rope_parameters"):
        settings |= _rope_for_version_4(rope, config.model_type)
    if config.model_type == "qwen3_moe":  # Version 5 stores it under another name.
        settings["num_experts"] = config.num_experts
    return settings


def _in_files(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    held, size = dict[str, Tensor](), 0
    for name, tensor in tensors:
        if held and size + tensor.nbytes > FILE_BYTES:
            yield held
            held, size = {}, 0
        held[name], size = tensor, size + tensor.nbytes
    yield held


@contextmanager
def staging_in(folder: Path) -> Iterator[Path]:
    """An earlier export in the folder stays whole until every new file is written here."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder, prefix=".writing-") as name:
        yield Path(name)


def _metadata() -> dict[str, str]:
    return {"format": "pt", VERSION_KEY: str(FORMAT_VERSION)}


def write_tensors(tensors: dict[str, Tensor], path: Path) -> None:
    try:
        save_file(tensors, path, _metadata())
    except SafetensorError as error:
        raise OSError(f"cannot write {path.parent.parent}: {error}") from None


def publish(staging: Path, small: Mapping[str, bytes]) -> None:
    """Adds the small files, and moves all into place. safetensors would leave its own readable by their owner alone."""
    for file, data in small.items():
        (staging / file).parent.mkdir(exist_ok=True)
        (staging / file).write_bytes(data)
    mode = (staging / next(iter(small))).stat().st_mode
    for path in [path for path in staging.rglob("*") if path.is_file()]:
        path.chmod(mode)
        target = staging.parent / path.relative_to(staging)
        target.parent.mkdir(exist_ok=True)
        os.replace(path, target)


def write_folder(
    folder: Path,
    config: Any,
    tensors: Iterable[tuple[str, Tensor]],
    companions: Mapping[str, bytes],
    outline: Iterable[tuple[str, Tensor]],
) -> None:
    """One tensor is in memory at a time. `outline` has the same ones, on the meta device."""
    family = family_of(config)
    contents, stream = list(_in_files(as_stored(family, outline))), as_stored(family, tensors)
    count, every = len(contents), [tensor for held in contents for tensor in held.values()]
    files = [f"model-{n + 1:05}-of-{count:05}.safetensors" for n in range(count)] if count > 1 else [WEIGHTS[0]]
    settings = _settings(config, str(every[0].dtype).removeprefix("torch."))
    small = {**companions, "config.json": json.dumps(settings, indent=2, sort_keys=True).encode()}
    if count > 1:
        homes = {name: file for file, held in zip(files, contents, strict=True) for name in held}
        index = {"metadata": {"total_size": sum(tensor.nbytes for tensor in every)}, "weight_map": homes}
        small[WEIGHTS[1]] = json.dumps(index, indent=2).encode()
    with staging_in(folder) as staging, writing(folder):
        for file, held in zip(files, contents, strict=True):
            write_as_they_come(staging / file, held, stream, _metadata())
        outdated = [path for pattern in WEIGHTS for path in folder.glob(pattern) if path.name not in (*files, *small)]
        publish(staging, small)
        for path in outdated:
            path.unlink()
    if (folder / ADAPTER[0]).is_file():
        warnings.warn(f"{folder} also holds an adapter, which transformers will add to these weights", stacklevel=1)
