"""Small tables that several stages put in their results."""

from collections.abc import Sequence

import msgspec
import numpy as np
from numpy.typing import NDArray

_MOST_BARS = 30


class LengthBar(msgspec.Struct):
    tokens: str
    captions: int


class TokenUses(msgspec.Struct):
    token: str
    uses: int


def length_histogram(counts: NDArray[np.int64]) -> list[LengthBar]:
    """`counts[n]` captions have `n` tokens. The longest thousandth does not stretch the scale."""
    usual = int(np.searchsorted(np.cumsum(counts), 0.999 * counts.sum()))
    step = -(-(usual + 1) // _MOST_BARS)
    bars = np.bincount(np.minimum(np.arange(len(counts)) // step, _MOST_BARS), counts).astype(np.int64)

    def label(bar: int) -> str:
        if bar == _MOST_BARS:
            return f"{bar * step} or more"
        return str(bar) if step == 1 else f"{bar * step}-{bar * step + step - 1}"

    return [LengthBar(label(bar), count) for bar, count in enumerate(bars.tolist()) if count]


def commonest(names: Sequence[str], counts: NDArray[np.int64], shown: int = 20) -> list[TokenUses]:
    return [TokenUses(names[at], int(counts[at])) for at in np.argsort(-counts, kind="stable")[:shown] if counts[at]]


def spread_over(count: int, shown: int = 6) -> list[int]:
    """A few positions from all over, as examples."""
    return [count * step // min(shown, count) for step in range(min(shown, count))]
