"""Turns a checkpoint into a Hugging Face folder, in one process."""

from pathlib import Path

import torch

from ..models.configs import config_from_settings
from ..models.export import write_folder
from ..models.hub import COMPANIONS
from .manifest import Manifest
from .slots import WEIGHT


def export_checkpoint(source: Path, folder: Path, dtype: torch.dtype) -> Path:
    """`source` is a run's folder, a folder of saves, or one save. Returns the save that was used."""
    manifest = Manifest.read(source / "checkpoints" if (source / "checkpoints").is_dir() else source)
    if not manifest.state.get("config"):
        raise ValueError(f"{manifest.folder} is of a model of your own, which has no Hugging Face form")
    manifest.verify()
    names = [name for name in manifest.tensors if name.startswith(WEIGHT)]
    tensors = ((name.removeprefix(WEIGHT), manifest.whole(name).to(dtype)) for name in sorted(names))
    companions = {name: (manifest.folder / name).read_bytes() for name in COMPANIONS if name in manifest.files}
    write_folder(folder, config_from_settings(manifest.state["config"]), tensors, companions)
    return manifest.folder
