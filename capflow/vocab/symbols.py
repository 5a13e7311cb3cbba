"""The symbols that BPE starts from, and the marks that subword-nmt puts on them."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from capflow.records.arrays import lengths_of
from capflow.records.tokens import Tokens, offsets_of

END = "</w>"
CONTINUED = "@@"


def characters_of(words: Sequence[str], version: str = "0.2") -> Tokens:
    """A run of symbols for each word: "at" gives `a`, `t</w>`, or in version 0.1 `a`, `t`, `</w>`. No word is empty."""
    points = np.frombuffer("".join(words).encode("utf-32-le", "surrogatepass"), "<i4")
    offsets = offsets_of(lengths_of(words))
    is_used = np.zeros(points.max(initial=0) + 1, np.bool_)
    is_used[points] = True
    alphabet = [chr(point) for point in np.flatnonzero(is_used).tolist()]
    ids = (np.cumsum(is_used, dtype=np.int32) - 1)[points]
    if version == "0.1":
        return Tokens([*alphabet, END], np.insert(ids, offsets[1:], len(alphabet)), offsets + np.arange(len(offsets)))
    ids[offsets[1:] - 1] += len(alphabet)
    return Tokens(alphabet + [character + END for character in alphabet], ids, offsets)


def without_overlaps(places: NDArray[np.integer], step: int) -> NDArray[np.integer]:
    """Of rising places that are `step` apart, keep every other one.

    In `a a a a` the pair `a a` stands at 0, 1 and 2, and is merged at 0 and 2.
    """
    order = np.arange(len(places))
    run_starts = np.maximum.accumulate(np.where(np.diff(places, prepend=places[:1]) == step, 0, order))
    kept: NDArray[np.integer] = places[(order - run_starts) % 2 == 0]
    return kept


def as_pieces(symbols: Tokens) -> Tokens:
    """Runs of symbols as subword-nmt writes them: `sk`, `ate</w>` gives `sk@@`, `ate`."""
    names = symbols.words
    ids, lasts = symbols.ids.copy(), symbols.offsets[1:] - 1
    # A symbol has three forms: inside a word, at its end, and before a `</w>` that stands alone and is dropped.
    forms = [name + CONTINUED for name in names] + [name.removesuffix(END) for name in names] + names
    has_bare_end = np.array([name == END for name in names], np.bool_)[ids[lasts]]
    ids[lasts] += len(names)
    ids[lasts[has_bare_end] - 1] += 2 * len(names)
    pieces = Tokens(forms, np.delete(ids, lasts[has_bare_end]), offsets_of(symbols.lengths - has_bare_end))
    return Tokens.concatenate([pieces])
