"""A published version, an image at a time, as the export writers read it."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from capflow.config.values import Source
from capflow.loading.published import PublishedContents
from capflow.records.caption_table import FIELD_PREFIX
from capflow.records.sharded_records import Records
from capflow.records.tokens import offsets_of, run_positions

IMAGES_PER_RUN = 2048
OWN_FIELDS = ("id", "file_path", "split", "width", "height", "root", "source_id")
# A source's field keeps its prefix where some format gives the name a meaning. COCO's `license` points into a list.
FORMAT_FIELDS = {
    *("file_name", "license"),
    *("filepath", "filename", "cocoid", "imgid", "sentids", "sentences"),
    *("captions", "labels"),
}


class Exported:
    def __init__(self, folder: Path, roots: Sequence[Source]) -> None:
        self.contents = PublishedContents(folder)
        self.table = Records.open(folder).read()
        self.roots = roots

    @property
    def splits(self) -> dict[str, NDArray[np.int64]]:
        """Those with images. Hugging Face datasets refuses an empty file, and so would `capflow build`."""
        return {name: positions for name, positions in self.contents.splits.items() if len(positions)}

    @cached_property
    def images(self) -> pa.Table:
        """The fields that describe an image to other tools: ours where any image has them, then the source's own."""
        images = self.table.images
        columns = {name: images[name] for name in OWN_FIELDS if images[name].null_count < len(images)}
        # Readers take `restval` for training data, so it keeps its name only where that is true.
        columns["split"] = pc.if_else(pc.equal(images["partition"], "train"), images["split"], images["partition"])
        # Splitting anew can bring one name from two image folders into one split, where a reader would see one image.
        if "root" in columns and len(images.group_by(["partition", "file_path"]).aggregate([])) < len(images):
            columns["file_path"] = images["key"]
        for name in images.column_names:
            if name.startswith(FIELD_PREFIX):
                plain = name.removeprefix(FIELD_PREFIX)
                columns[name if plain in OWN_FIELDS or plain in FORMAT_FIELDS else plain] = images[name]
        return pa.table(columns)

    def caption_rows(self, positions: NDArray[np.int64]) -> NDArray[np.int64]:
        return run_positions(*self.contents.caption_ranges(positions))

    def by_image(self, positions: NDArray[np.int64], captions: pa.Array) -> pa.Array:
        """Values for the `caption_rows` of these images, as a list for each image."""
        return pa.ListArray.from_arrays(offsets_of(self.table.caption_counts[positions]), captions)

    def with_captions(self, positions: NDArray[np.int64]) -> pa.Table:
        """These images with `captions` (whole text) and `labels` (token ids as cut, without padding)."""
        rows, labels = self.caption_rows(positions), self.contents.labels
        text = self.table.captions["text"].take(rows).cast(pa.string()).combine_chunks()
        padded = labels.rows[rows].astype(np.int32)
        ids = pa.ListArray.from_arrays(offsets_of(labels.lengths[rows]), padded[padded > 0])
        own = {"captions": self.by_image(positions, text), "labels": self.by_image(positions, ids)}
        images = self.images.take(positions)
        return pa.table({name: images[name] for name in images.column_names} | own)


def runs(positions: NDArray[np.int64]) -> Iterator[NDArray[np.int64]]:
    """A few thousand images at a time, so that memory does not grow with the dataset."""
    for start in range(0, len(positions), IMAGES_PER_RUN):
        yield positions[start : start + IMAGES_PER_RUN]


def records(table: pa.Table) -> list[dict[str, Any]]:
    """The rows as JSON objects, in which a null is an absent field."""
    names, columns = table.column_names, [column.to_pylist() for column in table.columns]
    return [
        {name: value for name, value in zip(names, row, strict=True) if value is not None}
        for row in zip(*columns, strict=True)
    ]
