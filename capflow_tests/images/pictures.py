"""Made-up pictures, and a store that is built version after version."""

import numpy as np
from PIL import Image

from capflow.images.store import PictureStore
from capflow.images.store_builder import fill_store


def blotches(seed, size=(24, 16)):
    """A smooth picture that differs for every seed."""
    cells = np.random.default_rng(seed).integers(256, size=(6, 6, 3), dtype=np.uint8)
    return Image.fromarray(cells).resize(size, Image.Resampling.BICUBIC)


def write_pictures(folder, seeds, size=(24, 16)):
    folder.mkdir(exist_ok=True)
    for seed in seeds:
        blotches(seed, size).save(folder / f"{seed}.jpg", quality=90)
    return [str(folder / f"{seed}.jpg") for seed in seeds]


def by_pillow(image, side):
    return np.asarray(image.convert("RGB").resize((side, side), Image.Resampling.BILINEAR)).transpose(2, 0, 1)


def decibels(one, other):
    return 10 * np.log10(255**2 / (np.mean((one.astype(float) - other) ** 2) + 1e-9))


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


class Versions:
    """Each `fill` writes a new folder, with the last as the previous one."""

    def __init__(self, folder):
        self.folder = folder
        self.cache = folder / "cache"
        self.last = None
        self.count = 0

    def fill(self, paths, **settings):
        self.count += 1
        out = self.folder / f"v{self.count}"
        settings = {"size": 8, "workers": 2, "previous": self.last, **settings}
        filled = fill_store([str(path) for path in paths], out, self.cache, **settings)
        self.last = out
        return filled

    def shards(self):
        return {file.name: file.stat().st_ino for file in self.last.glob("*.h5")}

    def pixels(self):
        store = PictureStore(self.last)
        return store.read(range(len(store)))
