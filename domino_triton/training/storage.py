"""Our files behind torch.distributed.checkpoint, which plans the writes and the resharding.

Its own file reader unpickles, and a DTensor cannot describe uneven or fused shards, so both ends are ours.
"""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from torch.distributed.checkpoint import metadata as dcp
from torch.distributed.checkpoint.planner import (
    LoadPlan,
    SavePlan,
    TensorWriteData,
    WriteItem,
    WriteItemType,
)
from torch.distributed.checkpoint.storage import StorageReader, StorageWriter, WriteResult
from torch.futures import Future

from ..models.replacing import sync_to_disk
from ..models.tensor_files import Files
from ..sharding.placement import Box, slices_at
from .manifest import MANIFEST, Manifest, block_key, checksum


class Blocks(Tensor):
    """This rank's boxes of one whole tensor."""

    boxes: dict[tuple[int, ...], Box]

    @staticmethod
    def __new__(cls, boxes: list[Box]) -> "Blocks":
        self = Tensor._make_wrapper_subclass(
            cls, boxes[0].shape, dtype=boxes[0].values.dtype, device=torch.device("cpu")
        )
        self.boxes = {box.offsets: box for box in boxes}
        return self

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise NotImplementedError(f"{func} on a checkpoint's blocks")

    def __create_chunk_list__(self) -> list[dcp.ChunkStorageMetadata]:
        return [
            dcp.ChunkStorageMetadata(torch.Size(at), box.values.shape)
            for at, box in self.boxes.items()
        ]

    def __create_write_items__(self, name: str, value: Any) -> list[WriteItem]:
        properties = dcp.TensorProperties(self.dtype)
        return [
            WriteItem(
                dcp.MetadataIndex(name, c.offsets),
                WriteItemType.SHARD,
                tensor_data=TensorWriteData(c, properties, self.shape),
            )
            for c in self.__create_chunk_list__()
        ]

    def __get_tensor_shard__(self, index: dcp.MetadataIndex) -> Tensor:
        return self.boxes[tuple(index.offset or ())].values


def as_state_dict(boxes: Iterable[Box]) -> dict[str, Any]:
    by_name: dict[str, list[Box]] = {}
    for box in boxes:
        by_name.setdefault(box.name, []).append(box)
    return {name: Blocks(parts) for name, parts in by_name.items()}


def _finished(value: Any) -> Future:
    future: Future = Future()
    future.set_result(value)
    return future


class _OneFolder:
    """The steps of torch's storage interface that a plain folder has no use for."""

    def reset(self, checkpoint_id: Any = None) -> None: ...

    def prepare_local_plan(self, plan: Any) -> Any:
        return plan

    def prepare_global_plan(self, plans: Any) -> Any:
        return plans

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return False


class Writer(_OneFolder, StorageWriter):
    """Writes into `staging`, which the first rank renames to `folder` once every file is on the disk."""

    def __init__(
        self,
        staging: Path,
        folder: Path,
        rank: int,
        state: dict[str, Any],
        files: Mapping[str, bytes],
    ) -> None:
        self.staging, self.folder, self.rank, self.state, self.files = (
            staging,
            folder,
            rank,
            state,
            files,
        )

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        self.staging.mkdir(parents=True, exist_ok=True)

    def write_data(self, plan: SavePlan, planner: Any) -> Future:
        path = self.staging / f"rank-{self.rank:05}.safetensors"
        save_file(
            {
                block_key(i.index.fqn, i.index.offset or ()): planner.resolve_data(i)
                for i in plan.items
            },
            path,
        )
        sync_to_disk(path)
        written = path.name, checksum(path)
        return _finished([WriteResult(item.index, 0, written) for item in plan.items])

    def finish(self, metadata: dcp.Metadata, results: list[list[WriteResult]]) -> None:
        homes = {
            (r.index.fqn, tuple(r.index.offset or ())): r.storage_data
            for each in results
            for r in each
        }
        checksums, tensors = dict(homes.values()), {}
        for name, entry in metadata.state_dict_metadata.items():
            assert isinstance(entry, dcp.TensorStorageMetadata)
            blocks = [
                {"file": homes[name, tuple(c.offsets)][0], "offsets": c.offsets, "sizes": c.sizes}
                for c in entry.chunks
            ]
            tensors[name] = {
                "shape": entry.size,
                "dtype": str(entry.properties.dtype).removeprefix("torch."),
                "blocks": blocks,
            }
        if unseen := [name for name in checksums if not (self.staging / name).is_file()]:
            raise OSError(
                f"the first rank cannot see {unseen[0]}; checkpoints need a folder that all machines share"
            )
        for name, data in self.files.items():
            checksums[name] = checksum(self._put(name, data))
        self._put(MANIFEST, Manifest(self.folder, tensors, checksums, self.state).to_bytes())
        sync_to_disk(self.staging)
        self.staging.rename(self.folder)
        sync_to_disk(self.folder.parent)

    def _put(self, name: str, data: bytes) -> Path:
        path = self.staging / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(data)
        sync_to_disk(path)
        sync_to_disk(path.parent)
        return path


class Reader(_OneFolder, StorageReader):
    def __init__(self, manifest: Manifest) -> None:
        self.manifest = manifest

    def set_up_storage_reader(
        self, metadata: dcp.Metadata, is_coordinator: bool, *args: Any, **kwargs: Any
    ) -> None: ...

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        def described(name: str, entry: dict[str, Any]) -> dcp.TensorStorageMetadata:
            chunks = [
                dcp.ChunkStorageMetadata(torch.Size(b["offsets"]), torch.Size(b["sizes"]))
                for b in entry["blocks"]
            ]
            return dcp.TensorStorageMetadata(
                dcp.TensorProperties(self.manifest.dtype(name)), torch.Size(entry["shape"]), chunks
            )

        return dcp.Metadata(
            {name: described(name, entry) for name, entry in self.manifest.tensors.items()}
        )

    def read_data(self, plan: LoadPlan, planner: Any) -> Future:
        manifest = self.manifest
        homes = {
            block_key(name, b["offsets"]): b["file"]
            for name, entry in manifest.tensors.items()
            for b in entry["blocks"]
        }
        files = Files()
        for item in plan.items:
            key = block_key(item.storage_index.fqn, item.storage_index.offset or ())
            index = slices_at(item.storage_offsets, item.lengths)
            planner.resolve_tensor(item).copy_(files.read(manifest.folder / homes[key], key, index))
        return _finished(None)
