"""What changed between two versions. Images are matched by identity, and captions within their image."""

from collections import Counter
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from capflow.errors import DataError
from capflow.images.store import PictureStore
from capflow.records.caption_table import CaptionTable
from capflow.records.sharded_records import Records
from capflow.records.tokens import run_positions
from capflow.versions.folder import version_before
from capflow.versions.manifest import read_manifest
from capflow.versions.verifier import naming_damage
from capflow.vocab.storage import load_vocabulary


class Change(msgspec.Struct, gc=False):
    """`item` is an image, a token or a setting; `old` or `new` is None where it was added or removed."""

    item: str
    old: Any
    new: Any


class Diff(msgspec.Struct):
    """Captions count as added or removed with their image too, but are listed only for images in both versions."""

    old: int
    new: int
    counts: dict[str, int]
    changes: dict[str, list[Change]]

    def headline(self) -> str:
        return (
            ", ".join(f"{kind.replace('_', ' ')}: {count:,}" for kind, count in self.counts.items() if count)
            or "the same data"
        )

    def lines(self, shown: int = 5) -> list[str]:
        lines = []
        for kind, count in self.counts.items():
            if count:
                listed = self.changes[kind]
                lines += [
                    f"{kind.replace('_', ' ')}: {count:,}",
                    *(f"  {_worded(change)}" for change in listed[:shown]),
                ]
                lines += [f"  ... and {len(listed) - shown:,} more"] if len(listed) > shown else []
        return lines or ["the same data"]


def compare_with_earlier(version_folder: Path) -> Diff | None:
    """None if there is no earlier version, or if it is damaged: that must not hold up the ones after it."""
    try:
        before = version_before(version_folder)
        return compare_versions(before, version_folder) if before else None
    except DataError:
        return None


def compare_versions(old_folder: Path, new_folder: Path) -> Diff:
    with naming_damage(old_folder, new_folder):
        return _compare(old_folder, new_folder)


def _compare(old_folder: Path, new_folder: Path) -> Diff:
    manifests = read_manifest(old_folder), read_manifest(new_folder)
    old, new = Records.open(old_folder).read(), Records.open(new_folder).read()
    match = np.asarray(pc.index_in(new.images["key"], old.images["key"]).fill_null(-1))
    in_new = np.flatnonzero(match >= 0)
    in_old = match[in_new]
    added, removed = np.flatnonzero(match < 0), np.setdiff1d(np.arange(len(old.images)), in_old)
    keys = new.images["key"].take(in_new)

    def column_changes(name: str) -> list[Change]:
        return _differing(
            keys, old.images[name].take(in_old).cast(pa.string()), new.images[name].take(in_new).cast(pa.string())
        )

    changes = {
        "images_added": [Change(key, None, split) for key, split in _keys_and_splits(new, added)],
        "images_removed": [Change(key, split, None) for key, split in _keys_and_splits(old, removed)],
        "images_renumbered": column_changes("id"),
        "pictures_replaced": [],
        **_caption_changes(old, new, in_old, in_new),
        "split_moves": column_changes("partition"),
        **_vocabulary_changes(old_folder, new_folder),
        "annotations_changed": _entry_changes(
            *(
                {name: file.sha256[:12] for name, file in m.files.items() if name.startswith("annotations/")}
                for m in manifests
            )
        ),
        "settings_changed": _entry_changes(manifests[0].settings, manifests[1].settings),
    }
    if "picture" in old.images.column_names and "picture" in new.images.column_names:
        digests = (
            PictureStore(folder / "pictures").index["sha256"].take(table.images["picture"].take(positions))
            for folder, table, positions in [(old_folder, old, in_old), (new_folder, new, in_new)]
        )
        replaced = _differing(keys, *digests)
        changes["pictures_replaced"] = [Change(c.item, c.old.hex()[:12], c.new.hex()[:12]) for c in replaced]
    counts = {kind: len(listed) for kind, listed in changes.items()}
    counts["captions_added"] += int(new.caption_counts[added].sum())
    counts["captions_removed"] += int(old.caption_counts[removed].sum())
    return Diff(manifests[0].version, manifests[1].version, counts, changes)


def _worded(change: Change) -> str:
    values = [repr(value) for value in (change.old, change.new) if value is not None]
    return f"{change.item}: {' -> '.join(values)}"


def _keys_and_splits(table: CaptionTable, positions: np.ndarray) -> list[tuple[str, str]]:
    return list(zip(*(table.images[name].take(positions).to_pylist() for name in ("key", "partition")), strict=True))


def _differing(keys: pa.ChunkedArray, old: pa.ChunkedArray, new: pa.ChunkedArray) -> list[Change]:
    differs = pc.not_equal(old, new)
    return list(map(Change, *(column.filter(differs).to_pylist() for column in (keys, old, new))))


def _entry_changes(old: dict[str, Any], new: dict[str, Any]) -> list[Change]:
    return [Change(name, old.get(name), new.get(name)) for name in old | new if old.get(name) != new.get(name)]


def _caption_changes(
    old: CaptionTable, new: CaptionTable, in_old: np.ndarray, in_new: np.ndarray
) -> dict[str, list[Change]]:
    """A caption that goes while another comes counts as edited. Their order within an image does not count."""
    changes: dict[str, list[Change]] = {"captions_added": [], "captions_removed": [], "captions_edited": []}
    touched = _touched(old, new, in_old, in_new)
    for key, before, after in zip(
        new.images["key"].take(in_new[touched]).to_pylist(),
        _captions_of(old, in_old[touched]),
        _captions_of(new, in_new[touched]),
        strict=True,
    ):
        gone, come = list((before - after).elements()), list((after - before).elements())
        changes["captions_edited"] += [Change(key, *pair) for pair in zip(gone, come, strict=False)]
        changes["captions_removed"] += [Change(key, text, None) for text in gone[len(come) :]]
        changes["captions_added"] += [Change(key, None, text) for text in come[len(gone) :]]
    return changes


def _touched(old: CaptionTable, new: CaptionTable, in_old: np.ndarray, in_new: np.ndarray) -> np.ndarray:
    """Which of the matched images do not have the very same captions, found without a Python object for each."""
    counts = new.caption_counts[in_new]
    touched: np.ndarray = counts != old.caption_counts[in_old]
    alike = np.flatnonzero(~touched)
    before, after = (
        table.captions["text"].take(run_positions(table.caption_offsets[positions[alike]], counts[alike]))
        for table, positions in [(old, in_old), (new, in_new)]
    )
    touched[np.repeat(alike, counts[alike])[np.asarray(pc.not_equal(before, after), bool)]] = True
    return touched


def _captions_of(table: CaptionTable, positions: np.ndarray) -> list[Counter[str]]:
    offsets, texts = table.caption_offsets, table.captions["text"]
    return [Counter(texts[offsets[position] : offsets[position + 1]].to_pylist()) for position in positions]


def _vocabulary_changes(*folders: Path) -> dict[str, list[Change]]:
    old, new = (
        {token: number for number, token in enumerate(load_vocabulary(folder / "vocab.json").tokens, 1)}
        for folder in folders
    )
    changes = _entry_changes(old, new)
    return {
        "tokens_added": [change for change in changes if change.old is None],
        "tokens_removed": [change for change in changes if change.new is None],
        "tokens_renumbered": [change for change in changes if change.old and change.new],
    }
