"""Many words as one line of symbols, on which a merge costs only as much as it has occurrences."""

import gc
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise

from capflow.vocab.codes import Pair

END = "</w>"
CONTINUED = "@@"

# The places of `</w>` itself, and one to part a word from the next.
SPARE_PLACES = len(END) + 1


@contextmanager
def collector_paused() -> Iterator[None]:
    """Merging makes lists by the hundred thousand and no cycles; searching them for cycles adds a third to its time."""
    was_running = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_running:
            gc.enable()


class Symbols:
    """A place is the gap before a character. `left[place]` and `right[place]` are the symbols that meet there.

    Both are empty inside a symbol, and one is at either end of a word. As a symbol covers one place for each of
    its characters, its length leads to its neighbours.
    """

    def __init__(self, words: Sequence[str], version: str = "0.2") -> None:
        self.right: list[str] = []
        self._starts = [0]
        spare = [""] * SPARE_PLACES
        for word in words:
            self.right += word
            self.right += spare
            if version == "0.2":
                self.right[-SPARE_PLACES - 1] += END
            else:
                self.right[-SPARE_PLACES] = END
            self._starts.append(len(self.right))
        self.left = ["", *self.right]

    def pairs(self) -> dict[Pair, list[int]]:
        """The places where each pair of symbols meets, in rising order."""
        places: dict[Pair, list[int]] = defaultdict(list)
        left = self.left
        for place, symbol in enumerate(self.right):
            if symbol and left[place]:
                places[left[place], symbol].append(place)
        return places

    def merge(self, first: str, second: str, places: list[int]) -> list[tuple[str, str, list[int]]]:
        """Join the pair at those of the rising `places` that still hold it. Returns the pairs that this forms."""
        left, right = self.left, self.right
        joined, back, forth = first + second, len(first), len(second)
        before: dict[str, list[int]] = defaultdict(list)
        after: dict[str, list[int]] = defaultdict(list)
        for place in places:
            if left[place] == first and right[place] == second:
                start, end = place - back, place + forth
                left[place] = right[place] = ""
                right[start] = left[end] = joined
                if left[start]:
                    before[left[start]].append(start)
                if right[end]:
                    after[right[end]].append(end)
        formed = [(symbol, joined, found) for symbol, found in before.items()]
        formed += [(joined, symbol, found) for symbol, found in after.items()]
        return formed

    def pieces(self) -> list[list[str]]:
        """Each word as it now stands, written as subword-nmt does: `["sk@@", "ate"]`."""
        words = []
        for start, end in pairwise(self._starts):
            symbols = list(filter(None, self.right[start:end]))
            last = symbols.pop().removesuffix(END) or symbols.pop()
            words.append([*[symbol + CONTINUED for symbol in symbols], last] if symbols else [last])
        return words
