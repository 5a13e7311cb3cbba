"""Shuffled batches of 64 pictures of 256 x 256, with five captions each.

The photos are built into a dataset, and exported as one HDF5 file for the h5py loader. Every loader then reads the same
epoch once untimed, which warms the page cache, starts the torch workers and shows that the batches agree: exactly for
h5py, and to a median of 35 dB for Pillow's own decoding. The figure is the median of the timed epochs that follow.
capflow's time includes shuffling and choosing captions; the peers are handed those choices.
"""

import statistics
import time
from collections.abc import Callable, Iterable
from pathlib import Path

import h5py
import numpy as np
import torch

import capflow
from benchmarks.measure import CAPFLOW, Row, measure
from benchmarks.peers.plain_loaders import JpegDataset, h5py_batches

SIZE = 256
EPOCHS = 9


def milliseconds_per_batch(epoch: Callable[[], Iterable[object]]) -> float:
    start = time.perf_counter()
    batches = sum(1 for _ in epoch())
    return (time.perf_counter() - start) * 1000 / batches


def check_agreement(ours: Iterable, theirs: Iterable, least_decibels: float) -> None:
    squared_errors = []
    for batch, (images, tokens) in zip(ours, theirs, strict=True):
        if not np.array_equal(batch.tokens, tokens):
            raise SystemExit("the loaders disagree on captions")
        pairs = zip(batch.images, np.asarray(images), strict=True)
        squared_errors += [np.mean((one.astype(np.float32) - other) ** 2) for one, other in pairs]
    worst = max(squared_errors) if least_decibels == np.inf else statistics.median(squared_errors)
    if worst > 255**2 / 10 ** (least_decibels / 10):
        raise SystemExit("the loaders disagree on pixels")


def run(data: Path, scratch: Path) -> list[Row]:
    folder, exported = scratch / "loading", scratch / "loading-hdf5"
    sources = [data / "captions_photos.json", "--images", data / "photos"]
    measure([CAPFLOW, "build", *sources, "--image-size", SIZE, "-o", folder])
    measure([CAPFLOW, "export", folder, "--to", "neuraltalk2", "-o", exported])
    dataset = capflow.open(folder)
    plan = [(batch.positions.tolist(), batch.caption_rows.tolist()) for batch in dataset.loader("train")]

    with h5py.File(exported / "data.h5") as file:
        jpegs = JpegDataset([data / "photos" / path for path in dataset.images.file_path], file["labels"][()], SIZE)
    batches = [list(zip(*choice, strict=True)) for choice in plan]
    decoding = torch.utils.data.DataLoader(jpegs, batch_sampler=batches, num_workers=2, persistent_workers=True)
    check_agreement(dataset.loader("train"), decoding, 35)
    decoding_cost = milliseconds_per_batch(lambda: decoding)

    check_agreement(dataset.loader("train"), h5py_batches(exported / "data.h5", plan), np.inf)
    own_costs, h5py_costs = [], []
    for _ in range(EPOCHS):
        own_costs.append(milliseconds_per_batch(lambda: dataset.loader("train")))
        h5py_costs.append(milliseconds_per_batch(lambda: h5py_batches(exported / "data.h5", plan)))
    job, own_cost = "Shuffled batch of 64 with captions", statistics.median(own_costs)
    return [
        Row(job, "h5py, an item at a time", "ms", own_cost, statistics.median(h5py_costs), target=3),
        Row(job, "torch loader decoding JPEGs, 2 workers", "ms", own_cost, decoding_cost, target=50),
    ]
