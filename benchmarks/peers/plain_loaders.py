"""The usual ways to feed a captioner. All are told which images and caption rows to read."""

from functools import partial

import datasets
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
            return pixels(picture, self.size), self.labels[rows]


def hugging_face_dataset(paths, tokens, size, folder):
    """The JPEGs' bytes and their label rows in a memory-mapped dataset, as `load_dataset` leaves them."""
    datasets.disable_progress_bars()
    columns = {"image": [{"bytes": path.read_bytes()} for path in paths], "tokens": [rows.tolist() for rows in tokens]}
    features = datasets.Features(image=datasets.Image(), tokens=[[datasets.Value("int64")]])
    datasets.Dataset.from_dict(columns, features).save_to_disk(folder)
    return datasets.load_from_disk(folder).with_transform(partial(resized_rows, size=size))


def resized_rows(rows, size):
    return {"image": [pixels(picture, size) for picture in rows["image"]], "tokens": np.array(rows["tokens"])}


def pixels(picture, size):
    return np.array(picture.convert("RGB").resize((size, size), Image.Resampling.BILINEAR)).transpose(2, 0, 1)
