"""Word labels in plain Python: python -m benchmarks.peers.plain_words INPUT OUT_JSON OUT_H5_PREFIX"""

import sys
from collections import Counter

from benchmarks.peers.plain_files import fill_rows, read_images, write_outputs


def main(source: str, json_path: str, h5_prefix: str, threshold: int = 5, max_length: int = 16) -> None:
    images = read_images(source)
    captions = [sentence["tokens"] for image in images for sentence in image["sentences"]]
    counts = Counter(word for caption in captions for word in caption)
    vocab = [word for word, count in counts.items() if count > threshold]
    if len(vocab) < len(counts):
        vocab.append("UNK")
    captions = [[word if counts[word] > threshold else "UNK" for word in caption] for caption in captions]
    write_outputs(images, vocab, fill_rows(captions, vocab, max_length), json_path, h5_prefix)


if __name__ == "__main__":
    main(*sys.argv[1:4])
