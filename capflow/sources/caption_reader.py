"""Reading caption sources into one table in memory, for the original scripts' commands. Builds use `shard_builder`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from capflow.config.values import Source
from capflow.errors import DataError, UsageError
from capflow.findings import Finding, error, errors_in
from capflow.records.arrays import (
    filled,
    in_one_piece,
    is_given,
    text_array,
)
from capflow.records.caption_table import CaptionTable
from capflow.records.derived_ids import derived_ids
from capflow.records.tokenizers import rule_named
from capflow.sources.caption_checks import check_limits, tokens_of
from capflow.sources.draft import Draft, name_of, with_derived_ids
from capflow.sources.draft_checker import MALFORMED, check_draft
from capflow.sources.draft_merger import MergeRules, merge_drafts, with_counts
from capflow.sources.forms import karpathy
from capflow.sources.forms.column_roles import Choice
from capflow.sources.forms.form_detector import read_source
from capflow.sources.pieces import pieces_of, read_piece


@dataclass(frozen=True)
class Reading:
    """`table` is without the faulty records. It is None if a source cannot be read, or nothing is left."""

    table: CaptionTable | None
    findings: list[Finding]
    forms: list[str]
    dropped_images: int = 0
    dropped_captions: int = 0


def read_captions(
    sources: Sequence[Source],
    *,
    roots: Sequence[Source] = (),
    split_lists: Sequence[Source] = (),
    tokenizer: str = "words",
    image_column: str | None = None,
    caption_columns: Sequence[str] = (),
    encoding: str | None = None,
    **choices: Any,
) -> Reading:
    """Faults in the data become findings, and are never raised. `choices` are the other fields of a `Choice`."""
    if not sources:
        raise UsageError("no captions are given; name a captions file or a folder")
    rule_named(tokenizer)
    choice = Choice(image_column, caption_columns, **choices)
    drafts, origins, forms, refusals = [], [], [], []
    for number, source in enumerate(sources):
        try:
            parts = [read_piece(piece, choice, encoding) for piece in pieces_of(source.path, choice, encoding)]
        except DataError as fault:
            refusals += fault.findings
            parts = []
        drafts += parts
        origins += [(number, source)] * len(parts)
        forms.append(parts[0].form if parts else "unreadable")
    if not drafts:
        return Reading(None, refusals, forms)
    reading = _combine(drafts, origins, forms, MergeRules(roots, split_lists, encoding), tokenizer)
    return Reading(None, refusals + reading.findings, forms) if refusals else reading


def nothing_left(findings: list[Finding], source: Source) -> list[Finding]:
    """The findings of a reading that gave no image, with an error among them."""
    if errors_in(findings):
        return findings
    return [*findings, error("nothing-left", "no image has a caption", "see the warnings", file=source.path)]


def _combine(
    drafts: Sequence[Draft], origins: Sequence[tuple[int, Source]], forms: list[str], rules: MergeRules, tokenizer: str
) -> Reading:
    checked, found = zip(*(check_draft(draft, tokenizer) for draft in drafts), strict=True)
    findings = [finding for part in found for finding in part]
    try:
        merged = merge_drafts(checked, origins, rules)
    except DataError as fault:
        return Reading(None, findings + fault.findings, forms)
    findings += merged.findings
    dropped = merged.dropped_images, merged.dropped_captions + sum(draft.unread_captions for draft in drafts)
    return Reading(merged.table, findings if merged.table else nothing_left(findings, origins[0][1]), forms, *dropped)


def read_verbatim(path: Path) -> tuple[CaptionTable, list[Finding]]:
    """Karpathy JSON as the original scripts see it: nothing dropped, merged or tidied, and no caption text.

    Any other form is read as `read_captions` reads it, and comes with its warnings. Errors raise DataError.
    """
    draft = read_source(path, Choice(), None, tokens_only=True)
    if draft.form != karpathy.FORM:
        reading = _combine([draft], [(0, Source(path))], [draft.form], MergeRules(), "words")
        if reading.table is None or errors_in(reading.findings):
            raise DataError(errors_in(reading.findings))
        return reading.table, reading.findings

    tokens = tokens_of(draft, "words")
    check_limits(draft, tokens)
    entries = draft.entries
    for entry in np.flatnonzero(filled(entries["malformed"])).tolist():
        message = f"{name_of(entries, entry)} {MALFORMED}"
        draft.findings.append(draft.entry_places[entry].error("bad-record", message, "correct it"))
    if draft.findings:
        raise DataError(draft.findings)
    paths, ids = in_one_piece(entries["file_path"]), in_one_piece(entries["id"])
    keys = paths
    if paths.null_count:
        keys = text_array([name or f"images[{at}]" for at, name in enumerate(paths.to_pylist())])
    missing = ~is_given(ids)
    absent = pa.nulls(len(entries), pa.string())
    columns = {
        "key": keys,
        "id": with_derived_ids(ids, missing, derived_ids(keys.filter(pa.array(missing)).to_pylist())),
        "source_id": absent,
        "file_path": paths,
        "root": absent,
        **{name: entries[name] for name in ("split", "width", "height")},
    }
    images = with_counts(pa.table(columns), np.bincount(draft.owners, minlength=len(entries)))
    captions = {"id": pa.array(np.arange(len(tokens))), "text": pa.nulls(len(tokens), pa.large_string())}
    return CaptionTable(images, pa.table(captions), tokens), []
