"""Megatron's indexed data set, read where it lies.

It is an .idx file of little-endian arrays, and a .bin file of bare tokens.
"""

import struct
import zlib
from pathlib import Path

import numpy as np

from .files import indexed_file

# The magic, the version, the tokens' type, and the counts of sequences and of document bounds.
HEADER = struct.Struct("<9sQBQQ")
MAGIC = b"MMIDIDX\0\0"
TOKEN_TYPES = {1: "u1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}


def open_indexed(index: Path) -> tuple[np.ndarray, np.ndarray]:
    """Returns the tokens, and where each document begins in them, with their count last."""
    data = indexed_file(index, ".bin")
    for path in index, data:
        if not path.is_file():
            raise FileNotFoundError(
                f"{path} does not exist; an indexed data set is a .bin and an .idx of one name"
            )
    with index.open("rb") as file:
        header = file.read(HEADER.size).ljust(HEADER.size, b"\0")
        magic, version, type_code, sequences, bounds = HEADER.unpack(header)
        if magic != MAGIC or version != 1 or type_code not in TOKEN_TYPES:
            raise ValueError(f"{index} is not a Megatron index of version 1 with integer tokens")
        if not sequences or index.stat().st_size < HEADER.size + 12 * sequences + 8 * bounds:
            raise ValueError(f"{index} is empty or cut short: it lists {sequences} sequences")
        lengths = np.fromfile(file, "<i4", sequences)  # in tokens
        offsets = np.fromfile(file, "<i8", sequences)  # in bytes
        documents = np.fromfile(file, "<i8", bounds)  # each one's first sequence
    dtype = np.dtype(TOKEN_TYPES[type_code])
    starts = np.concatenate([[0], lengths.cumsum(dtype=np.int64)])

    in_order = (
        bounds > 1
        and documents[0] == 0
        and documents[-1] == sequences
        and (np.diff(documents) >= 0).all()
    )
    if not in_order or (lengths < 0).any() or (offsets != starts[:-1] * dtype.itemsize).any():
        raise ValueError(f"{index} is damaged: its lengths, offsets and documents disagree")
    described = starts[-1] * dtype.itemsize
    size = data.stat().st_size
    if size == 0 or size != described:
        raise ValueError(
            f"{data} has {size} bytes, and {index.name} describes {described}; "
            "it is cut short or is another set's"
        )
    return np.memmap(data, dtype, "r"), np.unique(starts[documents])


def check_indexed(index: Path, vocabulary: int) -> int:
    """Checks every token against the vocabulary, and returns a checksum of them."""
    tokens, bounds = open_indexed(index)
    data = indexed_file(index, ".bin")
    checksum = 0
    with data.open("rb") as file:
        for start in range(0, len(tokens), 2**22):
            block = np.fromfile(file, tokens.dtype, 2**22)
            bad = np.flatnonzero((block < 0) | (block >= vocabulary))
            if len(bad):
                document = np.searchsorted(bounds, start + bad[0], "right")
                raise ValueError(
                    f"{data}, document {document}: token {block[bad[0]]} is outside the model's "
                    f"vocabulary of {vocabulary}"
                )
            checksum = zlib.crc32(block.data, checksum)
    return zlib.crc32(bounds.data, checksum)
