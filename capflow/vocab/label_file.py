"""The label HDF5 file that ImageCaptioning.pytorch and neuraltalk2 read."""

import io
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from capflow.errors import DataError
from capflow.files import reading
from capflow.findings import error
from capflow.records.tokens import offsets_of
from capflow.vocab.labels import LabelRows

FORMAT = 1
MOST_ROWS = 2**32 - 1


class LabelPart(NamedTuple):
    """The rows of some images, and how many each image has."""

    rows: LabelRows
    caption_counts: NDArray[np.integer]


def label_file_bytes(parts: Callable[[], Iterable[LabelPart]], fingerprint: str | None) -> Iterator[bytes | memoryview]:
    """The file from start to end, with one part in memory at a time. `parts` is gone through several times.

    Without a fingerprint the file has no attributes, like the original scripts' files.
    """
    sizes = [(len(part.caption_counts), len(part.rows), part.rows.width) for part in parts()]
    images, captions, width = sum(size[0] for size in sizes), sum(size[1] for size in sizes), sizes[0][2]
    if captions > MOST_ROWS:
        raise DataError(f"a label file holds at most {MOST_ROWS:,} captions; divide them among several datasets")
    datasets: dict[str, tuple[tuple[int, ...], Iterator[NDArray[np.integer]]]] = {
        "label_start_ix": ((images,), (offsets[:-1] + 1 for offsets in _row_offsets(parts))),
        "label_end_ix": ((images,), (offsets[1:] for offsets in _row_offsets(parts))),
        "label_length": ((captions,), (part.rows.lengths for part in parts())),
        "labels": ((captions, width), (block.padded() for part in parts() for block in part.rows.blocks())),
    }
    layout, gaps, size = _layout({name: shape for name, (shape, _) in datasets.items()}, fingerprint)
    written = 0
    for name, gap in sorted(gaps.items(), key=itemgetter(1)):
        yield layout.between(written, gap)
        written = gap
        for values in datasets[name][1]:
            yield np.ascontiguousarray(values, "<u4").reshape(-1).view(np.uint8).data
            written += 4 * values.size
    yield layout.between(written, size)


def _row_offsets(parts: Callable[[], Iterable[LabelPart]]) -> Iterator[NDArray[np.int64]]:
    first_row = 0
    for part in parts():
        yield first_row + offsets_of(part.caption_counts)
        first_row += len(part.rows)


def _layout(shapes: dict[str, tuple[int, ...]], fingerprint: str | None) -> tuple["_SparseFile", dict[str, int], int]:
    """What HDF5 writes of a file whose datasets are not filled in, where each of them starts, and the file's size.

    HDF5 can crash the process when the disk fills, so it only lays the file out, in memory.
    """
    import h5py

    reserved = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    reserved.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
    layout = _SparseFile()
    with h5py.File(layout, "w") as file:
        if fingerprint:
            file.attrs["capflow_format"] = FORMAT
            file.attrs["vocab_fingerprint"] = fingerprint
        gaps = {
            name: file.create_dataset(name, shape, "<u4", dcpl=reserved, track_times=False).id.get_offset()
            for name, shape in shapes.items()
        }
        size = file.id.get_filesize()
    return layout, {name: gap for name, gap in gaps.items() if gap is not None}, size


class _SparseFile(io.BytesIO):
    """Keeps what is written to it, and takes no memory for the gaps between."""

    def __init__(self) -> None:
        self._writes: list[tuple[int, bytes]] = []

    def write(self, data: Any, /) -> int:
        self._writes.append((self.tell(), bytes(data)))
        self.seek(len(data), io.SEEK_CUR)
        return len(data)

    def between(self, start: int, end: int) -> bytes:
        part = bytearray(end - start)
        for at, data in self._writes:
            if start <= at < end:
                part[at - start : at - start + len(data)] = data
        return bytes(part)


class LabelFile:
    """Image `i` owns `rows[starts[i]:ends[i]]`, counted from 0. No HDF5 handle stays open, and it pickles as a path."""

    def __init__(self, path: Path) -> None:
        import h5py

        self.path = path.absolute()
        with reading(path):
            stream = path.open("rb")
        try:
            # Through a stream, HDF5 takes no lock and does not mind that the user has the file open too.
            with stream, h5py.File(stream, "r") as file:
                if file.attrs.get("capflow_format", FORMAT) > FORMAT:
                    raise self._fault("was written by a newer capflow", "upgrade it")
                self.fingerprint: str | None = file.attrs.get("vocab_fingerprint")
                self.rows = self._array(file, "labels", 2)
                self._first_rows = self._array(file, "label_start_ix", 1)
                self._last_rows = self._array(file, "label_end_ix", 1)
                self._lengths = self._array(file, "label_length", 1) if "label_length" in file else None
        except (OSError, KeyError, RuntimeError) as fault:
            raise self._fault(f"is not a whole HDF5 file ({fault})", "copy or build it again") from None
        self.image_count = len(self._first_rows)
        if self.image_count != len(self._last_rows):
            raise self._fault("has label_start_ix and label_end_ix of different lengths", "build it again")

    def __reduce__(self) -> tuple[type["LabelFile"], tuple[Path]]:
        return LabelFile, (self.path,)

    @cached_property
    def starts(self) -> NDArray[np.int64]:
        return self._first_rows.astype(np.int64) - 1

    @cached_property
    def ends(self) -> NDArray[np.int64]:
        return self._last_rows.astype(np.int64)

    def ranges(self, positions: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Each image's first row, and how many it has. Unlike `starts` and `ends`, it copies nothing whole."""
        starts = self._first_rows[positions].astype(np.int64) - 1
        return starts, self._last_rows[positions].astype(np.int64) - starts

    @cached_property
    def lengths(self) -> NDArray[Any]:
        """As stored. The original loaders never read them, so a file may leave them out."""
        return np.count_nonzero(self.rows, axis=1) if self._lengths is None else self._lengths

    def _array(self, file: Any, name: str, dimensions: int) -> NDArray[Any]:
        dataset = file.get(name)
        if getattr(dataset, "ndim", None) != dimensions or dataset.dtype.kind not in "iu":
            raise self._fault(f"has no {dimensions}-dimensional integer dataset {name!r}", "give a label file")
        offset = dataset.id.get_offset()
        if offset is None or not dataset.size:
            return np.asarray(dataset[()])
        return np.asarray(np.memmap(self.path, dataset.dtype, "r", offset, dataset.shape))

    def _fault(self, cause: str, remedy: str) -> DataError:
        return DataError(error("bad-label-file", cause, remedy, file=self.path))
