"""The stage `captions`: from the user's caption files to records in shards."""

from collections.abc import Iterator

import msgspec
import numpy as np

from capflow.config.values import Tokenizer
from capflow.errors import DataError
from capflow.pipeline.figures import LengthBar, length_histogram, spread_over
from capflow.pipeline.stage import Check, Context, Plan, Stage, StageOutput
from capflow.records.shard import Shard
from capflow.records.sharded_records import Records
from capflow.sources.caption_reader import read_captions

CHECKS = (
    Check("captions_valid", "Every record can be read and used.", severity="error", blocking=True),
    Check("captions_tidy", "Nothing is left out, repeated, garbled or of an odd length.", severity="warning"),
)
# Warnings about images that are left out even without --skip-bad.
_LEFT_OUT = {"no-captions", "not-in-split-list"}


class CaptionsParameters(msgspec.Struct, frozen=True):
    captions: list[str]
    split_lists: list[str]
    images: list[str]
    tokenizer: Tokenizer
    image_column: str | None
    caption_columns: list[str]
    encoding: str | None
    skip_bad: bool


class Example(msgspec.Struct):
    image: str
    caption: str
    tokens: str


class CaptionsResult(msgspec.Struct):
    row_count: int
    images: int
    forms: str
    images_left_out: int
    captions_left_out: int
    caption_lengths: list[LengthBar]
    examples: list[Example]


def stages(plan: Plan) -> Iterator[Stage[CaptionsParameters]]:
    yield Stage(
        "captions",
        "All sources as one table: a row for each image, and a row with its tokens for each caption.",
        plan.parameters(CaptionsParameters),
        run,
        needs=("raw_captions",),
        checks=CHECKS,
        finds_faults=True,
    )


def run(parameters: CaptionsParameters, context: Context) -> StageOutput[CaptionsResult]:
    reading = read_captions(
        context.sources(parameters.captions),
        roots=context.sources(parameters.images),
        split_lists=context.sources(parameters.split_lists),
        tokenizer=parameters.tokenizer,
        image_column=parameters.image_column,
        caption_columns=parameters.caption_columns,
        encoding=parameters.encoding,
    )
    table = reading.table
    if table is None:
        raise DataError(reading.findings)
    Records([Shard.stored(table, context.scratch)]).save(context.out)
    findings = [finding.skipped() for finding in reading.findings] if parameters.skip_bad else reading.findings
    shown = table.take(np.array(spread_over(len(table.images))))
    examples = [
        Example(key, shown.captions["text"][row].as_py(), " | ".join(shown.tokens[row]))
        for key, row in zip(shown.images["key"].to_pylist(), shown.caption_offsets.tolist(), strict=False)
    ]
    result = CaptionsResult(
        len(table.captions),
        len(table.images),
        ", ".join(dict.fromkeys(reading.forms)),
        reading.dropped_images,
        reading.dropped_captions,
        length_histogram(np.bincount(table.tokens.lengths)),
        examples,
    )
    return StageOutput(result, findings, dropped=[f for f in findings if f.skippable or f.code in _LEFT_OUT])
