"""The original commands against plain Python, subword-nmt and tokenizers, on `dataset_coco.json` with default flags.

Each figure is a whole process, from its start to its files being written: one run of a peer, and the middle of three
runs of capflow. The plain peers do the original scripts' work without their printing and temporary files. The info
JSON must be equal byte for byte, and the label arrays and pickles in content. tokenizers learns other pieces, so
there a sample of rows must decode to the same text. `prepro-ngrams` runs with `--split train`, as trainers need it.
"""

import json
import pickle
import sys
from pathlib import Path

import h5py
import numpy as np

from benchmarks.measure import CAPFLOW, Cost, Row, measure
from capflow.vocab.vocabulary import Vocabulary


def run(data: Path, scratch: Path) -> list[Row]:
    source = data / "dataset_coco.json"

    def outputs(name: str) -> tuple[Path, Path]:
        return scratch / f"{name}.json", scratch / name

    def labels(command: str, name: str) -> Cost:
        info, prefix = outputs(name)
        return _capflow(command, "--input_json", source, "--output_json", info, "--output_h5", prefix)

    bpe, words = labels("prepro-bpe", "bpe"), labels("prepro-labels", "words")
    plain_bpe, tokenizers, plain_words = (
        _peer(name, source, *outputs(name)) for name in ("plain_bpe", "tokenizers_bpe", "plain_words")
    )
    info = scratch / "words.json"
    flags = ["--input_json", source, "--dict_json", info, "--output_pkl", scratch / "ngrams", "--split", "train"]
    ngrams = _capflow("prepro-ngrams", *flags)
    plain_ngrams = _peer("plain_ngrams", source, info, scratch / "plain_ngrams", "train")

    _require(_same_files(scratch / "bpe", scratch / "plain_bpe"), "prepro-bpe and subword-nmt")
    _require(_same_text(scratch / "bpe", scratch / "tokenizers_bpe"), "prepro-bpe and tokenizers")
    _require(_same_files(scratch / "words", scratch / "plain_words"), "prepro-labels and plain Python")
    _require(_same_pickles(scratch / "ngrams", scratch / "plain_ngrams"), "prepro-ngrams and plain Python")
    return [
        Row("prepro-bpe", "subword-nmt pipeline", "s", bpe.seconds, plain_bpe.seconds, 12),
        Row("prepro-bpe", "tokenizers 0.23 pipeline", "s", bpe.seconds, tokenizers.seconds, 6),
        Row("prepro-bpe, peak memory", "subword-nmt pipeline", "MB", bpe.megabytes, plain_bpe.megabytes, 2),
        Row("prepro-labels", "plain Python", "s", words.seconds, plain_words.seconds, 6),
        Row("prepro-ngrams", "plain Python", "s", ngrams.seconds, plain_ngrams.seconds, 5),
    ]


def _capflow(*arguments: object) -> Cost:
    return sorted(measure([CAPFLOW, *arguments]) for _ in range(3))[1]


def _peer(name: str, *arguments: object) -> Cost:
    return measure([sys.executable, "-m", f"benchmarks.peers.{name}", *arguments])


def _require(agree: bool, who: str) -> None:
    if not agree:
        raise SystemExit(f"the outputs of {who} differ")


def _arrays(prefix: Path) -> dict[str, np.ndarray]:
    with h5py.File(f"{prefix}_label.h5") as file:
        return {name: dataset[()] for name, dataset in file.items()}


def _same_files(ours: Path, theirs: Path) -> bool:
    arrays, expected = _arrays(ours), _arrays(theirs)
    return (
        ours.with_suffix(".json").read_bytes() == theirs.with_suffix(".json").read_bytes()
        and arrays.keys() == expected.keys()
        and all(np.array_equal(arrays[name], expected[name]) for name in expected)
    )


def _same_text(ours: Path, theirs: Path) -> bool:
    """Rows are cut after a number of pieces, so one text may stop sooner than the other."""

    def texts(prefix: Path) -> list[str]:
        vocab = Vocabulary(json.loads(prefix.with_suffix(".json").read_bytes())["ix_to_word"].values(), codes="")
        return [vocab.decode(row) for row in _arrays(prefix)["labels"][::50]]

    return all(
        a and b and (a.startswith(b) or b.startswith(a)) for a, b in zip(texts(ours), texts(theirs), strict=True)
    )


def _same_pickles(ours: Path, theirs: Path) -> bool:
    return all(
        pickle.loads(Path(f"{ours}-{name}.p").read_bytes()) == pickle.loads(Path(f"{theirs}-{name}.p").read_bytes())
        for name in ("words", "idxs")
    )
