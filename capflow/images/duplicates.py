"""Finding identical and near-duplicate pictures without comparing every pair.

Similar hashes propose pairs, and thumbnails confirm them. Confirmed pairs are joined into groups.
"""

from collections.abc import Iterator
from itertools import combinations

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from capflow.images.index import IndexReader, batch_ranges, column
from capflow.records.arrays import RowNumbers

MAX_DIFFERENT_BITS = 5
# Hashes that differ in at most five bits agree on at least two of seven blocks. Bit 7, the mean, is in none.
_BITS = [bit for bit in range(64) if bit != 7]
_BLOCKS = [sum(1 << bit for bit in _BITS[start :: MAX_DIFFERENT_BITS + 2]) for start in range(MAX_DIFFERENT_BITS + 2)]
HASH_MASKS = [np.uint64(one | other) for one, other in combinations(_BLOCKS, 2)]
# Many plain pictures share a hash. Each is compared with only this many of them, the nearest in brightness.
_NEIGHBOURS = 24
_ROWS_AT_ONCE = 8192


def duplicate_groups(index: pa.Table) -> NDArray[np.int64]:
    """For each row, the first row of its group. Rows that are not `ok` stand alone; row order changes no group."""
    groups = np.arange(index.num_rows, dtype=np.int64)
    rows = np.flatnonzero(column(index, "ok"))
    if not len(rows):
        return groups
    _, first, file_of = np.unique(column(index, "sha256")[rows], return_index=True, return_inverse=True)
    distinct = _DistinctFiles(index, rows[first])
    links = [pairs[:, distinct.alike(pairs[0], pairs[1])] for pairs in _close_hashes(distinct)]
    leaders = _leaders(distinct, np.concatenate(links, axis=1))[file_of]
    first_rows = np.full(len(first), index.num_rows)
    np.minimum.at(first_rows, leaders, rows)
    groups[rows] = first_rows[leaders]
    return groups


class _DistinctFiles:
    """The hashes and thumbnails of distinct files. The thumbnails stay where they are, usually in a mapped file."""

    def __init__(self, index: pa.Table, rows: RowNumbers) -> None:
        self.hashes: NDArray[np.uint64] = column(index, "perceptual_hash")[rows]
        self._rows = rows
        self._index = IndexReader(index)
        self.brightness = np.empty(len(rows), np.int32)
        self._tolerance = np.empty(len(rows), np.int16)
        # Sixteen cells spread over the picture and its colours turn most pairs down, at a fraction of the cost.
        self._probes = np.empty((16, len(rows)), np.uint8)
        in_file_order = np.argsort(rows)
        for part in batch_ranges(len(rows)):
            thumbnails = self._thumbnails(files := in_file_order[part])
            self.brightness[files] = thumbnails.sum(axis=1, dtype=np.int32)
            self._probes[:, files] = thumbnails[:, 7::28].T
            # Faint pictures, such as pages of text, differ faintly; so the tolerance grows with contrast.
            self._tolerance[files] = 2 + np.ptp(thumbnails, axis=1) // 10

    def alike(self, these: RowNumbers, those: RowNumbers, slack: int = 1) -> NDArray[np.bool_]:
        """Whether no cell of two thumbnails differs, in any colour, by more than `slack` times their tolerance."""
        tolerance = slack * np.maximum(self._tolerance[these], self._tolerance[those])
        alike = np.zeros(len(these), np.bool_)
        hopeful = np.arange(len(these))
        for probe in self._probes:
            hopeful = hopeful[abs(probe[these[hopeful]].astype(np.int16) - probe[those[hopeful]]) <= tolerance[hopeful]]
        for start in range(0, len(hopeful), _ROWS_AT_ONCE):
            some = hopeful[start : start + _ROWS_AT_ONCE]
            one, other = self._thumbnails(these[some]), self._thumbnails(those[some])
            alike[some] = (np.maximum(one, other) - np.minimum(one, other)).max(axis=1) <= tolerance[some]
        return alike

    def _thumbnails(self, files: RowNumbers) -> NDArray[np.uint8]:
        return self._index.thumbnails(self._rows[files])


def _close_hashes(distinct: _DistinctFiles) -> Iterator[RowNumbers]:
    """Pairs (2, n) of close hashes: for each mask, sort by its bits and compare the neighbours that share them."""
    by_brightness = np.argsort(distinct.brightness, kind="stable")
    hashes = distinct.hashes[by_brightness]
    for number, mask in enumerate(HASH_MASKS):
        order = np.argsort(hashes & mask, kind="stable")
        files, ordered = by_brightness[order], hashes[order]
        starts = np.arange(len(order))
        for step in range(1, _NEIGHBOURS + 1):
            starts = starts[: np.searchsorted(starts, len(order) - step)]
            difference = ordered[starts] ^ ordered[starts + step]
            together = (difference & mask) == 0
            close = together & (np.bitwise_count(difference) <= MAX_DIFFERENT_BITS)
            # Equal hashes meet under every mask; once is enough.
            found = starts[close & (difference != 0) if number else close]
            yield files[np.stack([found, found + step])]
            if not len(starts := starts[together]):
                break


def _leaders(distinct: _DistinctFiles, links: RowNumbers) -> RowNumbers:
    """For each file, the file that leads its group.

    Following links alone would join a slow fade or a whole video into one group. So a member must also be
    within twice the tolerance of the leader, as two copies of one original are.
    """
    leaders = components(len(distinct.hashes), links)
    followers = np.flatnonzero(leaders != np.arange(len(leaders)))
    drifted = followers[~distinct.alike(followers, leaders[followers], slack=2)]
    free = np.isin(leaders, leaders[drifted])
    links = links[:, free[links[0]]]
    sources, targets = np.concatenate([links, links[::-1]], axis=1)
    targets = targets[np.argsort(sources)]
    bounds = np.concatenate([[0], np.bincount(sources, minlength=len(leaders)).cumsum()])
    for leader in np.flatnonzero(free):
        reached = np.array([leader] if free[leader] else [], np.intp)
        while len(reached):
            leaders[reached], free[reached] = leader, False
            near = np.unique(np.concatenate([targets[bounds[file] : bounds[file + 1]] for file in reached]))
            near = near[free[near]]
            reached = near[distinct.alike(near, np.full_like(near, leader), slack=2)]
    return leaders


def components(count: int, links: RowNumbers) -> RowNumbers:
    """For each file, the lowest file that a path of links leads to."""
    roots = np.arange(count)
    while links.size:
        np.minimum.at(roots, links.max(axis=0), links.min(axis=0))
        while (roots != (higher := roots[roots])).any():
            roots = higher
        links = roots[links]
        links = links[:, links[0] != links[1]]
    return roots
