"""The steps from tokens to labels, for captions that fit in one shard."""

from capflow.vocab.labels import cut_labels, encode_whole
from capflow.vocab.learner import extend_vocabulary, learn_vocabulary
from capflow.vocab.word_counts import count_words


def learn(tokens, spec, tokenizer="words"):
    return learn_vocabulary(count_words(tokens, for_bpe=spec.kind == "bpe"), spec, tokenizer)


def extend(vocab, tokens, spec):
    return extend_vocabulary(vocab, count_words(tokens, for_bpe=vocab.kind == "bpe"), spec)


def encode_labels(vocab, tokens, max_length):
    return cut_labels(vocab, encode_whole(vocab, tokens), max_length)
