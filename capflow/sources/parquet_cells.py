"""Pictures inside Parquet files, read a few rows at a time."""

import os
import threading
from bisect import bisect_right
from itertools import accumulate

import pyarrow as pa

from capflow.execution.signatures import signature_of
from capflow.sources.picture_files import PictureError, damaged_container, is_system_error, open_file

_ROWS_AT_ONCE = 16

_last = threading.local()


class Cells:
    """One column of bytes, such as `jpg` or `image.bytes`. Rows are cheapest in rising order."""

    def __init__(self, location: str, column: str) -> None:
        import pyarrow.parquet as pq

        # With a buffer, Arrow holds one page of a row group in memory instead of all of it.
        self._file = pq.ParquetFile(open_file(location), buffer_size=1 << 16, pre_buffer=False)
        self._column = column
        groups = map(self._file.metadata.row_group, range(self._file.num_row_groups))
        self._group_starts = [0, *accumulate(group.num_rows for group in groups)]
        self._group = -1

    def read(self, row: int) -> bytes | None:
        group = bisect_right(self._group_starts, row) - 1
        if group != self._group or row < self._start:
            self._group, self._start, self._cells = group, self._group_starts[group], pa.nulls(0)
            self._batches = self._file.iter_batches(_ROWS_AT_ONCE, [group], [self._column], use_threads=False)
        try:
            while row >= self._start + len(self._cells):
                self._start += len(self._cells)
                self._cells = _innermost(next(self._batches).column(0))
        except BaseException:
            self._group = -1
            raise
        cell: bytes | None = self._cells[row - self._start].as_py()
        return cell


def read_cell(location: str, column: str, row: int) -> bytes:
    """Parquet can only be read from the start of a row group, so each thread goes on from its last row."""
    key = location, column, os.getpid(), signature_of(location)
    try:
        if getattr(_last, "key", None) != key:
            _last.cells, _last.key = Cells(location, column), key
        cell: bytes | None = _last.cells.read(row)
    except (pa.ArrowException, OSError, StopIteration, IndexError) as fault:
        if is_system_error(fault):
            raise
        raise damaged_container("Parquet", str(fault).strip() or "it has too few rows") from None
    if cell is None:
        raise PictureError("missing-image", "has no bytes in its row", "embed the picture, or remove the row")
    return cell


def _innermost(column: pa.Array) -> pa.Array:
    return _innermost(column.flatten()[0]) if pa.types.is_struct(column.type) else column
