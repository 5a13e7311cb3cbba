"""Placing the images that have no split yet. Splits, groups and strata are numbers here."""

import hashlib
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from capflow.config.shares import apportion

Ints = NDArray[np.int64]
UNPLACED = -1


def shuffled_order(keys: Sequence[str], seed: int) -> Ints:
    """A seeded order that depends on the keys alone: not on their order, the machine or a library's generator."""
    salt = f"{seed}\0".encode()
    digests = b"".join([hashlib.blake2b(salt + key.encode(), digest_size=8).digest() for key in keys])
    return np.argsort(np.frombuffer(digests, "<u8"), kind="stable")


def linked_groups(labelings: Sequence[Ints]) -> Ints:
    """One number for all images that any of the labelings ties together, directly or through others."""
    groups = np.arange(len(labelings[0]))
    while True:
        merged = groups.copy()
        for labels in labelings:
            lowest = np.full(labels.max() + 1, len(groups))
            np.minimum.at(lowest, labels, merged)
            np.minimum.at(merged, merged.copy(), lowest[labels])
            merged = np.minimum(merged, lowest[labels])
        while not np.array_equal(merged, merged[merged]):
            merged = merged[merged]
        if np.array_equal(merged, groups):
            return groups
        groups = merged


def follow_groups(splits: Ints, groups: Ints) -> Ints:
    """Give each unplaced image the split of its group's placed members, if there are any."""
    of_group = np.full(groups.max() + 1, UNPLACED)
    np.maximum.at(of_group, groups, splits)
    return np.where(splits == UNPLACED, of_group[groups], splits)


def place(splits: Ints, targets: Ints, groups: Ints, strata: Ints) -> Ints:
    """Fill the unplaced images in, to bring split `k` near `targets[k]` images, in every stratum alike.

    Images are taken in the order given. A group goes to one split whole. Without groups or earlier
    placements the targets are met exactly, and without strata the splits are consecutive runs.
    """
    splits = splits.copy()
    placed = splits != UNPLACED
    wanted = np.outer(np.bincount(strata), targets / targets.sum())
    np.subtract.at(wanted, (strata[placed], splits[placed]), 1)
    room = targets - np.bincount(splits[placed], minlength=len(targets))

    free = np.flatnonzero(~placed)
    grouped = np.bincount(groups[free], minlength=groups.max() + 1)[groups[free]] > 1
    for members in _largest_first(free[grouped], groups):
        split = _best_split(len(members), wanted[strata[members]].mean(axis=0), room, targets)
        splits[members] = split
        room[split] -= len(members)
        np.subtract.at(wanted[:, split], strata[members], 1)

    single = free[~grouped]
    if not len(single):
        return splits
    left = np.array(list(apportion(len(single), {str(k): max(int(n), 0) for k, n in enumerate(room)}).values()))
    owed = np.zeros(len(targets))
    for members in _runs(single, strata):
        # Passing the rounding on to the next stratum keeps small splits from losing every time.
        ideal = wanted[strata[members[0]]] + owed
        counts = _deal(len(members), ideal, left)
        splits[members] = np.repeat(np.arange(len(targets)), counts)
        left -= counts
        owed = np.clip(ideal - counts, -1, 1)
    return splits


def _runs(images: Ints, labels: Ints) -> list[Ints]:
    ordered = images[np.argsort(labels[images], kind="stable")]
    return np.split(ordered, np.flatnonzero(np.diff(labels[ordered])) + 1) if len(images) else []


def _largest_first(images: Ints, groups: Ints) -> list[Ints]:
    """Small groups come last, to even out the sizes. Within a power of two the order given decides."""
    return sorted(_runs(images, groups), key=lambda members: (-len(members).bit_length(), members[0]))


def _best_split(size: int, wanted: NDArray[np.float64], room: Ints, targets: Ints) -> int:
    """Of the splits with room for a group, the one furthest behind its share."""
    fits = room >= size
    if not fits.any():
        return int(np.argmax(np.where(targets > 0, room, np.iinfo(np.int64).min)))
    return int(np.argmax(np.where(fits, (wanted - size / 2) / np.maximum(targets, 1), -np.inf)))


def _deal(count: int, ideal: NDArray[np.float64], limits: Ints) -> Ints:
    """Whole numbers near `ideal` and within `limits` that add up to `count`."""
    share = np.maximum(ideal, 0)
    counts: Ints = np.minimum((share * min(1, count / max(share.sum(), 1))).astype(np.int64), limits)
    while missing := count - int(counts.sum()):
        split = np.argmax(np.where(counts < limits, ideal - counts, -np.inf))
        counts[split] += min(max(1, missing // len(limits)), limits[split] - counts[split])
    return counts
