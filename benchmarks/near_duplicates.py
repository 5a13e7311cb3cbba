"""Hits and false alarms of the near-duplicate search: `python -m benchmarks.near_duplicates PHOTOS`.

PHOTOS is a folder of photographs that all differ. Each alteration is tried alone, beside the originals: a hit is
a copy in its original's group. A false alarm is a pair of different photographs, or of their copies, in one group.
The sample's drawn scenes are tried the same way, also against themselves in other colours.
Last, the search runs on a million made-up hashes, among which near-duplicates are planted.
"""

import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow as pa
from PIL import Image, ImageEnhance, ImageOps

from capflow.images.decode_tasks import DecodeTask, decode_pictures
from capflow.images.duplicates import MAX_DIFFERENT_BITS, duplicate_groups
from capflow.images.index import INDEX_ROW, Recipe, blank_rows, index_batch
from capflow.images.perceptual import THUMBNAIL_BYTES
from capflow.sources.picture_refs import PictureRef

SCENES = Path(__file__).resolve().parent.parent / "data" / "sample" / "images"


def scaled(factor: float, method: Image.Resampling) -> Callable[[Image.Image], Image.Image]:
    return lambda image: image.resize((round(image.width * factor), round(image.height * factor)), method)


# What is done to a picture, then the format and quality that it is saved in.
ALTERATIONS = {
    "JPEG quality 75": (Image.Image.copy, "JPEG", 75),
    "JPEG quality 30": (Image.Image.copy, "JPEG", 30),
    "WebP quality 50": (Image.Image.copy, "WEBP", 50),
    "half size": (scaled(0.5, Image.Resampling.LANCZOS), "JPEG", 75),
    "quarter size": (scaled(0.25, Image.Resampling.BILINEAR), "JPEG", 75),
    "half size, nearest neighbour": (scaled(0.5, Image.Resampling.NEAREST), "JPEG", 75),
    "double size": (scaled(2, Image.Resampling.BICUBIC), "JPEG", 75),
    "squeezed to 224 x 224": (lambda image: image.resize((224, 224)), "JPEG", 75),
    "3% brighter": (lambda image: ImageEnhance.Brightness(image).enhance(1.03), "JPEG", 75),
    "1% cut from each side": (
        lambda image: ImageOps.crop(image, (image.width // 100, image.height // 100)),
        "JPEG",
        75,
    ),
    "5% cut from each side": (lambda image: ImageOps.crop(image, (image.width // 20, image.height // 20)), "JPEG", 75),
    "mirrored": (ImageOps.mirror, "JPEG", 75),
    "red and blue swapped": (lambda image: Image.merge("RGB", image.split()[::-1]), "JPEG", 75),
}


def pairs_within(groups: np.ndarray) -> int:
    sizes = np.unique(groups, return_counts=True, axis=0)[1]
    return int((sizes * (sizes - 1) // 2).sum())


def try_alterations(folder: Path, scratch: Path) -> None:
    originals = sorted(path for path in folder.rglob("*") if path.suffix.lower() in (".jpg", ".jpeg", ".png"))
    count = len(originals)
    print(f"{count} pictures in {folder}; {2 * count * (count - 1):,} pairs of different pictures in each row")
    for name, (alter, kind, quality) in ALTERATIONS.items():
        copies = [scratch / f"{number}" for number in range(count)]
        for original, copy in zip(originals, copies, strict=True):
            with Image.open(original) as image:
                alter(ImageOps.exif_transpose(image).convert("RGB")).save(copy, kind, quality=quality)
        refs = [PictureRef(str(path)) for path in originals + copies]
        decoded = decode_pictures(DecodeTask(blank_rows(len(refs)), {}, refs, Recipe(0), None, 2, Path()))
        groups = duplicate_groups(pa.table(index_batch(decoded.rows)))
        hits = int((groups[:count] == groups[count:]).sum())
        print(f"  {name:30} {hits:5} hits {pairs_within(groups) - hits:5} false alarms")


def try_a_million(count: int = 1_000_000, planted: int = 10_000) -> None:
    """A tenth of the hashes are the same, as those of plain pictures are."""
    random = np.random.default_rng(0)
    records = blank_rows(count)
    records["ok"] = True
    records["sha256"] = np.frombuffer(random.bytes(32 * count), "S32")
    records["thumbnail"] = np.frombuffer(random.bytes(THUMBNAIL_BYTES * count), INDEX_ROW["thumbnail"])
    records["perceptual_hash"][: -count // 10] = random.integers(2**64, size=count - count // 10, dtype=np.uint64)
    flips = np.bitwise_or.reduce(1 << random.integers(64, size=(MAX_DIFFERENT_BITS, planted), dtype=np.uint64))
    records["perceptual_hash"][planted : 2 * planted] = records["perceptual_hash"][:planted] ^ flips
    records["thumbnail"][planted : 2 * planted] = records["thumbnail"][:planted]
    index = pa.table(index_batch(records))
    start = time.perf_counter()
    groups = duplicate_groups(index)
    seconds = time.perf_counter() - start
    hits = int((groups[:planted] == groups[planted : 2 * planted]).sum())
    print(
        f"{count:,} hashes in {seconds:.1f} s: {hits:,} of {planted:,} hits, {pairs_within(groups) - hits} false alarms"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        for pictures in (Path(sys.argv[1]), SCENES):
            try_alterations(pictures, Path(temporary))
    try_a_million()
