"""Knowing a picture again after it was re-encoded or resized, when the earlier file is gone.

The history holds no thumbnail, as a picture that is taken down must leave no likeness there. It holds a "look": the
perceptual hash and a few sums over the thumbnail. They tell how far apart two thumbnails are, but not what they show.
"""

import hashlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from capflow.execution.blobs import Blob, store_table
from capflow.images.duplicates import HASH_MASKS, MAX_DIFFERENT_BITS
from capflow.images.index import IndexReader
from capflow.images.perceptual import THUMBNAIL_BYTES
from capflow.records.caption_table import read_table

Looks = NDArray[np.void]

_SUMS = 24
LOOK = np.dtype([("digest", "<u8"), ("hash", "<u8"), ("brightness", "u1"), ("contrast", "u1"), ("sums", "<i2", _SUMS)])
# Each sum adds or subtracts every byte. Two pictures' sums then differ by about the distance of their thumbnails.
_BITS = np.unpackbits(np.frombuffer(hashlib.shake_128(b"capflow").digest(THUMBNAIL_BYTES * _SUMS // 8), np.uint8))
_SIGNS = _BITS.reshape(THUMBNAIL_BYTES, _SUMS).astype(np.float32) * 2 - 1
# Many plain pictures share a hash. Each is compared only with this many darker and this many brighter ones.
_NEIGHBOURS = 12
_ROWS_AT_ONCE = 1 << 14


def looks_of(index: IndexReader, rows: NDArray[np.integer], digests: NDArray[np.uint64]) -> Looks:
    looks = np.zeros(len(rows), LOOK)
    looks["digest"] = digests
    for start in range(0, len(rows), _ROWS_AT_ONCE):
        at = slice(start, start + _ROWS_AT_ONCE)
        found = index.take(rows[at], ["perceptual_hash", "thumbnail"])
        thumbnails = np.ascontiguousarray(found["thumbnail"]).view(np.uint8).reshape(-1, THUMBNAIL_BYTES)
        looks["hash"][at] = found["perceptual_hash"]
        looks["brightness"][at] = thumbnails.sum(axis=1) // THUMBNAIL_BYTES
        looks["contrast"][at] = np.ptp(thumbnails, axis=1)
        # The sums are whole numbers below 2**24, so they are exact on every processor.
        looks["sums"][at] = np.clip(thumbnails.astype(np.float32) @ _SIGNS, -(2**15), 2**15 - 1)
    return looks


def store_looks(looks: Looks, folder: Path) -> Blob:
    column = pa.Array.from_buffers(pa.binary(LOOK.itemsize), len(looks), [None, pa.py_buffer(looks.tobytes())])
    return store_table(pa.table({"look": column}), folder)


def read_looks(blobs: Sequence[Blob], digests: NDArray[np.uint64]) -> Looks:
    """The looks in `blobs` that have one of `digests`, which must be sorted."""
    found = [np.zeros(0, LOOK)]
    for blob in blobs:
        column = read_table(blob.checked())["look"].chunk(0)
        looks = np.frombuffer(column.buffers()[1], LOOK, len(column))
        found.append(looks[digests[np.searchsorted(digests, looks["digest"]) % len(digests)] == looks["digest"]])
    return np.concatenate(found)


def nearest(wanted: Looks, known: Looks) -> NDArray[np.int64]:
    """For each wanted picture, the known one that is most like it, or -1 where none is the same picture."""
    best = np.full(len(wanted), -1)
    # Faint pictures, such as pages of text, differ faintly; so the tolerance grows with contrast.
    least = (1 + wanted["contrast"] / 32) ** 2 * THUMBNAIL_BYTES * _SUMS
    hashes = np.ascontiguousarray(known["hash"])
    for mask in HASH_MASKS if len(known) else ():
        keys = _search_keys(known, mask)
        order = np.argsort(keys, kind="stable")
        middle = np.searchsorted(keys[order], _search_keys(wanted, mask))
        for step in range(-_NEIGHBOURS, _NEIGHBOURS):
            others = order[np.clip(middle + step, 0, len(order) - 1)]
            is_close = np.bitwise_count(wanted["hash"] ^ hashes[others]) <= MAX_DIFFERENT_BITS
            close = np.flatnonzero(is_close & (others != best))
            distance = ((wanted["sums"][close].astype(np.int64) - known["sums"][others[close]]) ** 2).sum(axis=1)
            closer = close[is_closer := distance < least[close]]
            best[closer], least[closer] = others[closer], distance[is_closer]
    return best


def _search_keys(looks: Looks, mask: np.uint64) -> NDArray[np.uint64]:
    """Sorted by these, hashes that agree under the mask stand together. The low byte orders them by brightness."""
    mixed = (looks["hash"] & mask) * np.uint64(0x9E3779B97F4A7C15)
    return np.asarray(mixed >> np.uint64(8) << np.uint64(8) | looks["brightness"], np.uint64)
