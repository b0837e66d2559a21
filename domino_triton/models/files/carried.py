"""The tensors of a checkpoint that we do not train, and that exports and checkpoints carry on.

They are a vision or audio tower, its projector, and multi-token prediction; see ../multimodal.py.
"""

import io
import tempfile
import threading
import warnings
import weakref
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any, Self

import torch
from torch import Tensor

from ...folders import cache_folder
from ...sharding.all_ranks import ModelPeers, run_on_first
from ...sharding.ranks import Ranks
from ..quantized import StoredTensor
from .tensor_files import ExportRecord, TensorReader, bytes_of, write_weights

CARRIED = "carried.safetensors"  # in a checkpoint


class CarriedTensors:
    """A copy of some tensors on the disk, which lasts whatever becomes of their source.

    The copy is a file with no name in the cache folder, so it goes when the process does. Only the
    model's first rank has one, since it alone writes. One tensor is in memory at a time.

    If that folder has no room, the first rank warns and keeps the copy in memory. It cannot raise,
    since a replica may load a model alone, and so has no way to tell the others.

    State:
        meta_tensors  Their names, shapes and types. Every rank has these.
    """

    def __init__(self, meta_tensors: Mapping[str, Tensor] | None = None) -> None:
        self.meta_tensors = dict(meta_tensors or {})
        self._file: IO[bytes] | None = None
        self._starts: dict[str, int] = {}
        self._lock = threading.Lock()  # A checkpoint's thread may read while an export does.

    @classmethod
    def copy_of(cls, tensors: Mapping[str, Tensor | StoredTensor], ranks: Ranks | None) -> Self:
        """Copies the tensors. A whole tp group calls it, or with no `ranks`, one process."""
        carried = cls(
            {
                name: torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
                for name, tensor in tensors.items()
            }
        )
        if not tensors:
            return carried
        if ranks is None:
            carried._fill(tensors)
        elif ranks.dp.rank == 0:
            run_on_first(ModelPeers(ranks, replicas=False), lambda: carried._fill(tensors))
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

    def _fill(self, tensors: Mapping[str, Tensor | StoredTensor]) -> None:
        folder = cache_folder()
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with ExitStack() as on_failure:
                file = on_failure.enter_context(tempfile.TemporaryFile(dir=folder))
                self._copy_into(file, tensors)
                weakref.finalize(self, on_failure.pop_all().close)
        except OSError as error:
            size = sum(tensor.nbytes for tensor in self.meta_tensors.values())
            warnings.warn(
                f"the checkpoint's {size / 2**20:,.0f} MiB of untrained weights, such as "
                f"{next(iter(tensors))}, stay in the host's memory, since they cannot be copied to "
                f"{folder}: {error}; free some space, or set DOMINO_TRITON_CACHE",
                stacklevel=1,
            )
            self._copy_into(io.BytesIO(), tensors)

    def _copy_into(self, file: IO[bytes], tensors: Mapping[str, Tensor | StoredTensor]) -> None:
        for name, tensor in tensors.items():
            self._starts[name] = file.tell()
            file.write(bytes_of(tensor[...]))
        file.flush()
        self._file = file
