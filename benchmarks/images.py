"""Filling the picture store from JPEGs, at 256 x 256, against a plain loop and against decoding alone.

The plain loop opens, converts and resizes each file with Pillow and writes it to one HDF5 dataset, as neuraltalk2
does. capflow also takes the digest of every file and shard and a perceptual hash, and flushes to disk. Bare decoding
reads each file and decodes it with libjpeg-turbo on as many threads, keeping nothing: it is the ceiling.
All three run in this process after imports, on files in the page cache; the best of two alternating rounds counts.
The stored pictures must agree with the loop's to a median of 38 dB.
"""

import shutil
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import h5py
import numpy as np
import simplejpeg
from PIL import Image

from benchmarks.measure import Row
from capflow.execution.threads import thread_count
from capflow.images.store import PictureStore
from capflow.images.store_builder import fill_store

SIZE = 256


def run(data: Path, scratch: Path) -> list[Row]:
    paths = sorted(str(path.absolute()) for path in (data / "photos").iterdir())
    work = scratch / "images"
    contenders: dict[str, Callable[[], object]] = {
        "bare": lambda: decode_only(paths),
        "pillow": lambda: pillow_loop(paths, work / "plain.h5"),
        "capflow": lambda: fill_store(paths, work / "store", work / "cache", size=SIZE),
    }
    seconds = dict.fromkeys(contenders, float("inf"))
    for _ in range(2):
        shutil.rmtree(work, ignore_errors=True)
        work.mkdir(parents=True)
        for name, contender in contenders.items():
            start = time.perf_counter()
            contender()
            seconds[name] = min(seconds[name], time.perf_counter() - start)
    check_agreement(work / "plain.h5", PictureStore(work / "store"))
    shutil.rmtree(work)
    job = f"Decode, resize and store {len(paths):,} JPEGs"
    return [
        Row(job, "Pillow loop", "s", seconds["capflow"], seconds["pillow"], target=1.7),
        Row(job, "decoding alone, same threads", "s", seconds["capflow"], seconds["bare"]),
    ]


def pillow_loop(paths: list[str], out: Path) -> None:
    with h5py.File(out, "w") as file:
        images = file.create_dataset("images", (len(paths), 3, SIZE, SIZE), np.uint8)
        for position, path in enumerate(paths):
            with Image.open(path) as image:
                resized = image.convert("RGB").resize((SIZE, SIZE), Image.Resampling.BILINEAR)
            images[position] = np.asarray(resized).transpose(2, 0, 1)


def decode_only(paths: list[str]) -> None:
    def decode_share(share: list[str]) -> None:
        for path in share:
            simplejpeg.decode_jpeg(Path(path).read_bytes())

    threads = thread_count(None)
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(decode_share, [paths[start::threads] for start in range(threads)]))


def check_agreement(plain: Path, store: PictureStore) -> None:
    with h5py.File(plain) as file:
        errors = [np.mean((store.read([row])[0] - file["images"][row].astype(float)) ** 2) for row in range(len(store))]
    if np.median(errors) > 255**2 / 10**3.8:
        raise SystemExit(f"the stored pictures differ from Pillow's: mean squared error {np.median(errors):.1f}")
