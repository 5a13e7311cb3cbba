"""Reading caption sources into one table, with everything that is wrong in them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from capflow.config.values import Source
from capflow.errors import DataError, UsageError
from capflow.findings import Finding, error, errors_in
from capflow.records.arrays import (
    codes_of,
    filled,
    first_in_group,
    in_one_piece,
    is_given,
    take,
    text_array,
)
from capflow.records.caption_table import CaptionTable
from capflow.records.derived_ids import derived_caption_ids, derived_ids
from capflow.records.tokenizers import rule_named
from capflow.records.tokens import Tokens, offsets_of
from capflow.sources.caption_checks import check_captions, check_limits, repeated_captions, tokens_of
from capflow.sources.draft import Draft, joined_ids, name_of, shortened, with_derived_ids
from capflow.sources.entries import MALFORMED, Entries
from capflow.sources.forms import karpathy
from capflow.sources.forms.column_roles import Choice
from capflow.sources.forms.form_detector import read_source
from capflow.sources.image_merger import Images, merge_entries
from capflow.sources.places import Place
from capflow.sources.supplied_splits import Splits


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
) -> Reading:
    """Faults in the data become findings, and are never raised. `roots` are the image folders, which are not opened."""
    if not sources:
        raise UsageError("no captions are given; name a captions file or a folder")
    rule_named(tokenizer)
    drafts, readable, forms, refusals = [], [], [], []
    for source in sources:
        try:
            drafts.append(read_source(source.path, Choice(image_column, caption_columns), encoding))
            readable.append(source)
            forms.append(drafts[-1].form)
        except DataError as fault:
            refusals += fault.findings
            forms.append("unreadable")
    if not drafts:
        return Reading(None, refusals, forms)
    reading = _combine(drafts, readable, roots, split_lists, tokenizer, encoding)
    return Reading(None, refusals + reading.findings, forms) if refusals else reading


def _combine(
    drafts: Sequence[Draft],
    sources: Sequence[Source],
    roots: Sequence[Source],
    split_lists: Sequence[Source],
    tokenizer: str,
    encoding: str | None,
) -> Reading:
    forms = [draft.form for draft in drafts]
    tokens = [tokens_of(draft, tokenizer) for draft in drafts]
    usable = np.concatenate([check_captions(d, part, tokenizer) for d, part in zip(drafts, tokens, strict=True)])
    findings = [finding for draft in drafts for finding in draft.findings]

    entries = Entries(drafts)
    splits = Splits(entries)
    for number, source in enumerate(sources):
        if source.split is not None:
            splits.impose(source, entries.sources == number)
    if split_lists:
        try:
            splits.apply_lists(split_lists, encoding)
        except DataError as fault:
            return Reading(None, findings + entries.findings + fault.findings, forms)
    splits.check_names()
    images = merge_entries(entries, splits, roots)

    owners = np.concatenate([draft.owners + first for draft, first in zip(drafts, entries.offsets, strict=False)])
    rows, counts = _rows_by_image(entries, images, owners, usable)
    findings += entries.findings
    dropped = int(np.count_nonzero(counts == 0)), len(usable) - len(rows) + sum(d.unread_captions for d in drafts)
    if not len(rows):
        if not errors_in(findings):
            findings.append(error("nothing-left", "no image has a caption; see the warnings", file=sources[0].path))
        return Reading(None, findings, forms, *dropped)

    image_table = _finished(images.table, counts).filter(pa.array(counts > 0))
    table = _caption_table(drafts, tokens, rows, image_table, findings)
    return Reading(table, findings, forms, *dropped)


def _rows_by_image(
    entries: Entries, images: Images, owners: NDArray[np.int64], usable: NDArray[np.bool_]
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The captions that stay, in image order, and how many each image has."""
    rows = np.flatnonzero(usable)
    rows = rows[entries.usable[owners[rows]]]
    of_row = images.of_entry[owners[rows]]
    counts = np.bincount(of_row, minlength=len(images.table))
    for entry in images.first_entry[(counts == 0) & (images.first_entry >= 0)].tolist():
        entries.report(entry, "warning", "no-captions", "has no usable caption and is left out", "give it one")
    if (of_row[1:] < of_row[:-1]).any():
        # Sorting image and row as one number is stable, and several times faster than a stable argsort.
        rows = np.sort(of_row.astype(np.int64) * len(usable) + rows) % len(usable)
    return rows, counts


