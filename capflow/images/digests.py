"""Knowing a file's SHA-256 without reading it again, while its size, times and inode stay the same."""

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from capflow.execution.signatures import signature_of
from capflow.execution.threads import map_threaded
from capflow.files import replacing
from capflow.sources.picture_files import PictureError, read_picture_file

Digests = NDArray[np.bytes_]

_ENTRY = np.dtype([("stamp", "S16"), ("sha256", "S32")])


class DigestMemo:
    """Create it before any of the files is read. A damaged memo only misses, so it needs no checking."""

    def __init__(self, file: Path, paths: Sequence[str]) -> None:
        self._file = file
        self._paths = paths
        self._stamps = np.fromiter((_stamp(path) for path in paths), _ENTRY["stamp"], len(paths))

    def digests(self, workers: int) -> Digests:
        """The digest of each file; empty where it cannot be read."""
        entries = np.fromfile(self._file, _ENTRY) if self._file.exists() else np.empty(0, _ENTRY)
        found = positions_in(entries["stamp"], self._stamps)
        digests = np.zeros(len(found), _ENTRY["sha256"])
        digests[found >= 0] = entries["sha256"][found[found >= 0]]
        unknown = np.flatnonzero(digests == b"")

        def read(positions: NDArray[np.intp]) -> None:
            digests[positions] = [_digest(self._paths[position]) for position in positions]

        map_threaded(read, (unknown[start : start + 32] for start in range(0, len(unknown), 32)), workers)
        return digests

    def save(self, digests: Digests) -> None:
        entries = np.empty(len(digests), _ENTRY)
        entries["stamp"], entries["sha256"] = self._stamps, digests
        with replacing(self._file) as scratch:
            scratch.write_bytes(entries.tobytes())


def positions_in(known: Digests, wanted: Digests) -> NDArray[np.intp]:
    """Where each wanted value first occurs among the known, or -1. An empty value is never found."""
    if not len(known):
        return np.full(len(wanted), -1)
    distinct, first = np.unique(known, return_index=True)
    nearest = np.searchsorted(distinct, wanted).clip(max=len(distinct) - 1)
    return np.where((distinct[nearest] == wanted) & (wanted != b""), first[nearest], -1)


def _stamp(path: str) -> bytes:
    signature = signature_of(path)
    if not signature or not signature.is_settled():
        return b""
    return hashlib.blake2b(os.fsencode(f"{signature} {path}"), digest_size=16).digest()


def _digest(path: str) -> bytes:
    try:
        return hashlib.sha256(read_picture_file(path)).digest()
    except PictureError:
        return b""
