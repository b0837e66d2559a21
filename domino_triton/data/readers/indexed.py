"""Megatron's indexed data set, read where it lies: an .idx of little-endian arrays, and a .bin of bare tokens."""

import struct
import zlib
from pathlib import Path

import numpy as np

from .files import partner

HEADER = struct.Struct("<9sQBQQ")
TYPES = {1: "u1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}


def open_indexed(index: Path) -> tuple[np.ndarray, np.ndarray]:
    """The tokens, and where in them each document begins, with their count last."""
    data = partner(index, ".bin")
    for path in index, data:
        if not path.is_file():
            raise FileNotFoundError(
                f"{path} does not exist; an indexed data set is a .bin and an .idx of one name"
            )
    with index.open("rb") as file:
        magic, version, code, sequences, edges = HEADER.unpack(
            file.read(HEADER.size).ljust(HEADER.size, b"\0")
        )
        if magic != b"MMIDIDX\0\0" or version != 1 or code not in TYPES:
            raise ValueError(f"{index} is not a Megatron index of version 1 with integer tokens")
        if not sequences or index.stat().st_size < HEADER.size + 12 * sequences + 8 * edges:
            raise ValueError(f"{index} is empty or cut short: it lists {sequences} sequences")
        lengths, offsets = np.fromfile(file, "<i4", sequences), np.fromfile(file, "<i8", sequences)
        documents, kind = np.fromfile(file, "<i8", edges), np.dtype(TYPES[code])
    starts = np.concatenate([[0], lengths.cumsum(dtype=np.int64)])
    in_order = (
        edges > 1
        and documents[0] == 0
        and documents[-1] == sequences
        and (np.diff(documents) >= 0).all()
    )
    if not in_order or (lengths < 0).any() or (offsets != starts[:-1] * kind.itemsize).any():
        raise ValueError(f"{index} is damaged: its lengths, offsets and documents disagree")
    if not 0 < (needed := starts[-1] * kind.itemsize) == (size := data.stat().st_size):
        raise ValueError(
            f"{data} has {size} bytes, and {index.name} describes {needed}; it is cut short or is another set's"
        )
    return np.memmap(data, kind, "r"), np.unique(starts[documents])


def scan(index: Path, vocabulary: int) -> int:
    """Checks every token, and returns a checksum of them."""
    (tokens, bounds), total, at = open_indexed(index), 0, 0
    with (data := partner(index, ".bin")).open("rb") as file:
        while len(block := np.fromfile(file, tokens.dtype, 2**22)):
            if len(bad := np.flatnonzero((block < 0) | (block >= vocabulary))):
                where = f"{data}, document {np.searchsorted(bounds, at + bad[0], 'right')}"
                raise ValueError(
                    f"{where}: token {block[bad[0]]} is outside the model's vocabulary of {vocabulary}"
                )
            total, at = zlib.crc32(block.data, total), at + len(block)
    return zlib.crc32(bounds.data, total)
