"""Cutting words into pieces by BPE codes, with the very result that subword-nmt 0.3.8 gives."""

from collections.abc import Sequence
from heapq import heappop, heappush

from capflow.vocab.codes import Codes
from capflow.vocab.symbols import Symbols, collector_paused


class Segmenter:
    def __init__(self, codes: Codes, already_cut: dict[str, list[str]] | None = None) -> None:
        """`already_cut` spares the work for the words that the codes have just been learned from."""
        self._codes = codes
        self._already_cut = already_cut or {}
        # Of repeated merges the first sets the rank.
        self._ranks = {pair: rank for rank, pair in reversed(list(enumerate(codes.merges)))}

    def segment(self, entries: Sequence[str]) -> list[list[str]]:
        """The pieces of each entry: a word or, if it holds a space, a whole caption (see `join_padded_captions`)."""
        words = dict.fromkeys(filter(None, " ".join(entries).split(" ")))
        pieces = {word: self._already_cut.get(word, []) for word in words}
        uncut = [word for word in words if not pieces[word]]
        pieces.update(zip(uncut, self._segment_words(uncut), strict=True))
        return [pieces.get(entry) or _trimmed_caption(entry, pieces) for entry in entries]

    @collector_paused()
    def _segment_words(self, words: Sequence[str]) -> list[list[str]]:
        """Words do not affect each other, so the earliest merge that any of them needs is made in all at once."""
        symbols = Symbols(words, self._codes.version)
        rank_of = self._ranks.get
        waiting: dict[int, list[int]] = {}
        ranks: list[int] = []
        formed = [(*pair, places) for pair, places in symbols.pairs().items()]
        while True:
            for first, second, places in formed:
                rank = rank_of((first, second))
                if rank in waiting:
                    waiting[rank] = sorted(waiting[rank] + places)
                elif rank is not None:
                    waiting[rank] = places
                    heappush(ranks, rank)
            if not ranks:
                return symbols.pieces()
            earliest = heappop(ranks)
            formed = symbols.merge(*self._codes.merges[earliest], waiting.pop(earliest))


def _trimmed_caption(caption: str, pieces: dict[str, list[str]]) -> list[str]:
    trimmed = " ".join(piece for word in caption.split(" ") if word for piece in pieces[word]).strip()
    return trimmed.split(" ") if trimmed else []
