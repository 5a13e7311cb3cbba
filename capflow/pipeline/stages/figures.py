"""Small tables for an asset's metadata."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Rows = list[dict[str, Any]]

_BAR_WIDTH = 30
_MOST_BARS = 30


def length_histogram(lengths: NDArray[np.int64]) -> Rows:
    step = -(-int(np.percentile(lengths, 99.9) + 1) // _MOST_BARS)
    counts = np.bincount(np.minimum(lengths // step, _MOST_BARS))

    def label(bar: int) -> str:
        if bar == _MOST_BARS:
            return f"{bar * step} or more"
        return str(bar) if step == 1 else f"{bar * step}-{bar * step + step - 1}"

    return [
        {"tokens": label(bar), "captions": count, "share": "█" * round(count / counts.max() * _BAR_WIDTH)}
        for bar, count in enumerate(counts.tolist())
        if count
    ]


def commonest(names: Sequence[str], counts: NDArray[np.int64], shown: int = 20) -> Rows:
    return [
        {"token": names[at], "uses": int(counts[at])} for at in np.argsort(-counts, kind="stable")[:shown] if counts[at]
    ]


def spread_over(count: int, shown: int = 6) -> list[int]:
    """A few positions from all over, as examples."""
    return [count * step // min(shown, count) for step in range(min(shown, count))]
