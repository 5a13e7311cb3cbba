"""The original commands against plain Python, subword-nmt and tokenizers, on `dataset_coco.json` with default flags.

Each figure is a whole process, from its start to its files being written. The label commands run before each of their
three peers, and the medians count. Each peer runs once, as does `prepro-ngrams`. The info JSON must be equal byte for
byte, and the label arrays and pickles in content. tokenizers learns other pieces, so there a sample of rows must
decode to the same text. `prepro-ngrams` runs with `--split train`, as trainers need it.
"""

import json
import pickle
from pathlib import Path
from statistics import median_low

import h5py
import numpy as np

from benchmarks.measure import CAPFLOW, Cost, Row, fill_page_cache, measure, run_peer
from capflow.vocab.learned import LearnedVocabulary

PEERS = ("plain_bpe", "tokenizers_bpe", "plain_words")


def run(data: Path, scratch: Path) -> list[Row]:
    source = data / "dataset_coco.json"
    fill_page_cache(source)

    def outputs(name: str) -> tuple[Path, Path]:
        return scratch / f"{name}.json", scratch / name

    def labels(command: str, name: str) -> Cost:
        info, prefix = outputs(name)
        return _capflow(command, "--input_json", source, "--output_json", info, "--output_h5", prefix)

    def peer(name: str) -> Cost:
        return run_peer(name, source, *outputs(name))

    rounds = [(labels("prepro-bpe", "bpe"), labels("prepro-labels", "words"), peer(name)) for name in PEERS]
    bpes, word_runs, (plain_bpe, tokenizers, plain_words) = zip(*rounds, strict=True)
    bpe, words = median_low(bpes), median_low(word_runs)
    info = scratch / "words.json"
    flags = ["--input_json", source, "--dict_json", info, "--output_pkl", scratch / "ngrams", "--split", "train"]
    ngrams = _capflow("prepro-ngrams", *flags)
    plain_ngrams = run_peer("plain_ngrams", source, info, scratch / "plain_ngrams", "train")

    for pair in [("bpe", "plain_bpe"), ("words", "plain_words")]:
        require_same_labels(*((scratch / f"{name}.json", scratch / f"{name}_label.h5") for name in pair))
    _require(_same_text(scratch / "bpe", scratch / "tokenizers_bpe"), "prepro-bpe and tokenizers")
    _require(_same_pickles(scratch / "ngrams", scratch / "plain_ngrams"), "prepro-ngrams and plain Python")
    return [
        Row("prepro-bpe", "subword-nmt pipeline", "s", bpe.seconds, plain_bpe.seconds),
        Row("prepro-bpe", "tokenizers 0.23 pipeline", "s", bpe.seconds, tokenizers.seconds),
        Row("prepro-bpe, peak memory", "subword-nmt pipeline", "MB", bpe.megabytes, plain_bpe.megabytes),
        Row("prepro-labels", "plain Python", "s", words.seconds, plain_words.seconds),
        Row("prepro-ngrams", "plain Python", "s", ngrams.seconds, plain_ngrams.seconds),
    ]


def _capflow(*arguments: object) -> Cost:
    return measure([CAPFLOW, *arguments])


def _require(agree: bool, who: str) -> None:
    if not agree:
        raise SystemExit(f"the outputs of {who} differ")


def _arrays(path: Path | str) -> dict[str, np.ndarray]:
    with h5py.File(path) as file:
        return {name: dataset[()] for name, dataset in file.items()}


def require_same_labels(ours: tuple[Path, Path], theirs: tuple[Path, Path]) -> None:
    """Each is an info JSON and a label file."""
    arrays, expected = _arrays(ours[1]), _arrays(theirs[1])
    same = arrays.keys() == expected.keys() and all(np.array_equal(arrays[name], expected[name]) for name in expected)
    _require(same and ours[0].read_bytes() == theirs[0].read_bytes(), f"{ours[0]} and {theirs[0]}")


def _same_text(ours: Path, theirs: Path) -> bool:
    """Rows are cut after a number of pieces, so one text may stop sooner than the other."""

    def texts(prefix: Path) -> list[str]:
        vocab = LearnedVocabulary(json.loads(prefix.with_suffix(".json").read_bytes())["ix_to_word"].values(), codes="")
        return [vocab.decode(row) for row in _arrays(f"{prefix}_label.h5")["labels"][::50]]

    return all(
        a and b and (a.startswith(b) or b.startswith(a)) for a, b in zip(texts(ours), texts(theirs), strict=True)
    )


def _same_pickles(ours: Path, theirs: Path) -> bool:
    return all(
        pickle.loads(Path(f"{ours}-{name}.p").read_bytes()) == pickle.loads(Path(f"{theirs}-{name}.p").read_bytes())
        for name in ("words", "idxs")
    )