def _finished(images: pa.Table, counts: NDArray[np.integer]) -> pa.Table:
    images = images.add_column(8, "caption_count", pa.array(counts.astype(np.int32)))
    return images.cast(pa.schema(f.with_type(pa.string()) if f.type == pa.large_string() else f for f in images.schema))


def _caption_table(
    drafts: Sequence[Draft], parts: list[Tokens], rows: NDArray[np.int64], images: pa.Table, findings: list[Finding]
) -> CaptionTable:
    offsets = offsets_of(np.array([len(part) for part in parts]))
    sources = np.searchsorted(offsets, rows, side="right") - 1

    def place(caption: int) -> Place:
        source = int(sources[caption])
        return drafts[source].caption_places[rows[caption] - offsets[source]]

    tokens = parts[0] if len(parts) == 1 else Tokens.concatenate(parts)
    texts = pa.chunked_array([chunk for draft in drafts for chunk in draft.texts.chunks])
    ids = joined_ids([draft.caption_ids for draft in drafts])
    if not np.array_equal(rows, np.arange(len(tokens))):
        tokens, texts, ids = tokens.take(rows), take(texts, rows), take(ids, rows)

    replaced = _shared_ids(ids, sources, place, findings) | ~is_given(ids)
    if replaced.any():
        of_caption = np.repeat(np.arange(len(images)), filled(images["caption_count"]))
        keys = take(images["key"], of_caption[replaced]).to_pylist()
        ids = with_derived_ids(ids, replaced, derived_caption_ids(keys, texts.filter(pa.array(replaced)).to_pylist()))
    ids = ids if ids.type == pa.int64() else ids.cast(pa.string())
    table = CaptionTable(images, pa.table({"id": ids, "text": texts}), tokens)
    if repeat := repeated_captions(table):
        findings.append(
            place(repeat[0]).warning("repeated-captions", repeat[1], "remove any that were copied by mistake")
        )
    return table


def _shared_ids(
    ids: pa.Array, sources: NDArray[np.integer], place: Callable[[int], Place], findings: list[Finding]
) -> NDArray[np.bool_]:
    """The captions whose id another has too."""
    if ids.type == pa.int64() and not ids.null_count and np.diff(np.sort(filled(ids))).all():
        return np.zeros(len(ids), np.bool_)
    codes, distinct = codes_of(ids)
    earliest = np.append(first_in_group(codes, len(distinct), codes >= 0), -1)[codes]
    repeats = np.flatnonzero((codes >= 0) & (earliest != np.arange(len(ids))))
    # Annotation tools number every export from 0, so repeats between sources get one finding in all.
    is_within_source = sources[repeats] == sources[earliest[repeats]]
    for caption in [*repeats[is_within_source].tolist(), *repeats[~is_within_source][:1].tolist()]:
        cause = f"the caption id {shortened(ids[caption].as_py())} is also used at {place(earliest[caption])}"
        remedy = "captions that share an id get new ones, so renumber them if you need yours kept"
        findings.append(place(caption).warning("repeated-caption-id", cause, remedy))
    return np.isin(codes, codes[repeats])


def read_verbatim(path: Path) -> tuple[CaptionTable, list[Finding]]:
    """Karpathy JSON as the original scripts see it: nothing dropped, merged or tidied, and no caption text.

    Any other form is read as `read_captions` reads it, and comes with its warnings. Errors raise DataError.
    """
    draft = read_source(path, Choice(), None, tokens_only=True)
    if draft.form != karpathy.FORM:
        reading = _combine([draft], [Source(path)], (), (), "words", None)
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
    images = _finished(pa.table(columns), np.bincount(draft.owners, minlength=len(entries)))
    captions = {"id": pa.array(np.arange(len(tokens))), "text": pa.nulls(len(tokens), pa.large_string())}
    return CaptionTable(images, pa.table(captions), tokens), []
