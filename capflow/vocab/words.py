"""Work on the words of all captions at once: replacing each by a run of others."""

import re
from collections.abc import Callable
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from capflow.execution.threads import map_batches
from capflow.records.tokens import Tokens, offsets_of, run_positions

# Blocks of about this many tokens keep temporary arrays in the processor's cache.
BLOCK_TOKENS = 1 << 17

Result = TypeVar("Result")

_WHITESPACE = re.compile(r"\s")


def map_blocks(work: Callable[[slice, Tokens], Result], tokens: Tokens) -> list[Result]:
    """Call `work` on consecutive runs of captions, giving each with its place in the whole."""
    step = max(1, max(BLOCK_TOKENS, len(tokens.words)) * len(tokens) // max(1, len(tokens.ids)))

    def work_from(start: int) -> Result:
        offsets = tokens.offsets[start : start + step + 1]
        block = Tokens(tokens.words, tokens.ids[offsets[0] : offsets[-1]], offsets - offsets[0])
        return work(slice(start, start + len(block)), block)

    return map_batches(work_from, range(0, len(tokens), step))


def uses_per_word(tokens: Tokens) -> NDArray[np.int64]:
    uses = np.zeros(len(tokens.words), np.int64)
    np.add.at(uses, tokens.ids, 1)
    return uses


def replace_in_block(block: Tokens, runs: Tokens) -> Tokens:
    """Put `runs[w]` in the place of each word `w`."""
    old = block.ids.astype(np.intp)
    lengths = runs.lengths.take(old)
    if (lengths == 1).all():
        return Tokens(runs.words, runs.ids.take(runs.offsets.take(old)), block.offsets)
    offsets = offsets_of(lengths)
    positions = np.repeat(runs.offsets.take(old) - offsets[:-1], lengths)
    positions += np.arange(len(positions))
    return Tokens(runs.words, runs.ids.take(positions), offsets[block.offsets])


def replace_words(tokens: Tokens, runs: Tokens) -> Tokens:
    parts = map_blocks(lambda _, block: replace_in_block(block, runs), tokens) or [tokens]
    ids = np.concatenate([part.ids for part in parts])
    return Tokens(runs.words, ids, offsets_of(np.concatenate([part.lengths for part in parts])))


def subword_entries(tokens: Tokens) -> Tokens:
    """The captions in the units that BPE cuts one at a time. Unless a token holds white space, these are the tokens."""
    if all(tokens.words) and not _WHITESPACE.search("".join(tokens.words)):
        return tokens
    return _join_padded_captions(_split_as_subword_nmt(tokens))


def _split_as_subword_nmt(tokens: Tokens) -> Tokens:
    """The words that subword-nmt's learner would read in these captions; segmenting uses the same ones.

    Spaces and line ends part words, and empty words vanish. Other white space, such as a tab, stays in its word.
    """
    runs = [
        [word for line in token.splitlines(keepends=True) for word in line.strip("\r\n ").split(" ") if word]
        for token in tokens.words
    ]
    return replace_words(tokens, Tokens.from_lists(runs))


def _join_padded_captions(words: Tokens) -> Tokens:
    """Make one entry, its words followed by spaces, of each caption that starts or ends in white space.

    The original script trims each caption after segmenting it, so such a caption cannot be cut word by word.
    """
    if not _WHITESPACE.search("".join(words.words)):
        return words
    opens = np.array([word[0].isspace() for word in words.words])
    closes = np.array([word[-1].isspace() for word in words.words])
    lengths = words.lengths
    filled = np.flatnonzero(lengths)
    padded = filled[opens[words.ids[words.offsets[filled]]] | closes[words.ids[words.offsets[filled + 1] - 1]]]
    joined = Tokens.from_lists([" ".join(words[caption]) + " "] for caption in padded)
    ids = words.ids.copy()
    ids[words.offsets[padded]] = joined.ids + len(words.words)
    lengths[padded] = 1
    return Tokens(words.words + joined.words, ids[run_positions(words.offsets[:-1], lengths)], offsets_of(lengths))
