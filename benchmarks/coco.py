"""Opening and querying `instances_train.json`, beside pycocotools, faster-coco-eval and hotcoco.

Each library runs in its own process, with the JSON in the page cache. Times start after the imports and end with the
first image's annotations in hand. capflow's first open writes its index and flushes it to disk; a later open is a new
process. capflow's first open is the median of three, and each peer opens once. Memory is the peak resident size of the
opening process, which for a peer also runs the queries.

Each query is the best of three passes. One asks for every image in a shuffled order, as an epoch does, and the other
filters all annotations. The answers of all libraries must agree.
Worker memory is the growth of the unique set size of each of four forked processes that decode every record.
"""

import hashlib
import importlib
import json
import multiprocessing
import random
import shutil
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.measure import Row, fill_page_cache, measure

FILE = "instances_train.json"
PEERS = {"pycocotools": "pycocotools.coco", "faster-coco-eval": "faster_coco_eval", "hotcoco": "hotcoco"}
WORKERS = 4
COMPARED_IMAGES = 2000
MEDIUM_AREA = [32**2, 96**2]


def run(data: Path, scratch: Path) -> list[Row]:
    file, cache = data / FILE, scratch / "coco-cache"
    first = _first_open(file, cache)
    ours = _in_process("queries", "capflow", file, cache)
    workers = _in_process("workers", "capflow", file, cache)
    shutil.rmtree(cache)
    peers = {name: _in_process("queries", name, file, cache) for name in PEERS}
    for name, peer in peers.items():
        if peer["answers"] != ours["answers"]:
            raise SystemExit(f"capflow and {name} give different answers")

    def rows(job: str, unit: str, cost: float, figure: str) -> list[Row]:
        return [Row(job, name, unit, cost, peer[figure]) for name, peer in peers.items()]

    return [
        *rows("First open", "s", first["open"], "open"),
        *rows("First open, memory", "MB", first["megabytes"], "megabytes"),
        *rows("Later open", "s", ours["open"], "open"),
        *rows("One image's annotations", "µs", ours["image"], "image"),
        *rows("Filter by category and area", "ms", ours["filter"], "filter"),
        Row.alone("Memory that a forked worker adds", "MB", workers["added"]),
    ]


def _first_open(file: Path, cache: Path) -> dict[str, Any]:
    """The middle of three."""
    runs = []
    for _ in range(3):
        shutil.rmtree(cache, ignore_errors=True)
        fill_page_cache(file)
        runs.append(_in_process("open", "capflow", file, cache))
    return sorted(runs, key=lambda figures: figures["open"])[1]


def _in_process(task: str, library: str, file: Path, cache: Path) -> dict[str, Any]:
    cost = measure([sys.executable, "-m", "benchmarks.coco", task, library, file, cache])
    return json.loads(cost.output.splitlines()[-1]) | {"megabytes": cost.megabytes}


def _task(task: str, library: str, file: str, cache: str) -> dict[str, Any]:
    opener = importlib.import_module(PEERS.get(library, "capflow.coco.api")).COCO
    opener = partial(opener, cache_dir=cache) if library == "capflow" else opener
    start = time.perf_counter()
    coco = opener(file)
    coco.loadAnns(coco.getAnnIds(imgIds=[coco.getImgIds()[0]]))
    figures = {"open": time.perf_counter() - start}
    if task == "workers":
        return figures | {"added": _memory_of_workers(coco)}
    return figures | _queries(coco) if task == "queries" else figures


def _queries(coco: Any) -> dict[str, Any]:
    images = sorted(coco.getImgIds())
    random.Random(0).shuffle(images)
    category = min(coco.getCatIds())

    def each_image() -> None:
        for image in images:
            coco.loadAnns(coco.getAnnIds(imgIds=[image]))

    def filtered() -> list[int]:
        return coco.getAnnIds(catIds=[category], areaRng=MEDIUM_AREA)

    figures = {"image": _best_seconds(each_image) / len(images) * 1e6, "filter": _best_seconds(filtered) * 1e3}
    found = (ann for image in images[:COMPARED_IMAGES] for ann in coco.loadAnns(coco.getAnnIds(imgIds=[image])))
    answers = sorted((ann["id"], ann["image_id"], ann["category_id"], [*map(float, ann["bbox"])]) for ann in found)
    return figures | {"answers": hashlib.sha256(json.dumps([answers, sorted(filtered())]).encode()).hexdigest()}


def _best_seconds(job: Callable[[], object]) -> float:
    times = []
    for _ in range(3):
        start = time.perf_counter()
        job()
        times.append(time.perf_counter() - start)
    return min(times)


def _memory_of_workers(coco: Any) -> float:
    import psutil

    context = multiprocessing.get_context("fork")
    added, all_done = context.SimpleQueue(), context.Barrier(WORKERS, timeout=600)

    def read_everything() -> None:
        before = psutil.Process().memory_full_info().uss
        for image in coco.imgs:
            coco.loadImgs(image)
            coco.loadAnns(coco.getAnnIds(imgIds=image))
        # A page counts as shared only while another process maps it too.
        all_done.wait()
        added.put(psutil.Process().memory_full_info().uss - before)
        all_done.wait()

    workers = [context.Process(target=read_everything) for _ in range(WORKERS)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    if any(worker.exitcode for worker in workers):
        raise SystemExit("a worker failed")
    return max(added.get() for _ in workers) / 2**20


if __name__ == "__main__":
    print(json.dumps(_task(*sys.argv[1:])))
