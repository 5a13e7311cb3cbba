"""What every benchmark shares: timing a whole process, and the row that it adds to the table."""

import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

CAPFLOW = str(Path(sys.executable).with_name("capflow"))


class Cost(NamedTuple):
    seconds: float
    megabytes: float
    output: str


class Row(NamedTuple):
    """One comparison. Both figures are costs in `unit`. A job that no peer does has only capflow's."""

    job: str
    peer: str
    unit: str
    capflow_cost: float
    peer_cost: float | None

    @classmethod
    def alone(cls, job: str, unit: str, cost: float) -> "Row":
        return cls(job, "", unit, cost, None)


def measure(command: Sequence[object]) -> Cost:
    """Wall time, peak resident memory and standard output of a command, which must succeed.

    The peak is the command's own or, if higher, that of it and its children together, sampled ten times a second.
    A megabyte is 2**20 bytes here.
    """
    os.sync()  # What an earlier command wrote is not this one's to wait for.
    start, together, ended = time.perf_counter(), [0], threading.Event()
    with subprocess.Popen([str(part) for part in command], stdout=subprocess.PIPE, text=True) as process:

        def sample() -> None:
            while not ended.wait(0.1):
                with suppress(psutil.Error):
                    parent = psutil.Process(process.pid)
                    together.append(sum(each.memory_info().rss for each in [parent, *parent.children(recursive=True)]))

        threading.Thread(target=sample, daemon=True).start()
        assert process.stdout
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        ended.set()
    if status:
        raise SystemExit(f"{command} failed:\n{output}")
    own = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Cost(seconds, max(own, *together) / 2**20, output)


def fill_page_cache(*paths: Path) -> None:
    """Otherwise whichever program runs first would wait for the disk."""
    for path in paths:
        with path.open("rb") as file:
            while file.read(1 << 20):
                pass


def median_of(run: Callable[[], Cost], times: int = 3) -> Cost:
    return sorted(run() for _ in range(times))[times // 2]


def run_peer(name: str, *arguments: object) -> Cost:
    return measure([sys.executable, "-m", f"benchmarks.peers.{name}", *arguments])
