"""The label HDF5 file that ImageCaptioning.pytorch and neuraltalk2 read."""

import io
from functools import cached_property
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from capflow.errors import DataError
from capflow.files import reading
from capflow.findings import error
from capflow.vocab.labels import Labels

FORMAT = 1


def write_label_file(path: Path, labels: Labels, caption_offsets: NDArray[np.int64], fingerprint: str | None) -> None:
    """Without a fingerprint the file has no attributes, like the original scripts' files.

    HDF5 can crash the process when the disk fills, so it only lays the file out, in memory, with a gap for the rows.
    """
    small = {
        "label_start_ix": caption_offsets[:-1] + 1,
        "label_end_ix": caption_offsets[1:],
        "label_length": labels.lengths,
    }
    rows = np.ascontiguousarray(labels.rows, "<u4")
    reserved = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    reserved.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
    layout = io.BytesIO()
    with h5py.File(layout, "w") as file:
        if fingerprint:
            file.attrs["capflow_format"] = FORMAT
            file.attrs["vocab_fingerprint"] = fingerprint
        for name, values in small.items():
            file.create_dataset(name, data=np.asarray(values, "<u4"), track_times=False)
        gap = file.create_dataset("labels", rows.shape, rows.dtype, dcpl=reserved, track_times=False).id.get_offset()
    with path.open("wb") as out:
        out.write(layout.getbuffer())
        out.seek(gap or 0)
        out.write(rows.data)


class LabelFile:
    """Image `i` owns `rows[starts[i]:ends[i]]`, counted from 0. No HDF5 handle stays open, and it pickles as a path."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        with reading(path):
            stream = path.open("rb")
        try:
            # Through a stream, HDF5 takes no lock and does not mind that the user has the file open too.
            with stream, h5py.File(stream, "r") as file:
                if file.attrs.get("capflow_format", FORMAT) > FORMAT:
                    raise self._fault("was written by a newer capflow; upgrade it")
                self.fingerprint: str | None = file.attrs.get("vocab_fingerprint")
                self.rows = self._array(file, "labels", 2)
                self.starts: NDArray[np.int64] = self._array(file, "label_start_ix", 1).astype(np.int64) - 1
                self.ends: NDArray[np.int64] = self._array(file, "label_end_ix", 1).astype(np.int64)
                self._lengths = self._array(file, "label_length", 1) if "label_length" in file else None
        except (OSError, KeyError, RuntimeError) as fault:
            raise self._fault(f"is not a whole HDF5 file ({fault}); copy or build it again") from None
        if len(self.starts) != len(self.ends):
            raise self._fault("has label_start_ix and label_end_ix of different lengths; build it again")

    def __reduce__(self) -> tuple[type["LabelFile"], tuple[Path]]:
        return LabelFile, (self.path,)

    @cached_property
    def lengths(self) -> NDArray[Any]:
        """As stored. The original loaders never read them, so a file may leave them out."""
        return np.count_nonzero(self.rows, axis=1) if self._lengths is None else self._lengths

    def _array(self, file: h5py.File, name: str, dimensions: int) -> NDArray[Any]:
        dataset = file.get(name)
        if not isinstance(dataset, h5py.Dataset) or dataset.ndim != dimensions or dataset.dtype.kind not in "iu":
            raise self._fault(f"has no {dimensions}-dimensional integer dataset {name!r}; give a label file")
        offset = dataset.id.get_offset()
        if offset is None or not dataset.size:
            return np.asarray(dataset[()])
        return np.asarray(np.memmap(self.path, dataset.dtype, "r", offset, dataset.shape))

    def _fault(self, message: str) -> DataError:
        return DataError(error("bad-label-file", message, file=self.path))
