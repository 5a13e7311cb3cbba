"""The stage `labels`: the label file and the info JSON, checked by reading them back."""

from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from capflow.config.values import MAX_LABEL_LENGTH
from capflow.findings import Finding, error, warning
from capflow.pipeline.figures import LengthBar, TokenUses, commonest, length_histogram, spread_over
from capflow.pipeline.stage import Check, Context, Plan, Stage, StageOutput
from capflow.records.caption_table import write_table
from capflow.records.file_names import INFO, LABELS, LENGTHS
from capflow.vocab.checks import decoding_faults, range_faults
from capflow.vocab.info import write_info
from capflow.vocab.label_file import write_label_file
from capflow.vocab.labels import Labels, encode_labels
from capflow.vocab.storage import load_vocabulary

# COCO at the default length, which everyone trains on, stays below both.
MOST_UNKNOWN = 0.02
MOST_CUT = 0.10


CHECKS = (
    Check("ranges_tile_rows", "The images' label ranges cover every row once.", ("label-ranges",), blocking=True),
    Check("rows_decode", "Every row decodes to its caption's tokens, as cut.", ("label-rows",), blocking=True),
    Check("unk_rate", "Few of each split's tokens are UNK.", ("many-unknown",)),
    Check("cut_captions", "Few of each split's captions are cut.", ("many-cut",)),
)


class LabelsParameters(msgspec.Struct, frozen=True):
    max_length: int
    has_pictures: bool
    is_imported: bool


class LabelsResult(msgspec.Struct):
    row_count: int
    tokens: int
    unknown_tokens: int
    cut_captions: int
    cut_inside_a_word: int
    per_split: list[dict[str, Any]]
    caption_lengths: list[LengthBar]
    commonest_tokens: list[TokenUses]
    examples: list[dict[str, Any]]


def stages(plan: Plan) -> Iterator[Stage[LabelsParameters]]:
    yield Stage(
        "labels",
        "`labels.h5` and `info.json`: a row of token ids for each caption, and a range of rows for each image.",
        plan.parameters(
            LabelsParameters, has_pictures="images" in plan.earlier, is_imported=bool(plan.settings.vocab_from)
        ),
        run,
        needs=("assignment", "vocab"),
        checks=CHECKS,
        publishes=(LABELS, INFO, LENGTHS),
    )


def run(settings: LabelsParameters, context: Context) -> StageOutput[LabelsResult]:
    table = context.records().read()
    vocabulary = load_vocabulary(context.outputs["vocab"] / "vocab.json")
    encoded = encode_labels(vocabulary, table.tokens, settings.max_length)
    path = context.out / "labels.h5"
    write_label_file(path, encoded, table.caption_offsets, vocabulary.fingerprint)
    write_info(
        context.out / "info.json",
        vocabulary,
        table.images if settings.has_pictures else table.images.select(["split", "file_path", "id"]),
    )
    cut = encoded.full_lengths > settings.max_length
    lengths = {"tokens": encoded.full_lengths.astype(np.int32), "unknown": encoded.unknown_counts.astype(np.int32)}
    write_table(context.out / "lengths.arrow", pa.table({**lengths, "cut": cut}))

    report = "this is a fault in capflow, please report it"
    findings = [error("label-ranges", f"{fault}; {report}") for fault in range_faults(path, table.caption_counts)]
    findings += [error("label-rows", f"{fault}; {report}") for fault in decoding_faults(path, vocabulary, table.tokens)]
    per_split = []
    partitions = table.images["partition"].combine_chunks().dictionary_encode()
    codes = np.repeat(np.asarray(partitions.indices), table.caption_counts)
    for name, code in sorted((name, code) for code, name in enumerate(partitions.dictionary.to_pylist())):
        rates, warnings = _rates(name, encoded, codes == code, settings, words=vocabulary.codes is None)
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
    result = LabelsResult(
        len(table.captions),
        int(encoded.full_lengths.sum()),
        int(encoded.unknown_counts.sum()),
        int(cut.sum()),
        int(encoded.cut_mid_word.sum()),
        per_split,
        length_histogram(np.bincount(encoded.full_lengths)),
        commonest(vocabulary.tokens, encoded.token_counts[1:]),
        examples,
    )
    return StageOutput(result, findings)


def _rates(
    split: str, encoded: Labels, rows: np.ndarray, settings: LabelsParameters, *, words: bool
) -> tuple[dict[str, Any], list[Finding]]:
    lengths = encoded.full_lengths[rows]
    unknown = encoded.unknown_counts[rows].sum() / max(lengths.sum(), 1)
    cut = (lengths > settings.max_length).mean()
    findings = []
    if unknown > MOST_UNKNOWN:
        if settings.is_imported:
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
