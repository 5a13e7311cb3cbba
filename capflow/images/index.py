"""`index.arrow`: one row for each picture of a store, and the settings and shards that the rows refer to."""

import hashlib
from pathlib import Path
from typing import Any, Literal, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from capflow.errors import DataError
from capflow.images.perceptual import THUMBNAIL_BYTES
from capflow.records.arrays import filled, in_one_piece, text_array
from capflow.records.caption_table import read_table

INDEX_NAME = "index.arrow"
FORMAT = 1
# Raise this when the same file would decode, resize or hash differently, so that old shards are not reused.
DECODER_VERSION = 1

Fit = Literal["squeeze", "crop"]
Records = NDArray[np.void]
RECORD = np.dtype(
    [
        ("ok", "?"),
        ("sha256", "S32"),  # Of the file; zeros where it cannot be read.
        ("perceptual_hash", "<u8"),
        ("thumbnail", f"V{THUMBNAIL_BYTES}"),
        ("width", "<i4"),  # As shown. Orientations 5 to 8 are stored with the two swapped.
        ("height", "<i4"),
        ("orientation", "u1"),
        ("mode", "S8"),
        ("shard", "<i4"),  # A position in `Header.shards`, or -1 where no pixels are stored.
        ("row", "<i4"),
    ]
)


class Recipe(NamedTuple):
    """All that a stored picture depends on, apart from its file."""

    size: int
    fit: Fit
    decoder: int = DECODER_VERSION


class Header(msgspec.Struct):
    format: int
    recipe: Recipe
    shards: list[str]
    checksum: str


def blank_records(count: int) -> Records:
    records = np.zeros(count, RECORD)
    records["shard"] = records["row"] = -1
    return records


def index_table(records: Records, recipe: Recipe, shards: list[str]) -> pa.Table:
    header = Header(FORMAT, recipe, shards, _checksum(records, shards))
    columns = {name: _arrow_column(name, records[name]) for name in RECORD.names or ()}
    return pa.table(columns, metadata={"capflow": msgspec.json.encode(header)})


def read_index(path: Path) -> tuple[pa.Table, Header]:
    try:
        table = read_table(path)
        fields = msgspec.json.decode((table.schema.metadata or {})[b"capflow"])
        if fields["format"] <= FORMAT:
            return table, msgspec.convert(fields, Header)
    except (OSError, KeyError, ValueError, pa.ArrowException, msgspec.MsgspecError) as fault:
        raise DataError(f"{path} is missing or damaged ({fault}); copy it again, or rebuild the dataset") from None
    raise DataError(f"{path} has format {fields['format']}, and this capflow reads up to {FORMAT}; upgrade capflow")


def read_records(path: Path) -> tuple[Records, Header]:
    """An index to build on, and therefore checked to the last bit."""
    table, header = read_index(path)
    records = blank_records(table.num_rows)
    try:
        table.validate(full=True)
        for name in RECORD.names or ():
            records[name] = column(table, name)
    except (KeyError, ValueError, IndexError, pa.ArrowException) as fault:
        raise DataError(f"{path} is damaged ({fault}); rebuild the dataset") from None
    if _checksum(records, header.shards) != header.checksum:
        raise DataError(f"{path} is damaged; rebuild the dataset")
    return records, header


def column(index: pa.Table, name: str) -> NDArray[Any]:
    """One column as `RECORD` has it, without an object for each digest."""
    kind, array = RECORD[name], in_one_piece(index[name])
    if not len(array):
        return np.empty(0, kind)
    if name == "mode":
        return np.take(np.array(array.dictionary.to_pylist(), kind), filled(array.indices))
    if kind.kind in "SV":
        return np.frombuffer(array.buffers()[1], kind, len(array), array.offset * kind.itemsize)
    return filled(array).view(kind)


def _checksum(records: Records, shards: list[str]) -> str:
    digest = hashlib.sha256(np.ascontiguousarray(records).view(np.uint8).data)
    digest.update("".join(shards).encode())
    return digest.hexdigest()


def _arrow_column(name: str, values: NDArray[Any]) -> pa.Array:
    if name == "mode":
        modes, codes = np.unique(values, return_inverse=True)
        return pa.DictionaryArray.from_arrays(pa.array(codes.astype(np.int8)), text_array(modes.astype(str).tolist()))
    if values.dtype.kind in "SV":
        data = pa.py_buffer(np.ascontiguousarray(values).view(np.uint8))
        return pa.Array.from_buffers(pa.binary(values.itemsize), len(values), [None, data])
    return pa.array(values)
