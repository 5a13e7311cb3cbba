"""WebDataset tar shards, with each picture's original bytes."""

import hashlib
import io
import json
import tarfile
from collections.abc import Iterable, Iterator
from itertools import count
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from capflow.errors import DataError
from capflow.exports.exported import Exported, records, runs
from capflow.findings import Finding, error
from capflow.images.decoder import extension_of, quiet_pillow
from capflow.loading.sampler import shuffled
from capflow.sources.picture_files import PictureError
from capflow.sources.picture_refs import PictureRef, picture_refs

SHARD_BYTES = 2**28

Sample = dict[str, bytes]


def write_webdataset(exported: Exported, folder: Path) -> None:
    if exported.contents.store is None or not exported.roots:
        raise DataError("webdataset needs the original pictures, and this dataset names none; build with --images")
    faults: list[Finding] = []
    with quiet_pillow():
        for split, positions in exported.splits.items():
            # Readers shuffle only within a buffer, and sources are often sorted by subject.
            order = shuffled(positions, seed=0, epoch=0) if split == "train" else positions
            _write_shards(_samples(exported, order, faults), folder, split)
    if faults:
        raise DataError(faults)


def _samples(exported: Exported, positions: NDArray[np.int64], faults: list[Finding]) -> Iterator[Sample]:
    """Members are named by position and by real format, so no name from a caption file reaches the archive.

    After the first fault the rest are only checked.
    """
    contents = exported.contents
    assert contents.store is not None
    for run in runs(positions):
        images = records(exported.with_captions(run))
        refs = picture_refs(contents.images.take(run), exported.roots)
        digests = contents.store.digests(contents.picture_rows[run])
        for position, image, ref, digest in zip(run.tolist(), images, refs, digests, strict=True):
            try:
                picture = _original(ref, digest)
            except PictureError as fault:
                faults.append(error(fault.code, f"{image['file_path']} {fault.cause}", fault.remedy, file=ref))
            if not faults:
                yield {
                    f"{position:09}.{extension_of(picture)}": picture,
                    f"{position:09}.json": json.dumps(image).encode(),
                    f"{position:09}.txt": image["captions"][0].encode(),
                }


def _original(ref: PictureRef, digest: bytes) -> bytes:
    picture = ref.read()
    if hashlib.sha256(picture).digest() != digest:
        raise PictureError(
            "changed-image", "is not the file that this version was built from", "restore it, or rebuild"
        )
    return picture


def _write_shards(samples: Iterable[Sample], folder: Path, split: str) -> None:
    rest, numbers = iter(samples), count()
    for first in rest:
        with tarfile.open(folder / f"{split}-{next(numbers):06}.tar", "w", format=tarfile.USTAR_FORMAT) as shard:
            _add(shard, first)
            while shard.offset < SHARD_BYTES and (sample := next(rest, None)):
                _add(shard, sample)


def _add(shard: tarfile.TarFile, sample: Sample) -> None:
    for name, data in sample.items():
        member = tarfile.TarInfo(name)
        member.size = len(data)
        shard.addfile(member, io.BytesIO(data))
