"""N-gram pickles in plain Python: python -m benchmarks.peers.plain_ngrams INPUT INFO_JSON OUT_PREFIX SPLIT"""

import json
import pickle
import sys
from collections import defaultdict
from pathlib import Path

from benchmarks.peers.plain_files import read_images


def document_frequency(texts_per_image: list[list[str]]) -> dict[tuple[str, ...], float]:
    frequency = defaultdict(float)
    for texts in texts_per_image:
        seen = set()
        for words in map(str.split, texts):
            for length in range(1, 5):
                seen.update(zip(*(words[skip:] for skip in range(length)), strict=False))
        for ngram in seen:
            frequency[ngram] += 1
    return frequency


def main(source: str, info_path: str, prefix: str, split: str) -> None:
    ids = {word: number for number, word in json.loads(Path(info_path).read_bytes())["ix_to_word"].items()}
    ids["<eos>"] = "0"
    wanted = {"train", "restval"} if split == "train" else {split}
    as_words, as_ids = [], []
    for image in read_images(source):
        if split == "all" or image["split"] in wanted:
            captions = [
                [word if word in ids else "UNK" for word in sentence["tokens"]] + ["<eos>"]
                for sentence in image["sentences"]
            ]
            as_words.append([" ".join(caption) for caption in captions])
            as_ids.append([" ".join([ids[word] for word in caption]) for caption in captions])
    for name, texts in (("words", as_words), ("idxs", as_ids)):
        with Path(f"{prefix}-{name}.p").open("wb") as file:
            pickle.dump({"document_frequency": document_frequency(texts), "ref_len": len(texts)}, file, protocol=2)


if __name__ == "__main__":
    main(*sys.argv[1:5])
