"""From words to token ids."""

from collections.abc import Sequence
from typing import NamedTuple

from capflow.errors import DataError
from capflow.findings import error
from capflow.records.tokens import Tokens
from capflow.vocab.segmenter import Segmenter
from capflow.vocab.symbols import CONTINUED
from capflow.vocab.words import join_padded_captions, split_as_subword_nmt

UNK = "UNK"


class Spellings(NamedTuple):
    """The ids of each word, and the positions of the words in which a piece gave way to smaller known ones."""

    ids: list[list[int]]
    broken: list[int]


class Speller:
    def __init__(self, tokens: Sequence[str], segmenter: Segmenter | None) -> None:
        # A token that has two ids is written with the later one, as in the original scripts.
        self.ids = {token: number for number, token in enumerate(tokens, 1)}
        self.segmenter = segmenter
        self._sizes = sorted({len(token.removesuffix(CONTINUED)) for token in tokens} - {0})

    def entries(self, tokens: Tokens) -> Tokens:
        """The captions in the units that are spelled one at a time: nearly always, just their words."""
        return join_padded_captions(split_as_subword_nmt(tokens)) if self.segmenter else tokens

    def spell(self, words: Sequence[str]) -> Spellings:
        known = self.ids
        if not self.segmenter:
            return Spellings([[known.get(word) or self._unknown(word)] for word in words], [])
        spellings = Spellings([], [])
        for position, pieces in enumerate(self.segmenter.segment(words)):
            try:
                ids = [known[piece] for piece in pieces]
            except KeyError:
                covers = [self._cover(piece, words[position]) for piece in pieces]
                ids = [number for cover in covers for number in cover]
                if len(ids) > len(pieces):
                    spellings.broken.append(position)
            spellings.ids.append(ids)
        return spellings

    def _cover(self, piece: str, word: str) -> list[int]:
        """The fewest known pieces that spell `piece`, leaving as few of its characters as possible to UNK."""
        if piece in self.ids:
            return [self.ids[piece]]
        text = piece.removesuffix(CONTINUED) or piece
        # For each start: unknown characters and pieces from there on, the first piece's id, and where that ends.
        best = [(0, 0, 0, 0)] * (len(text) + 1)
        for start in reversed(range(len(text))):
            choice = (best[start + 1][0] + 1, best[start + 1][1] + 1, 0, start + 1)
            for end in [start + size for size in self._sizes if start + size <= len(text)]:
                number = self.ids.get(piece[start:] if end == len(text) else text[start:end] + CONTINUED)
                if number and (best[end][0], best[end][1] + 1) <= choice[:2]:
                    choice = (best[end][0], best[end][1] + 1, number, end)
            best[start] = choice
        ids, start = [], 0
        while start < len(text):
            _, _, number, start = best[start]
            ids.append(number or self._unknown(word))
        # A piece with no known part is one UNK, however long it is.
        return ids[:1] if best[0][0] == len(text) else ids

    def _unknown(self, word: str) -> int:
        if UNK not in self.ids:
            message = (
                f"the vocabulary has no id for {word[:60]!r} and no {UNK} to stand for it; "
                "use the vocabulary that was made from these captions, or build with --extend-vocab"
            )
            raise DataError(error("no-unk", message))
        return self.ids[UNK]
