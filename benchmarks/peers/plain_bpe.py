"""BPE labels by subword-nmt and plain Python: python -m benchmarks.peers.plain_bpe INPUT OUT_JSON OUT_H5_PREFIX"""

import io
import sys
from collections import Counter
from contextlib import redirect_stderr

from subword_nmt.apply_bpe import BPE
from subword_nmt.learn_bpe import learn_bpe

from benchmarks.peers.plain_files import fill_rows, read_images, write_outputs


def main(source: str, json_path: str, h5_prefix: str, merges: int = 10000, max_length: int = 16) -> None:
    images = read_images(source)
    texts = [" ".join(sentence["tokens"]) for image in images for sentence in image["sentences"]]
    codes = io.StringIO()
    with redirect_stderr(io.StringIO()):
        learn_bpe(texts, codes, merges)
    segmenter = BPE(codes)
    captions = [segmenter.segment(text).strip().split(" ") for text in texts]
    counts = Counter(piece for caption in captions for piece in caption)
    vocab = [*(piece for piece, _ in counts.most_common()), "UNK"]
    write_outputs(images, vocab, fill_rows(captions, vocab, max_length), json_path, h5_prefix, codes.getvalue())


if __name__ == "__main__":
    main(*sys.argv[1:4])
