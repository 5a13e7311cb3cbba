"""Telling the JSON forms apart."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from capflow.errors import DataError
from capflow.findings import Finding, error
from capflow.records.tokens import BATCH
from capflow.sources.cells import Cells
from capflow.sources.draft import Draft, not_captions, shortened
from capflow.sources.forms.coco import read_coco
from capflow.sources.forms.column_roles import PICTURE_NAME, Choice, is_caption_name, is_image_name, is_prose
from capflow.sources.forms.json_text import (
    Records,
    batches,
    columns_of,
    decode_as,
    decode_columns,
    decode_each,
    decode_members,
    repeated_keys,
    syntax_finding,
)
from capflow.sources.forms.karpathy import NAMING_FIELDS, read_karpathy
from capflow.sources.forms.rows import Rows, read_rows
from capflow.sources.limits import MAX_COLUMNS
from capflow.sources.places import Places

_PEEK = 200
_DETECTION_FIELDS = {"bbox", "segmentation", "keypoints", "segments_info", "category_id"}
# Any value, with a list cut into its records in the same pass.
_MEMBER = list[msgspec.Raw] | dict[str, msgspec.Raw] | str | float | bool | None


def read_json(path: Path, data: bytes, choice: Choice, *, tokens_only: bool) -> Draft:
    with _depth_limited(path):
        try:
            return _read_document(path, data, choice, tokens_only)
        except msgspec.DecodeError as fault:
            if not has_a_record_a_line(data):
                raise DataError(syntax_finding(path, data, fault)) from None
    rows = rows_of_lines(path, data, 1, choice)
    if not len(rows):
        raise DataError(rows.unread)
    return read_karpathy_lines(path, data, 1) if holds_karpathy_lines(rows.names, choice) else read_rows(rows, choice)


@contextmanager
def _depth_limited(path: Path) -> Iterator[None]:
    try:
        yield
    except RecursionError:
        cause = "its JSON is nested many hundreds of levels deep"
        raise DataError(error("too-deep", cause, "export the captions as flat records", file=path)) from None


def has_a_record_a_line(data: bytes) -> bool:
    lines = [line.strip() for line in data[: 1 << 20].splitlines() if line.strip()]
    is_whole = [line.startswith(b"{") and line.endswith(b"}") for line in lines]
    return len(lines) > 1 and lines[0].startswith(b"{") and 2 * sum(is_whole) >= len(lines)


def _fields(records: Records) -> set[str]:
    """The field names in a spread of the records."""
    sample = records[:: len(records) // _PEEK + 1]
    return {name for record in decode_each(sample, dict[str, msgspec.Raw], {}) for name in record}


def _read_document(path: Path, data: bytes, choice: Choice, tokens_only: bool) -> Draft:
    members = decode_members(data, _MEMBER)
    if 2 * sum(bool(PICTURE_NAME.search(name)) for name, _ in members) > len(members):
        return _read_mapping(path, decode_members(data), choice)
    _refuse_repeats(path, [(name, value) for name, value in members if type(value) in (list, dict)])
    lists = {name: value for name, value in members if type(value) is list}
    images, annotations = lists.get("images"), lists.get("annotations")
    image_fields, annotation_fields = _fields(images or []), _fields(annotations or [])
    if images and _is_karpathy(image_fields) and not choice.captions:
        return read_karpathy(path, images, tokens_only=tokens_only)
    if images is not None:
        name = _annotation_caption_field(annotation_fields, choice)
        if name and annotations:
            return read_coco(path, images, annotations, name)
        if not choice.captions and not any(map(is_caption_name, image_fields)):
            _refuse_detections(path, annotation_fields)
            _refuse_bare_images(path, data, images, annotation_fields)
    return _read_record_list(path, data, choice)


def _refuse_repeats(path: Path, members: list[tuple[str, Any]]) -> None:
    if repeated := repeated_keys(members):
        message = f"the key {shortened(repeated[0])!r} is used twice, so one value hides another; join or rename them"
        raise DataError(error("unparsable", message, file=path))


def _is_karpathy(fields: set[str]) -> bool:
    return "sentences" in fields and ("filename" in fields or not any(map(is_image_name, fields - NAMING_FIELDS)))


def _refuse_bare_images(path: Path, data: bytes, images: Records, annotation_fields: set[str]) -> None:
    if annotation_fields:
        message = f"its annotations have no caption, only {shortened(sorted(annotation_fields))}"
        raise DataError(error("unclear-columns", f"{message}; name the field with --caption-column", file=path))
    if "ix_to_word" in decode_as(data, dict[str, msgspec.Raw]):
        raise not_captions(path, "a trainer's info file", "give the captions that it was made from")
    if not any(
        is_prose(value) for image in decode_each(images[:_PEEK], dict[str, Any], {}) for value in image.values()
    ):
        raise not_captions(path, "a COCO file without annotations")


def _annotation_caption_field(fields: set[str], choice: Choice) -> str | None:
    names = (*choice.captions, "caption", *sorted(filter(is_caption_name, fields)))
    return next((name for name in names if name in fields - {"id", "image_id"}), None)


def _refuse_detections(path: Path, fields: set[str]) -> None:
    if fields & _DETECTION_FIELDS:
        what = f"a COCO file of object annotations ({', '.join(sorted(fields & _DETECTION_FIELDS))})"
        raise not_captions(path, what, "pass it with --annotations, beside a captions file")


def _names_captions(fields: Iterable[str], choice: Choice) -> bool:
    return any(is_caption_name(name) or name in choice.captions for name in fields)


def _read_record_list(path: Path, data: bytes, choice: Choice) -> Draft:
    """Records at the top or under one key; else columns, or one record."""
    key, records = "", decode_as(data, list[msgspec.Raw])
    if records is None:
        members = decode_as(data, dict[str, msgspec.Raw]) or {}
        if table := _as_columns(path, members, choice):
            return read_rows(table, choice)
        lists = {name: decode_as(value, list[msgspec.Raw]) or [] for name, value in members.items()}
        fields = {name: found for name, value in lists.items() if (found := _fields(value))}
        keys = [name for name in fields if _names_captions(fields[name], choice)]
        keys = keys or [name for name in fields if name not in ("licenses", "categories")]
        if len(keys) > 1:
            message = f"it has several lists of records, {shortened(keys)}; save each as a file of its own"
            raise DataError(error("unclear-columns", message, file=path))
        if keys:
            key, records = keys[0], lists[keys[0]]
        elif _names_captions(members, choice):
            records = [msgspec.Raw(data)]
    names = _fields(records or [])
    if not names:
        raise not_captions(path, "JSON without a list of records")
    if not choice.captions and _is_karpathy(names):
        return read_karpathy(path, records)
    if not choice.captions and not any(map(is_caption_name, names)):
        _refuse_detections(path, names)
    rows = _rows(path, "JSON records", records, Places.of(path, (f"{key}[", "]"), range(len(records))))
    return _read_records(rows, records, choice)


def _read_mapping(path: Path, members: list[tuple[str, msgspec.Raw]], choice: Choice) -> Draft:
    names, values = zip(*members, strict=True)
    records = [value if type(value) is dict else {"caption": value} for value in decode_each(values, Any, None)]
    columns = {**columns_of(path, records, set()), "file_name": names}
    rows = Rows(path, "JSON mapping", list(columns), list(columns.values()), Places.of(path, ("",), names))
    return _read_records(rows, values, choice)


def _read_records(rows: Rows, records: Records, choice: Choice) -> Draft:
    rows.warnings += _hidden_captions(rows, records, choice)
    return read_rows(rows, choice)


def _hidden_captions(rows: Rows, records: Records, choice: Choice) -> Iterator[Finding]:
    """Name each of the `records` behind `rows` in which one caption field hid another."""
    for name in (name for name in rows.names if _names_captions([name], choice)):
        uses = re.compile(re.escape(msgspec.json.encode(name))).findall
        for row, record in enumerate(records):
            if len(uses(record)) > 1 and name in repeated_keys(decode_members(record)):
                cause = f"this record repeats {shortened(name)!r} and only the last is read"
                yield rows.places[row].warning("repeated-key", cause, "put them in one list")


def _as_columns(path: Path, members: dict[str, msgspec.Raw], choice: Choice) -> Rows | None:
    """Each field with its values by row label, which is how pandas writes a table unless told otherwise."""
    if not 1 < len(members) <= MAX_COLUMNS or not _names_captions(members, choice):
        return None
    columns = [decode_as(value, dict[str, Any]) for value in members.values()]
    if not all(column and column.keys() == columns[0].keys() for column in columns):
        return None
    for column in members.values():
        _refuse_repeats(path, decode_members(column))
    labels = list(columns[0])
    cells: list[Cells] = [[column[label] for label in labels] for column in columns]
    return Rows(path, "JSON columns", list(members), cells, Places.of(path, ("row ",), labels))


def _records_on_lines(path: Path, data: bytes, first_line: int) -> tuple[Records, Places, list[Finding]]:
    records, numbers = [], []
    findings: list[Finding] = []
    validate = msgspec.json.Decoder(msgspec.Raw).decode
    for number, line in enumerate(data.splitlines(), first_line):
        if line.strip():
            try:
                records.append(validate(line))
                numbers.append(number)
            except msgspec.DecodeError as fault:
                findings.append(syntax_finding(path, line, fault, number, skippable=True))
    return records, Places.of(path, lines=np.array(numbers, np.int64)), findings


def rows_of_lines(path: Path, data: bytes, first_line: int, choice: Choice) -> Rows:
    with _depth_limited(path):
        records, places, unread = _records_on_lines(path, data, first_line)
        rows = _rows(path, "JSON Lines", records, places)
        rows.unread, rows.warnings = unread, list(_hidden_captions(rows, records, choice))
    return rows


def holds_karpathy_lines(names: Iterable[str], choice: Choice) -> bool:
    return not choice.captions and _is_karpathy(set(names))


def read_karpathy_lines(path: Path, data: bytes, first_line: int) -> Draft:
    with _depth_limited(path):
        records, places, unread = _records_on_lines(path, data, first_line)
        if not records:
            raise DataError(unread) if unread else not_captions(path, "JSON without a list of records")
        draft = read_karpathy(path, records)
    draft.entry_places, draft.caption_places = places, places.take(draft.owners)
    draft.findings, draft.unread_captions = unread, len(unread)
    return draft


def _rows(path: Path, form: str, records: Records, places: Places) -> Rows:
    columns: dict[str, list[Any]] = {}
    known: set[str] = set()
    done = 0
    for batch in batches(records, BATCH):
        for name, values in decode_columns(path, batch, known).items():
            if name not in columns:
                columns[name] = [None] * done
            columns[name].extend(values)
        done += len(batch)
        for values in columns.values():
            values.extend([None] * (done - len(values)))
    return Rows(path, form, list(columns), list(columns.values()), places)
