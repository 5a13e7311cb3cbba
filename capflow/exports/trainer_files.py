"""What neuraltalk2 trains on, and what self-critical training and scoring need beside a version's own files."""

import dataclasses
import shutil
from pathlib import Path

import h5py
import numpy as np

from capflow.errors import DataError
from capflow.exports.exported import Exported
from capflow.exports.ngrams import write_ngrams
from capflow.exports.reference import write_reference
from capflow.records.caption_table import CaptionTable
from capflow.vocab.info import write_info

BYTES_PER_WRITE = 2**24


def write_scst(exported: Exported, folder: Path) -> None:
    table = _as_served(exported.table)
    training = np.zeros(len(table.images), np.bool_)
    training[exported.contents.splits.get("train", np.empty(0, np.int64))] = True
    if not training.any():
        raise DataError("scst counts n-grams in the train split, which has no images; give it some with --split")
    write_ngrams(exported.contents.vocab, table.select(training), "all", folder / "train")
    write_reference(table, folder / "reference.json")


def write_neuraltalk2(exported: Exported, folder: Path) -> None:
    contents = exported.contents
    if contents.store is None or not contents.store.size:
        raise DataError("neuraltalk2 needs pixels, and this dataset stores none; build with --images and --image-size")
    images = _as_served(exported.table).images
    write_info(folder / "data.json", contents.vocab, images.select(["split", "file_path", "id"]))
    shutil.copyfile(contents.labels.path, folder / "data.h5")
    size = contents.store.size
    step = max(BYTES_PER_WRITE // (3 * size * size), 1)
    # Through a stream, a full disk is an OSError. HDF5's own driver crashes the process.
    with (folder / "data.h5").open("r+b") as stream, h5py.File(stream, "r+") as file:
        pixels = file.create_dataset("images", (len(images), 3, size, size), np.uint8, track_times=False)
        for start in range(0, len(images), step):
            pixels[start : start + step] = contents.store.read(contents.picture_rows[start : start + step])


def _as_served(table: CaptionTable) -> CaptionTable:
    """With `restval` renamed to the split that serves it, since each trainer has its own idea of where it belongs."""
    images = table.images.drop_columns("split").rename_columns({"partition": "split"})
    return dataclasses.replace(table, images=images)
