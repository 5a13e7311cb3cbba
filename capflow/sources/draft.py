"""What a reader hands on: one source's records as columns, faults included, each with its place."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from capflow.errors import DataError
from capflow.findings import Finding, error
from capflow.records.arrays import Column, filled, stacked, text_array
from capflow.records.caption_table import FIELD_PREFIX
from capflow.records.tokens import Tokens
from capflow.sources.places import Places


@dataclass
class Draft:
    """`entries` come from `entry_table`, one for each mention of an image; the other columns have a row a caption."""

    form: str
    entries: pa.Table
    entry_places: Places
    owners: NDArray[np.integer]  # the caption's entry; -1 if the reader has reported that it has none
    texts: pa.ChunkedArray  # large strings; null where the source has something else
    caption_ids: Column
    caption_places: Places
    caption_fields: dict[str, pa.Array] = field(default_factory=dict)  # the source's other values for each caption
    lists_images_once: bool = False
    holds_pictures: bool = False  # the paths are of files inside the source itself
    tokens: Tokens | None = None
    has_tokens: NDArray[np.bool_] | None = None  # which rows of `tokens` the source supplied
    unread_captions: int = 0
    findings: list[Finding] = field(default_factory=list)


def not_captions(path: Path, what: str, remedy: str = "give a file that pairs images with captions") -> DataError:
    return DataError(error("not-captions", f"this is {what}, not a captions file; {remedy}", file=path))


def shortened(text: object, length: int = 120) -> str:
    """Users' text at a length that suits a message."""
    whole = str(text)
    return whole if len(whole) <= length else whole[: length - 3] + "..."


def name_of(entries: pa.Table, entry: int) -> str:
    """How a message speaks of an image."""
    path, given_id = entries["file_path"][entry].as_py(), entries["id"][entry].as_py()
    return shortened(path or ("a record" if given_id is None else f"image {given_id}"))


def _plain(value: Any) -> int | str | None:
    """A value that can name something. Spreadsheets and pandas turn 7 into 7.0."""
    if type(value) is float and value.is_integer():
        return int(value)
    return value if type(value) in (int, str) and value != "" else None


def name_array(values: Sequence[Any]) -> pa.Array:
    """Text, with whole numbers spelled out and null for anything else."""
    return id_array(values).cast(pa.large_string())


def id_array(values: Sequence[Any]) -> pa.Array:
    """int64 if every id fits, else text; null where there is no usable id."""
    kinds = set(map(type, values))
    if kinds <= {type(None)}:
        return pa.nulls(len(values), pa.int64())
    if kinds == {str} and all(values):
        return text_array(values)
    with suppress(OverflowError):
        if kinds == {int}:
            return pa.array(np.fromiter(values, np.int64, len(values)))
    plain = list(map(_plain, values))
    with suppress(OverflowError):
        if str not in set(map(type, plain)):
            return pa.array(plain, pa.int64())
    return text_array([str(value) if type(value) is int else value for value in plain])


def alike_ids(columns: Sequence[Column]) -> list[Column]:
    """The same ids in one type: text, if any of them is."""
    if all(column.type == pa.int64() for column in columns):
        return list(columns)
    return [column.cast(pa.large_string()) for column in columns]


def joined_ids(parts: Sequence[pa.Array]) -> pa.Array:
    return pa.concat_arrays(alike_ids(parts)) if parts else pa.nulls(0, pa.int64())


def _size_array(values: Sequence[Any]) -> pa.Array:
    sizes = id_array(values)
    if sizes.type != pa.int64():
        sizes = pc.struct_field(pc.extract_regex(sizes, r"^(?P<size>[0-9]{1,9})(?:\.0*)?$"), "size").cast(pa.int64())
    numbers = filled(sizes)
    return pa.array(numbers.astype(np.int32), mask=(numbers <= 0) | (numbers >= 2**31))


def _field_array(values: Sequence[Any]) -> pa.Array:
    names = name_array(values)
    if not _has_others(names, values):
        return names
    return name_array([_json_text(value) if _is_other(value) else value for value in values])


def _is_other(value: Any) -> bool:
    return value not in (None, "") and _plain(value) is None


def _has_others(column: pa.Array, values: Sequence[Any]) -> bool:
    """Whether `column` is null for a value that is not blank."""
    return bool(column.null_count) and column.null_count > values.count(None) + values.count("")


def _json_text(value: Any) -> str:
    return msgspec.json.encode(value, enc_hook=str).decode()


def entry_table(
    paths: Sequence[Any], ids: Sequence[Any], splits: Sequence[Any], others: Mapping[str, Sequence[Any]]
) -> pa.Table:
    """Values of any type as columns. `malformed` marks a path, id or split that was there but of no use."""
    others = dict(others)
    for name in [name for name in others if name.strip().casefold() == "split"]:
        splits = [
            other if split in (None, "") else split for split, other in zip(splits, others.pop(name), strict=True)
        ]
    named = {"file_path": name_array(paths), "id": id_array(ids), "split": name_array(splits)}
    malformed = np.zeros(len(paths), np.bool_)
    for column, values in zip(named.values(), (paths, ids, splits), strict=True):
        if _has_others(column, values):
            malformed |= list(map(_is_other, values))
    absent = pa.nulls(len(paths), pa.int32())
    sizes = {name: _size_array(others[name]) if name in others else absent for name in ("width", "height")}
    fields = {FIELD_PREFIX + name: _field_array(values) for name, values in others.items() if name not in sizes}
    return pa.table({**named, **sizes, "malformed": pa.array(malformed), **fields})


def joined_entries(parts: Sequence[pa.Table]) -> pa.Table:
    """One table over the union of the parts' columns."""
    if not parts:
        return entry_table([], [], [], {})
    return stacked(parts).combine_chunks()


def with_derived_ids(ids: pa.Array, replaced: NDArray[np.bool_], derived: NDArray[np.int64]) -> pa.Array:
    """`ids`, with `derived` in the places that `replaced` marks."""
    if replaced.all():
        return pa.array(derived)
    return pc.replace_with_mask(ids, pa.array(replaced), pa.array(derived).cast(ids.type)) if len(derived) else ids
