"""Finding the images that a person's file names: by path, id, address or SHA-256."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from unicodedata import normalize

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from capflow.records.arrays import filled, text_array
from capflow.records.shard import Shard
from capflow.sources.downloads.addresses import addresses_of
from capflow.sources.entry_names import clean_paths

# `sha256sum` writes the file's name after the digest.
_DIGEST = re.compile(r"(?:sha256:)?([0-9a-f]{64})(?: [ *].+)?", re.IGNORECASE)
_NAMING = ["key", "file_path", "id", "source_id"]


class ImageNames:
    """A name is known by its number in `names`. A path may start with one of the picture folders in `roots`."""

    def __init__(self, names: Sequence[str], roots: Sequence[Path] = ()) -> None:
        self.as_written = names
        starts = [f"{start}/" for root in roots for start in (root.as_posix(), root.name)]
        self._numbers: dict[str, list[int]] = defaultdict(list)
        self.digests: dict[bytes, list[int]] = defaultdict(list)
        for number, (name, path) in enumerate(zip(names, clean_paths(text_array(names)).to_pylist(), strict=True)):
            if digest := _DIGEST.fullmatch(name):
                self.digests[bytes.fromhex(digest[1])].append(number)
            paths = {(path or name).removeprefix(start) for start in ["", *starts]}
            # macOS spells an accent as a letter and a mark.
            for spelling in {name} | {normalize(form, each) for each in paths for form in ("NFC", "NFD")}:
                self._numbers[spelling].append(number)
        self._spellings = text_array(list(self._numbers))
        self._has_addresses = any("://" in name for name in names)

    def in_shard(self, shard: Shard, digests: pa.ChunkedArray | None = None) -> list[tuple[int, int]]:
        """As `in_table`. The images' `digests` are needed where the shard does not hold them."""
        if not self._numbers:
            return []
        images = shard.images(None if self._has_addresses else [*_NAMING, "sha256"])
        return self.in_table(images if digests is None else images.append_column("sha256", digests))

    def in_table(self, images: pa.Table) -> list[tuple[int, int]]:
        """The row of each image that is named, with the number of the name, in order."""
        columns = [images[name].cast(pa.large_string()) for name in _NAMING if name in images.column_names]
        columns += [addresses_of(images)] if self._has_addresses else []
        found: set[tuple[int, int]] = set()
        for column in columns:
            found.update((row, n) for row, name in _among(column, self._spellings) for n in self._numbers[str(name)])
        if self.digests and "sha256" in images.column_names:
            listed = _among(images["sha256"], pa.array(list(self.digests), pa.binary(32)))
            found.update((row, n) for row, digest in listed if isinstance(digest, bytes) for n in self.digests[digest])
        return sorted(found)


def _among(column: pa.ChunkedArray, wanted: pa.Array) -> list[tuple[int, str | bytes]]:
    rows = np.flatnonzero(filled(pc.is_in(column, wanted)))
    return list(zip(rows.tolist(), column.take(rows).to_pylist(), strict=True))
