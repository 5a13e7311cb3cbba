"""What neuraltalk2 trains on, and what self-critical training and scoring need beside a version's own files."""

import dataclasses
import shutil
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa

from capflow.errors import DataError
from capflow.exports.exported_version import ExportedVersion
from capflow.exports.ngrams import write_ngrams
from capflow.exports.reference import write_reference
from capflow.records.file_names import LABELS
from capflow.vocab.info import write_info
from capflow.vocab.learned import LearnedVocabulary

BYTES_PER_WRITE = 2**24


def write_scst(version: ExportedVersion, folder: Path) -> None:
    vocab, splits = learned_vocabulary(version, "scst"), version.splits
    if "train" not in splits:
        raise DataError("scst counts n-grams in the train split, which has no images; give it some with --split")
    write_ngrams(vocab, version.records.read(splits.pop("train")), "all", folder / "train")
    held_out = version.records.read(np.sort(np.concatenate([np.empty(0, np.int64), *splits.values()])))
    write_reference(dataclasses.replace(held_out, images=_as_served(held_out.images)), folder / "reference.json")


def write_neuraltalk2(version: ExportedVersion, folder: Path) -> None:
    vocab, store = learned_vocabulary(version, "neuraltalk2"), version.open_store()
    if store is None or not store.size:
        raise DataError("neuraltalk2 needs pixels, and this dataset stores none; build with --images and --image-size")
    everything, shape = range(version.records.image_count), (3, store.size, store.size)
    images = (_as_served(run.stored).select(["split", "file_path", "id"]) for run in version.runs(everything))
    write_info(folder / "data.json", vocab, images)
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


def learned_vocabulary(version: ExportedVersion, form: str) -> LearnedVocabulary:
    if not isinstance(version.vocab, LearnedVocabulary):
        raise DataError(
            f"{form} needs token ids that count from 1, with 0 for the end of a caption, and those of "
            f"{version.vocab.tokenizer} do not; build with --vocab word:5 or --vocab bpe:10000"
        )
    return version.vocab


def _as_served(images: pa.Table) -> pa.Table:
    """With each image's partition as its `split`, since trainers disagree on where `restval` belongs."""
    return images.drop_columns("split").rename_columns({"partition": "split"})
