"""Tokenised captions as columns, so that later work is done once per distinct word."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


def offsets_of(lengths: NDArray[np.integer]) -> NDArray[np.int64]:
    """Where each of several consecutive runs starts, and where the last one ends."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def run_positions(starts: NDArray[np.integer], lengths: NDArray[np.integer]) -> NDArray[np.int64]:
    """Every position of the given runs: starts [5, 0] and lengths [2, 3] give [5, 6, 0, 1, 2]."""
    offsets = offsets_of(lengths)
    positions: NDArray[np.int64] = np.repeat(starts - offsets[:-1], lengths)
    positions += np.arange(offsets[-1])
    return positions


@dataclass(frozen=True)
class Tokens:
    """Caption `i` is `[words[w] for w in ids[offsets[i]:offsets[i + 1]]]`.

    `words` are distinct, in no promised order, and some may be unused.
    """

    words: list[str]
    ids: NDArray[np.int32]
    offsets: NDArray[np.int64]

    @classmethod
    def from_lists(cls, captions: Iterable[Sequence[str]]) -> "Tokens":
        """The plain way in, for a few captions."""
        numbers: dict[str, int] = {}
        rows = [[numbers.setdefault(word, len(numbers)) for word in caption] for caption in captions]
        ids = np.array([number for row in rows for number in row], np.int32)
        return cls(list(numbers), ids, offsets_of(np.array([len(row) for row in rows], np.int64)))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, caption: int) -> list[str]:
        return [self.words[word] for word in self.ids[self.offsets[caption] : self.offsets[caption + 1]]]

    @property
    def lengths(self) -> NDArray[np.int64]:
        return np.diff(self.offsets)

    def select(self, keep: NDArray[np.bool_]) -> "Tokens":
        """The captions where `keep` is true."""
        if keep.all():
            return self
        lengths = self.lengths
        return Tokens(self.words, self.ids[np.repeat(keep, lengths)], offsets_of(lengths[keep]))
