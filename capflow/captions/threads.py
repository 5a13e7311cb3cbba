"""Overlapping batches, so that one is in Arrow or NumPy while another holds the interpreter."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Batch = TypeVar("Batch")
Result = TypeVar("Result")

# Parsing holds the interpreter for over half of the time, so a third thread would only add memory.
_THREADS = 2


def map_batches(work: Callable[[Batch], Result], batches: Iterable[Batch]) -> list[Result]:
    listed = list(batches)
    if len(listed) < 2:
        return list(map(work, listed))
    with ThreadPoolExecutor(_THREADS) as pool:
        return list(pool.map(work, listed))
