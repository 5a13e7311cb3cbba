"""BPE labels by Hugging Face tokenizers: python -m benchmarks.peers.tokenizers_bpe INPUT OUT_JSON OUT_H5_PREFIX

It breaks ties between pairs in its own way, so its pieces are not subword-nmt's.
"""

import sys

import numpy as np
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from benchmarks.peers.plain_files import read_images, write_outputs

END = "</w>"
BATCH = 10000


def main(source: str, json_path: str, h5_prefix: str, merges: int = 10000, max_length: int = 16) -> None:
    images = read_images(source)
    texts = [" ".join(sentence["tokens"]) for image in images for sentence in image["sentences"]]
    tokenizer = Tokenizer(models.BPE(end_of_word_suffix=END))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    trainer = trainers.BpeTrainer(
        vocab_size=merges, min_frequency=2, end_of_word_suffix=END, special_tokens=["<pad>"], show_progress=False
    )
    tokenizer.train_from_iterator(texts, trainer)
    rows = np.zeros((len(texts), max_length), np.uint32)
    for start in range(0, len(texts), BATCH):
        for row, encoding in enumerate(tokenizer.encode_batch_fast(texts[start : start + BATCH]), start):
            ids = encoding.ids[:max_length]
            rows[row, : len(ids)] = ids
    symbols = map(tokenizer.id_to_token, range(1, tokenizer.get_vocab_size()))
    vocab = [symbol.removesuffix(END) if symbol.endswith(END) else symbol + "@@" for symbol in symbols]
    write_outputs(images, vocab, rows, json_path, h5_prefix)


if __name__ == "__main__":
    main(*sys.argv[1:4])
