"""Checks that read a label file back. Each returns sentences about what is wrong, so none means a pass."""

import re
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from capflow.records.arrays import filled, sliced_text, text_array
from capflow.records.tokens import Tokens, offsets_of
from capflow.vocab.label_file import LabelFile
from capflow.vocab.learned import LearnedVocabulary
from capflow.vocab.speller import UNK
from capflow.vocab.symbols import CONTINUED
from capflow.vocab.words import map_blocks, uses_per_word

SHOWN = 5

_MARKS = re.compile(r"[\s@]")


def range_faults(label_path: Path, caption_counts: NDArray[np.integer]) -> list[str]:
    """Whether the images' ranges tile the rows, each as long as its image has captions. Rows count from 1."""
    file = LabelFile(label_path)
    offsets = offsets_of(caption_counts)
    if len(file.starts) != len(caption_counts):
        return [f"the file has ranges for {len(file.starts):,} images, and there are {len(caption_counts):,}"]
    wrong = np.flatnonzero((file.starts != offsets[:-1]) | (file.ends != offsets[1:]))
    faults = [
        f"the image at position {image} has rows {file.starts[image] + 1} to {file.ends[image]}, "
        f"and its captions are {offsets[image] + 1} to {offsets[image + 1]}"
        for image in wrong[:SHOWN]
    ]
    faults += _and_more(len(wrong), "images")
    if len(file.rows) != offsets[-1]:
        faults.append(f"the file has {len(file.rows):,} rows, and the ranges should cover {offsets[-1]:,}")
    return faults


def decoding_faults(label_path: Path, vocab: LearnedVocabulary, tokens: Tokens) -> list[str]:
    """Whether every row reads as its caption: cut only where the row is full, with UNK only for what has no id.

    The comparison is between texts, so it does not rest on how the encoder segments, gathers or cuts.
    """
    file = LabelFile(label_path)
    if not len(file.rows) == len(file.lengths) == len(tokens):
        return [f"the file has {len(file.rows):,} rows and {len(file.lengths):,} lengths for {len(tokens):,} captions"]
    if file.fingerprint not in (None, vocab.fingerprint):
        return [f"the file is for the vocabulary {file.fingerprint}, not {vocab.fingerprint}"]
    if file.rows.size and not 0 <= file.rows.min() <= file.rows.max() <= len(vocab):
        return [f"the file has ids from {file.rows.min()} to {file.rows.max()}, and the last id is {len(vocab)}"]
    entries = vocab._speller.entries(tokens)
    token_texts = ["", *(_text_of(token, vocab) for token in vocab.tokens)]
    word_texts = _expected_texts(vocab, entries, token_texts)
    tokens_column, words_column = text_array(token_texts), text_array(word_texts)
    good = np.ones(len(tokens), np.bool_)

    def check(captions: slice, block: Tokens) -> None:
        good[captions] = _rows_match(file.rows[captions], file.lengths[captions], tokens_column, block, words_column)

    map_blocks(check, entries)
    wrong = np.flatnonzero(~good)
    faults = [
        f"row {row + 1} has length {file.lengths[row]} and reads {vocab.decode(file.rows[row])!r}; "
        f"its caption is {' '.join(tokens[row])!r}"
        for row in wrong[:SHOWN]
    ]
    return faults + _and_more(len(wrong), "rows")


def _and_more(count: int, things: str) -> list[str]:
    return [f"{count - SHOWN:,} more {things} are wrong too"] if count > SHOWN else []


def _text_of(token: str, vocab: LearnedVocabulary) -> str:
    """A token with the space that follows it, or without its `@@`."""
    return token.removesuffix(CONTINUED) if vocab.codes is not None and token.endswith(CONTINUED) else token + " "


def _expected_texts(vocab: LearnedVocabulary, entries: Tokens, token_texts: list[str]) -> list[str]:
    """What each word should decode to."""
    known = vocab._speller.ids
    if vocab.codes is None:
        return [f"{word if word in known else UNK} " for word in entries.words]
    texts = [word + " " for word in entries.words]
    inner = {token[0] for token in known if token[1:] == CONTINUED}
    # A word whose every character has an id must come back whole. For the others, only the spelling says where UNK
    # falls; it is accepted if the rest of it is the word's own text.
    doubtful = [
        position
        for position in np.flatnonzero(uses_per_word(entries)).tolist()
        if not ((word := entries.words[position])[-1] in known and inner.issuperset(word[:-1]))
        or word.endswith(CONTINUED)
    ]
    spellings = vocab._speller.spell([entries.words[position] for position in doubtful]).ids
    for position, ids in zip(doubtful, spellings, strict=True):
        if _spells([vocab.tokens[number - 1] for number in ids], entries.words[position]):
            texts[position] = "".join([token_texts[number] for number in ids])
    return texts


def _spells(pieces: list[str], word: str) -> bool:
    """Whether the pieces are the word, with UNK for any part of it, leaving white space and `@` aside."""
    rest = _MARKS.sub("", word)
    after_unk = False
    for piece in pieces:
        if piece != UNK:
            text = _MARKS.sub("", piece)
            start = rest.find(text)
            if start < 0 or (start and not after_unk):
                return False
            rest = rest[start + len(text) :]
        after_unk = after_unk or piece == UNK
    return after_unk or not rest


def _rows_match(
    rows: NDArray[np.uint32], lengths: NDArray[np.uint32], token_texts: pa.Array, block: Tokens, word_texts: pa.Array
) -> NDArray[np.bool_]:
    width = rows.shape[1]
    in_use = rows != 0
    read, read_at = _joined(token_texts, rows[in_use], offsets_of(in_use.sum(axis=1)))
    meant, meant_at = _joined(word_texts, block.ids, block.offsets)
    meant_ends = np.where(in_use[:, -1], np.minimum(meant_at[1:], meant_at[:-1] + np.diff(read_at)), meant_at[1:])
    same = pc.equal(_spans(read, read_at, read_at[1:]), _spans(meant, meant_at, meant_ends))
    good: NDArray[np.bool_] = filled(same)[::2]
    # A row that promises more of a word must not stop where the word does.
    cut, text = np.flatnonzero(meant_ends < meant_at[1:]), np.frombuffer(meant, np.uint8)
    good[cut] &= (text[meant_ends[cut]] != ord(" ")) | (text[meant_ends[cut] - 1] == ord(" "))
    good &= lengths <= width
    good[np.flatnonzero(in_use != (np.arange(width, dtype=np.uint32) < lengths[:, None])) // width] = False
    return good


def _joined(
    texts: pa.Array, ids: NDArray[np.integer], offsets: NDArray[np.int64]
) -> tuple[pa.Buffer, NDArray[np.int64]]:
    """The texts of all `ids` in one buffer, and where each caption starts in it."""
    _, starts, data = texts.take(pa.array(ids)).buffers()
    return data, np.frombuffer(starts, np.int64, len(ids) + 1)[offsets]


def _spans(data: pa.Buffer, offsets: NDArray[np.int64], ends: NDArray[np.int64]) -> pa.Array:
    """Two values for each caption: its text up to `ends`, and the rest."""
    bounds = np.repeat(offsets, 2)[:-1]
    bounds[1::2] = ends
    return sliced_text(data, bounds)
