"""Learning BPE merges from word counts, with the very result that subword-nmt 0.3.8 gives."""

import io
import re
from bisect import insort
from collections import defaultdict
from contextlib import redirect_stderr
from heapq import heappop, heappush

from capflow.vocab.codes import Codes, Pair
from capflow.vocab.segmenter import Segmenter
from capflow.vocab.symbols import END, SPARE_PLACES, Symbols, collector_paused

MIN_COUNT = 2

_Candidate = tuple[str, str, list[int]]

# On words that hold these, subword-nmt's running counts drift, and only its own code repeats the drift.
_UPSETS_SUBWORD_NMT = re.compile(rf"\s|{END}")


@collector_paused()
def learn_codes(counts: dict[str, int], limit: int) -> tuple[Codes, list[list[str]]]:
    """At most `limit` merges, and the pieces into which they cut each of the words."""
    words = list(counts)
    if _UPSETS_SUBWORD_NMT.search("\0".join([word for word in words if len(word) > 1])):
        codes = _learn_with_subword_nmt(counts, limit)
        return codes, Segmenter(codes).segment(words)
    symbols = Symbols(words)
    weights: list[int] = []
    for word, count in counts.items():
        weights += [count] * (len(word) + SPARE_PLACES)
    return Codes(_merge_commonest(symbols, weights, limit)), symbols.pieces()


def _merge_commonest(symbols: Symbols, weights: list[int], limit: int) -> list[Pair]:
    """Merge the commonest pair again and again; among equals, the greatest.

    A pair arises only in the merge that forms one of its symbols, and from then on its count can only fall. So
    counts are not kept up to date: a pair waits under the count it last had, and is counted when its turn comes.
    """
    left, right, weight_at = symbols.left, symbols.right, weights.__getitem__
    waiting: dict[int, list[_Candidate]] = defaultdict(list)
    levels: list[int] = []
    top = 0

    def enqueue(candidates: list[_Candidate]) -> None:
        for candidate in candidates:
            places = candidate[2]
            count = weights[places[0]] if len(places) == 1 else sum(map(weight_at, places))
            if count == top:
                insort(waiting[top], candidate)
            elif count >= MIN_COUNT:
                if count not in waiting:
                    heappush(levels, -count)
                waiting[count].append(candidate)

    enqueue([(*pair, places) for pair, places in symbols.pairs().items()])
    merges: list[Pair] = []
    while levels and len(merges) < limit:
        top = -heappop(levels)
        tied = waiting[top]
        tied.sort()
        while tied and len(merges) < limit:
            first, second, places = tied.pop()
            held = [place for place in places if left[place] == first and right[place] == second]
            if len(held) == len(places):
                merges.append((first, second))
                enqueue(symbols.merge(first, second, places))
            elif held:
                enqueue([(first, second, held)])
        del waiting[top]
    return merges


def _learn_with_subword_nmt(counts: dict[str, int], limit: int) -> Codes:
    from subword_nmt.learn_bpe import learn_bpe

    written = io.StringIO()
    with redirect_stderr(io.StringIO()):
        learn_bpe((f"{word} {count}" for word, count in counts.items()), written, limit, MIN_COUNT, is_dict=True)
    return Codes.parse(written.getvalue())
