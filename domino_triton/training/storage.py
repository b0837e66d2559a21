"""Our files behind torch.distributed.checkpoint, which plans the writes and the resharding.

Its own file reader unpickles, and a DTensor cannot describe uneven or fused shards, so both ends
are ours.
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

from ..models.files.carried import CARRIED, CarriedTensors
from ..models.files.replacing import sync_to_disk
from ..models.files.tensor_files import TensorReader
from ..sharding.placement import Box, slices_at
from .manifest import MANIFEST, Manifest, block_key, checksum


class BoxedTensor(Tensor):
    """This rank's boxes of one full tensor, with the methods by which torch plans around shards."""

    boxes: dict[tuple[int, ...], Box]  # by their offsets

    @staticmethod
    def __new__(cls, boxes: list[Box]) -> "BoxedTensor":
        self = Tensor._make_wrapper_subclass(
            cls,
            boxes[0].shape,
            dtype=boxes[0].values.dtype,
            device=torch.device("cpu"),
        )
        self.boxes = {box.offsets: box for box in boxes}
        return self

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls,
        func: Any,
        types: Any,
        args: Any = (),
        kwargs: Any = None,
    ) -> Any:
        raise NotImplementedError(f"{func} on a checkpoint's blocks")

    def __create_chunk_list__(self) -> list[dcp.ChunkStorageMetadata]:
        return [
            dcp.ChunkStorageMetadata(torch.Size(offsets), box.values.shape)
            for offsets, box in self.boxes.items()
        ]

    def __create_write_items__(self, name: str, value: Any) -> list[WriteItem]:
        properties = dcp.TensorProperties(self.dtype)
        return [
            WriteItem(
                dcp.MetadataIndex(name, block.offsets),
                WriteItemType.SHARD,
                tensor_data=TensorWriteData(block, properties, self.shape),
            )
            for block in self.__create_chunk_list__()
        ]

    def __get_tensor_shard__(self, index: dcp.MetadataIndex) -> Tensor:
        return self.boxes[tuple(index.offset or ())].values


def as_state_dict(boxes: Iterable[Box]) -> dict[str, Any]:
    by_name: dict[str, list[Box]] = {}
    for box in boxes:
        by_name.setdefault(box.name, []).append(box)
    return {name: BoxedTensor(parts) for name, parts in by_name.items()}


def _key_of(index: dcp.MetadataIndex) -> str:
    return block_key(index.fqn, index.offset or ())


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


class CheckpointWriter(_OneFolder, StorageWriter):
    """Writes one save, in two steps.

    1. `write_data`: every rank writes one file into `staging`, a hidden folder beside `folder`.
    2. `finish`: the first rank adds `files`, `carried` and the manifest, and renames `staging` to
       `folder`.
    """

    def __init__(
        self,
        folder: Path,
        rank: int,
        state: dict[str, Any],
        files: Mapping[str, bytes],
        carried: CarriedTensors | None = None,
    ) -> None:
        self.folder = folder
        self.staging = folder.with_name(f".{folder.name}")
        self.rank = rank
        self.state = state
        self.files = files
        self.carried = carried

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        self.staging.mkdir(parents=True, exist_ok=True)

    def write_data(self, plan: SavePlan, planner: Any) -> Future:
        path = self.staging / f"rank-{self.rank:05}.safetensors"
        save_file({_key_of(item.index): planner.resolve_data(item) for item in plan.items}, path)
        sync_to_disk(path)
        written = (path.name, checksum(path))
        return _finished([WriteResult(item.index, 0, written) for item in plan.items])

    def finish(self, metadata: dcp.Metadata, results: list[list[WriteResult]]) -> None:
        file_of_block = {}
        checksums = {}
        for results_of_rank in results:
            for result in results_of_rank:
                file, file_checksum = result.storage_data
                file_of_block[_key_of(result.index)] = file
                checksums[file] = file_checksum
        for file in checksums:
            if not (self.staging / file).is_file():
                raise OSError(
                    f"the first rank cannot see {file}; "
                    "checkpoints need a folder that all machines share"
                )

        tensors = {
            name: _manifest_entry(name, entry, file_of_block)
            for name, entry in metadata.state_dict_metadata.items()
        }
        for name, data in self.files.items():
            checksums[name] = checksum(self._put(name, data))
        if self.carried:
            self.carried.write(self.staging / CARRIED)
            sync_to_disk(self.staging / CARRIED)
            checksums[CARRIED] = checksum(self.staging / CARRIED)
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


def _manifest_entry(name: str, entry: Any, file_of_block: Mapping[str, str]) -> dict[str, Any]:
    assert isinstance(entry, dcp.TensorStorageMetadata)
    blocks = [
        {
            "file": file_of_block[block_key(name, block.offsets)],
            "offsets": block.offsets,
            "sizes": block.sizes,
        }
        for block in entry.chunks
    ]
    dtype = str(entry.properties.dtype).removeprefix("torch.")
    return {"shape": entry.size, "dtype": dtype, "blocks": blocks}


class CheckpointReader(_OneFolder, StorageReader):
    """Reads the parts of a save's blocks that torch asks for."""

    def __init__(self, manifest: Manifest) -> None:
        self.manifest = manifest

    def set_up_storage_reader(self, *args: Any, **kwargs: Any) -> None: ...

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        described: dict[str, Any] = {}
        for name, entry in self.manifest.tensors.items():
            blocks = [
                dcp.ChunkStorageMetadata(torch.Size(block["offsets"]), torch.Size(block["sizes"]))
                for block in entry["blocks"]
            ]
            properties = dcp.TensorProperties(self.manifest.dtype(name))
            shape = torch.Size(entry["shape"])
            described[name] = dcp.TensorStorageMetadata(properties, shape, blocks)
        return dcp.Metadata(described)

    def read_data(self, plan: LoadPlan, planner: Any) -> Future:
        path_of_block = {
            block_key(name, block["offsets"]): self.manifest.folder / block["file"]
            for name, entry in self.manifest.tensors.items()
            for block in entry["blocks"]
        }
        reader = TensorReader()
        for item in plan.items:
            key = _key_of(item.storage_index)
            index = slices_at(item.storage_offsets, item.lengths)
            planner.resolve_tensor(item).copy_(reader.read(path_of_block[key], key, index))
        return _finished(None)
