"""The original scripts' output as a dataset."""

import os

from capflow.loading.dataset import Dataset
from capflow.loading.file_pair import open_pair


def open_legacy(json_file: str | os.PathLike[str], h5_file: str | os.PathLike[str]) -> Dataset:
    """Open an info JSON and its label HDF5, as neuraltalk2's or ImageCaptioning.pytorch's scripts write them."""
    return Dataset(open_pair(json_file, h5_file))
