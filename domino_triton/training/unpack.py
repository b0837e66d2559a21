"""Turns a checkpoint into a Hugging Face folder, in one process."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..models.adapter import ORIGINAL
from ..models.configs import config_from_settings
from ..models.export import write_folder
from ..models.family import Family
from ..models.heads import model_class
from ..models.lora_settings import LoraSettings
from ..models.model_folder import Contents, Origin
from ..models.multimodal import name_in_base
from ..models.replacing import recover, recover_for_reading
from ..models.trainable_tokens import TOKEN_ROWS
from .manifest import MANIFEST, Manifest, checksum
from .slots import WEIGHT


def _entries(manifest: Manifest, family: Family) -> dict[str, str]:
    """Each weight of the export, with the checkpoint's entry that it starts from."""
    entries = {
        entry.removeprefix(WEIGHT): entry
        for entry in sorted(manifest.tensors)
        if entry.startswith(WEIGHT)
        and not any(part in entry for part in (ORIGINAL, ".lora_", TOKEN_ROWS))
    }
    head = family.names["head"]
    if (
        WEIGHT + head + TOKEN_ROWS in manifest.tensors
    ):  # A tied head with trained rows of its own is tied no longer.
        entries.setdefault(f"{head}.weight", entries[f"{family.names['embedding']}.weight"])
    return entries


def _token_ids(adapter: LoraSettings, config: Any, family: Family) -> dict[str, list[int]]:
    """The trainable tokens, by module."""
    modules = {role: name_in_base(config, family.names[role]) for role in ("embedding", "head")}
    return {family.names[role]: ids for role, ids in adapter.token_ids(modules).items()}


def _weights(manifest: Manifest, config: Any, family: Family) -> Iterator[tuple[str, Tensor]]:
    """With any adapter merged in."""
    adapter = manifest.state.get("adapter") and LoraSettings.of(manifest.state["adapter"])
    for name, entry in _entries(manifest, family).items():
        tensor = manifest.whole(entry)
        module = name.removesuffix(".weight")
        if adapter and f"{WEIGHT}{module}.lora_A.weight" in manifest.tensors:
            a, b = (
                manifest.whole(f"{WEIGHT}{module}.lora_{factor}.weight").float() for factor in "AB"
            )
            change = b @ a * adapter.scale_of(name_in_base(config, module))
            tensor = tensor + (change.T if family.transposed else change)
        if adapter and WEIGHT + module + TOKEN_ROWS in manifest.tensors:
            ids = torch.tensor(_token_ids(adapter, config, family)[module])
            tensor = tensor.float().index_copy(
                0, ids, manifest.whole(WEIGHT + module + TOKEN_ROWS).float()
            )
        yield name, tensor


def _exported_from(folder: Path) -> list[str | None] | None:
    """The checkpoint of each export in the folder. None if the folder is new or empty."""
    recover(folder)
    if not folder.is_dir() or all(path.name == "lost+found" for path in folder.iterdir()):
        return None
    return [record.checkpoint for record in Contents.of(folder).records()]


def export_checkpoint(source: Path, folder: Path, dtype: torch.dtype) -> Path:
    """`source` is a run's folder, a folder of saves, or one save. Returns the save that was used."""
    earlier = _exported_from(folder)
    not_empty = ValueError(f"{folder} is not empty; export to a new folder")
    if earlier is not None and not any(earlier):
        raise not_empty
    recover_for_reading(source)
    manifest = Manifest.read(
        source / "checkpoints" if (source / "checkpoints").is_dir() else source
    )
    checkpoint = f"{checksum(manifest.folder / MANIFEST):08x}"
    if earlier not in (
        None,
        [checkpoint],
    ):  # The same export is made again, in case the first was killed at its end.
        raise not_empty
    if not manifest.state.get("config"):
        raise ValueError(
            f"{manifest.folder} is of a model of your own, which has no Hugging Face form"
        )
    if not manifest.state.get("frozen", True):
        raise ValueError(
            f"{manifest.folder} has no frozen weights; load it into its model, and call save_pretrained"
        )
    manifest.verify()
    config = config_from_settings(manifest.state["config"])
    family = model_class(config).family_of(config)
    entries = _entries(manifest, family)
    tensors = ((name, tensor.to(dtype)) for name, tensor in _weights(manifest, config, family))
    shapes = {name: manifest.tensors[entry]["shape"] for name, entry in entries.items()}
    outline = [
        (name, torch.empty(shape, dtype=dtype, device="meta")) for name, shape in shapes.items()
    ]
    write_folder(
        folder,
        family,
        config,
        tensors,
        Origin(tokenizer_files=manifest.tokenizer_files(), checkpoint=checkpoint),
        outline,
    )
    return manifest.folder
