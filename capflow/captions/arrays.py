"""Moving between Python, NumPy and Arrow by buffers.

Arrow's own converters (`pa.array`, `pa.scalar`, `to_numpy`) import pandas, which takes longer than most reads.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from capflow.captions.tokens import offsets_of

Column: TypeAlias = pa.Array | pa.ChunkedArray


def lengths_of(values: Sequence[Any]) -> NDArray[np.int64]:
    return np.fromiter(map(len, values), np.int64, len(values))


def _bits(flags: NDArray[np.bool_] | None) -> pa.Buffer | None:
    return None if flags is None else pa.py_buffer(np.packbits(flags, bitorder="little"))


def to_arrow(values: NDArray[Any], valid: NDArray[np.bool_] | None = None) -> pa.Array:
    """Numbers or flags, null where `valid` is false."""
    data = _bits(values) if values.dtype == np.bool_ else pa.py_buffer(np.ascontiguousarray(values))
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [_bits(valid), data])


def in_one_piece(column: Column) -> pa.Array:
    if isinstance(column, pa.Array):
        return column
    if column.num_chunks == 1:
        return column.chunk(0)
    return pa.concat_arrays(column.chunks) if column.num_chunks else pa.nulls(0, column.type)


def to_numpy(column: Column, null: int = 0) -> NDArray[Any]:
    """Signed integers or flags. The result may be a read-only view."""
    array = in_one_piece(column)
    is_flags = array.type == pa.bool_()
    kind = np.dtype(np.bool_ if is_flags else f"i{array.type.byte_width}")
    if not len(array):
        return np.zeros(0, kind)
    data, stop = array.buffers()[1], array.offset + len(array)
    if is_flags:
        values = np.unpackbits(np.frombuffer(data, np.uint8), count=stop, bitorder="little").view(kind)
    else:
        values = np.frombuffer(data, kind, stop)
    values = values[array.offset :]
    return np.where(is_given(array), values, kind.type(null)) if array.null_count else values


def is_given(column: Column) -> NDArray[np.bool_]:
    return to_numpy(column.is_valid()) if column.null_count else np.ones(len(column), np.bool_)


def take(column: Column, positions: NDArray[np.integer]) -> pa.Array:
    """The values at `positions`; null for a negative one."""
    return in_one_piece(column.take(to_arrow(positions, positions >= 0)))


def sliced_text(data: Any, offsets: NDArray[np.int64], valid: NDArray[np.bool_] | None = None) -> pa.Array:
    """The UTF-8 in `data` between consecutive offsets, without a copy."""
    buffers = [_bits(valid), pa.py_buffer(offsets), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.large_string(), len(offsets) - 1, buffers)


def text_array(values: Sequence[Any]) -> pa.Array:
    """Large strings, with null for every value that is not text."""
    valid = None
    try:
        joined = "".join(values)
    except TypeError:
        valid = np.array([type(value) is str for value in values], np.bool_)
        values = [value if type(value) is str else "" for value in values]
        joined = "".join(values)
    lengths = lengths_of(values if joined.isascii() else list(map(str.encode, values)))
    return sliced_text(joined.encode(), offsets_of(lengths), valid)


def text_scalar(text: str | None) -> pa.Scalar:
    return text_array([text])[0]


def codes_of(column: Column) -> tuple[NDArray[np.int32], pa.Array]:
    """The distinct values in order of first use, and each value's place among them (-1 for null)."""
    encoded = in_one_piece(column).dictionary_encode()
    return to_numpy(encoded.indices, null=-1), encoded.dictionary


def first_in_group(groups: NDArray[np.integer], count: int, among: NDArray[np.bool_]) -> NDArray[np.int64]:
    """For each of `count` groups, its first position where `among` is true, or -1."""
    positions = np.flatnonzero(among)
    first = np.full(count, len(groups), np.int64)
    np.minimum.at(first, groups[positions], positions)
    first[first == len(groups)] = -1
    return first
