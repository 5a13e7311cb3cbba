"""The `neuraltalk2` export: an info JSON, and one HDF5 file with both labels and pixels."""

import shutil
from pathlib import Path

import h5py
import numpy as np

from capflow.errors import DataError
from capflow.exports.exported_version import ExportedVersion, with_partition_as_split
from capflow.records.file_names import LABELS
from capflow.vocab.info import write_info

BYTES_PER_WRITE = 2**24


def write_neuraltalk2(version: ExportedVersion, folder: Path) -> None:
    vocab, store = version.learned_vocabulary("neuraltalk2"), version.open_store()
    if store is None or not store.size:
        raise DataError("neuraltalk2 needs pixels, and this dataset stores none; build with --images and --image-size")
    everything, shape = range(version.records.image_count), (3, store.size, store.size)
    images = (with_partition_as_split(run.stored) for run in version.runs(everything))
    write_info(folder / "data.json", vocab, (table.select(["split", "file_path", "id"]) for table in images))
    shutil.copyfile(version.folder / LABELS, folder / "data.h5")
    step = max(BYTES_PER_WRITE // int(np.prod(shape)), 1)
    # Through a stream, a full disk is an OSError. HDF5's own driver crashes the process.
    with (folder / "data.h5").open("r+b") as stream, h5py.File(stream, "r+") as file:
        pixels = file.create_dataset("images", (len(everything), *shape), np.uint8, track_times=False)
        for run in version.runs(everything):
            # Opening it anew lets go of the pages that were read.
            store, rows = version.open_store() or store, np.asarray(run.stored["picture"])
            for start in range(0, len(rows), step):
                batch, first = store.read(rows[start : start + step]), run.positions[start]
                pixels[first : first + len(batch)] = batch
