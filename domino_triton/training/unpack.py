"""Turns a checkpoint into a Hugging Face folder, in one process."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..models.adapter import ORIGINAL
from ..models.configs import config_from_settings
from ..models.export import write_folder
from ..models.families import family_of
from ..models.family import Family
from ..models.hub import COMPANIONS
from ..models.lora_settings import LoraSettings
from ..models.multimodal import name_in_base
from .manifest import Manifest
from .slots import WEIGHT


def _entries(manifest: Manifest) -> list[str]:
    return [e for e in sorted(manifest.tensors) if e.startswith(WEIGHT) and ORIGINAL not in e and ".lora_" not in e]


def _weights(manifest: Manifest, config: Any, family: Family) -> Iterator[tuple[str, Tensor]]:
    """With any adapter merged in."""
    adapter = manifest.state.get("adapter") and LoraSettings.of(manifest.state["adapter"])
    for entry in _entries(manifest):
        name, tensor, module = entry.removeprefix(WEIGHT), manifest.whole(entry), entry.removesuffix(".weight")
        if adapter and f"{module}.lora_A.weight" in manifest.tensors:
            a, b = (manifest.whole(f"{module}.lora_{factor}.weight").float() for factor in "AB")
            change = b @ a * adapter.scale_of(name_in_base(config, module.removeprefix(WEIGHT)))
            tensor = tensor + (change.T if family.transposed else change)
        yield name, tensor


def export_checkpoint(source: Path, folder: Path, dtype: torch.dtype) -> Path:
    """`source` is a run's folder, a folder of saves, or one save. Returns the save that was used."""
    if folder.exists() and any(folder.iterdir()):
        raise ValueError(f"{folder} is not empty; export to a new folder")
    manifest = Manifest.read(source / "checkpoints" if (source / "checkpoints").is_dir() else source)
    if not manifest.state.get("config"):
        raise ValueError(f"{manifest.folder} is of a model of your own, which has no Hugging Face form")
    if not manifest.state.get("frozen", True):
        raise ValueError(f"{manifest.folder} has no frozen weights; load it into its model, and call save_pretrained")
    manifest.verify()
    family = family_of(config := config_from_settings(manifest.state["config"]))
    config.tie_word_embeddings = f"{WEIGHT}{family.names['head']}.weight" not in manifest.tensors
    tensors = ((name, tensor.to(dtype)) for name, tensor in _weights(manifest, config, family))
    companions = {name: (manifest.folder / name).read_bytes() for name in COMPANIONS if name in manifest.files}
    shapes = {entry.removeprefix(WEIGHT): manifest.tensors[entry]["shape"] for entry in _entries(manifest)}
    outline = [(name, torch.empty(shape, dtype=dtype, device="meta")) for name, shape in shapes.items()]
    write_folder(folder, config, tensors, companions, outline)
    return manifest.folder
