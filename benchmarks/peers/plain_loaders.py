"""The two usual ways to feed a captioner. Both are told which images and caption rows to read."""

import h5py
import numpy as np
from PIL import Image


def h5py_batches(path, plan):
    """An item at a time from one HDF5 file with `/images`, as neuraltalk2 reads it."""
    with h5py.File(path, "r") as file:
        images, labels = file["images"], file["labels"]
        for positions, caption_rows in plan:
            items = []
            for position, rows in zip(positions, caption_rows, strict=True):
                first = min(rows)
                items.append((images[position], labels[first : max(rows) + 1][[row - first for row in rows]]))
            yield np.stack([item[0] for item in items]), np.stack([item[1] for item in items]).astype(np.int64)


class JpegDataset:
    """For `torch.utils.data.DataLoader`: Pillow decodes and resizes each picture, and the labels are in memory."""

    def __init__(self, paths, labels, size):
        self.paths, self.labels, self.size = paths, labels.astype(np.int64), size

    def __getitem__(self, item):
        position, rows = item
        with Image.open(self.paths[position]) as picture:
            resized = picture.convert("RGB").resize((self.size, self.size), Image.Resampling.BILINEAR)
        return np.array(resized).transpose(2, 0, 1), self.labels[rows]
