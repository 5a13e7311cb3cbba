"""`capflow build --max-length 32` on web pairs, as a whole process with its workers.

`DATA/web` holds Parquet files of 500,000 pairs with the columns URL and TEXT. The first six are the 3 million pairs,
which Hugging Face datasets and tokenizers get too. The rows for 12 and 30 million are made if there are that many.

At 3 million, capflow's figures are the medians of three rounds, and the peer runs once. The larger builds run once.
"""

import shutil
import sys
from pathlib import Path
from statistics import median_low

import pyarrow.parquet as pq

from benchmarks.measure import CAPFLOW, Cost, Row, fill_page_cache, measure, run_peer

PAIRS_PER_FILE = 500_000
PEER = "datasets with tokenizers"
# Private memory is what the process could not give back: mapped files do not count.
FIRST_BATCH = """
import re, sys, threading, time
from pathlib import Path

peak = [0]
def watch():
    while True:
        peak.append(int(re.search(r"RssAnon:\\s*(\\d+)", Path("/proc/self/status").read_text())[1]))
        time.sleep(0.002)
threading.Thread(target=watch, daemon=True).start()
import capflow
next(iter(capflow.open(sys.argv[1]).loader("train")))
print(max(peak) / 1024)
"""


def run(data: Path, scratch: Path) -> list[Row]:
    files, folder = sorted((data / "web").glob("*.parquet")), scratch / "web"
    fill_page_cache(*files[:6])
    peer = run_peer("datasets_bpe", scratch / "peer", 32, *files[:6])
    shutil.rmtree(scratch / "peer")
    more = scratch / "more.parquet"
    pq.write_table(pq.read_table(files[6])[:30_000], more)
    firsts, additions = [], []
    for _ in range(3):
        firsts.append(_first_build(files[:6], folder))
        additions.append(measure([CAPFLOW, "build", *files[:6], more, "-o", folder]))
        if "1 of 7 files parsed" not in additions[-1].output:
            raise SystemExit(f"old files were parsed again:\n{additions[-1].output}")
    first, addition = median_low(firsts), median_low(additions)
    rows = [
        Row("Build 3 million pairs", PEER, "s", first.seconds, peer.seconds),
        Row("Build 3 million pairs, peak memory", PEER, "MB", first.megabytes, peer.megabytes),
        Row("Add 1% in a new file", "the first build", "s", addition.seconds, first.seconds),
    ]
    for millions in (12, 30):
        if len(files) >= (count := millions * 10**6 // PAIRS_PER_FILE):
            rows += _larger(millions, _first_build(files[:count], folder), folder)
    return rows


def _larger(millions: int, cost: Cost, folder: Path) -> list[Row]:
    job = f"Build {millions} million pairs"
    batch = float(measure([sys.executable, "-c", FIRST_BATCH, folder]).output)
    stored = sum({stat.st_ino: stat.st_size for stat in map(Path.lstat, folder.rglob("*"))}.values())
    print(f"{millions} million pairs take {stored / 1e9:.1f} GB on disk", flush=True)
    return [
        Row.alone(job, "s", cost.seconds),
        Row.alone(f"{job}, peak memory", "MB", cost.megabytes),
        Row.alone(f"First batch of {millions} million pairs, private memory", "MB", batch),
    ]


def _first_build(files: list[Path], folder: Path) -> Cost:
    shutil.rmtree(folder, ignore_errors=True)
    fill_page_cache(*files)
    return measure([CAPFLOW, "build", *files, "--max-length", 32, "-o", folder])
