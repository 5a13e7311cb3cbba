"""The images that a build is given, with their marks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from capflow.images.index import IndexReader
from capflow.records.arrays import filled
from capflow.records.shard import Shard
from capflow.records.sharded_records import Records
from capflow.splits.lineage import Part
from capflow.splits.looks import Looks, looks_of, nearest, read_looks
from capflow.splits.marks import Marks, short_digests


@dataclass(frozen=True)
class Arrivals:
    """An image's `row` counts through all shards, in the order of the sources. `pictures` is the store's index."""

    records: Records
    marks: list[Marks]
    pictures: IndexReader | None

    def __len__(self) -> int:
        return self.records.image_count

    def __iter__(self) -> Iterator[tuple[Shard, Marks, slice]]:
        return ((shard, marks, at) for (shard, at), marks in zip(self.records.image_ranges(), self.marks, strict=True))

    def keys(self, rows: Sequence[int] | NDArray[np.integer]) -> list[str]:
        return self.records.images_at(np.asarray(rows), ["key"])["key"].to_pylist() if len(rows) else []

    def looks(self, rows: NDArray[np.integer]) -> Looks:
        assert self.pictures
        images = self.records.images_at(rows, ["picture", "sha256"])
        return looks_of(self.pictures, filled(images["picture"]), filled(short_digests(images["sha256"])))

    def likenesses(self, rows: NDArray[np.integer], digests: NDArray[np.uint64], parts: Sequence[Part]) -> pa.Table:
        """Each `row` that shows the same picture as one of some earlier files, with that file's `digest`."""
        if not len(rows) or not len(digests):
            return pa.table({"row": pa.array([], pa.int64()), "digest": pa.array([], pa.uint64())})
        known = read_looks([part.looks for part in parts if part.looks], np.sort(digests))
        found = nearest(self.looks(rows), known)
        return pa.table({"row": rows[found >= 0], "digest": known["digest"][found[found >= 0]]})
