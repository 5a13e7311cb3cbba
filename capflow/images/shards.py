"""A shard: an HDF5 file, named by its SHA-256, whose one dataset `images` lies unbroken after a fixed header."""

import hashlib
import os
import struct
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from capflow.files import sha256_of

HEADER_BYTES = 4096


def write_shard(folder: Path, pictures: Iterable[NDArray[np.uint8]], size: int, expected: int) -> str | None:
    """Write (3, size, size) pictures as they come, and return the file's name; None if none came.

    The HDF5 library is left out: without it the bytes are hashed as they pass and are the same under every
    release, threads share no lock, and a full disk is a plain OSError.
    """
    scratch = folder / f"{os.urandom(8).hex()}.tmp"
    try:
        with scratch.open("wb") as file:
            header = _header(expected, size)
            digest, count = hashlib.sha256(header), 0
            file.write(header)
            for picture in pictures:
                file.write(picture.data)
                digest.update(picture.data)
                count += 1
            if not count:
                return None
            if count != expected:
                file.seek(0)
                file.write(_header(count, size))
        name = f"{digest.hexdigest() if count == expected else sha256_of(scratch)}.h5"
        scratch.replace(folder / name)
        return name
    finally:
        scratch.unlink(missing_ok=True)


def map_shard(path: Path, size: int) -> NDArray[np.uint8]:
    """The pictures of a shard. Unlike Python's, Arrow's mapping keeps no descriptor, so thousands can be open."""
    with pa.memory_map(str(path)) as file:
        return np.frombuffer(file.read_buffer(), np.uint8, offset=HEADER_BYTES).reshape(-1, 3, size, size)


def read_row(path: Path, row: int, size: int) -> NDArray[np.uint8]:
    length = 3 * size * size
    return np.fromfile(path, np.uint8, length, offset=HEADER_BYTES + row * length).reshape(3, size, size)


def row_count(path: Path, size: int) -> int:
    return (path.stat().st_size - HEADER_BYTES) // (3 * size * size)


def is_intact(path: Path) -> bool:
    try:
        return sha256_of(path) == path.stem
    except OSError:
        return False


def _header(count: int, size: int) -> bytes:
    """Superblock, root group and dataset, by the HDF5 File Format Specification."""
    length = count * 3 * size * size
    group_at, dataset_at, nowhere = 96, 256, 2**64 - 1
    superblock = b"\x89HDF\r\n\x1a\n" + struct.pack(
        "<5xBBxHH4xQQQQ8xQ24x", 8, 8, 4, 16, 0, nowhere, HEADER_BYTES + length, nowhere, group_at
    )
    group = _object(
        (0x02, struct.pack("<2xQQ", nowhere, nowhere)),  # Links are kept in place.
        (0x0A, bytes(2)),  # Default group settings.
        (0x06, struct.pack("<BxB6sQ", 1, 6, b"images", dataset_at)),  # The one link.
    )
    dataset = _object(
        (0x01, struct.pack("<BB6x4Q", 1, 4, count, 3, size, size)),  # Shape.
        (0x03, struct.pack("<B3xIHH", 0x10, 1, 0, 8)),  # Unsigned 8-bit integers.
        (0x05, bytes([2, 1, 1, 0])),  # No fill value.
        (0x08, struct.pack("<BBQQ", 3, 1, HEADER_BYTES, length)),  # Contiguous.
    )
    return ((superblock + group).ljust(dataset_at, b"\0") + dataset).ljust(HEADER_BYTES, b"\0")


def _object(*messages: tuple[int, bytes]) -> bytes:
    padded = [(kind, data + bytes(-len(data) % 8)) for kind, data in messages]
    body = b"".join(struct.pack("<HH4x", kind, len(data)) + data for kind, data in padded)
    return struct.pack("<BxHII4x", 1, len(messages), 1, len(body)) + body
