"""The label file and the info JSON, checked by reading them back."""

from typing import Any

import numpy as np
import pyarrow as pa

from capflow.config.settings import Settings
from capflow.config.values import MAX_LABEL_LENGTH
from capflow.findings import Finding, error, warning
from capflow.pipeline.job import Job, Outcome
from capflow.pipeline.stages.figures import commonest, length_histogram, spread_over
from capflow.records.caption_table import CaptionTable, write_table
from capflow.vocab.checks import decoding_faults, range_faults
from capflow.vocab.info import write_info
from capflow.vocab.label_file import write_label_file
from capflow.vocab.labels import Labels, encode_labels
from capflow.vocab.storage import load_vocabulary

# COCO at the default length, which everyone trains on, stays below both.
MOST_UNKNOWN = 0.02
MOST_CUT = 0.10


def labels(job: Job) -> Outcome:
    table = CaptionTable.load(job.output_of("assignment"))
    vocabulary = load_vocabulary(job.output_of("vocab") / "vocab.json")
    encoded = encode_labels(
        job.run.learned.pop(vocabulary.fingerprint, vocabulary), table.tokens, job.settings.max_length
    )
    path = job.out / "labels.h5"
    write_label_file(path, encoded, table.caption_offsets, vocabulary.fingerprint)
    write_info(
        job.out / "info.json",
        vocabulary,
        table.images if job.settings.images else table.images.select(["split", "file_path", "id"]),
    )
    cut = encoded.full_lengths > job.settings.max_length
    lengths = {"tokens": encoded.full_lengths.astype(np.int32), "unknown": encoded.unknown_counts.astype(np.int32)}
    write_table(job.out / "lengths.arrow", pa.table({**lengths, "cut": cut}))

    report = "this is a fault in capflow, please report it"
    findings = [error("label-ranges", f"{fault}; {report}") for fault in range_faults(path, table.caption_counts)]
    findings += [error("label-rows", f"{fault}; {report}") for fault in decoding_faults(path, vocabulary, table.tokens)]
    per_split = []
    partitions = table.images["partition"].combine_chunks().dictionary_encode()
    codes = np.repeat(np.asarray(partitions.indices), table.caption_counts)
    for name, code in sorted((name, code) for code, name in enumerate(partitions.dictionary.to_pylist())):
        rates, warnings = _rates(name, encoded, codes == code, job.settings, words=vocabulary.codes is None)
        per_split.append(rates)
        findings += warnings
    examples = [
        {
            "caption": table.captions["text"][row].as_py(),
            "ids": " ".join(map(str, encoded.rows[row, : encoded.lengths[row]])),
            "decoded": vocabulary.decode(encoded.rows[row]),
        }
        for row in spread_over(len(table.captions))
    ]
    return Outcome(
        {
            "dagster/row_count": len(table.captions),
            "tokens": int(encoded.full_lengths.sum()),
            "unknown tokens": int(encoded.unknown_counts.sum()),
            "cut captions": int(cut.sum()),
            "cut inside a word": int(encoded.cut_mid_word.sum()),
            "per split": per_split,
            "caption lengths": length_histogram(encoded.full_lengths),
            "commonest tokens": commonest(vocabulary.tokens, encoded.token_counts[1:]),
            "examples": examples,
        },
        findings,
    )


def _rates(
    split: str, encoded: Labels, rows: np.ndarray, settings: Settings, *, words: bool
) -> tuple[dict[str, Any], list[Finding]]:
    lengths = encoded.full_lengths[rows]
    unknown = encoded.unknown_counts[rows].sum() / max(lengths.sum(), 1)
    cut = (lengths > settings.max_length).mean()
    findings = []
    if unknown > MOST_UNKNOWN:
        if settings.vocab_from:
            remedy = "pass --extend-vocab"
        else:
            remedy = "lower N in --vocab word:N, or use --vocab bpe:10000" if words else "try --learn-from all"
        findings.append(
            warning("many-unknown", f"{unknown:.1%} of the tokens in {split} are UNK; {remedy}", where=split)
        )
    if cut > MOST_CUT:
        enough = min(int(np.percentile(lengths, 99, method="higher")), MAX_LABEL_LENGTH)
        message = f"{cut:.1%} of the captions in {split} are cut; --max-length {enough} would keep 99% whole"
        findings.append(warning("many-cut", message, where=split))
    return {"split": split, "captions": len(lengths), "UNK": f"{unknown:.2%}", "cut": f"{cut:.2%}"}, findings
