"""What every benchmark shares: timing a whole process, and the row that it adds to the table."""

import os
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

CAPFLOW = str(Path(sys.executable).with_name("capflow"))


class Cost(NamedTuple):
    seconds: float
    megabytes: float
    output: str


class Row(NamedTuple):
    """One comparison. Both figures are costs in `unit`, so the ratio is how many times better capflow is."""

    job: str
    peer: str
    unit: str
    capflow_cost: float
    peer_cost: float
    target: float | None = None

    @property
    def ratio(self) -> float:
        return self.peer_cost / self.capflow_cost


def measure(command: Sequence[object]) -> Cost:
    """Wall time, peak resident memory and standard output of a command, which must succeed."""
    start = time.perf_counter()
    with subprocess.Popen([str(part) for part in command], stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
    if status:
        raise SystemExit(f"{command} failed:\n{output}")
    return Cost(seconds, usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10), output)
