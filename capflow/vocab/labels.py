"""Captions as rows of token ids. Each distinct word is spelled once; the rest is gathering."""

from dataclasses import dataclass
from itertools import chain

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from capflow.records.tokens import Tokens, offsets_of
from capflow.vocab.learned import LearnedVocabulary
from capflow.vocab.symbols import CONTINUED
from capflow.vocab.words import map_blocks, replace_in_block, replace_words, uses_per_word


@dataclass(frozen=True)
class Labels:
    """One entry per caption, except in `token_counts`. Only `rows` and `lengths` are cut to the maximum length."""

    rows: NDArray[np.uint32]
    lengths: NDArray[np.uint32]
    full_lengths: NDArray[np.int64]
    unknown_counts: NDArray[np.int64]
    cut_mid_word: NDArray[np.bool_]
    split_words: NDArray[np.int64]
    """How many of the caption's words had a piece without an id, which was broken into smaller known ones."""
    token_counts: NDArray[np.int64]
    """Uses per id; place 0 is unused."""


def encode_labels(vocab: LearnedVocabulary, tokens: Tokens, max_length: int) -> Labels:
    entries = vocab._speller.entries(tokens)
    uses = uses_per_word(entries)
    spelling, broken = _spell(vocab, entries, uses)
    rows = np.empty((len(tokens), max_length), np.uint32)
    full_lengths, unknown_counts, split_words = np.zeros((3, len(tokens)), np.int64)
    token_counts = np.zeros(len(vocab) + 1, np.int64)
    np.add.at(token_counts, spelling.ids, np.repeat(uses, spelling.lengths))
    unknown = (np.arange(len(token_counts)) == vocab.unk_id) & (token_counts > 0)

    def encode(captions: slice, block: Tokens) -> None:
        whole = replace_in_block(block, spelling)
        full_lengths[captions] = whole.lengths
        unknown_counts[captions] = whole.count_of(unknown)
        split_words[captions] = block.count_of(broken)
        _fill_rows(rows[captions], whole)

    map_blocks(encode, entries)
    continues = np.array([vocab.codes is not None and token.endswith(CONTINUED) for token in spelling.words])
    cut_mid_word = (full_lengths > max_length) & continues[rows[:, -1]]
    lengths = np.minimum(full_lengths, max_length).astype(np.uint32)
    return Labels(rows, lengths, full_lengths, unknown_counts, cut_mid_word, split_words, token_counts)


def encode_whole(vocab: LearnedVocabulary, tokens: Tokens) -> Tokens:
    """The captions uncut. `ids` are the vocabulary's own, so `words` has a filler at place 0."""
    entries = vocab._speller.entries(tokens)
    return replace_words(entries, _spell(vocab, entries, uses_per_word(entries))[0])


def _spell(vocab: LearnedVocabulary, entries: Tokens, uses: NDArray[np.int64]) -> tuple[Tokens, NDArray[np.bool_]]:
    """The ids of each word, with none for an unused one, and which words had to be broken further."""
    used = np.flatnonzero(uses)
    spellings = vocab._speller.spell([entries.words[word] for word in used.tolist()])
    lengths, broken = np.zeros(len(uses), np.int64), np.zeros(len(uses), np.bool_)
    lengths[used] = list(map(len, spellings.ids))
    broken[used[spellings.broken]] = True
    ids = np.fromiter(chain.from_iterable(spellings.ids), np.int32)
    return Tokens(["", *vocab.tokens], ids, offsets_of(lengths)), broken


def _fill_rows(rows: NDArray[np.uint32], whole: Tokens) -> None:
    """Copy a row's width of ids from each caption's start, and blank what belongs to the captions after it."""
    width = rows.shape[1]
    windows = sliding_window_view(np.concatenate([whole.ids.view(np.uint32), np.zeros(width, np.uint32)]), width)
    own = np.arange(width, dtype=np.int32) < whole.lengths.astype(np.int32)[:, None]
    np.multiply(windows[whole.offsets[:-1]], own, out=rows)
