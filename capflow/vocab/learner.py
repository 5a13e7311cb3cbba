"""Learning a vocabulary from captions, and extending one without changing any id."""

from collections.abc import Iterable

from capflow.config.values import VocabSpec
from capflow.records.tokens import Tokens
from capflow.vocab.learned import LearnedVocabulary
from capflow.vocab.merges import learn_codes
from capflow.vocab.segmenter import Segmenter
from capflow.vocab.speller import UNK, Speller
from capflow.vocab.words import count_words, join_padded_captions, split_as_subword_nmt


def learn_vocabulary(tokens: Tokens, spec: VocabSpec, tokenizer: str, *, always_unk: bool = True) -> LearnedVocabulary:
    """Words in order of first appearance, or BPE pieces by falling count; then UNK.

    Without `always_unk`, a word vocabulary that drops no word has no UNK, as in the original script.
    """
    if spec.kind == "word":
        counts = count_words(tokens)
        kept = _seen_more_than(spec.number, counts)
        return LearnedVocabulary([*kept, UNK] if always_unk or len(kept) < len(counts) else kept, None, tokenizer)
    words = split_as_subword_nmt(tokens)
    counts = count_words(words)
    codes, pieces = learn_codes(counts, spec.number)
    segmenter = Segmenter(codes, dict(zip(counts, pieces, strict=True)))
    entries = join_padded_captions(words)
    if entries is not words:
        counts = count_words(entries)
        pieces = segmenter.segment(list(counts))
    vocab = LearnedVocabulary([*_by_falling_count(pieces, counts.values()), UNK], str(codes), tokenizer)
    vocab._speller = Speller(vocab.tokens, segmenter)
    return vocab


def extend_vocabulary(vocab: LearnedVocabulary, tokens: Tokens, spec: VocabSpec) -> LearnedVocabulary:
    """Append the words or pieces of these captions that have no id, and UNK if there is none.

    The codes stay as they are. New words must pass the threshold of `spec`, if that is a word vocabulary's.
    """
    speller = vocab._speller
    counts = count_words(speller.entries(tokens))
    if speller.segmenter:
        wanted = _by_falling_count(speller.segmenter.segment(list(counts)), counts.values())
    else:
        wanted = _seen_more_than(spec.number if spec.kind == "word" else 0, counts)
    added = [token for token in dict.fromkeys([*wanted, UNK]) if token not in speller.ids]
    return LearnedVocabulary([*vocab.tokens, *added], vocab.codes, vocab.tokenizer) if added else vocab


def _seen_more_than(threshold: int, counts: dict[str, int]) -> list[str]:
    return [word for word, count in counts.items() if count > threshold]


def _by_falling_count(pieces_of_words: list[list[str]], counts: Iterable[int]) -> list[str]:
    """Among equals, the piece that appears first."""
    totals: dict[str, int] = {}
    for pieces, count in zip(pieces_of_words, counts, strict=True):
        for piece in pieces:
            totals[piece] = totals.get(piece, 0) + count
    return sorted(totals, key=totals.__getitem__, reverse=True)
