"""`index.arrow`: one row for each picture of a store, and the settings and shards that the rows refer to."""

import hashlib
from pathlib import Path
from typing import Any, Literal, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from capflow.captions.table import read_table
from capflow.errors import DataError
from capflow.images.perceptual import THUMBNAIL_BYTES

INDEX_NAME = "index.arrow"
FORMAT = 1
# Raise this when the same file would decode, resize or hash differently, so that old shards are not reused.
DECODER_VERSION = 1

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
    fit: Literal["squeeze", "crop"]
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
    columns = {name: _arrow_column(records[name]) for name in RECORD.names or () if name != "mode"}
    return pa.table(
        {**columns, "mode": _text_column(records["mode"])}, metadata={"capflow": msgspec.json.encode(header)}
    )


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
    """One column as NumPy. Arrow's own conversions import pandas, and make an object of each digest."""
    kind = RECORD[name]
    if not index.num_rows:
        return np.empty(0, kind)
    chunks = index[name].chunks
    array = chunks[0] if len(chunks) == 1 else pa.concat_arrays(chunks)
    if name == "mode":
        codes = np.frombuffer(array.indices.buffers()[1], np.int8, len(array), array.offset)
        return np.array(array.dictionary.to_pylist(), kind)[codes]
    values = array.buffers()[1]
    if name == "ok":
        bits = np.unpackbits(np.frombuffer(values, np.uint8), bitorder="little")
        return bits[array.offset : array.offset + len(array)].view(np.bool_)
    return np.frombuffer(values, kind, len(array), array.offset * kind.itemsize)


def _checksum(records: Records, shards: list[str]) -> str:
    digest = hashlib.sha256(np.ascontiguousarray(records).view(np.uint8).data)
    digest.update("".join(shards).encode())
    return digest.hexdigest()


def _arrow_column(values: NDArray[Any]) -> pa.Array:
    kind = pa.binary(values.itemsize) if values.dtype.kind in "SV" else pa.from_numpy_dtype(values.dtype)
    data = np.packbits(values, bitorder="little") if values.dtype == np.bool_ else np.ascontiguousarray(values)
    return pa.Array.from_buffers(kind, len(values), [None, pa.py_buffer(data.view(np.uint8))])


def _text_column(values: NDArray[np.bytes_]) -> pa.Array:
    distinct, codes = np.unique(values, return_inverse=True)
    offsets = np.cumsum([0, *map(len, distinct)], dtype=np.int32)
    names = pa.StringArray.from_buffers(len(distinct), pa.py_buffer(offsets), pa.py_buffer(b"".join(distinct)))
    return pa.DictionaryArray.from_arrays(_arrow_column(codes.astype(np.int8)), names)
