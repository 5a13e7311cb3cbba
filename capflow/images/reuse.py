"""Finding pictures that were decoded before, and choosing which shards of the last version stay as they are."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from capflow.errors import DataError
from capflow.execution.threads import map_threaded
from capflow.images.digests import Digests, positions_in
from capflow.images.index import Recipe, Records, blank_records, read_records
from capflow.images.shards import is_intact, row_count

SHARD_ROWS = 256
_MOST_SMALL_SHARDS = 16


class Earlier(NamedTuple):
    """The records of one index, and the files that their shard numbers stand for."""

    records: Records
    shards: list[Path]


class Reuse(NamedTuple):
    """For each picture: its record, `ok` if it needs no decoding, and whether it stays in the shard it is in."""

    records: Records
    shards: list[Path]
    stays: NDArray[np.bool_]


def read_earlier(index_file: Path, recipe: Recipe) -> Earlier | None:
    try:
        records, header = read_records(index_file)
    except DataError:
        return None
    return Earlier(records, [index_file.with_name(name) for name in header.shards]) if header.recipe == recipe else None


def find_reuse(digests: Digests, previous: Earlier | None, cached: list[Earlier], size: int, workers: int) -> Reuse:
    """Only `previous` decides what stays. The cache saves decoding, and has no say in the bytes of the result."""
    reuse = Reuse(blank_records(len(digests)), [], np.zeros(len(digests), np.bool_))
    if previous:
        _adopt(reuse, digests, previous, workers)
        reuse.stays[:] = reuse.records["ok"]
        if size and previous.shards:
            reuse.stays[_worth_repacking(previous, digests, size)[reuse.records["shard"]]] = False
    if cached:
        _adopt(reuse, digests, _joined(cached), workers)
    return reuse


def _joined(indexes: list[Earlier]) -> Earlier:
    shards: list[Path] = []
    for index in indexes:
        index.records["shard"][index.records["shard"] >= 0] += len(shards)
        shards += index.shards
    return Earlier(np.concatenate([index.records for index in indexes]), shards)


def _adopt(reuse: Reuse, digests: Digests, earlier: Earlier, workers: int) -> None:
    """Give the pictures that have no record yet the one from `earlier`, if its shard is undamaged."""
    wanted = np.where(reuse.records["ok"], b"", digests)
    known, shard = earlier.records["sha256"], earlier.records["shard"]
    usable = earlier.records["ok"] & (positions_in(wanted, known) >= 0)
    if earlier.shards:
        numbers = np.unique(shard[usable])
        files = list({earlier.shards[number] for number in numbers})
        intact = dict(zip(files, map_threaded(is_intact, files, workers), strict=True))
        usable &= np.isin(shard, [number for number in numbers if intact[earlier.shards[number]]])
    found = positions_in(np.where(usable, known, b""), wanted)
    reuse.records[found >= 0] = earlier.records[found[found >= 0]]
    if earlier.shards:
        reuse.records["shard"][found >= 0] += len(reuse.shards)
        reuse.shards.extend(earlier.shards)


def _worth_repacking(previous: Earlier, digests: Digests, size: int) -> NDArray[np.bool_]:
    """For each shard: it is at least half waste, or one of too many small ones.

    Each rule needs a change in the pictures to set it off, so that unchanged pictures give unchanged bytes.
    """
    known = previous.records["sha256"]
    distinct = np.unique(known, return_index=True)[1]
    distinct = distinct[previous.records["ok"][distinct]]
    shard = previous.records["shard"][distinct]
    before = np.bincount(shard, minlength=len(previous.shards))
    now = np.bincount(shard[positions_in(digests, known[distinct]) >= 0], minlength=len(previous.shards))
    rows = np.array([row_count(path, size) if path.exists() else 0 for path in previous.shards])
    wasteful: NDArray[np.bool_] = (now < before) & (2 * now <= rows)
    small = (now > 0) & (rows < SHARD_ROWS // 2)
    if small.sum() >= _MOST_SMALL_SHARDS and ((positions_in(known, digests) < 0) & (digests != b"")).any():
        wasteful |= small
    return wasteful
