"""Writes a Hugging Face folder that transformers 4 and 5 both read."""

import json
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from .families import family_of
from .hub import WEIGHTS

FORMAT_VERSION = 1
VERSION_KEY = "domino_triton_version"  # in the metadata of each weights file
FILE_BYTES = 5 * 10**9


def _settings(config: Any, dtype: str) -> dict[str, Any]:
    settings = config.to_dict() | {
        "architectures": [family_of(config).architecture],
        "dtype": dtype,
        "torch_dtype": dtype,
    }
    settings.pop("_name_or_path", None)
    if rope := settings.get("rope_parameters"):  # Version 4 ignores this key, and would take a theta of 10000.
        scaling = None if rope.get("rope_type", "default") == "default" else rope
        settings |= {"rope_theta": rope["rope_theta"], "rope_scaling": scaling}
    return settings


def _in_files(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    """Only one file's worth is in memory at a time."""
    held: dict[str, Tensor] = {}
    for name, tensor in tensors:
        if held and sum(t.nbytes for t in held.values()) + tensor.nbytes > FILE_BYTES:
            yield held
            held = {}
        held[name] = tensor.cpu().contiguous()
    yield held


def write_folder(
    folder: Path, config: Any, tensors: Iterable[tuple[str, Tensor]], companions: Mapping[str, bytes]
) -> None:
    """An earlier export in the folder stays whole until every new file is written."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder, prefix=".writing-") as name:
        staging, contents, size = Path(name), [], 0
        for number, held in enumerate(_in_files(tensors)):
            try:
                save_file(held, staging / str(number), {"format": "pt", VERSION_KEY: str(FORMAT_VERSION)})
            except SafetensorError as error:
                raise OSError(f"cannot write {folder}: {error}") from None
            contents.append(list(held))
            size += sum(tensor.nbytes for tensor in held.values())
            dtype = str(next(iter(held.values())).dtype).removeprefix("torch.")
        count = len(contents)
        files = [f"model-{n + 1:05}-of-{count:05}.safetensors" for n in range(count)] if count > 1 else [WEIGHTS[0]]
        small = {**companions, "config.json": json.dumps(_settings(config, dtype), indent=2, sort_keys=True).encode()}
        if count > 1:
            homes = {tensor: file for file, names in zip(files, contents, strict=True) for tensor in names}
            small[WEIGHTS[1]] = json.dumps({"metadata": {"total_size": size}, "weight_map": homes}, indent=2).encode()
        for file, data in small.items():
            (staging / file).write_bytes(data)
        for number, file in enumerate(files):
            (staging / str(number)).rename(staging / file).chmod((staging / "config.json").stat().st_mode)
        outdated = [path for pattern in WEIGHTS for path in folder.glob(pattern) if not (staging / path.name).exists()]
        for path in staging.iterdir():
            os.replace(path, folder / path.name)
        for path in outdated:
            path.unlink()
