"""The tensors of a checkpoint that we do not train, and that exports and checkpoints carry on.

They are a vision tower, its projector, and multi-token prediction; see ../multimodal.py.
"""

import tempfile
import threading
import weakref
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any, Self

import torch
from torch import Tensor

from ...folders import cache_folder
from ...sharding.all_ranks import ModelPeers, run_on_first
from ...sharding.ranks import Ranks
from .tensor_files import ExportRecord, LazyTensor, TensorReader, bytes_of, write_weights

CARRIED = "carried.safetensors"  # in a checkpoint


class CarriedTensors:
    """A copy of some tensors on the disk, which lasts whatever becomes of their source.

    The copy is a file with no name in the cache folder, so it goes when the process does. Only the
    model's first rank has one, since it alone writes. One tensor is in memory at a time.

    State:
        meta_tensors  Their names, shapes and types. Every rank has these.
    """

    def __init__(self, meta_tensors: Mapping[str, Tensor] | None = None) -> None:
        self.meta_tensors = dict(meta_tensors or {})
        self._file: IO[bytes] | None = None
        self._starts: dict[str, int] = {}
        self._lock = threading.Lock()  # A checkpoint's thread may read while an export does.

    @classmethod
    def copy_of(cls, tensors: Mapping[str, Tensor | LazyTensor], ranks: Ranks | None) -> Self:
        """Copies the tensors. Every rank calls it, or with no `ranks`, one process."""
        carried = cls(
            {
                name: torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
                for name, tensor in tensors.items()
            }
        )
        if tensors and ranks is None:
            carried._fill(tensors)
        elif tensors and ranks is not None:
            run_on_first(ModelPeers(ranks), lambda: carried._fill(tensors))
        return carried

    @classmethod
    def read(cls, path: Path, ranks: Ranks | None) -> Self:
        """Copies the tensors of a file that `write` has made."""
        return cls.copy_of(TensorReader().contents(path), ranks)

    def __bool__(self) -> bool:
        return bool(self.meta_tensors)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self  # It never changes.

    def tensor(self, name: str) -> Tensor:
        """Reads one of them onto the host. Only the first rank can."""
        assert self._file is not None
        tensor = torch.empty_like(self.meta_tensors[name], device="cpu")
        with self._lock:
            self._file.seek(self._starts[name])
            count = self._file.readinto(bytes_of(tensor))  # type: ignore[attr-defined]
        if count != tensor.nbytes:
            raise OSError(f"the copy of {name} in {cache_folder()} has been cut short")
        return tensor

    def write(self, path: Path) -> None:
        tensors: Iterator[tuple[str, Tensor]] = (
            (name, self.tensor(name)) for name in self.meta_tensors
        )
        write_weights({path: self.meta_tensors}, tensors, ExportRecord(config=""))

    def _fill(self, tensors: Mapping[str, Tensor | LazyTensor]) -> None:
        folder = cache_folder()
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
            weakref.finalize(self, self._file.close)
            for name, tensor in tensors.items():
                self._starts[name] = self._file.tell()
                self._file.write(bytes_of(tensor[...]))
            self._file.flush()
        except OSError as error:
            size = sum(tensor.nbytes for tensor in self.meta_tensors.values())
            raise OSError(
                f"cannot copy the checkpoint's {size / 2**20:,.0f} MiB of untrained weights, such "
                f"as {next(iter(tensors))}, to {folder}: {error}; "
                "free some space, or set DOMINO_TRITON_CACHE"
            ) from None
